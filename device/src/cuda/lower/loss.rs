//! The vocabulary's matmuls run over the table's padding too, since odd sizes keep cuBLASLt off its fast kernels.

use lockstep_graph::ops::{CrossEntropy, SmoothedLabel};
use lockstep_graph::{DType, Graph, Shape, padded_rows};

use super::{Address, Lowering, Module, PIECE, RowsOf, arguments, threads_for};
use crate::cuda::Cuda;
use crate::cuda::command::{Form, Matmul, MatmulShape};

/// The most rows of logits in a chunk. cuBLASLt does not reliably take a matrix of 2^31 elements.
fn most_rows(cuda: &Cuda, vocabulary: usize) -> usize {
    let addressable = i32::MAX as usize / padded_rows(vocabulary);
    cuda.logit_rows.min(addressable / 128 * 128)
}

fn largest_chunk(cuda: &Cuda, graph: &Graph, op: &CrossEntropy) -> Shape {
    let vocabulary = graph[op.table].shape.rows.capacity();
    Shape::fixed(graph[op.input].shape.rows.capacity().min(most_rows(cuda, vocabulary)), padded_rows(vocabulary))
}

pub(super) fn workspace_bytes(cuda: &Cuda, graph: &Graph, op: &CrossEntropy) -> usize {
    largest_chunk(cuda, graph, op).capacity() * graph[op.input].dtype.bytes()
}

/// The largest chunk of logits, if their rows are summed for a bias's gradient.
pub(super) fn summed_logits(cuda: &Cuda, graph: &Graph, op: &CrossEntropy) -> Option<Shape> {
    op.gradient.as_ref()?.bias_gradient.map(|_| largest_chunk(cuda, graph, op))
}

impl Lowering<'_> {
    pub(super) fn cross_entropy(&mut self, op: &CrossEntropy) {
        let CrossEntropy { input, table, labels, divisor, scores, loss, ref gradient, .. } = *op;
        let dtype = self.dtype(input);
        let width = self.columns(input);
        let vocabulary = self.rows(table);
        let module = Module::new("loss.cu", dtype);
        let padded = padded_rows(vocabulary);
        let logits = self.workspace;
        let SmoothedLabel { on_true_id, on_other_ids, entropy } = SmoothedLabel::new(op.smoothing, vocabulary);
        let loss_gradient = gradient.as_ref().map(|gradient| gradient.loss_gradient);
        if gradient.as_ref().is_some_and(|gradient| gradient.table_gradient.is_some()) {
            self.zero_dead_rows(input);
        }

        // Even chunks, since each passes over the whole table and its gradient however few rows it has.
        let most_rows = most_rows(self.cuda, vocabulary);
        let chunks = self.rows(input).div_ceil(most_rows).max(1);
        let chunk_rows = self.rows(input).div_ceil(chunks).next_multiple_of(128).clamp(1, most_rows);
        for first in (0..self.rows(input)).step_by(chunk_rows) {
            let rows = chunk_rows.min(self.rows(input) - first);
            let skipped_bytes = first * width * dtype.bytes();
            let hidden = self.address(input).plus(skipped_bytes);
            let shape = MatmulShape::new(Form::Forward, [rows, padded, width], dtype, dtype);
            self.matmul(Matmul {
                bias: self.address(op.bias),
                ..Matmul::new(shape, hidden, self.address(table), logits)
            });
            let arguments = arguments![
                logits,
                first,
                vocabulary,
                padded,
                labels,
                RowsOf(input),
                on_true_id,
                on_other_ids,
                entropy,
                divisor,
                loss_gradient,
                scores
            ];
            // With two pieces a thread, the self-check's small vocabulary takes the same path as a real one.
            let threads = threads_for(padded.div_ceil(2 * PIECE), 512);
            self.launch(module.clone(), "cross_entropy", [rows, 1], arguments).threads = threads;

            let Some(gradient) = gradient else { continue };
            if let Some(total) = gradient.bias_gradient {
                self.sum_rows_at(dtype, [logits, Address::Null], [rows, padded], total);
                // The next chunk adds to the same total.
                self.add_pending_sums();
            }
            let shape = MatmulShape::new(Form::Backward, [rows, width, padded], dtype, dtype);
            let result = self.address(gradient.input_gradient).plus(skipped_bytes);
            self.matmul(Matmul::new(shape, logits, self.address(gradient.table), result));
            self.zeroed.insert(gradient.input_gradient);
            if let Some(total) = gradient.table_gradient {
                let shape = MatmulShape::new(Form::WeightGradient, [padded, width, rows], dtype, DType::F32);
                self.matmul(Matmul::new(shape, logits, hidden, self.address(total)).accumulating());
            }
        }
        self.launch(module, "mean_loss", [1, 1], arguments![scores, RowsOf(input), divisor, loss]);
    }
}
