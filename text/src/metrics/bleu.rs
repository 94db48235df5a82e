//! BLEU (Papineni et al., 2002).

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};

use super::Statistics;
use super::ngrams::Overlap;
use crate::space::{is_space, trim, words};

const ORDERS: usize = 4;

/// It is stored by its name in sacreBLEU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum BleuTokenizer {
    /// Splits off ASCII punctuation.
    #[default]
    Mteval13a,
    /// Splits off all of Unicode's punctuation and symbols.
    International,
    /// Makes each Chinese character a word, and treats the rest as 13a does.
    Chinese,
    Characters,
    /// Cuts at white space only.
    None,
}

impl fmt::Display for BleuTokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Mteval13a => "13a",
            Self::International => "intl",
            Self::Chinese => "zh",
            Self::Characters => "char",
            Self::None => "none",
        })
    }
}

impl FromStr for BleuTokenizer {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let all = [Self::Mteval13a, Self::International, Self::Chinese, Self::Characters, Self::None];
        let found = all.into_iter().find(|tokenizer| tokenizer.to_string() == name);
        found.ok_or_else(|| format!("`{name}` is not a BLEU tokenizer; use 13a, intl, zh, char or none"))
    }
}

impl From<BleuTokenizer> for String {
    fn from(tokenizer: BleuTokenizer) -> Self {
        tokenizer.to_string()
    }
}

impl TryFrom<String> for BleuTokenizer {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BleuOptions {
    pub tokenizer: BleuTokenizer,
    pub lowercase: bool,
}

impl BleuOptions {
    /// These settings in sacreBLEU's notation. The version is the release of sacreBLEU that the scores agree with.
    pub fn signature(&self, references: usize) -> String {
        let case = if self.lowercase { "lc" } else { "mixed" };
        format!("nrefs:{references}|case:{case}|eff:no|tok:{}|smooth:exp|version:2.6.0", self.tokenizer)
    }

