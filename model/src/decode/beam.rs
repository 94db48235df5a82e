//! Beam search as programs: [`ENCODE`] once for a batch of sentences, then [`STEP`] until [`ROWS`] is 0.
//! The first step turns each sentence's one row into a beam of them; on a GPU, the rows then only become fewer.

use std::ops::Range;

use lockstep_graph::ops::{AdvanceBeams, BeamOptions, BeamRows, Hypotheses, Stopping};
use lockstep_graph::{DType, Error, Graph, Plan, Rows, Shape, Target, ValueId};
pub use lockstep_spec::Hypothesis;
use lockstep_spec::{DecodeOptions, Dropouts, EarlyStopping, Ensemble, ModelSpec, SourceOptions, SpecialTokens};

use super::candidates::{Choice, feed_sentences};
use crate::batch::{Feed, SENTENCES, SOURCE, Sentences, TOKEN_COUNTS};
use crate::ensemble;
use crate::inference::inference_plan;
use crate::transformer::{SelfAttention, Transformer};

pub const ENCODE: &str = "encode";
pub const STEP: &str = "step";
/// The hypotheses that the next step extends.
pub const ROWS: &str = "search.rows";

/// The live count of source tokens.
pub const SOURCE_TOKENS: &str = TOKEN_COUNTS[0];

pub const MAX_BEAM_SIZE: usize = AdvanceBeams::MAX_BEAM_SIZE;

/// The plan has room for a full batch of sentences with this many tokens a side. Longer ones go in smaller batches.
const USUAL_LENGTH: usize = 100;

const CACHE_SHAPE: &str = "search.cache_shape";
const IDS: &str = "search.ids";
const POSITIONS: &str = "search.positions";
const SLOTS: &str = "search.slots";
const SPANS: &str = "search.spans";
const LIMITS: &str = "search.limits";
const OPTIONS: &str = "search.options";
const FAILED: &str = "search.failed";
const ALIVE: &str = "search.alive";
const FINISHED: &str = "search.finished";

/// The model's scores for a sentence were not numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NotANumber;

/// A sentence's hypotheses, best first.
pub type Searched = Result<Vec<Hypothesis>, NotANumber>;

/// The share of the KV cache that each sentence of a batch gets at least.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reserve {
    /// Enough for nearly any translation. Limits such as OPUS-MT's 512 ids are far beyond that.
    Likely,
    Limit,
}

/// A search with room for a number of sentences.
#[derive(Clone, Copy)]
pub struct BeamSearch {
    pub settings: DecodeOptions,
    /// A sentence ends as soon as this many of its best hypotheses cannot change. From 1 to the beam size.
    pub n_best: usize,
    pub max_sentences: usize,
    /// The most tokens in a source, with its EOS.
    pub max_source_length: usize,
}

impl BeamSearch {
    /// The longest translation.
    pub fn max_length(&self) -> usize {
        self.settings.limit(self.max_source_length)
    }

    /// The longest sentence on either side.
    pub fn positions(&self) -> usize {
        self.max_length().max(self.max_source_length)
    }

    /// The source tokens in a batch.
    fn source_capacity(&self) -> usize {
        self.capacity(self.max_source_length)
    }

    /// The positions in the KV cache, which the sentences of a batch share equally.
    fn cache_capacity(&self) -> usize {
        self.capacity(self.max_length())
    }

    /// The most ids that a hypothesis can reach in a batch of so many sentences.
    pub fn cache_positions(&self, sentences: usize) -> usize {
        self.cache_capacity() / sentences.max(1)
    }

    fn capacity(&self, longest: usize) -> usize {
        longest.max(self.max_sentences * longest.min(USUAL_LENGTH))
    }

    /// How many of the sources of these `lengths` make the next batch: at least one, if there is one.
    pub fn batch_size(&self, lengths: impl IntoIterator<Item = usize>, reserve: Reserve) -> usize {
        let mut tokens = 0;
        let mut positions = 0;
        let fitting = (1..=self.max_sentences).zip(lengths).take_while(|&(sentences, length)| {
            let limit = self.settings.limit(length);
            tokens += length;
            positions = positions.max(if reserve == Reserve::Likely { limit.min(2 * length + 10) } else { limit });
            tokens <= self.source_capacity() && sentences * positions <= self.cache_capacity()
        });
        fitting.count()
    }

    /// The smallest vocabulary that has enough candidates for one step.
    pub fn min_vocab_size(&self) -> usize {
        2 * self.settings.beam_size + if self.settings.min_length > 0 { 2 } else { 0 }
    }

