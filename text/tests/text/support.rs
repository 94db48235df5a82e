use std::cell::Cell;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use flate2::{Compression, write::GzEncoder};
use lockstep_text::{Corpus, Error, Inputs, RawCorpus, Report, Role, SideChoice, TestTexts, Vocabulary};
use tempfile::TempDir;

/// A temporary folder that numbers its files.
pub struct Folder {
    folder: TempDir,
    files: Cell<usize>,
}

impl Folder {
    pub fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), files: Cell::new(0) }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn unused_path(&self) -> PathBuf {
        self.files.set(self.files.get() + 1);
        self.path().join(format!("file-{}", self.files.get()))
    }

    pub fn file(&self, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.unused_path();
        fs::write(&path, contents).unwrap();
        path
    }

    pub fn pipe(&self) -> PathBuf {
        let path = self.unused_path();
        assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
        path
    }

    /// Skips invalid UTF-8.
    pub fn raw(&self, source: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> RawCorpus {
        let inputs = Inputs { skip_invalid_utf8: true, ..sides(&[self.file(source)], &[self.file(target)]) };
        RawCorpus::read(&inputs, self.path()).unwrap()
    }

    pub fn encode(
        &self,
        raw: &RawCorpus,
        vocabulary: &Vocabulary,
        max_length: usize,
        batch_size: usize,
    ) -> Result<(Corpus, Report), Error> {
        let path = self.unused_path();
        let (report, _) = raw.encode(vocabulary, max_length, batch_size, &path, &mut |_| ())?;
        Ok((Corpus::open(&path)?, report))
    }
}

pub fn sides(sources: &[PathBuf], targets: &[PathBuf]) -> Inputs {
    Inputs { sources: sources.into(), targets: targets.into(), ..Inputs::default() }
}

pub fn read_aligned(paths: &[&Path]) -> Result<Vec<Vec<String>>, Error> {
    let files = Vec::from_iter(paths.iter().map(|&path| (Role::Reference, path)));
    Ok(TestTexts::read(&files, &SideChoice::default())?.texts.into_iter().map(|text| text.lines).collect())
}

pub fn gzip(contents: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(contents.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// Checks that the input is refused as bad, with all of `phrases` in the message.
#[track_caller]
pub fn assert_refused<T>(result: Result<T, Error>, phrases: &[&str]) {
    let error = result.err().expect("this should be refused");
    assert!(error.is_bad_input(), "{error}");
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "`{phrase}` is missing from: {error}");
    }
}

pub fn name(path: &Path) -> &str {
    path.to_str().unwrap()
}

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }

    /// Lines that mix scripts, signs and every sort of space. None is blank or has space at either end.
    pub fn awkward_lines(&mut self, count: usize) -> Vec<String> {
        const PIECES: [&str; 24] = [
            " ", " ", " ", "  ", "\t", "\u{a0}", "\u{85}", "\u{1c}", "\u{2028}", "a", "the", "Hund", "Å", "ß", "猫",
            "🙂", "e\u{301}", "'s", "'", "12", ".", "?!", "<EOS>", "<pad>",
        ];
        let mut middle = || (0..self.below(16)).map(|_| PIECES[self.below(PIECES.len())]).collect::<String>();
        (0..count).map(|_| format!("x{}.", middle())).collect()
    }
}
