//! `AdvanceBeams` against a search over plain lists, compared after every step.
//!
//! The made-up model's log-probabilities are a few multiples of 1/4. So every sum is exact, and ties abound.

use lockstep_device::Device;
use lockstep_graph::dropout::mix;
use lockstep_graph::ops::{AdvanceBeams, BeamOptions, BeamRows, Hypotheses, Stopping};
use lockstep_graph::{DType, Graph, Rows, Shape, ValueId};

use crate::backends::{self, Devices, Machine, on_each_device};
use crate::harness::{MAIN, poisoned, read, write};

/// Not the default model's id, which the golden searches cover.
const EOS: usize = 0;
const MAX_SENTENCES: usize = 9;
const MAX_LENGTH: usize = 19;
/// The length penalty takes a division, a power and another division in fp32.
const SCORE_TOLERANCE: f64 = 6.0 * f32::EPSILON as f64;

#[derive(Clone, Default)]
struct Hypothesis {
    ids: Vec<usize>,
    /// The slot of its ancestor at each position.
    lineage: Vec<usize>,
    score: f64,
}

struct Sentence {
    seed: u64,
    limit: usize,
    /// How much less likely EOS is than other ids.
    eos_cost: f64,
    /// The length at which the last alive hypothesis gets NaNs.
    fails_at: Option<usize>,
    /// The length at which only one id is allowed.
    forced_at: Option<usize>,
    alive: Vec<Hypothesis>,
    finished: Vec<Hypothesis>,
    searching: bool,
    failed: bool,
    outgrown: bool,
    pruned: usize,
}

impl Sentence {
    fn new(seed: u64, limit: usize, fails_at: Option<usize>) -> Self {
        let (alive, eos_cost) = (vec![Hypothesis::default()], [0.0, 0.5, 100.0, -0.25][seed as usize % 4]);
        Self {
            seed,
            limit,
            eos_cost,
            fails_at,
            forced_at: None,
            alive,
            finished: Vec::new(),
            searching: true,
            failed: false,
            outgrown: false,
            pruned: 0,
        }
    }

    /// The model: each id with its log-probability, after the alive hypothesis of `rank`.
    fn next(&self, rank: usize, beam_size: usize) -> Vec<(usize, f64)> {
        let ids = &self.alive[rank].ids;
        let broken = self.fails_at == Some(ids.len()) && rank + 1 == self.alive.len();
        let context = ids.iter().fold(mix(self.seed), |hash, &id| mix(hash ^ id as u64));
        let cost = |id| (1 + mix(context ^ id as u64) % 6) as f64 / 4.0 + if id == EOS { self.eos_cost } else { 0.0 };
        let forced = if ids.len() + 1 == self.limit { EOS } else { 1 };
        let cost = |id| if self.forced_at == Some(ids.len()) && id != forced { f64::INFINITY } else { cost(id) };
        (0..2 * beam_size + self.seed as usize % 3).map(|id| (id, if broken { f64::NAN } else { -cost(id) })).collect()
    }

    /// The sorts are stable, so ties go to the better parent, then the lower id, and to the older finished one.
    fn advance(&mut self, first_slot: usize, beam_size: usize, n_best: usize, alpha: f64, stopping: Stopping) {
        let is_gnmt = stopping == Stopping::Proven;
        let penalty = |length: usize| if is_gnmt { (5.0 + length as f64) / 6.0 } else { length as f64 }.powf(alpha);
        let keep_best = |list: &mut Vec<Hypothesis>, count| {
            list.sort_by(|a, b| b.score.partial_cmp(&a.score).unwrap());
            list.truncate(count);
        };
        let mut extensions = Vec::new();
        for (rank, parent) in self.alive.iter().enumerate() {
            extensions.extend(self.next(rank, beam_size).into_iter().map(|(id, log_probability)| Hypothesis {
                ids: [&parent.ids[..], &[id]].concat(),
                lineage: [&parent.lineage[..], &[first_slot + rank]].concat(),
                score: parent.score + log_probability,
            }));
        }
        if extensions.iter().any(|extension| extension.score.is_nan()) {
            (self.failed, self.searching) = (true, false);
            return;
        }
        keep_best(&mut extensions, 2 * beam_size);
        let length = extensions[0].ids.len();
        let has_eos = |h: &Hypothesis| h.ids.last() == Some(&EOS);
        let eligible = &extensions[..if is_gnmt { 2 * beam_size } else { beam_size }];
        let is_cut = !is_gnmt && length == self.limit;
        let ended = eligible.iter().filter(|h| h.score.is_finite() && (has_eos(h) || is_cut));
        self.finished.extend(ended.cloned().map(|h| Hypothesis { score: h.score / penalty(length), ..h }));
        self.alive = extensions.into_iter().filter(|h| !has_eos(h)).collect();
        keep_best(&mut self.finished, beam_size);
        keep_best(&mut self.alive, beam_size);

        let best_at = |length| self.alive[0].score / penalty(length);
        let worst_wanted = self.finished.iter().take(n_best).next_back();
        let last_of_all = self.finished.get(beam_size - 1);
        let settled = match stopping {
            Stopping::Proven => worst_wanted.is_some_and(|worst| worst.score > best_at(self.limit)),
            Stopping::AtOnce => last_of_all.is_some(),
            Stopping::AtPresentLength => last_of_all.is_some_and(|worst| worst.score >= best_at(length)),
            Stopping::AtLimit => last_of_all.is_some_and(|worst| worst.score >= best_at(self.limit)),
        };
        self.searching = !settled && length < self.limit;
    }