    fn beam_options(&self, own: &SourceOptions) -> BeamOptions {
        let beam_size = own.beam_size.map_or(self.settings.beam_size, |own| own.clamp(1, self.settings.beam_size));
        let alpha = own.alpha.unwrap_or(self.settings.alpha);
        let (stopping, alpha) = match self.settings.transformers.map(|rules| rules.early_stopping) {
            None => (Stopping::Proven, alpha),
            // For transformers, one beam is a greedy search.
            Some(_) if beam_size == 1 => (Stopping::AtOnce, 0.0),
            Some(EarlyStopping::AtOnce) => (Stopping::AtOnce, alpha),
            Some(EarlyStopping::Never) if alpha > 0.0 => (Stopping::AtLimit, alpha),
            Some(EarlyStopping::Never | EarlyStopping::Heuristic) => (Stopping::AtPresentLength, alpha),
        };
        let n_best = own.n_best.unwrap_or(self.n_best).clamp(1, beam_size);
        BeamOptions { beam_size: beam_size as u32, n_best: n_best as u32, stopping: stopping as u32, alpha }
    }

    pub fn plan(&self, models: impl Into<Ensemble>, target: &dyn Target) -> Result<Plan, Error> {
        let ensemble = models.into();
        let mut encode = ensemble::parameter_layout(&ensemble);
        let sentences = encode.live_rows(SENTENCES, self.max_sentences);
        let source = Sentences::declare(&mut encode, SOURCE, sentences, self.source_capacity());
        let members = ensemble::each(&mut encode, &ensemble, |g, _, spec| {
            let model = Transformer::new(g, spec, Dropouts::default(), self.positions());
            let encoded = model.encode(g, source);
            let memory = model.cross_attention_key_values(g, encoded, source);
            for (layer, &key_value) in memory.key_values.iter().enumerate() {
                g.keep(key_value, &g.scoped_name(&format!("memory.{layer}")));
            }
            (model, memory)
        });

        let mut step = encode.sibling();
        let spec = ensemble.first();
        self.step(&mut step, sentences, spec.vocab_size, spec.special_tokens(), target, |g, rows| {
            let last = Sentences { ids: rows.ids, positions: rows.positions, spans: rows.spans, dropout_keys: None };
            ensemble::mean_logits(g, &ensemble, |g, index, _| {
                let (model, memory) = &members[index];
                let decoded = model.decode(g, last, SelfAttention::KvCache(rows), memory);
                model.project(g, decoded)
            })
        });
        inference_plan(&ensemble, self.settings.precision, vec![(ENCODE, encode), (STEP, step)], target)
    }

    /// Appends one step of the search over whatever model `logits` builds.
    pub fn step(
        &self,
        g: &mut Graph,
        sentences: Rows,
        vocabulary: usize,
        special: SpecialTokens,
        target: &dyn Target,
        logits: impl FnOnce(&mut Graph, &BeamRows) -> ValueId,
    ) {
        let beam_size = self.settings.beam_size;
        let slots = Rows::Fixed(self.max_sentences * beam_size);
        let count = g.persistent(ROWS, DType::U32, Shape::SCALAR);
        let live = Rows::Live { count, capacity: slots.capacity() };
        let rows = BeamRows {
            count,
            ids: g.persistent(IDS, DType::U32, live.by(1)),
            positions: g.persistent(POSITIONS, DType::U32, live.by(1)),
            slots: g.persistent(SLOTS, DType::U32, live.by(1)),
            spans: g.persistent(SPANS, DType::U32, sentences.by(2)),
            lineage: g.persistent("search.lineage", DType::U32, slots.by(self.max_length())),
            cache_shape: g.persistent(CACHE_SHAPE, DType::U32, Shape::fixed(1, 2)),
            cache_entries: self.cache_capacity() * beam_size,
        };
        let [alive, finished] = [ALIVE, FINISHED].map(|list| Hypotheses {
            ids: g.persistent(&format!("{list}.ids"), DType::U32, slots.by(self.max_length())),
            lengths: g.persistent(&format!("{list}.lengths"), DType::U32, slots.by(1)),
            scores: g.persistent(&format!("{list}.scores"), DType::F32, slots.by(1)),
        });
        let [limits, failed] = [LIMITS, FAILED].map(|name| g.persistent(name, DType::U32, sentences.by(1)));
        let options = g.persistent(OPTIONS, DType::U32, sentences.by(BeamOptions::COLUMNS));

        let choice = Choice { logits: logits(g, &rows), vocabulary, special, rows: &rows, history: alive.ids, limits };
        let [candidate_ids, candidate_log_probabilities] = choice.candidates(g, &self.settings);
        g.push(AdvanceBeams {
            candidate_ids,
            candidate_log_probabilities,
            limits,
            options,
            eos_id: special.eos,
            prunes: target.lets_rows_grow(),
            rows,
            alive,
            finished,
            failed,
        });
    }

    /// What to write before [`ENCODE`]. Each source ends in EOS, and they are no more than [`Self::batch_size`].
    pub fn feed(&self, spec: ModelSpec, sources: &[&[u32]]) -> Feed {
        self.feed_each(spec, sources, &vec![SourceOptions::default(); sources.len()])
    }

    /// As [`Self::feed`], for sources with `options` of their own.
    pub fn feed_each(&self, spec: ModelSpec, sources: &[&[u32]], options: &[SourceOptions]) -> Feed {
        let lengths: Vec<u32> = sources.iter().map(|source| source.len() as u32).collect();
        let limits: Vec<u32> = sources.iter().map(|source| self.settings.limit(source.len()) as u32).collect();
        let mut feed = self.start(spec.special_tokens(), &limits, options);
        feed.sentences(SOURCE, &lengths, sources.iter().copied().flatten().copied());
        feed
    }

