//! Where a command's results go.

use std::fs::{File, OpenOptions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;

use flate2::write::GzEncoder;
use lockstep_coordinator::INTERRUPTS;

use crate::failure::{Failure, refuse};
use crate::stalled::Stoppable;

enum Sink {
    Plain(Box<dyn Write>),
    Gzip(Box<GzEncoder<File>>),
}

pub struct Output {
    name: String,
    sink: Sink,
    /// The sink's file, if it is a regular one.
    file: Option<File>,
}

impl Output {
    pub fn standard() -> Self {
        Self {
            name: "standard output".into(),
            sink: Sink::Plain(Box::new(BufWriter::new(Stoppable(io::stdout())))),
            file: None,
        }
    }

    /// Creates `path`, compressed if it ends in `.gz`. The path `-` is standard output.
    pub fn create(path: &Path) -> Result<Self, Failure> {
        if path == Path::new("-") {
            return Ok(Self::standard());
        }
        Ok(Self::of(path, open(path, File::options().write(true).truncate(true))?))
    }

    /// Goes on after the first `bytes` of a plain file.
    pub fn after(path: &Path, bytes: u64) -> Result<Self, Failure> {
        let file = open(path, File::options().append(true))?;
        file.set_len(bytes).map_err(|error| failure(&path.display().to_string(), &error))?;
        Ok(Self::of(path, file))
    }

    fn of(path: &Path, file: File) -> Self {
        let regular = file.try_clone().ok().filter(|_| path.is_file());
        // Only a job that resumes asks for this lock.
        drop(regular.as_ref().map(File::try_lock));
        let sink = match is_gzip(path) {
            true => Sink::Gzip(Box::new(GzEncoder::new(file, <_>::default()))),
            false => Sink::Plain(Box::new(BufWriter::new(file))),
        };
        Self { name: path.display().to_string(), sink, file: regular }
    }

    /// For a file that has been renamed to `path`.
    pub fn named(self, path: &Path) -> Self {
        Self { name: path.display().to_string(), ..self }
    }

    /// Refuses a `path` that [`Self::create`] would, and leaves its contents. While the result is kept, a named pipe's
    /// reader goes on waiting.
    pub fn reserve(path: &Path) -> Result<Option<File>, Failure> {
        (path != Path::new("-")).then(|| open(path, File::options().append(true))).transpose()
    }

    /// Writes each line with a line end, and flushes.
    pub fn lines(&mut self, lines: impl IntoIterator<Item = impl AsRef<str>>) -> Result<(), Failure> {
        let writer: &mut dyn Write = match &mut self.sink {
            Sink::Plain(writer) => writer,
            Sink::Gzip(writer) => writer,
        };
        let written = lines.into_iter().try_for_each(|line| writeln!(writer, "{}", line.as_ref()));
        written.and_then(|()| writer.flush()).map_err(|error| failure(&self.name, &error))
    }

    /// Makes the lines so far outlast a power cut.
    pub fn sync(&self) -> Result<(), Failure> {
        self.file.as_ref().map_or(Ok(()), File::sync_data).map_err(|error| failure(&self.name, &error))
    }

    pub fn finish(self) -> Result<(), Failure> {
        match self.sink {
            Sink::Plain(_) => Ok(()),
            Sink::Gzip(writer) => writer.finish().map(drop).map_err(|error| failure(&self.name, &error)),
        }
    }
}

pub fn is_gzip(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "gz")
}

fn open(path: &Path, options: &mut OpenOptions) -> Result<File, Failure> {
    let name = path.display();
    if let Some(kind) = path.extension().filter(|&kind| ["xz", "zst", "bz2"].iter().any(|other| kind == *other)) {
        let kind = kind.display();
        refuse!("cannot write {name} as .{kind}; name it .gz, or pipe standard output into a compressor");
    }
    options.create(true).open(path).or_else(|error| refuse!("cannot create {name}: {error}"))
}

fn failure(name: &str, error: &io::Error) -> Failure {
    match error.kind() {
        ErrorKind::BrokenPipe => Failure::ReaderGone,
        ErrorKind::TimedOut if INTERRUPTS.asked() => Failure::Stopped(format!("stopped while nothing read {name}")),
        _ => Failure::Failed(format!("cannot write {name}: {error}")),
    }
}

/// One line of JSON, also for readers that end lines at the Unicode separators.
pub fn json(result: &impl serde::Serialize) -> String {
    let line = serde_json::to_string(result).expect("results are plain data");
    line.replace('\u{85}', "\\u0085").replace('\u{2028}', "\\u2028").replace('\u{2029}', "\\u2029")
}
