//! Every epilogue on every op that takes one: as a chain of ops, and folded in by the fuse pass.

use lockstep_graph::ValueId;
use lockstep_graph::ops::{Epilogue, Function};
use lockstep_graph::passes::fuse;

use super::activate;
use super::matmuls::push_linear;
use super::rows::{push_embed, push_layer_norm_gradient};
use crate::case::{Case, each, small_and_large};
use crate::reference::interpret;

#[derive(Clone, Copy, Debug)]
pub struct Stages {
    relu: bool,
    gate: bool,
    dropout: bool,
    residual: bool,
}

impl Stages {
    /// All that one epilogue can hold: a ReLU and a residual exclude each other.
    pub fn all() -> impl Iterator<Item = Self> {
        let numbered = |n: u8| Self { relu: n & 1 > 0, gate: n & 2 > 0, dropout: n & 4 > 0, residual: n & 8 > 0 };
        (1..16).map(numbered).filter(|stages| !(stages.relu && stages.residual))
    }

    /// Appends an op for each stage, and returns the last result. `residual` is called only if one is needed.
    pub fn push(self, case: &mut Case, input: ValueId, residual: impl FnOnce(&mut Case) -> ValueId) -> ValueId {
        let shape = case.graph[input].shape;
        let gate = self.gate.then(|| case.activation(shape));
        let dropout = self.dropout.then(|| case.dropout(shape.rows)).flatten();
        let residual = self.residual.then(|| residual(case));
        let none = Epilogue::default();
        let stages = [
            Epilogue { relu: self.relu, ..none },
            Epilogue { gate, ..none },
            Epilogue { dropout, ..none },
            Epilogue { residual, ..none },
        ];
        stages.into_iter().fold(input, |x, stage| case.graph.pointwise(x, stage))
    }
}

fn push_chain(case: &mut Case, input: ValueId, stages: Stages, fused: bool) {
    let shape = case.graph[input].shape;
    let output = stages.push(case, input, |case| case.activation(shape));
    if fused {
        let chain = std::mem::take(&mut case.graph);
        case.graph = fuse(chain.clone()).unwrap();
        assert_eq!(case.graph.nodes().len(), 1, "{stages:?} should fuse");
        let [before, after] = [&chain, &case.graph].map(|graph| interpret(graph, case.inputs.clone()));
        assert_eq!(before[&output], after[&output], "fusing {stages:?} changed the result");
    }
}

fn every_epilogue(produce: impl Fn(&mut Case) -> ValueId) -> Vec<Case> {
    each(Stages::all().flat_map(|stages| [(stages, false), (stages, true)]), |case, (stages, fused)| {
        let input = produce(case);
        push_chain(case, input, stages, fused);
    })
}

const SIZE: [usize; 2] = [67, 21];

pub fn on_embed() -> Vec<Case> {
    every_epilogue(|case| push_embed(case, SIZE))
}

pub fn on_linear() -> Vec<Case> {
    let matmul = |width, backward| every_epilogue(move |case| push_linear(case, [29, 5, width], backward).output);
    // On the CPU, tiles store rows of whole lines for themselves.
    [matmul(75, false), matmul(75, true), matmul(80, false)].concat()
}

fn activation(case: &mut Case, [rows, width]: [usize; 2]) -> ValueId {
    let rows = case.rows(rows);
    case.activation(rows.by(width))
}

pub fn on_pointwise() -> Vec<Case> {
    every_epilogue(|case| activation(case, SIZE))
}

pub fn on_activate() -> Vec<Case> {
    every_epilogue(|case| {
        let input = activate::input(case, SIZE, true, 3.0);
        case.graph.activate(input, Function::Swish, true)
    })
}

pub fn on_layer_norm_gradient() -> Vec<Case> {
    every_epilogue(|case| push_layer_norm_gradient(case, SIZE, [true; 2]))
}

/// A block that does not start at the corner must still find its own gates, masks and residuals.
pub fn across_blocks() -> Vec<Case> {
    let producers: [fn(&mut Case, [usize; 2]) -> ValueId; 4] = [
        push_embed,
        activation,
        |case, [rows, width]| push_linear(case, [rows, 3, width], false).output,
        |case, size| push_layer_norm_gradient(case, size, [true; 2]),
    ];
    let family = |produce: fn(&mut Case, [usize; 2]) -> ValueId| {
        small_and_large(&[[0, 7], [1, 1], [3, 275]], &[[277, 531], [1, 80_001]], |case, size| {
            let input = produce(case, size);
            push_chain(case, input, Stages { relu: false, gate: true, dropout: true, residual: true }, true);
        })
    };
    producers.map(family).concat()
}
