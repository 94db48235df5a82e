//! Nothing is dropped, cut or misread in silence, and a message names the real cause.

use serde_json::json;

use crate::decoding::bias;
use crate::support::{Sandbox, column, gzip, number, spaced};

const FERRY: &str = "The ferry leaves the harbour at noon.";

#[test]
fn a_translation_that_reaches_the_length_limit_is_named_even_if_a_shorter_one_finished() {
    let sandbox = Sandbox::new();
    sandbox.write_lines("short", ["5", "6 7 8 9 10 11 12 13"]);
    sandbox.write_lines("long", [spaced(20..32), "6".into()]);
    let recipe = "--dropout 0 --learning-rate 0.3 --warmup-steps 20 --train-steps 150";
    sandbox.train_on("run", &format!("--ids --source short --target long {recipe}")).succeeds();
    let command = "translate --model run --ids --input short --json";
    assert_eq!(sandbox.run(command).succeeds().log, "");

    let cut = sandbox.run(&format!("{command} --extra-decode-length 4"));
    cut.ends(0, &["short line 1: the search reached the length limit", "--extra-decode-length"]);
    assert!(!cut.log.contains("line 2"), "{}", cut.log);
    assert_eq!(cut.objects()[0]["hypotheses"][0]["finished"], true);

    bias(&sandbox, "run", 20, 1000.0);
    sandbox.run("translate --model biased --ids --input short").ends(0, &["short line 1: the", "short line 2: the"]);
    sandbox.run("eval --model run --ids --bleu-source short --bleu-ref long --extra-decode-length 4").ends(
        0,
        &["1 of the 2 references in long cannot fit", "--extra-decode-length to 11", "limit on 1 of the 2 lines"],
    );
}

#[test]
fn prepare_advises_a_length_limit_for_targets_that_are_far_longer_than_their_sources() {
    let sandbox = Sandbox::new();
    sandbox.write_lines("short", ["5 6"; 3]);
    sandbox.write_lines("long", [spaced(2..84), spaced(2..84), "7".into()]);
    let prepared = sandbox.run("prepare --ids --source short --target long --output store");
    prepared.ends(0, &["2 of 3 targets are over 50 tokens longer", "--extra-decode-length 100"]);
    let reversed = sandbox.run("prepare --ids --source long --target short --output reversed");
    assert!(!reversed.succeeds().log.contains("warning"), "{}", reversed.log);
}

