//! Which of a record's named fields is the source, and which the target.

use lockstep_spec::setting::{COLUMNS, SOURCE_LANG, TARGET_LANG};

use crate::Error;
use crate::language::{LanguageTag, language_match, lowercase_words};

const NAMES_SHOWN: usize = 20;
const SHOWN_CHARACTERS: usize = 40;
/// A longer text is no field's name.
const LONGEST_NAME_BYTES: usize = 256;

/// Words that say nothing of a field, as in `source_text` or `translation.en`.
const FILLERS: [&str; 5] = ["text", "sentence", "segment", "string", "translation"];
/// Beside a reference, these name a system's output, and elsewhere the target.
const OUTPUTS: [&str; 3] = ["output", "translated", "translation"];
/// Fields that describe a reference, beside its text.
const METADATA: [&str; 6] = ["id", "lang", "language", "name", "translator", "url"];
/// Indonesian and Norwegian, but more often the records' numbers.
const NUMBERINGS: [&str; 2] = ["id", "no"];

/// What the user says of the sides.
#[derive(Clone, Debug, Default)]
pub struct SideChoice {
    /// Names, language tags, dotted paths or numbers from 1. They win over the languages.
    pub columns: Option<[String; 2]>,
    pub languages: [Option<String>; 2],
    /// In place of `columns`, those of each of several files. See [`Self::of_file`].
    pub columns_by_file: Vec<[String; 2]>,
}

/// What a text is to a test set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Source,
    Reference,
    /// A system's output.
    Translation,
}

/// What a field's name says of it.
#[derive(Default, PartialEq)]
struct Meaning {
    role: Option<Role>,
    /// It is one of perhaps several references, and not the one target.
    is_numbered: bool,
    language: Option<LanguageTag>,
}

impl Meaning {
    fn of(name: &str) -> Self {
        if name.len() > LONGEST_NAME_BYTES {
            return Self::default();
        }
        let whole = Self::of_words(lowercase_words(name));
        // As `German (Germany)`.
        match name.split_once('(') {
            Some((before, _)) if whole == Self::default() && name.ends_with(')') => {
                Self { language: Self::of_words(lowercase_words(before)).language, ..whole }
            }
            _ => whole,
        }
    }

    fn of_words(mut words: Vec<String>) -> Self {
        if words == ["translation"] {
            return Self { role: Some(Role::Reference), ..Self::default() };
        }
        words.retain(|word| !FILLERS.contains(&word.strip_suffix('s').unwrap_or(word)));
        let Some((first, rest)) = words.split_first() else { return Self::default() };
        let role = match first.as_str() {
            "source" | "src" | "original" | "input" => Role::Source,
            "target" | "tgt" | "trg" | "translated" | "output" => Role::Reference,
            "hypothesis" | "hypotheses" | "hyp" | "mt" | "prediction" => {
                return Self { role: Some(Role::Translation), ..Self::default() };
            }
            _ if is_reference(first) && !rest.last().is_some_and(|last| METADATA.contains(&last.as_str())) => {
                return Self { role: Some(Role::Reference), is_numbered: true, language: None };
            }
            _ => return Self { language: LanguageTag::of_words(&words), ..Self::default() },
        };
        match LanguageTag::of_words(rest).filter(|_| rest != ["id"]) {
            None if !rest.is_empty() => Self::default(),
            language => Self { role: Some(role), is_numbered: false, language },
        }
    }

    /// Nearly any three letters are some language's code.
    fn has_common_language(&self) -> bool {
        self.language.as_ref().is_some_and(LanguageTag::has_two_letter_code)
    }
}

/// As `ref`, `refs`, `refA` or `reference2`.
fn is_reference(word: &str) -> bool {
    let rest = word.strip_prefix("reference").or(word.strip_prefix("ref"));
    rest.is_some_and(|rest| rest.len() <= 1 || rest.bytes().all(|byte| byte.is_ascii_digit()))
}

