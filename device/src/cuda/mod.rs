//! The CUDA device. Programs are lowered to commands, captured as CUDA graphs and replayed; the host queues work and
//! waits only for what it reads back.

mod command;
mod count;
mod device;
mod driver;
mod executor;
mod kernels;
mod lower;
mod matmul;
mod repeat;
mod shape_bucket;
mod status;
mod transfer;
mod variants;

use std::collections::{BTreeMap, BTreeSet};

use lockstep_collective::{Collective, RenewableTimeout};
use lockstep_graph::ops::Op;
use lockstep_graph::{Graph, Layout, Plan, Target, Value};

use crate::{Device, Error};
use command::{Address, Command};
pub use count::{Counted, Work};
use kernels::Compilation;
pub use matmul::MAX_ALGORITHMS;
pub use shape_bucket::Bounds;
use shape_bucket::ShapeBucket;
pub use variants::MATMUL_TIMES;

/// A GPU, and how to use it; enough to plan with.
#[derive(Clone, Debug)]
pub struct Cuda {
    /// The index among the visible GPUs.
    pub ordinal: usize,
    pub name: String,
    /// As `nvidia-smi -L` writes it.
    pub uuid: String,
    /// Such as 90 for compute capability 9.0.
    pub capability: u32,
    pub memory_bytes: usize,
    pub multiprocessors: usize,
    /// It is in exclusive-process mode, so only MPS lets two processes use it at once.
    pub is_exclusive: bool,

    /// Attention runs on the tensor cores. Needs capability 80.
    pub tensor_core_attention: bool,
    /// Neighbouring ops share a kernel or run side by side, and a few rows are multiplied by a kernel of our own.
    pub fused_kernels: bool,
    /// Replay programs as CUDA graphs, rather than launch by launch.
    pub capture: bool,
    /// The GPU repeats a captured program by itself, rather than the host launching each run. Needs CUDA 12.6.
    pub conditional_loops: bool,
    /// NCCL's calls block, which leaves them without a deadline.
    pub blocking_nccl: bool,
    /// By a matmul's name, how many of cuBLASLt's algorithms to pass over. [`MAX_ALGORITHMS`] means all.
    pub matmul_fallbacks: BTreeMap<String, usize>,
    /// Lets fp32 matmuls round their operands to 10 bits.
    pub tf32: bool,
    /// The most rows of logits that the loss holds at a time.
    pub logit_rows: usize,
    /// The tokens on the longer side of a usual micro-batch, for the shape buckets to fit.
    pub usual_rows: Option<usize>,
}

/// The other workers.
pub enum Peers {
    /// Each has a GPU of its own. A wait that outlasts `timeout` fails. NCCL takes up to `max_sms` multiprocessors.
    Nccl { unique_id: String, rank: usize, workers: usize, max_sms: Option<u32>, timeout: RenewableTimeout },
    /// Some share a GPU, which NCCL refuses, so sums go through the host.
    Host(Box<dyn Collective>),
}

impl Target for Cuda {
    fn weight_layout(&self, _backward: bool) -> Layout {
        Layout::RowMajor
    }

    fn packed_bytes(&self, value: &Value) -> usize {
        unreachable!("`{}` was packed for another device", value.name)
    }

    fn workspace_bytes(&self, graph: &Graph, op: &Op) -> usize {
        lower::workspace_bytes(self, graph, op)
    }

    fn program_workspace_bytes(&self, graph: &Graph) -> usize {
        lower::program_workspace_bytes(self, graph)
    }

    fn runs_with_next(&self, graph: &Graph, position: usize) -> bool {
        self.fused_kernels && lower::runs_with_next(graph, position)
    }
}

impl Cuda {
    /// Turing. CUDA 13 compiles for nothing older.
    pub const OLDEST_CAPABILITY: u32 = 75;
    /// Ampere, which brought bf16 matmuls, TF32 and the instructions of our tensor-core attention.
    pub const AMPERE: u32 = 80;
    pub const HOPPER: u32 = 90;

    /// Every visible GPU, with the fast paths that it has. Never empty. It makes no context, so it takes no memory.
    pub fn visible() -> Result<Vec<Self>, Error> {
        driver::gpus()
    }

