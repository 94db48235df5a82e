//! `golden/beam/`, and what lockstep's search adds to it.

use lockstep_device::Device;
use lockstep_device::cuda::Cuda;
use lockstep_graph::{DType, Graph, Plan};
use lockstep_model::decode::beam::{BeamSearch, ENCODE, Hypothesis, NotANumber, ROWS, STEP};
use lockstep_spec::{DecodeOptions, ModelSpec, Precision, SpecialTokens};
use serde_json::Value;

use crate::backends::{Backend, Devices, backends, backends_in, feed, gpu, on_each_device, run};
use crate::compare::{absolute, within};
use crate::files::{self, Model, Pair, count, float, floats, ids, items, json};
use crate::runners::forward;

const EOS: u32 = SpecialTokens::DEFAULT.eos;

pub struct Translator {
    spec: ModelSpec,
    search: BeamSearch,
    device: Box<dyn Device>,
}

impl Translator {
    /// Has room to spare for sentences, and none for the longest of `sources`.
    pub fn new(backend: &Backend, model: &Model, settings: DecodeOptions, sources: &[Vec<u32>]) -> Self {
        Self::for_n_best(backend, model, settings, settings.beam_size, sources)
    }

    fn for_n_best(
        backend: &Backend,
        model: &Model,
        settings: DecodeOptions,
        n_best: usize,
        sources: &[Vec<u32>],
    ) -> Self {
        let max_source_length = sources.iter().map(Vec::len).max().unwrap();
        let search = BeamSearch { settings, n_best, max_sentences: sources.len() + 3, max_source_length };
        let plan = search.plan(model.spec, &*backend.target).unwrap();
        Self {
            spec: model.spec,
            search,
            device: backend.load_model(plan, model.spec, &model.weights, search.positions()),
        }
    }

    pub fn translate(&mut self, sources: &[Vec<u32>]) -> Vec<Vec<Hypothesis>> {
        feed(&mut *self.device, self.search.feed(self.spec, &sources.iter().map(Vec::as_slice).collect::<Vec<_>>()));
        run(&mut *self.device, ENCODE);
        self.device.bound_rows(ROWS, sources.len() * self.search.settings.beam_size);
        run(&mut *self.device, STEP);
        self.device.repeat(STEP, ROWS).unwrap();
        let eos = self.spec.special_tokens().eos;
        results(&self.search, &mut *self.device, sources.len(), eos).into_iter().map(Result::unwrap).collect()
    }
}

/// Searches with logits that the host computes from a hypothesis's sentence, length and last id.
fn search_with(
    backend: &Backend,
    settings: DecodeOptions,
    n_best: usize,
    vocab_size: usize,
    limits: &[u32],
    logits: impl Fn(usize, usize, usize) -> Vec<f32>,
) -> Vec<Result<Vec<Hypothesis>, NotANumber>> {
    let max_source_length = *limits.iter().max().unwrap() as usize;
    let settings = DecodeOptions { extra_decode_length: 0, ..settings };
    let search = BeamSearch { settings, n_best, max_sentences: limits.len() + 1, max_source_length };
    let mut g = Graph::default();
    let sentences = g.live_rows("sentences", search.max_sentences);
    search.step(&mut g, sentences, vocab_size, SpecialTokens::DEFAULT, &*backend.target, |g, rows| {
        g.persistent("logits", DType::F32, g[rows.ids].shape.rows.by(vocab_size))
    });

    let mut device = backend.load(Plan::new(vec![(STEP, g.verified().unwrap())], &*backend.target));
    feed(&mut *device, search.start(SpecialTokens::DEFAULT, limits, &vec![Default::default(); limits.len()]));
    let mut steps = 0;
    while let rows @ 1.. = device.read_one::<u32>(ROWS).unwrap() as usize {
        steps += 1;
        assert!(steps <= search.max_length(), "the search goes on past its limit");
        let [slots, lengths, last] =
            ["search.slots", "search.positions", "search.ids"].map(|name| device.read::<u32>(name).unwrap());
        let row =
            |row: usize| logits(slots[row] as usize / settings.beam_size, lengths[row] as usize, last[row] as usize);
        device.write("logits", &(0..rows).flat_map(row).collect::<Vec<_>>()).unwrap();
        run(&mut *device, STEP);
    }
    results(&search, &mut *device, limits.len(), SpecialTokens::DEFAULT.eos)
}

fn results(
    search: &BeamSearch,
    device: &mut dyn Device,
    sentences: usize,
    eos: u32,
) -> Vec<Result<Vec<Hypothesis>, NotANumber>> {
    let mut download = device.start_download(&search.result_bytes(device.plan(), sentences)).unwrap();
    search.results(sentences, eos, download.wait().unwrap()).into_iter().map(Option::unwrap).collect()
}

/// The Model Garden's search has no minimum length.
fn golden_settings(case: &Value) -> DecodeOptions {
    DecodeOptions {
        beam_size: count(&case["beam_size"]),
        alpha: float(&case["alpha"]),
        min_length: 0,
        ..DecodeOptions::default()
    }
}

