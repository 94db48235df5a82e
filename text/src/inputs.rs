//! The files that a corpus is made of, and how they are mixed.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_128;

use crate::spool::Skips;
use crate::{Error, SideChoice, TestSentences, fingerprint};

/// The parts of the corpus are, in this order: each source with its target (or, if the lists differ in length, all
/// sources with all targets), each TSV file, each file of records, and the shards.
#[derive(Clone, Default)]
pub struct Inputs {
    pub sources: Vec<PathBuf>,
    pub targets: Vec<PathBuf>,
    pub tsv: Vec<PathBuf>,
    /// Files of [`Records`](crate::Records).
    pub corpora: Vec<PathBuf>,
    pub sides: SideChoice,
    /// TFRecord files, which hold ids and so cannot be mixed with text.
    pub shards: Vec<PathBuf>,
    pub skip_invalid_utf8: bool,
    pub skip_bad_lines: bool,
    pub cleaning: Cleaning,
    pub test_sentences: TestSentences,
    /// How often an epoch holds each pair, for each part. Empty means once.
    pub weights: Vec<f64>,
    /// A part is drawn from in proportion to its size to the power of one over this.
    pub mixing_temperature: Option<f64>,
    /// The tokens that start each source, with spaces between them, for each part. Empty means none.
    pub tags: Vec<Option<String>>,
    /// A tag's id goes before the ids that its source has alone, as in the runs that did not
    /// [join their tags](crate::Report::joins_tags). Otherwise a tag, a space and the source are encoded as one line.
    pub encodes_tags_alone: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Cleaning {
    #[default]
    Off,
    On,
    /// The pairs that [were dropped before](crate::RawCorpus::save_cleaning).
    AsSaved(PathBuf),
}

impl Inputs {
    pub(crate) fn skips(&self) -> Skips {
        Skips { invalid_utf8: self.skip_invalid_utf8, bad_lines: self.skip_bad_lines }
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        [&self.sources, &self.targets, &self.tsv, &self.corpora, &self.shards]
            .into_iter()
            .flatten()
            .map(PathBuf::as_path)
    }

    pub fn parts(&self) -> usize {
        let paired = if self.sources.len() == self.targets.len() { self.sources.len() } else { 1 };
        paired + self.tsv.len() + self.corpora.len() + usize::from(!self.shards.is_empty())
    }

    /// Stays the same while these settings, the number of `held_out` pairs, and the files' sizes, times and
    /// fingerprints do. `None` if there is a pipe.
    pub fn stamp(&self, held_out: usize) -> Result<Option<String>, Error> {
        let counts = [&self.sources, &self.targets, &self.tsv, &self.shards].map(Vec::len);
        let mut facts = vec![serde_json::json!([counts, self.skip_invalid_utf8, self.weights, self.tags]).to_string()];
        // These count only where they are used, so that earlier stores keep their stamps.
        facts.extend((held_out > 0).then(|| format!("{held_out} held out")));
        facts.extend(
            (!self.corpora.is_empty())
                .then(|| serde_json::json!([self.sides.columns, self.sides.languages]).to_string()),
        );
        facts.extend(self.sides.columns_by_file.iter().take(self.corpora.len()).map(|columns| format!("{columns:?}")));
        facts.extend(self.skip_bad_lines.then(|| "bad lines skipped".into()));
        facts.extend((self.cleaning != Cleaning::Off).then(|| "cleaned".into()));
        facts.extend(self.mixing_temperature.map(|temperature| format!("temperature {temperature}")));
        for path in self.paths() {
            let print = if path == Path::new("-") { None } else { fingerprint(path)? };
            let Some(print) = print else { return Ok(None) };
            let metadata = path.metadata().map_err(Error::reading(path))?;
            facts.push(format!("{print} {}.{}", metadata.mtime(), metadata.mtime_nsec()));
        }
        Ok(Some(format!("{:032x}", xxh3_128(facts.join("\n").as_bytes()))))
    }
}