    /// Keeps the GPU's context until the result is dropped. Making one for each of several plans would take seconds.
    pub fn hold_context(&self) -> Result<impl Sized + use<>, Error> {
        driver::Context::new(self.ordinal)
    }

    /// `plan` must have been made for `self`. Without `peers`, this worker is the only one. With them, the device may
    /// be run only if no rank has [fallbacks](Device::fallbacks); otherwise all load it again, with those chosen.
    pub fn load(&self, plan: Plan, peers: Option<Peers>) -> Result<Box<dyn Device>, Error> {
        Ok(Box::new(device::CudaDevice::new(self, plan, peers)?))
    }

    /// Refuses arenas of `bytes` for each of `workers` that this GPU cannot hold. It goes by the GPU's whole memory
    /// and not by what is free, so that the choices made from it are the same on every run.
    pub fn check_memory(&self, bytes: usize, workers: usize) -> Result<(), Error> {
        // A reserve is kept for the context, the libraries' kernels and workspaces, and NCCL's buffers.
        let share = self.memory_bytes / workers;
        let usable = share - (share / 20 + (1 << 30)).min(share / 2);
        if bytes <= usable {
            return Ok(());
        }
        let reason = format!("GPU {} ({}) has room for {} MiB", self.ordinal, self.name, usable >> 20);
        Err(Error::OutOfMemory { bytes, reason })
    }

    /// Compiles the kernels that `plan` may launch, and checks each launch against its kernel's signature, which takes NVRTC and
    /// no GPU.
    pub fn compile(&self, plan: &Plan) -> Result<CompileReport, Error> {
        let mut compilation = Compilation::new(self.capability);
        let mut launched = BTreeSet::new();
        for program in &plan.programs {
            // The fewest rows have kernels of their own.
            let shape_buckets =
                [ShapeBucket::all(&program.graph, None).swap_remove(0), ShapeBucket::top(&program.graph)];
            let lowered = shape_buckets.map(|rows| lower::lower(self, plan, program, &rows, &mut Vec::new()));
            for command in lowered.iter().flatten().flatten() {
                let launch = match command {
                    Command::Launch(launch) => launch,
                    Command::Matmul(matmul) | Command::MatmulBeside(matmul) => &matmul::plain_launch(matmul),
                    Command::Join | Command::StartAllReduce(_) | Command::AwaitAllReduce(_) => continue,
                };
                compilation.checked(launch)?;
                launched.insert(launch.kernel.to_owned());
            }
        }
        if self.conditional_loops {
            let launch = repeat::set_loop_condition(0, Address::Null, 0);
            compilation.checked(&launch)?;
            launched.insert(launch.kernel.to_owned());
        }
        let modules = compilation.modules.values();
        Ok(CompileReport {
            launched,
            defined: modules.clone().flat_map(|module| module.signatures.keys().cloned()).collect(),
            log: modules.map(|module| module.log.as_str()).collect(),
        })
    }

    /// The shape bucket that a program runs at under `bounds`.
    pub fn covered_rows(&self, plan: &Plan, program: &str, bounds: &Bounds) -> Bounds {
        let mut all = ShapeBucket::all(&plan.program(program).graph, self.usual_rows);
        all.swap_remove(ShapeBucket::choose(all.iter(), bounds)).0
    }

    /// The kernels and libraries that carry out one op of a program under `bounds`, for messages.
    pub fn kernel_names(&self, plan: &Plan, program: &str, op: usize, bounds: &Bounds) -> String {
        let shape_bucket = ShapeBucket(self.covered_rows(plan, program, bounds));
        let ops = lower::lower(self, plan, plan.program(program), &shape_bucket, &mut Vec::new());
        // An op without commands is part of the kernel before it.
        let commands = ops[..=op].iter().rfind(|commands| !commands.is_empty()).into_iter().flatten();
        let mut names: BTreeSet<&str> = commands.filter_map(Command::alone).map(|command| command.name()).collect();
        if matches!(plan.program(program).graph.nodes()[op].op, Op::SumRows(_) | Op::LayerNormGradient(_)) {
            names.insert("add_band_sums");
        }
        Vec::from_iter(names).join(", ")
    }
}

pub struct CompileReport {
    pub launched: BTreeSet<String>,
    /// Every kernel of the files that were compiled.
    pub defined: BTreeSet<String>,
    /// The assembler's account of registers, shared memory and spills.
    pub log: String,
}