    fn prune(&mut self, n_best: usize, alpha: f64) {
        let Some(worst_wanted) = self.finished.get(n_best - 1).filter(|_| self.searching) else { return };
        let before = self.alive.len();
        self.alive.retain(|alive| alive.score / ((5.0 + self.limit as f64) / 6.0).powf(alpha) >= worst_wanted.score);
        self.pruned += before - self.alive.len();
    }
}

pub struct DecodeOptions {
    pub graph: Graph,
    op: AdvanceBeams,
    beam_size: usize,
    /// The sentences take these in turn.
    options: Vec<BeamOptions>,
    sentence_count: ValueId,
    cache_positions: usize,
}

impl DecodeOptions {
    pub fn new(beam_size: usize, n_best: usize, alpha: f32) -> Self {
        Self::with_stopping(beam_size, n_best, alpha, Stopping::Proven)
    }

    fn with_stopping(beam_size: usize, n_best: usize, alpha: f32, stopping: Stopping) -> Self {
        let mut graph = Graph::default();
        let mut value = |dtype, shape| graph.persistent(&graph.values().count().to_string(), dtype, shape);
        let [sentence_count, count] = [(); 2].map(|()| value(DType::U32, Shape::SCALAR));
        let sentences = Rows::Live { count: sentence_count, capacity: MAX_SENTENCES };
        let slots = Rows::Fixed(MAX_SENTENCES * beam_size);
        let rows = Rows::Live { count, capacity: slots.capacity() };
        let [alive, finished] = [(); 2].map(|()| Hypotheses {
            ids: value(DType::U32, slots.by(MAX_LENGTH)),
            lengths: value(DType::U32, slots.by(1)),
            scores: value(DType::F32, slots.by(1)),
        });
        let op = AdvanceBeams {
            candidate_ids: value(DType::U32, rows.by(2 * beam_size)),
            candidate_log_probabilities: value(DType::F32, rows.by(2 * beam_size)),
            limits: value(DType::U32, sentences.by(1)),
            eos_id: EOS as u32,
            options: value(DType::U32, sentences.by(BeamOptions::COLUMNS)),
            prunes: false,
            rows: BeamRows {
                count,
                ids: value(DType::U32, rows.by(1)),
                positions: value(DType::U32, rows.by(1)),
                slots: value(DType::U32, rows.by(1)),
                spans: value(DType::U32, sentences.by(2)),
                lineage: value(DType::U32, slots.by(MAX_LENGTH)),
                cache_shape: value(DType::U32, Shape::fixed(1, 2)),
                cache_entries: 0,
            },
            alive,
            finished,
            failed: value(DType::U32, sentences.by(1)),
        };
        graph.push(op.clone());
        let options =
            vec![BeamOptions { beam_size: beam_size as u32, n_best: n_best as u32, stopping: stopping as u32, alpha }];
        Self { graph: graph.verified().unwrap(), op, beam_size, options, sentence_count, cache_positions: MAX_LENGTH }
    }

    fn pruning(mut self) -> Self {
        self.op.prunes = true;
        self.graph = self.graph.sibling();
        self.graph.push(self.op.clone());
        self
    }

