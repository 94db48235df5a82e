//! Scoring checkpoints beside training and in jobs of their own, and the other commands that take a trained model.

mod average;
pub mod beside_training;
mod best;
mod comparing;
pub mod faults;
pub mod job;
pub mod score;
pub mod streaming;
mod watch;

use serde_json::Value;

use crate::signals::workers_of;
use crate::support::{Effect, Fault, Running, Sandbox, id_lines, is_frozen, number, wait_until};

/// The set `test`, with a short search.
pub const TEST_SET: &str = "--bleu-source test.source --bleu-ref test.target --extra-decode-length 2";

/// With the first pairs of the corpus of ids as the set `test`.
pub fn with_test_set(pairs: usize) -> Sandbox {
    let sandbox = Sandbox::new();
    for side in ["source", "target"] {
        sandbox.write_lines(&format!("test.{side}"), &sandbox.lines(side)[..pairs]);
    }
    sandbox
}

/// Writes the first of them to `input`.
fn golden_sources(sandbox: &Sandbox, count: usize) -> Vec<String> {
    let sources = id_lines(&sandbox.json("golden/beam/cases.json")["sources"])[..count].to_vec();
    sandbox.write_lines("input", &sources);
    sources
}

/// The run's `eval` events.
pub fn scores(sandbox: &Sandbox, run: &str) -> Vec<Value> {
    sandbox.events(run).into_iter().filter(|event| event["event"] == "eval").collect()
}

pub fn steps(scores: &[Value]) -> Vec<u64> {
    scores.iter().map(|score| number(&score["step"]) as u64).collect()
}

/// Without the fields that depend on the clock, or on which command wrote them.
pub fn comparable(mut scores: Vec<Value>) -> Vec<Value> {
    for score in &mut scores {
        let varies = |field: &str| ["event", "scheduled", "checksum", "sentences_per_second"].contains(&field);
        score.as_object_mut().unwrap().retain(|field, _| !varies(field));
    }
    scores
}

/// Strikes the first evaluator as it opens the checkpoint of `step`. Rank 0 has its number, but only writes there.
pub fn on_loading(step: u64, effect: Effect) -> Fault {
    Fault::on_disk(0, "open", &format!("checkpoints/step-{step}/model"), effect)
}

pub fn frozen_worker(running: &Running) -> u32 {
    let frozen = || workers_of(running).into_iter().find(|&id| is_frozen(id));
    wait_until(|| frozen().is_some());
    frozen().unwrap()
}
