//! The tokenizers of pretrained models, which keep their own ids and may have a vocabulary for each side.

mod languages;
mod tables;
mod write_back;

use std::collections::BTreeMap;

use lockstep_spec::{Family, FileBytes, Languages, SpecialTokens, TokenizerFiles};
use regex::Regex;

use crate::learn::longest_of;
use crate::sentencepiece::SPACE;
use crate::vocabulary::{detokenize, tokenize};
use languages::{code_of, target_code};
use tables::{Cutter, Files, LONE_MODEL, Table};

/// What transformers' `clean_up_tokenization_spaces` takes the spaces out of.
const CLEANED_UP: [&str; 10] = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];
const UNKNOWN: &str = "<unk>";

pub(crate) struct Pretrained {
    pub stored: TokenizerFiles,
    tables: [Table; 2],
    /// For each side, the token of each id.
    pub tokens: [Vec<Option<String>>; 2],
    /// Finds the added tokens that text may hold.
    reserved: Regex,
    /// The id of each code.
    languages: BTreeMap<String, u32>,
    cleans_up: bool,
}

impl Pretrained {
    /// A SentencePiece model as the vocabulary of a new run, with padding and EOS before its pieces.
    pub fn lone(model: Vec<u8>) -> Result<Self, String> {
        let mut stored = TokenizerFiles {
            family: None,
            special: SpecialTokens::DEFAULT,
            sizes: [0; 2],
            languages: Languages::default(),
            added_tokens: Vec::new(),
            files: [(LONE_MODEL.into(), FileBytes(model))].into(),
        };
        stored.sizes = Files(&stored).tables()?.map(|table| table.next_id() as usize);
        Self::new(stored)
    }

    /// Its sizes grow to hold the added tokens. The error is a phrase about the tokenizer.
    pub fn new(mut stored: TokenizerFiles) -> Result<Self, String> {
        let files = Files(&stored);
        let mut tables = files.tables()?;
        let cleans_up = files.settings("tokenizer_config.json")?.clean_up_tokenization_spaces == Some(true);
        // Every id of the cutter must have a row. An added or special token without one, such as `<mask>`, is left out.
        for (table, size) in tables.iter_mut().zip(stored.sizes) {
            let is_cut_out = |token: &String| !table.added.contains_key(token) && !table.special.contains(token);
            let beyond = table.ids.iter().find(|&(token, &id)| id as usize >= size && is_cut_out(token));
            if let Some((token, id)) = beyond {
                return Err(format!("it has {token:?} as id {id}, but the model has only {size} tokens"));
            }
            table.ids.retain(|_, id| (*id as usize) < size);
            table.added.retain(|_, id| (*id as usize) < size);
        }
        let first_added = tables.iter().map(Table::next_id).fold(0, u32::max);
        for (id, token) in (first_added..).zip(&stored.added_tokens) {
            tables.iter_mut().for_each(|table| table.add(token, id));
            stored.sizes = stored.sizes.map(|size| size.max(id as usize + 1));
        }

        let source = &tables[0];
        let is_language = |token: &&String| match stored.family {
            Some(Family::Marian) => target_code(token).is_some_and(|(_, rest)| rest.is_empty()),
            Some(Family::M2m100 | Family::Mbart) => source.added.contains_key(*token) && looks_like_language(token),
            _ => false,
        };
        let language_tokens = Vec::from_iter(source.ids.keys().filter(is_language).cloned());
        let languages = language_tokens.iter().map(|token| (code_of(token).into(), source.ids[token])).collect();
        let is_text = |token: &&String| !source.special.contains(*token) || token.starts_with("<extra_id_");
        let reserved = source.added.keys().filter(is_text).filter(|token| !is_language(token));
        let reserved = longest_of(&Vec::from_iter(reserved.cloned())).map_err(|error| error.to_string())?;
        tables[1].special.extend(language_tokens);

        let tokens = [0, 1].map(|side| {
            let mut tokens = vec![None; stored.sizes[side]];
            // In order, so that of two tokens with one id the same always wins.
            for (token, &id) in BTreeMap::from_iter(&tables[side].ids) {
                tokens[id as usize] = Some(token.clone());
            }
            tokens
        });
        Ok(Self { stored, tables, tokens, reserved, languages, cleans_up })
    }

    pub fn id_of(&self, side: usize, token: &str) -> Option<u32> {
        self.tables[side].ids.get(token).copied()
    }

    pub fn unknown_id(&self, side: usize) -> Option<u32> {
        match &self.tables[side].cutter {
            Cutter::SentencePiece(model) => {
                self.id_of(side, UNKNOWN).or_else(|| self.id_of(side, model.unknown_piece.as_ref()?))
            }
            Cutter::Library(_) => self.id_of(side, UNKNOWN).filter(|_| self.stored.family != Some(Family::Pegasus)),
        }
    }