pub fn golden_sources() -> Vec<Vec<u32>> {
    items(&json("beam/cases.json")["sources"]).iter().map(ids).collect()
}

#[track_caller]
fn assert_best(got: &[Hypothesis], want: &Value, what: &str, place: &str) {
    assert_eq!((&got[0].ids, got[0].finished), (&ids(&want["ids"]), want["finished"] == true), "{place}");
    within(2e-4, absolute(&[got[0].score], &[float(&want["score"])]), what, place);
}

fn golden_searches_in_one_batch_and_alone(devices: Devices) {
    let (model, sources, cases) = (files::model("beam"), golden_sources(), json("beam/cases.json"));
    for backend in backends(devices) {
        let searches = items(&cases["searches"]);
        for (turn, case) in searches.iter().enumerate() {
            let settings =
                DecodeOptions { extra_decode_length: count(&case["extra_decode_length"]), ..golden_settings(case) };
            let mut translator = Translator::for_n_best(&backend, &model, settings, 1, &sources);
            let together = translator.translate(&sources);
            for (index, source) in sources.chunks(1).enumerate() {
                let (want, place) =
                    (&case["results"][index], format!("{}, {settings:?}, source {index}", backend.name));
                assert_best(&together[index], want, "beam score in a batch", &place);
                // The simulator takes each source alone in only one of the searches.
                if !backend.is_simulated || index % searches.len() == turn {
                    assert_best(&translator.translate(source)[0], want, "beam score alone", &place);
                }
            }
        }
    }
}

fn golden_tables(devices: Devices) {
    let file = json("beam/table_cases.json");
    let vocab_size = count(&file["vocab_size"]);
    for backend in backends(devices) {
        for (index, case) in items(&file["cases"]).iter().enumerate() {
            let (by_previous, by_position) = (floats(&case["by_previous"]), floats(&case["by_position"]));
            let logits = |_, length: usize, last: usize| {
                (0..vocab_size)
                    .map(|id| by_previous[last * vocab_size + id] + by_position[length * vocab_size + id])
                    .collect()
            };
            let limits = [count(&case["max_length"]) as u32];
            let (settings, place) = (golden_settings(case), format!("{}, case {index}", backend.name));
            let search =
                |n_best| search_with(&backend, settings, n_best, vocab_size, &limits, logits).remove(0).unwrap();
            // With the whole beam wanted, the search stops where the Model Garden's does.
            let whole = search(settings.beam_size);
            assert_best(&whole, case, "table score", &place);
            for n_best in 1..settings.beam_size.min(3) {
                assert!(search(n_best).iter().take(n_best).eq(whole.iter().take(n_best)), "{place}, {n_best} best");
            }
        }
    }
}

fn each_id_of_the_golden_greedy_outputs_is_the_likeliest(devices: Devices) {
    let cases = json("beam/cases.json");
    let pairs: Vec<Pair> =
        golden_sources().into_iter().zip(items(&cases["greedy"])).map(|(s, t)| [s, ids(t)]).collect();
    for backend in backends(devices) {
        let scores = forward(&backend, &files::model("beam"), Precision::Fp32, 0.0, &pairs).scores;
        assert!(scores.iter().flatten().all(|token| token.top1 == 1.0), "{}", backend.name);
    }
}

/// The untrained model is unsure, so its beams are reordered often and some never finish.
fn cached_decoding_scores_each_hypothesis_as_the_training_graph_does(devices: Devices) {
    let sources = &golden_sources()[..16];
    let settings = DecodeOptions { extra_decode_length: 6, ..DecodeOptions::default() };
    for backend in backends(devices) {
        let mut kinds_seen = [false; 2];
        for model in ["beam", "transformer"].map(files::model) {
            let results = Translator::new(&backend, &model, settings, sources).translate(sources);
            for (source, hypotheses) in sources.iter().zip(results) {
                assert!(hypotheses.is_sorted_by(|a, b| a.score >= b.score && a.ids != b.ids));
                let pairs: Vec<Pair> = hypotheses.iter().map(|found| [source.clone(), found.ids.clone()]).collect();
                for (found, tokens) in
                    hypotheses.iter().zip(forward(&backend, &model, Precision::Fp32, 0.0, &pairs).scores)
                {
                    let sum: f32 = tokens.iter().map(|token| token.log_probability).sum();
                    let want = if found.finished { sum / penalty(tokens.len(), settings.alpha) } else { sum };
                    within(2e-4, absolute(&[found.score], &[want]), "cached against recomputed", &backend.name);
                    kinds_seen[usize::from(found.finished)] = true;
                }
            }
        }
        assert_eq!(kinds_seen, [true; 2]);
    }
}

