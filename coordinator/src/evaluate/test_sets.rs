//! Test sets: their files, their names and their text.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use lockstep_checkpoint::{Score, ScoreSettings};
use lockstep_spec::TranslatorOptions;
use lockstep_spec::setting::{
    BLEU_CORPUS, BLEU_EXTRA_REF, BLEU_NAME, BLEU_REF, BLEU_SOURCE, BLEU_TAGS, BLEU_TSV, TOKENIZE,
};
use lockstep_text::{BleuTokenizer, PairFiles, SideChoice, TestSentences, TestTexts, Text, lines_digest, split_tags};

use crate::error::{Error, counted, refuse};

/// Each test set is a source with its reference, a TSV file, or a file of records.
#[derive(Clone, Default)]
pub struct TestSetFiles {
    pub sources: Vec<PathBuf>,
    pub references: Vec<PathBuf>,
    pub tsv: Vec<PathBuf>,
    pub corpora: Vec<PathBuf>,
    pub sides: SideChoice,
    /// Like `tags`, one for each of those test sets, or none at all.
    pub names: Vec<String>,
    pub tags: Vec<Option<String>>,
    /// A test set's name, and one more file of references for it.
    pub extra_references: Vec<(String, PathBuf)>,
    /// By default, a run chooses one for each test set, and an evaluation job takes sacreBLEU's.
    pub tokenize: Option<BleuTokenizer>,
    /// The sources and references that a run holds out. They come before all the others.
    pub held_out: Option<[PathBuf; 2]>,
    /// The text of the others, which is read only once, since the files may be pipes.
    pub texts: OnceLock<Vec<Vec<Text>>>,
}

#[derive(Clone)]
pub struct TestSet {
    pub name: String,
    /// The names of the source's file and the reference's, for messages.
    pub files: [String; 2],
    pub sources: Vec<String>,
    pub references: Vec<String>,
    /// These count for BLEU and chrF, but not for the loss.
    extra_references: Vec<Vec<String>>,
    pub tokenizer: BleuTokenizer,
    digest: String,
}

/// How test sets are translated and scored.
#[derive(Clone, Copy, PartialEq)]
pub struct EvalOptions {
    pub translator: TranslatorOptions,
    pub label_smoothing: f32,
    /// Lines are token ids.
    pub ids: bool,
}

impl TestSetFiles {
    pub fn is_empty(&self) -> bool {
        self.given().next().is_none() && self.sources.is_empty() && self.held_out.is_none()
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        let extra_references = self.extra_references.iter().map(|(_, path)| path);
        [&self.sources, &self.references, &self.tsv, &self.corpora].into_iter().flatten().chain(extra_references)
    }

    /// What cleaning keeps out of a corpus.
    pub fn sentences(&self) -> Result<TestSentences, Error> {
        let mut sentences = TestSentences::default();
        for texts in self.given_texts()? {
            sentences.add(&texts[0].lines, &Vec::from_iter(texts[1..].iter().map(|text| &text.lines)));
        }
        Ok(sentences)
    }

    /// The test sets of an evaluation job, whose BLEU is the one that sacreBLEU gives with the same settings.
    pub(crate) fn read(&self) -> Result<Vec<TestSet>, Error> {
        let sets = self.read_text()?;
        sets.iter().for_each(TestSet::check_tokenizer);
        Ok(sets)
    }

    /// The test sets of a run that has these `scores` so far.
    pub(crate) fn read_for_run(&self, scores: &[Score]) -> Result<Vec<TestSet>, Error> {
        let mut sets = self.read_text()?;
        for set in &mut sets {
            if self.tokenize.is_none() {
                set.choose_tokenizer(scores);
            }
            set.check_tokenizer();
        }
        Ok(sets)
    }

