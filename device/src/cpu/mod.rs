//! The CPU device. Its results do not depend on the thread count: work is divided by output, and every sum is taken
//! in an order that only the shapes decide.

mod arena;
mod epilogue;
mod kernels;
mod matmul;
mod matrix;
mod pool;
mod prefetch;
mod simd;
mod small_matrix;

use std::ops::Range;
use std::time::{Duration, Instant};

use lockstep_collective::Collective;
use lockstep_graph::ops::Op;
use lockstep_graph::{Graph, Layout, Plan, Target, Value};

pub use kernels::BAND;
pub use simd::Level;

use crate::{Device, Download, Error};
use arena::Arena;
use kernels::{Kernels, Workspace};
use matmul::Matmuls;
use pool::{Pool, Team};

/// What to run on; enough to plan with.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    pub level: Level,
    pub threads: usize,
}

impl Target for Cpu {
    fn weight_layout(&self, backward: bool) -> Layout {
        if backward { Layout::PackedOverRows } else { Layout::PackedOverColumns }
    }

    fn packed_bytes(&self, value: &Value) -> usize {
        let rows = value.shape.rows.capacity();
        let columns = value.shape.columns;
        let (width, depth) = if value.layout == Layout::PackedOverRows { (columns, rows) } else { (rows, columns) };
        Matmuls::new(self.level, value.dtype).packed_words(width, depth) * size_of::<f32>()
    }

    fn workspace_bytes(&self, graph: &Graph, op: &Op) -> usize {
        let Workspace { per_thread, shared } = Workspace::of(graph, op);
        (self.threads * per_thread + shared) * size_of::<f32>()
    }

    fn lets_rows_grow(&self) -> bool {
        true
    }
}

impl Cpu {
    /// `plan` must have been made for `self`. Without a `group`, this worker is the only one.
    pub fn load(self, plan: Plan, group: Option<Box<dyn Collective>>) -> Result<Box<dyn Device>, Error> {
        let arena = Arena::new(plan.arena_bytes)?;
        let pool = Pool::new(self.threads).map_err(Error::Thread)?;
        Ok(Box::new(CpuDevice { level: self.level, plan, arena, pool, group }))
    }

    /// Refuses arenas of `bytes` in all that this machine cannot hold, before the system has to kill anything.
    pub fn check_memory(bytes: usize) -> Result<(), Error> {
        match arena::installed_memory() {
            Some(installed) if bytes > installed => {
                Err(Error::OutOfMemory { bytes, reason: format!("this machine has {} MiB", installed >> 20) })
            }
            _ => Ok(()),
        }
    }
}

struct CpuDevice {
    level: Level,
    plan: Plan,
    arena: Arena,
    pool: Pool,
    group: Option<Box<dyn Collective>>,
}

impl Device for CpuDevice {
    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn is_asynchronous(&self) -> bool {
        false
    }

    fn upload(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.arena.bytes()[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn start_download(&mut self, ranges: &[Range<usize>]) -> Result<Box<dyn Download>, Error> {
        let length: usize = ranges.iter().map(Range::len).sum();
        let mut words = vec![0; length.div_ceil(size_of::<u32>())];
        let mut rest: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        for range in ranges {
            rest.split_off_mut(..range.len())
                .expect("it was sized")
                .copy_from_slice(&self.arena.bytes()[range.clone()]);
        }
        Ok(Box::new(Copied { words, length }))
    }

    /// Kernels here go by the live counts alone.
    fn bound_rows(&mut self, _count: &str, _rows: usize) {}

    fn run(&mut self, program: &str) -> Result<(), Error> {
        (0..self.plan.program(program).graph.nodes().len()).try_for_each(|op| self.run_op(program, op))
    }

    fn repeat(&mut self, program: &str, count: &str) -> Result<(), Error> {
        while <dyn Device>::read_one::<u32>(self, count)? > 0 {
            self.run(program)?;
        }
        Ok(())
    }

    fn run_op(&mut self, program: &str, op: usize) -> Result<(), Error> {
        let program = self.plan.program(program);
        let op = &program.graph.nodes()[op].op;
        let operands = self.arena.operands(program);
        let workspace = operands.floats_at(self.plan.workspace.clone());
        let (scratch, shared) =
            workspace.split_at_mut(self.pool.threads() * Workspace::of(&program.graph, op).per_thread);
        let team = Team::new(&self.pool, scratch);
        Kernels { level: self.level, operands: &operands, team, shared }.run(op, &mut self.group)
    }

    fn time_ops(&mut self, program: &str) -> Result<Vec<Duration>, Error> {
        let ops = 0..self.plan.program(program).graph.nodes().len();
        ops.map(|op| {
            let started = Instant::now();
            self.run_op(program, op).map(|()| started.elapsed())
        })
        .collect()
    }

    fn broadcast(&mut self, name: &str) -> Result<(), Error> {
        let Some(group) = &mut self.group else { return Ok(()) };
        let bytes = self.plan.locate(name).bytes.clone();
        Ok(group.broadcast(bytemuck::cast_slice_mut(&mut self.arena.bytes()[bytes]))?)
    }
}

struct Copied {
    words: Vec<u32>,
    length: usize,
}

impl Download for Copied {
    fn wait(&mut self) -> Result<&[u8], Error> {
        Ok(&bytemuck::cast_slice(&self.words)[..self.length])
    }
}