/// `It`, `So soon?` and `No way` start as language tags do.
fn is_sentence(name: &str, meaning: &Meaning) -> bool {
    let first = name.split_whitespace().next().unwrap_or_default();
    let is_word = first.len() <= 3 && first != first.to_lowercase() && first != first.to_uppercase();
    name.ends_with(['.', '?', '!']) || is_word && meaning.role.is_none()
}

pub(super) fn is_further_reference(name: &str) -> bool {
    Meaning::of(name).is_numbered
}

/// The fields that hold a record's text, by their indices.
pub(super) struct Sides {
    pub source: usize,
    pub targets: Vec<usize>,
    /// Fields named as references count too.
    pub takes_all_references: bool,
}

/// The fields of a file's records. One that cannot hold a side has an empty name.
pub(super) struct Fields<'a> {
    names: &'a [String],
    meanings: Vec<Meaning>,
}

impl<'a> Fields<'a> {
    pub fn new(names: &'a [String]) -> Self {
        let mut meanings = Vec::from_iter(names.iter().map(|name| Meaning::of(name)));
        if meanings.iter().any(|meaning| meaning.is_numbered) {
            let is_output = |name: &str| lowercase_words(name).first().is_some_and(|it| OUTPUTS.contains(&it.as_str()));
            for (_, meaning) in names.iter().zip(&mut meanings).filter(|(name, _)| is_output(name)) {
                meaning.role = meaning.role.map(|_| Role::Translation);
            }
        }
        Self { names, meanings }
    }

    /// `is_ordered` says that of two fields, the first is the source. `None` if the sides are missing or ambiguous.
    pub fn sides(&self, choice: &SideChoice, is_ordered: bool) -> Option<Sides> {
        let [source, target] = match &choice.columns {
            Some([source, target]) => [self.column(source)?, self.column(target)?],
            None => self.unasked_sides(&choice.languages, is_ordered)?,
        };
        (source != target).then(|| self.with_references(source, target, choice))
    }

    /// For a file that may hold `role` alone, which is given as the targets.
    pub fn one_side(&self, choice: &SideChoice, role: Role) -> Option<Sides> {
        let side = usize::from(role != Role::Source);
        let system = self.with_role(role).filter(|_| role == Role::Translation);
        let asked = choice.columns.as_ref().map(|columns| &columns[side]).or(choice.languages[side].as_ref());
        let found = system.or_else(|| self.column(asked?));
        let found = found.or_else(|| self.with_role([Role::Source, Role::Reference][side]));
        let found = found.or_else(|| only(self.indices()))?;
        Some(match role {
            Role::Reference => self.with_references(found, found, choice),
            Role::Source | Role::Translation => {
                Sides { source: found, targets: vec![found], takes_all_references: false }
            }
        })
    }

    /// Whether the user has named one of these fields.
    pub fn has_asked(&self, choice: &SideChoice) -> bool {
        let asked = choice.columns.clone().map_or(choice.languages.clone(), |columns| columns.map(Some));
        asked.iter().flatten().any(|asked| asked.parse::<usize>().is_err() && self.column(asked).is_some())
    }

    /// The fields that show these names to be a header, if any do.
    pub fn header_cells(&self, choice: &SideChoice, is_first_row: bool) -> Vec<usize> {
        let asked = choice.columns.iter().flatten().chain(choice.languages.iter().flatten());
        let asked = Vec::from_iter(asked.filter(|asked| asked.parse::<usize>().is_err()));
        let is_asked = |index: usize| asked.iter().any(|asked| language_match(asked, &self.names[index]).is_some());
        let is_name = |&index: &usize| {
            let meaning = &self.meanings[index];
            let is_usual = meaning.role.is_some() || meaning.has_common_language();
            is_usual && !is_sentence(&self.names[index], meaning) || is_asked(index)
        };
        let cells = Vec::from_iter(self.indices().filter(is_name));
        // Beside `English`, an unknown word is more likely a column's name than its translation.
        let suffices = |&index: &usize| {
            choice.columns.iter().flatten().any(|asked| asked.eq_ignore_ascii_case(&self.names[index]))
                || is_first_row && is_asked(index) && !is_sentence(&self.names[index], &self.meanings[index])
        };
        let differ = cells.iter().any(|&index| self.meanings[index] != self.meanings[cells[0]]);
        if differ || cells.iter().any(suffices) { cells } else { Vec::new() }
    }

