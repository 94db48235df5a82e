//! The one merge of the layers, and the settings that it refuses.

use super::{Change, Changed, DEFAULT_VOCAB_SIZE, Layer, LossScaleChoice, TrainSettings};
use crate::setting::{
    DECAY_STEPS, INIT_FROM, INITIAL_LOSS_SCALE, LORA_RANK, LOSS_SCALE, LOSS_SCALE_GROWTH_STEPS, PEAK_LEARNING_RATE,
    QUANTIZE, QUANTIZE_DECAY, QUANTIZE_FREEZE, QUANTIZE_START, SCHEDULE, WEIGHT_RANGES,
};
use crate::{ModelSpec, Retention, RunSpec, Schedule, Setting, Variant};

const LINEAR_WARMUP_STEPS: u32 = 100;

/// What a run starts from.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    RandomWeights,
    /// A model to fine-tune.
    Model(ModelSpec),
    /// The run's own checkpoint. Its `model` is a float one until the run has quantization ranges.
    Checkpoint {
        model: ModelSpec,
        run: &'a RunSpec,
        retention: Retention,
    },
}

#[derive(Debug)]
pub struct Merged {
    pub settings: TrainSettings,
    /// For a new model, with a stand-in for the size of its vocabulary.
    pub model: ModelSpec,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Conflict {
    #[error("its {}", Vec::from_iter(.0.iter().map(Change::as_difference)).join(" and "))]
    OtherModel(Vec<Change>),

    #[error("{} {}, not {}", .0.setting, .0.before, .0.now)]
    OtherRun(Change),

    #[error("{0}")]
    Unbuildable(String),

    #[error("{SCHEDULE} {0} needs {PEAK_LEARNING_RATE}, such as 1e-4")]
    NoPeak(Schedule),

    #[error("{DECAY_STEPS} is for {SCHEDULE} linear; pass that too, or leave it out")]
    NoLinearDecay,

    #[error("{LORA_RANK} adapts a trained model; pass one as {INIT_FROM}")]
    NothingToAdapt,

    #[error("{LORA_RANK} is for float models; fine-tune a float one with it first, and apply {QUANTIZE} to the result")]
    QuantizedLora,

    #[error(
        "{INITIAL_LOSS_SCALE} and {LOSS_SCALE_GROWTH_STEPS} are for a dynamic scale; remove them or {LOSS_SCALE} {0}"
    )]
    TunedFixedScale(f32),

    #[error("{0} is for quantization-aware training; pass {QUANTIZE} BITS too")]
    NotQuantized(Setting),

    #[error("{QUANTIZE_FREEZE} {freeze} comes before {QUANTIZE_START} {start}; raise it")]
    FrozenBeforeStart { freeze: u32, start: u32 },
}

impl Change {
    fn as_difference(&self) -> String {
        format!("{} is {}, not {}", self.setting, self.before, self.now)
    }
}

/// Merges the defaults, `preset`, `origin` and `asked`. Where the preset's sizes contradict an existing model, they are
/// refused as any that were asked for.
pub fn merge(asked: &Layer, preset: Layer, origin: Origin<'_>) -> Result<Merged, Conflict> {
    let saved = match origin {
        Origin::RandomWeights => Layer::default(),
        Origin::Model(model) => Layer::of_model(model),
        Origin::Checkpoint { run, retention, .. } => Layer::of_run(run, retention),
    };
    let mut layer = asked.clone().over(still_valid(saved.clone().kept(), asked)).over(preset.clone());
    layer = layer.clone().over(implied_by(&layer));
    layer.freeze = layer.freeze.map(in_standard_form);

    let named = asked.clone().over(preset).over(layer.clone()).resolve();
    let model = model(&named, origin)?;
    if let Origin::Checkpoint { .. } = origin {
        let changes = saved.changes_to(&layer.clone().over(Layer::defaults()), Changed::OtherRun);
        if let Some(change) = changes.into_iter().next() {
            return Err(Conflict::OtherRun(change));
        }
    }
    let settings = layer.resolve();
    check(asked, &settings)?;
    match (settings.lora_rank, origin) {
        (Some(_), Origin::RandomWeights) => return Err(Conflict::NothingToAdapt),
        (Some(_), _) if settings.quantize > 0 || saved.quantize > Some(0) => return Err(Conflict::QuantizedLora),
        _ => {}
    }
    Ok(Merged { settings, model })
}