    /// Gives each sentence one empty hypothesis of log-probability 0, and its limit on length.
    pub fn start(&self, special: SpecialTokens, limits: &[u32], options: &[SourceOptions]) -> Feed {
        let sentences = 0..limits.len() as u32;
        let beam_size = self.settings.beam_size as u32;
        let mut feed = Feed::default();
        feed.set(SENTENCES, [sentences.end]);
        feed.set(ROWS, [sentences.end]);
        feed.set(CACHE_SHAPE, [self.cache_positions(limits.len()) as u32, sentences.end * beam_size]);
        feed.set(LIMITS, limits.iter().copied());
        feed.set(OPTIONS, options.iter().flat_map(|own| bytemuck::cast::<_, [u32; 4]>(self.beam_options(own))));
        feed_sentences(&mut feed, &self.settings, options);
        feed.set(SLOTS, sentences.clone().map(|sentence| sentence * beam_size));
        feed.set(SPANS, sentences.clone().flat_map(|sentence| [sentence, 1]));
        feed.set(IDS, vec![special.decoder_start; limits.len()]);
        for name in [POSITIONS, FAILED] {
            feed.set(name, vec![0; limits.len()]);
        }
        for name in [format!("{ALIVE}.scores"), format!("{FINISHED}.lengths")] {
            feed.set(name, vec![0; limits.len() * self.settings.beam_size]);
        }
        feed
    }

    /// The bytes of the arena that [`Self::results`] reads, one range after another.
    pub fn result_bytes(&self, plan: &Plan, sentences: usize) -> Vec<Range<usize>> {
        let start_of = |(name, words): (String, usize)| {
            let start = plan.locate(&name).bytes.start;
            start..start + words * size_of::<u32>()
        };
        self.result_values(sentences).map(start_of).into()
    }

    /// Each sentence's finished hypotheses, best first, or its alive ones if none finished. A longer search might have
    /// found better ones than those after the first `n_best`. A sentence that outgrew its share of the KV cache has `None`.
    pub fn results(&self, sentences: usize, eos: u32, bytes: &[u8]) -> Vec<Option<Searched>> {
        let mut rest: &[u32] = bytemuck::cast_slice(bytes);
        let values = self.result_values(sentences).map(|(_, words)| rest.split_off(..words).expect("all were read"));
        let [failed, limits, options, lists @ ..] = values;
        let options: &[BeamOptions] = bytemuck::cast_slice(options);
        let list = |sentence: usize, finished: bool| -> Vec<Hypothesis> {
            let [ids, lengths, scores] = lists.as_chunks().0[usize::from(finished)];
            let slots = (sentence * self.settings.beam_size..).take(options[sentence].beam_size as usize);
            let hypothesis = |slot: usize| Hypothesis {
                ids: ids[slot * self.max_length()..][..lengths[slot] as usize].to_vec(),
                score: f32::from_bits(scores[slot]),
                finished,
                is_cut: !finished,
            };
            slots.filter(|&slot| lengths[slot] > 0).map(hypothesis).collect()
        };
        let result = |sentence: usize| {
            match failed[sentence] {
                AdvanceBeams::NOT_A_NUMBER => return Some(Err(NotANumber)),
                AdvanceBeams::CACHE_FULL => return None,
                _ => {}
            }
            let alive = list(sentence, false);
            let mut finished = list(sentence, true);
            // Only the limit ends the Model Garden's search while its best alive hypothesis is ahead.
            let penalty = |length| Stopping::Proven.length_penalty(length, options[sentence].alpha);
            let leader = alive.first().map(|best| best.score / penalty(best.ids.len()));
            for hypothesis in &mut finished {
                hypothesis.finished = hypothesis.ids.last() == Some(&eos);
                hypothesis.is_cut = match self.settings.transformers {
                    None => leader > Some(hypothesis.score),
                    Some(rules) if rules.forces_eos => hypothesis.ids.len() == limits[sentence] as usize,
                    Some(_) => !hypothesis.finished,
                };
            }
            Some(Ok(if finished.is_empty() { alive } else { finished }))
        };
        (0..sentences).map(result).collect()
    }

    /// The values that hold the results, each with the words that so many sentences fill.
    fn result_values(&self, sentences: usize) -> [(String, usize); 9] {
        let slots = sentences * self.settings.beam_size;
        [
            (FAILED.into(), sentences),
            (LIMITS.into(), sentences),
            (OPTIONS.into(), sentences * BeamOptions::COLUMNS),
            (format!("{ALIVE}.ids"), slots * self.max_length()),
            (format!("{ALIVE}.lengths"), slots),
            (format!("{ALIVE}.scores"), slots),
            (format!("{FINISHED}.ids"), slots * self.max_length()),
            (format!("{FINISHED}.lengths"), slots),
            (format!("{FINISHED}.scores"), slots),
        ]
    }
}
