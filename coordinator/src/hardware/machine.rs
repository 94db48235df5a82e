//! The workers' devices taken together: where each runs, what all can do, and how they sum their gradients.

use lockstep_device::cpu::Level;
use lockstep_device::cuda::Cuda;
use lockstep_engine::{DeviceChoice, DeviceOptions, devices};
use lockstep_nvidia::Library;
use lockstep_protocol::{Exchange, Order, RankInfo, Report};
use lockstep_spec::layers::EvalDevice;
use lockstep_spec::setting::{CPU_INSTRUCTIONS, DTYPE, EVAL_DEVICE, SHARE_GPUS, WORKERS};
use lockstep_spec::{CudaChoices, DeviceInfo, Ensemble, Gpu, ModelSpec, Outline, Place, Precision, Processor, Setting};

use super::host;
use super::self_check::check_gpus;
use crate::cluster::Cluster;
use crate::error::{Error, counted, refuse};

pub(crate) struct Machine {
    /// By rank.
    pub places: Vec<Place>,
    has_mpi: bool,
    /// With every fast path that all workers have, before any check.
    offered: Processor,
}

#[derive(Clone, Copy, Default)]
pub struct WantedWorkers {
    /// `None` is one for each rank or GPU.
    pub count: Option<usize>,
    pub may_share_gpus: bool,
    /// A GPU that is left free if the others are enough.
    pub reserved_gpu: Option<usize>,
}

impl Machine {
    /// Prefers the `recorded` choices of a resumed run, as long as all workers can follow them.
    pub fn find(
        options: &DeviceOptions,
        wanted: WantedWorkers,
        cluster: Option<&Cluster>,
        recorded: Option<&Processor>,
    ) -> Result<Self, Error> {
        let ranks = match cluster {
            Some(cluster) => launched_ranks(&cluster.ranks, wanted)?,
            None => own_ranks(options, wanted)?,
        };
        Self::of(&ranks, options.threads, cluster.is_some_and(|cluster| cluster.has_mpi), recorded)
    }

    fn of(
        ranks: &[RankInfo],
        threads: Option<usize>,
        has_mpi: bool,
        recorded: Option<&Processor>,
    ) -> Result<Self, Error> {
        let offered = match &ranks[0].device {
            DeviceInfo::Cpu { instructions, why } => {
                if let Some(why) = why {
                    tracing::info!("using the CPU, since {why}");
                }
                Processor::Cpu { instructions: common_instructions(instructions, ranks, recorded)? }
            }
            DeviceInfo::Gpu { choices, .. } => Processor::Cuda(common_choices(choices, ranks, recorded)),
        };
        let place = |rank: &RankInfo| {
            let sharing = ranks.iter().filter(|other| other.host == rank.host && other.affinity == rank.affinity);
            let threads = threads.unwrap_or((rank.cores / sharing.count()).max(1));
            Place { host: rank.host.clone(), threads, gpu: rank.device.gpu().cloned() }
        };
        Ok(Self { places: ranks.iter().map(place).collect(), has_mpi, offered })
    }

    /// The machine of an evaluator on this host, beside these workers.
    pub fn for_evaluator(
        &self,
        options: &DeviceOptions,
        device: Option<EvalDevice>,
        threads: Option<usize>,
    ) -> Result<Self, Error> {
        let ordinal = device.map_or_else(|| self.default_evaluation_gpu(), EvalDevice::gpu);
        let options = match ordinal {
            Some(_) => DeviceOptions { device: DeviceChoice::Cuda, cpu_instructions: None, ..options.clone() },
            None => DeviceOptions { device: DeviceChoice::Cpu, ..options.clone() },
        };
        let mut available = match devices::available(&options) {
            Err(lockstep_engine::Error::NoGpu { reason }) => refuse!("{EVAL_DEVICE} cannot be used: {reason}"),
            available => available?,
        };
        let index = ordinal.unwrap_or(0);
        if index >= available.len() {
            let visible = counted(available.len(), "GPU");
            refuse!("{EVAL_DEVICE} {index} is not among the {visible} that can be seen, which count from 0");
        }
        let rank = host::rank_info(available.swap_remove(index));
        let default_threads = if matches!(self.offered, Processor::Cuda(_)) { (rank.cores / 2).max(1) } else { 1 };
        Self::of(&[rank], Some(threads.unwrap_or(default_threads)), false, None)
    }