    /// With the prefix, the language and EOS.
    pub fn encode(&self, side: usize, text: &str, languages: &Languages) -> Result<Vec<u32>, String> {
        let mut ids = Vec::from_iter(self.first_id(side, languages)?);
        let prefix = languages.prefix.as_deref().filter(|_| side == 0).unwrap_or_default();
        let prefixed = format!("{prefix}{text}");
        let (language, text) = if side == 0 {
            self.split_target_language(&prefixed, languages)?
        } else {
            self.split_unchecked_language(side, text)
        };
        ids.extend(language);
        let mut plain_start = 0;
        for found in self.reserved.find_iter(text) {
            if let Some(id) = self.id_of(side, found.as_str()) {
                let plain = &text[plain_start..found.start()];
                self.encode_plain(side, plain, &mut ids)?;
                if self.spells_space_before_added() && plain.ends_with(' ') {
                    ids.extend(self.id_of(side, &SPACE.to_string()));
                }
                ids.push(id);
                plain_start = found.end();
            }
        }
        self.encode_plain(side, &text[plain_start..], &mut ids)?;
        ids.push(self.stored.special.eos);
        Ok(ids)
    }

    /// SentencePiece drops a space before an added token, but transformers gives NLLB and mBART a piece for it.
    fn spells_space_before_added(&self) -> bool {
        self.marks_both_sides() && self.keeps_margins() && matches!(self.tables[0].cutter, Cutter::SentencePiece(_))
    }

    fn encode_plain(&self, side: usize, text: &str, ids: &mut Vec<u32>) -> Result<(), String> {
        let SpecialTokens { pad, eos, .. } = self.stored.special;
        match &self.tables[side].cutter {
            Cutter::Library(tokenizer) => {
                let own = tokenize(tokenizer, self.stored.special, text).map_err(|problem| problem.to_string())?;
                ids.extend(own.into_iter().filter(|&id| id != eos && (id as usize) < self.stored.sizes[side]));
            }
            Cutter::SentencePiece(model) => {
                let unknown = self.unknown_id(side).ok_or("it has no token for unknown text")?;
                let of_text = |id: &u32| *id != pad && *id != eos;
                model.cut(text, |piece| ids.push(self.id_of(side, &piece).filter(of_text).unwrap_or(unknown)));
            }
        }
        Ok(())
    }

    /// The target's text, without special tokens or languages.
    pub fn decode(&self, ids: &[u32]) -> String {
        let table = &self.tables[1];
        let known = ids.iter().filter_map(|&id| Some((id, self.tokens[1].get(id as usize)?.as_ref()?)));
        let shown = Vec::from_iter(known.filter(|(_, token)| !table.special.contains(*token)));
        let mut text = match &table.cutter {
            Cutter::SentencePiece(model) => {
                let bytes = shown.iter().flat_map(|(_, token)| match byte_of(token).filter(|_| model.byte_fallback) {
                    Some(byte) => vec![byte],
                    None => token.replace(SPACE, " ").into_bytes(),
                });
                let text = String::from_utf8_lossy(&Vec::from_iter(bytes)).into_owned();
                text.strip_prefix(' ').map(String::from).unwrap_or(text)
            }
            Cutter::Library(tokenizer) => {
                let is_own = |(id, _): &(u32, &String)| tokenizer.id_to_token(*id).is_some();
                let decode = |run: &[(u32, &String)]| match is_own(&run[0]) {
                    true => detokenize(tokenizer, self.stored.special, &Vec::from_iter(run.iter().map(|(id, _)| *id))),
                    false => run.iter().map(|(_, token)| token.as_str()).collect(),
                };
                shown.chunk_by(|a, b| is_own(a) == is_own(b)).map(decode).collect()
            }
        };
        for spaced in CLEANED_UP.iter().filter(|_| self.cleans_up) {
            text = text.replace(spaced, spaced.trim());
        }
        text
    }

    /// Whether decoding leaves the spaces at the ends of a line, as transformers does in some families.
    pub fn keeps_margins(&self) -> bool {
        match self.stored.family {
            Some(Family::M2m100) => !self.stored.files.contains_key("vocab.json"),
            Some(Family::Mbart | Family::Bart | Family::T5 | Family::Mt5) => true,
            Some(Family::Marian | Family::Pegasus) | None => false,
        }
    }
}

/// As `__de__`, `de_DE` or `deu_Latn`.
fn looks_like_language(token: &str) -> bool {
    token.contains('_') && token.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

fn byte_of(token: &str) -> Option<u8> {
    u8::from_str_radix(token.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}
