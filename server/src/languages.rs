//! The languages that the server offers.

use std::collections::BTreeSet;

use lockstep_spec::Languages;
use lockstep_text::{LanguageTag, Side, Vocabulary, language_match};
use serde_json::{Value, json};

use crate::refusal::Refusal;

/// LibreTranslate's codes for languages of which NLLB has several varieties, or names only the standard one.
const VARIETIES: [(&str, &str); 13] = [
    ("ar", "arb_Arab"),
    ("az", "azj_Latn"),
    ("fa", "pes_Arab"),
    ("lv", "lvs_Latn"),
    ("mn", "khk_Cyrl"),
    ("ms", "zsm_Latn"),
    ("ne", "npi_Deva"),
    ("pb", "por_Latn"),
    ("sq", "als_Latn"),
    ("sw", "swh_Latn"),
    ("uz", "uzn_Latn"),
    ("zh", "zho_Hans"),
    ("zt", "zho_Hant"),
];

/// The model's own codes for each side. A side that has none accepts any.
pub struct Offer([Vec<String>; 2]);

impl Offer {
    pub fn new(vocabulary: &Vocabulary, given: &Languages) -> Self {
        Self(Side::BOTH.map(|side| match vocabulary.language_codes(side) {
            codes if codes.is_empty() => Vec::from_iter([&given.source, &given.target][side as usize].clone()),
            codes => codes,
        }))
    }

    pub fn names_both_sides(&self) -> bool {
        self.0.iter().all(|codes| !codes.is_empty())
    }

    /// The answer to `/languages`. Clients look a target up there too, so each has an entry.
    pub fn listing(&self) -> Value {
        let [sources, targets] = &self.0;
        let entry = |code: &String| {
            let name = LanguageTag::parse(code).and_then(|tag| tag.english_name()).unwrap_or(code);
            json!({ "code": code, "name": name, "targets": if sources.contains(code) { &targets[..] } else { &[] } })
        };
        let only_targets = BTreeSet::from_iter(targets.iter().filter(|code| !sources.contains(code)));
        sources.iter().chain(only_targets).map(entry).collect()
    }

    /// The model's own codes for those of a request, which may say `en` for `eng_Latn`.
    pub fn choose(&self, source: &str, target: &str) -> Result<Languages, Refusal> {
        if source == "auto" {
            return Err(Refusal::bad_request(
                "this server does not detect languages; give `source` a code from /languages",
            ));
        }
        Ok(Languages { source: self.code(0, source)?, target: self.code(1, target)?, prefix: None })
    }

    fn code(&self, side: usize, asked: &str) -> Result<Option<String>, Refusal> {
        let codes = &self.0[side];
        let variety = VARIETIES.iter().find(|&&(usual, own)| usual == asked && codes.iter().any(|code| code == own));
        let asked = variety.map_or(asked, |(_, own)| own);
        let ranks = Vec::from_iter(codes.iter().map(|code| language_match(asked, code)));
        let best = ranks.iter().flatten().max();
        let found =
            Vec::from_iter(codes.iter().zip(&ranks).filter(|(_, rank)| best.is_some() && rank.as_ref() == best));
        let asked = String::from_iter(asked.chars().take(40));
        let name = ["source", "target"][side];
        match found[..] {
            [] if codes.is_empty() => Ok(None),
            [] => Err(Refusal::bad_request(format!("{asked} is not supported as the `{name}`; see /languages"))),
            [(code, _)] => Ok(Some(code.clone())),
            [(first, _), (second, _), ..] => {
                Err(Refusal::bad_request(format!("{asked} may be {first} or {second}; give `{name}` one of those")))
            }
        }
    }
}
