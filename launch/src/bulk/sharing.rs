//! Under a launcher, ranks share the work if all name one output. Otherwise each output is one rank's.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use lockstep_coordinator::cluster::{Cluster, Launcher, SharedSetting};

use crate::failure::{Failure, refuse};
use crate::flags::{ClusterFlags, DeviceFlags};
use crate::output::Output;
use crate::ranks;

/// How long a rank waits for a second with its output, and then for all.
const WAIT_FOR_PEER: Duration = Duration::from_secs(10);
const WAIT_FOR_ALL: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(20);
/// The rank that does an output alone holds a lock on this file.
const ALONE: &str = "alone";

pub struct BulkJob<'a> {
    reads_stdin: bool,
    output: Option<PathBuf>,
    cluster: ClusterFlags,
    device: DeviceFlags,
    settings: &'a [SharedSetting],
}

impl<'a> BulkJob<'a> {
    pub fn new(
        reads_stdin: bool,
        output: &Option<PathBuf>,
        cluster: &ClusterFlags,
        device: &DeviceFlags,
        settings: &'a [SharedSetting],
    ) -> Self {
        Self { reads_stdin, output: output.clone(), cluster: cluster.clone(), device: device.clone(), settings }
    }

    pub fn run(
        self,
        launcher: Option<Launcher>,
        command: impl FnOnce(Option<&mut Cluster>) -> Result<(), Failure> + Send + 'static,
    ) -> Result<ExitCode, Failure> {
        let Some(launcher) = launcher.filter(|launcher| launcher.size > 1) else {
            return command(None).map(|()| ExitCode::SUCCESS);
        };
        let is_shareable = |output: &&Path| {
            *output != Path::new("-") && !output.starts_with("/dev") && (output.is_file() || !output.exists())
        };
        let Some(output) = self.output.as_deref().filter(is_shareable) else {
            if launcher.rank == 0 {
                tracing::warn!(
                    "each rank works through all of its input; to share one, give all the same --output FILE, or leave \
                     out the launcher and pass --workers"
                );
            }
            return command(None).map(|()| ExitCode::SUCCESS);
        };
        let folder = output.with_file_name(format!(".{}.ranks", output.file_name().unwrap_or_default().display()));
        if !all_come_to(&folder, &launcher)? {
            return self.alone(output, &folder, launcher.rank, command).map(|()| ExitCode::SUCCESS);
        }
        let is_first = launcher.rank == 0;
        let status = ranks::serve(launcher, &folder, &self.cluster, &self.device, self.settings, |cluster| {
            command(Some(cluster))
        });
        if is_first {
            drop(fs::remove_dir_all(folder));
        }
        status
    }

    fn alone(
        &self,
        output: &Path,
        folder: &Path,
        rank: usize,
        command: impl FnOnce(Option<&mut Cluster>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        drop(fs::remove_file(folder.join(rank.to_string())));
        // Launchers give standard input to rank 0 alone, so this rank would replace that one's lines with none.
        if rank > 0
            && self.reads_stdin
            && fs::metadata("/dev/stdin").is_ok_and(|stdin| stdin.file_type().is_char_device())
        {
            drop(fs::remove_dir(folder));
            return Output::reserve(output).map(drop);
        }
        let lock = fs::create_dir_all(folder).and_then(|()| File::create(folder.join(ALONE)));
        if let Ok(Err(TryLockError::WouldBlock)) = lock.as_ref().map(File::try_lock) {
            tracing::info!("another rank is writing {} alone", output.display());
            return Ok(());
        }
        tracing::warn!(
            "not all ranks came for {} in time, so this one works through all of its input",
            output.display()
        );
        let outcome = command(None);
        drop(fs::remove_dir_all(folder));
        outcome
    }
}

/// Leaves this rank's mark in `folder`, and waits for those of all others.
fn all_come_to(folder: &Path, launcher: &Launcher) -> Result<bool, Failure> {
    let mark = |rank: usize| folder.join(rank.to_string());
    drop(fs::create_dir(folder));
    if let Err(error) = fs::write(mark(launcher.rank), "") {
        refuse!(
            "ranks meet beside their output, but cannot write in {}: {error}; choose another --output",
            folder.display()
        );
    }
    let started = Instant::now();
    loop {
        let present = (0..launcher.size).filter(|&rank| mark(rank).exists()).count();
        if present == launcher.size || started.elapsed() > if present > 1 { WAIT_FOR_ALL } else { WAIT_FOR_PEER } {
            return Ok(present == launcher.size);
        }
        std::thread::sleep(RETRY);
    }
}
