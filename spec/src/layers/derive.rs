//! From merged settings to what a checkpoint stores of them, and back.

use super::{Layer, LossScaleChoice, TrainSettings};
use crate::{Dropouts, Length, LossScale, OptimizerSpec, Precision, RangeTracking, Recipe, Retention, RunSpec};

impl TrainSettings {
    /// `fastest` is the precision if the settings name none.
    pub fn recipe(&self, fastest: Precision) -> Recipe {
        let precision = self.dtype.unwrap_or(fastest);
        let dynamic =
            LossScale::Dynamic { initial: self.initial_loss_scale, growth_steps: self.loss_scale_growth_steps };
        Recipe {
            seed: self.seed,
            batch_size: self.batch_size,
            dropouts: Dropouts {
                layer_postprocess: self.layer_postprocess_dropout,
                attention: self.attention_dropout,
                relu: self.relu_dropout,
            },
            label_smoothing: self.label_smoothing,
            optimizer: self.optimizer_spec(),
            precision,
            loss_scale: match self.loss_scale {
                Some(LossScaleChoice::Fixed(scale)) => LossScale::Fixed(scale),
                Some(LossScaleChoice::Dynamic) => dynamic,
                None if precision == Precision::Fp16 => dynamic,
                None => LossScale::Fixed(1.0),
            },
            freeze: self.freeze.clone(),
            range_tracking: RangeTracking {
                decay: self.quantize_decay,
                start: self.quantize_start,
                freeze: self.quantize_freeze,
            },
            lora_rank: self.lora_rank,
        }
    }

    fn optimizer_spec(&self) -> OptimizerSpec {
        let peak_of_factor = OptimizerSpec::peak_for_factor(self.learning_rate, self.hidden_size, self.warmup_steps);
        OptimizerSpec {
            kind: self.optimizer,
            schedule: self.schedule,
            peak_learning_rate: self.peak_learning_rate.unwrap_or(peak_of_factor),
            warmup_steps: self.warmup_steps,
            beta1: self.adam_beta1,
            beta2: self.adam_beta2,
            epsilon: self.adam_epsilon,
            clip_norm: (self.clip_norm > 0.0).then_some(self.clip_norm),
            weight_decay: self.weight_decay,
            decay_steps: self.decay_steps,
            decay: None,
        }
    }

    pub fn length(&self) -> Length {
        self.train_epochs.map_or(Length::Steps(self.train_steps), Length::Epochs)
    }

    pub fn retention(&self) -> Retention {
        Retention {
            newest: self.keep_checkpoints,
            every: self.keep_every,
            best: self.keep_best,
            metric: self.best_metric,
            by_mean: self.best_by_mean,
        }
    }

    /// Such a step is also saved. In a job, `steps_between_evals` is set exactly if there is a test set.
    pub fn is_evaluated(&self, step: u64) -> bool {
        self.steps_between_evals.is_some_and(|steps| step.is_multiple_of(steps))
    }

    /// Whether training waits at this step to hear if it is to stop early.
    pub fn may_stop_early(&self, step: u64) -> bool {
        self.patience.is_some() && self.is_evaluated(step)
    }
}

impl Layer {
    /// The settings that a run has, as far as its checkpoints record them.
    pub fn of_run(run: &RunSpec, retention: Retention) -> Self {
        let RunSpec { recipe, hardware, .. } = run;
        let mut layer = Self {
            vocab_size: Some(run.requested_vocab_size),
            seed: Some(recipe.seed),
            max_length: Some(run.corpus.max_length),
            validation_pairs: Some(run.corpus.validation_pairs),
            freeze: Some(recipe.freeze.clone()),
            lora_rank: recipe.lora_rank,
            optimizer: Some(recipe.optimizer.kind),
            decay_steps: recipe.optimizer.decay_steps,
            weight_decay: Some(recipe.optimizer.weight_decay),
            batch_size: Some(recipe.batch_size),
            peak_learning_rate: Some(recipe.optimizer.peak_learning_rate),
            schedule: Some(recipe.optimizer.schedule),
            warmup_steps: Some(recipe.optimizer.warmup_steps),
            layer_postprocess_dropout: Some(recipe.dropouts.layer_postprocess),
            attention_dropout: Some(recipe.dropouts.attention),
            relu_dropout: Some(recipe.dropouts.relu),
            label_smoothing: Some(recipe.label_smoothing),
            adam_beta1: Some(recipe.optimizer.beta1),
            adam_beta2: Some(recipe.optimizer.beta2),
            adam_epsilon: Some(recipe.optimizer.epsilon),
            clip_norm: Some(recipe.optimizer.clip_norm.unwrap_or(0.0)),
            dtype: Some(recipe.precision),
            quantize_decay: Some(recipe.range_tracking.decay),
            quantize_start: Some(recipe.range_tracking.start),
            quantize_freeze: recipe.range_tracking.freeze,
            workers: Some(hardware.workers),
            micro_batch_size: Some(hardware.micro_batch_size),
            bucket_size: Some(hardware.bucket_kib),
            nccl_sms: Some(hardware.nccl_sms.unwrap_or(0)),
            keep_checkpoints: Some(retention.newest),
            keep_every: Some(retention.every),
            keep_best: Some(retention.best),
            best_metric: Some(retention.metric),
            best_by_mean: Some(retention.by_mean),
            ..Self::of_model(run.model)
        };
        match recipe.loss_scale {
            LossScale::Fixed(scale) => layer.loss_scale = Some(LossScaleChoice::Fixed(scale)),
            LossScale::Dynamic { initial, growth_steps } => {
                layer.loss_scale = Some(LossScaleChoice::Dynamic);
                layer.initial_loss_scale = Some(initial);
                layer.loss_scale_growth_steps = Some(growth_steps);
            }
        }
        layer
    }
}

impl Default for Recipe {
    fn default() -> Self {
        TrainSettings::default().recipe(Precision::Fp32)
    }
}

impl Default for RangeTracking {
    fn default() -> Self {
        Recipe::default().range_tracking
    }
}

impl Default for Retention {
    fn default() -> Self {
        TrainSettings::default().retention()
    }
}