    /// Rank 0's, unless it admits one process. That changes only this default, since MPS lets processes share it.
    fn default_evaluation_gpu(&self) -> Option<usize> {
        let Gpu { ordinal, is_exclusive, .. } = self.places[0].gpu.as_ref()?;
        if *is_exclusive {
            tracing::warn!(
                "GPU {ordinal} is in exclusive-process mode, so the CPU evaluates; {EVAL_DEVICE} N keeps a GPU for that, \
                 or under MPS shares one"
            );
            return None;
        }
        Some(*ordinal)
    }

    /// How these workers would sum their gradients.
    pub fn exchange(&self) -> Result<Exchange, Error> {
        let workers = self.places.len();
        if workers > 1 && matches!(self.offered, Processor::Cuda(CudaChoices { shared: false, .. })) {
            if let Err(error) = lockstep_nvidia::load(Library::Nccl) {
                refuse!("{workers} GPUs need NCCL, or else {WORKERS} 1: {error}");
            }
            return Ok(Exchange::Nccl);
        }
        match self.places.iter().position(|place| place.host != self.places[0].host) {
            None => Ok(Exchange::SharedMemory),
            Some(_) if self.has_mpi => Ok(Exchange::Mpi),
            Some(rank) => refuse!(
                "rank {rank} ({}) is on another host or in another container than rank 0, and workers without a GPU \
                 each need MPI to sum across hosts; build lockstep with --features mpi, and start it with mpirun",
                self.places[rank].host.name
            ),
        }
    }

    pub fn fastest_precision(&self, model: ModelSpec) -> Precision {
        match &self.offered {
            Processor::Cuda(_) if model.variant.conventions.fits_fp16 => Precision::Fp16,
            Processor::Cuda(_) if self.gpu_without_bf16().is_none() => Precision::Bf16,
            Processor::Cpu { instructions } if Level::named(instructions).is_some_and(Level::multiplies_bf16) => {
                Precision::Bf16
            }
            _ => Precision::Fp32,
        }
    }

    fn gpu_without_bf16(&self) -> Option<&Gpu> {
        self.places.iter().filter_map(|place| place.gpu.as_ref()).find(|gpu| gpu.capability < Cuda::AMPERE)
    }

    /// As [`Self::checked`], for translating or scoring with every member.
    pub fn checked_for_inference(
        &self,
        ensemble: &Ensemble,
        precision: Precision,
        mut cluster: Option<&mut Cluster>,
    ) -> Result<Processor, Error> {
        let mut checked = |model| {
            self.checked(Work { model, precision, precision_setting: DTYPE, searches: true }, cluster.as_deref_mut())
        };
        let first = checked(ensemble.first())?;
        ensemble.members()[1..].iter().try_fold(first, |agreed, &member| Ok(agreed.limited_to(&checked(member)?)))
    }

    /// Settles the fast paths to use, checking each GPU that has not been checked with them before.
    pub fn checked(&self, work: Work, cluster: Option<&mut Cluster>) -> Result<Processor, Error> {
        let Work { precision, precision_setting, .. } = work;
        if precision == Precision::Fp16 && !work.model.variant.conventions.fits_fp16 {
            refuse!("this model's activations overflow fp16; use {precision_setting} bf16 or fp32");
        }
        let Processor::Cuda(offered) = &self.offered else { return Ok(self.offered.clone()) };
        let gpus = Vec::from_iter(self.places.iter().filter_map(|place| place.gpu.as_ref()));
        if precision == Precision::Bf16
            && let Some(old) = self.gpu_without_bf16()
        {
            refuse!("GPU {} ({}) has no bf16 matmuls; use {precision_setting} fp16", old.ordinal, old.name);
        }

        let conditional_loops = offered.conditional_loops && work.searches;
        let mut choices = CudaChoices { conditional_loops, ..offered.clone() };
        let outline = Outline::of(work.model);
        let Some(cluster) = cluster else {
            let ordinals = Vec::from_iter(gpus.iter().map(|gpu| gpu.ordinal));
            return check_gpus(&ordinals, &choices, precision, outline).map(Processor::Cuda).map_err(Error::Fatal);
        };
        let order = Order::CheckGpu { choices: choices.clone(), precision, outline };
        let outcomes = cluster.group.ask(&order, |report| match report {
            Report::Checked(outcome) => Some(outcome),
            _ => None,
        })?;
        for (rank, outcome) in outcomes.into_iter().enumerate() {
            let passed = outcome.map_err(|problem| Error::Fatal(format!("rank {rank}: {problem}")))?;
            choices = choices.limited_to(&passed);
        }
        Ok(Processor::Cuda(choices))
    }
}

