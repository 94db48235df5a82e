//! BLEU and chrF as sacreBLEU 2.6.0 computes them, and its test of significance.

mod bleu;
mod bootstrap;
mod chrf;
mod ngrams;

pub use bleu::{BleuCounts, BleuOptions, BleuTokenizer, bleu};
pub use bootstrap::{RESAMPLES, p_value};
pub use chrf::{ChrfCounts, chrf};

/// The counts of one sentence, whose sum over a corpus gives its score.
pub trait Statistics: Default {
    fn add(&mut self, other: &Self);

    /// From 0 to 100.
    fn score(&self) -> f64;

    fn total<'a>(sentences: impl IntoIterator<Item = &'a Self>) -> Self
    where
        Self: 'a,
    {
        let mut total = Self::default();
        sentences.into_iter().for_each(|sentence| total.add(sentence));
        total
    }
}
