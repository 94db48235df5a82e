//! Telling which system is better: significance, an outside metric, and the mean over sets.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use super::{TEST_SET, scores, with_test_set};
use crate::support::{Random, Sandbox, column, number, spaced};

fn write_program(sandbox: &Sandbox, name: &str, script: &str) {
    sandbox.write(name, format!("#!/bin/sh\n{script}\n"));
    fs::set_permissions(sandbox.path(name), Permissions::from_mode(0o755)).unwrap();
}

fn best_step(sandbox: &Sandbox) -> f64 {
    number(&sandbox.json("run/best/manifest.json")["step"])
}

#[test]
fn the_figures_and_p_values_are_those_of_sacrebleu() {
    let sandbox = Sandbox::new();
    let mut random = Random(1);
    for (name, percent_wrong, length) in [("ref.a", 0, 12), ("ref.b", 30, 14), ("new", 20, 11), ("old", 22, 11)] {
        let mut word = |line: usize, at: usize| match random.below(100) < percent_wrong {
            true => format!("(x{}", random.below(9)),
            false => format!("w{}{}", (line * 7 + at * 3) % 50, ["", ",", ""][at % 3]),
        };
        let lines = Vec::from_iter((0..200).map(|line| spaced((0..length).map(|at| word(line, at)))));
        sandbox.write_lines(name, lines);
    }
    let found = sandbox.run("bleu --json --translation new --baseline old --reference ref.a ref.b").objects().remove(0);
    // From sacreBLEU 2.6.0, whose p-values are of 10,000 resamples.
    for (field, expected, tolerance) in [
        ("/bleu", 63.3708655385, 1e-9),
        ("/chrf_plus_plus", 65.5478640312, 1e-9),
        ("/precisions/3", 45.7196261682, 1e-9),
        ("/brevity_penalty", 1.0000000000, 1e-9),
        ("/length_ratio", 1.0151890887, 1e-9),
        ("/baseline/bleu", 59.7320331514, 1e-9),
        ("/p_value", 0.0328, 0.018),
        ("/chrf_p_value", 0.0606, 0.024),
    ] {
        let value = number(found.pointer(field).unwrap());
        assert!((value - expected).abs() < tolerance, "{field}: {value}");
    }
}

#[test]
fn an_outside_metric_chooses_the_best_and_its_failure_does_no_harm() {
    let sandbox = with_test_set(3);
    let script = "cmp $1 test.source && cmp $3 test.target && test $(wc -l < $2) = 3 || exit 9
        echo >> calls
        case $(wc -l < calls) in 1) echo 0.1;; 2) echo loading; echo 'score: 0.7';; 3) echo broken >&2; exit 1;; *) echo 0.3;; esac";
    write_program(&sandbox, "metric;", script);
    let flags = format!("{TEST_SET} --steps-between-evals 1 --best-metric command");
    sandbox.train("run", &flags).is_refused(&["--metric-command"]);
    let trained = sandbox.train("run", &format!("{flags} --metric-command ./metric; --train-steps 4"));
    trained.ends(0, &["saying \"broken\"", "highest command on test: 0.7000 at step 2"]);
    let found = Vec::from_iter(scores(&sandbox, "run").iter().map(|score| score["command"].as_f64()));
    assert_eq!(found, [Some(0.1), Some(0.7), None, Some(0.3)]);
    assert_eq!(best_step(&sandbox), 2.0);
    assert_eq!(sandbox.json("run/checkpoints/step-4/manifest.json")["format_version"], 2);

    sandbox.write("run/last-command.toml", sandbox.read("run/last-command.toml") + "metric-command = './metric;'\n");
    sandbox.run("train --model-dir run --train-steps 5").is_refused(&["--metric-command"]);
    assert_eq!(sandbox.read("calls").len(), 4);
    let job = sandbox.run(&format!("eval --model run --ids {TEST_SET} --json --metric-command ./metric;"));
    assert_eq!(column(&job.objects(), "command"), [0.3]);
}

#[test]
fn a_metric_that_cannot_start_is_named_with_its_remedy_before_the_first_step() {
    let sandbox = with_test_set(3);
    write_program(&sandbox, "metric", "echo 1");
    sandbox.write("plain", "echo 1");
    for (run, (program, remedy)) in
        [("metric", "put `./`"), ("./plain", "chmod +x"), ("./none", "path")].iter().enumerate()
    {
        let trained =
            sandbox.train(&format!("run{run}"), &format!("{TEST_SET} --metric-command {program} --train-steps 1"));
        let (before, _) = trained.succeeds().log.split_once("training in").unwrap();
        assert!(before.contains(remedy), "{}", trained.log);
    }
}

#[test]
fn the_mean_over_the_sets_can_choose_the_best() {
    for (flag, best) in [("", 1.0), ("--best-by-mean", 2.0)] {
        let sandbox = with_test_set(3);
        write_program(&sandbox, "metric", "echo >> calls; echo 5 1 4 9 | cut -d ' ' -f $(wc -l < calls)");
        let sets = "--bleu-source test.source test.target --bleu-ref test.target test.source --extra-decode-length 1";
        let metric = "--best-metric command --metric-command ./metric";
        sandbox.train("run", &format!("{sets} {metric} {flag} --steps-between-evals 1 --train-steps 2")).succeeds();
        assert_eq!(best_step(&sandbox), best);
        let averaged = sandbox.run("average --model run --best 1 --output mean");
        averaged.ends(0, &[&format!("the mean of step {best}")]);
    }
}