    /// Returns the sentences as the search leaves them.
    fn run(&self, machine: &dyn Machine, mut sentences: Vec<Sentence>) -> Vec<Sentence> {
        let (op, beam_size) = (&self.op, self.beam_size);
        let device = &mut *poisoned(machine, vec![(MAIN, self.graph.clone())], None);
        write(device, self.sentence_count, &[sentences.len() as f64]);
        write(device, op.rows.cache_shape, &floats([self.cache_positions, 0]));
        write(device, op.limits, &floats(sentences.iter().map(|sentence| sentence.limit)));
        let options = Vec::from_iter(self.options.iter().copied().cycle().take(sentences.len()));
        write(device, op.options, &floats(bytemuck::cast_slice::<_, u32>(&options).iter().map(|&word| word as usize)));
        for id in [op.alive.scores, op.finished.lengths] {
            write(device, id, &vec![0.0; sentences.len() * beam_size]);
        }
        self.rows(&sentences).into_iter().for_each(|(id, elements)| write(device, id, &elements));

        // One step more than is needed, which must change nothing.
        let mut searching = true;
        while searching {
            searching = sentences.iter().any(|sentence| sentence.searching);
            let mut candidates = Vec::new();
            for (number, sentence) in sentences.iter_mut().enumerate().filter(|(_, sentence)| sentence.searching) {
                for rank in 0..sentence.alive.len() {
                    let mut next = sentence.next(rank, options[number].beam_size as usize);
                    next.resize(next.len().max(2 * beam_size), (1, f64::NEG_INFINITY));
                    next.sort_by(|a, b| b.1.total_cmp(&a.1));
                    candidates.extend(next.into_iter().take(2 * beam_size));
                }
                let own = options[number];
                sentence.advance(
                    number * beam_size,
                    own.beam_size as usize,
                    own.n_best as usize,
                    own.alpha.into(),
                    own.stopping(),
                );
                if op.prunes {
                    sentence.prune(own.n_best as usize, own.alpha.into());
                }
                sentence.outgrown = sentence.searching && sentence.alive[0].ids.len() == self.cache_positions;
                sentence.searching &= !sentence.outgrown;
            }
            write(device, op.candidate_ids, &floats(candidates.iter().map(|&(id, _)| id)));
            write(device, op.candidate_log_probabilities, &candidates.iter().map(|&(_, x)| x).collect::<Vec<_>>());
            device.run(MAIN).unwrap();
            self.compare(device, &sentences, &format!("{:?} on {machine:?}", self.options));
        }
        sentences
    }

    /// What the next step must run on, and the failures.
    fn rows(&self, sentences: &[Sentence]) -> [(ValueId, Vec<f64>); 6] {
        let [mut ids, mut positions, mut slots, mut spans] = [(); 4].map(|()| Vec::new());
        for (number, sentence) in sentences.iter().enumerate() {
            let alive = if sentence.searching { &sentence.alive[..] } else { &[] };
            spans.extend([ids.len(), alive.len()]);
            ids.extend(alive.iter().map(|hypothesis| hypothesis.ids.last().copied().unwrap_or(0)));
            positions.extend(alive.iter().map(|hypothesis| hypothesis.ids.len()));
            slots.extend((number * self.beam_size..).take(alive.len()));
        }
        let rows = self.op.rows;
        let failed = sentences.iter().map(|s| usize::from(s.failed) + 2 * usize::from(s.outgrown)).collect();
        let values = [
            (rows.count, vec![ids.len()]),
            (rows.ids, ids),
            (rows.positions, positions),
            (rows.slots, slots),
            (rows.spans, spans),
            (self.op.failed, failed),
        ];
        values.map(|(id, elements)| (id, floats(elements)))
    }

