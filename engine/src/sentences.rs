//! From a model's hypotheses back to text.

use lockstep_spec::setting::{EXTRA_DECODE_LENGTH, MAX_DECODE_LENGTH, MIN_LENGTH};
use lockstep_spec::{DecodeOptions, Hypothesis, Setting};
use lockstep_text::Vocabulary;
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Translation {
    pub text: String,
    /// The ids end in EOS if the hypothesis finished.
    pub ids: Vec<u32>,
    /// The log-probability, divided by the length penalty only if it finished.
    pub score: f32,
    pub finished: bool,
    /// The search reached the length limit, so the text may be incomplete even if it finished.
    #[serde(skip)]
    pub is_cut: bool,
}

impl Translation {
    pub fn blank() -> Self {
        Self { text: String::new(), ids: Vec::new(), score: 0.0, finished: true, is_cut: false }
    }
}

/// At least one translation, best first. A blank source has no hypotheses, and gets a blank translation.
pub fn translations(vocabulary: &Vocabulary, hypotheses: Vec<Hypothesis>, options: &DecodeOptions) -> Vec<Translation> {
    if hypotheses.is_empty() {
        return vec![Translation::blank()];
    }
    let decode = |Hypothesis { ids, score, finished, is_cut }| Translation {
        text: vocabulary.decode(&ids),
        ids,
        score,
        finished,
        is_cut,
    };
    let mut translations = Vec::from_iter(hypotheses.into_iter().map(decode));
    // The minimum length counts ids, and those may all be white space.
    if options.min_length > 0 && translations.iter().any(|translation| !translation.text.is_empty()) {
        translations.retain(|translation| !translation.text.is_empty());
    }
    translations
}

/// Warns if the `best` translation of a line lacks text that the model might have given.
pub fn warn_if_incomplete(best: &Translation, options: &DecodeOptions, file: &str, line: u64) {
    if best.is_cut {
        tracing::warn!(
            "{file} line {line}: the search reached the length limit, so the translation may be cut short; raise {}",
            length_setting(options)
        );
    }
    if best.text.is_empty() && !best.ids.is_empty() && options.min_length > 0 {
        tracing::warn!("{file} line {line}: the model gives only white space; a larger {MIN_LENGTH} may help");
    }
}

/// The setting that lets translations be longer.
pub fn length_setting(options: &DecodeOptions) -> Setting {
    if options.max_decode_length.is_some() { MAX_DECODE_LENGTH } else { EXTRA_DECODE_LENGTH }
}
