//! Runs that earlier releases wrote, kept in `tests/stored`, must go on as they would have then.

use std::process::Command;

use serde_json::json;

use crate::support::{Sandbox, column, number};

/// Every processor has these instructions, and the expected values come from them.
const PORTABLE: &str = "--cpu-instructions portable";

/// The best translation of each line of `test.en`, with its score.
type Translations = [(&'static str, f64); 6];

const QUANTIZED_TRANSLATIONS: Translations = [
    ("Der Fuchs isst hier.", -1.76561),
    ("Der Hund singt.", -1.42064),
    ("Der Hund singt oft.", -1.41392),
    ("Der Hund läuft hier.", -1.74489),
    ("Der Bär läuft.", -1.36126),
    ("Der Mann läuft hier.", -1.71586),
];

fn copy_of(folder: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let stored = format!("{}/tests/stored/{folder}/.", env!("CARGO_MANIFEST_DIR"));
    assert!(Command::new("cp").arg("-R").arg(stored).arg(sandbox.path("")).status().unwrap().success());
    sandbox
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64]) {
    assert_eq!(found.len(), expected.len());
    let is_close = found.iter().zip(expected).all(|(found, expected)| (found / expected - 1.0).abs() < 1e-5);
    assert!(is_close, "{found:?}, not {expected:?}");
}

#[track_caller]
fn assert_translates(sandbox: &Sandbox, flags: &str, expected: Translations) {
    let lines = sandbox.run(&format!("translate --input test.en --json {PORTABLE} {flags}")).succeeds().objects();
    let best = Vec::from_iter(lines.iter().map(|line| line["hypotheses"][0].clone()));
    assert_eq!(Vec::from_iter(best.iter().map(|best| best["text"].as_str().unwrap())), expected.map(|(text, _)| text));
    assert_close(&column(&best, "score"), &expected.map(|(_, score)| score));
}

#[test]
fn a_version_1_run_resumes_and_translates() {
    let sandbox = copy_of("version-1");
    sandbox.run("train --config flags.toml --train-steps 7").ends(0, &["from step 4"]);

    // From the unbroken run of the release that wrote it. They depend on the data order and the dropout masks too.
    let events = &sandbox.events("run")[4..];
    assert_eq!(column(events, "target_tokens"), [63.0, 79.0, 88.0]);
    assert_eq!(column(events, "loss_scale"), [65536.0, 131072.0, 131072.0]);
    assert_close(&column(events, "loss"), &[2.0625887, 1.9807734, 1.9539801]);
    assert_eq!(sandbox.run("translate --model run --ids --input source").succeeds().output.lines().count(), 12);
}

#[test]
fn a_version_1_run_on_text_translates_and_resumes_with_its_scores_and_its_best_model() {
    let sandbox = copy_of("version-1-text");
    let newest = [
        ("Der Fuchs schläft oft.", -2.12457),
        ("Der Hund läuft.", -1.85820),
        ("Der Hund singt oft.", -2.34627),
        ("Der Hund singt oft.", -2.32771),
        ("Der Bär isst.", -1.63966),
        ("Der Mann schläft oft.", -2.18395),
    ];
    assert_translates(&sandbox, "--model text", newest);
    // This ends only if it understands from status.json that the run has finished.
    let watched =
        sandbox.run(&format!("eval --model text --watch --bleu-source test.en --bleu-ref test.de --json {PORTABLE}"));
    assert_close(&column(&watched.succeeds().objects(), "bleu"), &[11.396336]);

    let resumed = sandbox.run(&format!("train --config text.toml --train-steps 303 --log-steps 1 {PORTABLE}"));
    resumed.ends(0, &["from step 300", "highest BLEU on test: 16.88 at step 200"]);
    let events = sandbox.events("text");
    let [steps @ .., score] = &events[9..] else { panic!("{events:?}") };
    assert_eq!(column(steps, "target_tokens"), [34324.0, 34449.0, 34576.0]);
    assert_close(&column(steps, "loss"), &[0.62019385, 0.56211218, 0.58739465]);
    assert_close(&[number(&score["bleu"]), number(&score["loss"])], &[12.442790, 0.36241068]);
    let status = json!({"format_version": 1, "state": "finished", "reason": "length", "step": 303});
    assert_eq!(sandbox.json("text/status.json"), status);

    // The new score is below the stored one of step 200, whose checkpoint was pruned.
    let best = [
        ("Der Fuchs schläft oft.", -2.33964),
        ("Der Hund läuft.", -2.32418),
        ("Der Hund läuft oft.", -2.70884),
        ("Der Hund läuft oft.", -2.72196),
        ("Der Bär isst.", -1.91344),
        ("Der Mann läuft heute.", -2.44489),
    ];
    assert_translates(&sandbox, "--model text/best", best);
}

#[test]
fn a_version_1_quantized_run_with_batch_norm_translates_and_resumes_on_its_prepared_store() {
    let sandbox = copy_of("version-1-text");
    for dtype in ["fp32", "int8"] {
        assert_translates(&sandbox, &format!("--model quantized --dtype {dtype}"), QUANTIZED_TRANSLATIONS);
    }
    let resumed = sandbox.run(&format!("train --config quantized.toml --train-steps 603 --log-steps 1 {PORTABLE}"));
    resumed.ends(0, &["from step 600", "rounding to 8 bits from step 601"]);
    let events = &sandbox.events("quantized")[6..];
    assert_eq!(column(events, "target_tokens"), [128494.0, 128741.0, 128927.0]);
    assert_close(&column(events, "loss"), &[0.45274391, 0.46429777, 0.43446756]);
}

#[test]
fn a_version_1_int8_export_translates_and_can_be_fine_tuned() {
    let sandbox = copy_of("version-1-text");
    for dtype in ["fp32", "int8"] {
        assert_translates(&sandbox, &format!("--model int8 --dtype {dtype}"), QUANTIZED_TRANSLATIONS);
    }
    let flags = "--batch-size 256 --dtype fp32 --train-steps 2 --log-steps 1";
    sandbox.run(&format!("train --prepared store --init-from int8 --model-dir tuned {flags} {PORTABLE}")).succeeds();
    assert_close(&column(&sandbox.events("tuned"), "loss"), &[0.45664058, 0.47133534]);
}

#[test]
fn a_version_2_run_translates_and_resumes_with_its_tokenizer_and_its_languages() {
    let sandbox = copy_of("version-2");
    let lines = sandbox.run(&format!("translate --model run --input source {PORTABLE}"));
    assert_eq!(lines.succeeds().output, "Zwei Männer spielen.\nEin Hund läuft.\nEine Dame steht.\n");
    sandbox.run("train --config flags.toml --train-steps 4").ends(0, &["from step 2"]);
    assert_close(&column(&sandbox.events("run")[2..], "loss"), &[2.8853571, 2.397558]);
}

#[test]
fn a_version_2_run_with_lora_and_muon_resumes() {
    let sandbox = copy_of("version-2-lora");
    sandbox.run("train --config flags.toml").ends(0, &["from step 3"]);
    assert_close(&column(&sandbox.events("run")[3..], "loss"), &[2.1101628, 1.9718229, 1.8943389]);
}

#[test]
fn a_version_2_run_keeps_its_cleaned_corpus_and_its_best_model_by_an_outside_metric() {
    let sandbox = copy_of("version-2-ranking");
    let resumed = sandbox.run("train --config flags.toml --train-steps 3");
    resumed.ends(0, &["from step 2", "the mean of a, b: 5.0000 at step 1"]);
    assert_close(&column(&sandbox.events("run")[6..7], "loss"), &[2.7473615]);
}
