//! Several models as one, and a student that starts from its teacher.

use crate::support::{Sandbox, column, number};

#[test]
fn unlike_models_translate_score_and_evaluate_as_one() {
    let sandbox = Sandbox::new();
    sandbox.train("a", "--train-steps 5").succeeds();
    sandbox.train("b", "--train-steps 5 --hidden-size 24 --num-hidden-layers 2 --norm batch --seed 2").succeeds();
    let run =
        |command: &str, models: &str| sandbox.run(&format!("{command} --ids --model {models}")).succeeds().objects();

    let translate = "translate --input source --extra-decode-length 2 --json";
    assert_eq!(run(translate, "b b"), run(translate, "b"));
    let both = run(translate, "a b");
    assert!(both != run(translate, "a") && both != run(translate, "b"));
    assert_eq!(both, run(translate, "a b --workers 2 --decode-batch-size 5"));
    sandbox.write("both.toml", "model = ['a', 'b']");
    assert_eq!(both, sandbox.run(&format!("{translate} --ids --config both.toml")).succeeds().objects());
    let again = sandbox.run(&format!("{translate} --ids --model a --model b"));
    assert_eq!(again.ends(0, &["to use both, pass --model a b"]).objects(), run(translate, "b"));

    // The mean of two probabilities is above their geometric mean.
    let [a, b, both] = ["a", "b", "a b"]
        .map(|models| column(&run("score --source source --target target --json", models), "log_probability"));
    assert!((0..both.len()).all(|line| both[line] > (a[line] + b[line]) / 2.0));
    let score = &run("eval --bleu-source source --bleu-ref target --extra-decode-length 2 --json", "a b")[0];
    let tokens = sandbox.read("target").split_whitespace().count() + both.len();
    assert!((number(&score["perplexity"]).ln() + both.iter().sum::<f64>() / tokens as f64).abs() < 1e-4);
    assert!(score["step"].is_null());
    sandbox.run("eval --ids --bleu-source source --bleu-ref target --model a b --all").is_refused(&["ensemble"]);
}

#[test]
fn models_with_other_vocabularies_are_refused() {
    let models = "golden/pretrained/bart/model golden/pretrained/t5/model";
    Sandbox::new().run(&format!("translate --input en --model {models}")).is_refused(&["bart", "t5", "vocabularies"]);
}

#[test]
fn a_student_starts_from_its_teachers_first_layers_and_is_exported_with_its_own_depth() {
    let sandbox = Sandbox::new();
    for family in ["bart", "t5"] {
        let start = format!("train --source en --target de --init-from golden/pretrained/{family}/model --dtype fp32");
        let student = format!("--model-dir {family} --decoder-layers 1 --train-steps 1 --peak-learning-rate 1e-30");
        sandbox.run(&format!("{start} {student} --batch-size 512")).succeeds();
        let teacher = sandbox.weights(&format!("golden/pretrained/{family}/model"));
        let weights = sandbox.weights(family);
        assert!(weights.len() < teacher.len() && !weights.keys().any(|name| name.starts_with("decoder.layers.1")));
        assert!(
            weights.iter().all(|(name, own)| own
                .values
                .iter()
                .zip(&teacher[name].values)
                .all(|(a, b)| (a - b).abs() < 1e-20))
        );

        sandbox.run(&format!("export --model {family} --format huggingface --output {family}-hf")).succeeds();
        assert_eq!(sandbox.weights(&format!("{family}-hf")).len(), weights.len());
        sandbox.run(&format!("{start} --model-dir deeper --decoder-layers 9")).is_refused(&["--decoder-layers"]);
    }
}
