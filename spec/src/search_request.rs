//! The search that a user asks for, over the one that the model brings.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{
    DecodeOptions, EarlyStopping, Imported, LENGTH_LIMIT, ModelSpec, Precision, Sampling, TransformersRules,
    TranslatorOptions,
};

/// For an imported model with no limit of its own. Such models were trained on up to this many tokens.
const IMPORTED_MAX_LENGTH: usize = 512;

/// Settings of transformers that change its output, with the value at which they do nothing.
const UNSUPPORTED: [(&str, f64); 6] = [
    ("do_sample", 0.0),
    ("repetition_penalty", 1.0),
    ("encoder_repetition_penalty", 1.0),
    ("encoder_no_repeat_ngram_size", 0.0),
    ("num_beam_groups", 1.0),
    ("penalty_alpha", 0.0),
];

/// The same, for settings that change it whenever they are there.
const UNSUPPORTED_IF_SET: [&str; 3] = ["sequence_bias", "forced_decoder_ids", "exponential_decay_length_penalty"];

/// The fields are those of [`TranslatorOptions`]. One that is `None` is left to the model, or takes its default.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SearchRequest {
    pub beam_size: Option<usize>,
    pub alpha: Option<f32>,
    pub extra_decode_length: Option<usize>,
    pub min_length: Option<usize>,
    pub max_decode_length: Option<usize>,
    pub no_repeat_ngram_size: Option<usize>,
    /// Takes the likeliest id at each step, and ends at the first EOS.
    pub greedy: bool,
    pub sampling: Option<Sampling>,
    pub precision: Precision,
    pub n_best: usize,
    pub batch_size: usize,
    pub max_length: Option<usize>,
}

impl Default for SearchRequest {
    fn default() -> Self {
        let TranslatorOptions { decode, n_best, batch_size, .. } = TranslatorOptions::default();
        Self {
            beam_size: None,
            alpha: None,
            extra_decode_length: None,
            min_length: None,
            max_decode_length: None,
            no_repeat_ngram_size: None,
            greedy: false,
            sampling: None,
            precision: decode.precision,
            n_best,
            batch_size,
            max_length: None,
        }
    }
}

impl SearchRequest {
    /// `language_id` is that of the target's language, for a model whose translations start with one.
    pub fn options(
        &self,
        spec: ModelSpec,
        imported: Option<&Imported>,
        language_id: Option<u32>,
    ) -> Result<TranslatorOptions, String> {
        let mut decode = imported.map_or(Ok(DecodeOptions::default()), |imported| imported.search(spec))?;
        decode.precision = self.precision;
        decode.beam_size = self.beam_size.unwrap_or(decode.beam_size);
        decode.alpha = self.alpha.unwrap_or(decode.alpha);
        decode.min_length = self.min_length.unwrap_or(decode.min_length);
        decode.no_repeat_ngram_size = self.no_repeat_ngram_size.unwrap_or(decode.no_repeat_ngram_size);
        if self.extra_decode_length.or(self.max_decode_length).is_some() {
            decode.extra_decode_length = self.extra_decode_length.unwrap_or(LENGTH_LIMIT);
            decode.max_decode_length = self.max_decode_length;
        }

        if let Some(rules) = &mut decode.transformers {
            rules.forced_bos = language_id.or(rules.forced_bos);
        }
        decode.sampling = self.sampling;
        if self.greedy || self.sampling.is_some() || imported.is_some() && decode.beam_size == 1 {
            let own = TransformersRules { bans_padding: decode.min_length > 0, ..TransformersRules::default() };
            let rules = decode.transformers.unwrap_or(own);
            let renormalizes = imported.is_some();
            decode.transformers =
                Some(TransformersRules { early_stopping: EarlyStopping::AtOnce, renormalizes, ..rules });
            decode.beam_size = 1;
            decode.alpha = 0.0;
        }

        let usual = match imported {
            Some(_) => spec.variant.conventions.positions.limit().unwrap_or(IMPORTED_MAX_LENGTH).min(LENGTH_LIMIT),
            None => TranslatorOptions::default().max_length,
        };
        let max_length = self.max_length.unwrap_or(usual);
        let mut options = TranslatorOptions { decode, n_best: self.n_best, batch_size: self.batch_size, max_length };
        options.keep_within_positions(spec);
        Ok(options)
    }
}

impl TranslatorOptions {
    /// Shortens the limits that go beyond a model's learned positions.
    pub fn keep_within_positions(&mut self, spec: ModelSpec) {
        let limit = self.decode.max_decode_length.or(spec.variant.conventions.positions.limit());
        self.decode.max_decode_length = limit.map(|limit| spec.within_positions(limit));
        self.max_length = spec.within_positions(self.max_length);
    }
}