    fn compare(&self, device: &mut dyn Device, sentences: &[Sentence], place: &str) {
        for (id, expected) in self.rows(sentences) {
            assert_eq!(read(device, id), expected, "{place}: the next rows");
        }
        let lineage = read(device, self.op.rows.lineage);
        for (list, is_alive) in [(self.op.alive, true), (self.op.finished, false)] {
            let [ids, lengths, scores] = [list.ids, list.lengths, list.scores].map(|id| read(device, id));
            for (number, sentence) in sentences.iter().enumerate().filter(|(_, sentence)| !sentence.failed) {
                let expected = if is_alive { &sentence.alive } else { &sentence.finished };
                let own = self.options[number % self.options.len()];
                for (rank, slot) in (number * self.beam_size..).take(own.beam_size as usize).enumerate() {
                    let place = format!("{place}: seed {}, rank {rank}, alive: {is_alive}", sentence.seed);
                    let history = slot * MAX_LENGTH..slot * MAX_LENGTH + lengths[slot] as usize;
                    let Some(expected) = expected.get(rank).cloned() else {
                        assert!(history.is_empty() || is_alive && sentence.pruned > 0, "{place} should be empty");
                        continue;
                    };
                    assert_eq!(ids[history.clone()], floats(expected.ids), "{place}");
                    let error = (scores[slot] - expected.score).abs();
                    let is_near = expected.score.is_finite() && error <= SCORE_TOLERANCE * -expected.score;
                    assert!(is_near || scores[slot] == expected.score, "{place}");
                    assert!(!is_alive || lineage[history] == floats(expected.lineage), "{place}: the lineage");
                }
            }
        }
    }
}

fn floats(integers: impl IntoIterator<Item = usize>) -> Vec<f64> {
    integers.into_iter().map(|x| x as f64).collect()
}

fn on_every_machine(devices: Devices, search: &DecodeOptions, sentences: impl Fn() -> Vec<Sentence>) -> Vec<Sentence> {
    let machines = backends::all(devices).into_iter().flat_map(|backend| backend.machines);
    machines.flat_map(|machine| search.run(&*machine, sentences())).collect()
}

fn follows_the_plain_search(devices: Devices) {
    let mut ended = Vec::new();
    // At alpha 0, hypotheses of different lengths tie too, and so do the two sides of the stop test.
    let sizes = [[1, 1], [2, 2], [3, 3], [4, 4], [7, 7], [4, 1], [7, 3]];
    for ([beam_size, n_best], alpha) in sizes.into_iter().flat_map(|sizes| [(sizes, 0.0), (sizes, 0.6)]) {
        for (first_seed, count) in [(0, 0), (0, 1), (10, 7), (20, MAX_SENTENCES), (30, MAX_SENTENCES)] {
            let limit = |seed| [MAX_LENGTH, 1, 7, 2, 12][seed as usize % 5];
            let sentences = || (first_seed..).take(count).map(|seed| Sentence::new(seed, limit(seed), None)).collect();
            ended.extend(on_every_machine(devices, &DecodeOptions::new(beam_size, n_best, alpha), sentences));
        }
    }
    let stopped_early = |sentence: &Sentence| sentence.alive[0].ids.len() < sentence.limit;
    assert!(ended.iter().any(stopped_early));
    assert!(ended.iter().any(|sentence| sentence.finished.is_empty() && sentence.limit == MAX_LENGTH));
    assert!(ended.iter().any(|sentence| stopped_early(sentence) && sentence.finished.len() < sentence.alive.len()));
}

#[test]
fn stopping_at_the_n_best_saves_steps_and_changes_none_of_them() {
    let mut saved = 0;
    for (seed, (n_best, alpha)) in (0..400).zip([(1, 0.0), (1, 0.6), (2, 0.6), (3, 2.0), (2, 0.0)].into_iter().cycle())
    {
        let [(whole, all_steps), (early, steps)] = [5, n_best].map(|wanted| {
            let mut sentence = Sentence::new(seed, MAX_LENGTH, None);
            while sentence.searching {
                sentence.advance(0, 5, wanted, alpha, Stopping::Proven);
            }
            let best = sentence.finished.iter().take(n_best).map(|found| (found.ids.clone(), found.score));
            (best.collect::<Vec<_>>(), sentence.alive[0].ids.len())
        });
        assert_eq!(early, whole, "seed {seed}");
        saved += all_steps - steps;
    }
    assert!(saved > 0);
}

#[test]
fn pruning_saves_rows_and_changes_none_of_the_n_best() {
    let mut pruned = 0;
    for (n_best, alpha, first_seed) in [(1, 0.0, 0), (1, 0.6, 10), (2, 0.6, 20), (3, 0.0, 30), (1, 0.6, 40)] {
        let sentences = || (first_seed..).take(MAX_SENTENCES).map(|seed| Sentence::new(seed, 12, None)).collect();
        let search = || DecodeOptions::new(5, n_best, alpha);
        let [whole, fewer] = [search(), search().pruning()].map(|it| on_every_machine(Devices::Cpu, &it, sentences));
        let best = |it: &Sentence| Vec::from_iter(it.finished.iter().take(n_best).map(|h| (h.ids.clone(), h.score)));
        assert!(whole.iter().map(best).eq(fewer.iter().map(best)));
        pruned += fewer.iter().map(|sentence| sentence.pruned).sum::<usize>();
    }
    assert!(pruned > 0);
}

