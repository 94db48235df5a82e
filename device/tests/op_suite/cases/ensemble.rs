//! The mean of several models' probabilities, and its scores. Sizes are `[rows, vocabulary]`.

use lockstep_graph::DType;
use lockstep_graph::ops::{MixLogits, ScoreLogits, Scores};

use crate::case::{Case, each_in};

const SIZES: [[usize; 2]; 4] = [[0, 9], [1, 4], [23, 37], [5, 2531]];

/// The wider logits lie so far apart that an exponential of their difference would overflow.
pub fn mixing() -> Vec<Case> {
    let variants = SIZES.into_iter().flat_map(|size| [(size, 1, 5.0), (size, 4, 5.0), (size, 2, 200.0)]);
    each_in(&[DType::F32], variants, |case, ([live, vocabulary], members, size)| {
        let shape = case.rows(live).by(vocabulary + 3);
        let [mixture, logits] = [(); 2].map(|()| case.random(DType::F32, shape, size));
        case.graph.push(MixLogits { mixture, members, logits, vocabulary });
    })
}

/// In every other row, all logits tie.
pub fn scores() -> Vec<Case> {
    let variants = SIZES.into_iter().flat_map(|size| [(size, 0.0), (size, 0.1)]);
    each_in(&[DType::F32], variants, |case, ([live, vocabulary], smoothing)| {
        let rows = case.rows(live);
        let logits = case.random(DType::F32, rows.by(vocabulary + 3), 8.0);
        (1..live).step_by(2).for_each(|row| case.row_mut(logits, row).fill(2.0));
        let labels = case.ids(rows, vocabulary);
        let scores = case.graph.temporary(DType::F32, rows.by(Scores::COLUMNS));
        case.graph.push(ScoreLogits { logits, vocabulary, labels, smoothing, scores });
    })
}