/// Its lengths count the decoder's start token, unless they are of new tokens.
#[derive(Deserialize)]
struct GenerationConfig {
    num_beams: Option<usize>,
    length_penalty: Option<f32>,
    early_stopping: Option<Value>,
    max_length: Option<usize>,
    max_new_tokens: Option<usize>,
    min_length: Option<usize>,
    min_new_tokens: Option<usize>,
    no_repeat_ngram_size: Option<usize>,
    forced_bos_token_id: Option<u32>,
    forced_eos_token_id: Option<u32>,
    renormalize_logits: Option<bool>,
    bad_words_ids: Option<Vec<Vec<u32>>>,
    suppress_tokens: Option<Vec<u32>>,
    begin_suppress_tokens: Option<Vec<u32>>,
}

impl Imported {
    /// Older folders have these in `config.json`.
    pub fn generation_settings(&self) -> &Map<String, Value> {
        self.generation.as_ref().unwrap_or(&self.config)
    }

    /// The search that transformers would make, but with a limit that follows the source where the folder has none.
    pub fn search(&self, spec: ModelSpec) -> Result<DecodeOptions, String> {
        let own = self.generation_config()?;
        let special = spec.special_tokens();
        if own.forced_bos_token_id.is_some_and(|id| id as usize >= spec.vocab_size) {
            return Err("its forced_bos_token_id is outside the vocabulary".into());
        }
        let rules = TransformersRules {
            early_stopping: match own.early_stopping {
                Some(Value::Bool(true)) => EarlyStopping::AtOnce,
                Some(Value::String(_)) => EarlyStopping::Never,
                _ => EarlyStopping::Heuristic,
            },
            forced_bos: own.forced_bos_token_id,
            forces_eos: own.forced_eos_token_id == Some(special.eos),
            bans_padding: own.banned().any(|ids| ids == [special.pad]),
            renormalizes: own.renormalize_logits == Some(true),
        };
        let after_start = |length: Option<usize>| length.map(|length| length.saturating_sub(1));
        let limit = own.max_new_tokens.or(after_start(own.max_length)).map(|limit| limit.clamp(1, LENGTH_LIMIT));
        let min_length = own.min_new_tokens.or(after_start(own.min_length)).unwrap_or(0).min(LENGTH_LIMIT);
        let starts_with_text = own.begin_suppress_tokens.is_some_and(|ids| ids.contains(&special.eos));
        let usual = DecodeOptions::default();
        Ok(DecodeOptions {
            beam_size: own.num_beams.unwrap_or(1),
            alpha: own.length_penalty.unwrap_or(1.0),
            extra_decode_length: if limit.is_some() { LENGTH_LIMIT } else { usual.extra_decode_length },
            min_length: min_length.max(starts_with_text.into()),
            max_decode_length: limit,
            no_repeat_ngram_size: own.no_repeat_ngram_size.unwrap_or(0).min(LENGTH_LIMIT),
            transformers: Some(rules),
            ..usual
        })
    }

    /// The generation settings that [`Self::search`] does not follow.
    pub fn ignored_settings(&self, spec: ModelSpec) -> Vec<&'static str> {
        let settings = self.generation_settings();
        let number = |key| settings.get(key).and_then(|value| value.as_f64().or(value.as_bool().map(f64::from)));
        let changed = UNSUPPORTED.into_iter().filter(|&(key, idle)| number(key).is_some_and(|value| value != idle));
        let mut ignored = Vec::from_iter(changed.map(|(key, _)| key));
        let value = |key| settings.get(key).filter(|value| !value.is_null());
        ignored.extend(UNSUPPORTED_IF_SET.into_iter().filter(|&key| value(key).is_some()));
        let special = spec.special_tokens();
        for (key, id) in [("eos_token_id", special.eos), ("decoder_start_token_id", special.decoder_start)] {
            if value(key).is_some_and(|value| *value != json!(id) && *value != json!([id])) {
                ignored.push(key);
            }
        }
        let bans_others = |own: GenerationConfig| {
            own.banned().any(|ids| ids != [special.pad] && ids != [special.eos])
                || own.begin_suppress_tokens.iter().flatten().any(|&id| id != special.eos && id != special.pad)
        };
        if self.generation_config().is_ok_and(bans_others) {
            ignored.push("bans on other ids than padding");
        }
        ignored
    }

    fn generation_config(&self) -> Result<GenerationConfig, String> {
        GenerationConfig::deserialize(self.generation_settings())
            .map_err(|error| format!("its generation settings cannot be read ({error})"))
    }
}

impl GenerationConfig {
    fn banned(&self) -> impl Iterator<Item = &[u32]> {
        let single = self.suppress_tokens.iter().flat_map(|ids| ids.chunks(1));
        self.bad_words_ids.iter().flatten().map(Vec::as_slice).chain(single)
    }
}