    fn with_references(&self, source: usize, target: usize, choice: &SideChoice) -> Sides {
        let is_named = choice.columns.as_ref().is_some_and(|[_, asked]| {
            asked.eq_ignore_ascii_case(&self.names[target]) || asked.parse::<usize>().is_ok()
        });
        let takes_all_references = self.meanings[target].role == Some(Role::Reference) && !is_named;
        let is_further = |&index: &usize| index != source && index != target && self.meanings[index].is_numbered;
        let further = self.indices().filter(is_further).filter(|_| takes_all_references);
        Sides { source, targets: [target].into_iter().chain(further).collect(), takes_all_references }
    }

    fn unasked_sides(&self, languages: &[Option<String>; 2], is_ordered: bool) -> Option<[usize; 2]> {
        let mut candidates = Vec::from_iter(self.indices().filter(|&index| self.meanings[index].has_common_language()));
        let has_spare_language = candidates.len() > 2;
        candidates.retain(|&index| !(self.is_numbering(index) || has_spare_language && self.may_number(index)));
        if candidates.len() < 2 {
            candidates = self.indices().filter(|&index| !self.is_numbering(index)).collect();
        }

        let in_language = languages.each_ref().map(|language| self.in_language(language.as_ref()?));
        // Only the user can tell Indonesian from the records' numbers.
        if in_language.iter().flatten().any(|&index| self.is_numbering(index)) {
            return None;
        }
        let find = |side: usize| in_language[side].or_else(|| self.with_role([Role::Source, Role::Reference][side]));
        let other_than = |found: usize| only(candidates.iter().copied().filter(|&index| index != found));
        let sides = match (find(0), find(1), &candidates[..]) {
            (Some(source), Some(target), _) => [source, target],
            (Some(source), None, _) => [source, other_than(source)?],
            (None, Some(target), _) => [other_than(target)?, target],
            (None, None, &[source, target]) if is_ordered => [source, target],
            (None, None, _) => return None,
        };
        let contradicts = |side: usize| match &languages[side] {
            Some(asked) => {
                self.meanings[sides[side]].has_common_language() && self.in_language(asked) != Some(sides[side])
            }
            None => false,
        };
        (!contradicts(0) && !contradicts(1)).then_some(sides)
    }

    fn column(&self, asked: &str) -> Option<usize> {
        let asked_lower = asked.to_lowercase();
        let named = |is_it: &dyn Fn(&str) -> bool| {
            Vec::from_iter(self.indices().filter(|&index| is_it(&self.names[index].to_lowercase())))
        };
        let same = named(&|name| name == asked_lower);
        if same.iter().any(|&index| !self.is_numbering(index)) {
            return only(same.into_iter().filter(|&index| !self.is_numbering(index)));
        }
        if let Ok(number) = asked.parse::<usize>() {
            return number.checked_sub(1).filter(|&index| index < self.names.len());
        }
        let is_list = |name: &str| name.strip_prefix(&asked_lower) == Some(".1");
        let is_within = |name: &str| name.strip_suffix(&asked_lower).is_some_and(|path| path.ends_with('.'));
        only(named(&is_list)).or(only(named(&is_within))).or(self.in_language(asked))
    }

