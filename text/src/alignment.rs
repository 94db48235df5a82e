//! Signs that the sides of a corpus do not belong together, sought a window of pairs at a time.
//!
//! A sentence and its translation have much the same length (Gale and Church, 1993), and each language has its own
//! frequencies of letter pairs.

use std::collections::HashMap;

use crate::raw_corpus::RawPair;
use crate::reserved::split_tags;
use crate::spool::Sentence;

const WINDOW: usize = 100;
/// Fewer pairs say too little.
const SMALLEST_WINDOW: usize = 30;
const FURTHEST_SHIFT: isize = 5;
/// Lengths that vary less than this, as logarithms, say nothing; a corpus may be sorted by length.
const LEAST_DEVIATION: f64 = 0.15;
/// Translations correlate at about 0.8 or more, and unrelated lines at 0 ± 0.1.
const RELATED: f64 = 0.6;
const UNRELATED: f64 = 0.3;
/// How much more like the other side's language both sides must be.
const SWAP_MARGIN: f64 = 0.05;
const BUCKETS: usize = 1024;
const STRETCHES_SHOWN: usize = 10;

#[derive(Clone, Copy, PartialEq)]
enum Sign {
    /// A source's translation is this many lines further down.
    Shifted(isize),
    Unrelated,
    Swapped,
    Copied,
}

struct Stretch<'a> {
    sign: Sign,
    files: [&'a str; 2],
    tag: Option<&'a str>,
    first: u64,
    last: u64,
    windows: usize,
}

/// Each side's hashed byte bigram counts.
type Bigrams = [Vec<f64>; 2];

#[derive(Default)]
struct Window<'a> {
    files: [&'a str; 2],
    tag: Option<&'a str>,
    /// The sources start with a tag in their own text, and so may be in any language.
    is_tagged_inline: bool,
    first: u64,
    last: u64,
    /// `None` for a pair whose text could not be read.
    lengths: [Vec<Option<f64>>; 2],
    bigrams: Bigrams,
    copies: usize,
}

#[derive(Default)]
pub(crate) struct Alignment<'a> {
    window: Window<'a>,
    /// The first window's bigrams and source file, for each tag, since another tag may mean other languages.
    starts: HashMap<Option<&'a str>, (Bigrams, &'a str)>,
    open: Option<Stretch<'a>>,
    warnings: Vec<String>,
    stretches: usize,
}

impl<'a> Alignment<'a> {
    pub(crate) fn add(&mut self, pair: &RawPair<'a>) {
        if self.window.lengths[0].len() == WINDOW || pair.sides[0].starts_file {
            self.judge_window();
            if pair.sides[0].starts_file {
                self.close_stretch();
            }
            self.window.files = pair.sides.each_ref().map(|side| side.file);
            self.window.tag = pair.tag;
            self.window.is_tagged_inline =
                matches!(&pair.sides[0].sentence, Sentence::Text(text) if !split_tags(text).0.is_empty());
            self.window.first = pair.sides[0].line;
            self.window.bigrams = [vec![0.0; BUCKETS], vec![0.0; BUCKETS]];
        }
        let window = &mut self.window;
        window.last = window.last.max(pair.sides[0].line);
        if !pair.sides.iter().all(|side| matches!(side.sentence, Sentence::Text(_))) {
            window.lengths.iter_mut().for_each(|lengths| lengths.push(None));
            return;
        }
        let sides = pair.sides.each_ref().map(|side| side.sentence.bytes());
        window.copies += usize::from(sides[0] == sides[1] && !sides[0].is_empty());
        for ((bytes, lengths), bigrams) in sides.into_iter().zip(&mut window.lengths).zip(&mut window.bigrams) {
            lengths.push(Some((bytes.len() as f64 + 4.0).ln()));
            bytes.windows(2).for_each(|two| bigrams[(usize::from(two[0]) * 31 + usize::from(two[1])) % BUCKETS] += 1.0);
        }
    }

