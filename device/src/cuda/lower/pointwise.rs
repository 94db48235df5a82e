use lockstep_graph::ValueId;
use lockstep_graph::ops::{Epilogue, Op};

use super::{Lowering, Module, PIECE, RowsOf, arguments, threads_for};

impl Lowering<'_> {
    pub(super) fn pointwise(&mut self, input: ValueId, bias: Option<ValueId>, epilogue: Epilogue, output: ValueId) {
        self.zeroed.insert(output);
        if let Some(Op::LayerNorm(norm)) = self.fusable() {
            self.take_op();
            return self.launch_layer_norm(norm, arguments![input, bias, epilogue, norm.input]);
        }
        let module = Module::new("pointwise.cu", self.dtype(output));
        let width = self.columns(output);
        let arguments = arguments![input, bias, RowsOf(output), width, epilogue, output];
        match self.take_sum_rows() {
            Some(total) => {
                self.launch_over_bands(module, "pointwise_and_sum_rows", [self.rows(output), width], arguments, total);
            }
            None => _ = self.launch(module, "pointwise", self.blocks_for_pieces(output), arguments),
        }
    }

    /// Makes a value fit for a matmul that sums over its rows.
    pub(super) fn zero_dead_rows(&mut self, id: ValueId) {
        if self.live_count(id).is_some() && self.zeroed.insert(id) {
            let module = Module::new("pointwise.cu", self.dtype(id));
            let width = self.columns(id);
            let blocks = [self.rows(id).min(2 * self.cuda.multiprocessors), 1];
            let arguments = arguments![id, RowsOf(id), width];
            self.launch(module, "zero_dead_rows", blocks, arguments).threads = threads_for(width.div_ceil(PIECE), 256);
        }
    }
}
