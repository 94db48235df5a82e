//! The translator and the scorer on each kind of device, with the models of `golden/`.

use std::path::{Path, PathBuf};

use lockstep_checkpoint::{Model, Tensors, read_tensors};
use lockstep_device::cpu::{Cpu, Level};
use lockstep_device::cuda::Cuda;
use lockstep_engine::Backend;
use lockstep_engine::runners::{ScoringRunner, SearchRunner};
use lockstep_engine::weights::checked_weights;
use lockstep_graph::GRADIENTS;
use lockstep_model::decode::beam::{BeamSearch, Hypothesis, Reserve};
use lockstep_model::scoring::{PairScore, Scoring};
use lockstep_spec::{DecodeOptions, Ensemble, ModelSpec, Precision, Sampling, SearchRequest, Source, SourceOptions};
use serde_json::Value;

const SCORING: Scoring = Scoring { precision: Precision::Fp32, label_smoothing: 0.1, max_length: 24, capacity: 200 };

fn cpu() -> Backend {
    Backend::Cpu(Cpu { level: Level::best(), threads: 2 })
}

/// The GPU holds so few logits at a time that a batch crosses its chunks.
fn gpu() -> Backend {
    let mut gpus = Cuda::visible()
        .unwrap_or_else(|error| panic!("this test needs a GPU, or scripts/with-simulated-gpus: {error}"));
    Backend::Cuda(Cuda { logit_rows: 24, ..gpus.swap_remove(0) })
}

/// Makes a test for each kind of device out of each function that takes a back end.
macro_rules! on_each_device {
    ($($test:ident),* $(,)?) => {
        mod on_cpu {$(
            #[test]
            fn $test() {
                super::$test(super::cpu());
            }
        )*}

        mod on_cuda {$(
            #[test]
            #[ignore = "needs a GPU, or scripts/with-simulated-gpus"]
            fn $test() {
                super::$test(super::gpu());
            }
        )*}
    };
}

on_each_device!(
    samples_follow_the_models_distribution,
    an_ensemble_of_a_model_with_itself_is_that_model,
    an_ensemble_of_unlike_models_gives_the_mean_of_their_probabilities,
    sentences_with_their_own_options_get_what_a_search_planned_for_them_gives,
    one_scorer_gives_the_golden_metrics_before_and_after_five_steps,
    the_loss_in_16_bits_follows_fp32,
    a_score_does_not_depend_on_its_batch,
    without_a_length_penalty_the_scorer_agrees_with_the_search,
    a_translator_keeps_nothing_of_its_earlier_weights,
    a_scorer_has_room_for_neither_gradients_nor_all_logits,
    a_sentence_that_outgrows_its_share_of_the_kv_cache_is_searched_again,
    a_search_holds_its_fp32_weights_once_and_no_kv_cache_for_the_worst_case
);

// A translator and a scorer may move to another thread.
const _: fn(lockstep_engine::Translator, lockstep_engine::Scorer) -> Box<dyn Send> =
    |translator, scorer| Box::new((translator, scorer));

fn golden(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../golden").join(name)
}

fn json(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(golden(name)).unwrap()).unwrap()
}

fn model(name: &str) -> (ModelSpec, Tensors) {
    let model = Model::open(&golden(name)).unwrap();
    let spec = model.spec().unwrap();
    (spec, checked_weights(&model, spec).unwrap())
}

fn sentences(file: &str, key: &str) -> Vec<Vec<u32>> {
    serde_json::from_value(json(file)[key].take()).unwrap()
}

fn golden_sides() -> [Vec<Vec<u32>>; 2] {
    ["sources", "targets"].map(|side| sentences("transformer/batch.json", side))
}

fn pairs([sources, targets]: &[Vec<Vec<u32>>; 2]) -> Vec<[&[u32]; 2]> {
    sources.iter().zip(targets).map(|(source, target)| [&source[..], target]).collect()
}

fn scorer(name: &str, scoring: Scoring, backend: &Backend) -> ScoringRunner {
    let (spec, weights) = model(name);
    let mut scorer = ScoringRunner::new(spec, scoring, backend).unwrap();
    scorer.load_weights(&weights).unwrap();
    scorer
}

fn search(settings: DecodeOptions) -> BeamSearch {
    BeamSearch { settings, n_best: settings.beam_size, max_sentences: 5, max_source_length: 16 }
}

