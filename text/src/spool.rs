//! One side of a corpus, checked and trimmed, in an unnamed temporary file with one line for each line read.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use lockstep_spec::setting::{SKIP_BAD_LINES, SKIP_INVALID_UTF8};

use crate::report::Dropped;
use crate::space::trim;
use crate::{Error, Line, LineReader};

// None of these bytes occurs in UTF-8.
const CUT_MARK: &[u8] = &[0xff];
const SKIPPED_MARKS: [(Dropped, &[u8]); 3] =
    [(Dropped::InvalidUtf8, &[0xfe]), (Dropped::BadRecord, &[0xfd]), (Dropped::Untranslated, &[0xfc])];
const BUFFER_BYTES: usize = 1 << 16;

#[derive(Clone, PartialEq)]
pub(crate) enum Sentence {
    Text(String),
    /// Over the limit on a line's bytes.
    Cut,
    /// It is no part of the corpus, nor of its digest.
    Skipped(Dropped),
}

/// Which faults of a line drop its pair, where they would otherwise refuse the corpus.
#[derive(Clone, Copy, Default)]
pub(crate) struct Skips {
    /// Also a line that holds a NUL.
    pub(crate) invalid_utf8: bool,
    pub(crate) bad_lines: bool,
}

impl Skips {
    pub(crate) fn skip(self, mut error: Error) -> Result<Sentence, Error> {
        let is_encoding = matches!(error, Error::InvalidUtf8 { .. } | Error::Nul { .. });
        if error.bad_line().is_some() && (self.bad_lines || self.invalid_utf8 && is_encoding) {
            return Ok(Sentence::Skipped(if is_encoding { Dropped::InvalidUtf8 } else { Dropped::BadRecord }));
        }
        match &mut error {
            Error::InvalidUtf8 { remedy, .. } => {
                *remedy = format!("convert the file to UTF-8, or pass {SKIP_INVALID_UTF8} to leave out such pairs");
            }
            Error::Nul { remedy, .. } => *remedy = format!("{remedy}; {SKIP_INVALID_UTF8} leaves out such pairs"),
            Error::BadLine { problem: remedy, .. } | Error::Columns { remedy, .. } => {
                *remedy = format!("{remedy}; {SKIP_BAD_LINES} leaves out such lines");
            }
            _ => {}
        }
        Err(error)
    }
}

impl Sentence {
    pub(crate) fn of(line: Result<Line, Error>, skips: Skips) -> Result<Self, Error> {
        line.map_or_else(|error| skips.skip(error), |line| Ok(if line.cut { Self::Cut } else { Self::Text(line.text) }))
    }

    /// What the spool and the digest hold for this sentence.
    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Cut => CUT_MARK,
            Self::Skipped(reason) => SKIPPED_MARKS.iter().find(|(own, _)| own == reason).expect("it has a mark").1,
        }
    }

    fn from_bytes(bytes: Vec<u8>) -> Self {
        String::from_utf8(bytes).map(Self::Text).unwrap_or_else(|error| {
            let skipped = SKIPPED_MARKS.iter().find(|(_, mark)| *mark == error.as_bytes());
            skipped.map_or(Self::Cut, |&(reason, _)| Self::Skipped(reason))
        })
    }
}

/// A file that was spooled.
#[derive(Default)]
pub(crate) struct Input {
    pub(crate) name: String,
    /// The lines that count: all that were spooled, unless blank ones at the end are set aside.
    pub(crate) lines: u64,
    pub(crate) last_text_line: u64,
    spooled: u64,
    invalid_lines: u64,
    /// Its records are not its lines, so each is spooled after the number of its line and a tab.
    is_numbered: bool,
    pub(crate) warnings: Vec<String>,
}

impl Input {
    /// Damage hits a few lines, and another encoding hits every line with an accent.
    pub(crate) fn encoding_warning(&self) -> Option<String> {
        let Self { name, lines, invalid_lines, .. } = self;
        (10 * invalid_lines > *lines).then(|| {
            format!(
                "{name}: {invalid_lines} of {lines} lines are not UTF-8 text, and their pairs are dropped; if the file \
                 has another encoding, convert it, as with `iconv -f WINDOWS-1252 -t UTF-8`"
            )
        })
    }
}

