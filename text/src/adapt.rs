//! Fitting an existing vocabulary to a task: its languages, its prefix and further tokens.

use std::collections::BTreeMap;

use lockstep_spec::setting::ADD_TOKENS;
use lockstep_spec::{Languages, TokenizerFiles};
use tokenizers::AddedToken;

use crate::pretrained::Pretrained;
use crate::vocabulary::Kind;
use crate::{Error, Side, Vocabulary};

impl Vocabulary {
    /// `languages` win over those that it has. A vocabulary with no languages accepts any.
    pub fn with_languages(mut self, languages: &Languages) -> Result<Self, Error> {
        let Some(own) = self.pretrained() else {
            self.prefix = languages.prefix.clone().unwrap_or(self.prefix);
            return Ok(self);
        };
        let languages = languages.over(&own.stored.languages);
        if languages == own.stored.languages {
            return Ok(self);
        }
        Self::remade(TokenizerFiles { languages, ..own.stored.clone() })
    }

    /// Refuses a vocabulary that cannot encode without being told its languages.
    pub fn require_languages(&self) -> Result<(), Error> {
        self.pretrained().map_or(Ok(()), |own| own.check_languages(true)).map_err(Error::Adapting)
    }

    /// Gives those of `tokens` that it lacks the next ids.
    pub fn with_added_tokens(self, tokens: &[String]) -> Result<Self, Error> {
        if tokens.is_empty() {
            return Ok(self);
        }
        match self.kind {
            Kind::Pretrained(ref own) => {
                let mut files = own.stored.clone();
                for token in tokens {
                    match Side::BOTH.map(|side| own.id_of(side as usize, token).is_some()) {
                        [false, false] if !files.added_tokens.contains(token) => files.added_tokens.push(token.clone()),
                        [source, target] if source != target => {
                            return Err(Error::Adapting(format!(
                                "one of the model's two vocabularies has {token:?} already; leave it out of {ADD_TOKENS}"
                            )));
                        }
                        _ => {}
                    }
                }
                Self::remade(files)
            }
            Kind::Tokenizer(mut tokenizer) => {
                let missing = Vec::from_iter(tokens.iter().filter(|token| tokenizer.token_to_id(token).is_none()));
                let added =
                    tokenizer.add_tokens(missing.into_iter().map(|token| AddedToken::from(token.as_str(), false)));
                added
                    .and_then(|_| Self::from_tokenizer(*tokenizer))
                    .map_err(|problem| Error::Adapting(problem.to_string()))
            }
            Kind::Ids | Kind::Subtokens(_) => Err(Error::Adapting(format!(
                "{ADD_TOKENS} needs a model with a tokenizer.json or a SentencePiece model"
            ))),
        }
    }

    /// The id that every translation starts with, in a model that marks its target's language so.
    pub fn target_language_id(&self) -> Option<u32> {
        self.target_language_id_in(&Languages::default())
    }

    /// As [`Self::target_language_id`], with `languages` over its own.
    pub fn target_language_id_in(&self, languages: &Languages) -> Option<u32> {
        let own = self.pretrained()?;
        own.target_language_id(&languages.over(&own.stored.languages))
    }

    /// As [`Self::encode`] after [`Self::with_languages`], but without remaking the tokenizer.
    pub fn encode_in(&self, languages: &Languages, text: &str, file: &str, line: u64) -> Result<Vec<u32>, Error> {
        let Some(own) = self.pretrained() else { return self.encode(text, file, line) };
        let ids = own.encode(0, text, &languages.over(&own.stored.languages));
        ids.map_err(|problem| Error::BadLine { file: file.into(), line, problem })
    }

    /// The codes among which the language of `side` can be chosen, if it knows of any.
    pub fn language_codes(&self, side: Side) -> Vec<String> {
        self.pretrained().map(|own| own.language_codes(side as usize)).unwrap_or_default()
    }

    /// Whether it came with a Hugging Face model.
    pub fn is_imported(&self) -> bool {
        self.pretrained().is_some_and(|own| own.stored.family.is_some())
    }

    /// Whether [`Self::to_json`] keeps the prefix and the languages.
    pub fn remembers_languages(&self) -> bool {
        self.pretrained().is_some()
    }

    /// What goes before each source.
    pub fn prefix(&self) -> &str {
        self.pretrained().map_or(&self.prefix, |own| own.stored.languages.prefix.as_deref().unwrap_or_default())
    }

    /// What a caller of another framework must put before each source.
    pub fn prefix_with_language(&self) -> String {
        let tag = self.pretrained().and_then(Pretrained::target_language_tag);
        tag.map(|tag| format!("{tag} ")).unwrap_or_default() + self.prefix()
    }

    /// A pretrained tokenizer's files, by name.
    pub fn pretrained_files(&self) -> Option<BTreeMap<String, Vec<u8>>> {
        Some(self.pretrained()?.files())
    }

    /// A pretrained tokenizer's token for each id that has one.
    pub fn pretrained_tokens(&self, side: Side) -> Option<&[Option<String>]> {
        Some(&self.pretrained()?.tokens[side as usize])
    }

    pub(crate) fn pretrained(&self) -> Option<&Pretrained> {
        if let Kind::Pretrained(own) = &self.kind { Some(own) } else { None }
    }

    fn remade(files: TokenizerFiles) -> Result<Self, Error> {
        let remade = Pretrained::new(files).and_then(|own| own.check_languages(false).map(|()| own));
        remade.map(Self::from_pretrained).map_err(Error::Adapting)
    }
}