    fn given(&self) -> impl Iterator<Item = PairFiles<'_>> {
        let sides =
            self.sources.iter().zip(&self.references).map(|(source, reference)| PairFiles::Sides([source, reference]));
        sides
            .chain(self.tsv.iter().map(|path| PairFiles::Tsv(path)))
            .chain(self.corpora.iter().map(|path| PairFiles::Corpus(path)))
    }

    fn read_text(&self) -> Result<Vec<TestSet>, Error> {
        self.check_counts()?;
        let mut names = self.all_names()?;
        match self.extra_references.iter().find(|(set, _)| !names.contains(set)) {
            Some(_) if names.is_empty() => {
                refuse!(
                    "{BLEU_EXTRA_REF} needs a test set; pass {BLEU_SOURCE} FILE and {BLEU_REF} FILE, or {BLEU_TSV} FILE"
                )
            }
            Some((set, _)) => {
                refuse!("{BLEU_EXTRA_REF} names `{set}`, which is no test set; use one of: {}", names.join(", "))
            }
            None => {}
        }
        let tokenizer = self.tokenize.unwrap_or_default();
        let mut sets = Vec::new();
        if let Some([source, reference]) = &self.held_out {
            let name = names.remove(0);
            sets.push(TestSet::new(
                &name,
                self.texts_of(&name, PairFiles::Sides([source, reference]), &self.sides)?,
                None,
                tokenizer,
            ));
        }
        for (index, (name, texts)) in names.iter().zip(self.given_texts()?).enumerate() {
            let tag = self.tags.get(index).and_then(Option::as_deref);
            sets.push(TestSet::new(name, texts.clone(), tag, tokenizer));
        }
        Ok(sets)
    }

    fn given_texts(&self) -> Result<&[Vec<Text>], Error> {
        if let Some(texts) = self.texts.get() {
            return Ok(texts);
        }
        self.check_counts()?;
        let names = self.all_names()?.into_iter().skip(usize::from(self.held_out.is_some()));
        let others = std::iter::repeat_n(self.sides.clone(), self.sources.len() + self.tsv.len());
        let sides = others.chain((0..).map(|index| self.sides.of_file(index)));
        let texts =
            names.zip(self.given()).zip(sides).map(|((name, files), sides)| self.texts_of(&name, files, &sides));
        let texts = texts.collect::<Result<_, _>>()?;
        Ok(self.texts.get_or_init(|| texts))
    }

    /// The sources, and then each of the references.
    fn texts_of(&self, name: &str, files: PairFiles<'_>, sides: &SideChoice) -> Result<Vec<Text>, Error> {
        let extra = self.extra_references.iter().filter(|(set, _)| set == name).map(|(_, path)| path.as_path());
        let TestTexts { texts, warnings } = TestTexts::of_pairs(files, &Vec::from_iter(extra), sides)?;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        match texts.iter().position(|text| text.lines.iter().all(|line| line.trim().is_empty())) {
            Some(0) => refuse!("{} has no sentences to translate", texts[0].name),
            Some(index) => {
                refuse!("{} has no references to compare with; `lockstep translate` needs none", texts[index].name)
            }
            None => Ok(texts),
        }
    }

    fn all_names(&self) -> Result<Vec<String>, Error> {
        let mut names = Vec::from_iter(self.held_out.iter().map(|[source, _]| default_name(source)));
        for (index, files) in self.given().enumerate() {
            let default_name = default_name(files.paths()[0]);
            names.push(match self.names.get(index) {
                Some(name) if names.contains(name) => refuse!("two test sets have the {BLEU_NAME} {name}; rename one"),
                Some(name) => name.clone(),
                None if names.contains(&default_name) => format!("{default_name}-{}", names.len() + 1),
                None => default_name,
            });
        }
        Ok(names)
    }

    fn check_counts(&self) -> Result<(), Error> {
        let Self { sources, references, tsv, corpora, names, tags, .. } = self;
        let count = sources.len() + tsv.len() + corpora.len();
        let is_misnamed = !names.is_empty() && names.len() != count;
        if is_misnamed && count > sources.len() {
            let setting = if corpora.is_empty() { BLEU_TSV } else { BLEU_CORPUS };
            refuse!("each {setting} needs one {BLEU_NAME} if any has one; there are {count} and {}", names.len());
        }
        if is_misnamed || sources.len() != references.len() {
            refuse!(
                "each test set needs one {BLEU_SOURCE} and one {BLEU_REF}, and one {BLEU_NAME} if any has one; there are \
                 {}, {} and {}. Further references of one set go in {BLEU_EXTRA_REF}",
                sources.len(),
                references.len(),
                names.len()
            );
        }
        if !tags.is_empty() && tags.len() != count {
            refuse!(
                "{BLEU_TAGS} has {} for {}; give one for each",
                counted(tags.len(), "value"),
                counted(count, "test set")
            );
        }
        Ok(())
    }
}

