//! Every setting of a run: its type, its default, and what a resume does with it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Changed, EvalDevice, LeftOut, LossScaleChoice, Row, Source, settings_table, text};
use crate::{
    Activation, Biases, Metric, ModelSpec, Norm, OptimizerKind, Precision, Quantization, Schedule, Setting, Variant,
    WeightRanges,
};

settings_table! {
    // Name: type = default, if a resume leaves it out, if a resume changes it.

    // The model. These sizes are those of the preset `base`.
    vocab_size: usize,                                    Kept,  OtherModel;
    hidden_size: usize = 512,                             Kept,  OtherModel;
    num_heads: usize = 8,                                 Kept,  OtherModel;
    filter_size: usize = 2048,                            Kept,  OtherModel;
    encoder_layers: usize = 6,                            Kept,  OtherModel;
    decoder_layers: usize = 6,                            Kept,  OtherModel;
    norm: Norm = Variant::PLAIN.norm,                     Kept,  OtherModel;
    activation: Activation = Variant::PLAIN.activation,   Kept,  OtherModel;
    gated: bool = Variant::PLAIN.gated,                   Kept,  OtherModel;
    post_norm: bool = Variant::PLAIN.post_norm,           Kept,  OtherModel;
    biases: Biases = Variant::PLAIN.biases,               Kept,  OtherModel;
    untied_output: bool = Variant::PLAIN.untied_output,   Kept,  OtherModel;
    // A float model may begin quantization-aware training.
    quantize: u32 = 0,                                    Kept,  OtherModel;
    weight_ranges: WeightRanges = WeightRanges::Channel,  Kept,  OtherModel;

    // What the data order and the optimizer's state are defined over.
    seed: u64 = 1,                                        Kept,  OtherRun;
    max_length: usize = 256,                              Kept,  OtherRun;
    validation_pairs: usize = 0,                          Kept,  OtherRun;
    freeze: Vec<String> = Vec::new(),                     Kept,  OtherRun;
    lora_rank: usize,                                     Kept,  OtherRun;
    optimizer: OptimizerKind = OptimizerKind::Adam,       Kept,  OtherRun;

    // The recipe. The peak learning rate wins over the factor, and epochs over steps. A checkpoint has the peak
    // and not the factor. It has no length either, which comes from the run's last command.
    batch_size: usize = 2048,                             Kept,  Logged;
    train_steps: u64 = 300_000,                           Reset, Allowed;
    train_epochs: u64,                                    Reset, Allowed;
    learning_rate: f64 = 2.0,                             Reset, Logged;
    peak_learning_rate: f64,                              Kept,  Logged;
    schedule: Schedule = Schedule::InverseSqrt,           Kept,  Logged;
    warmup_steps: u32 = 16_000,                           Kept,  Logged;
    decay_steps: u32,                                     Kept,  Logged;
    weight_decay: f32 = 0.0,                              Kept,  Logged;
    layer_postprocess_dropout: f32 = 0.1,                 Kept,  Logged;
    attention_dropout: f32 = 0.1,                         Kept,  Logged;
    relu_dropout: f32 = 0.1,                              Kept,  Logged;
    label_smoothing: f32 = 0.1,                           Kept,  Logged;
    adam_beta1: f64 = 0.9,                                Kept,  Logged;
    adam_beta2: f64 = 0.997,                              Kept,  Logged;
    adam_epsilon: f32 = 1e-9,                             Kept,  Logged;
    clip_norm: f32 = 0.0,                                 Kept,  Logged;

    // Precision. The default type is the hardware's fastest, and the default loss scale follows from the type.
    dtype: Precision,                                     Kept,  Logged;
    loss_scale: LossScaleChoice,                          Kept,  Logged;
    initial_loss_scale: f32 = 32768.0,                    Kept,  Logged;
    loss_scale_growth_steps: u32 = 2000,                  Kept,  Logged;
    quantize_decay: f32 = 0.999,                          Kept,  Logged;
    quantize_start: u32 = 1,                              Kept,  Logged;
    quantize_freeze: u32,                                 Kept,  Logged;

    // How a step is divided. The saved micro-batch size is reused only on the same set-up.
    workers: usize,                                       Reset, Logged;
    share_gpus: bool = false,                             Reset, Allowed;
    shard_optimizer: bool = false,                        Reset, Allowed;
    micro_batch_size: usize,                              Reset, Logged;
    // In KiB: large enough for an all-reduce to reach a link's full speed, and small enough to start early.
    bucket_size: usize = 16_384,                          Kept,  Logged;
    nccl_sms: u32 = 0,                                    Kept,  Logged;
    max_restarts: u32 = 3,                                Reset, Allowed;
    steps_between_replica_checks: u64 = 100,              Reset, Allowed;

    // Records. Retention is kept, so that a resume cannot prune checkpoints for want of a setting.
    log_steps: u64 = 100,                                 Reset, Allowed;
    profile: bool = false,                                Reset, Allowed;
    steps_between_checkpoints: u64 = 1000,                Reset, Allowed;
    time_between_checkpoints: Duration,                   Reset, Allowed;
    keep_checkpoints: usize = 5,                          Kept,  Allowed;
    keep_every: u64 = 0,                                  Kept,  Allowed;
    keep_best: usize = 0,                                 Kept,  Allowed;
    best_metric: Metric = Metric::Bleu,                   Kept,  Allowed;
    best_by_mean: bool = false,                           Kept,  Allowed;

    // Evaluation during training, and early stopping.
    steps_between_evals: u64,                             Reset, Allowed;
    patience: usize,                                      Reset, Allowed;
    eval_device: EvalDevice,                              Reset, Allowed;
    eval_threads: usize,                                  Reset, Allowed;
    eval_dtype: Precision = Precision::Fp32,              Reset, Allowed;
}

impl Layer {
    /// The settings that describe `spec`.
    pub fn of_model(spec: ModelSpec) -> Self {
        let quantization = spec.variant.quantization;
        Self {
            vocab_size: Some(spec.vocab_size),
            hidden_size: Some(spec.hidden_size),
            num_heads: Some(spec.num_heads),
            filter_size: Some(spec.filter_size),
            encoder_layers: Some(spec.encoder_layers),
            decoder_layers: Some(spec.decoder_layers),
            norm: Some(spec.variant.norm),
            activation: Some(spec.variant.activation),
            gated: Some(spec.variant.gated),
            post_norm: Some(spec.variant.post_norm),
            biases: Some(spec.variant.biases),
            untied_output: Some(spec.variant.untied_output),
            quantize: Some(quantization.map_or(0, |quantization| quantization.bits)),
            weight_ranges: quantization.map(|quantization| quantization.weight_ranges),
            ..Self::default()
        }
    }
}

impl TrainSettings {
    /// The model that these settings describe.
    pub fn model(&self, vocab_size: usize) -> ModelSpec {
        let quantization = Quantization { bits: self.quantize, weight_ranges: self.weight_ranges };
        let mut variant = Variant::PLAIN;
        variant.norm = self.norm;
        variant.activation = self.activation;
        variant.gated = self.gated;
        variant.post_norm = self.post_norm;
        variant.biases = self.biases;
        variant.untied_output = self.untied_output;
        variant.quantization = (quantization.bits > 0).then_some(quantization);
        ModelSpec {
            vocab_size,
            hidden_size: self.hidden_size,
            num_heads: self.num_heads,
            filter_size: self.filter_size,
            encoder_layers: self.encoder_layers,
            decoder_layers: self.decoder_layers,
            variant,
        }
    }
}
