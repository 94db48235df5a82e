//! Lines of UTF-8 text from files and pipes.

use std::fs::{self, File};
use std::io::{self, BufRead, Read};
use std::path::Path;

use crate::format::{Stream, has_cr_line_ends, read_error, text_stream};
use crate::space::trim;
use crate::{Error, foreign};

/// A longer line is cut. The corpus digest depends on this limit, so it never changes.
pub const MAX_LINE_BYTES: usize = 1 << 20;

pub(crate) const BOM: &str = "\u{feff}";
const STDIN: &str = "-";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    /// Counted from 1.
    pub number: u64,
    pub text: String,
    /// The line was longer than [`MAX_LINE_BYTES`], and `text` is only its start.
    pub cut: bool,
}

impl Line {
    pub(crate) fn is_blank(&self) -> bool {
        !self.cut && trim(&self.text).is_empty()
    }
}

/// Reads UTF-8 or UTF-16, plain or compressed. Only LF ends a line; a CR just before it, and
/// BOMs that start a line, are dropped.
///
/// A line that is not UTF-8, or holds a NUL, is an error after which reading goes on. Any other error is the last item.
pub struct LineReader {
    name: String,
    stream: Stream,
    lines_read: u64,
    /// Reading ahead of a line cannot wait for someone to type.
    is_file: bool,
    /// The only line with text so far looks like many that end in CR.
    has_cr_line_ends: bool,
    /// The rest of a line that was cut is passed over only when the next is wanted, so that a refusal is quick.
    is_within_line: bool,
    ended: bool,
}

impl LineReader {
    /// Opens a file or pipe; `-` is standard input. Waits for the first line, which tells the format.
    pub fn open(path: &Path) -> Result<Self, Error> {
        if path == Path::new(STDIN) {
            return Self::stdin();
        }
        Self::new(File::open(path).map_err(Error::reading(path))?, Self::name_of(path), path.is_file())
    }

    pub fn stdin() -> Result<Self, Error> {
        Self::new(io::stdin(), Self::name_of(Path::new(STDIN)), Path::new("/dev/stdin").is_file())
    }

    /// What messages call the input at `path`.
    pub fn name_of(path: &Path) -> String {
        if path == Path::new(STDIN) { "standard input".into() } else { path.display().to_string() }
    }

    fn new(input: impl Read + Send + 'static, name: String, is_file: bool) -> Result<Self, Error> {
        let stream = text_stream(input, &name)?;
        Ok(Self { name, stream, lines_read: 0, is_file, has_cr_line_ends: false, is_within_line: false, ended: false })
    }

