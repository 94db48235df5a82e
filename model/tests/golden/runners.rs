//! The host's side of a training step, and a forward pass whose insides can be read.

use lockstep_checkpoint::{Tensor, Tensors};
use lockstep_device::Device;
use lockstep_graph::ops::{Scores, UpdateState};
use lockstep_graph::{GRADIENTS, WEIGHTS};
use lockstep_model::training::{
    self, ACCUMULATE, ACCUMULATE_AND_REDUCE, Capacity, Forward, MicroBatch, TOTALS, Totals, UPDATE, UPDATE_STATE,
};
use lockstep_model::{Feed, STAGE_WEIGHTS, inference_plan, weights};
use lockstep_spec::{Dropouts, ModelSpec, Precision, Recipe};

use crate::backends::{Backend, feed, run};
use crate::files::{Model, Pair};

/// Odd, so that the spare capacity ends inside a tile.
const SPARE_ROWS: usize = 13;

pub struct Trainer {
    device: Box<dyn Device>,
    spec: ModelSpec,
    pairs: Vec<Pair>,
    seed: u64,
    frozen: Vec<String>,
    /// Keys the dropout masks.
    pub step: u64,
}

impl Trainer {
    pub fn new(backend: &Backend, model: &Model, recipe: &Recipe, pairs: &[Pair]) -> Self {
        let (capacity, max_length) = room_for(pairs);
        let plan = training::plan(model.spec, recipe, Capacity::alone(capacity, max_length), &*backend.target).unwrap();
        let mut device = backend.load_model(plan, model.spec, &model.weights, max_length);
        feed(&mut *device, training::first_feed(model.spec, 0));
        run(&mut *device, STAGE_WEIGHTS);
        let state = UpdateState { loss_scale: recipe.loss_scale.initial(), ..UpdateState::default() };
        device.write(UPDATE_STATE, &[state]).unwrap();
        Self {
            device,
            spec: model.spec,
            pairs: pairs.to_vec(),
            seed: recipe.seed,
            frozen: recipe.freeze.clone(),
            step: 1,
        }
    }

    /// Runs the batch in micro-batches of `pairs_at_once`, and returns the mean scores.
    pub fn accumulate_by(&mut self, pairs_at_once: usize) -> Scores {
        self.device.write(TOTALS, &[Totals::default()]).unwrap();
        let tokens = side_tokens(&self.pairs, 1);
        for (part, first) in self.pairs.chunks(pairs_at_once).zip((0..).step_by(pairs_at_once)) {
            feed(&mut *self.device, micro_batch(self.spec, part, first, tokens, self.seed, self.step));
            let is_last = first + part.len() == self.pairs.len();
            run(&mut *self.device, if is_last { ACCUMULATE_AND_REDUCE } else { ACCUMULATE });
        }
        let Totals { scores, .. } = self.device.read_one(TOTALS).unwrap();
        bytemuck::cast(bytemuck::cast::<_, [f32; Scores::COLUMNS]>(scores).map(|sum| sum / tokens as f32))
    }

    pub fn accumulate(&mut self) -> Scores {
        self.accumulate_by(self.pairs.len())
    }

    pub fn update(&mut self) -> UpdateState {
        run(&mut *self.device, UPDATE);
        self.step += 1;
        self.device.read_one(UPDATE_STATE).unwrap()
    }

    /// The bytes of every persistent value.
    pub fn memory(&mut self) -> Vec<u8> {
        let mut bytes = vec![0; self.device.plan().workspace.start];
        self.device.download(0, &mut bytes).unwrap();
        bytes
    }

    pub fn stage_weights(&mut self) {
        run(&mut *self.device, STAGE_WEIGHTS);
    }

    pub fn weights(&mut self) -> Tensors {
        self.tensors(WEIGHTS, 1.0)
    }

    /// Unscaled, of the tensors that are not frozen.
    pub fn gradients(&mut self) -> Tensors {
        let state: UpdateState = self.device.read_one(UPDATE_STATE).unwrap();
        self.tensors(GRADIENTS, state.loss_scale)
    }

    fn tensors(&mut self, buffer: &str, divisor: f32) -> Tensors {
        let flat: Vec<f32> = self.device.read(buffer).unwrap();
        let layout = &self.device.plan().program(UPDATE).graph.gradient_layout;
        let cut = |tensor: lockstep_graph::Tensor| {
            let range = if buffer == GRADIENTS { layout.range(&tensor.range) } else { tensor.range };
            let values = flat[range].iter().map(|x| x / divisor).collect();
            (tensor.name, Tensor { shape: tensor.dimensions, values })
        };
        let is_held =
            |tensor: &lockstep_graph::Tensor| buffer == WEIGHTS || !weights::is_frozen(&tensor.name, &self.frozen);
        weights::tensors(self.spec).into_iter().filter(is_held).map(cut).collect()
    }
}

/// All tensors as one vector.
pub fn joined(tensors: &Tensors) -> Vec<f32> {
    tensors.values().flat_map(|tensor| tensor.values.iter().copied()).collect()
}

pub struct Outputs {
    pub encoded: Vec<f32>,
    pub logits: Vec<f32>,
    /// For each pair, for each of its target tokens.
    pub scores: Vec<Vec<Scores>>,
    pub loss: f32,
}

/// The training graph's forward pass, without dropout.
pub fn forward(
    backend: &Backend,
    model: &Model,
    precision: Precision,
    label_smoothing: f32,
    pairs: &[Pair],
) -> Outputs {
    let (mut g, spec, (capacity, max_length)) = (weights::parameter_layout(model.spec), model.spec, room_for(pairs));
    let built = Forward::build(&mut g, spec, Dropouts::default(), label_smoothing, capacity, max_length);
    let logits = g.linear(built.decoded, built.embedding, None);
    for (id, name) in [(built.encoded, "encoded"), (logits, "logits"), (built.scores, "scores"), (built.loss, "loss")] {
        g.keep(id, name);
    }
    let plan = inference_plan(&spec.into(), precision, vec![("forward", g)], &*backend.target).unwrap();

    let mut device = backend.load_model(plan, spec, &model.weights, max_length);
    feed(&mut *device, micro_batch(spec, pairs, 0, side_tokens(pairs, 1), 0, 0));
    run(&mut *device, "forward");
    let mut scores = device.read::<Scores>("scores").unwrap().into_iter();
    Outputs {
        encoded: device.read_floats("encoded").unwrap()[..side_tokens(pairs, 0) * spec.hidden_size].to_vec(),
        logits: device.read_floats("logits").unwrap()[..side_tokens(pairs, 1) * spec.vocab_size].to_vec(),
        scores: pairs.iter().map(|[_, target]| scores.by_ref().take(target.len()).collect()).collect(),
        loss: device.read_one("loss").unwrap(),
    }
}

fn micro_batch(
    spec: ModelSpec,
    pairs: &[Pair],
    first_place: usize,
    batch_target_tokens: usize,
    seed: u64,
    step: u64,
) -> Feed {
    let pairs = pairs.iter().map(|[source, target]| [&source[..], &target[..]]).collect();
    MicroBatch { pairs, first_place, batch_target_tokens, seed, step }.feed(spec)
}

/// The capacity in tokens, and the longest sentence.
fn room_for(pairs: &[Pair]) -> (usize, usize) {
    let longest = pairs.iter().flatten().map(Vec::len).max().unwrap();
    (side_tokens(pairs, 0).max(side_tokens(pairs, 1)) + SPARE_ROWS, longest)
}

fn side_tokens(pairs: &[Pair], side: usize) -> usize {
    pairs.iter().map(|pair| pair[side].len()).sum()
}
