//! From a step's logits to the ids that may extend each hypothesis: the likeliest ones, or one that is drawn.

use lockstep_graph::dropout::mix;
use lockstep_graph::ops::{BeamRows, ConstrainLogits, SampleCandidate, TopCandidates};
use lockstep_graph::{DType, Graph, ValueId};
use lockstep_spec::{DecodeOptions, Sampling, SourceOptions, SpecialTokens};

use crate::Feed;

const FORCED_FIRST: &str = "search.forced_first";
const NOISE_KEYS: &str = "search.noise_keys";

/// What a step chooses from.
pub(super) struct Choice<'a> {
    pub logits: ValueId,
    pub vocabulary: usize,
    pub special: SpecialTokens,
    pub rows: &'a BeamRows,
    /// The alive hypotheses' ids.
    pub history: ValueId,
    pub limits: ValueId,
}

impl Choice<'_> {
    /// Returns the candidates' ids and log-probabilities, each `[rows, 2 * beam size]`.
    pub fn candidates(&self, g: &mut Graph, settings: &DecodeOptions) -> [ValueId; 2] {
        let Self { logits, vocabulary, special, rows: &BeamRows { positions, slots, .. }, .. } = *self;
        let shape = g[logits].shape.rows.by(2 * settings.beam_size);
        let [ids, log_probabilities] = [DType::U32, DType::F32].map(|dtype| g.temporary(dtype, shape));
        if let Some(Sampling { temperature, top_k, top_p, .. }) = settings.sampling {
            let banned_logit = self.constrain(g, settings);
            let keys = g.persistent(NOISE_KEYS, DType::U32, g[self.limits].shape.rows.by(2));
            let filler_id = u32::from(special.eos == 0);
            g.push(SampleCandidate {
                logits,
                vocabulary,
                banned_logit,
                positions,
                slots,
                keys,
                temperature,
                top_k,
                top_p,
                filler_id,
                ids,
                log_probabilities,
            });
            return [ids, log_probabilities];
        }

        let mut best = TopCandidates {
            logits,
            vocabulary,
            banned_logit: None,
            positions,
            excluded_id: self.banned_id(settings),
            eos_id: special.eos,
            min_length: settings.min_length,
            ids,
            log_probabilities,
        };
        let rules = settings.transformers.unwrap_or_default();
        if settings.no_repeat_ngram_size > 0 || rules.forced_bos.is_some() || rules.forces_eos || rules.renormalizes {
            best.banned_logit = Some(self.constrain(g, settings)).filter(|_| !rules.renormalizes);
            best.excluded_id = None;
            best.min_length = 0;
        }
        g.push(best);
        [ids, log_probabilities]
    }

    /// Returns the logit that stands for the banned ids.
    fn constrain(&self, g: &mut Graph, settings: &DecodeOptions) -> ValueId {
        let rules = settings.transformers.unwrap_or_default();
        let banned_logit = g.temporary(DType::F32, g[self.logits].shape.rows.by(1));
        let forced_first = rules.forced_bos.map(|_| g.persistent(FORCED_FIRST, DType::U32, g[self.limits].shape));
        g.push(ConstrainLogits {
            logits: self.logits,
            vocabulary: self.vocabulary,
            positions: self.rows.positions,
            slots: self.rows.slots,
            history: self.history,
            limits: self.limits,
            banned_id: self.banned_id(settings),
            eos_id: self.special.eos,
            min_length: settings.min_length,
            ngram_size: settings.no_repeat_ngram_size,
            start_id: self.special.decoder_start,
            forced_first,
            forces_eos: rules.forces_eos,
            banned_logit,
        });
        banned_logit
    }

    /// Without a minimum length, the Model Garden's search may choose the padding id.
    fn banned_id(&self, settings: &DecodeOptions) -> Option<u32> {
        settings.transformers.map_or(settings.min_length > 0, |rules| rules.bans_padding).then_some(self.special.pad)
    }
}

/// Adds to `feed` what the ops above need to know of each sentence.
pub(super) fn feed_sentences(feed: &mut Feed, settings: &DecodeOptions, sentences: &[SourceOptions]) {
    if let Some(planned) = settings.transformers.and_then(|rules| rules.forced_bos) {
        feed.set(FORCED_FIRST, sentences.iter().map(|own| own.language_id.unwrap_or(planned)));
    }
    if let Some(Sampling { seed, .. }) = settings.sampling {
        let keys = sentences.iter().map(|own| own.place.iter().fold(mix(seed), |key, &part| mix(key ^ part)));
        feed.set(NOISE_KEYS, keys.flat_map(|key| [key as u32, (key >> 32) as u32]));
    }
}
