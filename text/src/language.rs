//! Languages as files and models name them: `en`, `EN-US`, `eng_Latn` or `English`.

use isolang::Language;
use unicode_script::Script;

/// Usual names that ISO 639 words otherwise.
const OTHER_NAMES: [(&str, &str); 7] = [
    ("farsi", "fa"),
    ("greek", "el"),
    ("kyrgyz", "ky"),
    ("mandarin", "zh"),
    ("pashto", "ps"),
    ("punjabi", "pa"),
    ("slovene", "sl"),
];
/// ISO 15924's codes for what Unicode counts as one script, or as several.
const WRITING_SYSTEMS: [&str; 4] = ["hans", "hant", "jpan", "kore"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LanguageTag {
    /// In lower case, as the other two are. It has two letters if ISO 639-1 has the language.
    language: String,
    script: Option<String>,
    region: Option<String>,
}

impl LanguageTag {
    pub fn parse(text: &str) -> Option<Self> {
        Self::of_words(&lowercase_words(text))
    }

    pub(crate) fn of_words(words: &[String]) -> Option<Self> {
        let (first, subtags) = words.split_first()?;
        let mut tag = Self { language: shortest_code(first)?, script: None, region: None };
        for subtag in subtags {
            let is_letters = subtag.bytes().all(|byte| byte.is_ascii_alphabetic());
            match (subtag.len(), is_letters) {
                // mBART's stand-in for a region.
                _ if subtag == "xx" => {}
                (4, true) if is_script(subtag) => tag.script = Some(subtag.clone()),
                (2, true) | (3, false) => tag.region = Some(subtag.clone()),
                _ => return None,
            }
        }
        Some(tag)
    }

    /// `en` goes with `en-US`, but `en-GB` does not.
    pub fn is_compatible(&self, other: &Self) -> bool {
        let agree = |own: Option<&str>, other: Option<&str>| own.is_none() || other.is_none() || own == other;
        self.language == other.language
            && agree(self.script(), other.script())
            && agree(self.region.as_deref(), other.region.as_deref())
    }

    /// Translation memories tell Simplified from Traditional Chinese by region, and models by script.
    fn script(&self) -> Option<&str> {
        self.script.as_deref().or(match (self.language.as_str(), self.region.as_deref()) {
            ("zh", Some("cn" | "sg")) => Some("hans"),
            ("zh", Some("tw" | "hk" | "mo")) => Some("hant"),
            _ => None,
        })
    }

    /// Without script and region.
    pub fn code(&self) -> &str {
        &self.language
    }

    pub(crate) fn has_two_letter_code(&self) -> bool {
        Language::from_639_1(&self.language).is_some()
    }

    pub fn english_name(&self) -> Option<&'static str> {
        Some(Language::from_639_1(&self.language).or(Language::from_639_3(&self.language))?.to_name())
    }
}

/// How well a file's `name` for a language suits the `wanted` one, if at all. Higher is better.
pub fn language_match(wanted: &str, name: &str) -> Option<u8> {
    if wanted.eq_ignore_ascii_case(name) {
        return Some(2);
    }
    let [wanted, own] = [LanguageTag::parse(wanted)?, LanguageTag::parse(name)?];
    wanted.is_compatible(&own).then_some(u8::from(wanted == own))
}

pub(crate) fn lowercase_words(text: &str) -> Vec<String> {
    let words = text.split(|character: char| !character.is_alphanumeric()).filter(|word| !word.is_empty());
    words.map(str::to_lowercase).collect()
}

fn is_script(code: &str) -> bool {
    WRITING_SYSTEMS.contains(&code) || Script::from_short_name(&capitalized(code)).is_some()
}

fn shortest_code(word: &str) -> Option<String> {
    let two_letters = |language: Option<Language>| language?.to_639_1();
    let is_code = word.bytes().all(|byte| byte.is_ascii_lowercase());
    match word.len() {
        2 if is_code => Some(word.into()),
        3 if is_code => Some(two_letters(Language::from_639_3(word)).unwrap_or(word).into()),
        4.. => {
            let name = capitalized(word);
            let named = [Language::from_name(&name), Language::from_autonym(&name), Language::from_autonym(word)];
            let other = OTHER_NAMES.iter().find(|(name, _)| *name == word).map(|&(_, code)| code);
            other.or(named.into_iter().find_map(two_letters)).map(String::from)
        }
        _ => None,
    }
}

fn capitalized(word: &str) -> String {
    let mut characters = word.chars();
    characters.next().into_iter().flat_map(char::to_uppercase).chain(characters).collect()
}