    /// What messages call this input.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn lines_read(&self) -> u64 {
        self.lines_read
    }

    /// The next line with its ending, but without its BOMs. Of an over-long line, only just too many bytes are kept.
    fn read_bytes(&mut self) -> io::Result<Option<Vec<u8>>> {
        if self.is_within_line && !self.ended {
            self.stream.skip_until(b'\n')?;
        }
        let mut bytes = Vec::with_capacity(256);
        self.read_up_to(BOM.len(), &mut bytes)?;
        while bytes == BOM.as_bytes() {
            bytes.clear();
            self.read_up_to(BOM.len(), &mut bytes)?;
        }
        self.read_up_to(MAX_LINE_BYTES + "\r\n".len(), &mut bytes)?;
        self.is_within_line = !bytes.ends_with(b"\n");
        Ok((!bytes.is_empty()).then_some(bytes))
    }

    /// Refuses what is no file of lines, as far as its first line shows that.
    fn check_start(&mut self, line: &[u8]) -> Result<(), Error> {
        let failed = |cause| read_error(&self.name, cause);
        if foreign::starts_markup(line) {
            let mut prologue = line.to_vec();
            if !self.ended {
                self.stream.by_ref().take(foreign::PROLOGUE_BYTES).read_to_end(&mut prologue).map_err(failed)?;
            }
            return Err(foreign::markup_refusal(&prologue, &self.name));
        }
        self.has_cr_line_ends = has_cr_line_ends(line);
        if self.has_cr_line_ends
            && (!line.ends_with(b"\n") || self.is_file && self.stream.fill_buf().map_err(failed)?.is_empty())
        {
            return self.check_end();
        }
        Ok(())
    }

    /// Of a pipe, only the end shows that a line with CRs was the whole text.
    fn check_end(&mut self) -> Result<(), Error> {
        if std::mem::take(&mut self.has_cr_line_ends) {
            return Err(Error::CarriageReturns { file: self.name.clone() });
        }
        Ok(())
    }

    /// The next line with its ending. Any error here is the last.
    fn read_checked(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let Some(bytes) = self.read_bytes().map_err(|cause| read_error(&self.name, cause))? else {
            return self.check_end().map(|()| None);
        };
        if self.lines_read == 0 {
            self.check_start(&bytes)?;
        } else {
            self.has_cr_line_ends &= bytes.trim_ascii().is_empty();
        }
        Ok(Some(bytes))
    }

    /// Extends `bytes` until it ends in LF or has `length` bytes, or the input ends.
    fn read_up_to(&mut self, length: usize, bytes: &mut Vec<u8>) -> io::Result<()> {
        if !self.ended && !bytes.ends_with(b"\n") {
            self.stream.by_ref().take((length - bytes.len()) as u64).read_until(b'\n', bytes)?;
            self.ended = bytes.len() < length && !bytes.ends_with(b"\n");
        }
        Ok(())
    }

    fn decode(&self, mut bytes: Vec<u8>) -> Result<Line, Error> {
        if bytes.pop_if(|byte| *byte == b'\n').is_some() {
            bytes.pop_if(|byte| *byte == b'\r');
        }
        if bytes.contains(&0) {
            return Err(Error::Nul {
                file: self.name.clone(),
                line: self.lines_read,
                column: bytes.iter().take_while(|&&byte| byte != 0).count() + 1,
                remedy: r"convert UTF-16 with `iconv -f UTF-16LE -t UTF-8`, or remove strays with `tr -d '\0'`".into(),
            });
        }
        let cut = bytes.len() > MAX_LINE_BYTES;
        if cut {
            let starts_character = |at: &usize| bytes[*at] & 0xc0 != 0x80;
            bytes.truncate((MAX_LINE_BYTES - 3..=MAX_LINE_BYTES).rfind(starts_character).unwrap_or(MAX_LINE_BYTES));
        }
        let text = String::from_utf8(bytes).map_err(|error| {
            let at = error.utf8_error().valid_up_to();
            Error::InvalidUtf8 {
                file: self.name.clone(),
                line: self.lines_read,
                column: at + 1,
                byte: error.as_bytes()[at],
                remedy: "convert the text to UTF-8, for example with `iconv`".into(),
            }
        })?;
        Ok(Line { number: self.lines_read, text, cut })
    }
}

impl Iterator for LineReader {
    type Item = Result<Line, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        match self.read_checked().transpose()? {
            Ok(bytes) => {
                self.lines_read += 1;
                Some(self.decode(bytes))
            }
            Err(error) => {
                self.ended = true;
                self.has_cr_line_ends = false;
                Some(Err(error))
            }
        }
    }
}

/// Refuses a mistyped name before the inputs ahead of it are read.
pub(crate) fn check_inputs<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Result<(), Error> {
    let paths = Vec::from_iter(paths);
    check_stdin(&paths)?;
    let mut files = paths.into_iter().filter(|&path| path != Path::new(STDIN));
    files.try_for_each(|path| fs::metadata(path).map(drop).map_err(Error::reading(path)))
}

/// Refuses a second `-` among a command's inputs.
pub fn check_stdin(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<(), Error> {
    let uses = paths.into_iter().filter(|path| path.as_ref() == Path::new(STDIN)).count();
    if uses > 1 { Err(Error::StdinTwice) } else { Ok(()) }
}
