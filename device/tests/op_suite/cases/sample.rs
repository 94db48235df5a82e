//! Drawing an id. Sizes are `[rows, vocabulary]`.

use lockstep_graph::DType;
use lockstep_graph::ops::SampleCandidate;

use crate::case::{Case, each_in};

/// Rows have banned ids, ties at the top, a forced id or a NaN.
pub fn draws() -> Vec<Case> {
    let sizes = [[0, 9], [1, 4], [23, 37], [6, 2531]];
    let rules =
        [(1.0, 0, 1.0), (0.3, 0, 1.0), (4.0, 3, 1.0), (2.0, 0, 0.6), (5.0, 11, 0.4), (1.0, 1, 1.0), (9.0, 5000, 1e-9)];
    let variants = sizes.into_iter().flat_map(|size| rules.map(|rules| (size, rules)));
    each_in(&[DType::F32], variants, |case, ([live, vocabulary], (temperature, top_k, top_p))| {
        let rows = case.rows(live);
        let logits = case.random(DType::F32, rows.by(vocabulary + 3), 6.0);
        for row in 0..live {
            let logits = case.row_mut(logits, row);
            match row % 8 {
                1 => logits[..3].fill(f64::NEG_INFINITY),
                2 => logits[..4].fill(6.0),
                3 => logits[1..].fill(f64::NEG_INFINITY),
                4 => logits[2] = f64::NAN,
                _ => {}
            }
        }
        let keys = Vec::from_iter((0..2 * live).map(|_| case.below(1 << 32)));
        let op = SampleCandidate {
            logits,
            vocabulary,
            banned_logit: case.given(
                DType::F32,
                rows.by(1),
                (0..live).map(|row| [f64::NEG_INFINITY, 7.0, 1.0][row % 3]),
            ),
            positions: case.ids(rows, 50),
            slots: case.integers(rows.by(1), (0..live).rev()),
            keys: case.integers(rows.by(2), keys),
            temperature,
            top_k,
            top_p,
            filler_id: 3,
            ids: case.graph.temporary(DType::U32, rows.by(2)),
            log_probabilities: case.graph.temporary(DType::F32, rows.by(2)),
        };
        case.graph.push(op);
    })
}
