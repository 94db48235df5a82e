//! The ids that a search may not choose. Sizes are `[rows, vocabulary]`.

use lockstep_graph::ops::ConstrainLogits;
use lockstep_graph::{DType, Shape};

use crate::case::{Case, each_in};

const SIZES: [[usize; 2]; 4] = [[0, 9], [1, 4], [37, 6], [19, 531]];
const BEAM_SIZE: usize = 3;
const MAX_LENGTH: usize = 12;
/// The histories hold only so many ids, so that runs repeat. They include the start id and EOS.
const COMMON_IDS: usize = 3;

/// Bans nothing. The rows are in shuffled slots, a third at their limit, and what follows a history is poison.
fn declare(case: &mut Case, [live, vocabulary]: [usize; 2]) -> ConstrainLogits {
    let rows = case.rows(live);
    let sentences = case.rows(live / BEAM_SIZE + 1);
    let limits: Vec<_> = (0..case.live(sentences)).map(|number| MAX_LENGTH - number % 4 * 11 / 3).collect();
    let mut free: Vec<_> = (0..limits.len() * BEAM_SIZE).collect();
    let slots: Vec<_> = (0..live).map(|_| free.swap_remove(case.below(free.len()))).collect();
    let mut history = vec![u32::MAX as usize; sentences.capacity() * BEAM_SIZE * MAX_LENGTH];
    let mut positions = Vec::new();
    for (row, &slot) in slots.iter().enumerate() {
        let limit = limits[slot / BEAM_SIZE];
        let position = if row % 3 == 0 { limit - 1 } else { case.below(limit) };
        history[slot * MAX_LENGTH..][..position].fill_with(|| case.below(COMMON_IDS));
        positions.push(position);
    }
    ConstrainLogits {
        logits: case.random(DType::F32, rows.by(vocabulary + 3), 10.0),
        vocabulary,
        positions: case.integers(rows.by(1), positions),
        slots: case.integers(rows.by(1), slots),
        history: case.integers(Shape::fixed(history.len() / MAX_LENGTH, MAX_LENGTH), history),
        limits: case.integers(sentences.by(1), limits),
        banned_id: None,
        eos_id: 1,
        min_length: 0,
        ngram_size: 0,
        start_id: 2,
        forced_first: None,
        forces_eos: false,
        banned_logit: case.graph.temporary(DType::F32, rows.by(1)),
    }
}

/// An id that is banned for several reasons must count once.
pub fn bans() -> Vec<Case> {
    let rules =
        [(None, 0, 0), (Some(3), 0, 0), (None, 4, 0), (None, 0, 1), (None, 0, 2), (Some(0), 7, 3), (None, 0, 13)];
    let variants = SIZES.into_iter().flat_map(|size| rules.map(|rules| (size, rules)));
    each_in(&[DType::F32], variants, |case, (size, (banned_id, min_length, ngram_size))| {
        let op = ConstrainLogits { banned_id, min_length, ngram_size, ..declare(case, size) };
        case.graph.push(op);
    })
}

/// A forced id overrides every ban, and at a limit of one id EOS overrides the first.
pub fn forced_ids() -> Vec<Case> {
    let rules = [(Some(3), false), (None, true), (Some(0), true)];
    let variants = SIZES.into_iter().flat_map(|size| rules.map(|rules| (size, rules)));
    each_in(&[DType::F32], variants, |case, (size, (forced_first, forces_eos))| {
        let bans = ConstrainLogits { banned_id: Some(3), min_length: 6, ngram_size: 2, ..declare(case, size) };
        let sentences = case.graph[bans.limits].shape;
        let ids = |first: usize| Vec::from_iter((first..).take(case.live(sentences.rows)).map(|id| id % 4));
        let forced_first = forced_first.map(ids).map(|ids| case.integers(sentences, ids));
        case.graph.push(ConstrainLogits { forced_first, forces_eos, ..bans });
    })
}