/// Rounding may flip a close call, so only most translations must agree.
fn decoding_in_16_bits_stays_close_to_fp32(devices: Devices) {
    let (model, sources) = (files::model("beam"), golden_sources());
    for backend in backends_in(devices, Precision::Bf16) {
        let [wide, narrow @ ..] = [Precision::Fp32, Precision::Fp16, Precision::Bf16].map(|precision| {
            Translator::new(&backend, &model, DecodeOptions { precision, ..DecodeOptions::default() }, &sources)
                .translate(&sources)
        });
        for narrow in narrow {
            let same = narrow.iter().zip(&wide).filter(|(narrow, wide)| narrow[0].ids == wide[0].ids).count();
            assert!(10 * same >= 9 * sources.len(), "only {same} translations agree ({})", backend.name);
            assert_ne!(narrow, wide, "nothing was rounded");
        }
    }
}

#[test]
fn stopping_at_the_n_best_changes_none_of_them() {
    let (model, sources, backend) = (files::model("beam"), golden_sources(), &backends(Devices::Cpu)[0]);
    let search = |n_best| {
        Translator::for_n_best(backend, &model, DecodeOptions::default(), n_best, &sources).translate(&sources)
    };
    let whole = search(DecodeOptions::default().beam_size);
    for n_best in 1..DecodeOptions::default().beam_size {
        let early = search(n_best);
        assert!(early.iter().zip(&whole).all(|(early, whole)| early.iter().take(n_best).eq(whole.iter().take(n_best))));
        assert!(n_best > 1 || early != whole, "no search stopped early");
    }
}

/// The steps that are launched after the end change nothing. Four sentences always fit the smallest size.
#[test]
#[ignore = "needs a GPU, or scripts/with-simulated-gpus"]
fn a_gpu_finds_the_same_bits_however_its_steps_are_launched() {
    let gpu = gpu();
    let (model, sources) = (files::model("beam"), &golden_sources()[..4]);
    let [fastest, ahead, uncaptured] =
        [gpu.clone(), Cuda { conditional_loops: false, ..gpu.clone() }, Cuda { capture: false, ..gpu }].map(|gpu| {
            Translator::new(&Backend::cuda(gpu), &model, DecodeOptions::default(), sources).translate(sources)
        });
    assert!(fastest == ahead && ahead == uncaptured);
}

fn a_minimum_length_delays_eos_and_excludes_id_0_without_renormalising(devices: Devices) {
    let probabilities: [f32; 6] = [0.4, 0.3, 0.15, 0.08, 0.05, 0.02];
    for backend in backends(devices) {
        let search = |min_length, limit| {
            let settings = DecodeOptions { beam_size: 2, min_length, ..DecodeOptions::default() };
            let logits = |_, _, _| probabilities.map(f32::ln).to_vec();
            search_with(&backend, settings, 2, probabilities.len(), &[limit], logits).remove(0).unwrap()
        };
        let found: Vec<_> = search(0, 8).into_iter().map(|found| found.ids).collect();
        assert_eq!(found, [vec![EOS], vec![0, EOS]]);

        for min_length in 1..4 {
            let found = search(min_length, 8);
            assert_eq!(found[0].ids, [vec![2; min_length], vec![EOS]].concat());
            assert!(found.iter().all(|found| found.ids.len() > min_length && !found.ids.contains(&0)));
            let sum: f32 = found[0].ids.iter().map(|&id| probabilities[id as usize].ln()).sum();
            let want = sum / penalty(min_length + 1, DecodeOptions::default().alpha);
            within(1e-5, absolute(&[found[0].score], &[want]), "score with exclusions", &backend.name);
        }

        let cut_short = &search(5, 3)[0];
        assert_eq!((&cut_short.ids[..], cut_short.finished), (&[2, 2, 2][..], false));
    }
}

fn a_sentence_whose_logits_are_not_numbers_fails_alone(devices: Devices) {
    for backend in backends(devices) {
        for fault in [f32::NAN, f32::INFINITY] {
            let logits = |sentence, length, _| {
                let last = if (sentence, length) == (1, 1) { fault } else { -4.0 };
                vec![0.0, 2.0, 1.0, -1.0, -2.0, -3.0, last]
            };
            let got = search_with(
                &backend,
                DecodeOptions { beam_size: 2, ..DecodeOptions::default() },
                2,
                7,
                &[5; 3],
                logits,
            );
            assert_eq!(got[1], Err(NotANumber), "{}", backend.name);
            assert_eq!(got[0].as_ref().unwrap()[0].ids, [2, EOS]);
            assert_eq!(got[0], got[2]);
        }
    }
}

fn penalty(length: usize, alpha: f32) -> f32 {
    ((5.0 + length as f32) / 6.0).powf(alpha)
}

on_each_device!(
    golden_searches_in_one_batch_and_alone,
    golden_tables,
    each_id_of_the_golden_greedy_outputs_is_the_likeliest,
    cached_decoding_scores_each_hypothesis_as_the_training_graph_does,
    decoding_in_16_bits_stays_close_to_fp32,
    a_minimum_length_delays_eos_and_excludes_id_0_without_renormalising,
    a_sentence_whose_logits_are_not_numbers_fails_alone
);
