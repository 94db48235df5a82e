//! How a pretrained model is told its languages.

use lockstep_spec::setting::{SOURCE_LANG, TARGET_LANG};
use lockstep_spec::{Family, Languages, Setting};

use super::Pretrained;

const CODES_NAMED: usize = 5;

/// An error is a whole message.
impl Pretrained {
    /// Whether each sentence of both sides starts with its language.
    pub(super) fn marks_both_sides(&self) -> bool {
        matches!(self.stored.family, Some(Family::M2m100 | Family::Mbart))
    }

    /// The id that each sentence of `side` starts with, if any.
    pub fn first_id(&self, side: usize, languages: &Languages) -> Result<Option<u32>, String> {
        if self.stored.family == Some(Family::Bart) {
            return Ok(self.tables[side].ids.get("<s>").copied());
        }
        if !self.marks_both_sides() {
            return Ok(None);
        }
        let (setting, code) = [(SOURCE_LANG, &languages.source), (TARGET_LANG, &languages.target)][side];
        self.language_id(setting, code.as_deref()).map(Some)
    }

    /// The codes among which `side` can be chosen. The language that it was given is the only one.
    pub fn language_codes(&self, side: usize) -> Vec<String> {
        let Languages { source, target, prefix } = &self.stored.languages;
        let in_prefix = prefix.as_deref().and_then(target_code).filter(|_| side == 1).map(|(code, _)| code);
        match in_prefix.or([source, target][side].as_deref()) {
            Some(given) => vec![code_of(given).into()],
            None if side == 1 || self.marks_both_sides() => self.languages.keys().cloned().collect(),
            None => Vec::new(),
        }
    }

    /// Refuses languages that are misspelt, and if they are `required`, those that are missing.
    pub fn check_languages(&self, required: bool) -> Result<(), String> {
        let languages = &self.stored.languages;
        for (side, code) in [&languages.source, &languages.target].into_iter().enumerate() {
            if required || code.is_some() {
                self.first_id(side, languages)?;
            }
        }
        let prefix = languages.prefix.as_deref().unwrap_or_default();
        if languages.target.is_some() || target_code(prefix).is_some() {
            self.split_target_language(prefix, languages)?;
        }
        Ok(())
    }

    /// The id of the target's language, where a translation starts with it.
    pub fn target_language_id(&self, languages: &Languages) -> Option<u32> {
        self.first_id(1, languages).ok().flatten().filter(|_| self.marks_both_sides())
    }

    /// The `>>deu<<` that a Marian model's sources are given for the target's language, unless its prefix has one.
    pub fn target_language_tag(&self) -> Option<&str> {
        let prefix = self.stored.languages.prefix.as_deref().unwrap_or_default();
        let (id, _) = self
            .split_target_language(prefix, &self.stored.languages)
            .ok()
            .filter(|_| target_code(prefix).is_none())?;
        self.tokens[0][id? as usize].as_deref()
    }

    /// A Marian model with several target languages takes one as `>>deu<<`. Gives its id, and the rest of the `source`.
    pub(super) fn split_target_language<'a>(
        &self,
        source: &'a str,
        languages: &Languages,
    ) -> Result<(Option<u32>, &'a str), String> {
        if self.languages.is_empty() || self.stored.family != Some(Family::Marian) {
            return Ok(self.split_unchecked_language(0, source));
        }
        match (target_code(source), languages.target.as_deref()) {
            (Some((code, rest)), _) => Ok((Some(self.language_id(TARGET_LANG, Some(code))?), rest)),
            (None, None) if self.languages.len() == 1 => Ok((None, source)),
            (None, given) => Ok((Some(self.language_id(TARGET_LANG, given)?), source)),
        }
    }

    /// Where no language is called for, transformers still cuts a leading `>>deu<<` off a Marian model's text.
    pub(super) fn split_unchecked_language<'a>(&self, side: usize, text: &'a str) -> (Option<u32>, &'a str) {
        match target_code(text).filter(|_| self.stored.family == Some(Family::Marian)) {
            Some((code, rest)) => (self.id_of(side, &format!(">>{code}<<")).or(self.unknown_id(side)), rest),
            None => (None, text),
        }
    }

    fn language_id(&self, setting: Setting, code: Option<&str>) -> Result<u32, String> {
        let named = |codes: Vec<&String>| Vec::from_iter(codes.into_iter().take(CODES_NAMED).cloned()).join(", ");
        let mut codes = Vec::from_iter(self.languages.keys());
        let Some(code) = code else {
            return Err(format!(
                "the model has {} languages, so it needs {setting}, such as {}",
                codes.len(),
                named(codes)
            ));
        };
        if let Some(&id) = self.languages.get(code_of(code)) {
            return Ok(id);
        }
        let likeness = |known: &str| strsim::jaro_winkler(&code_of(code).to_lowercase(), &known.to_lowercase());
        codes.sort_by(|a, b| likeness(b).total_cmp(&likeness(a)));
        Err(format!("the model has no language {code:?}; for {setting}, the nearest are {}", named(codes)))
    }
}

/// A language's code, from its token: `de` for `__de__`, and `deu` for `>>deu<<`.
pub(super) fn code_of(token: &str) -> &str {
    let within = |start: &str, end: &str| token.strip_prefix(start)?.strip_suffix(end);
    within("__", "__").or(within(">>", "<<")).unwrap_or(token)
}

/// The code in a leading `>>deu<<`, and the rest.
pub(super) fn target_code(source: &str) -> Option<(&str, &str)> {
    source.trim_start().strip_prefix(">>")?.split_once("<<")
}
