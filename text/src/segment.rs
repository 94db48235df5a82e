//! Cutting text into sentences, and joining their translations with its own spacing.

use crate::LanguageTag;
use crate::reserved::split_tags;
use crate::space::{is_space, trim};
use crate::unspaced::is_unspaced;

/// Two sentences that are shorter are more likely one, cut at an unknown abbreviation.
const SHORTEST_CERTAIN_SENTENCE_BYTES: usize = 20;

/// Knows one language's abbreviations.
#[derive(Clone)]
pub struct Segmenter {
    language: String,
    has_tags: bool,
}

/// What stood before each sentence, and after the last.
#[derive(Clone, Debug)]
pub struct Spacing(Vec<String>);

impl Segmenter {
    /// Without a known `language`, it goes by English. `has_tags` says that the model's sources start with tags.
    pub fn new(language: Option<&str>, has_tags: bool) -> Self {
        let tag = language.and_then(LanguageTag::parse);
        Self { language: tag.as_ref().map_or("en", LanguageTag::code).into(), has_tags }
    }

    /// No sentence is blank or spans lines. Each starts with the tags that start `text`.
    pub fn split(&self, text: &str) -> (Vec<String>, Spacing) {
        let (tags, text) = if self.has_tags || text.starts_with(">>") { split_tags(text) } else { ("", text) };
        let mut sentences = Vec::new();
        let mut gaps = vec![String::new()];
        for piece in text.split_inclusive('\n').flat_map(|line| self.pieces(line)) {
            let (before, rest) = piece.split_at(piece.len() - piece.trim_start_matches(is_space).len());
            let (sentence, after) = rest.split_at(trim(rest).len());
            gaps.last_mut().expect("there is one").push_str(before);
            if !sentence.is_empty() {
                sentences.push(format!("{tags}{sentence}"));
                gaps.push(after.into());
            }
        }
        (sentences, Spacing(gaps))
    }

    pub fn is_paragraph(&self, line: &str) -> bool {
        match &self.split(line).0[..] {
            [] | [_] => false,
            [first, second] => first.len().min(second.len()) >= SHORTEST_CERTAIN_SENTENCE_BYTES,
            _ => true,
        }
    }

    /// Together they are the whole line.
    fn pieces<'a>(&self, line: &'a str) -> Vec<&'a str> {
        let pieces = sentencex::segment(&self.language, line);
        if pieces.concat() == line { pieces } else { vec![line] }
    }
}

impl Spacing {
    /// Takes a translation for each sentence. Where the source's script has no spaces and the target's has, it adds one.
    pub fn join<'a>(&self, translations: impl IntoIterator<Item = &'a str>) -> String {
        let mut text = self.0[0].clone();
        for (translation, gap) in translations.into_iter().map(trim).zip(&self.0[1..]) {
            let needs_space =
                |next: Option<char>| next.is_some_and(|it| !is_space(it) && !is_unspaced(it) && !is_wide(it));
            if needs_space(text.chars().next_back()) && needs_space(translation.chars().next()) {
                text.push(' ');
            }
            text.extend([translation, gap]);
        }
        text
    }
}

/// The punctuation of Chinese and Japanese, which has its space built in.
fn is_wide(character: char) -> bool {
    matches!(character, '\u{3000}'..='\u{303f}' | '\u{ff01}'..='\u{ff65}')
}
