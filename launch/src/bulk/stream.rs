//! Input taken a window at a time, with a line of output for each line.

use std::io::IsTerminal;
use std::path::Path;
use std::sync::mpsc;
use std::time::Instant;

use lockstep_coordinator::inference::Inference;
use lockstep_coordinator::{Error as WorkerError, counted};
use lockstep_engine::Error;

use super::resume::{self, EarlierOutput};
use crate::failure::Failure;
use crate::flags::BulkFlags;
use crate::output::Output;
use crate::terminal::Meter;

/// Lines are sorted by length within a block of this many batches, which bounds memory. A window has a block for each
/// worker, so the blocks are the same on any number of them.
const BATCHES_IN_A_BLOCK: usize = 16;

/// Whether `input` is a regular file; `-` is standard input.
pub fn is_file(input: &Path) -> bool {
    if input == Path::new("-") { Path::new("/dev/stdin") } else { input }.is_file()
}

pub struct Stream<'a> {
    pub inputs: &'a [&'a Path],
    pub output: &'a Path,
    pub flags: &'a BulkFlags,
    /// As in "12 lines translated".
    pub verb: &'a str,
    /// The output for a line that is skipped with this message.
    pub placeholder: &'a dyn Fn(&str) -> String,
}

enum Destination {
    Checking(EarlierOutput),
    Writing(Output),
}

impl Stream<'_> {
    /// Writes a line for each item, up to the first that is bad. `prepare` runs beside `answer`, and lets go of the
    /// text, so that a window of very long lines takes no more room than one of ids.
    pub fn run<Raw, Item: Send + 'static>(
        &self,
        model: &mut Inference<'_>,
        input: impl Iterator<Item = Result<Raw, lockstep_text::Error>> + Send + 'static,
        mut prepare: impl FnMut(Raw) -> Result<Item, Error> + Send + 'static,
        mut answer: impl FnMut(&mut Inference<'_>, Vec<Vec<Item>>) -> Result<Vec<Result<String, Error>>, WorkerError>,
    ) -> Result<(), Failure> {
        let block = BATCHES_IN_A_BLOCK * model.batch_size;
        let window = block * model.worker_count;
        let _lock = self.flags.resume.then(|| resume::lock(self.output)).transpose()?;
        let mut destination = match self.flags.resume {
            true => Destination::Checking(EarlierOutput::read(self.output, block, self.inputs)?),
            false => Destination::Writing(Output::create(self.output)?),
        };
        let first = if let Destination::Checking(earlier) = &destination { earlier.kept_lines } else { 0 };

        let (sender, arrived) = mpsc::sync_channel(window);
        let skips = self.flags.skip_bad_lines;
        let reader = std::thread::spawn(move || {
            for item in input.skip(first).map(|raw| prepare(raw?)) {
                let is_last = item.as_ref().is_err_and(|error| !(skips && error.is_of_one_line()));
                if sender.send(item).is_err() || is_last {
                    break;
                }
            }
        });
        // A pipe is answered as its lines arrive. A file fills whole blocks, which are then the same on every run.
        let fills_blocks = self.flags.resume || self.inputs.iter().all(|input| is_file(input));
        // Someone who types sentences or reads the answers on the terminal needs no meter among them.
        let mut meter = (self.output != Path::new("-") || !std::io::stdout().is_terminal()).then(Meter::spinner);
        let started = Instant::now();
        let mut done = 0;
        let mut skipped = 0;
        while let Ok(next) = arrived.recv() {
            let more = std::iter::from_fn(|| if fills_blocks { arrived.recv().ok() } else { arrived.try_recv().ok() });
            let (blocks, faults) = in_blocks([next].into_iter().chain(more).take(window), block);
            let mut answers = answer(model, blocks).map_err(|error| self.failure(error))?.into_iter();
            let mut lines = Vec::new();
            let outcome = faults.into_iter().try_for_each(|fault| {
                let answer = fault.map_or_else(|| answers.next().expect("each item has its answer"), Err);
                answer.or_else(|error| self.skip(error).inspect(|_| skipped += 1)).map(|line| lines.push(line))
            });
            lines.chunks(block).try_for_each(|lines| destination.write(lines))?;
            if let (Destination::Writing(output), true) = (&destination, fills_blocks) {
                output.sync()?;
            }
            outcome?;
            done += lines.len();
            if let Some(meter) = &mut meter {
                let speed = done as f64 / started.elapsed().as_secs_f64();
                meter.show(0.0, format_args!("{} lines {}, {speed:.0} a second", first + done, self.verb));
            }
        }
        // The reader's panic would look like the end of the input.
        reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        if skipped > 0 {
            tracing::warn!("skipped {}", counted(skipped, "bad line"));
        }
        match destination {
            Destination::Checking(mut earlier) => earlier.check(&[])?.ok_or_else(|| earlier.refusal())?.finish(),
            Destination::Writing(output) => output.finish(),
        }
    }

    fn skip(&self, error: Error) -> Result<String, Failure> {
        if !(self.flags.skip_bad_lines && error.is_of_one_line()) {
            return Err(error.into());
        }
        tracing::warn!("skipping {error}");
        Ok((self.placeholder)(&error.to_string()))
    }

    fn failure(&self, error: WorkerError) -> Failure {
        match error {
            WorkerError::Interrupted(_) if !self.flags.resume => {
                Failure::Failed("a signal stopped a worker, so the output is incomplete; --resume goes on".into())
            }
            error @ WorkerError::Lost { .. } if !self.flags.resume => {
                Failure::Failed(format!("{error}, so the output is incomplete; --resume goes on"))
            }
            error => error.into(),
        }
    }
}

impl Destination {
    fn write(&mut self, lines: &[String]) -> Result<(), Failure> {
        match self {
            Self::Writing(output) => return output.lines(lines),
            Self::Checking(earlier) => {
                if let Some(output) = earlier.check(lines)? {
                    *self = Self::Writing(output);
                }
            }
        }
        Ok(())
    }
}

/// The good items of each `block` lines, and for each line its fault, if any.
fn in_blocks<Item>(
    lines: impl Iterator<Item = Result<Item, Error>>,
    block: usize,
) -> (Vec<Vec<Item>>, Vec<Option<Error>>) {
    let mut blocks: Vec<Vec<Item>> = Vec::new();
    let mut faults = Vec::new();
    for (index, line) in lines.enumerate() {
        blocks.resize_with(index / block + 1, Vec::new);
        faults.push(line.map(|item| blocks[index / block].push(item)).err());
    }
    (blocks, faults)
}