fn translate(translator: &mut SearchRunner, sources: &[Vec<u32>]) -> Vec<Vec<Hypothesis>> {
    translate_each(translator, &Vec::from_iter(sources.iter().cloned().map(Source::from)))
}

fn translate_each(translator: &mut SearchRunner, sources: &[Source]) -> Vec<Vec<Hypothesis>> {
    translator.translate(sources).unwrap().into_iter().map(Result::unwrap).collect()
}

fn mean(scores: &[PairScore], sum: fn(&PairScore) -> f64) -> f64 {
    scores.iter().map(sum).sum::<f64>() / scores.iter().map(|score| f64::from(score.tokens)).sum::<f64>()
}

#[track_caller]
fn assert_close(got: f64, want: &Value, tolerance: f64) {
    let want = want.as_f64().unwrap();
    assert!((got - want).abs() <= tolerance * want.abs(), "{got}, not {want}");
}

#[track_caller]
fn assert_metrics(scores: &[PairScore], loss: &Value, metrics: &Value) {
    assert_close(mean(scores, |score| score.loss), loss, 1e-5);
    assert_close(mean(scores, |score| score.log_probability), &metrics["neg_log_perplexity"], 1e-5);
    let all_right = scores.iter().filter(|score| score.top1 == score.tokens).count();
    for (name, share) in [
        ("accuracy", mean(scores, |score| score.top1.into())),
        ("accuracy_top5", mean(scores, |score| score.top5.into())),
        ("accuracy_per_sequence", all_right as f64 / scores.len() as f64),
    ] {
        assert_eq!(share as f32, metrics[name].as_f64().unwrap() as f32, "{name}");
    }
}

fn one_scorer_gives_the_golden_metrics_before_and_after_five_steps(backend: Backend) {
    let (sides, expected) = (golden_sides(), json("transformer/expected.json"));
    let trained = read_tensors(&golden("transformer/model_after_5_steps.safetensors")).unwrap();
    let mut scorer = scorer("transformer", SCORING, &backend);
    assert_metrics(&scorer.score(&pairs(&sides)).unwrap(), &expected["loss"], &expected["metrics"]);
    scorer.load_weights(&trained).unwrap();
    let adam = &expected["adam"];
    assert_metrics(&scorer.score(&pairs(&sides)).unwrap(), &adam["final_loss"], &adam["final_metrics"]);
}

fn the_loss_in_16_bits_follows_fp32(backend: Backend) {
    let has_bf16 = !matches!(&backend, Backend::Cuda(gpu) if gpu.capability < Cuda::AMPERE);
    for (precision, tolerance) in
        [(Precision::Fp16, 1e-3)].into_iter().chain(has_bf16.then_some((Precision::Bf16, 5e-3)))
    {
        let mut scorer = scorer("transformer", Scoring { precision, ..SCORING }, &backend);
        let loss = mean(&scorer.score(&pairs(&golden_sides())).unwrap(), |score| score.loss);
        assert_close(loss, &json("transformer/expected.json")["loss"], tolerance);
    }
}

fn a_score_does_not_depend_on_its_batch(backend: Backend) {
    let sides = golden_sides();
    let mut pairs = pairs(&sides);
    let max_length = pairs.iter().flatten().map(|side| side.len()).max().unwrap();
    pairs.insert(2, [&[], pairs[0][1]]);
    pairs.push([pairs[0][0], &[]]);
    let mut roomy = scorer("transformer", SCORING, &backend);
    let alone: Vec<PairScore> = pairs.chunks(1).flat_map(|pair| roomy.score(pair).unwrap()).collect();
    assert_eq!([alone[2], alone[7]], [PairScore::default(); 2]);
    let mut cramped = scorer("transformer", Scoring { max_length, capacity: 1, ..SCORING }, &backend);
    for together in [&mut roomy, &mut cramped].map(|scorer| scorer.score(&pairs).unwrap()) {
        assert_eq!(together.len(), pairs.len());
        for (got, want) in together.iter().zip(&alone) {
            assert_eq!((got.tokens, got.top1, got.top5), (want.tokens, want.top1, want.top5));
            assert_close(got.loss, &want.loss.into(), 1e-5);
            assert_close(got.log_probability, &want.log_probability.into(), 1e-5);
        }
    }
    assert_eq!(roomy.score(&[[&[1]; 2]; 0]).unwrap(), []);
}

