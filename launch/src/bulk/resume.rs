//! Going on after an earlier try. Its output is the only record: that keeps its whole blocks of lines, once the last of
//! them has come out the same again.

use std::collections::VecDeque;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use flate2::read::MultiGzDecoder;

use crate::failure::{Failure, refuse};
use crate::output::{Output, is_gzip};

/// The ranks of a killed job may outlive their launcher by a moment.
const WAIT_FOR_LOCK: Duration = Duration::from_secs(5);
const FRAGMENT_BYTES: u64 = 64;

pub struct EarlierOutput {
    path: PathBuf,
    block: usize,
    /// The lines before the block that is checked, and their bytes.
    pub kept_lines: usize,
    kept_bytes: u64,
    /// The lines of that block that have yet to come out the same, and those that have.
    expected: VecDeque<String>,
    confirmed: Vec<String>,
    /// The lines that the output has. It is left alone until the input has given as many.
    all_lines: usize,
    /// What an output with no whole line starts with.
    fragment: Vec<u8>,
}

/// While the result is kept, no other job resumes `path`.
pub fn lock(path: &Path) -> Result<Option<File>, Failure> {
    if path == Path::new("-") || path.exists() && !path.is_file() {
        refuse!("--resume reads what --output has, so that must be a file, not {}", path.display());
    }
    let file = Output::reserve(path)?;
    let started = Instant::now();
    while let Some(Err(TryLockError::WouldBlock)) = file.as_ref().map(File::try_lock) {
        if started.elapsed() > WAIT_FOR_LOCK {
            refuse!("another job is writing {}; let it end, or choose another --output", path.display());
        }
        std::thread::sleep(WAIT_FOR_LOCK / 100);
    }
    Ok(file)
}

impl EarlierOutput {
    pub fn read(path: &Path, block: usize, inputs: &[&Path]) -> Result<Self, Failure> {
        let mut earlier = Self {
            path: path.into(),
            block,
            kept_lines: 0,
            kept_bytes: 0,
            expected: VecDeque::new(),
            confirmed: Vec::new(),
            all_lines: 0,
            fragment: Vec::new(),
        };
        for lines in blocks(path, block)? {
            let lines = lines?;
            earlier.all_lines += lines.len();
            // A GPU may round the lines of a part of a block otherwise, so those are checked only if there are no others.
            if lines.len() == block || earlier.expected.is_empty() {
                earlier.kept_lines += earlier.expected.len();
                earlier.kept_bytes += earlier.expected.iter().map(|line| line.len() as u64 + 1).sum::<u64>();
                earlier.expected = lines.into();
            }
        }
        if earlier.all_lines == 0 {
            // What was read before a gzip stream breaks off is kept.
            drop(reader(path)?.take(FRAGMENT_BYTES).read_to_end(&mut earlier.fragment));
            while earlier.fragment.pop_if(|byte| *byte == 0).is_some() {}
        } else {
            let first = earlier.kept_lines + 1;
            tracing::info!(
                "resuming {}, once its lines {first} to {} have been checked",
                path.display(),
                first + earlier.expected.len() - 1
            );
            let changed = |path: &Path| path.metadata().and_then(|found| found.modified()).ok();
            if let Some(input) =
                inputs.iter().find(|input| input.is_file() && changed(input) > changed(path) && first > 1)
            {
                tracing::warn!(
                    "{} has changed since; if it did before line {first}, start again without --resume",
                    input.display()
                );
            }
        }
        Ok(earlier)
    }

    /// Takes the next block's `lines`. Once the check is over, it gives the output, which then has them too.
    pub fn check(&mut self, lines: &[String]) -> Result<Option<Output>, Failure> {
        for line in lines {
            let has_other_start = !line.as_bytes().starts_with(&std::mem::take(&mut self.fragment));
            if has_other_start || self.expected.pop_front().is_some_and(|expected| expected != *line) {
                refuse!(
                    "line {} of {} is not what this command gives; resume with the input, model, flags and kind of device \
                     that began it, or start again without --resume",
                    self.kept_lines + self.confirmed.len() + 1,
                    self.path.display()
                );
            }
            self.confirmed.push(line.clone());
        }
        if self.kept_lines + self.confirmed.len() < self.all_lines || !self.fragment.is_empty() {
            return Ok(None);
        }
        let mut output =
            if is_gzip(&self.path) { self.compress_again()? } else { Output::after(&self.path, self.kept_bytes)? };
        self.confirmed.chunks(self.block).try_for_each(|lines| output.lines(lines)).map(|()| Some(output))
    }

    /// For an input that ended before the check did.
    pub fn refusal(&self) -> Failure {
        Failure::BadInput(format!(
            "{} has more lines than the input; resume with the input that began it, or start again without --resume",
            self.path.display()
        ))
    }

    /// A gzip stream cannot be continued, and a second one would differ from an unbroken job's bytes.
    fn compress_again(&self) -> Result<Output, Failure> {
        let file = self.path.canonicalize().map_err(Failure::system("find the output"))?;
        let draft = file.with_file_name(format!(".resuming.{}", self.path.file_name().unwrap_or_default().display()));
        let mut output = Output::create(&draft)?;
        drop(file.metadata().and_then(|found| fs::set_permissions(&draft, found.permissions())));
        blocks(&self.path, self.block)?
            .take(self.kept_lines / self.block)
            .try_for_each(|lines| output.lines(lines?))?;
        output.sync()?;
        fs::rename(&draft, file).map_err(Failure::system("replace the output"))?;
        Ok(output.named(&self.path))
    }
}

/// The lines that were written whole. A kill cuts the last short, and a power cut may leave zeros.
fn blocks(path: &Path, block: usize) -> Result<impl Iterator<Item = Result<Vec<String>, Failure>>, Failure> {
    let mut reader = reader(path)?;
    let next_line = move || {
        let mut line = Vec::new();
        match reader.read_until(b'\n', &mut line) {
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => Some(Err(unreadable(path, error))),
            _ if line.pop() != Some(b'\n') || line.contains(&0) => None,
            _ => Some(String::from_utf8(line).map_err(|error| unreadable(path, io::Error::other(error)))),
        }
    };
    let mut lines = std::iter::from_fn(next_line).fuse().peekable();
    Ok(std::iter::from_fn(move || lines.peek().is_some().then(|| lines.by_ref().take(block).collect())))
}

fn reader(path: &Path) -> Result<Box<dyn BufRead>, Failure> {
    let file = File::open(path).map_err(|error| unreadable(path, error))?;
    Ok(if is_gzip(path) { Box::new(BufReader::new(MultiGzDecoder::new(file))) } else { Box::new(BufReader::new(file)) })
}

fn unreadable(path: &Path, error: io::Error) -> Failure {
    Failure::BadInput(format!("cannot resume {}: {error}; start again without --resume", path.display()))
}
