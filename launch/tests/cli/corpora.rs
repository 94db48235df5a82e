//! `--corpus`, `--clean`, and several languages in one run.

use std::fs;

use lockstep_text::grammar;
use serde_json::json;

use crate::support::{Sandbox, column};

const SMALL: &str = "--vocab-size 300";
const LANGUAGES: &str = "--source-lang en --target-lang de";

#[test]
fn a_corpus_of_records_trains_scores_and_tests_as_plain_files_do() {
    let sandbox = Sandbox::new();
    let [en, de] = ["en", "de"].map(|side| format!("golden/formats/plain.{side}"));
    let flags = format!("{SMALL} --train-steps 2 --extra-decode-length 1");
    sandbox
        .train_on("plain", &format!("--source {en} --target {de} --bleu-source {en} --bleu-ref {de} {flags}"))
        .succeeds();
    let scores = sandbox.run(&format!("score --model plain --source {en} --target {de}")).output;
    for name in ["toolkit.xlf", "zstd.parquet"] {
        let file = format!("golden/formats/{name}");
        let trained = sandbox.train_on(name, &format!("--corpus {file} --bleu-corpus {file} {LANGUAGES} {flags}"));
        trained.ends(0, &["kept 6 of 7 pairs", "dropped 1 untranslated"]);
        sandbox.assert_same_state("plain", name);
        assert_eq!(
            sandbox.events(name).last().unwrap()["settings"],
            sandbox.events("plain").last().unwrap()["settings"]
        );
        let scored = sandbox.run(&format!("score --model plain --corpus {file} {LANGUAGES}"));
        assert_eq!(scored.ends(0, &["1 untranslated record"]).output, format!("{scores}-inf\n"));
        sandbox.run(&format!("train --model-dir {name} --train-steps 3")).ends(0, &["from step 2"]);
    }
    sandbox.run("prepare --tsv en --columns 1 2 --output store").is_refused(&["--columns", "--corpus"]);
    sandbox.run("prepare --corpus a.csv --columns 1 --output store").is_refused(&["has 1 value"]);
}

#[test]
fn each_file_may_have_columns_of_its_own_which_a_resume_keeps() {
    let sandbox = Sandbox::new();
    let rows = [["A dog", "Ein Hund", "Un chien"], ["A cat", "Eine Katze", "Un chat"]];
    sandbox.write_lines("all.csv", [["en", "de", "fr"]].iter().chain(&rows).map(|row| row.join(",")));
    sandbox.write_lines("de.tsv", rows.map(|[en, de, _]| format!("{en}\t{de}")));
    sandbox.write_lines("fr.tsv", rows.map(|[en, _, fr]| format!("{en}\t{fr}")));
    let flags = format!("--tags <2de> <2fr> --bleu-tags <2fr> {SMALL} --train-steps 2 --extra-decode-length 1");
    sandbox.train_on("plain", &format!("--tsv de.tsv fr.tsv --bleu-tsv fr.tsv {flags}")).succeeds();
    let flags = format!("--corpus all.csv all.csv --bleu-corpus all.csv {flags}");
    sandbox.train_on("run", &format!("{flags} --columns en de en fr")).is_refused(&["each of the 3 files"]);
    sandbox.train_on("run", &format!("{flags} --columns en de en fr 1 3")).succeeds();
    sandbox.assert_same_state("plain", "run");
    assert_eq!(sandbox.events("run").last().unwrap()["settings"], sandbox.events("plain").last().unwrap()["settings"]);
    for changed in ["--columns en fr", "--target-lang fr"] {
        sandbox.run(&format!("train --model-dir run {changed}")).is_refused(&["keeps the corpus's sides"]);
    }
    sandbox.run("train --model-dir run --train-steps 3").ends(0, &["from step 2"]);

    let twice = sandbox.run(&format!("prepare --corpus all.csv {LANGUAGES} --target-lang fr {SMALL} --output store"));
    twice.ends(0, &["de is ignored in favour of fr"]);
    sandbox.write_lines("french", rows.map(|row| row[2]));
    let scored = sandbox.run("bleu --translation french --reference all.csv --columns en fr --json");
    assert_eq!(column(&scored.objects(), "chrf"), [100.0]);
}

#[test]
fn a_bad_record_is_refused_or_dropped_and_counted() {
    let sandbox = Sandbox::new();
    sandbox.write("a.tsv", "One\tEins\nTwo\nThree\tDrei\n");
    sandbox.write("a.csv", "One,Eins\nTwo,x,y\nThree,Drei\n");
    sandbox.write("a.jsonl", "[\"One\", \"Eins\"]\n[\"Two\"\n[\"Three\", \"Drei\"]\n");
    let mut digests = Vec::new();
    for (index, input) in ["--tsv a.tsv", "--corpus a.tsv", "--corpus a.csv", "--corpus a.jsonl"].iter().enumerate() {
        let command = format!("prepare {input} {SMALL} --output {index}");
        sandbox.run(&command).is_refused(&["line 2", "--skip-bad-lines"]);
        let output = sandbox.run(&format!("{command} --skip-bad-lines")).output;
        assert!(output.contains("dropped 1 on bad lines") && output.contains("line 2"), "{output}");
        digests.push(sandbox.json(&format!("{index}/prepared.json"))["digest"].take());
    }
    assert!(digests.iter().all(|digest| *digest == digests[0]));
}

