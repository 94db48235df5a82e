use lockstep_graph::ops::{Epilogue, LayerNorm, LayerNormGradient, Op};

use super::reduce::band;
use super::{Address, Argument, Arguments, Lowering, Module, RowsOf, SPAN, THREADS, WARP, arguments};

/// `NORM_PARAMETERS`
pub(super) struct Norm<'a>(pub Option<&'a LayerNorm>);

impl Arguments for Norm<'_> {
    fn push(&self, lowering: &Lowering<'_>, list: &mut Vec<Argument>) {
        match self.0 {
            Some(op) => lowering.push_all(arguments![op.scale, op.bias, op.epsilon, op.output, op.statistics], list),
            None => {
                lowering.push_all(arguments![Address::Null, Address::Null, 0f32, Address::Null, Address::Null], list)
            }
        }
    }
}

/// Adds the macros of `layer_norm.cuh`.
pub(super) fn with_norm(module: Module, width: usize, centred: bool) -> Module {
    let whole_spans = width.is_multiple_of(SPAN);
    module.with("CENTRED", centred.into()).with("SPANS", width.div_ceil(SPAN)).with("WHOLE_SPANS", whole_spans.into())
}

impl Lowering<'_> {
    pub(super) fn layer_norm(&mut self, op: &LayerNorm) {
        if let Some(Op::Linear(linear)) = self.fusable()
            && self.is_small(linear)
        {
            self.take_op();
            return self.small_linear(Some(op), linear);
        }
        self.launch_layer_norm(op, arguments![op.input, Address::Null, Epilogue::default(), Address::Null]);
    }

    /// `input` is a matrix, a bias and an epilogue, and where to store what they make of it, unless that is the matrix.
    pub(super) fn launch_layer_norm(&mut self, op: &LayerNorm, input: &[&dyn Arguments]) {
        let blocks = [self.rows(op.input).div_ceil(THREADS / WARP), 1];
        let width = self.columns(op.input);
        let module = with_norm(Module::new("layer_norm.cu", self.dtype(op.input)), width, op.bias.is_some());
        self.launch(
            module,
            "layer_norm",
            blocks,
            &[input, arguments![RowsOf(op.input), width, Norm(Some(op))]].concat(),
        );
        self.zeroed.insert(op.output);
    }

    pub(super) fn layer_norm_gradient(&mut self, op: &LayerNormGradient) {
        let LayerNormGradient { input, scale, statistics, output_gradient, epilogue, input_gradient, .. } = *op;
        let (dropout, dropped) = match self.fusable() {
            Some(Op::Pointwise(next)) => {
                self.take_op();
                (next.epilogue.dropout, Some(next.output))
            }
            _ => (None, None),
        };
        let result_total = self.take_sum_rows();
        let rows = self.rows(input);
        let width = self.columns(input);
        let [of_scale, of_bias, of_result] =
            self.band_sums(rows, width, [op.scale_gradient, op.bias_gradient, result_total]);
        let band = band(rows, width);
        let arguments = arguments![
            input,
            scale,
            statistics,
            output_gradient,
            RowsOf(input),
            width,
            band,
            epilogue,
            input_gradient,
            dropout,
            dropped,
            of_scale,
            of_bias,
            of_result
        ];
        let module = with_norm(Module::new("layer_norm.cu", self.dtype(input)), width, op.centred);
        self.launch(module, "layer_norm_gradient", [rows.div_ceil(band), 1], arguments);
        self.zeroed.extend(dropped.into_iter().chain([input_gradient]));
    }
}
