//! What makes one pair noise. Scripts and lengths are judged against a sample of the pair's own part of the corpus.

use std::collections::{BTreeSet, HashMap};

use unicode_script::Script;
use xxhash_rust::xxh3::xxh3_64;

use super::features::{Features, Featurizer, PairFeatures};
use crate::report::Dropped;
use crate::reserved::split_tags;
use crate::space::trim;

/// How many times longer or shorter than usual a target may be.
const MOST_RATIO: f64 = 2.5;
/// Added to both lengths, since a few letters more say nothing of a short sentence.
const LENGTH_SLACK: f64 = 8.0;
/// A side needs this share of its letters in a usual script. Names may take up the rest.
const LEAST_PERCENT_IN_SCRIPT: u32 = 10;
/// Fewer pairs do not show what is usual.
const SMALLEST_GROUP: usize = 5;

/// The sources and references of test sets, as keys. One set holds both, since a pair may leak in either direction.
#[derive(Clone, Debug, Default)]
pub struct TestSentences(BTreeSet<u64>);

impl TestSentences {
    pub fn add(&mut self, sources: &[String], references: &[impl AsRef<[String]>]) {
        let mut featurizer = Featurizer::new();
        let mut key = |text: &str| (!trim(text).is_empty()).then(|| featurizer.sentence(trim(text)).key);
        self.0.extend(sources.iter().filter_map(|source| key(split_tags(trim(source)).1)));
        self.0.extend(references.iter().flat_map(AsRef::as_ref).filter_map(|reference| key(reference)));
    }

    pub fn digest(&self) -> String {
        let keys = Vec::from_iter(self.0.iter().copied());
        format!("{:016x}", xxh3_64(bytemuck::cast_slice(&keys)))
    }
}

pub(super) struct Rules<'a> {
    tests: &'a TestSentences,
    groups: HashMap<u64, Usual>,
}

struct Usual {
    scripts: [Vec<Script>; 2],
    /// The median of [`length_ratio`].
    ratio: f64,
}

impl<'a> Rules<'a> {
    pub fn fit(sample: &[PairFeatures], tests: &'a TestSentences) -> Self {
        let mut groups = HashMap::<_, Vec<_>>::new();
        for pair in sample.iter().filter(|pair| !is_copy(pair)) {
            groups.entry(pair.group).or_default().push(pair);
        }
        groups.retain(|_, pairs| pairs.len() >= SMALLEST_GROUP);
        Self { tests, groups: groups.into_iter().map(|(group, pairs)| (group, Usual::of(&pairs))).collect() }
    }

    pub fn judge(&self, pair: &PairFeatures) -> Option<Dropped> {
        if pair.sides.iter().any(|side| self.tests.0.contains(&side.key)) {
            return Some(Dropped::InTestSet);
        }
        if is_copy(pair) {
            return Some(Dropped::Copy);
        }
        let usual = self.groups.get(&pair.group)?;
        if pair.sides.iter().zip(&usual.scripts).any(|(side, scripts)| is_in_another_script(side, scripts)) {
            return Some(Dropped::WrongScript);
        }
        (!(1.0 / MOST_RATIO..=MOST_RATIO).contains(&(length_ratio(pair) / usual.ratio))).then_some(Dropped::LengthRatio)
    }
}

impl Usual {
    fn of(pairs: &[&PairFeatures]) -> Self {
        let mut ratios = Vec::from_iter(pairs.iter().map(|pair| length_ratio(pair)));
        ratios.sort_by(f64::total_cmp);
        Self { scripts: [0, 1].map(|side| usual_scripts(pairs, side)), ratio: ratios[ratios.len() / 2] }
    }
}

/// The scripts that lead in a third of the sentences or more, as Serbian's two may. Where none does, any is allowed.
fn usual_scripts(pairs: &[&PairFeatures], side: usize) -> Vec<Script> {
    let leading =
        |pair: &&PairFeatures| pair.sides[side].scripts.into_iter().flatten().max_by_key(|&(_, letters)| letters);
    let mut counts = HashMap::<Script, usize>::new();
    pairs.iter().filter_map(leading).for_each(|(script, _)| *counts.entry(script).or_default() += 1);
    let all: usize = counts.values().sum();
    counts.into_iter().filter(|&(_, count)| 3 * count >= all).map(|(script, _)| script).collect()
}

fn is_in_another_script(side: &Features, usual: &[Script]) -> bool {
    let counts = || side.scripts.iter().flatten();
    let all: u32 = counts().map(|(_, letters)| letters).sum();
    let in_usual: u32 = counts().filter(|(script, _)| usual.contains(script)).map(|(_, letters)| letters).sum();
    !usual.is_empty() && 100 * in_usual < LEAST_PERCENT_IN_SCRIPT * all
}

fn is_copy(pair: &PairFeatures) -> bool {
    pair.sides[0].key == pair.sides[1].key
}

fn length_ratio(pair: &PairFeatures) -> f64 {
    let [source, target] = pair.sides.each_ref().map(|side| f64::from(side.length) + LENGTH_SLACK);
    target / source
}