/// A forced id comes first or last in some sentences, so impossible hypotheses fill their beams.
fn follows_the_rules_of_transformers(devices: Devices) {
    let sentence = |seed: u64| {
        let limit = [MAX_LENGTH, 1, 7, 2, 12][seed as usize % 5];
        Sentence { forced_at: [None, Some(0), Some(limit - 1)][seed as usize % 3], ..Sentence::new(seed, limit, None) }
    };
    let steps = [Stopping::AtOnce, Stopping::AtPresentLength, Stopping::AtLimit].map(|stopping| {
        let mut ended = Vec::new();
        // No two lengths tie under the second penalty, where fp32 would decide.
        for (beam_size, alpha, first_seed) in [(1, 0.0, 0), (4, 0.0, 9), (2, 0.73, 18), (4, 0.73, 27), (7, 0.73, 36)] {
            let search = DecodeOptions::with_stopping(beam_size, 1, alpha, stopping);
            ended.extend(on_every_machine(devices, &search, || {
                (first_seed..).take(MAX_SENTENCES).map(sentence).collect()
            }));
        }
        assert!(ended.iter().all(|sentence| !sentence.finished.is_empty()));
        assert!(ended.iter().any(|sentence| sentence.finished[0].ids.last() != Some(&EOS)));
        ended.iter().map(|sentence| sentence.alive[0].ids.len()).sum::<usize>()
    });
    assert!(steps[0] < steps[1] && steps[1] < steps[2], "the rules should differ: {steps:?}");
}

fn each_sentence_has_its_own_options(devices: Devices) {
    let options = [
        (5, 2, Stopping::Proven, 0.6),
        (1, 1, Stopping::AtOnce, 0.0),
        (3, 3, Stopping::Proven, 0.0),
        (2, 1, Stopping::AtLimit, 0.73),
    ];
    let options = options.map(|(beam_size, n_best, stopping, alpha)| BeamOptions {
        beam_size,
        n_best,
        stopping: stopping as u32,
        alpha,
    });
    let search = DecodeOptions { options: options.into(), ..DecodeOptions::new(5, 1, 0.0) };
    for first_seed in [0, 1, 2] {
        on_every_machine(devices, &search, || {
            (first_seed..).take(MAX_SENTENCES).map(|seed| Sentence::new(seed, 12, None)).collect()
        });
    }
}

fn the_widest_beam(devices: Devices) {
    on_every_machine(devices, &DecodeOptions::new(AdvanceBeams::MAX_BEAM_SIZE, 1, 0.6), || {
        vec![Sentence::new(4, 3, None)]
    });
}

fn a_nan_fails_only_its_sentence(devices: Devices) {
    let fates = [None, Some(0), None, Some(3), None];
    let sentences = || fates.iter().zip(0..).map(|(&fails_at, n)| Sentence::new(4 * n + 2, 7, fails_at)).collect();
    for sentence in on_every_machine(devices, &DecodeOptions::new(3, 3, 0.6), sentences) {
        assert_eq!(sentence.failed, sentence.fails_at.is_some());
    }
}

fn a_full_kv_cache_stops_the_sentences_that_would_go_on(devices: Devices) {
    let search = DecodeOptions { cache_positions: 7, ..DecodeOptions::new(3, 3, 0.6) };
    // EOS is so unlikely that only the limit ends these.
    let sentences = || [6, 7, 8, MAX_LENGTH].map(|limit| Sentence::new(2, limit, None)).into();
    for sentence in on_every_machine(devices, &search, sentences) {
        assert_eq!(sentence.outgrown, sentence.limit > 7);
    }
}

on_each_device!(
    a_full_kv_cache_stops_the_sentences_that_would_go_on,
    follows_the_plain_search,
    follows_the_rules_of_transformers,
    each_sentence_has_its_own_options,
    the_widest_beam,
    a_nan_fails_only_its_sentence
);