    pub(crate) fn warnings(mut self) -> Vec<String> {
        self.judge_window();
        self.close_stretch();
        if self.stretches > STRETCHES_SHOWN {
            self.warnings.push(format!("{} more stretches look wrong too", self.stretches - STRETCHES_SHOWN));
        }
        self.warnings
    }

    fn judge_window(&mut self) {
        let window = std::mem::take(&mut self.window);
        if window.readable_pairs() < SMALLEST_WINDOW {
            return self.close_stretch();
        }
        let (start, _) = self.starts.entry(window.tag).or_insert_with(|| (window.bigrams.clone(), window.files[0]));
        let sign = window.sign(start);
        let Window { files, tag, first, last, .. } = window;
        match &mut self.open {
            Some(open) if Some(open.sign) == sign => {
                open.last = last;
                open.windows += 1;
            }
            _ => {
                self.close_stretch();
                self.open = sign.map(|sign| Stretch { sign, files, tag, first, last, windows: 1 });
            }
        }
    }

    fn close_stretch(&mut self) {
        let Some(Stretch { sign, files: [source, target], tag, first, last, windows }) = self.open.take() else {
            return;
        };
        let what = match sign {
            // Among thousands of windows, a single one may be chance.
            Sign::Unrelated if windows == 1 => return,
            Sign::Unrelated => format!("may be misaligned: their lengths are unrelated to the targets' in {target}"),
            Sign::Shifted(lines) => format!(
                "look misaligned: line N seems to belong to the target of line N{lines:+} in {target}; \
                 look for a missing or broken line near the start of this stretch"
            ),
            Sign::Swapped => format!(
                "look swapped with their targets in {target}: their languages are the reverse of those at the start of {}",
                self.starts[&tag].1
            ),
            Sign::Copied => format!("are mostly the same text as their targets in {target}"),
        };
        self.stretches += 1;
        if self.stretches <= STRETCHES_SHOWN {
            self.warnings.push(format!("{source}, lines {first} to {last} {what}"));
        }
    }
}

impl Window<'_> {
    fn readable_pairs(&self) -> usize {
        self.lengths[0].iter().flatten().count()
    }

    fn sign(&self, start: &Bigrams) -> Option<Sign> {
        if 2 * self.copies > self.readable_pairs() {
            return Some(Sign::Copied);
        }
        let similarity = |side: usize, other: usize| cosine(&self.bigrams[side], &start[other]);
        let is_like_the_other = |side: usize| similarity(side, 1 - side) > similarity(side, side) + SWAP_MARGIN;
        if !self.is_tagged_inline && is_like_the_other(0) && is_like_the_other(1) {
            return Some(Sign::Swapped);
        }
        let [sources, targets] = [centred(&self.lengths[0])?, centred(&self.lengths[1])?];
        let correlation =
            |shift: isize| cosine(&sources[(-shift).max(0) as usize..], &targets[shift.max(0) as usize..]);
        if correlation(0) >= UNRELATED {
            return None;
        }
        let shifts = (-FURTHEST_SHIFT..=FURTHEST_SHIFT).map(|shift| (correlation(shift), shift));
        let (best, shift) = shifts.max_by(|a, b| a.0.total_cmp(&b.0))?;
        Some(if best > RELATED { Sign::Shifted(shift) } else { Sign::Unrelated })
    }
}

/// The values less their mean, with 0 for a missing one, or `None` if they hardly vary.
fn centred(values: &[Option<f64>]) -> Option<Vec<f64>> {
    let count = values.iter().flatten().count() as f64;
    let mean = values.iter().flatten().sum::<f64>() / count;
    let centred = Vec::from_iter(values.iter().map(|value| value.map_or(0.0, |value| value - mean)));
    (dot(&centred, &centred) / count > LEAST_DEVIATION.powi(2)).then_some(centred)
}

/// The cosine similarity, over the length of the shorter vector.
fn cosine(a: &[f64], b: &[f64]) -> f64 {
    let length = a.len().min(b.len());
    let (a, b) = (&a[..length], &b[..length]);
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt().max(f64::MIN_POSITIVE)
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
