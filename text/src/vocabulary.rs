//! Text to ids and back.

use std::path::Path;
use std::sync::Arc;

use lockstep_spec::{OwnTokenizer, SpecialTokens};
use serde_json::Value;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{Model, ModelWrapper, PreTokenizerWrapper, Tokenizer};

use crate::lines::BOM;
use crate::pretrained::Pretrained;
use crate::renumber::{SPECIAL_NAMES, special_first};
use crate::space::{is_space, trim};
use crate::subtokens::{Stored, Subtokens};
use crate::{Error, ids};

/// A model's own limit, known here so that a stray id is refused with its line.
pub(crate) const MAX_VOCABULARY_SIZE: usize = 1 << 20;

/// A tokenizer, or only a size when lines are ids already.
#[derive(Clone)]
pub struct Vocabulary {
    /// For each [`Side`], one more than the largest id.
    sizes: [usize; 2],
    special: SpecialTokens,
    pub(crate) kind: Kind,
    /// Goes before each source. A pretrained tokenizer keeps its own.
    pub(crate) prefix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Source,
    Target,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Source, Self::Target];
}

#[derive(Clone)]
pub(crate) enum Kind {
    Ids,
    Tokenizer(Box<Tokenizer>),
    Subtokens(Box<Subtokens>),
    Pretrained(Arc<Pretrained>),
}

impl Vocabulary {
    fn new(size: usize, kind: Kind) -> Self {
        Self { sizes: [size; 2], special: SpecialTokens::DEFAULT, kind, prefix: String::new() }
    }

    /// For lines that hold ids below `size`.
    pub fn ids(size: usize) -> Self {
        Self::new(size, Kind::Ids)
    }

    /// For lines that hold the ids of a model with these `sizes`.
    pub fn ids_of(sizes: [usize; 2], special: SpecialTokens) -> Self {
        Self { sizes, special, ..Self::ids(0) }
    }

    pub(crate) fn from_pretrained(pretrained: Pretrained) -> Self {
        let ids = Self::ids_of(pretrained.stored.sizes, pretrained.stored.special);
        Self { kind: Kind::Pretrained(pretrained.into()), ..ids }
    }

    /// Reads the contents of a `tokenizer.json`. `origin` names it in messages.
    pub fn from_json(json: &str, origin: &Path) -> Result<Self, Error> {
        let json = json.trim_start_matches(BOM);
        match serde_json::from_str(json) {
            Ok(OwnTokenizer::Ids { special, sizes }) if sizes.iter().all(|&size| size <= MAX_VOCABULARY_SIZE) => {
                return Ok(Self::ids_of(sizes, special));
            }
            Ok(OwnTokenizer::Pretrained(files)) if files.sizes.iter().all(|&size| size <= MAX_VOCABULARY_SIZE) => {
                let bad = |problem| Error::BadPretrained { path: origin.into(), problem };
                return Pretrained::new(files).map(Self::from_pretrained).map_err(bad);
            }
            _ => {}
        }
        let vocabulary = match serde_json::from_str(json) {
            Ok(Stored { model_garden_subtokens }) => Subtokens::new(model_garden_subtokens).map(Self::from_subtokens),
            Err(_) => parse(json).and_then(Self::from_tokenizer).map_err(|problem| problem.to_string()),
        };
        vocabulary.map_err(|problem| Error::BadTokenizer { path: origin.to_owned(), problem })
    }

    /// Reads the contents of a `tokenizer.json`, or of a Model Garden vocabulary.
    pub fn from_text(text: &str, origin: &Path) -> Result<Self, Error> {
        let text = text.trim_start_matches(BOM);
        if trim(text).starts_with('{') {
            return Self::from_json(text, origin);
        }
        let vocabulary = Subtokens::parse(text).map(Self::from_subtokens);
        vocabulary.map_err(|problem| Error::BadTokenizer { path: origin.to_owned(), problem })
    }

    /// A `tokenizer.json` with padding and EOS moved to their ids. `None` if they are there, or `text` is no such file.
    pub fn renumbered(text: &str) -> Option<String> {
        let mut settings = serde_json::from_str(text).ok()?;
        special_first(&mut settings).then(|| settings.to_string())
    }

    fn from_subtokens(subtokens: Subtokens) -> Self {
        Self::new(subtokens.size(), Kind::Subtokens(Box::new(subtokens)))
    }

