//! The flags of `train` and `demo`. They are optional, since a flag is only the top layer of the settings.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, ValueEnum};
use lockstep_coordinator::train::TrainConfig;
use lockstep_spec::layers::{Layer, Source};

use super::corpus::{CorpusFlags, TextFlags};
use super::evaluation::EvaluationFlags;
use super::hardware::{ClusterFlags, DeviceFlags};
use super::model::ModelFlags;
use super::quantization::QuantizationFlags;
use super::recipe::{PrecisionFlags, RecipeFlags};
use super::search::{SearchFlags, TestSetFlags};
use super::values::{self, MAX_BATCH_TOKENS, count};
use crate::STARTED;

#[derive(Args, Clone)]
pub struct TrainFlags {
    #[command(flatten)]
    pub corpus: CorpusFlags,
    /// Train on what `lockstep prepare` made, in place of files; it is only read, so runs can share it
    #[arg(long, value_name = "FOLDER")]
    #[arg(conflicts_with_all = ["source", "target", "tsv", "corpus", "data_dir"])]
    #[arg(conflicts_with_all = ["weights", "mixing_temperature", "tags", "reserved_tokens", "clean"])]
    pub prepared: Option<PathBuf>,
    /// The run's folder, for checkpoints and metrics.jsonl; with no corpus named, its last command is repeated
    #[arg(long, value_name = "RUN")]
    pub model_dir: Option<PathBuf>,
    /// Choose the vocabulary, the model and the recipe to suit the corpus, as far as other flags leave them open
    #[arg(long, conflicts_with = "use_synthetic_data")]
    pub auto: bool,

    #[command(flatten)]
    pub model: ModelFlags,
    #[command(flatten)]
    pub text: TextFlags,
    #[command(flatten)]
    pub recipe: RecipeFlags,
    #[command(flatten)]
    pub precision: PrecisionFlags,
    #[command(flatten)]
    pub quantization: QuantizationFlags,
    #[command(flatten)]
    pub device: DeviceFlags,

    /// Worker processes, each with a replica of the model [default: the launcher's ranks, one for each GPU, or 1]
    #[arg(long, visible_alias = "num-gpus", value_name = "N", value_parser = count(1usize, 256))]
    pub workers: Option<usize>,
    /// The most tokens a side that a worker takes at once, with gradient accumulation over the rest; it changes memory
    /// and, but for --norm batch, not the result [default: the worker's share of the batch, or what fits; on a CPU at most 1152]
    #[arg(long, value_name = "TOKENS", value_parser = count(1, MAX_BATCH_TOKENS))]
    pub micro_batch_size: Option<usize>,
    /// Workers start to sum gradients each time this many KiB of them are ready [default: {}]
    #[arg(long, value_name = "KIB", value_parser = count(1usize, 1 << 24))]
    pub bucket_size: Option<usize>,
    /// The most multiprocessors that NCCL takes from each GPU's matmuls; 0 leaves it to NCCL [default: {}]
    #[arg(long, value_name = "N", value_parser = count(0u32, 32))]
    pub nccl_sms: Option<u32>,
    /// Allow more workers than GPUs; they then sum gradients through the host, which is slow
    #[arg(long)]
    pub share_gpus: bool,
    /// Let each worker keep and update only its share of the optimizer's state, to save memory
    #[arg(long)]
    pub shard_optimizer: bool,

    #[command(flatten)]
    pub cluster: ClusterFlags,
    /// How often workers are restarted from the last good checkpoint; under a launcher, never [default: {}]
    #[arg(long, value_name = "N")]
    pub max_restarts: Option<u32>,
    /// Save and exit with status 75 after this long, such as 3h50m or 3:50:00
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    pub max_time: Option<Duration>,
    /// Steps between comparisons of the replicas, which are also compared before every save [default: {}]
    #[arg(long, value_name = "N", value_parser = count(1, u64::MAX))]
    pub steps_between_replica_checks: Option<u64>,

    #[command(flatten)]
    pub records: RecordFlags,
    #[command(flatten)]
    pub test_sets: TestSetFlags,
    #[command(flatten)]
    pub evaluation: EvaluationFlags,
    #[command(flatten)]
    pub search: SearchFlags,

