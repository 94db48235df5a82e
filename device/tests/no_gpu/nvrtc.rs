//! The kernels of the real models, through NVIDIA's own compiler. `LOCKSTEP_TEST_CUDA` chooses an older release of it,
//! among those that `scripts/fetch-nvidia` knows.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use lockstep_device::cuda::Cuda;
use lockstep_graph::Plan;
use lockstep_model::decode::beam::BeamSearch;
use lockstep_model::scoring::Scoring;
use lockstep_model::training;
use lockstep_nvidia::Library;
use lockstep_spec::{
    Activation, Biases, Conventions, DecodeOptions, Ensemble, ModelSpec, Norm, Positions, Precision, Quantization,
    Recipe, Sampling, Variant, WeightRanges,
};

use crate::{BASE, BIG, HOPPER, gpu};

/// Set for the process that compiles.
const CHILD: &str = "LOCKSTEP_NVRTC_TEST";

const BLACKWELL: u32 = 100;

const WITH_ALL_PASSES: ModelSpec = ModelSpec {
    variant: Variant {
        norm: Norm::Batch,
        activation: Activation::Relu6,
        quantization: Some(Quantization { bits: 8, weight_ranges: WeightRanges::Channel }),
        ..Variant::PLAIN
    },
    ..BASE
};

/// As T5's and BART's, which between them have every other option that picks a kernel.
const LIKE_T5: ModelSpec = ModelSpec {
    variant: Variant {
        norm: Norm::Rms,
        activation: Activation::GeluTanh,
        gated: true,
        conventions: Conventions {
            scale_attention: false,
            scale_output: true,
            positions: Positions::Relative { buckets: 32, max_distance: 128 },
            ..Conventions::DEFAULT
        },
        ..Variant::PLAIN
    },
    ..BASE
};
const LIKE_BART: ModelSpec = ModelSpec {
    variant: Variant {
        activation: Activation::Gelu,
        post_norm: true,
        biases: Biases::All,
        output_bias: true,
        conventions: Conventions { positions: Positions::Learned { count: 512, unused: 2 }, ..Conventions::DEFAULT },
        ..Variant::PLAIN
    },
    ..BASE
};

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn older_cuda() -> Option<String> {
    env::var("LOCKSTEP_TEST_CUDA").ok()
}

fn real_libraries() -> PathBuf {
    repository().join(match older_cuda() {
        None => "target/nvidia/nvidia/cu13/lib".into(),
        Some(version) if version.starts_with("12.") => format!("target/nvidia-{version}/nvidia/cuda_nvrtc/lib"),
        Some(version) => format!("target/nvidia-{version}/nvidia/cu13/lib"),
    })
}

/// Otherwise NVRTC leaves PTX for the driver, and the assembler's log has no entry. It knows Blackwell from 12.8.
fn is_assembled(kernel: &str, capability: u32) -> bool {
    match older_cuda().as_deref() {
        Some("12.1") => capability < BLACKWELL && kernel != "set_loop_condition",
        Some("12.4") => capability < BLACKWELL,
        _ => true,
    }
}