impl TestSet {
    fn new(name: &str, mut texts: Vec<Text>, tag: Option<&str>, tokenizer: BleuTokenizer) -> Self {
        if let Some(tag) = tag {
            let sources = texts[0].lines.iter_mut().filter(|source| !source.trim().is_empty());
            sources.for_each(|source| *source = format!("{tag} {}", source.trim()));
        }
        let files = [0, 1].map(|side| texts[side].name.clone());
        let mut lines = Vec::from_iter(texts.into_iter().map(|text| text.lines));
        let digest = lines_digest(lines.iter().flatten());
        let sources = lines.remove(0);
        let references = lines.remove(0);
        Self { name: name.into(), files, sources, references, extra_references: lines, tokenizer, digest }
    }

    pub fn untagged_sources(&self) -> Vec<String> {
        self.sources.iter().map(|source| split_tags(source).1.into()).collect()
    }

    /// A set that has `scores` keeps their tokenizer, and so the run its best and its patience. So does one whose
    /// text has changed, if that tokenizer suits it.
    fn choose_tokenizer(&mut self, scores: &[Score]) {
        let stored = |score: &Score| score.settings.tokenize.parse::<BleuTokenizer>().ok();
        let own = scores.iter().rfind(|score| score.settings.data == self.digest).and_then(stored);
        let namesake = scores.iter().rfind(|score| score.set == self.name).and_then(stored);
        if let Some(kept) = own.or(namesake.filter(|tokenizer| tokenizer.suits(&self.references))) {
            self.tokenizer = kept;
            return;
        }
        self.tokenizer = BleuTokenizer::suited_to(&self.references);
        if self.tokenizer != BleuTokenizer::default() {
            tracing::info!(
                "{} has no spaces between its words, so its BLEU uses {TOKENIZE} {}",
                self.files[1],
                self.tokenizer
            );
        }
    }

    fn check_tokenizer(&self) {
        if let Some(warning) = self.tokenizer.mismatch(&self.references, &self.files[1]) {
            tracing::warn!("{warning}");
        }
    }

    /// The lines of each file of references.
    pub fn all_references(&self) -> Vec<&[String]> {
        [&self.references].into_iter().chain(&self.extra_references).map(Vec::as_slice).collect()
    }

    pub fn settings(&self, options: &EvalOptions) -> ScoreSettings {
        ScoreSettings {
            data: self.digest.clone(),
            ids: options.ids,
            search: options.translator.decode,
            max_length: options.translator.max_length,
            label_smoothing: options.label_smoothing,
            tokenize: self.tokenizer.to_string(),
        }
    }
}

/// The file's name up to its first dot, as far as that is safe in another file's name.
fn default_name(source: &Path) -> String {
    let name = source.file_name().unwrap_or_default().to_string_lossy();
    let stem = name.chars().take_while(|&c| c != '.').filter(|&c| c.is_alphanumeric() || "_-".contains(c));
    let stem = String::from_iter(stem.take(48));
    if stem.contains(char::is_alphabetic) { stem } else { "test".into() }
}
