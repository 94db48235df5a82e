//! A plan's programs, lowered at each of their sizes and made ready to run.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use lockstep_graph::{Plan, Program};

use super::Cuda;
use super::command::{Command, Matmul};
use super::driver::CapturedGraph;
use super::executor::Executor;
use super::lower::lower;
use super::matmul::{Chooser, Problem};
use super::shape_bucket::ShapeBucket;
use super::transfer::{Transfers, Watchdog};
use crate::{Error, Fallback};

/// The environment variable that names a file for the times of cuBLASLt's algorithms.
pub const MATMUL_TIMES: &str = "LOCKSTEP_MATMUL_TIMES";

/// A program at one shape bucket of row counts.
pub struct Variant {
    pub shape_bucket: ShapeBucket,
    /// The commands of each op.
    pub ops: Vec<Vec<Command>>,
    pub captured: Option<CapturedGraph>,
}

impl Variant {
    fn commands(&self) -> impl Iterator<Item = &Command> {
        self.ops.iter().flatten()
    }

    fn collectives(&self) -> impl Iterator<Item = &Command> {
        self.commands().filter(|command| matches!(command, Command::StartAllReduce(_) | Command::AwaitAllReduce(_)))
    }
}

pub struct Variants {
    /// The programs in the plan's order, each with its smallest variant first.
    programs: Vec<(&'static str, Vec<Variant>)>,
    /// The tables that their kernels read.
    pub constants: Vec<u64>,
}

impl Variants {
    pub fn lower(cuda: &Cuda, plan: &Plan) -> Self {
        let mut constants = Vec::new();
        let lowered = |program: &Program| (program.name, lower_at_each_size(cuda, plan, program, &mut constants));
        let programs = plan.programs.iter().map(lowered).collect();
        Self { programs, constants }
    }

    pub fn matmul_streams(&self) -> usize {
        1 + usize::from(
            self.all().flat_map(Variant::commands).any(|command| matches!(command, Command::MatmulBeside(_))),
        )
    }

    pub fn prepare_kernels(&self, executor: &mut Executor) -> Result<(), Error> {
        for command in self.all().flat_map(Variant::commands) {
            if let Command::Launch(launch) = command {
                executor.prepare_launch(launch)?;
            }
        }
        Ok(())
    }

    /// Checks each distinct matmul, which also has cuBLASLt load its kernel before any capture. Overwrites the arena.
    pub fn choose_matmuls(
        &self,
        cuda: &Cuda,
        executor: &mut Executor,
        transfers: &mut Transfers,
    ) -> Result<Vec<Fallback>, Error> {
        let mut chooser = Chooser { executor, transfers };
        let mut fallbacks = Vec::new();
        for matmul in distinct_matmuls(self.all()) {
            fallbacks.extend(chooser.choose(matmul, &cuda.matmul_fallbacks)?);
        }
        if let Some(file) = std::env::var_os(MATMUL_TIMES) {
            let largest = self.programs.iter().filter_map(|(_, variants)| variants.last());
            for matmul in distinct_matmuls(largest) {
                chooser.time_algorithms(matmul, file.as_ref())?;
            }
        }
        Ok(fallbacks)
    }

    /// The collectives of each program once, since they are the same at every size.
    pub fn collectives(&self) -> impl Iterator<Item = &Command> {
        self.programs.iter().flat_map(|(_, variants)| variants[0].collectives())
    }

    /// Captures all or none. Where the host sums the gradients, a program with collectives is never captured.
    pub fn capture(&mut self, executor: &Executor, watchdog: &Watchdog, host_sums: bool) -> Result<(), Error> {
        let capture = |variant: &Variant| {
            let waits_for_host = host_sums && variant.collectives().next().is_some();
            if waits_for_host || variant.commands().next().is_none() {
                return Ok(None);
            }
            let enqueue = || variant.commands().try_for_each(|command| executor.enqueue(command, watchdog));
            executor.compute.capture(enqueue).map(Some)
        };
        let graphs: Vec<_> = self.all().map(capture).collect::<Result<_, Error>>()?;
        let variants = self.programs.iter_mut().flat_map(|(_, variants)| variants);
        for (variant, graph) in variants.zip(graphs) {
            variant.captured = graph;
        }
        Ok(())
    }

    pub fn into_shared(self) -> BTreeMap<&'static str, Vec<Arc<Variant>>> {
        let shared = |(name, variants): (_, Vec<Variant>)| (name, variants.into_iter().map(Arc::new).collect());
        self.programs.into_iter().map(shared).collect()
    }

    fn all(&self) -> impl Iterator<Item = &Variant> {
        self.programs.iter().flat_map(|(_, variants)| variants)
    }
}

fn lower_at_each_size(cuda: &Cuda, plan: &Plan, program: &Program, constants: &mut Vec<u64>) -> Vec<Variant> {
    let variant = |shape_bucket| {
        let ops = lower(cuda, plan, program, &shape_bucket, constants);
        Variant { shape_bucket, ops, captured: None }
    };
    ShapeBucket::all(&program.graph, cuda.usual_rows).into_iter().map(variant).collect()
}

fn distinct_matmuls<'a>(variants: impl Iterator<Item = &'a Variant>) -> impl Iterator<Item = &'a Matmul> {
    let mut seen = HashSet::new();
    variants.flat_map(Variant::commands).filter_map(move |command| match command {
        Command::Matmul(matmul) | Command::MatmulBeside(matmul) if seen.insert(Problem::of(matmul)) => Some(matmul),
        _ => None,
    })
}