    /// The sentence with white space between all its tokens.
    fn separate(&self, sentence: &str) -> String {
        let sentence = sentence.trim_end_matches(is_space);
        let sentence = if self.lowercase { sentence.to_lowercase() } else { sentence.to_owned() };
        match self.tokenizer {
            BleuTokenizer::Mteval13a => {
                let plain = MARKUP.iter().fold(sentence, |text, (markup, meaning)| text.replace(markup, meaning));
                MTEVAL_13A.apply(format!(" {plain} "))
            }
            BleuTokenizer::International => INTERNATIONAL.apply(sentence),
            BleuTokenizer::Chinese => MTEVAL_13A.apply(CHINESE.apply(trim(&sentence).into())),
            BleuTokenizer::Characters => sentence.chars().flat_map(|character| [character, ' ']).collect(),
            BleuTokenizer::None => sentence,
        }
    }
}

/// Replaced in this order, so `&amp;lt;` ends up as `<`.
const MARKUP: [(&str, &str); 6] =
    [("<skipped>", ""), ("-\n", ""), ("&quot;", "\""), ("&amp;", "&"), ("&lt;", "<"), ("&gt;", ">")];

static MTEVAL_13A: LazyLock<Rewrites> = LazyLock::new(|| {
    Rewrites::new(&[
        (r"[[:punct:]--['.,\-]]", " $0 "),
        // Points and commas stay inside numbers.
        (r"([^0-9])([.,])", "$1 $2 "),
        (r"([.,])([^0-9])", " $1 $2"),
        (r"([0-9])-", "$1 - "),
    ])
});

static INTERNATIONAL: LazyLock<Rewrites> = LazyLock::new(|| {
    Rewrites::new(&[(r"(\P{N})(\p{P})", "$1 $2 "), (r"(\p{P})(\P{N})", " $1 $2"), (r"\p{S}", " $0 ")])
});

/// The ranges that sacreBLEU matches in fact. It means to cover ideographs from U+20000, and by a slip in an escape
/// covers U+2001 to U+2A6D instead.
static CHINESE: LazyLock<Rewrites> = LazyLock::new(|| {
    let ranges = "[\u{2001}-\u{2a6d}\u{2e80}-\u{2fdf}\u{2ff0}-\u{303f}\u{3100}-\u{312f}\u{31a0}-\u{31ef}\
                  \u{3200}-\u{4db5}\u{4e00}-\u{9fbb}\u{f900}-\u{fa2d}\u{fa30}-\u{fa6a}\u{fa70}-\u{fad9}\
                  \u{fe10}-\u{fe1f}\u{fe30}-\u{fe4f}\u{ff00}-\u{ffef}]";
    Rewrites::new(&[(ranges, " $0 ")])
});

/// Patterns and their replacements. Each runs over the whole result of the one before.
struct Rewrites(Vec<(Regex, &'static str)>);

impl Rewrites {
    fn new(rules: &[(&str, &'static str)]) -> Self {
        Self(rules.iter().map(|&(pattern, to)| (Regex::new(pattern).expect("the pattern is valid"), to)).collect())
    }

    fn apply(&self, text: String) -> String {
        self.0.iter().fold(text, |text, (pattern, to)| pattern.replace_all(&text, *to).into_owned())
    }
}

/// The corpus score, from 0 to 100.
pub fn bleu(hypotheses: &[String], references: &[impl AsRef<[String]>], options: BleuOptions) -> f64 {
    BleuCounts::total(&BleuCounts::of_sentences(hypotheses, references, options)).score()
}

#[derive(Clone, Copy, Default)]
pub struct BleuCounts([Overlap; ORDERS]);

impl BleuCounts {
    /// Each of `references` has a line for each hypothesis.
    pub fn of_sentences(hypotheses: &[String], references: &[impl AsRef<[String]>], options: BleuOptions) -> Vec<Self> {
        assert!(references.iter().all(|lines| lines.as_ref().len() == hypotheses.len()), "the line counts differ");
        let sentence = |(index, hypothesis): (usize, &String)| {
            let hypothesis = options.separate(hypothesis);
            let hypothesis = Vec::from_iter(words(&hypothesis));
            let references = Vec::from_iter(references.iter().map(|lines| options.separate(&lines.as_ref()[index])));
            let references = Vec::from_iter(references.iter().map(|sentence| Vec::from_iter(words(sentence))));
            Self(std::array::from_fn(|index| Overlap::of(&hypothesis, &references, index + 1)))
        };
        hypotheses.iter().enumerate().map(sentence).collect()
    }

    /// In percent, from unigrams up.
    pub fn precisions(&self) -> [f64; ORDERS] {
        self.smoothed_shares().map(|share| 100.0 * share)
    }

    pub fn brevity_penalty(&self) -> f64 {
        self.log_brevity_penalty().exp()
    }

    /// The hypotheses' tokens over the references'.
    pub fn length_ratio(&self) -> f64 {
        let Overlap { hypothesis, reference, .. } = self.0[0];
        if reference == 0 { 0.0 } else { hypothesis as f64 / reference as f64 }
    }

    /// The k-th order without a match is credited with 1 / 2^k of one.
    fn smoothed_shares(&self) -> [f64; ORDERS] {
        let mut credit = 1.0;
        self.0.map(|Overlap { hypothesis, matches, .. }| {
            if matches == 0 {
                credit /= 2.0;
            }
            if self.0[0].matches == 0 || hypothesis == 0 {
                0.0
            } else {
                (matches as f64).max(credit) / hypothesis as f64
            }
        })
    }

    fn log_brevity_penalty(&self) -> f64 {
        (1.0 - self.0[0].reference as f64 / self.0[0].hypothesis as f64).min(0.0)
    }
}

impl Statistics for BleuCounts {
    fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(total, overlap)| *total += overlap);
    }

    fn score(&self) -> f64 {
        let log_precisions: f64 = self.smoothed_shares().map(f64::ln).iter().sum();
        100.0 * (self.log_brevity_penalty() + log_precisions / ORDERS as f64).exp()
    }
}