pub(crate) struct Spool {
    file: BufWriter<File>,
    folder: PathBuf,
    pub(crate) inputs: Vec<Input>,
}

impl Spool {
    pub(crate) fn new(folder: &Path) -> Result<Self, Error> {
        let file = tempfile::tempfile_in(folder).map_err(Error::writing(folder))?;
        Ok(Self { file: BufWriter::with_capacity(BUFFER_BYTES, file), folder: folder.into(), inputs: Vec::new() })
    }

    /// Reads `paths` in turn. Once `abandoned` is set, it returns early with a result that is of no use.
    pub(crate) fn read(&mut self, paths: &[PathBuf], skips: Skips, abandoned: &AtomicBool) -> Result<(), Error> {
        let wanted = || !abandoned.load(Ordering::Relaxed);
        for path in paths.iter().take_while(|_| wanted()) {
            let reader = LineReader::open(path)?;
            self.begin(reader.name());
            reader.take_while(|_| wanted()).try_for_each(|line| self.push(&Sentence::of(line, skips)?))?;
        }
        Ok(())
    }

    /// The sentences from here on come from the file `name`.
    pub(crate) fn begin(&mut self, name: &str) {
        self.inputs.push(Input { name: name.into(), ..Input::default() });
    }

    pub(crate) fn push(&mut self, sentence: &Sentence) -> Result<(), Error> {
        let bytes = if let Sentence::Text(text) = sentence { trim(text).as_bytes() } else { sentence.bytes() };
        let input = self.inputs.last_mut().expect("an input has begun");
        input.spooled += 1;
        input.lines = input.spooled;
        input.invalid_lines += u64::from(*sentence == Sentence::Skipped(Dropped::InvalidUtf8));
        if !bytes.is_empty() {
            input.last_text_line = input.spooled;
        }
        self.file.write_all(bytes).and_then(|()| self.file.write_all(b"\n")).map_err(Error::writing(&self.folder))
    }

    /// For an input of records, each of which starts at some `line`.
    pub(crate) fn push_numbered(&mut self, line: u64, sentence: &Sentence) -> Result<(), Error> {
        self.inputs.last_mut().expect("an input has begun").is_numbered = true;
        write!(self.file, "{line}\t").map_err(Error::writing(&self.folder))?;
        self.push(sentence)
    }

    pub(crate) fn finish(&mut self) -> Result<(), Error> {
        self.file.flush().map_err(Error::writing(&self.folder))
    }

    /// Every sentence of a finished spool, with the file and line it came from.
    pub(crate) fn sentences(&self) -> impl Iterator<Item = Result<Located<'_>, Error>> {
        let places = self.inputs.iter().flat_map(|input| (1..=input.spooled).map(move |line| (input, line)));
        let lines = BufReader::with_capacity(BUFFER_BYTES, OffsetReader { file: self.file.get_ref(), offset: 0 });
        places.zip(lines.split(b'\n')).filter(|((input, line), _)| *line <= input.lines).map(
            |((input, index), bytes)| {
                let mut bytes = bytes.map_err(Error::reading(&self.folder))?;
                let mut line = index;
                if input.is_numbered {
                    let digits = bytes.iter().take_while(|byte| byte.is_ascii_digit()).count();
                    line =
                        bytes.drain(..=digits).take(digits).fold(0, |line, digit| 10 * line + u64::from(digit - b'0'));
                }
                Ok(Located { sentence: Sentence::from_bytes(bytes), file: &input.name, line, starts_file: index == 1 })
            },
        )
    }
}

pub(crate) struct Located<'a> {
    pub(crate) sentence: Sentence,
    pub(crate) file: &'a str,
    pub(crate) line: u64,
    pub(crate) starts_file: bool,
}

/// A reader with its own offset, so that passes over a shared spool do not disturb each other.
struct OffsetReader<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for OffsetReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}
