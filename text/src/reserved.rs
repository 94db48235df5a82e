//! Reserved tokens, such as `<BT>`: those that are found in a line before it is cut into words.

use std::collections::HashSet;
use std::path::Path;

use serde_json::{Value, json};

use crate::vocabulary::is_byte_token;
use crate::{Error, Side, Vocabulary};

impl Vocabulary {
    /// In the order of their ids.
    pub fn reserved_tokens(&self) -> Vec<String> {
        let mut added = Vec::from_iter(self.tokenizer().into_iter().flat_map(|own| own.get_added_tokens_decoder()));
        added.sort_by_key(|(id, _)| *id);
        added.into_iter().filter(|(_, token)| !token.special).map(|(_, token)| token.content).collect()
    }

    pub(crate) fn reserved_ids(&self) -> HashSet<u32> {
        self.reserved_tokens().iter().filter_map(|token| self.own_id(token)).collect()
    }

    /// The one id that `token` is encoded as.
    pub fn reserved_id(&self, token: &str) -> Result<u32, Error> {
        if let Some(own) = self.pretrained() {
            return own.id_of(0, token).ok_or_else(|| Error::UnknownTag { tag: token.into() });
        }
        match self.encode(token, "", 0).as_deref() {
            Ok(&[id, _eos]) => Ok(id),
            _ => Err(Error::UnknownTag { tag: token.into() }),
        }
    }

    /// Also refuses a token that is one id only because it is unknown.
    pub fn check_reserved(&self, token: &str) -> Result<(), Error> {
        let id = self.reserved_id(token)?;
        if self.own_id(token) != Some(id) && self.unknown_id(Side::Source) == Some(id) {
            return Err(Error::UnknownTag { tag: token.into() });
        }
        Ok(())
    }

    /// Reserves those of `tokens` that have an id which their text is not encoded as, such as the ones marked special.
    /// The `tokenizer.json` then says so, and every reader of it gives that id.
    pub fn reserving(self, tokens: &[String]) -> Self {
        let reserved = self.reserved_tokens();
        let special = self.special_tokens();
        let others = tokens.iter().filter(|token| !reserved.contains(token) && !is_byte_token(token));
        let mut wanted = Vec::from_iter(others.filter_map(|token| Some((token, self.own_id(token)?))));
        wanted
            .retain(|&(token, id)| id != special.pad && id != special.eos && self.reserved_id(token).ok() != Some(id));
        if wanted.is_empty() {
            return self;
        }
        let mut settings: Value = serde_json::to_value(self.tokenizer()).expect("a tokenizer can be written as JSON");
        let added = settings["added_tokens"].as_array_mut().expect("a tokenizer writes its added tokens");
        for (token, id) in wanted {
            match added.iter_mut().find(|entry| entry["id"] == id) {
                Some(entry) => entry["special"] = false.into(),
                None => added.push(json!({
                    "id": id,
                    "content": token,
                    "single_word": false,
                    "lstrip": false,
                    "rstrip": false,
                    "normalized": false,
                    "special": false,
                })),
            }
        }
        // If the library takes no such token, `check_reserved` names it.
        Self::from_json(&settings.to_string(), Path::new("")).unwrap_or(self)
    }

    /// Whether this is `original`, at most with more of its tokens reserved.
    pub fn is_made_from(&self, original: Self) -> bool {
        self.same_as(&original.reserving(&self.reserved_tokens()))
    }

    fn own_id(&self, token: &str) -> Option<u32> {
        self.tokenizer()?.token_to_id(token)
    }
}

/// The tags that start a source, such as `<2de> ` or `>>deu<< `, and the rest of it.
pub fn split_tags(source: &str) -> (&str, &str) {
    let is_tag = |word: &&str| matches!(word.as_bytes(), [b'<', .., b'>', b' '] | [b'>', b'>', .., b'<', b'<', b' ']);
    source.split_at(source.split_inclusive(' ').take_while(is_tag).map(str::len).sum())
}