/// A process chooses its NVRTC once, and this one may have the simulator's. So the test runs again in another.
fn with_real_nvrtc(test: &str, body: impl FnOnce()) {
    if env::var_os(CHILD).is_some() {
        let loaded = lockstep_nvidia::load(Library::Nvrtc).unwrap();
        assert_eq!(loaded.path.parent().unwrap(), real_libraries());
        assert!(older_cuda().is_none_or(|version| version == loaded.version), "{loaded:?}");
        return body();
    }
    assert!(Command::new(repository().join("scripts/fetch-nvidia")).args(older_cuda()).status().unwrap().success());
    let output = Command::new(env::current_exe().unwrap())
        .args([&format!("nvrtc::{test}"), "--exact", "--nocapture"])
        .env(CHILD, "1")
        .env("LD_LIBRARY_PATH", real_libraries())
        .env("LOCKSTEP_CACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("nvrtc"))
        .output()
        .unwrap();
    let [report, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    print!("{report}");
    assert!(output.status.success() && report.contains(" 1 passed"), "{errors}");
}

/// For training and for search.
fn plans(gpu: &Cuda, sizes: ModelSpec, precision: Precision) -> Vec<Plan> {
    let mut recipe = Recipe { batch_size: 8192, precision, ..Recipe::default() };
    let mut capacity = training::Capacity::alone(recipe.batch_size, 256);
    if sizes == BIG {
        recipe.optimizer.kind = lockstep_spec::OptimizerKind::Muon;
        capacity.sharding.workers = 2;
    }
    let is_integer = sizes.variant.quantization.is_some() && precision == Precision::Fp32;
    let search = BeamSearch {
        settings: DecodeOptions {
            precision: if is_integer { Precision::Int8 } else { precision },
            no_repeat_ngram_size: if sizes == LIKE_BART { 3 } else { 0 },
            ..DecodeOptions::default()
        },
        n_best: 1,
        max_sentences: 64,
        max_source_length: 256,
    };
    let mut plans = vec![training::plan(sizes, &recipe, capacity, gpu), search.plan(sizes, gpu)];
    if sizes == BASE {
        let twice = Ensemble::new(vec![sizes; 2]);
        let settings = DecodeOptions { beam_size: 1, sampling: Some(Sampling::default()), ..search.settings };
        plans.push(BeamSearch { settings, ..search }.plan(twice.clone(), gpu));
        plans.push(Scoring { precision, label_smoothing: 0.0, max_length: 256, capacity: 512 }.plan(twice, gpu));
    }
    plans.into_iter().map(Result::unwrap).collect()
}

/// Compiling also checks each launch's arguments against the PTX. Returns the kernels that are launched.
fn compile_every_plan(capability: u32) -> BTreeSet<String> {
    let mut launched = BTreeSet::new();
    let mut most_registers = BTreeMap::new();
    let mut modes = vec![(Precision::Fp32, false), (Precision::Fp16, false)];
    if capability >= Cuda::AMPERE {
        modes.push((Precision::Bf16, false));
        modes.extend([Precision::Fp32, Precision::Fp16, Precision::Bf16].map(|precision| (precision, true)));
    }
    for (precision, tensor_cores) in modes {
        let gpu = gpu(capability, tensor_cores);
        let place = format!("{precision} on sm_{capability}");
        for plan in
            [BASE, BIG, WITH_ALL_PASSES, LIKE_T5, LIKE_BART].into_iter().flat_map(|sizes| plans(&gpu, sizes, precision))
        {
            let report = gpu.compile(&plan).unwrap_or_else(|error| panic!("{place}: {error}"));
            assert!(!report.log.contains("warning"), "{place}:\n{}", report.log);
            let usages = usages(&report.log);
            let assembled = report.defined.iter().filter(|kernel| is_assembled(kernel, capability));
            assert!(assembled.eq(usages.keys()), "{place}: the log lacks kernels:\n{}", report.log);
            for (kernel, usage) in usages {
                assert!(capability != HOPPER || usage.spilled_bytes == 0, "{place}: {kernel} has {usage:?}");
                let most: &mut Usage = most_registers.entry(kernel).or_default();
                *most = most.most(usage);
            }
            launched.extend(report.launched);
        }
    }
    most_registers.iter().for_each(|(kernel, usage)| println!("sm_{capability}: {kernel}: {usage:?}"));
    launched
}

#[derive(Clone, Copy, Debug, Default)]
struct Usage {
    registers: usize,
    shared_bytes: usize,
    spilled_bytes: usize,
}

impl Usage {
    fn most(self, other: Self) -> Self {
        Self {
            registers: self.registers.max(other.registers),
            shared_bytes: self.shared_bytes.max(other.shared_bytes),
            spilled_bytes: self.spilled_bytes.max(other.spilled_bytes),
        }
    }
}

/// Reads the assembler's log. A kernel that was compiled more than once gets its worst figures.
fn usages(log: &str) -> BTreeMap<String, Usage> {
    let mut usages = BTreeMap::new();
    for entry in log.split("Compiling entry function '").skip(1) {
        let numbers_before = |unit: &str| {
            let starts = entry.match_indices(unit).map(|(start, _)| start);
            starts.map(|start| entry[..start].rsplit(' ').next().unwrap().parse::<usize>().unwrap()).max()
        };
        let usage = Usage {
            registers: numbers_before(" registers").unwrap(),
            shared_bytes: numbers_before(" bytes smem").unwrap_or(0),
            spilled_bytes: numbers_before(" bytes spill").unwrap(),
        };
        let known: &mut Usage = usages.entry(entry.split('\'').next().unwrap().to_owned()).or_default();
        *known = known.most(usage);
    }
    usages
}

/// Read from the folder, so that a file which no plan compiles counts too.
fn kernels_in_the_source() -> BTreeSet<String> {
    let mut kernels = BTreeSet::new();
    for file in fs::read_dir(repository().join("device/src/cuda/kernels")).unwrap() {
        for definition in fs::read_to_string(file.unwrap().path()).unwrap().split("__global__").skip(1) {
            let mut before_brackets = definition.split('(').map(|text| text.split_whitespace().last().unwrap());
            kernels.insert(before_brackets.find(|&word| word != "__launch_bounds__").unwrap().to_owned());
        }
    }
    kernels
}

#[test]
fn turing_compiles() {
    with_real_nvrtc("turing_compiles", || _ = compile_every_plan(Cuda::OLDEST_CAPABILITY));
}

#[test]
fn ampere_compiles() {
    with_real_nvrtc("ampere_compiles", || _ = compile_every_plan(Cuda::AMPERE));
}

#[test]
fn hopper_launches_every_kernel_and_spills_no_register() {
    with_real_nvrtc("hopper_launches_every_kernel_and_spills_no_register", || {
        assert_eq!(compile_every_plan(HOPPER), kernels_in_the_source());
    });
}

#[test]
fn blackwell_compiles() {
    with_real_nvrtc("blackwell_compiles", || _ = compile_every_plan(BLACKWELL));
}