fn without_a_length_penalty_the_scorer_agrees_with_the_search(backend: Backend) {
    let ((spec, weights), sources) = (model("beam"), &sentences("beam/cases.json", "sources")[..12]);
    let search = search(DecodeOptions { alpha: 0.0, extra_decode_length: 8, ..DecodeOptions::default() });
    let mut translator = SearchRunner::new(spec, search, &backend).unwrap();
    translator.load_weights(&weights).unwrap();
    let (mut pairs, mut searched, results) = (Vec::new(), Vec::new(), translate(&mut translator, sources));
    for (source, hypotheses) in sources.iter().zip(&results) {
        for found in hypotheses.iter().filter(|found| found.finished) {
            pairs.push([&source[..], &found.ids]);
            searched.push(f64::from(found.score));
        }
    }
    assert!(pairs.len() > sources.len());
    for (got, want) in scorer("beam", SCORING, &backend).score(&pairs).unwrap().iter().zip(searched) {
        assert!((got.log_probability - want).abs() < 2e-4, "{got:?}, not {want}");
    }
}

fn a_translator_keeps_nothing_of_its_earlier_weights(backend: Backend) {
    let ((spec, weights), sources) = (model("beam"), &sentences("beam/cases.json", "sources")[..2]);
    let mut others = weights.clone();
    others.values_mut().for_each(|tensor| tensor.values.reverse());
    // In 16 bits both devices work from copies of the weights, and in fp32 the CPU packs them where they lie.
    for precision in [Precision::Fp16, Precision::Fp32] {
        let search = search(DecodeOptions { precision, extra_decode_length: 2, ..DecodeOptions::default() });
        let mut translator = SearchRunner::new(spec, search, &backend).unwrap();
        let [first, other, again] = [&weights, &others, &weights].map(|weights| {
            translator.load_weights(weights).unwrap();
            translate(&mut translator, sources)
        });
        assert!(first == again && first != other);
    }
}

fn a_sentence_that_outgrows_its_share_of_the_kv_cache_is_searched_again(backend: Backend) {
    let (spec, weights) = model("beam");
    let sources = &sentences("beam/cases.json", "sources")[..2];
    // Two sentences get 100 positions each, and one alone gets all 200.
    let settings = DecodeOptions { beam_size: 2, min_length: 101, extra_decode_length: 104, ..<_>::default() };
    let settings = DecodeOptions { max_decode_length: Some(104), ..settings };
    let search = BeamSearch { max_sentences: 2, ..search(settings) };
    let sizes =
        [Reserve::Likely, Reserve::Limit].map(|reserve| search.batch_size(sources.iter().map(Vec::len), reserve));
    assert_eq!(sizes, [2, 1]);
    let mut translator = SearchRunner::new(spec, search, &backend).unwrap();
    translator.load_weights(&weights).unwrap();
    let together = translate(&mut translator, sources);
    assert!(together.iter().all(|hypotheses| hypotheses[0].ids.len() > 101));
    assert_eq!(together[1..], translate(&mut translator, &sources[1..]));
}

fn a_search_holds_its_fp32_weights_once_and_no_kv_cache_for_the_worst_case(backend: Backend) {
    let nllb_600m = ModelSpec {
        vocab_size: 256_206,
        hidden_size: 1024,
        num_heads: 16,
        filter_size: 4096,
        encoder_layers: 12,
        decoder_layers: 12,
        ..model("beam").0
    };
    let weights: usize = lockstep_model::weights::tensors(nllb_600m).iter().map(|tensor| tensor.range.len()).sum();
    let settings = DecodeOptions { beam_size: 1, extra_decode_length: 512, ..DecodeOptions::default() };
    let search = BeamSearch { settings, n_best: 1, max_sentences: 32, max_source_length: 512 };
    let bytes = SearchRunner::arena_bytes(nllb_600m, search, &backend).unwrap();
    assert!(bytes < weights * size_of::<f32>() * 3 / 2, "{bytes} bytes for {weights} weights");
}

fn a_scorer_has_room_for_neither_gradients_nor_all_logits(backend: Backend) {
    let (spec, capacity) = (ModelSpec { vocab_size: 30_000, ..model("beam").0 }, 8192);
    let scoring = Scoring { capacity, ..SCORING };
    let bytes = ScoringRunner::arena_bytes(spec, scoring, &backend).unwrap();
    assert!(bytes < capacity * spec.vocab_size * size_of::<f32>() / 8, "{bytes}");
    for program in scoring.plan(spec, backend.target()).unwrap().programs {
        assert!(program.graph.values().filter_map(|(_, value)| value.place.as_ref()).all(|at| at.buffer != GRADIENTS));
    }
}

