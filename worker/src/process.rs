//! The life of a worker process: carry out the coordinator's orders until it says to leave.

use std::sync::Arc;

use lockstep_checkpoint::Model;
use lockstep_collective::{Collective, SharedMemory, nccl};
use lockstep_device::Device;
use lockstep_device::cuda::Peers;
use lockstep_engine::fallbacks;
use lockstep_protocol::{Activity, Blame, Exchange, Job, LinkCheck, Order, ProbeFailure, Report};
use lockstep_spec::{CudaChoices, Outline, Precision};
use lockstep_text::fingerprint;

use crate::evaluator::Evaluator;
use crate::link::Link;
use crate::trainer::Trainer;
use crate::training_loop::train;
use crate::{Error, plan};

/// The checks of its own GPU that a rank runs under a launcher.
pub trait GpuChecks {
    /// The choices, of those given, that pass the self-check.
    fn self_check(&self, choices: &CudaChoices, precision: Precision, outline: Outline) -> Result<CudaChoices, String>;

    fn link(&self, check: LinkCheck) -> Result<(), ProbeFailure>;
}

pub struct Worker<'a> {
    pub link: Link,
    pub rank: usize,
    /// Gives the group of all ranks, if MPI started them.
    pub mpi: Option<Box<dyn Fn() -> Box<dyn Collective> + 'a>>,
    /// The coordinator checks the GPUs of the workers that it starts itself.
    pub gpu_checks: Option<&'a dyn GpuChecks>,
}

enum Role {
    None,
    /// The trainer is kept only so that its device is released at the right time.
    Trainer(#[expect(dead_code)] Box<Trainer>),
    Evaluator(Box<Evaluator>),
}

impl Worker<'_> {
    /// Returns the status to exit with.
    pub fn serve(self) -> u8 {
        // The role outlives the report of a failure, since releasing a GPU after one can take long.
        let mut role = Role::None;
        loop {
            let order = self.link.next_order(Activity::Idle);
            let is_training = matches!(order, Ok(Order::Train(_)));
            match order.and_then(|order| self.obey(order, &mut role)) {
                Ok(report) => self.link.reporter.send(&report),
                Err(Error::Dismissed { status }) => return status,
                Err(error) => {
                    // The input of training was checked before the workers started.
                    let blame = if error.is_bad_input() && !is_training { Blame::Input } else { error.blame() };
                    self.link.reporter.send(&Report::Failed { message: error.to_string(), blame });
                    // An evaluator that could not read one model can still read the next.
                    if is_training {
                        self.link.reporter.during(Activity::Idle, || role = Role::None);
                    }
                }
            }
        }
    }

    fn obey(&self, order: Order, role: &mut Role) -> Result<Report, Error> {
        self.link.reporter.now(Activity::Starting);
        match (order, &mut *role) {
            (Order::CheckGpu { choices, precision, outline }, _) => {
                // The check is another process, which a GPU in exclusive-process mode admits only alone.
                *role = Role::None;
                Ok(Report::Checked(self.gpu_checks()?.self_check(&choices, precision, outline)))
            }
            (Order::CheckLink(check), _) => Ok(Report::LinkChecked(self.gpu_checks()?.link(check))),
            (Order::Train(mut job), _) => {
                let device = self.load_as_agreed(&mut job)?;
                let job = Arc::from(job);
                let mut trainer = Trainer::new(Arc::clone(&job), self.rank, device, self.link.reporter.clone())?;
                let ending = train(&self.link, &mut trainer, &job, self.rank);
                *role = Role::Trainer(Box::new(trainer));
                ending.map(Report::Ended)
            }
            (Order::Evaluate(setup), _) => {
                *role = Role::None;
                let evaluator = Evaluator::new(&setup)?;
                self.link.reporter.send(&Report::Loaded(evaluator.processor().clone()));
                *role = Role::Evaluator(Box::new(evaluator));
                Ok(Report::Done(Vec::new()))
            }
            (Order::Load(folders), Role::Evaluator(evaluator)) => {
                evaluator.load(&folders.iter().map(|folder| Model::open(folder)).collect::<Result<Vec<_>, _>>()?)?;
                self.link.reporter.send(&Report::Loaded(evaluator.processor().clone()));
                Ok(Report::Done(Vec::new()))
            }
            (Order::Do(task), Role::Evaluator(evaluator)) => {
                self.link.reporter.now(Activity::Evaluating);
                evaluator.answer(&task).map(Report::Done)
            }
            (order, _) => Err(Error::unexpected(order)),
        }
    }

    fn gpu_checks(&self) -> Result<&dyn GpuChecks, Error> {
        self.gpu_checks.ok_or_else(|| Error::Orders("this worker does not check its own GPU".into()))
    }

    /// Loads the job's plan until no rank has a further fallback. The job then holds them all, for its checkpoints.
    fn load_as_agreed(&self, job: &mut Job) -> Result<Box<dyn Device>, Error> {
        loop {
            let peers = self.join(job)?;
            if fingerprint(&job.corpus_file).ok().flatten().as_ref() != Some(&job.corpus_fingerprint) {
                return Err(Error::OtherCorpus { file: job.corpus_file.clone() });
            }
            let device = plan::load(&job.spec, self.rank, &job.places[self.rank], peers)?;
            let processor = &mut job.spec.hardware.processor;
            self.link.reporter.send(&Report::Loaded(fallbacks::adopt(processor, device.fallbacks())));
            match self.link.next_order(Activity::Waiting)? {
                Order::Agreed(agreed) if agreed == *processor => return Ok(device),
                Order::Agreed(agreed) => *processor = agreed,
                order => return Err(Error::unexpected(order)),
            }
        }
    }

    /// Rank 0 makes a group id, and the coordinator passes it on to the others.
    fn join(&self, job: &Job) -> Result<Option<Peers>, Error> {
        let rank = self.rank;
        let workers = job.places.len();
        let timeout = self.link.reporter.peer_timeout().clone();
        let publish = |group_id: &String| self.link.reporter.send(&Report::GroupId(group_id.clone()));
        let receive = || match self.link.next_order(Activity::Waiting)? {
            Order::Join { group_id } => Ok(group_id),
            order => Err(Error::unexpected(order)),
        };
        let group: Box<dyn Collective> = match job.exchange {
            _ if workers == 1 => return Ok(None),
            Exchange::Nccl => {
                let group_id = if rank == 0 { nccl::unique_id().inspect(publish)? } else { receive()? };
                let max_sms = job.spec.hardware.nccl_sms;
                return Ok(Some(Peers::Nccl { unique_id: group_id, rank, workers, max_sms, timeout }));
            }
            Exchange::SharedMemory if rank == 0 => {
                Box::new(SharedMemory::create(workers).inspect(|(_, group_id)| publish(group_id))?.0)
            }
            Exchange::SharedMemory => Box::new(SharedMemory::join(&receive()?, rank, workers)?),
            Exchange::Mpi => self.mpi.as_ref().ok_or_else(|| Error::Orders("this rank has no MPI".into()))?(),
        };
        Ok(Some(Peers::Host(timeout.watching(group))))
    }
}