    pub(crate) fn from_tokenizer(mut tokenizer: Tokenizer) -> tokenizers::Result<Self> {
        let SpecialTokens { pad, eos, .. } = SpecialTokens::DEFAULT;
        for (id, names) in [pad, eos].into_iter().zip(SPECIAL_NAMES) {
            let found = tokenizer.id_to_token(id);
            if !found.as_ref().is_some_and(|found| names.iter().any(|name| name.eq_ignore_ascii_case(found))) {
                let found = found.map_or("missing".to_owned(), |found| format!("`{found}`"));
                return Err(format!("id {id} is {found}, but must be {}", names.join(" or ")).into());
            }
        }
        // Ids may have gaps, and the embedding needs a row for the largest.
        let largest = tokenizer.get_vocab(true).into_values().max().unwrap_or(eos) as usize;
        if largest >= MAX_VOCABULARY_SIZE {
            return Err(format!("it has the id {largest}, but ids must be below {MAX_VOCABULARY_SIZE}").into());
        }
        // Despite its name, this treats "<EOS>" in a sentence as ordinary characters.
        tokenizer.set_encode_special_tokens(true);
        Ok(Self::new(largest + 1, Kind::Tokenizer(Box::new(tokenizer))))
    }

    /// The contents of `tokenizer.json`, the same for equal vocabularies. None for ids that a size describes.
    pub fn to_json(&self) -> Option<String> {
        let own = |tokenizer| Some(serde_json::to_string(&tokenizer).expect("it is plain data"));
        let Self { sizes, special, .. } = *self;
        match &self.kind {
            Kind::Ids if special == SpecialTokens::DEFAULT && sizes[0] == sizes[1] => None,
            Kind::Ids => own(OwnTokenizer::Ids { special, sizes }),
            Kind::Pretrained(pretrained) => own(OwnTokenizer::Pretrained(pretrained.stored.clone())),
            Kind::Tokenizer(tokenizer) => Some(tokenizer.to_string(true).expect("a tokenizer can be written as JSON")),
            Kind::Subtokens(subtokens) => Some(subtokens.to_json()),
        }
    }

    pub fn is_ids(&self) -> bool {
        matches!(self.kind, Kind::Ids)
    }

    pub(crate) fn tokenizer(&self) -> Option<&Tokenizer> {
        if let Kind::Tokenizer(tokenizer) = &self.kind { Some(tokenizer) } else { None }
    }

    /// The id of text that the tokenizer has no token for.
    pub fn unknown_id(&self, side: Side) -> Option<u32> {
        if let Kind::Pretrained(pretrained) = &self.kind {
            return pretrained.unknown_id(side as usize);
        }
        let model = self.tokenizer()?.get_model();
        match model {
            ModelWrapper::BPE(own) => model.token_to_id(own.unk_token.as_ref()?),
            ModelWrapper::WordPiece(own) => model.token_to_id(&own.unk_token),
            ModelWrapper::WordLevel(own) => model.token_to_id(&own.unk_token),
            // The library keeps this one private.
            ModelWrapper::Unigram(own) => Some(serde_json::to_value(own).ok()?["unk_id"].as_u64()? as u32),
        }
    }

    pub fn special_tokens(&self) -> SpecialTokens {
        self.special
    }

    /// One more than the largest id of either side.
    pub fn size(&self) -> usize {
        self.sizes[0].max(self.sizes[1])
    }

    pub fn sizes(&self) -> [usize; 2] {
        self.sizes
    }

    /// Compares contents, whatever the formatting of the files they came from.
    pub fn same_as(&self, other: &Self) -> bool {
        self.sizes == other.sizes && self.to_json() == other.to_json()
    }

    /// As [`Self::encode_side`], for a source.
    pub fn encode(&self, text: &str, file: &str, line: u64) -> Result<Vec<u32>, Error> {
        self.encode_side(Side::Source, text, file, line)
    }

    /// A line's ids, ending in EOS; none for a blank line. `file` and `line` are for messages.
    ///
    /// The line is trimmed, unless the tokenizer is a pretrained one, which has its own way with spaces.
    pub fn encode_side(&self, side: Side, text: &str, file: &str, line: u64) -> Result<Vec<u32>, Error> {
        match (&self.kind, trim(text)) {
            (_, "") => Ok(Vec::new()),
            (Kind::Pretrained(_), _) => self.encode_untrimmed(side, text, file, line),
            (_, text) if side == Side::Target || self.prefix.is_empty() => {
                self.encode_untrimmed(side, text, file, line)
            }
            (_, text) => self.encode_untrimmed(side, trim(&format!("{}{text}", self.prefix)), file, line),
        }
    }

    pub(crate) fn encode_untrimmed(&self, side: Side, text: &str, file: &str, line: u64) -> Result<Vec<u32>, Error> {
        let ids = match &self.kind {
            Kind::Ids => return ids::parse(text, self.sizes[side as usize], self.special, file, line),
            Kind::Pretrained(pretrained) => {
                let bad = |problem| Error::BadLine { file: file.into(), line, problem };
                return pretrained.encode(side as usize, text, &pretrained.stored.languages).map_err(bad);
            }
            Kind::Tokenizer(tokenizer) => {
                tokenize(tokenizer, self.special, text).map_err(|problem| problem.to_string())
            }
            Kind::Subtokens(subtokens) => subtokens.encode(text).map(|ids| [ids, vec![self.special.eos]].concat()),
        };
        ids.map_err(|problem| Error::Untokenizable { file: file.to_owned(), line, problem })
    }

