//! One JSON object a line, in each direction.

use std::path::PathBuf;

use lockstep_checkpoint::{Timing, TrainEvent};
use lockstep_spec::config_file::ModelNotes;
use lockstep_spec::layers::TrainSettings;
use lockstep_spec::{CudaChoices, OpTime, Outline, Place, Precision, Processor, Progress, RunSpec};
use serde::{Deserialize, Serialize};

use crate::{Answer, EvaluatorSetup, Heartbeat, RankInfo, Task};

/// All that a worker needs to train.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub run_folder: PathBuf,
    /// The tokenized corpus.
    pub corpus_file: PathBuf,
    /// By which a rank on another host knows that it sees the same file.
    pub corpus_fingerprint: String,
    /// Of the whole file, which is read again only if it seems to have changed.
    pub corpus_checksum: String,
    /// The text of `tokenizer.json`, for checkpoints.
    pub tokenizer: Option<String>,
    /// For their `config.json`.
    pub notes: ModelNotes,
    /// What checkpoints record.
    pub spec: RunSpec,
    pub settings: TrainSettings,
    pub start: Start,
    pub progress: Progress,
    /// By rank.
    pub places: Vec<Place>,
    pub exchange: Exchange,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Start {
    RandomWeights,
    Model(PathBuf),
    Checkpoint(PathBuf),
}

/// How workers sum their gradients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exchange {
    Nccl,
    SharedMemory,
    Mpi,
}

/// From the coordinator to a worker. A worker whose orders end has lost its coordinator, and exits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Sent at every tick. `keep_waiting` says that a wait for the other ranks has a good reason.
    Alive {
        keep_waiting: bool,
    },
    /// Run the self-check on this rank's GPU.
    CheckGpu {
        choices: CudaChoices,
        precision: Precision,
        outline: Outline,
    },
    /// Take part in a check of the link between the ranks' GPUs.
    CheckLink(LinkCheck),
    Train(Box<Job>),
    /// The fast paths that every rank has [loaded](Report::Loaded). If they are not the job's, all load again with them.
    Agreed(Processor),
    /// Join rank 0's group with the group id that it reported.
    Join {
        group_id: String,
    },
    /// All replicas held the same bits at this step, so rank 0 may save it. Pruning must `spare` some steps.
    Save {
        step: u64,
        spare: Vec<u64>,
    },
    /// The answer to [`Report::AtDecision`]: how to end here, if at all.
    Decided(Option<Ending>),
    /// Become an evaluator.
    Evaluate(Box<EvaluatorSetup>),
    /// Take the weights of these models, one for each member.
    Load(Vec<PathBuf>),
    Do(Task),
    /// Agree with the others on a last step, save it and end.
    Stop,
    /// Exit with this status. Leaving NCCL waits for the other ranks, so none starts to while rank 0 is still saving.
    Leave {
        status: u8,
        reason: Option<String>,
    },
}

/// From a worker to the coordinator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Report {
    /// Sent at every tick.
    Alive(Heartbeat),
    /// What a rank that a launcher started has to work with, or why it cannot work.
    Joined(Result<Box<RankInfo>, String>),
    /// The choices that passed the self-check.
    Checked(Result<CudaChoices, String>),
    LinkChecked(Result<(), ProbeFailure>),
    /// The worker's plans are on its device, with these fast paths.
    Loaded(Processor),
    Timed {
        step: u64,
        timing: Timing,
        /// The part of the waiting that was for all-reduces.
        all_reduce_seconds: f64,
    },
    /// The next ops of the last step.
    Profiled(Vec<OpTime>),
    /// Each part of the replicated state by name. `saving` asks for [`Order::Save`].
    Digested {
        step: u64,
        digests: Vec<(String, u64)>,
        saving: bool,
    },
    Ended(Ending),
    Failed {
        message: String,
        blame: Blame,
    },
    /// An evaluator has carried out an order. Only a task has answers.
    Done(Vec<Answer>),
    /// The answer to [`Order::Leave`].
    Left,

    // Only rank 0 sends the rest.
    GroupId(String),
    Stepped {
        progress: Progress,
        loss: Option<f32>,
        time: StepTime,
    },
    Logged(TrainEvent),
    /// Training waits at this step for [`Order::Decided`].
    AtDecision {
        step: u64,
    },
    Saved {
        step: u64,
        folder: PathBuf,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Blame {
    /// The user's files or settings.
    Input,
    /// The run itself, which would fail again.
    Run,
    /// This worker's device, which may do better after a restart.
    Device,
    /// Perhaps another worker, whose failure is then the one to tell the user about.
    Peer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Finished,
    StoppedEarly,
    /// On request, after saving this step.
    Stopped(u64),
}

/// Rank 0's wall time from the end of the previous step to the end of this one.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct StepTime {
    pub seconds: f64,
    /// The part spent on copying state for a checkpoint, or on waiting for the disk.
    pub saving_seconds: f64,
    /// The part spent on waiting for a score that early stopping needs.
    pub score_seconds: f64,
    /// This step gets a checkpoint.
    pub is_saved: bool,
}

/// A check of one rank's GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Probe {
    SelfCheck { choices: CudaChoices, ordinal: usize, precision: Precision, outline: Outline },
    AllReduce { check: LinkCheck, rank: usize, ordinal: usize },
}

/// What the ranks share in a check of the link between their GPUs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkCheck {
    pub choices: CudaChoices,
    pub group_id: String,
    pub workers: usize,
    /// A longer wait for the other ranks is a hang.
    pub seconds: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProbeFailure {
    pub message: String,
    /// It is a hang or a wrong result, which a slower path may not have.
    pub may_be_avoided: bool,
}
