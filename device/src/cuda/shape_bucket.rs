//! The row counts at which a program is captured. A captured matmul has a fixed size, so it also runs over the *dead*
//! rows between a batch's own count and its shape bucket's.

use std::collections::BTreeMap;

use lockstep_graph::ops::Op;
use lockstep_graph::{Graph, Rows};

/// Shares of the capacity, in 64ths. A search starts far below the top, and shrinks.
const SHARES: [usize; 13] = [2, 4, 8, 16, 32, 40, 48, 56, 57, 58, 60, 62, 64];
/// The smallest shape bucket, which holds one sentence's beams.
pub const FEW_ROWS: usize = 16;
/// Below this, a step's time hardly depends on its rows.
const LEAST_USUAL_ROWS: usize = 1024;
/// Around the usual rows, in 64ths of them. The side that fills the batch has a little more on some rank, and in many
/// corpora the other side has clearly fewer.
const FULL_SIDE_STEPS: [isize; 4] = [0, 1, 2, 3];
const SHORT_SIDE_STEPS: [isize; 3] = [-3, -6, -9];

/// By a live count's name, the most rows that it will have.
pub type Bounds = BTreeMap<String, usize>;

/// The rows that a program's matmuls run over, for each count that they have. Other counts stay at their capacity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShapeBucket(pub Bounds);

impl ShapeBucket {
    /// Each count at its capacity.
    pub fn top(graph: &Graph) -> Self {
        let inputs = graph.nodes().iter().filter_map(|node| match &node.op {
            Op::Linear(op) => Some(op.input),
            Op::IntegerLinear(op) => Some(op.output),
            Op::WeightGradient(op) => Some(op.input),
            Op::CrossEntropy(op) => Some(op.input),
            _ => None,
        });
        let live = |input| match graph[input].shape.rows {
            Rows::Live { count, capacity } => Some((graph[count].name.clone(), capacity)),
            Rows::Fixed(_) => None,
        };
        Self(inputs.filter_map(live).collect())
    }

    /// Smallest first. A program over two counts also gets some that fit closely around its `usual_rows`.
    pub fn all(graph: &Graph, usual_rows: Option<usize>) -> Vec<Self> {
        let top = Self::top(graph);
        let mut all = vec![top.with(|_, _| FEW_ROWS)];
        all.extend(SHARES.map(|share| top.with(|_, capacity| round((capacity * share).div_ceil(64)))));
        if let Some(usual) = usual_rows.filter(|&rows| rows >= LEAST_USUAL_ROWS && top.0.len() == 2) {
            let near = |steps: isize| usual.saturating_add_signed(steps * (usual / 64) as isize).next_multiple_of(64);
            for full in FULL_SIDE_STEPS {
                let uneven = SHORT_SIDE_STEPS.into_iter().flat_map(|short| [[full, short], [short, full]]);
                all.extend(uneven.chain([[full; 2]]).map(|steps| top.with(|side, _| near(steps[side]))));
            }
        }
        all.sort_by_key(|shape_bucket| (shape_bucket.0.values().sum::<usize>(), shape_bucket.0.clone()));
        all.dedup();
        all
    }

    /// The index of the smallest of [`Self::all`] that covers `bounds`. A count without a bound needs the top.
    pub fn choose<'a>(mut all: impl ExactSizeIterator<Item = &'a Self>, bounds: &Bounds) -> usize {
        let top = all.len() - 1;
        all.position(|shape_bucket| shape_bucket.covers(bounds)).unwrap_or(top)
    }

    fn covers(&self, bounds: &Bounds) -> bool {
        self.0.iter().all(|(count, rows)| bounds.get(count).is_some_and(|bound| bound <= rows))
    }

    /// `rows` is given each count's index and capacity.
    fn with(&self, rows: impl Fn(usize, usize) -> usize) -> Self {
        let counts = self.0.iter().enumerate();
        Self(counts.map(|(index, (count, &capacity))| (count.clone(), rows(index, capacity).min(capacity))).collect())
    }
}

/// Round numbers suit the matmuls' tiles, and let cuBLASLt split a sum over the rows evenly.
fn round(rows: usize) -> usize {
    rows.next_multiple_of(if rows > 1024 { 128 } else { 16 })
}