/// The model's probability of each id after `prefix`, by the scorer.
fn next_probabilities(scorer: &mut ScoringRunner, source: &[u32], prefix: &[u32], vocabulary: usize) -> Vec<f64> {
    let pairs = Vec::from_iter((0..vocabulary as u32).map(|id| [source.to_vec(), [prefix, &[id]].concat()]));
    normalized(scorer.score(&pairs).unwrap().iter().map(|score| score.log_probability.exp()).collect())
}

fn normalized(weights: Vec<f64>) -> Vec<f64> {
    weights.iter().map(|weight| weight / weights.iter().sum::<f64>()).collect()
}

fn warped(probabilities: &[f64], Sampling { temperature, top_k, top_p, .. }: Sampling) -> Vec<f64> {
    let keep = |all: Vec<f64>, is_kept: &dyn Fn(&[f64]) -> bool| {
        let likelier = |own: f64| Vec::from_iter(all.iter().copied().filter(|&other| other > own));
        normalized(all.iter().map(|&own| if is_kept(&likelier(own)) { own } else { 0.0 }).collect())
    };
    let heated = probabilities.iter().map(|p| p.powf(1.0 / f64::from(temperature))).collect();
    let first = keep(heated, &|likelier| top_k == 0 || likelier.len() < top_k);
    keep(first, &|likelier| likelier.iter().sum::<f64>() < top_p.into())
}

/// Pearson's test, with the rare ids pooled. A true distribution fails it about once in a thousand seeds.
#[track_caller]
fn assert_drawn_from(draws: &[u32], probabilities: &[f64]) {
    assert!(draws.iter().all(|&id| probabilities[id as usize] > 0.0), "an id that was cut is drawn");
    let cell =
        |(id, p): (u32, &f64)| [draws.iter().filter(|&&drawn| drawn == id).count() as f64, p * draws.len() as f64];
    let (mut cells, rare): (Vec<_>, Vec<_>) =
        (0..).zip(probabilities).map(cell).partition(|[_, expected]| *expected >= 5.0);
    let freedom = cells.len() as f64;
    cells.push([0, 1].map(|side| rare.iter().map(|cell| cell[side]).sum()));
    let statistic: f64 = cells.iter().map(|[found, expected]| (found - expected).powi(2) / expected.max(1.0)).sum();
    assert!(freedom >= 2.0 && statistic < freedom + 4.5 * (2.0 * freedom).sqrt(), "{statistic} over {cells:?}");
}

fn samples_follow_the_models_distribution(backend: Backend) {
    let ((spec, mut weights), source) = (model("beam"), &vec![5, 9, 1]);
    // The model is too sure of itself for its samples to vary.
    weights.get_mut("decoder.norm.scale").unwrap().values.iter_mut().for_each(|scale| *scale *= 0.4);
    let mut scorer = ScoringRunner::new(spec, SCORING, &backend).unwrap();
    scorer.load_weights(&weights).unwrap();
    let count = if matches!(backend, Backend::Cpu(_)) { 20_000 } else { 5000 };
    for (temperature, top_k, top_p) in [(1.0, 0, 1.0), (2.0, 6, 1.0), (1.5, 20, 0.7)] {
        let sampling = Sampling { temperature, top_k, top_p, seed: 5 };
        let request = SearchRequest {
            sampling: Some(sampling),
            min_length: Some(0),
            max_decode_length: Some(2),
            ..<_>::default()
        };
        let search = BeamSearch { max_sentences: 200, ..search(request.options(spec, None, None).unwrap().decode) };
        let mut sampler = SearchRunner::new(spec, search, &backend).unwrap();
        sampler.load_weights(&weights).unwrap();
        let line =
            |line| Source { ids: source.clone(), options: SourceOptions { place: [line, 0, 0], ..<_>::default() } };
        let samples = translate_each(&mut sampler, &Vec::from_iter((0..count).map(line))).concat();

        let first = next_probabilities(&mut scorer, source, &[], spec.vocab_size);
        assert_drawn_from(&Vec::from_iter(samples.iter().map(|sample| sample.ids[0])), &warped(&first, sampling));
        // Noise that was the same at both positions would tie the second id to the first.
        let likeliest = (2..spec.vocab_size).max_by(|&a, &b| first[a].total_cmp(&first[b])).unwrap() as u32;
        let after = Vec::from_iter(samples.iter().filter(|sample| sample.ids[0] == likeliest));
        let second = next_probabilities(&mut scorer, source, &[likeliest], spec.vocab_size);
        assert_drawn_from(&Vec::from_iter(after.iter().map(|sample| sample.ids[1])), &warped(&second, sampling));
        let probability = first[likeliest as usize] * second[after[0].ids[1] as usize];
        assert_close(after[0].score.into(), &probability.ln().into(), 1e-3);
    }
}

