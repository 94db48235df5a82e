//! Cutting text into sentences, and joining their translations with its own spacing.

use std::collections::BTreeSet;

use crate::LanguageTag;
use crate::reserved::split_tags;
use crate::space::{is_space, trim};
use crate::unspaced::is_unspaced;

/// Two sentences that are shorter are more likely one, cut at an unknown abbreviation.
const SHORTEST_CERTAIN_SENTENCE_BYTES: usize = 20;
/// sentencex takes quadratic time on unmatched quotation marks, so it gets no more than this at once.
const WINDOW_BYTES: usize = 2048;
/// Anything longer is text, and is not repeated.
const LONGEST_TAGS_BYTES: usize = 256;
/// sentencex cuts nothing between these.
const QUOTES_AND_BRACKETS: &str = "\"'`«»‹›‘’‚‛“”„‟「」『』《》〈〉()[]{}（）";

/// Knows one language's abbreviations.
#[derive(Clone)]
pub struct Segmenter {
    language: Option<String>,
    has_tags: bool,
}

/// What stood before each sentence, and after the last.
#[derive(Clone, Debug)]
pub struct Spacing(Vec<String>);

impl Segmenter {
    /// Without a known `language`, it goes by English. `has_tags` says that the model's sources start with tags.
    pub fn new(language: Option<&str>, has_tags: bool) -> Self {
        let tag = language.and_then(LanguageTag::parse);
        Self { language: tag.map(|tag| tag.code().into()), has_tags }
    }

    /// No sentence spans lines, and each starts with the tags that start `text`. What has no letter, such as a list's
    /// number or an emoji, counts as spacing, since a model would invent a sentence for it.
    pub fn split(&self, text: &str) -> (Vec<String>, Spacing) {
        let has_tags =
            |(tags, _): &(&str, _)| tags.len() <= LONGEST_TAGS_BYTES && (self.has_tags || tags.starts_with(">>"));
        let (tags, text) = Some(split_tags(text)).filter(has_tags).unwrap_or(("", text));
        let mut sentences = Vec::new();
        let mut gaps = vec![String::new()];
        for piece in text.split_inclusive('\n').flat_map(|line| self.pieces(line)) {
            let gap = gaps.last_mut().expect("there is one");
            if !piece.contains(char::is_alphabetic) {
                gap.push_str(piece);
                continue;
            }
            let (before, rest) = piece.split_at(piece.len() - piece.trim_start_matches(is_space).len());
            let (sentence, after) = rest.split_at(trim(rest).len());
            gap.push_str(before);
            sentences.push(format!("{tags}{sentence}"));
            gaps.push(after.into());
        }
        (sentences, Spacing(gaps))
    }

    pub fn is_paragraph(&self, line: &str) -> bool {
        match &self.split(&line[..line.floor_char_boundary(WINDOW_BYTES)]).0[..] {
            [] | [_] => false,
            [first, second] => first.len().min(second.len()) >= SHORTEST_CERTAIN_SENTENCE_BYTES,
            _ => true,
        }
    }

    /// Together they are the whole line.
    fn pieces<'a>(&self, line: &'a str) -> Vec<&'a str> {
        let mut cuts = vec![0];
        let mut start = 0;
        while start < line.len() {
            let end = line.floor_char_boundary(start + WINDOW_BYTES);
            let found = self.cuts(&line[start..end]);
            cuts.extend(found.iter().map(|cut| start + cut));
            // The window may end within its last sentence.
            start = found.last().filter(|_| end < line.len()).map_or(end, |cut| start + cut);
        }
        cuts.push(line.len());
        cuts.windows(2).map(|ends| &line[ends[0]..ends[1]]).collect()
    }

    /// Where each sentence but the last ends. A second pass, blind to quotation marks, finds those within a quotation.
    fn cuts(&self, text: &str) -> BTreeSet<usize> {
        let ends = |text: &str| {
            let sentences = sentencex::get_sentence_boundaries(self.language.as_deref().unwrap_or("en"), text);
            Vec::from_iter(sentences.iter().map(|it| it.start_byte + it.text.trim_end().len()))
        };
        let is_mark = |character| QUOTES_AND_BRACKETS.contains(character);
        let mut cuts = BTreeSet::from_iter(ends(text));
        if text.contains(is_mark) {
            let blanked = |it: char| if is_mark(it) { " ".repeat(it.len_utf8()) } else { it.into() };
            let is_within = |&end: &usize| text.get(end..).is_some_and(|rest| !rest.trim_start().starts_with(is_mark));
            cuts.extend(ends(&String::from_iter(text.chars().map(blanked))).into_iter().filter(is_within));
        }
        cuts.retain(|&cut| cut > 0 && cut < text.trim_end().len() && text.is_char_boundary(cut));
        // An unknown language has unknown abbreviations, which a small letter after them gives away.
        if self.language.is_none() && text.contains(char::is_uppercase) {
            cuts.retain(|&cut| !text[cut..].trim_start().starts_with(char::is_lowercase));
        }
        cuts
    }
}

impl Spacing {
    /// Takes a translation for each sentence. Where the source's script has no spaces and the target's has, it adds one.
    pub fn join<'a>(&self, translations: impl IntoIterator<Item = &'a str>) -> String {
        let mut text = self.0[0].clone();
        for (translation, gaps) in translations.into_iter().map(trim).zip(self.0.windows(2)) {
            let needs_space =
                |next: Option<char>| next.is_some_and(|it| !is_space(it) && !is_unspaced(it) && !is_wide(it));
            if gaps[0].is_empty() && needs_space(text.chars().next_back()) && needs_space(translation.chars().next()) {
                text.push(' ');
            }
            text.extend([translation, &gaps[1]]);
        }
        text
    }
}

/// The punctuation of Chinese and Japanese, which has its space built in.
fn is_wide(character: char) -> bool {
    matches!(character, '\u{3000}'..='\u{303f}' | '\u{ff01}'..='\u{ff65}')
}
