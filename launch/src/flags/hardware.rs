//! The flags that say where work is done.

use std::path::PathBuf;

use clap::Args;
use lockstep_coordinator::cluster::NetworkConfig;
use lockstep_coordinator::hardware::WantedWorkers;
use lockstep_coordinator::inference::InferenceConfig;
use lockstep_engine::{DeviceChoice, DeviceOptions};
use lockstep_protocol::Timeout;

use super::languages::LanguageFlags;
use super::values::{choice, count};

#[derive(Args, Clone)]
#[command(next_help_heading = "Hardware")]
pub struct DeviceFlags {
    /// Where to compute; `auto` is the GPUs if they can be used, else the CPU
    #[arg(long, default_value_t, value_parser = choice::<DeviceChoice>())]
    device: DeviceChoice,
    /// CPU threads for each worker [default: the cores, shared among the workers]
    #[arg(long, value_name = "N", value_parser = count(1usize, 1024))]
    threads: Option<usize>,
    /// avx512-bf16, avx512, avx2, neon or portable [default: the best that the processor has]
    #[arg(long, value_name = "NAME")]
    cpu_instructions: Option<String>,
    /// Let a GPU's fp32 matmuls round their operands to 10 bits, which is much faster
    #[arg(long)]
    tf32: bool,
    /// Launch a GPU's work kernel by kernel; slower, but a way round a driver or NCCL that fails with CUDA graphs
    #[arg(long)]
    no_cuda_graphs: bool,
}

impl DeviceFlags {
    pub fn options(&self) -> DeviceOptions {
        let Self { device, threads, cpu_instructions, tf32, no_cuda_graphs } = self.clone();
        DeviceOptions { device, threads, cpu_instructions, tf32, no_cuda_graphs }
    }
}

/// The workers that translate or score.
#[derive(Args, Clone)]
#[command(next_help_heading = "Hardware")]
pub struct WorkerFlags {
    /// Processes that share the sentences, each with a GPU or a share of the cores [default: 1]
    #[arg(long, visible_alias = "num-gpus", value_name = "N", value_parser = count(1usize, 256))]
    workers: Option<usize>,
    /// Allow more workers than GPUs
    #[arg(long)]
    share_gpus: bool,
}

impl WorkerFlags {
    pub fn wanted(&self) -> WantedWorkers {
        WantedWorkers { count: self.workers, may_share_gpus: self.share_gpus, reserved_gpu: None }
    }

    pub fn inference(&self, models: Vec<PathBuf>, text: &LanguageFlags, device: &DeviceFlags) -> InferenceConfig {
        let timeout = Timeout::DEFAULT;
        InferenceConfig {
            models,
            ids: false,
            languages: text.languages(),
            device: device.options(),
            workers: self.wanted(),
            timeout,
        }
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Clusters and failures")]
pub struct ClusterFlags {
    /// The network over which ranks on several hosts talk, such as ib0 [default: any that answers]
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// Where rank 0 listens for the ranks that a launcher started [default: a free port]
    #[arg(long, value_name = "N", value_parser = count(1, u16::MAX))]
    port: Option<u16>,
    /// How long a worker may be silent, or take over a micro-batch, before it counts as dead
    #[arg(long, value_name = "SECONDS", default_value_t = Timeout::DEFAULT.seconds)]
    #[arg(value_parser = count(1, u64::from(u32::MAX)))]
    timeout: u64,
}

impl ClusterFlags {
    pub fn network(&self) -> NetworkConfig {
        NetworkConfig { interface: self.interface.clone(), port: self.port, timeout: Timeout { seconds: self.timeout } }
    }
}
