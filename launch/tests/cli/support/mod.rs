//! A folder in which to run `lockstep`, and readers for what it leaves there.

#[cfg(target_os = "linux")]
mod faults;
pub mod http;
mod process;
#[cfg(target_os = "linux")]
mod ranks;
mod runs;

use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;

use flate2::write::GzEncoder;
use lockstep_text::grammar;
use serde_json::Value;
use tempfile::TempDir;

#[cfg(target_os = "linux")]
pub use faults::{Effect, Fault};
pub use process::{Outcome, Running};
#[cfg(target_os = "linux")]
pub use ranks::{Ranks, is_frozen, process_status, side_by_side, wait_until};
pub use runs::{column, distance, flat};

const TINY: &str = "--hidden-size 16 --num-heads 2 --filter-size 32 --num-hidden-layers 1 --batch-size 256 \
                    --learning-rate 0.2 --warmup-steps 5 --dtype fp32 --log-steps 1";

pub const BINARY: &str = env!("CARGO_BIN_EXE_lockstep");
pub const PAIRS: usize = 40;

#[derive(Clone)]
pub struct Sandbox {
    folder: Rc<TempDir>,
    /// Commands run with this many simulated GPUs, and use them.
    gpus: Option<usize>,
    /// The flag that says how many.
    threads: &'static str,
    environment: Vec<(&'static str, OsString)>,
    /// The binary, after whatever starts it.
    program: Vec<String>,
}

impl Sandbox {
    /// Starts with `golden/`, the text corpus `en` and `de`, and the corpus of ids `source` and `target`.
    pub fn new() -> Self {
        let (folder, program) = (Rc::new(tempfile::tempdir().unwrap()), vec![BINARY.into()]);
        let sandbox = Self { folder, gpus: None, threads: "--threads 1", environment: Vec::new(), program };
        let sandbox = sandbox.with("LOCKSTEP_CACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"));
        let golden = Path::new(env!("CARGO_MANIFEST_DIR")).join("../golden");
        std::os::unix::fs::symlink(golden, sandbox.path("golden")).unwrap();
        let (english, german): (Vec<_>, Vec<_>) = grammar::generate(PAIRS, 0).train.into_iter().unzip();
        sandbox.write_lines("en", english);
        sandbox.write_lines("de", german);
        for (name, stride) in [("source", 7), ("target", 5)] {
            let line = |pair: usize| spaced((0..1 + pair * stride % 11).map(|at| 2 + (pair * 3 + at * stride) % 39));
            sandbox.write_lines(name, (0..PAIRS).map(line));
        }
        sandbox
    }

    /// The same folder, on a machine with simulated GPUs.
    #[cfg(target_os = "linux")]
    pub fn on_gpus(&self, count: usize) -> Self {
        Self { gpus: Some(count), ..self.clone() }
    }

    #[cfg(target_os = "linux")]
    pub fn with_default_threads(&self) -> Self {
        Self { threads: "", ..self.clone() }
    }

    /// The same folder, with one more environment variable.
    pub fn with(&self, variable: &'static str, value: impl Into<OsString>) -> Self {
        let mut other = self.clone();
        other.environment.push((variable, value.into()));
        other
    }

    /// The same folder, with `launcher`, which is cut at spaces, starting `binary`.
    #[cfg(target_os = "linux")]
    pub fn through(&self, launcher: &str, binary: &str) -> Self {
        Self { program: launcher.split_whitespace().chain([binary]).map(str::to_owned).collect(), ..self.clone() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn write_lines(&self, name: &str, lines: impl IntoIterator<Item = impl AsRef<str>>) {
        self.write(name, lines.into_iter().map(|line| line.as_ref().to_owned() + "\n").collect::<String>());
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn lines(&self, name: &str) -> Vec<String> {
        self.read(name).lines().map(str::to_owned).collect()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    pub fn json_lines(&self, name: &str) -> Vec<Value> {
        self.read(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// `line` is what follows `lockstep`, and is cut at spaces.
    pub fn start(&self, line: &str) -> Running {
        let (name, flags) = line.split_once(' ').unwrap_or((line, ""));
        let (program, arguments) = self.program.split_first().unwrap();
        let (mut command, device) = match self.gpus {
            None => (Command::new(program), "--device cpu"),
            Some(count) => {
                let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/with-simulated-gpus"));
                script.arg(count.to_string()).arg(program).env_remove("CUDA_VISIBLE_DEVICES");
                (script, "--device cuda")
            }
        };
        // A test's own flags come later, and so win.
        let computes = matches!(name, "demo" | "train" | "translate" | "eval" | "score" | "serve");
        let [device, threads] = if computes { [device, self.threads] } else { [""; 2] };
        command.current_dir(self.folder.path()).envs(self.environment.iter().cloned());
        command.args(arguments).args([name, device, threads, flags].into_iter().flat_map(str::split_whitespace));
        Running::start(command)
    }

    pub fn run(&self, line: &str) -> Outcome {
        self.start(line).finish()
    }

    /// Starts to train a tiny model on the corpus of ids.
    pub fn start_training(&self, run: &str, flags: &str) -> Running {
        self.start(&format!("train --ids --source source --target target --model-dir {run} {TINY} {flags}"))
    }

    pub fn train(&self, run: &str, flags: &str) -> Outcome {
        self.start_training(run, flags).finish()
    }

    /// Starts to train a tiny model on the files that `flags` name.
    pub fn start_training_on(&self, run: &str, flags: &str) -> Running {
        self.start(&format!("train --model-dir {run} {TINY} {flags}"))
    }

    pub fn train_on(&self, run: &str, flags: &str) -> Outcome {
        self.start_training_on(run, flags).finish()
    }

    /// Trains `model`, which has the sizes of the golden one, on the golden batch with the golden recipe.
    pub fn train_golden(&self, model: &str, run: &str, flags: &str) -> Outcome {
        let batch = self.json("golden/transformer/batch.json");
        self.write_lines("golden.source", id_lines(&batch["sources"]));
        self.write_lines("golden.target", id_lines(&batch["targets"]));
        self.run(&format!(
            "train --ids --source golden.source --target golden.target --init-from {model} --model-dir {run} \
             --dropout 0 --learning-rate 0.1 --warmup-steps 3 --train-steps 5 --dtype fp32 --log-steps 1 {flags}"
        ))
    }
}

/// A line of ids for each list in `lists`.
pub fn id_lines(lists: &Value) -> Vec<String> {
    lists.as_array().unwrap().iter().map(|ids| spaced(ids.as_array().unwrap())).collect()
}

pub fn spaced(words: impl IntoIterator<Item = impl ToString>) -> String {
    words.into_iter().map(|word| word.to_string()).collect::<Vec<_>>().join(" ")
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

pub fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), <_>::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

/// A linear congruential generator, from its seed.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}
