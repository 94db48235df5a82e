//! Checks a GPU against the CPU before it is trusted: each op of a small model's training step and search on the same
//! operands, then one whole step as it will really run. A GPU that is to loop a search by itself has that checked apart.

mod all_reduce;
mod device_pair;
mod difference;
mod logit_ops;

use lockstep_device::cuda::Cuda;
use lockstep_device::{Device, Fallback};
use lockstep_engine::backend::cuda;
use lockstep_graph::ops::{UpdateState, WeightGradient};
use lockstep_graph::{DType, GRADIENTS, Graph, Plan, Shape, Target};
use lockstep_model::activation_type;
use lockstep_model::decode::beam::{self, BeamSearch, ENCODE, ROWS, STEP};
use lockstep_model::training::{
    self, ACCUMULATE_AND_REDUCE, Capacity, DIGEST, MicroBatch, TOKEN_COUNTS, UPDATE, UPDATE_STATE,
};
use lockstep_protocol::{Probe, ProbeFailure};
use lockstep_spec::{DecodeOptions, LossScale, ModelSpec, OptimizerSpec, Outline, Precision, Recipe};

use crate::Error;
use all_reduce::all_reduce;
use device_pair::DevicePair;
use difference::difference;

/// Odd, and on both sides of attention's tiles of 16.
const LENGTHS: [[usize; 2]; 4] = [[5, 3], [19, 35], [1, 1], [34, 17]];
const MAX_LENGTH: usize = 35;
const TOKENS: usize = 59;
/// Leaves dead rows inside a shape bucket, and rows beyond it.
const CAPACITY: usize = 96;
const LONG_SUM_ROWS: usize = 2048;
/// The bound on the rows at each step. The smallest shape bucket has kernels of its own.
const SEARCH_ROWS: [usize; 4] = [20, 16, 20, 16];
/// Sources whose translations are as long, so that the rows left pass through one shape bucket, skip one, and stay in another.
const LOOP_LENGTHS: [usize; 9] = [2, 4, 2, 2, 3, 2, 2, 2, 2];

/// Carries out a probe. A kernel's fault spoils its whole process, so each probe gets one of its own.
pub fn probe(probe: &Probe) -> Result<(), ProbeFailure> {
    carry_out(probe).map_err(|error| ProbeFailure {
        message: error.to_string(),
        may_be_avoided: matches!(error, Error::SelfCheck { .. }),
    })
}

fn carry_out(probe: &Probe) -> Result<(), Error> {
    match probe {
        &Probe::SelfCheck { ref choices, ordinal, precision, outline } => {
            let check = SelfCheck::new(cuda(choices, ordinal)?, precision, outline);
            let _context = check.cuda.hold_context()?;
            // This follows a probe that passed without the loop, so that a fault in it costs nothing else.
            if choices.conditional_loops {
                return check.search_loop();
            }
            check.logit_ops()?;
            if precision == Precision::Int8 {
                return check.search_ops();
            }
            check.training_ops()?;
            check.long_sum()?;
            check.search_ops()?;
            check.whole_step()
        }
        Probe::AllReduce { check, rank, ordinal } => all_reduce(check, *rank, *ordinal),
    }
}

struct SelfCheck {
    cuda: Cuda,
    model: ModelSpec,
    recipe: Recipe,
    pairs: Vec<[Vec<u32>; 2]>,
    /// The relative error, in the L2 norm, that one op's result may have.
    op_tolerance: f64,
    /// The relative error that a whole step's gradient may have.
    step_tolerance: f64,
}

