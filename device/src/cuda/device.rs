//! A plan loaded on a GPU.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use lockstep_collective::Collective;
use lockstep_collective::nccl::Nccl;
use lockstep_graph::Plan;

use super::command::{Address, Command};
use super::driver::{CapturedGraph, Event};
use super::executor::Executor;
use super::repeat::{Body, conditional_graph, launch_ahead};
use super::shape_bucket::{Bounds, ShapeBucket};
use super::transfer::{Transfers, Watchdog};
use super::variants::{Variant, Variants};
use super::{Cuda, Peers};
use crate::{Device, Download, Error, Fallback};

pub struct CudaDevice {
    /// Each program's variants, smallest first.
    variants: BTreeMap<&'static str, Vec<Arc<Variant>>>,
    /// The looping graphs, by program and count. `None` if the host launches every run.
    loops: Option<BTreeMap<[String; 2], CapturedGraph>>,
    fallbacks: Vec<Fallback>,
    bounds: Bounds,
    watchdog: Watchdog,
    host_peers: Option<Box<dyn Collective>>,
    transfers: Transfers,
    executor: Executor,
    plan: Plan,
}

impl CudaDevice {
    pub fn new(cuda: &Cuda, plan: Plan, peers: Option<Peers>) -> Result<Self, Error> {
        let mut variants = Variants::lower(cuda, &plan);
        let explain = |error| match error {
            Error::Cuda { out_of_memory: true, .. } => {
                let Cuda { ordinal, name, memory_bytes, .. } = cuda;
                let reason = format!("GPU {ordinal} ({name}, {} MiB) has less free: {error}", memory_bytes >> 20);
                Error::OutOfMemory { bytes: plan.arena_bytes, reason }
            }
            other => other,
        };
        let constants: &[u8] = bytemuck::cast_slice(&variants.constants);
        let mut executor =
            Executor::new(cuda, plan.arena_bytes, constants.len(), variants.matmul_streams()).map_err(explain)?;
        let mut transfers = Transfers::new(&executor.compute)?;
        transfers.upload(&executor.compute, executor.constants.address(), constants)?;
        variants.prepare_kernels(&mut executor)?;
        let fallbacks = variants.choose_matmuls(cuda, &mut executor, &mut transfers)?;
        executor.compute.zero(executor.arena.address(), plan.arena_bytes.max(1))?;

        let (watchdog, host_peers) = match peers {
            Some(Peers::Nccl { unique_id, rank, workers, max_sms, timeout }) => {
                let nccl = Nccl::join(&unique_id, rank, workers, cuda.blocking_nccl, max_sms, timeout.clone())?;
                (Watchdog::over(nccl, timeout), None)
            }
            Some(Peers::Host(group)) => (Watchdog::default(), Some(group)),
            None => (Watchdog::default(), None),
        };
        transfers.watchdog = watchdog.clone();
        let mut device = Self {
            variants: BTreeMap::new(),
            loops: (cuda.capture && cuda.conditional_loops).then(BTreeMap::new),
            fallbacks,
            bounds: BTreeMap::new(),
            watchdog,
            host_peers,
            transfers,
            executor,
            plan,
        };

        device.connect_nccl(&variants)?;
        if cuda.capture
            && let Err(error) = variants.capture(&device.executor, &device.watchdog, device.host_peers.is_some())
        {
            // A fault in running work spoils the context, and launches would fail too.
            device.executor.synchronize()?;
            device.loops = None;
            device.fallbacks.push(Fallback::Capture { cause: error.to_string() });
        }
        device.variants = variants.into_shared();
        Ok(device)
    }

    /// NCCL connects on first use, which is best done outside a capture. The arena is still all zeros.
    /// No rank waits for another after this, so one whose capture fails holds nobody up.
    fn connect_nccl(&mut self, variants: &Variants) -> Result<(), Error> {
        if self.watchdog.nccl().is_some() {
            variants.collectives().try_for_each(|command| self.enqueue(command))?;
            self.download(0, &mut [])?;
        }
        Ok(())
    }

    /// The smallest variant that covers the bounds on the row counts.
    fn variant(&self, program: &str) -> Result<Arc<Variant>, Error> {
        self.executor.compute.context().make_current()?;
        let variants = &self.variants[program];
        Ok(Arc::clone(&variants[ShapeBucket::choose(variants.iter().map(|it| &it.shape_bucket), &self.bounds)]))
    }

    fn enqueue(&mut self, command: &Command) -> Result<(), Error> {
        match command {
            Command::AwaitAllReduce(bytes) if self.host_peers.is_some() => {
                self.through_host(bytes, Collective::all_reduce)
            }
            _ => self.executor.enqueue(command, &self.watchdog),
        }
    }