/// `saved`, without the settings that only made sense beside one that `asked` replaces.
fn still_valid(mut saved: Layer, asked: &Layer) -> Layer {
    let changes_schedule = asked.schedule.is_some() && asked.schedule != saved.schedule;
    let changes_dtype = asked.dtype.is_some() && asked.dtype != saved.dtype;
    if changes_schedule {
        saved.warmup_steps = None;
        saved.decay_steps = None;
    }
    if changes_schedule || asked.learning_rate.is_some() {
        saved.peak_learning_rate = None;
    }
    if changes_dtype || asked.loss_scale.is_some_and(|scale| scale != LossScaleChoice::Dynamic) {
        saved.initial_loss_scale = None;
        saved.loss_scale_growth_steps = None;
    }
    if changes_dtype || tunes_loss_scale(asked) {
        saved.loss_scale = None;
    }
    saved
}

/// The defaults that depend on other settings.
fn implied_by(layer: &Layer) -> Layer {
    let mut implied = Layer::default();
    match layer.schedule {
        Some(Schedule::Constant) => implied.warmup_steps = Some(0),
        Some(Schedule::Linear) => implied.warmup_steps = Some(LINEAR_WARMUP_STEPS),
        Some(Schedule::InverseSqrt) | None => {}
    }
    if tunes_loss_scale(layer) {
        implied.loss_scale = Some(LossScaleChoice::Dynamic);
    }
    implied
}

fn tunes_loss_scale(layer: &Layer) -> bool {
    layer.initial_loss_scale.is_some() || layer.loss_scale_growth_steps.is_some()
}

/// So that a resume can compare them.
fn in_standard_form(prefixes: Vec<String>) -> Vec<String> {
    let mut prefixes = Vec::from_iter(prefixes.iter().map(|prefix| prefix.trim_end_matches('.').to_owned()));
    prefixes.sort();
    prefixes.dedup();
    prefixes
}

/// The model to train, if the `named` settings describe it.
fn model(named: &TrainSettings, origin: Origin<'_>) -> Result<ModelSpec, Conflict> {
    let mut asked = named.model(DEFAULT_VOCAB_SIZE);
    let Variant { activation, quantization, .. } = asked.variant;
    let (model, requested_vocab_size) = match origin {
        Origin::RandomWeights => return asked.check().map(|()| asked).map_err(Conflict::Unbuildable),
        // Fine-tuning may quantize in another way, and cap the activations to suit that. A student has fewer layers.
        Origin::Model(own) => {
            let encoder_layers = own.encoder_layers.min(asked.encoder_layers);
            let decoder_layers = own.decoder_layers.min(asked.decoder_layers);
            let variant = Variant { activation, quantization, ..own.variant };
            (ModelSpec { encoder_layers, decoder_layers, variant, ..own }, None)
        }
        Origin::Checkpoint { model: own, run, .. } => {
            (own.with_quantization(own.variant.quantization.or(quantization)), Some(run.requested_vocab_size))
        }
    };
    // A small corpus gives fewer tokens than were requested, and either number names that vocabulary.
    asked.vocab_size = named.vocab_size.filter(|&size| Some(size) != requested_vocab_size).unwrap_or(model.vocab_size);
    let changes = Layer::of_model(model).changes_to(&Layer::of_model(asked), Changed::OtherModel);
    if changes.is_empty() { Ok(model) } else { Err(Conflict::OtherModel(changes)) }
}

fn check(asked: &Layer, settings: &TrainSettings) -> Result<(), Conflict> {
    if settings.schedule != Schedule::InverseSqrt && settings.peak_learning_rate.is_none() {
        return Err(Conflict::NoPeak(settings.schedule));
    }
    if settings.schedule != Schedule::Linear && settings.decay_steps.is_some() {
        return Err(Conflict::NoLinearDecay);
    }
    if let Some(LossScaleChoice::Fixed(scale)) = asked.loss_scale
        && tunes_loss_scale(asked)
    {
        return Err(Conflict::TunedFixedScale(scale));
    }
    if settings.quantize == 0 && asked.quantize.is_none() {
        for (setting, is_asked) in [
            (WEIGHT_RANGES, asked.weight_ranges.is_some()),
            (QUANTIZE_DECAY, asked.quantize_decay.is_some()),
            (QUANTIZE_START, asked.quantize_start.is_some()),
            (QUANTIZE_FREEZE, asked.quantize_freeze.is_some()),
        ] {
            if is_asked {
                return Err(Conflict::NotQuantized(setting));
            }
        }
    }
    match settings.quantize_freeze {
        Some(freeze) if freeze.max(1) < settings.quantize_start => {
            Err(Conflict::FrozenBeforeStart { freeze, start: settings.quantize_start })
        }
        _ => Ok(()),
    }
}
