//! A search stays on the GPU, looped by a conditional node or, with an older driver, launched ahead.

use serde_json::Value;

use super::trace::Trace;
use super::{DRIVER, FAIL};
use crate::golden::assert_searches_match;
use crate::support::{Outcome, Sandbox, id_lines, number};

const OLD_DRIVER: &str = "12020";
const BATCHES: usize = 2;
const SENTENCES_IN_A_BATCH: usize = 9;

fn translate(sandbox: &Sandbox, flags: &str) -> Outcome {
    let sources = id_lines(&sandbox.json("golden/beam/cases.json")["sources"]);
    sandbox.write_lines("input", &sources[..BATCHES * SENTENCES_IN_A_BATCH]);
    sandbox.run(&format!(
        "translate --model golden/beam --ids --input input --decode-batch-size {SENTENCES_IN_A_BATCH} {flags}"
    ))
}

/// Of the process that translates. The self-check's, if it runs, each load several plans.
fn traced(sandbox: &Sandbox, flags: &str) -> Trace {
    let outcome = translate(&sandbox.with("LOCKSTEP_SIMULATOR_TRACE", sandbox.path("trace")), flags);
    assert!(!outcome.succeeds().log.contains("slower"), "{}", outcome.log);
    let mut traces = Trace::all(sandbox);
    traces.retain(|trace| trace.calls("cuDevicePrimaryCtxRetain").count() == 1);
    assert_eq!(traces.len(), 1);
    traces.remove(0)
}

/// The rows that the matmuls among `nodes` run over, which is the same for all those of a step.
fn rows(nodes: &Value) -> u64 {
    let of_node = |node: &Value| match node["name"].as_str()? {
        "cublasLtMatmul" => node["n"].as_u64(),
        "small_matmul" => Some(4 * node["grid"][1].as_u64()?),
        _ => None,
    };
    nodes.as_array().unwrap().iter().find_map(of_node).unwrap()
}

/// Nothing is queued after the last batch, so only its results may be awaited with no later launch behind them.
fn assert_waits_lag(trace: &Trace) {
    let launches = trace.launches();
    let (searching, after) = trace.0[launches[0]..].split_at(launches[launches.len() - 1] - launches[0]);
    let lag = |call: &Value| Some(call["graph_launches"].as_u64()? - call["awaited_graph_launches"].as_u64()?);
    assert!(searching.iter().filter_map(lag).all(|lag| lag >= 2));
    let last_waits: Vec<u64> = after.iter().filter(|call| call["wait"] == "query").filter_map(lag).collect();
    assert!(matches!(&last_waits[..], [earlier @ .., 0] if earlier.iter().all(|&lag| lag >= 2)), "{last_waits:?}");
}

/// For each batch, the counts of rows that were copied back before its results, which are nine copies in a row.
fn counts_read(trace: &Trace) -> Vec<usize> {
    let is_copy = |call: &Value| call["call"] == "cuMemcpyDtoHAsync";
    let downloads =
        trace.0[trace.launches()[0]..].chunk_by(|a, b| is_copy(a) && is_copy(b)).filter(|calls| is_copy(&calls[0]));
    let downloads: Vec<&[Value]> = downloads.collect();
    let batches = downloads.split_inclusive(|copies| copies.len() > 1).map(|downloads| {
        let (results, counts) = downloads.split_last().unwrap();
        assert!(results.len() == 9 && counts.iter().all(|copies| copies[0]["bytes"] == 4), "{downloads:?}");
        counts.len()
    });
    batches.collect()
}

#[test]
fn the_golden_searches_match_looped_by_the_gpu() {
    assert_searches_match(&Sandbox::new().on_gpus(1));
}

#[test]
fn the_golden_searches_match_launched_ahead() {
    assert_searches_match(&Sandbox::new().on_gpus(1).with(DRIVER, OLD_DRIVER));
}

