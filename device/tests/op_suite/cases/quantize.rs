//! Rounding, its ranges, and integer matmuls.

use lockstep_graph::ops::{
    Epilogue, FoldRanges, IntegerLinear, Integers, QuantParams, Quantize, RANGE, RangeSource, ToIntegers, UpdateState,
};
use lockstep_graph::rounding::Levels;
use lockstep_graph::{DType, Shape, ValueId};

use super::update::state;
use crate::case::{Case, each, each_in};

/// `[rows, width]`
const SIZES: [[usize; 2]; 6] = [[0, 5], [1, 1], [7, 16], [67, 19], [139, 3], [3, 531]];
const INFINITY: f64 = f64::INFINITY;

/// Each kind of range, signed and not. Two of them clamp.
fn all_params(case: &mut Case, bits: u32) -> [QuantParams; 4] {
    let tracked = RangeSource::Tracked(case.given(DType::F32, RANGE, [-0.7, 0.4]));
    let ranges = [
        (true, tracked),
        (false, RangeSource::Fixed([0.0, 0.6])),
        (true, RangeSource::PerRow),
        (false, RangeSource::PerRow),
    ];
    ranges.map(|(signed, range)| QuantParams { levels: Levels { bits, signed }, range })
}

/// If there is room: a row of zeros, one all above 0, and one with each thing that is not a number.
fn input(case: &mut Case, [rows, width]: [usize; 2]) -> ValueId {
    let live = case.rows(rows);
    let input = case.activation(live.by(width));
    if rows > 60 {
        case.row_mut(input, 1).fill(0.0);
        case.row_mut(input, 2).iter_mut().for_each(|x| *x = x.abs() + 0.5);
        (case.row_mut(input, 3)[1], case.row_mut(input, 65)[2]) = (f64::NAN, if width > 3 { INFINITY } else { 5.0 });
    }
    input
}

pub fn rounding() -> Vec<Case> {
    each(SIZES.into_iter().zip([8, 8, 2, 4, 16, 8]), |case, (size, bits)| {
        let input = input(case, size);
        for (params, enabled) in all_params(case, bits).into_iter().zip([Some(1), Some(0), None, None]) {
            let min_max = enabled.map(|on| case.given(DType::F32, RANGE, [[INFINITY, -INFINITY], [-3.0, 0.1]][on]));
            let (enabled, output) =
                (enabled.map(|on| case.integers(Shape::SCALAR, [on])), case.graph.temporary_like(input));
            case.graph.push(Quantize { input, params, enabled, min_max, output });
        }
    })
}

/// Steps 3 and 4 count. The last worker has an outlier and the first saw nothing; one range is empty and one infinite.
pub fn ranges() -> Vec<Case> {
    let variants = (2..6).flat_map(|step| [[step, 0, 1], [step, 1, 1], [step, 0, 0], [step, 1, 0]]);
    each_in(&[DType::F32], variants, |case, [step, has_ranges, applied]| {
        let count = if step == 3 { 300 } else { 4 };
        let (gathered, ranges) = (case.weight(3, 2 * count), case.weight(count, 2));
        case.row_mut(gathered, 0).chunks_mut(2).for_each(|own| own.copy_from_slice(&[INFINITY, -INFINITY]));
        (1..3).for_each(|worker| case.row_mut(gathered, worker)[..2].copy_from_slice(&[INFINITY, -INFINITY]));
        (case.row_mut(gathered, 1)[3], case.row_mut(gathered, 2)[5]) = (INFINITY, 70.0);
        let state = state(case, UpdateState { updates: step - 1, skipped: 1, has_ranges, applied, ..<_>::default() });
        let min_max = case.weight(count, 2);
        case.graph.push(FoldRanges { gathered, one_minus_decay: 0.25, steps: 3..5, ranges, min_max, state });
    })
}

fn push_integers(case: &mut Case, input: ValueId, params: QuantParams) -> Integers {
    let Shape { rows, columns } = case.graph[input].shape;
    let bytes = case.graph.temporary(DType::I8, rows.by(Integers::padded(columns)));
    let output = Integers { bytes, scales: case.graph.temporary(DType::F32, rows.by(2)) };
    case.graph.push(ToIntegers { input, params, output });
    output
}

pub fn integers() -> Vec<Case> {
    each_in(&[DType::F32], SIZES.into_iter().zip([8, 8, 2, 8, 4, 8]), |case, (size, bits)| {
        let input = input(case, size);
        all_params(case, bits).into_iter().for_each(|params| _ = push_integers(case, input, params));
    })
}

/// Sizes are `[rows, depth, width]`. The first rows of both operands are at the ends of their range, where a matmul
/// of bytes that sums in 16 bits would saturate.
pub fn integer_matmuls() -> Vec<Case> {
    let sizes =
        [[0, 9, 70], [1, 1, 1], [5, 16, 64], [7, 33, 17], [67, 19, 81], [2, 2125, 19], [3, 5, 275], [277, 70, 269]];
    each_in(&[DType::F32], sizes, |case, [rows, depth, width]| {
        case.large = rows > 100;
        let (floats, shape) =
            (input(case, [rows, depth]), Shape::fixed(Integers::padded(width), Integers::padded(depth)));
        (rows > 0).then(|| case.row_mut(floats, 0).fill(if depth % 2 == 0 { -9.0 } else { 9.0 }));
        let level = |case: &mut Case, at: usize| match (at / shape.columns, at % shape.columns) {
            (_, column) if column >= depth => 0.0,
            (0, _) => -128.0,
            (1, _) => 127.0,
            _ => case.below(256) as f64 - 128.0,
        };
        let levels = Vec::from_iter((0..shape.capacity()).map(|at| level(case, at)));
        let scales =
            Vec::from_iter(levels.chunks(shape.columns).flat_map(|row| [case.uniform(0.01).abs(), row.iter().sum()]));
        let weight = Integers {
            bytes: case.given(DType::I8, shape, levels),
            scales: case.given(DType::F32, shape.rows.by(2), scales),
        };
        for (params, has_extras) in all_params(case, 8).into_iter().zip([false, true]) {
            let (input, shape) = (push_integers(case, floats, params), case.graph[floats].shape.rows.by(width));
            let (bias, residual) = has_extras.then(|| (case.weight(1, width), case.activation(shape))).unzip();
            let (epilogue, output) = (Epilogue { residual, ..Epilogue::default() }, case.result(shape));
            case.graph.push(IntegerLinear {
                input,
                byte_offset: params.levels.byte_offset(),
                weight,
                bias,
                epilogue,
                output,
            });
        }
    })
}

/// On both sides of the ceiling, and on it.
pub fn ceilings() -> Vec<Case> {
    each([[9, 7, 19], [9, 7, 32]], |case, [rows, depth, width]| {
        let rows = case.rows(rows);
        let (input, weight) = (case.random(case.dtype, rows.by(depth), 8.0), case.parameter(&[width, depth], 1.0));
        let matmul = case.graph.linear(input, weight, None);
        let capped = case.graph.relu6(matmul);
        let gradient = case.activation(rows.by(width));
        case.graph.pointwise(gradient, Epilogue { gate: Some(capped), ceiling: Some(6.0), ..Epilogue::default() });
        case.graph = lockstep_graph::passes::fuse(case.graph.clone()).unwrap();
        assert_eq!(case.graph.nodes().len(), 2);
    })
}
