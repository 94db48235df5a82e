//! The choice of each row's likeliest ids. Sizes are `[rows, vocabulary, candidates]`.

use lockstep_graph::ops::TopCandidates;
use lockstep_graph::{DType, ValueId};

use crate::case::{Case, each_in};

const SIZES: &[[usize; 3]] =
    &[[0, 9, 2], [1, 4, 2], [5, 10, 8], [9, 16, 2], [7, 67, 8], [67, 35, 18], [4, 531, 256], [5, 3001, 8]];

/// The padding id and EOS: the default model's in an even vocabulary, and Marian's in an odd one.
fn special_ids(vocabulary: usize) -> [usize; 2] {
    if vocabulary.is_multiple_of(2) { [0, 1] } else { [vocabulary - 1, 0] }
}

/// Returns the logits, which have `min_length` columns of padding.
fn push(case: &mut Case, size: [usize; 3], exclude_padding: bool, min_length: usize) -> ValueId {
    let op = declare(case, size, exclude_padding, min_length);
    case.graph.push(op.clone());
    op.logits
}

fn declare(
    case: &mut Case,
    [rows, vocabulary, count]: [usize; 3],
    exclude_padding: bool,
    min_length: usize,
) -> TopCandidates {
    let rows = case.rows(rows);
    let [pad_id, eos_id] = special_ids(vocabulary).map(|id| id as u32);
    TopCandidates {
        logits: case.random(DType::F32, rows.by(vocabulary + min_length), 10.0),
        vocabulary,
        banned_logit: None,
        positions: case.integers(rows.by(1), (0..case.live(rows)).map(|row| row % 4)),
        excluded_id: exclude_padding.then_some(pad_id),
        eos_id,
        min_length,
        ids: case.graph.temporary(DType::U32, rows.by(count)),
        log_probabilities: case.graph.temporary(DType::F32, rows.by(count)),
    }
}

/// A case for each size and each set of exclusions, with `shape` applied to each row of logits and its number.
fn every_size(shape: impl Fn(&mut [f64], usize)) -> Vec<Case> {
    let exclusions = [(false, 0), (true, 0), (false, 1), (true, 2)];
    let variants = SIZES.iter().flat_map(|&size| exclusions.map(|exclusions| (size, exclusions)));
    each_in(&[DType::F32], variants, |case, (size, (exclude_padding, min_length))| {
        let logits = push(case, size, exclude_padding, min_length);
        (0..size[0]).for_each(|row| shape(&mut case.row_mut(logits, row)[..size[1]], row));
    })
}

pub fn best_ids() -> Vec<Case> {
    let random = every_size(|_, _| {});
    let excluded_ids_lead = every_size(|logits, _| {
        let [pad_id, eos_id] = special_ids(logits.len());
        logits[pad_id] = 11.0;
        logits[eos_id] = 12.0;
    });
    let rising = every_size(|logits, _| logits.sort_by(f64::total_cmp));
    let far_apart = every_size(|logits, _| logits.iter_mut().for_each(|x| *x *= 1e3));
    let no_ids_to_spare = each_in(&[DType::F32], [[3, 8, 8]], |case, size| {
        push(case, size, false, 0);
    });
    let large = each_in(&[DType::F32], [[3, 150_001, 8]], |case, size| {
        case.large = true;
        push(case, size, true, 1);
    });
    // On a GPU these are all one thread's, more than it keeps from its first pass.
    let one_lane = each_in(&[DType::F32], [[2, 250, 8]], |case, size| {
        let logits = push(case, size, false, 0);
        (0..size[0]).for_each(|row| case.row_mut(logits, row).iter_mut().step_by(32).for_each(|x| *x += 100.0));
    });
    [one_lane, random, excluded_ids_lead, rising, far_apart, no_ids_to_spare, large].concat()
}

pub fn ties() -> Vec<Case> {
    let few_levels = every_size(|logits, _| logits.iter_mut().for_each(|x| *x = (*x / 5.0).round()));
    let signed_zeros = every_size(|logits, _| logits.iter_mut().for_each(|x| *x *= 0.0));
    // Impossible ids fill the list, and excluded ones still do not.
    let one_possible = every_size(|logits, row| {
        logits.fill(f64::NEG_INFINITY);
        logits[row % logits.len()] = 1.0;
    });
    [few_levels, signed_zeros, one_possible].concat()
}

pub fn not_a_number() -> Vec<Case> {
    let here_and_there = every_size(|logits, row| match row % 7 {
        0 => logits[logits.len() - 1] = f64::NAN,
        1 => logits[0] = f64::NAN,
        2 => logits[2] = f64::INFINITY,
        3 => logits.fill(f64::NEG_INFINITY),
        4 => logits.fill(f64::NAN),
        _ => {}
    });
    // A GPU's arithmetic gives the first of these NaNs.
    let no_ids_to_spare = each_in(&[DType::F32], [u64::MAX >> 1, u64::MAX], |case, bits| {
        let logits = push(case, [1, 8, 8], false, 0);
        case.row_mut(logits, 0).fill(f64::from_bits(bits));
    });
    [here_and_there, no_ids_to_spare].concat()
}

/// The banned ids weigh nothing, about as much as the others, or more than `exp` could hold.
pub fn banned_logit() -> Vec<Case> {
    each_in(&[DType::F32], SIZES.to_vec(), |case, size| {
        let op = declare(case, size, false, 0);
        let banned = (0..size[0]).map(|row| [9.5, f64::NEG_INFINITY, 200.0, -3.0][row % 4]);
        let banned_logit = Some(case.given(DType::F32, case.graph[op.positions].shape, banned));
        case.graph.push(TopCandidates { banned_logit, ..op });
    })
}