impl SelfCheck {
    /// The model's width and head_dim pick kernels, so they are the user's own unless those are huge.
    /// The vocabulary takes several warps, and the loss several chunks.
    fn new(cuda: Cuda, precision: Precision, Outline { heads, head_dim, variant }: Outline) -> Self {
        let (heads, head_dim) = if heads * head_dim <= 1024 { (heads, head_dim) } else { (2, head_dim.clamp(2, 512)) };
        let cuda = Cuda { logit_rows: 48, ..cuda };
        let model = ModelSpec {
            vocab_size: 601,
            hidden_size: heads * head_dim,
            num_heads: heads,
            filter_size: 72,
            encoder_layers: 1,
            decoder_layers: 1,
            variant,
        };
        let usual = Recipe::default();
        let recipe = Recipe {
            // A large step, so that a wrong one shows in the weights.
            optimizer: OptimizerSpec {
                peak_learning_rate: 0.1,
                warmup_steps: 2,
                clip_norm: Some(1.0),
                ..usual.optimizer
            },
            precision,
            loss_scale: LossScale::Dynamic { initial: 256.0, growth_steps: 1 },
            ..usual
        };
        // A few roundings of the type for one op; for a step, also the ReLUs that those make change sign.
        let [op_tolerance, step_tolerance] = match precision {
            Precision::Fp32 | Precision::Int8 if !cuda.tf32 => [1e-4, 1e-2],
            Precision::Fp32 | Precision::Int8 | Precision::Fp16 => [4e-3, 0.05],
            Precision::Bf16 => [3e-2, 0.15],
        };
        let pairs = LENGTHS.iter().map(|pair| pair.map(sentence)).collect();
        Self { cuda, model, recipe, pairs, op_tolerance, step_tolerance }
    }

    fn training_ops(&self) -> Result<(), Error> {
        let mut pair = self.training_pair(false, true)?;
        self.compare_ops(&mut pair, ACCUMULATE_AND_REDUCE)?;
        self.compare_ops(&mut pair, UPDATE)?;
        self.compare_ops(&mut pair, DIGEST)?;
        self.compare_mirror(&mut *pair.gpu, "the kernel adam")
    }

    /// A weight gradient over as many rows as cuBLASLt splits among its blocks, the last of them dead.
    fn long_sum(&self) -> Result<(), Error> {
        const NAME: &str = "long sum";
        let dtype = activation_type(self.recipe.precision);
        let width = self.model.hidden_size.min(512);
        let mut graph = Graph::default();
        let rows = graph.live_rows("rows", LONG_SUM_ROWS);
        let [input, output_gradient] = ["input", "gradient"].map(|name| graph.persistent(name, dtype, rows.by(width)));
        let weight_gradient = graph.persistent("total", DType::F32, Shape::fixed(width, width));
        graph.push(WeightGradient { input, output_gradient, weight_gradient });
        let plan = |target: &dyn Target| Ok(Plan::new(vec![(NAME, graph.clone().verified()?)], target));

        let mut pair = self.load(false, plan)?;
        let wave =
            |period: usize| (0..LONG_SUM_ROWS * width).map(|at| (at % period) as f32 / 8.0 - 0.5).collect::<Vec<_>>();
        for device in [&mut *pair.cpu, &mut *pair.gpu] {
            device.write("rows", &[LONG_SUM_ROWS as u32 * 15 / 16])?;
            device.write_floats("input", &wave(11))?;
            device.write_floats("gradient", &wave(13))?;
        }
        self.compare_ops(&mut pair, NAME)
    }

    fn search_ops(&self) -> Result<(), Error> {
        let search = self.search(LENGTHS.len() + 1);
        let sources: Vec<&[u32]> = self.pairs.iter().map(|[source, _]| &source[..]).collect();
        let mut pair =
            self.pair(false, |target| search.plan(self.model, target), &search.feed(self.model, &sources))?;
        pair.bound_rows(beam::SOURCE_TOKENS, TOKENS);
        self.compare_ops(&mut pair, ENCODE)?;
        SEARCH_ROWS.into_iter().try_for_each(|rows| {
            pair.bound_rows(ROWS, rows);
            self.compare_ops(&mut pair, STEP)
        })
    }

