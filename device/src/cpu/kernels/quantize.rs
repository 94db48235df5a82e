use bytemuck::cast_slice_mut;
use lockstep_graph::ops::{FoldRanges, IntegerLinear, QuantParams, Quantize, RangeSource, ToIntegers, UpdateState};
use lockstep_graph::rounding::{EMPTY_MIN_MAX, Rounding, joined};

use super::{BAND, Kernels};
use crate::cpu::epilogue::Epilogue;
use crate::cpu::matmul::{Dequantization, Matmuls};
use crate::cpu::simd::{floats, min_max, narrow, vectorized, widen};

impl Kernels<'_> {
    /// `None` if each row has its own.
    fn rounding(&self, QuantParams { levels, range }: QuantParams) -> Option<Rounding> {
        match range {
            RangeSource::Fixed(range) => Some(levels.over(range)),
            RangeSource::Tracked(range) => Some(levels.over(self.operands.slice(range)[0])),
            RangeSource::PerRow => None,
        }
    }

    pub(super) fn quantize(&mut self, op: &Quantize) {
        let Self { level, operands, .. } = *self;
        let common = self.rounding(op.params);
        let input = operands.matrix(op.input);
        let is_enabled = op.enabled.is_none_or(|id| operands.slice::<u32>(id)[0] != 0);
        let of_bands = &mut self.shared.as_chunks_mut().0[..input.rows().div_ceil(BAND)];
        let tasks = operands.matrix_mut(op.output).bands(BAND).zip(&mut *of_bands);
        self.team.for_each(tasks, |(mut band, seen), mut scratch| {
            let values = scratch.take(input.columns());
            *seen = EMPTY_MIN_MAX;
            for (row, whole_row) in band.row_range().enumerate() {
                widen(level, input.row(whole_row), values);
                if op.min_max.is_some() {
                    *seen = joined(*seen, min_max(level, values));
                }
                if is_enabled {
                    round(level, common.unwrap_or_else(|| op.params.levels.over(min_max(level, values))), values);
                }
                narrow(level, values, band.row_mut(row));
            }
        });
        if let Some([all]) = op.min_max.map(|id| operands.slice_mut(id)) {
            *all = of_bands.iter().copied().fold(*all, joined);
        }
    }

    pub(super) fn fold_ranges(&mut self, op: &FoldRanges) {
        let operands = self.operands;
        let gathered = operands.slice::<[f32; 2]>(op.gathered);
        let ranges = operands.slice_mut::<[f32; 2]>(op.ranges);
        let state = &mut operands.slice_mut::<UpdateState>(op.state)[0];
        operands.slice_mut(op.min_max).fill(EMPTY_MIN_MAX);
        let step = state.updates + state.skipped;
        let is_first = state.has_ranges == 0;
        if state.applied == 0 || step < op.steps.start || (step >= op.steps.end && !is_first) {
            return;
        }
        let count = ranges.len();
        for (index, range) in ranges.iter_mut().enumerate() {
            let seen = gathered.iter().copied().skip(index).step_by(count).fold(EMPTY_MIN_MAX, joined);
            // Rounding clamps an infinity, so it need not have shown in the gradients.
            if seen.iter().all(|end| end.is_finite()) {
                *range = if is_first {
                    seen
                } else {
                    [0, 1].map(|end| range[end] - (range[end] - seen[end]) * op.one_minus_decay)
                };
            }
        }
        state.has_ranges = 1;
    }

    pub(super) fn make_integers(&mut self, op: &ToIntegers) {
        let Self { level, operands, .. } = *self;
        let common = self.rounding(op.params);
        let levels = op.params.levels;
        let input = operands.matrix(op.input);
        let scales = operands.slice_mut::<[f32; 2]>(op.output.scales);
        let tasks = operands.matrix_mut(op.output.bytes).bands(BAND).zip(scales.chunks_mut(BAND));
        self.team.for_each(tasks, |(mut band, scales), mut scratch| {
            let spare = scratch.take(input.columns());
            for (row, whole_row) in band.row_range().enumerate() {
                let values = floats(level, input.row(whole_row), spare);
                let (bytes, padding) = cast_slice_mut(band.row_mut(row).bytes).split_at_mut(values.len());
                let rounding = common.unwrap_or_else(|| levels.over(min_max(level, values)));
                scales[row] = to_bytes(level, rounding, levels.byte_offset(), values, bytes);
                padding.fill(0);
            }
        });
    }

    pub(super) fn integer_linear(&mut self, op: &IntegerLinear) {
        let operands = self.operands;
        let epilogue = self.epilogue(op.epilogue);
        let input = operands.matrix(op.input.bytes);
        let weight = self.packed(op.weight.bytes);
        let output = operands.matrix_mut(op.output);
        let [of_rows, of_columns] = [op.input.scales, op.weight.scales].map(|id| operands.slice::<[f32; 2]>(id));
        let (weight_scales, compensations) = self.shared.split_at_mut(of_columns.len());
        for ((weight_scale, compensation), &[scale, sum]) in
            weight_scales.iter_mut().zip(&mut *compensations).zip(of_columns)
        {
            *weight_scale = scale;
            *compensation = op.byte_offset as f32 * sum;
        }
        let matmuls = Matmuls::new(self.level, input.dtype());
        let dequantization =
            Some(Dequantization { of_rows, weight_offset: matmuls.weight_offset(), weight_scales, compensations });
        let epilogue = Epilogue { bias: op.bias.map(|id| operands.slice(id)), ..epilogue };
        matmuls.dequantized(&mut self.team, input, weight, dequantization, output, &epilogue);
    }
}

vectorized! {
    fn round(rounding: Rounding, values: &mut [f32]) {
        values.iter_mut().for_each(|x| *x = rounding.round(*x));
    }

    /// Returns the scale and the sum of the bytes.
    fn to_bytes(rounding: Rounding, offset: i32, values: &[f32], bytes: &mut [i8]) -> [f32; 2] {
        // Adding 1.5 * 2^23 leaves an integer in the low bits. A cast would saturate, which does not vectorise.
        const SHIFT: f32 = 12_582_912.0;
        let mut sum = 0i32;
        let mut nans = 0u32;
        for (byte, &x) in bytes.iter_mut().zip(values) {
            let level = rounding.level(x);
            let shifted = if level.is_nan() { SHIFT } else { level + SHIFT };
            let integer = shifted.to_bits() as i32 - SHIFT.to_bits() as i32 - offset;
            // The clamp changes nothing, but a saturating pack is one instruction and a truncation is several.
            *byte = integer.clamp(i8::MIN.into(), i8::MAX.into()) as i8;
            sum += integer;
            nans |= u32::from(level.is_nan());
        }
        [if nans == 0 { rounding.scale } else { f32::NAN }, sum as f32]
    }
}
