//! The few numbers of a sentence that cleaning goes by.

use std::iter::once;

use unicode_normalization::char::{canonical_combining_class, is_combining_mark};
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc, is_nfc_quick};
use unicode_script::{Script, UnicodeScript};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::duplicates::Hashes;
use crate::raw_corpus::RawPair;
use crate::reserved::split_tags;
use crate::spool::Sentence;

const SCRIPTS_COUNTED: usize = 4;
const FOLDED_BYTES: usize = 8;
/// The characters whose properties are remembered.
const BASIC_PLANE: usize = 1 << 16;

#[derive(Clone, Copy, Default)]
pub(super) struct Features {
    /// A hash of the letters and digits, whatever their case and Unicode form.
    pub key: u64,
    /// In Latin letters, of which an ideograph counts as several.
    pub length: u32,
    /// The letters of each of its first scripts, counted in the same way.
    pub scripts: [Option<(Script, u32)>; SCRIPTS_COUNTED],
    /// It has a character that NFD would take apart, and is in NFC.
    pub is_composed: bool,
    /// It is not in NFC.
    pub is_decomposed: bool,
}

pub(super) struct PairFeatures {
    pub sides: [Features; 2],
    pub hashes: Hashes,
    /// Stands for the part and the tags in the source's text. Pairs of one group are in the same languages.
    pub group: u64,
}

#[derive(Clone, Copy)]
struct Character {
    /// What it adds to a key: nothing for a space or a sign.
    folded: [u8; FOLDED_BYTES],
    folded_bytes: u8,
    script: Option<Script>,
    length: u8,
    is_digit: bool,
    is_composed: bool,
    may_compose: bool,
}

impl Character {
    fn of(character: char) -> Self {
        let is_kept = |character: &char| character.is_alphanumeric() || is_combining_mark(*character);
        // Upper case also joins ß with ss, and the two sigmas.
        let folded = String::from_iter(once(character).filter(is_kept).nfkc().flat_map(char::to_uppercase));
        let folded_bytes = folded.len().min(FOLDED_BYTES);
        let (script, length) = match character.script() {
            Script::Common | Script::Inherited | Script::Unknown => (None, 1),
            Script::Han => (Some(Script::Han), 3),
            // Japanese mixes these with ideographs in any proportion.
            Script::Hiragana | Script::Katakana => (Some(Script::Han), 2),
            Script::Hangul => (Some(Script::Hangul), 2),
            script => (Some(script), 1),
        };
        Self {
            folded: std::array::from_fn(|index| folded.as_bytes().get(index).copied().unwrap_or(0)),
            folded_bytes: folded_bytes as u8,
            script,
            length,
            is_digit: character.is_numeric(),
            is_composed: !once(character).nfd().eq([character]),
            may_compose: is_nfc_quick(once(character)) != IsNormalized::Yes
                || canonical_combining_class(character) != 0,
        }
    }
}

pub(super) struct Featurizer {
    /// Looking a character up in Unicode's tables takes far longer than all the rest.
    characters: Vec<Option<Character>>,
    key: Vec<u8>,
}

impl Featurizer {
    pub fn new() -> Self {
        Self { characters: vec![None; BASIC_PLANE], key: Vec::new() }
    }

    /// `None` for a pair that is blank or over-long, and so is dropped anyway.
    pub fn pair(&mut self, pair: &RawPair<'_>) -> Option<PairFeatures> {
        let [Sentence::Text(source), Sentence::Text(target)] = pair.sides.each_ref().map(|side| &side.sentence) else {
            return None;
        };
        if source.is_empty() || target.is_empty() {
            return None;
        }
        let (tags, source) = split_tags(source);
        let sides = [source, target].map(|text| self.sentence(text));
        let all_tags = xxh3_64_with_seed(tags.as_bytes(), xxh3_64(pair.tag.unwrap_or_default().as_bytes()));
        let exact = [source, target].into_iter().fold(all_tags, |hash, text| xxh3_64_with_seed(text.as_bytes(), hash));
        let near = xxh3_64(bytemuck::bytes_of(&[all_tags, sides[0].key, sides[1].key]));
        let group = xxh3_64_with_seed(tags.as_bytes(), pair.part as u64);
        Some(PairFeatures { sides, hashes: Hashes { exact, near }, group })
    }

    pub fn sentence(&mut self, text: &str) -> Features {
        match self.scan(text) {
            (_, true) if !is_nfc(text) => {
                let (features, _) = self.scan(&String::from_iter(text.nfc()));
                Features { is_decomposed: true, is_composed: false, ..features }
            }
            (features, _) => features,
        }
    }

    /// Also returns whether NFC may change the text.
    fn scan(&mut self, text: &str) -> (Features, bool) {
        let mut features = Features::default();
        let mut may_compose = false;
        let mut follows_digit = false;
        self.key.clear();
        for character in text.chars() {
            let own = match self.characters.get_mut(character as usize) {
                Some(known) => *known.get_or_insert_with(|| Character::of(character)),
                None => Character::of(character),
            };
            // So that `1 23` differs from `12 3`.
            if follows_digit && !own.is_digit {
                self.key.push(b' ');
            }
            follows_digit = own.is_digit;
            let end = self.key.len() + usize::from(own.folded_bytes);
            self.key.extend_from_slice(&own.folded);
            self.key.truncate(end);
            features.length += u32::from(own.length);
            features.is_composed |= own.is_composed;
            may_compose |= own.may_compose;
            if let Some(script) = own.script
                && let Some(count) = features.scripts.iter_mut().find(|count| count.is_none_or(|(it, _)| it == script))
            {
                count.get_or_insert((script, 0)).1 += u32::from(own.length);
            }
        }
        let key = self.key.trim_ascii_end();
        features.key = xxh3_64(if key.is_empty() { text.as_bytes() } else { key });
        (features, may_compose)
    }
}
