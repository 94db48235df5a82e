//! chrF2 (Popović, 2015), and chrF++, which also counts words and pairs of words (Popović, 2017).

use std::hash::Hash;

use super::Statistics;
use super::ngrams::Overlap;
use crate::space::{is_space, words};

const CHARACTER_ORDERS: usize = 6;
const WORD_ORDERS: usize = 2;
/// Recall counts twice as much as precision.
const BETA_SQUARED: f64 = 4.0;

/// The characters' orders, then the words'.
#[derive(Clone, Copy, Default)]
pub struct ChrfCounts([Overlap; CHARACTER_ORDERS + WORD_ORDERS]);

/// The corpus score of chrF2.
pub fn chrf(hypotheses: &[String], references: &[impl AsRef<[String]>]) -> f64 {
    ChrfCounts::total(&ChrfCounts::of_sentences(hypotheses, references, false)).score()
}

impl ChrfCounts {
    /// Each of `references` has a line for each hypothesis, which is counted against the first that it matches best.
    pub fn of_sentences(hypotheses: &[String], references: &[impl AsRef<[String]>], with_words: bool) -> Vec<Self> {
        assert!(references.iter().all(|lines| lines.as_ref().len() == hypotheses.len()), "the line counts differ");
        // Scaled last, as in sacreBLEU, so that rounding breaks a tie between references in the same way.
        let percent = |counts: &Self| 100.0 * counts.f_score(1.0);
        let sentence = |(index, hypothesis): (usize, &String)| {
            let each = references.iter().map(|lines| Self::of([hypothesis, &lines.as_ref()[index]], with_words));
            each.reduce(|best, other| if percent(&other) > percent(&best) { other } else { best }).unwrap_or_default()
        };
        hypotheses.iter().enumerate().map(sentence).collect()
    }

    /// Of a hypothesis and a reference.
    fn of(texts: [&str; 2], with_words: bool) -> Self {
        let mut counts = Self::default();
        let (of_characters, of_words) = counts.0.split_at_mut(CHARACTER_ORDERS);
        count(texts.map(|text| text.chars().filter(|&character| !is_space(character)).collect()), of_characters);
        if with_words {
            count(texts.map(|text| words(text).flat_map(split_off_a_sign).collect()), of_words);
        }
        counts
    }

    /// From 0 to `scale`. Stored scores depend on the order of these operations for their last bit.
    fn f_score(&self, scale: f64) -> f64 {
        if self.0[0].matches == 0 {
            return 0.0;
        }
        let shared = Vec::from_iter(self.0.iter().filter(|overlap| overlap.hypothesis > 0));
        let mean_matches_per = |count: fn(&Overlap) -> usize| {
            shared.iter().map(|overlap| overlap.matches as f64 / count(overlap) as f64).sum::<f64>()
                / shared.len() as f64
        };
        let precision = mean_matches_per(|overlap| overlap.hypothesis);
        let recall = mean_matches_per(|overlap| overlap.reference);
        scale * (1.0 + BETA_SQUARED) * precision * recall / (BETA_SQUARED * precision + recall)
    }
}

impl Statistics for ChrfCounts {
    fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(total, overlap)| *total += overlap);
    }

    fn score(&self) -> f64 {
        self.f_score(100.0)
    }
}

/// An order that the reference is too short for does not count against the hypothesis.
fn count<T: Eq + Hash>([hypothesis, reference]: [Vec<T>; 2], orders: &mut [Overlap]) {
    for (order, overlap) in (1..=reference.len()).zip(orders) {
        *overlap = Overlap::of(&hypothesis, &[&reference], order);
    }
}

/// Only one, at the end or else at the start.
fn split_off_a_sign(word: &str) -> impl Iterator<Item = &str> {
    let is_sign = |character: char| character.is_ascii_punctuation();
    let at = if word.ends_with(is_sign) { word.len() - 1 } else { usize::from(word.starts_with(is_sign)) };
    [&word[..at], &word[at..]].into_iter().filter(|piece| !piece.is_empty())
}