#[test]
fn a_translation_does_not_depend_on_its_neighbours() {
    let sandbox = Sandbox::new().on_gpus(1);
    sandbox.write_lines("input", &id_lines(&sandbox.json("golden/beam/cases.json")["sources"])[..6]);
    let [alone, together] = [1, 64].map(|size| {
        let command = format!("translate --model golden/beam --ids --json --input input --decode-batch-size {size}");
        sandbox.run(&command).succeeds().objects()
    });
    assert_eq!((alone.len(), together.len()), (6, 6));
    for answers in alone.iter().zip(&together) {
        let [want, got] = [answers.0, answers.1].map(|answer| &answer["hypotheses"][0]);
        assert_eq!(got["ids"], want["ids"]);
        assert!((number(&got["score"]) - number(&want["score"])).abs() < 1e-4, "{got}, not {want}");
    }
}

#[test]
fn a_looped_batch_is_three_launches_and_one_download() {
    let trace = traced(&Sandbox::new().on_gpus(1), "");
    // The encoder, the first step, and all the others.
    assert_eq!(trace.launches().len(), 3 * BATCHES);
    assert_eq!(counts_read(&trace), [0; BATCHES]);
    assert_waits_lag(&trace);

    let loops = trace.nodes(trace.launches()[2]).as_array().unwrap().iter().filter(|node| node["name"] == "while");
    let ran = |node: &Value| {
        trace.calls("loop").any(|ended| ended["condition"] == node["condition"] && ended["iterations"] != 0)
    };
    assert_eq!(loops.filter(|node| ran(node)).map(|node| rows(&node["body"])).collect::<Vec<_>>(), [36, 32, 16]);
}

#[test]
fn an_older_driver_gets_steps_ahead_of_a_count_that_is_read_late() {
    let trace = traced(&Sandbox::new().on_gpus(1).with(DRIVER, OLD_DRIVER), "");
    let (launches, counts) = (trace.launches(), counts_read(&trace));
    assert_eq!((counts.len(), launches.len()), (BATCHES, 2 * BATCHES + counts.iter().sum::<usize>()));
    assert_waits_lag(&trace);
    assert_eq!(trace.calls("report").count(), 0);

    let sizes: Vec<u64> = launches[2..2 + counts[0]].iter().map(|&launch| rows(trace.nodes(launch))).collect();
    assert!(sizes.is_sorted_by(|a, b| a >= b) && sizes[0] == 36 && sizes.ends_with(&[16]), "{sizes:?}");
}

#[test]
fn a_shorter_n_best_list_takes_fewer_steps() {
    let [one, four] = [1, 4].map(|n_best| {
        let trace = traced(&Sandbox::new().on_gpus(1), &format!("--json --n-best {n_best} --decode-batch-size 1"));
        trace.calls("loop").map(|ended| number(&ended["iterations"])).sum::<f64>()
    });
    assert!(one < four, "{one} steps, and {four}");
}

#[test]
fn a_faulty_loop_costs_a_search_nothing_else_and_training_nothing_at_all() {
    let sandbox = Sandbox::new().on_gpus(1);
    let sandbox = sandbox.with("LOCKSTEP_CACHE", sandbox.path("cache"));
    let uncaptured = translate(&sandbox, "--no-cuda-graphs");
    assert!(!uncaptured.succeeds().log.contains("loop"), "{}", uncaptured.log);
    for (fault, culprit) in
        [("cublasLtInLoop", "cuGraphInstantiateWithFlags"), ("crash=set_loop_condition", "ILLEGAL_ADDRESS")]
    {
        let outcome = translate(&sandbox.with(FAIL, fault), "");
        outcome.ends(0, &["a search looped by the GPU", culprit, "the host will launch each step"]);
        assert!(outcome.output == uncaptured.output && !outcome.log.contains("CUDA graphs"), "{}", outcome.log);
    }

    let trained = sandbox.with(FAIL, "cublasLtInLoop").train("run", "--batch-size 32 --train-steps 1");
    assert!(!trained.succeeds().log.contains("loop"), "{}", trained.log);
    assert_eq!(super::hardware(&sandbox, "run")["processor"]["capture"], true);
}
