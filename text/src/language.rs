//! Languages as files and models name them: `en`, `EN-US`, `eng_Latn` or `English`.

use isolang::Language;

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
                (4, true) => tag.script = Some(subtag.clone()),
                (2, true) | (3, false) => tag.region = Some(subtag.clone()),
                _ => return None,
            }
        }
        Some(tag)
    }

    /// `en` goes with `en-US`, but `en-GB` does not.
    pub fn is_compatible(&self, other: &Self) -> bool {
        let agree = |own: &Option<String>, other: &Option<String>| own.is_none() || other.is_none() || own == other;
        self.language == other.language && agree(&self.script, &other.script) && agree(&self.region, &other.region)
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

fn shortest_code(word: &str) -> Option<String> {
    if !word.bytes().all(|byte| byte.is_ascii_lowercase()) {
        return None;
    }
    let two_letters = |language: Option<Language>| language?.to_639_1();
    match word.len() {
        2 => Some(word.into()),
        3 => Some(two_letters(Language::from_639_3(word)).unwrap_or(word).into()),
        4.. => two_letters(Language::from_name(&(word[..1].to_uppercase() + &word[1..]))).map(String::from),
        _ => None,
    }
}