    /// Those of the flags above that are in the table of settings.
    #[arg(skip)]
    pub asked: Layer,
    #[arg(skip)]
    pub as_config: Option<String>,
    #[arg(skip)]
    pub repeats_last_command: bool,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Records")]
pub struct RecordFlags {
    /// Steps between lines of the log and of metrics.jsonl [default: {}]
    #[arg(long, value_name = "N", value_parser = count(1, u64::MAX))]
    pub log_steps: Option<u64>,
    /// Steps between checkpoints; the last step is saved too [default: {}]
    #[arg(long, value_name = "N", value_parser = count(1, u64::MAX))]
    pub steps_between_checkpoints: Option<u64>,
    /// Also save whenever this long has passed since the last checkpoint, such as 30m
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    pub time_between_checkpoints: Option<Duration>,
    /// Older checkpoints are deleted [default: as the run had it, or {}]
    #[arg(long, value_name = "N", value_parser = count(1, usize::MAX))]
    pub keep_checkpoints: Option<usize>,
    /// Never prune the checkpoints of steps that are multiples of this; 0 is none [default: as the run had it, or {}]
    #[arg(long, value_name = "N")]
    pub keep_every: Option<u64>,
    /// Time each op of the last step; log the times, and write a trace to RUN/profile.json
    #[arg(long)]
    pub profile: bool,
    /// Train on random token ids in place of a corpus, to time a machine or a cluster
    #[arg(long)]
    pub use_synthetic_data: bool,
    /// The lengths of the synthetic sentences [default: uniform]
    #[arg(long, value_enum, value_name = "NAME", requires = "use_synthetic_data")]
    pub synthetic_lengths: Option<SyntheticLengths>,
    /// When the run has finished, write each step's synthetic batch as a line of JSON, for another trainer to time
    #[arg(long, value_name = "FILE", requires = "use_synthetic_data")]
    pub synthetic_batches: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum SyntheticLengths {
    /// 8 to 48 tokens, the same on both sides
    Uniform,
    /// Log-normal with a mean of 29 tokens, and correlated between the sides
    Wmt,
}

impl TrainFlags {
    pub fn config(&self, run_folder: &Path) -> TrainConfig {
        TrainConfig {
            run_folder: run_folder.into(),
            corpus: self.corpus.config(&self.text),
            prepared: self.prepared.clone(),
            init_from: self.model.init_from.clone(),
            preset: self.model.param_set,
            asked: self.asked.clone(),
            is_auto: self.auto,
            device: self.device.options(),
            timeout: self.cluster.network().timeout,
            stop_at: self.max_time.map(|time| *STARTED + time),
            test_sets: self.test_sets.files(self.text.columns.sides(&self.text.languages)),
            metric_command: self.test_sets.metric_command.clone(),
            search: self.search.request(),
            command: self.as_config.clone(),
            repeats_last_command: self.repeats_last_command,
            is_synthetic: self.records.use_synthetic_data,
        }
    }

    /// Each setting of the table takes the flag of its name, or else a flag that sets several.
    pub(super) fn read_settings(&mut self, matches: &ArgMatches) {
        let umbrellas = Layer {
            encoder_layers: self.model.num_hidden_layers,
            decoder_layers: self.model.num_hidden_layers,
            layer_postprocess_dropout: self.recipe.dropout,
            attention_dropout: self.recipe.dropout,
            relu_dropout: self.recipe.dropout,
            ..Layer::default()
        };
        // clap holds a list as its separate values, which `GivenFlags` cannot join.
        let named = Layer { freeze: self.model.freeze.clone(), ..Layer::read(&GivenFlags(matches)) };
        self.asked = named.over(umbrellas);
    }
}

struct GivenFlags<'a>(&'a ArgMatches);

impl Source for GivenFlags<'_> {
    fn get<T: Clone + Send + Sync + 'static>(&self, key: &str) -> Option<T> {
        let value: &T = self.0.try_get_one(key).ok()??;
        // A switch that is left out has the value `false`, which must not hide the lower layers.
        (self.0.value_source(key) == Some(ValueSource::CommandLine)).then(|| value.clone())
    }
}