    fn through_host(
        &mut self,
        bytes: &Range<usize>,
        call: fn(&mut (dyn Collective + 'static), &mut [f32]) -> Result<(), lockstep_collective::Error>,
    ) -> Result<(), Error> {
        let mut floats = vec![0f32; bytes.len() / size_of::<f32>()];
        self.download(bytes.start, bytemuck::cast_slice_mut(&mut floats))?;
        if let Some(group) = self.host_peers.as_deref_mut() {
            call(group, &mut floats)?;
        }
        self.upload(bytes.start, bytemuck::cast_slice(&floats))
    }
}

/// Each variant as the body of a loop over `count`.
fn bodies<'a>(variants: &'a [Arc<Variant>], count: &str) -> Vec<Body<'a>> {
    let body = |variant: &'a Arc<Variant>| match Vec::from_iter(&variant.shape_bucket.0)[..] {
        [(name, &rows)] if name == count => Body { rows, ops: &variant.ops },
        _ => panic!("a repeated program's matmuls must run over `{count}` alone"),
    };
    variants.iter().map(body).collect()
}

impl Device for CudaDevice {
    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn is_asynchronous(&self) -> bool {
        true
    }

    fn fallbacks(&self) -> &[Fallback] {
        &self.fallbacks
    }

    fn upload(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        let Executor { compute, arena, .. } = &self.executor;
        compute.context().make_current()?;
        self.transfers.upload(compute, arena.address() + offset as u64, bytes)
    }

    fn start_download(&mut self, ranges: &[Range<usize>]) -> Result<Box<dyn Download>, Error> {
        let Executor { compute, arena, .. } = &self.executor;
        compute.context().make_current()?;
        self.transfers.download(compute, arena.address(), ranges)
    }

    fn bound_rows(&mut self, count: &str, rows: usize) {
        self.bounds.insert(count.into(), rows);
    }

    fn run(&mut self, program: &str) -> Result<(), Error> {
        let variant = self.variant(program)?;
        match &variant.captured {
            Some(graph) => self.executor.compute.replay(graph),
            None => variant.ops.iter().flatten().try_for_each(|command| self.enqueue(command)),
        }
    }

    fn prepare_repeat(&mut self, program: &str, count: &str) -> Result<(), Error> {
        let key = [program, count].map(String::from);
        let Some(loops) = self.loops.as_mut().filter(|loops| !loops.contains_key(&key)) else { return Ok(()) };
        self.executor.compute.context().make_current()?;
        let address = Address::Arena(self.plan.locate(count).bytes.start);
        match conditional_graph(&mut self.executor, &bodies(&self.variants[program], count), address) {
            Ok(graph) => _ = loops.insert(key, graph),
            Err(error) => {
                self.loops = None;
                self.fallbacks.push(Fallback::Loop { cause: error.to_string() });
            }
        }
        Ok(())
    }

    fn repeat(&mut self, program: &str, count: &str) -> Result<(), Error> {
        self.prepare_repeat(program, count)?;
        let Some(loops) = &self.loops else { return launch_ahead(self, program, count) };
        self.executor.compute.context().make_current()?;
        self.executor.compute.replay(&loops[&[program, count].map(String::from)])
    }

    fn run_op(&mut self, program: &str, op: usize) -> Result<(), Error> {
        self.variant(program)?.ops[op].iter().filter_map(Command::alone).try_for_each(|command| self.enqueue(&command))
    }

    fn time_ops(&mut self, program: &str) -> Result<Vec<Duration>, Error> {
        let variant = self.variant(program)?;
        let events = (0..=variant.ops.len()).map(|_| Event::new(self.executor.compute.context(), true));
        let events = events.collect::<Result<Vec<_>, _>>()?;
        self.executor.compute.record(&events[0])?;
        for (commands, after) in variant.ops.iter().zip(&events[1..]) {
            commands.iter().filter_map(Command::alone).try_for_each(|command| self.enqueue(&command))?;
            self.executor.compute.record(after)?;
        }
        self.watchdog.wait_for(&events[variant.ops.len()])?;
        events.windows(2).map(|pair| Ok(Duration::from_secs_f64(pair[0].seconds_until(&pair[1])?.max(0.0)))).collect()
    }

    fn broadcast(&mut self, name: &str) -> Result<(), Error> {
        let bytes = self.plan.locate(name).bytes.clone();
        if self.host_peers.is_some() {
            return self.through_host(&bytes, Collective::broadcast);
        }
        let Some(mut nccl) = self.watchdog.nccl() else { return Ok(()) };
        self.executor.compute.context().make_current()?;
        let (address, floats) = self.executor.floats(&bytes);
        // SAFETY: the bytes are in the arena, which outlives the work on its streams.
        Ok(unsafe { nccl.broadcast(address, floats, self.executor.compute.raw()) }?)
    }
}

impl Drop for CudaDevice {
    /// NCCL does not let go of a communicator that graphs refer to, and only an abort ends a collective whose peer
    /// is gone. Memory is freed after both, and never while NCCL may still use it.
    fn drop(&mut self) {
        drop(self.executor.compute.context().make_current());
        self.variants.clear();
        self.loops = None;
        if self.watchdog.nccl().is_none_or(|mut nccl| nccl.abort()) {
            drop(self.executor.synchronize());
        } else {
            self.executor.compute.context().abandon();
        }
    }
}
