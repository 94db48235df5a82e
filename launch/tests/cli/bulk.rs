//! Bulk jobs: shared among ranks, resumed, and past bad lines.

use std::fs;
use std::time::Duration;

use crate::support::{Random, Ranks, Sandbox, spaced, wait_until};

/// A block is 16 lines.
const TRANSLATE: &str =
    "translate --model golden/beam --ids --input input --json --decode-batch-size 1 --extra-decode-length 2";

fn with_input(lines: usize) -> Sandbox {
    let sandbox = Sandbox::new();
    let mut random = Random(1);
    sandbox.write_lines("input", (0..lines).map(|_| spaced((0..random.below(7)).map(|_| 2 + random.below(39)))));
    sandbox
}

fn start(sandbox: &Sandbox, ranks: usize, command: &str) -> Ranks {
    Ranks::start(ranks, |rank| sandbox.as_rank(rank, ranks).start(command))
}

fn bytes(sandbox: &Sandbox, name: &str) -> Vec<u8> {
    fs::read(sandbox.path(name)).unwrap_or_default()
}

#[test]
fn a_job_killed_20_times_on_changing_ranks_writes_the_unbroken_jobs_file() {
    let sandbox = with_input(4000);
    let command = format!("{TRANSLATE} --sample --n-best 2");
    sandbox.run(&format!("{command} --output unbroken")).succeeds();
    let unbroken = bytes(&sandbox, "unbroken");
    let mut random = Random(2);
    for _ in 0..20 {
        let before = bytes(&sandbox, "output").len();
        let job = start(&sandbox, 1 + random.below(3), &format!("{command} --output output --resume"));
        if random.below(4) > 0 {
            wait_until(|| bytes(&sandbox, "output").len() > before.min(unbroken.len() - 1));
        }
        std::thread::sleep(Duration::from_micros(random.below(20_000) as u64));
        drop(job);
    }
    let last = start(&sandbox, 2, &format!("{command} --output output --resume")).finish();
    assert!(!last.ends(0, &["resuming output"]).log.contains("its lines 1 to"));
    assert!(bytes(&sandbox, "output") == unbroken);
    assert!(!sandbox.path(".output.ranks").exists());
}

#[test]
fn an_output_cut_at_any_byte_is_completed() {
    let sandbox = with_input(70);
    let mut random = Random(3);
    for name in ["output", "output.gz"] {
        sandbox.run(&format!("{TRANSLATE} --output {name}")).succeeds();
        let whole = bytes(&sandbox, name);
        for (length, workers) in
            [0, 5, whole.len()].into_iter().chain([(); 4].map(|()| random.below(whole.len()))).zip([1, 2].repeat(4))
        {
            sandbox.write(name, &whole[..length]);
            sandbox.run(&format!("{TRANSLATE} --output {name} --resume --workers {workers}")).succeeds();
            assert!(bytes(&sandbox, name) == whole, "{name} from {length}");
        }
    }
}

#[test]
fn another_jobs_output_is_left_alone() {
    let sandbox = with_input(40);
    sandbox.run(&format!("{TRANSLATE} --output output")).succeeds();
    let before = sandbox.read("output");
    let resume = format!("{TRANSLATE} --output output --resume");
    sandbox.run(&format!("{resume} --alpha 2")).is_refused(&["of output is not what this command gives"]);
    sandbox.write_lines("input", &sandbox.lines("input")[..35]);
    sandbox.run(&resume).is_refused(&["more lines than the input"]);
    assert_eq!(sandbox.read("output"), before);
    sandbox.write("output", "my notes");
    sandbox.run(&resume).is_refused(&["line 1 of output"]);
    sandbox.run(&format!("{TRANSLATE} --resume")).is_refused(&["--output"]);
}

#[test]
fn ranks_share_scores_and_those_with_outputs_of_their_own_work_alone() {
    let sandbox = with_input(5000);
    let score = "score --model golden/beam --ids --source input --target input";
    let alone = sandbox.run(score).succeeds().output.clone();
    sandbox.write("output", &alone[..alone.len() / 2]);
    start(&sandbox, 3, &format!("{score} --output output --resume")).finish().ends(0, &["lines 1 to 2048"]);
    assert!(sandbox.read("output") == alone);

    let apart = Ranks::start(2, |rank| sandbox.as_rank(rank, 2).start(&format!("{score} --output own.{rank}")));
    apart.finish().ends(0, &["this one works through all of its input"]);
    assert!(sandbox.read("own.0") == alone && sandbox.read("own.1") == alone);
}

#[test]
fn a_rank_that_comes_late_leaves_the_output_to_the_one_that_began_alone() {
    let sandbox = Sandbox::new();
    let command = "translate --model golden/beam --ids --output output";
    let mut first = sandbox.as_rank(0, 2).start(command);
    first.send("5 6\n");
    wait_until(|| !bytes(&sandbox, "output").is_empty());
    sandbox.as_rank(1, 2).run(command).ends(0, &["another rank is writing output"]);
    first.finish().succeeds();
    assert_eq!(sandbox.lines("output").len(), 1);
}

#[test]
fn a_skipped_line_keeps_its_place() {
    let sandbox = Sandbox::new();
    sandbox.write("bad", b"5 6\n7 \xff\n8 9999\n9 10\n");
    sandbox.write("input", "5 6\n\n\n9 10\n");
    let translate = "translate --model golden/beam --ids --extra-decode-length 2 --input";
    sandbox.run(&format!("{translate} bad")).ends(2, &["line 2"]);
    let skipped = sandbox.run(&format!("{translate} bad --skip-bad-lines"));
    skipped.ends(0, &["line 2", "line 3", "skipped 2 bad lines"]);
    assert_eq!(skipped.output, sandbox.run(&format!("{translate} input")).output);

    let scores = sandbox.run("score --model golden/beam --ids --source input --target bad --skip-bad-lines --json");
    let scores = scores.succeeds().objects();
    assert_eq!(Vec::from_iter(scores.iter().map(|it| it["error"].is_string())), [false, true, true, false]);
    assert!(scores[1]["log_probability"].is_null() && scores[3]["tokens"] == 3);
}

#[test]
#[ignore = "needs scripts/with-simulated-gpus"]
fn gpus_give_the_same_bytes_in_any_number() {
    let sandbox = with_input(20).on_gpus(2);
    let command = format!("{TRANSLATE} --model golden/beam golden/beam --sample --top-p 0.9 --max-decode-length 2");
    sandbox.run(&format!("{command} --output unbroken")).succeeds();
    sandbox.write_lines("output", &sandbox.lines("unbroken")[..17]);
    start(&sandbox, 2, &format!("{command} --output output --resume")).finish().succeeds();
    assert_eq!(sandbox.read("output"), sandbox.read("unbroken"));
}
