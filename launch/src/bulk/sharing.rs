//! Under a launcher, the ranks that name one output share its work. Any other rank does its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use lockstep_coordinator::cluster::{Cluster, Launcher, SharedSetting};

use crate::failure::{Failure, refuse};
use crate::flags::{ClusterFlags, DeviceFlags};
use crate::ranks;

/// How long a rank looks for another with its output.
const WAIT_FOR_PEERS: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(20);

pub struct BulkJob<'a> {
    output: Option<PathBuf>,
    cluster: ClusterFlags,
    device: DeviceFlags,
    settings: &'a [SharedSetting],
}

impl<'a> BulkJob<'a> {
    pub fn new(
        output: &Option<PathBuf>,
        cluster: &ClusterFlags,
        device: &DeviceFlags,
        settings: &'a [SharedSetting],
    ) -> Self {
        Self { output: output.clone(), cluster: cluster.clone(), device: device.clone(), settings }
    }

    pub fn run(
        self,
        launcher: Option<Launcher>,
        command: impl FnOnce(Option<&mut Cluster>) -> Result<(), Failure> + Send + 'static,
    ) -> Result<ExitCode, Failure> {
        let Some(launcher) = launcher.filter(|launcher| launcher.size > 1) else {
            return command(None).map(|()| ExitCode::SUCCESS);
        };
        let rank = launcher.rank;
        let Some(folder) = self.rendezvous_folder(rank)? else {
            if rank == 0 {
                tracing::warn!(
                    "each rank works through all of its input; to share one, give all ranks the same --output FILE"
                );
            }
            return command(None).map(|()| ExitCode::SUCCESS);
        };
        let status = ranks::serve(launcher, &folder, &self.cluster, &self.device, self.settings, |cluster| {
            command(Some(cluster))
        });
        if rank == 0 {
            drop(fs::remove_dir_all(folder));
        }
        status
    }

    /// A hidden folder beside the output, if another rank has come to it too.
    fn rendezvous_folder(&self, rank: usize) -> Result<Option<PathBuf>, Failure> {
        let is_shareable = |output: &&Path| {
            *output != Path::new("-") && !output.starts_with("/dev") && (output.is_file() || !output.exists())
        };
        let Some(output) = self.output.as_deref().filter(is_shareable) else { return Ok(None) };
        let folder = output.with_file_name(format!(".{}.ranks", output.file_name().unwrap_or_default().display()));
        drop(fs::create_dir(&folder));
        if let Err(error) = fs::write(folder.join(rank.to_string()), "") {
            refuse!(
                "ranks meet beside their output, but cannot write in {}: {error}; choose another --output",
                folder.display()
            );
        }
        let started = Instant::now();
        while started.elapsed() < WAIT_FOR_PEERS {
            if fs::read_dir(&folder).is_ok_and(|entries| entries.count() > 1) {
                return Ok(Some(folder));
            }
            std::thread::sleep(RETRY);
        }
        drop(fs::remove_dir_all(folder));
        Ok(None)
    }
}
