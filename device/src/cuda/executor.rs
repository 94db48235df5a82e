//! Puts commands on the GPU's streams: one computes, one multiplies beside it, and one sums gradients.

use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::Range;

use super::Cuda;
use super::command::{Address, Argument, Command, Launch, Matmul, Module};
use super::driver::{Context, Event, Function, LoadedModule, Memory, Stream};
use super::kernels::Compilation;
use super::matmul::{Algorithm, CublasLt, Problem, plain_launch};
use super::transfer::Watchdog;
use crate::Error;

pub struct Executor {
    functions: BTreeMap<(Module, &'static str), Function>,
    modules: BTreeMap<Module, LoadedModule>,
    compilation: Compilation,
    cublaslt: CublasLt,
    pub arena: Memory,
    pub constants: Memory,
    stream_order: Event,
    pub compute: Stream,
    beside: Stream,
    communicate: Stream,
}

impl Executor {
    pub fn new(cuda: &Cuda, arena_bytes: usize, constant_bytes: usize, matmul_streams: usize) -> Result<Self, Error> {
        let context = Context::new(cuda.ordinal)?;
        let compute = Stream::new(&context, false)?;
        Ok(Self {
            functions: BTreeMap::new(),
            modules: BTreeMap::new(),
            compilation: Compilation::new(cuda.capability),
            arena: Memory::zeroed(&compute, arena_bytes)?,
            constants: Memory::zeroed(&compute, constant_bytes)?,
            cublaslt: CublasLt::new(cuda, &compute, matmul_streams)?,
            stream_order: Event::new(&context, false)?,
            beside: Stream::new(&context, false)?,
            communicate: Stream::new(&context, true)?,
            compute,
        })
    }

    /// From now on, matmuls like `matmul` run by cuBLASLt's algorithm at `index`.
    pub fn use_algorithm(&mut self, matmul: &Matmul, index: usize) -> Result<Algorithm, Error> {
        self.cublaslt.choose(Problem::of(matmul), self.resolve(matmul.bias), index)
    }

    /// From now on, matmuls like `matmul` run by our own kernel.
    pub fn use_plain_matmul(&mut self, matmul: &Matmul) -> Result<(), Error> {
        self.cublaslt.forget(&Problem::of(matmul));
        self.prepare_launch(&plain_launch(matmul))
    }

    /// `None` for the plain kernel.
    pub fn algorithm_index(&self, matmul: &Matmul) -> Option<usize> {
        self.cublaslt.chosen(&Problem::of(matmul)).map(|algorithm| algorithm.index)
    }

    /// Without NCCL in `watchdog`, collectives do nothing.
    pub fn enqueue(&self, command: &Command, watchdog: &Watchdog) -> Result<(), Error> {
        match command {
            Command::Launch(launch) => self.launch(launch, &self.compute),
            Command::Matmul(matmul) => self.multiply(matmul, false),
            Command::MatmulBeside(matmul) => {
                self.beside.wait_for_stream(&self.compute, &self.stream_order)?;
                self.multiply(matmul, true)
            }
            Command::Join => self.compute.wait_for_stream(&self.beside, &self.stream_order),
            Command::StartAllReduce(bytes) => {
                let Some(mut nccl) = watchdog.nccl() else { return Ok(()) };
                self.communicate.wait_for_stream(&self.compute, &self.stream_order)?;
                let (address, floats) = self.floats(bytes);
                // SAFETY: the bytes are in the arena, which outlives the work on its streams.
                Ok(unsafe { nccl.all_reduce(address, floats, self.communicate.raw()) }?)
            }
            // It also waits for those started since, which costs nothing while all are awaited together.
            Command::AwaitAllReduce(_) if watchdog.nccl().is_some() => {
                self.compute.wait_for_stream(&self.communicate, &self.stream_order)
            }
            Command::AwaitAllReduce(_) => Ok(()),
        }
    }

    /// The address and the length in floats of some bytes of the arena.
    pub fn floats(&self, bytes: &Range<usize>) -> (u64, usize) {
        (self.resolve(Address::Arena(bytes.start)), bytes.len() / size_of::<f32>())
    }

    pub fn synchronize(&self) -> Result<(), Error> {
        self.communicate.synchronize().and(self.beside.synchronize()).and(self.compute.synchronize())
    }

    /// Compiles and loads the kernel, which a capture would not allow.
    pub fn prepare_launch(&mut self, launch: &Launch) -> Result<(), Error> {
        let compiled = self.compilation.checked(launch)?;
        if !self.modules.contains_key(&launch.module) {
            self.modules.insert(launch.module.clone(), LoadedModule::new(self.compute.context(), &compiled.image)?);
        }
        if let Entry::Vacant(entry) = self.functions.entry((launch.module.clone(), launch.kernel)) {
            entry.insert(self.modules[&launch.module].function(launch.kernel)?);
        }
        Ok(())
    }

    fn resolve(&self, address: Address) -> u64 {
        match address {
            Address::Null => 0,
            Address::Arena(offset) => self.arena.address() + offset as u64,
            Address::Constant(offset) => self.constants.address() + offset as u64,
        }
    }

    fn launch(&self, launch: &Launch, stream: &Stream) -> Result<(), Error> {
        let function = self.functions[&(launch.module.clone(), launch.kernel)];
        let geometry = [launch.blocks[0], launch.blocks[1], launch.threads];
        stream.launch(function, geometry.map(|size| size as u32), &self.packed(&launch.arguments))
    }

    fn multiply(&self, matmul: &Matmul, is_beside: bool) -> Result<(), Error> {
        let stream = if is_beside { &self.beside } else { &self.compute };
        let problem = Problem::of(matmul);
        if self.cublaslt.chosen(&problem).is_none() {
            return self.launch(&plain_launch(matmul), stream);
        }
        let a_b_c_d = matmul.a_b_c_d().map(|address| self.resolve(address));
        self.cublaslt.run(&problem, a_b_c_d, self.resolve(matmul.bias), stream, is_beside)
    }

    /// Packs the arguments, each at a multiple of its own size.
    fn packed(&self, arguments: &[Argument]) -> Vec<u8> {
        let mut packed = Vec::new();
        let mut append = |bytes: &[u8]| {
            packed.resize(packed.len().next_multiple_of(bytes.len()), 0);
            packed.extend(bytes);
        };
        for argument in arguments {
            match *argument {
                Argument::Pointer(address) => append(&self.resolve(address).to_ne_bytes()),
                Argument::U32(value) => append(&value.to_ne_bytes()),
                Argument::U64(value) => append(&value.to_ne_bytes()),
                Argument::F32(value) => append(&value.to_ne_bytes()),
                Argument::F64(value) => append(&value.to_ne_bytes()),
            }
        }
        packed
    }
}