/// `clean.tsv`, and `noisy.tsv` with ten pairs of each kind of noise after it. Ten more are in `test.tsv`.
fn with_noise() -> Sandbox {
    let sandbox = Sandbox::new();
    let mut pairs = grammar::generate(300, 0).train;
    pairs.sort();
    pairs.dedup_by(|a, b| a.0 == b.0 || a.1 == b.1);
    let (test, clean) = pairs.split_at(10);
    let kinds: [fn(&str, &str) -> String; 5] = [
        |_, de| de.into(),
        |_, de| de.to_uppercase().replace('.', " !"),
        |en, _| en.into(),
        |_, de| [de; 9].join(" "),
        |_, de| de.replace(char::is_alphabetic, "ж"),
    ];
    let line = |(en, de): &(String, String)| format!("{en}\t{de}");
    let noise = kinds.iter().flat_map(|kind| clean[..10].iter().map(move |(en, de)| format!("{en}\t{}", kind(en, de))));
    sandbox.write_lines("noisy.tsv", clean.iter().map(line).chain(noise).chain(test.iter().map(line)));
    sandbox.write_lines("clean.tsv", clean.iter().map(line));
    sandbox.write_lines("test.tsv", test.iter().map(line));
    sandbox
}

#[test]
fn cleaning_drops_each_kind_of_noise_and_is_advised_without_the_flag() {
    let sandbox = with_noise();
    let counts = "10 in a test set, 10 copies of the source, 10 in the wrong script, 10 with an absurd length ratio, \
                  10 duplicates, 10 near duplicates";
    let command = format!("prepare --tsv noisy.tsv --bleu-tsv test.tsv {SMALL}");
    sandbox.run(&format!("{command} --output advised")).ends(0, &["--clean would drop 60", counts]);
    let cleaned = sandbox.run(&format!("{command} --clean --output cleaned"));
    assert!(cleaned.succeeds().output.contains(counts), "{}", cleaned.output);
    sandbox.run(&format!("prepare --tsv clean.tsv {SMALL} --output clean")).succeeds();
    let [found, wanted] = ["cleaned", "clean"].map(|store| fs::read(sandbox.path(store).join("corpus.bin")).unwrap());
    assert!(found == wanted);

    let dropped = sandbox.json_lines("cleaned/dropped.jsonl");
    let line = sandbox.lines("clean.tsv").len() + 1;
    let first = sandbox.lines("clean.tsv").remove(0);
    let (source, target) = first.split_once('\t').unwrap();
    assert_eq!(dropped.len(), 60);
    assert_eq!(
        dropped[0],
        json!({"reason": "duplicate", "file": "noisy.tsv", "line": line, "source": source, "target": target})
    );
    sandbox
        .run(&format!("prepare --tsv noisy.tsv {SMALL} --clean --output cleaned"))
        .is_refused(&["other files or flags"]);

    sandbox.write("forms.tsv", "A\tschön\nB\tgru\u{308}n\n");
    sandbox.run("prepare --tsv forms.tsv --output forms").ends(0, &["1 have composed Unicode (NFC) and 1 have not"]);
}

#[test]
fn a_resume_keeps_the_pairs_that_the_run_began_with() {
    let sandbox = with_noise();
    let flags = format!("{SMALL} --extra-decode-length 0 --beam-size 1");
    sandbox.train_on("whole", &format!("--tsv clean.tsv {flags} --train-steps 3")).succeeds();
    sandbox.train_on("run", &format!("--tsv noisy.tsv --clean --bleu-tsv test.tsv {flags} --train-steps 1")).succeeds();
    sandbox.write_lines("test.tsv", &sandbox.lines("clean.tsv")[..5]);
    sandbox.run("train --model-dir run --train-steps 2").ends(0, &["from step 1"]);
    fs::remove_dir_all(sandbox.path("run/prepared")).unwrap();
    sandbox.train_on("run", &format!("--tsv noisy.tsv {flags} --train-steps 3")).ends(0, &["from step 2"]);
    sandbox.assert_same_state("whole", "run");
}

#[test]
fn several_tags_give_the_ids_of_writing_them_in_the_text() {
    let sandbox = Sandbox::new();
    sandbox.write_lines("tagged", sandbox.lines("en").iter().map(|line| format!("<2de> <BT> {line}")));
    sandbox.write("tags.toml", "tags = ['<2de> <BT>']\nbleu-tags = ['<2de> <BT>']");
    let flags = "--target de --bleu-ref de --train-steps 2 --extra-decode-length 0 --beam-size 1";
    sandbox.train_on("run", &format!("--config tags.toml --source en --bleu-source en {SMALL} {flags}")).succeeds();
    let vocabulary = "--vocab-file run/prepared/tokenizer.json";
    sandbox.train_on("inline", &format!("--source tagged --bleu-source tagged {vocabulary} {flags}")).succeeds();
    sandbox.assert_same_state("run", "inline");
    assert_eq!(column(&sandbox.events("run"), "loss"), column(&sandbox.events("inline"), "loss"));
}

#[test]
fn a_temperature_evens_out_the_parts() {
    let sandbox = Sandbox::new();
    for side in ["en", "de"] {
        sandbox.write_lines(&format!("few.{side}"), &sandbox.lines(side)[..10]);
    }
    let output = sandbox
        .run(&format!("prepare --source en few.en --target de few.de --mixing-temperature 2 {SMALL} --output store"))
        .output;
    assert!(output.contains("weight 0.833, 66.7%") && output.contains("weight 1.667, 33.3%"), "{output}");
    sandbox.train_on("run", "--prepared store --train-steps 1").succeeds();
    assert_eq!(sandbox.json("run/checkpoints/step-1/trainer.json")["settings"]["corpus"]["kept_pairs"], 50);
}