/// What a GPU is checked for.
#[derive(Clone, Copy)]
pub(crate) struct Work {
    pub model: ModelSpec,
    pub precision: Precision,
    /// The setting that chose the precision, for messages.
    pub precision_setting: Setting,
    /// Training has no loop on the GPU, and should not be warned about one.
    pub searches: bool,
}

/// The workers that the coordinator would start on this host.
fn own_ranks(options: &DeviceOptions, wanted: WantedWorkers) -> Result<Vec<RankInfo>, Error> {
    let mut available = devices::available(options)?;
    if available.len() > wanted.count.unwrap_or(1) {
        available.retain(|device| device.gpu().map(|gpu| gpu.ordinal) != wanted.reserved_gpu);
    }
    let workers = wanted.count.unwrap_or(available.len());
    if available[0].gpu().is_some() && workers > available.len() && !wanted.may_share_gpus {
        let visible = counted(available.len(), "GPU");
        refuse!("{WORKERS} {workers} needs a GPU each, and only {visible} can be seen; lower it, or pass {SHARE_GPUS}");
    }
    let first = host::rank_info(available[0].clone());
    Ok(available.into_iter().cycle().take(workers).map(|device| RankInfo { device, ..first.clone() }).collect())
}

fn launched_ranks(ranks: &[RankInfo], wanted: WantedWorkers) -> Result<Vec<RankInfo>, Error> {
    if let Some(workers) = wanted.count
        && workers != ranks.len()
    {
        refuse!("the launcher started {} ranks, each of them a worker; leave out {WORKERS} {workers}", ranks.len());
    }
    if let Some(with_gpu) = ranks.iter().position(|rank| rank.device.gpu().is_some()) {
        for (rank, RankInfo { host, device, .. }) in ranks.iter().enumerate() {
            if let DeviceInfo::Cpu { why, .. } = device {
                let why = why.as_deref().unwrap_or_default();
                refuse!("rank {with_gpu} has a GPU, but rank {rank} on {} has none, since {why}", host.name);
            }
        }
    }
    if !wanted.may_share_gpus
        && let Some(([first, second], gpu)) = shared_gpu(ranks)
    {
        refuse!(
            "ranks {first} and {second} on {} have the same GPU ({}); start no more ranks on a host than it has GPUs, \
             or pass {SHARE_GPUS}",
            ranks[first].host.name,
            gpu.uuid
        );
    }
    Ok(ranks.to_vec())
}

/// The first two ranks on one GPU. Each may see it under another ordinal.
fn shared_gpu(ranks: &[RankInfo]) -> Option<([usize; 2], &Gpu)> {
    ranks.iter().enumerate().find_map(|(second, rank)| {
        let gpu = rank.device.gpu()?;
        let has_it = |other: &RankInfo| other.device.gpu().is_some_and(|other| other.uuid == gpu.uuid);
        Some(([ranks[..second].iter().position(has_it)?, second], gpu))
    })
}

/// Replicas must round alike, so all use the same instructions.
fn common_instructions(own: &[String], ranks: &[RankInfo], recorded: Option<&Processor>) -> Result<String, Error> {
    let all_have = |name: &String| {
        ranks
            .iter()
            .all(|rank| matches!(&rank.device, DeviceInfo::Cpu { instructions, .. } if instructions.contains(name)))
    };
    if let Some(Processor::Cpu { instructions }) = recorded
        && all_have(instructions)
    {
        return Ok(instructions.clone());
    }
    match own.iter().find(|name| all_have(name)) {
        Some(name) => Ok(name.clone()),
        None => refuse!("the ranks' processors have no instructions in common; pass {CPU_INSTRUCTIONS} portable"),
    }
}

fn common_choices(own: &CudaChoices, ranks: &[RankInfo], recorded: Option<&Processor>) -> CudaChoices {
    let mut common = CudaChoices { shared: shared_gpu(ranks).is_some(), ..own.clone() };
    let mut names = Vec::new();
    for rank in ranks {
        if let DeviceInfo::Gpu { choices, .. } = &rank.device {
            common = common.limited_to(choices);
            names.push(choices.gpu.as_str());
        }
    }
    names.dedup();
    common.gpu = names.join(" + ");
    match recorded {
        // Training records no loops, whatever its GPUs can do.
        Some(Processor::Cuda(recorded)) if recorded.gpu == common.gpu => {
            CudaChoices { conditional_loops: common.conditional_loops, ..common.limited_to(recorded) }
        }
        _ => common,
    }
}
