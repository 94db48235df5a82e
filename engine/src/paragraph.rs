//! One line on its way through the search: it may have several sentences, and each may get several samples.

use lockstep_spec::{Hypothesis, Source, SourceOptions, TranslatorOptions};
use lockstep_text::{Spacing, Vocabulary};

use crate::sentences::{Translation, translations};

pub struct Paragraph {
    pub line: u64,
    pub sentences: Vec<Vec<u32>>,
    /// `None` for a line that was not split, and so has one sentence.
    pub spacing: Option<Spacing>,
}

impl Paragraph {
    pub fn whole(line: u64, ids: Vec<u32>) -> Self {
        Self { line, sentences: vec![ids], spacing: None }
    }

    /// What is to be searched, with `own` as each one's options.
    pub fn sources(&self, options: &TranslatorOptions, own: SourceOptions) -> Vec<Source> {
        let mut sources = Vec::new();
        for (sentence, ids) in (0..).zip(&self.sentences) {
            let own = |sample| SourceOptions { place: [self.line, sentence, sample], ..own };
            sources
                .extend((0..searches(options) as u64).map(|sample| Source { ids: ids.clone(), options: own(sample) }));
        }
        sources
    }

    /// Takes the results of [`Self::sources`] from `results`, and gives from 1 to `n_best` translations of the whole.
    /// The k-th joins the k-th of each sentence. `None` if any score was not a number.
    pub fn translations(
        &self,
        results: &mut impl Iterator<Item = Option<Vec<Hypothesis>>>,
        vocabulary: &Vocabulary,
        options: &TranslatorOptions,
    ) -> Option<Vec<Translation>> {
        let own = Vec::from_iter(results.take(self.sentences.len() * searches(options)));
        let mut found = own.into_iter().collect::<Option<Vec<_>>>()?.into_iter();
        let mut of_next_sentence = || {
            let searched = found.by_ref().take(searches(options));
            Vec::from_iter(searched.flat_map(|it| translations(vocabulary, it, &options.decode)).take(options.n_best))
        };
        let Some(spacing) = &self.spacing else { return Some(of_next_sentence()) };
        let sentences = Vec::from_iter(self.sentences.iter().map(|_| of_next_sentence()));
        let joined = |rank: usize| {
            let parts = || sentences.iter().map(move |found| found.get(rank).unwrap_or(&found[0]));
            Translation {
                text: spacing.join(parts().map(|part| part.text.as_str())),
                ids: parts().flat_map(|part| part.ids.clone()).collect(),
                score: parts().fold(0.0, |sum, part| sum + part.score),
                finished: parts().all(|part| part.finished),
                is_cut: parts().any(|part| part.is_cut),
            }
        };
        Some((0..sentences.iter().map(Vec::len).fold(searches(options), usize::max)).map(joined).collect())
    }
}

/// Each sample is a search of its own.
fn searches(options: &TranslatorOptions) -> usize {
    if options.decode.sampling.is_some() { options.n_best } else { 1 }
}