#[test]
fn a_line_with_unknown_tokens_is_named_when_it_is_translated_or_scored() {
    let sandbox = Sandbox::new();
    let vocab = json!({"<pad>": 0, "</s>": 1, "<unk>": 2, "a": 3, "b": 4});
    let model = json!({"type": "WordLevel", "unk_token": "<unk>", "vocab": vocab});
    let settings = json!({"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model});
    sandbox.write("given.json", settings.to_string());
    sandbox.write_lines("known", ["a b"; 9]);
    sandbox.write_lines("mixed", ["a b"].into_iter().chain(["a c"; 8]));
    sandbox.train_on("run", "--source known --target known --vocab-file given.json --train-steps 1").succeeds();
    for command in ["translate --beam-size 1 --input mixed", "score --source known --target mixed"] {
        let outcome = sandbox.run(&format!("{command} --model run"));
        outcome.ends(0, &["mixed line 2 has text that the vocabulary lacks", "further such lines"]);
        assert_eq!(outcome.log.matches("vocabulary lacks").count(), 3);
    }
}

#[test]
fn a_model_whose_every_source_had_a_tag_warns_of_an_unknown_tag_or_none() {
    let sandbox = Sandbox::new();
    let both = "--source en de --target de en --vocab-size 300 --train-steps 1";
    sandbox.train_on("run", &format!("{both} --tags <2de> <2en>")).succeeds();
    sandbox.train_on("mixed", &format!("{both} --tags <2de> none")).succeeds();
    sandbox.train_on("tuned", "--init-from run --source en --target de --tags <2de> --train-steps 1").succeeds();
    sandbox.run("average --model run --output mean").succeeds();
    sandbox.run("export --model run --format int8 --output small").succeeds();
    assert_eq!(sandbox.json("mean/config.json")["format_version"], 1);

    sandbox.write_lines("input", ["<2en> Ein Hund.", "", "<2fr> A dog.", "A dog."]);
    for model in ["run", "tuned", "mean", "small", "mixed"] {
        for command in ["translate --input", "score --target input --source", "eval --bleu-ref input --bleu-source"] {
            let outcome = sandbox.run(&format!("{command} input --model {model}"));
            let is_named =
                |line| outcome.succeeds().log.contains(&format!("line {line} starts with none of the model's"));
            let is_tagged = model != "mixed";
            assert_eq!([1, 2, 3, 4].map(is_named), [false, false, is_tagged, is_tagged], "{}", outcome.log);
            assert_eq!(outcome.log.contains("one of: <2de> <2en>"), is_tagged);
        }
    }
}

#[test]
fn bleu_takes_several_references_as_sacrebleu_does() {
    let sandbox = Sandbox::new();
    sandbox.write_lines("hyp", [FERRY, "A cat is asleep by the the window."]);
    sandbox.write_lines("ref.a", [FERRY, "The cat sleeps next to the window."]);
    sandbox.write_lines("ref.b", ["At twelve the boat sails from port.", "A cat is asleep at the big old window."]);
    for references in ["ref.a --reference ref.b", "ref.b ref.a"] {
        let score = sandbox.run(&format!("bleu --json --translation hyp --reference {references}")).objects().remove(0);
        // From sacreBLEU 2.6.0.
        assert!((number(&score["bleu"]) - 71.8534312048).abs() < 1e-9, "{score}");
        assert!((number(&score["chrf"]) - 78.6805005147).abs() < 1e-9, "{score}");
        assert!(score["signature"].as_str().unwrap().starts_with("nrefs:2|"));
    }
    sandbox.write_lines("ref.c", [FERRY]);
    sandbox.run("bleu --translation hyp --reference ref.a ref.c").is_refused(&["1 in ref.c"]);
}

#[test]
fn a_test_set_takes_further_references() {
    let sandbox = Sandbox::new();
    sandbox.train("run", "--train-steps 1").succeeds();
    let model = "--model run --ids --extra-decode-length 2 --min-length 4";
    sandbox.run(&format!("translate {model} --input source --output own")).succeeds();
    let command = format!("eval {model} --json --bleu-source source --bleu-ref target");
    let [one, two] =
        ["", "--bleu-extra-ref source=own"].map(|more| sandbox.run(&format!("{command} {more}")).objects());
    assert!(column(&one, "bleu")[0] < 50.0 && column(&two, "bleu")[0] > 99.99, "{one:?} {two:?}");
    assert_eq!(column(&one, "loss"), column(&two, "loss"));
    sandbox.run(&format!("{command} --bleu-extra-ref news=own")).is_refused(&["`news`", "one of: source"]);
}

#[test]
fn a_flag_that_takes_one_file_says_which_it_drops_when_it_is_repeated() {
    let sandbox = Sandbox::new();
    let repeated = sandbox.run("bleu --translation en --translation de --reference de");
    repeated.ends(0, &["--translation takes one path", "en is ignored in favour of de"]);
    let twice = sandbox.run("prepare --source en --source de --target de --target en --output store");
    assert!(twice.succeeds().output.contains("kept 80 of 80"));
}

#[test]
fn files_that_are_no_lines_of_text_are_refused_as_what_they_are() {
    let sandbox = Sandbox::new();
    let russian = "Паром уходит в полдень.\nКошка спит.\n".encode_utf16().flat_map(u16::to_le_bytes);
    let cases: [(&str, Vec<u8>, &str); 7] = [
        ("russian", russian.collect(), "russian, line 1: byte 12 is NUL"),
        ("mac", b"one\ttwo\rthree\tfour\rfive\tsix\r\n".into(), "lines end in CR alone"),
        ("mac.gz", gzip("one\ttwo\rthree\tfour\rfive\tsix\n"), "lines end in CR alone"),
        ("ref.sgm", b"<refset setid=\"a\">\n<seg id=\"1\">Ja</seg>\n</refset>\n".into(), "a test set in SGML"),
        ("memory.tmx", b"<?xml version=\"1.0\"?>\n<tmx version=\"1.4\">\n</tmx>\n".into(), "a TMX translation"),
        ("job.xlf", b"<?xml version=\"1.0\"?>\n<xliff version=\"2.0\">\n</xliff>\n".into(), "an XLIFF file"),
        ("train.parquet", b"PAR1\x15\x04\x15\x80\x01PAR1".into(), "a Parquet table"),
    ];
    for (file, bytes, cause) in cases {
        sandbox.write(file, &bytes);
        sandbox.run(&format!("prepare --tsv {file} --output store")).is_refused(&[file, cause]);
        sandbox.write("unnamed", bytes);
        sandbox.run("bleu --translation unnamed --reference unnamed").is_refused(&[cause.trim_start_matches(file)]);
    }
}

#[test]
fn a_spreadsheets_header_and_quoting_are_pointed_out() {
    let sandbox = Sandbox::new();
    sandbox.write("memory.tsv", "\u{feff}en\tde\r\n\"Click \"\"Back\"\".\"\t\"Klicken Sie \"\"Zurück\"\".\"\r\n");
    sandbox
        .train_on("run", "--tsv memory.tsv --train-steps 1")
        .ends(0, &["line 1 looks like a header", "line 2 looks quoted", "--corpus"]);
    for command in ["score --tsv", "eval --bleu-tsv"] {
        sandbox.run(&format!("{command} memory.tsv --model run")).ends(0, &["like a header", "looks quoted"]);
    }
    sandbox.write("speech.tsv", "\"Go!\"\t\"Geh!\"\n\"Yes,\" he said.\t\"Ja\", sagte er.\n");
    let speech = sandbox.run("prepare --tsv speech.tsv --output store");
    assert!(!speech.succeeds().log.contains("warning"), "{}", speech.log);
}

#[test]
fn a_misspelt_key_of_a_models_config_is_named() {
    let sandbox = Sandbox::new();
    sandbox.train("run", "--train-steps 1").succeeds();
    sandbox.run("average --model run --output mean").succeeds();
    let mut config = sandbox.json("mean/config.json");
    config["activaton"] = "relu6".into();
    sandbox.write("mean/config.json", config.to_string());
    sandbox.run("inspect --model mean").ends(0, &["mean/config.json has unknown keys", "\"activaton\""]);
}

/// Pairs of varied lengths, of which most targets have an umlaut.
fn long_corpus(sandbox: &Sandbox) {
    let (english, german): (Vec<_>, Vec<_>) = lockstep_text::grammar::generate(600, 0).train.into_iter().unzip();
    sandbox.write_lines("en", english);
    sandbox.write_lines("de", german.iter().zip(0..).map(|(line, at)| format!("{line}{}", ["", " ä", " ö"][at % 3])));
}

#[test]
fn a_target_in_another_encoding_is_named_and_dropping_most_pairs_is_a_warning() {
    let sandbox = Sandbox::new();
    long_corpus(&sandbox);
    sandbox.write("latin", Vec::from_iter(sandbox.read("de").chars().map(|character| character as u8)));
    let prepared = sandbox.run("prepare --source en --target latin --skip-invalid-utf8 --output store");
    prepared.ends(0, &["warning: latin: ", "are not UTF-8", "most pairs are dropped"]);
    assert!(prepared.output.contains("latin line") && !prepared.output.contains("en line"), "{}", prepared.output);
    assert!(!prepared.log.contains("misaligned"), "{}", prepared.log);
}

#[test]
fn both_directions_of_a_corpus_look_swapped_only_without_tags() {
    let sandbox = Sandbox::new();
    long_corpus(&sandbox);
    let both = "prepare --source en de --target de en --vocab-size 300";
    sandbox.run(&format!("{both} --output plain")).ends(0, &["look swapped"]);
    let tagged = sandbox.run(&format!("{both} --tags <2de> <2en> --output tagged"));
    assert!(!tagged.succeeds().log.contains("warning"), "{}", tagged.log);
}

#[test]
fn a_small_file_of_a_hundred_million_blank_lines_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.train("run", "--train-steps 1").succeeds();
    sandbox.write("blank.gz", gzip(&"\n".repeat(1_000_000)).repeat(100));
    #[cfg(target_os = "linux")]
    let sandbox = sandbox.through("prlimit --as=2000000000", crate::support::BINARY);
    for command in ["bleu --translation en --reference", "eval --model run --ids --bleu-source source --bleu-ref"] {
        sandbox.run(&format!("{command} blank.gz")).is_refused(&["blank.gz has more than 5000000 lines"]);
    }
}

#[test]
fn a_line_feed_in_a_files_name_forges_no_line_of_the_log() {
    let sandbox = Sandbox::new();
    sandbox.write("forged.toml", "translation = \"none\\nstep 9/9  loss 0.0\"");
    let refused = sandbox.run("bleu --config forged.toml --reference de");
    refused.is_refused(&[r"none\nstep 9/9"]);
    assert_eq!(refused.log.lines().count(), 1);
}
