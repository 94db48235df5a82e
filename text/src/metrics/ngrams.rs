//! The n-gram counts that BLEU and chrF share.

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::AddAssign;

/// Counts for one order of n-gram.
#[derive(Clone, Copy, Default)]
pub(crate) struct Overlap {
    pub(crate) hypothesis: usize,
    pub(crate) reference: usize,
    pub(crate) matches: usize,
}

impl Overlap {
    /// An n-gram is matched at most as often as any one reference has it. The reference that is counted is the closest
    /// in length, and of two such the shorter.
    pub(crate) fn of<T: Eq + Hash>(hypothesis: &[T], references: &[impl AsRef<[T]>], order: usize) -> Self {
        let mut each_reference = references.iter().map(|reference| counts(reference.as_ref(), order));
        let mut unmatched = each_reference.next().unwrap_or_default();
        for (ngram, count) in each_reference.flatten() {
            let most = unmatched.entry(ngram).or_default();
            *most = count.max(*most);
        }
        let mut matches = 0;
        for ngram in hypothesis.windows(order) {
            if let Some(count @ 1..) = unmatched.get_mut(ngram) {
                *count -= 1;
                matches += 1;
            }
        }
        let distance = |reference: &&[T]| (reference.len().abs_diff(hypothesis.len()), reference.len());
        let closest = references.iter().map(AsRef::as_ref).min_by_key(distance).unwrap_or_default();
        Self { hypothesis: hypothesis.windows(order).len(), reference: closest.windows(order).len(), matches }
    }
}

fn counts<T: Eq + Hash>(tokens: &[T], order: usize) -> HashMap<&[T], usize> {
    let mut counts = HashMap::with_capacity(tokens.len());
    tokens.windows(order).for_each(|ngram| *counts.entry(ngram).or_default() += 1);
    counts
}

impl AddAssign for Overlap {
    fn add_assign(&mut self, other: Self) {
        self.hypothesis += other.hypothesis;
        self.reference += other.reference;
        self.matches += other.matches;
    }
}