    /// Libraries may capture nodes that a loop may not hold, so the body is the model's whole step. It must give the
    /// very bits that it gives when the host launches each step at the same size.
    fn search_loop(&self) -> Result<(), Error> {
        const WHAT: &str = "a search looped by the GPU";
        let search = self.search(LOOP_LENGTHS.len());
        let sources = LOOP_LENGTHS.map(sentence);
        let feed = search.feed(self.model, &sources.each_ref().map(Vec::as_slice));
        let results = |is_looped: bool| -> Result<_, Error> {
            let device = &mut *self.cuda.load(search.plan(self.model, &self.cuda)?, None)?;
            self.fill(device, &feed)?;
            device.bound_rows(beam::SOURCE_TOKENS, LOOP_LENGTHS.iter().sum());
            device.run(ENCODE)?;
            device.run(STEP)?;
            if is_looped {
                device.repeat(STEP, ROWS)?;
                require_graphs(device, WHAT)?;
            } else {
                while let rows @ 1.. = device.read_one::<u32>(ROWS)? {
                    device.bound_rows(ROWS, rows as usize);
                    device.run(STEP)?;
                }
            }
            let mut download = device.start_download(&search.result_bytes(device.plan(), sources.len()))?;
            Ok(download.wait()?.to_vec())
        };
        let problem = match results(false).and_then(|expected| Ok(results(true)? == expected)) {
            Ok(same) => (!same).then(|| "its result is not that of the same steps launched one by one".into()),
            Err(error) => Some(problem_of(error)),
        };
        verdict(WHAT, problem)
    }

    fn search(&self, max_sentences: usize) -> BeamSearch {
        let settings = DecodeOptions {
            precision: self.recipe.precision,
            extra_decode_length: 0,
            // With a ban, the step has every op of any search.
            no_repeat_ngram_size: 2,
            ..DecodeOptions::default()
        };
        BeamSearch { settings, n_best: 1, max_sentences, max_source_length: MAX_LENGTH }
    }

    fn whole_step(&self) -> Result<(), Error> {
        let what = if self.cuda.capture { "a captured step" } else { "a whole step" };
        // Rounding would make much of the small differences between the devices.
        let gradients = self.training_pair(self.cuda.capture, false).and_then(|DevicePair { cpu, gpu, .. }| {
            require_graphs(&*gpu, what)?;
            let gradients = |mut device: Box<dyn Device>| {
                device.run(ACCUMULATE_AND_REDUCE).and_then(|()| device.read::<f32>(GRADIENTS))
            };
            Ok([gradients(cpu)?, gradients(gpu)?])
        });
        let problem = match gradients {
            Ok([expected, found]) => difference(&expected, &found, self.step_tolerance),
            Err(error) => Some(problem_of(error)),
        };
        verdict(what, problem)
    }

    fn training_pair(&self, capture: bool, has_ranges: bool) -> Result<DevicePair, Error> {
        let pairs = self.pairs.iter().map(|[source, target]| [&source[..], &target[..]]).collect();
        let mut feed =
            MicroBatch { pairs, first_place: 0, batch_target_tokens: TOKENS, seed: 1, step: 1 }.feed(self.model);
        let loss_scale = self.recipe.loss_scale.initial();
        let state = UpdateState { loss_scale, has_ranges: has_ranges.into(), ..UpdateState::default() };
        feed.0.extend(training::first_feed(self.model, 0).0);
        feed.0.push((UPDATE_STATE.into(), bytemuck::cast_slice(&[state]).to_vec()));
        let plan = |target: &dyn Target| {
            training::plan(self.model, &self.recipe, Capacity::alone(CAPACITY, MAX_LENGTH), target)
        };
        let mut pair = self.pair(capture, plan, &feed)?;
        for count in TOKEN_COUNTS {
            pair.bound_rows(count, TOKENS);
        }
        Ok(pair)
    }
}

fn sentence(length: usize) -> Vec<u32> {
    (1..length).map(|at| (2 + at * length * 7 % 99) as u32).chain([1]).collect()
}

/// A device goes on without a graph or a loop that it cannot build, but a check of that very graph must not.
fn require_graphs(device: &dyn Device, what: &str) -> Result<(), Error> {
    let cause = device.fallbacks().iter().find_map(|fallback| match fallback {
        Fallback::Capture { cause } | Fallback::Loop { cause } => Some(cause.clone()),
        Fallback::Matmul { .. } => None,
    });
    verdict(what, cause)
}

fn problem_of(error: Error) -> String {
    match error {
        Error::SelfCheck { problem, .. } => problem,
        other => other.to_string(),
    }
}

fn verdict(what: &str, problem: Option<String>) -> Result<(), Error> {
    problem.map_or(Ok(()), |problem| Err(Error::SelfCheck { what: what.into(), problem }))
}