    fn in_language(&self, asked: &str) -> Option<usize> {
        let tag = LanguageTag::parse(asked);
        let rank = |index: usize| {
            let within_name = tag.as_ref().zip(self.meanings[index].language.as_ref());
            let within_name = within_name.and_then(|(tag, own)| tag.is_compatible(own).then_some(u8::from(tag == own)));
            language_match(asked, &self.names[index]).or(within_name)
        };
        let rank = |index: usize| Some((!self.is_numbering(index), rank(index)?));
        let best = self.indices().filter_map(rank).max()?;
        only(self.indices().filter(|&index| rank(index) == Some(best)))
    }

    /// The one field of that role, or the first of several that are numbered.
    fn with_role(&self, role: Role) -> Option<usize> {
        let all = || self.indices().filter(move |&index| self.meanings[index].role == Some(role));
        let unnumbered = Vec::from_iter(all().filter(|&index| !self.meanings[index].is_numbered));
        if unnumbered.is_empty() || role == Role::Translation { all().next() } else { only(unnumbered) }
    }

    fn may_number(&self, index: usize) -> bool {
        NUMBERINGS.contains(&self.names[index].trim_end_matches('.').to_lowercase().as_str())
    }

    /// Records' numbers come first, or stand outside the group that holds the texts.
    fn is_numbering(&self, index: usize) -> bool {
        self.may_number(index)
            && self.indices().count() > 2
            && (self.indices().next() == Some(index) || self.names.iter().any(|name| name.contains('.')))
    }

    fn indices(&self) -> impl Iterator<Item = usize> {
        (0..self.names.len()).filter(|&index| !self.names[index].is_empty())
    }
}

impl SideChoice {
    pub fn of_file(&self, index: usize) -> Self {
        Self { columns: self.columns_by_file.get(index).or(self.columns.as_ref()).cloned(), ..self.clone() }
    }

    /// For a format that tells its sides only by their languages.
    pub(super) fn asked_languages(&self) -> [Option<String>; 2] {
        let is_language = |column: &String| Meaning::of(column).role.is_none() && LanguageTag::parse(column).is_some();
        match &self.columns {
            Some(columns) if columns.iter().all(is_language) => columns.clone().map(Some),
            _ => self.languages.clone(),
        }
    }

    /// Whether a format that has its own source and target is to be read the other way round.
    pub(super) fn reverses(&self) -> bool {
        let is = |column: &str, number, role| column == number || Meaning::of(column).role == Some(role);
        let is_reversed =
            |[first, second]: &[String; 2]| is(first, "2", Role::Reference) && is(second, "1", Role::Source);
        self.asked_languages() == [None, None] && self.columns.as_ref().is_some_and(is_reversed)
    }

    /// The refusal of a `file` that has these `names`, which are of a `kind` such as "columns".
    pub(super) fn unclear(&self, file: &str, kind: &str, names: impl IntoIterator<Item = impl AsRef<str>>) -> Error {
        let names = Vec::from_iter(names.into_iter().take(NAMES_SHOWN + 1).map(|name| excerpt(name.as_ref())));
        let more = if names.len() > NAMES_SHOWN { " and more" } else { "" };
        let asked = match (&self.columns, &self.languages) {
            (Some([source, target]), _) => format!(" as {source} and {target}"),
            (None, [None, None]) => String::new(),
            (None, languages) => {
                format!(" by {}", Vec::from_iter(languages.iter().flatten().map(String::as_str)).join(" and "))
            }
        };
        Error::BadFile(format!(
            "{file} has the {kind} {}{more}, so its source and target cannot be told{asked}; name them with {SOURCE_LANG} \
             and {TARGET_LANG}, or with {COLUMNS} SOURCE TARGET",
            names[..names.len().min(NAMES_SHOWN)].join(", ")
        ))
    }
}

fn excerpt(text: &str) -> String {
    match text.char_indices().nth(SHOWN_CHARACTERS) {
        Some((end, _)) => format!("`{}...`", &text[..end]),
        None => format!("`{text}`"),
    }
}

fn only(indices: impl IntoIterator<Item = usize>) -> Option<usize> {
    let mut indices = indices.into_iter();
    indices.next().filter(|_| indices.next().is_none())
}
