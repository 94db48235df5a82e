//! Paragraphs and samples.

use serde_json::Value;

use crate::support::{Sandbox, number};

const MARIAN: &str =
    "translate --model golden/pretrained/marian/model --target-lang deu --max-decode-length 12 --input input";
const SAMPLE: &str = "translate --model golden/beam --ids --input source --sample --extra-decode-length 4";

#[test]
fn a_paragraph_is_its_sentences_translations_with_its_own_spacing() {
    let sandbox = Sandbox::new();
    sandbox.write_lines("input", ["Dr. Smith has a dog.", "Two men play.", "A woman stands!"]);
    let alone = sandbox.run(MARIAN);
    assert!(!alone.log.contains("--split-sentences"));
    let [a, b, c] = Vec::from_iter(alone.succeeds().output.lines())[..] else { panic!() };

    let paragraph = "  Dr. Smith has a dog.  Two men play. A woman stands!";
    sandbox.write_lines("input", [paragraph, "", paragraph]);
    let split = sandbox.run(&format!("{MARIAN} --split-sentences"));
    assert_eq!(split.succeeds().output, format!("  {a}  {b} {c}\n\n  {a}  {b} {c}\n"));
    assert_eq!(sandbox.run(MARIAN).succeeds().log.matches("--split-sentences").count(), 1);
}

#[test]
fn samples_depend_on_the_seed_and_the_line_but_on_neither_batch_nor_workers() {
    let sandbox = Sandbox::new();
    sandbox.write_lines("source", ["5 9 3 7"; 20]);
    let sample = |flags: &str| sandbox.run(&format!("{SAMPLE} --temperature 2 {flags}")).succeeds().output.clone();
    let first = sample("");
    assert_ne!(first.lines().next(), first.lines().nth(1));
    assert_ne!(first, sample("--seed 2"));
    assert_eq!(first, sample("--decode-batch-size 1 --workers 2"));

    let several =
        Vec::from_iter(sample("--n-best 6 --json").lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    for (line, first) in several.iter().zip(first.lines()) {
        let samples = line["hypotheses"].as_array().unwrap();
        assert_eq!((samples.len(), samples[0]["text"].as_str().unwrap()), (6, first));
        assert!(samples.iter().any(|sample| sample["text"] != first && number(&sample["score"]) < 0.0));
    }
}

#[test]
fn sampling_from_one_id_is_the_greedy_search_in_every_family() {
    let sandbox = Sandbox::new();
    sandbox.write_lines("input", ["A dog runs.", "Two men play."]);
    let nllb = "nllb/model --source-lang eng_Latn --target-lang deu_Latn";
    for model in ["marian/model --target-lang deu", "bart/model", "t5/model", nllb] {
        let [greedy, top_k, top_p] = ["--greedy", "--sample --top-k 1", "--sample --top-p 0.000001"].map(|flags| {
            let command =
                format!("translate --model golden/pretrained/{model} --input input --max-decode-length 9 {flags}");
            sandbox.run(&command).succeeds().output.clone()
        });
        assert_eq!([&top_k, &top_p], [&greedy; 2], "{model}");
    }
    sandbox.run("translate --model golden/beam --top-k 3").is_refused(&["--sample"]);
    sandbox.run(&format!("{SAMPLE} --beam-size 2")).is_refused(&["--beam-size"]);
    sandbox.run(&format!("{SAMPLE} --temperature 0")).is_refused(&["--greedy"]);
}