fn ensemble(names: &[&str]) -> (Ensemble, Vec<Model>) {
    let models = Vec::from_iter(names.iter().map(|name| Model::open(&golden(name)).unwrap()));
    (Ensemble::new(models.iter().map(|model| model.spec().unwrap()).collect()), models)
}

fn an_ensemble_of_a_model_with_itself_is_that_model(backend: Backend) {
    for (name, precision) in
        [("beam", Precision::Fp16), ("beam", Precision::Int8), ("pretrained/t5/model", Precision::Fp32)]
    {
        let [alone, thrice] = [1, 3].map(|count| {
            let (ensemble, models) = ensemble(&vec![name; count]);
            let search = search(DecodeOptions { precision, extra_decode_length: 1, ..DecodeOptions::default() });
            let mut translator = SearchRunner::new(ensemble, search, &backend).unwrap();
            translator.load_models(&models).unwrap();
            translate(&mut translator, &[vec![5, 9, 1], vec![7, 1]])
        });
        assert_eq!(alone, thrice, "{name} in {precision}");
    }
}

fn an_ensemble_of_unlike_models_gives_the_mean_of_their_probabilities(backend: Backend) {
    let (names, source) = (["pretrained/t5/model", "pretrained/t5-gated/model", "pretrained/t5/model"], [5, 9, 1]);
    let (ensemble, models) = ensemble(&names);
    let vocabulary = ensemble.first().vocab_size;
    let mut together = ScoringRunner::new(ensemble.clone(), SCORING, &backend).unwrap();
    together.load_models(&models).unwrap();
    let [one, other] =
        [0, 1].map(|at| next_probabilities(&mut scorer(names[at], SCORING, &backend), &source, &[7], vocabulary));
    for (id, found) in next_probabilities(&mut together, &source, &[7], vocabulary).into_iter().enumerate() {
        assert_close(found, &((2.0 * one[id] + other[id]) / 3.0).into(), 1e-3);
    }

    let search = search(DecodeOptions { alpha: 0.0, extra_decode_length: 1, ..DecodeOptions::default() });
    let mut translator = SearchRunner::new(ensemble, search, &backend).unwrap();
    translator.load_models(&models).unwrap();
    let best = translate(&mut translator, &[source.into()]).concat().swap_remove(0);
    assert_close(together.score(&[[&source[..], &best.ids]]).unwrap()[0].log_probability, &best.score.into(), 1e-3);
}

fn sentences_with_their_own_options_get_what_a_search_planned_for_them_gives(backend: Backend) {
    let ((spec, weights), sources) = (model("beam"), sentences("beam/cases.json", "sources"));
    let translator = |beam_size, alpha| {
        let search = search(DecodeOptions { beam_size, alpha, extra_decode_length: 3, ..DecodeOptions::default() });
        let mut translator = SearchRunner::new(spec, search, &backend).unwrap();
        translator.load_weights(&weights).unwrap();
        translator
    };
    let asked = [(2, 0.0), (4, 2.0), (1, 0.6), (3, 0.6)];
    let source = |(ids, (beam_size, alpha)): (&Vec<u32>, _)| Source {
        ids: ids.clone(),
        options: SourceOptions { beam_size: Some(beam_size), alpha: Some(alpha), ..<_>::default() },
    };
    let together = translate_each(&mut translator(4, 0.6), &Vec::from_iter(sources.iter().zip(asked).map(source)));
    for (index, (beam_size, alpha)) in asked.into_iter().enumerate() {
        let alone = translate(&mut translator(beam_size, alpha), &sources[index..=index]).concat();
        assert!(alone.iter().map(|it| &it.ids).eq(together[index].iter().map(|it| &it.ids)));
        assert_close(together[index][0].score.into(), &alone[0].score.into(), 1e-4);
    }
}
