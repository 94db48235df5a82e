//! The flags of evaluation during training.

use clap::Args;
use lockstep_spec::layers::EvalDevice;
use lockstep_spec::{Metric, Precision};

use super::values::{choice, count};

#[derive(Args, Clone)]
#[command(next_help_heading = "Evaluation")]
pub struct EvaluationFlags {
    /// Hold this many pairs out of the corpus, as the first test set [default: 0, or with --auto and no test set up to 2000]
    #[arg(long, value_name = "N", value_parser = count(0usize, 100_000), conflicts_with = "use_synthetic_data")]
    pub validation_pairs: Option<usize>,
    /// These steps are saved and scored, and so is the last [default: --steps-between-checkpoints]
    #[arg(long, value_name = "N", value_parser = count(1, u64::MAX))]
    pub steps_between_evals: Option<u64>,
    /// Stop when this many scores in a row are no better than the best
    #[arg(long, value_name = "N", value_parser = count(1, usize::MAX))]
    pub patience: Option<usize>,
    /// What RUN/best, --keep-best and --patience go by [default: as the run had it, or {}]
    #[arg(long, value_name = "NAME", value_parser = choice::<Metric>())]
    pub best_metric: Option<Metric>,
    /// Go by the mean over all test sets, and not by the first [default: as the run had it]
    #[arg(long)]
    pub best_by_mean: bool,
    /// Never prune the N checkpoints that scored best [default: as the run had it, or {}]
    #[arg(long, value_name = "N")]
    pub keep_best: Option<usize>,
    /// `cpu`, or the number of a GPU that training then leaves free if it can [default: rank 0's device, or the CPU if
    /// that is a GPU in exclusive-process mode]
    #[arg(long, value_name = "DEVICE", value_parser = eval_device)]
    pub eval_device: Option<EvalDevice>,
    /// The evaluator's CPU threads [default: 1, or half the cores beside GPUs]
    #[arg(long, value_name = "N", value_parser = count(1usize, 1024))]
    pub eval_threads: Option<usize>,
    /// The type of the evaluator's activations and matmuls [default: {}]
    #[arg(long, value_parser = choice::<Precision>())]
    pub eval_dtype: Option<Precision>,
}

fn eval_device(text: &str) -> Result<EvalDevice, String> {
    match text.strip_prefix("cuda:").unwrap_or(text) {
        "cpu" => Ok(EvalDevice::Cpu),
        number => number.parse().map(EvalDevice::Gpu).map_err(|_| "expected `cpu`, or a GPU's number such as 3".into()),
    }
}