    /// One trimmed line, without EOS, padding, LF or CR. When lines are ids, a lone EOS prints as `1`.
    pub fn decode(&self, ids: &[u32]) -> String {
        let text = match &self.kind {
            Kind::Ids => return ids::print(ids, self.special.eos),
            Kind::Tokenizer(tokenizer) => detokenize(tokenizer, self.special, ids),
            Kind::Subtokens(subtokens) => subtokens.decode(ids),
            Kind::Pretrained(pretrained) if pretrained.keeps_margins() => {
                return pretrained.decode(ids).replace(['\n', '\r'], " ");
            }
            Kind::Pretrained(pretrained) => pretrained.decode(ids),
        };
        // A leading BOM would be gone once the line is read back from a file, and the score would change.
        let text = text.trim_start_matches(|character| is_space(character) || BOM.contains(character));
        trim(text).replace(['\n', '\r'], " ")
    }

    /// At least the bytes in the longest token, if this tokenizer cuts a line at its spaces as a learnt one does.
    pub(crate) fn longest_token_if_cut_at_spaces(&self) -> Option<usize> {
        let tokenizer = self.tokenizer()?;
        let ModelWrapper::BPE(model) = tokenizer.get_model() else { return None };
        let cuts_at_spaces = match tokenizer.get_pre_tokenizer()? {
            PreTokenizerWrapper::ByteLevel(splitter) => splitter.add_prefix_space && splitter.use_regex,
            PreTokenizerWrapper::Metaspace(splitter) => {
                *splitter == Metaspace::new(' ', PrependScheme::First, true) && model.byte_fallback
            }
            _ => false,
        };
        let plain = cuts_at_spaces
            && tokenizer.get_normalizer().is_none()
            && tokenizer
                .get_added_tokens_decoder()
                .values()
                .all(|token| !token.lstrip && !token.rstrip || token.special);
        // No token stands for more bytes than its name has.
        plain.then(|| tokenizer.get_vocab(true).keys().map(|token| token.len()).max())?
    }
}

/// The tokens that spell the characters beyond ASCII under byte fallback.
pub(crate) fn byte_tokens() -> impl Iterator<Item = String> {
    (0x80..=u8::MAX).map(|byte| format!("<{byte:#04X}>"))
}

/// Whether byte fallback decodes `token` as a byte.
pub(crate) fn is_byte_token(token: &str) -> bool {
    let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    digits.is_some_and(|digits| digits.len() == 2 && u8::from_str_radix(digits, 16).is_ok())
}

/// Loads a tokenizer without the settings that would pad a sentence, cut it, or split it at random.
pub(crate) fn parse(json: &str) -> tokenizers::Result<Tokenizer> {
    let mut settings: Value = serde_json::from_str(json)?;
    for unwanted in ["/padding", "/truncation", "/model/dropout"] {
        if let Some(setting) = settings.pointer_mut(unwanted) {
            *setting = Value::Null;
        }
    }
    // The library panics on some malformed files.
    crate::panics::caught(|| settings.to_string().parse()).unwrap_or_else(|| Err("its parts do not fit".into()))
}

fn is_text(special: SpecialTokens, id: u32) -> bool {
    id != special.pad && id != special.eos
}

pub(crate) fn detokenize(tokenizer: &Tokenizer, special: SpecialTokens, ids: &[u32]) -> String {
    let ids: Vec<u32> = ids.iter().copied().filter(|&id| is_text(special, id)).collect();
    // Some decoders cannot take an empty list.
    if ids.is_empty() {
        return String::new();
    }
    // Should a foreign decoder fail, its tokens are still a better translation than nothing.
    tokenizer
        .decode(&ids, false)
        .unwrap_or_else(|_| ids.iter().filter_map(|&id| tokenizer.id_to_token(id)).collect::<Vec<_>>().join(" "))
}

pub(crate) fn tokenize(tokenizer: &Tokenizer, special: SpecialTokens, text: &str) -> tokenizers::Result<Vec<u32>> {
    let encoding = tokenizer.encode_fast(text, false)?;
    let mut ids = Vec::with_capacity(encoding.len() + 1);
    for &id in encoding.get_ids() {
        if is_text(special, id) {
            ids.push(id);
            continue;
        }
        // A foreign tokenizer found the name of padding or EOS in the text: spell it out.
        for character in tokenizer.id_to_token(id).unwrap_or_default().chars() {
            let tokens = tokenizer.get_model().tokenize(&character.to_string())?;
            ids.extend(tokens.iter().map(|token| token.id).filter(|&id| is_text(special, id)));
        }
    }
    ids.push(special.eos);
    Ok(ids)
}
