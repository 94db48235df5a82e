//! Runs a command by itself, or on rank 0 of those that a launcher started.

use std::path::Path;
use std::process::ExitCode;

use lockstep_coordinator::cluster::{Cluster, Launcher, Rank, SharedSetting, direct_nccl};
use lockstep_coordinator::guard::Guard;

use crate::failure::{Failure, refuse};
use crate::flags::{ClusterFlags, DeviceFlags, EvalFlags, TrainFlags};
use crate::{eval, hub};

pub fn train(
    launcher: Option<Launcher>,
    flags: TrainFlags,
    shared: &[SharedSetting],
    command: fn(&TrainFlags, Option<&mut Cluster>) -> Result<(), Failure>,
) -> Result<ExitCode, Failure> {
    // A lone rank that is asked for several workers starts them itself.
    let Some(launcher) = launcher.filter(|launcher| launcher.size > 1 || flags.workers.unwrap_or(1) == 1) else {
        on_this_host(|| command(&flags, None))?;
        return Ok(ExitCode::SUCCESS);
    };
    let Some(folder) = &flags.model_dir else { refuse!("ranks meet in the run's folder; pass --model-dir RUN") };
    flags.config(folder).check_paths()?;
    let own_flags = flags.clone();
    serve(launcher, folder, &flags.cluster, &flags.device, shared, move |cluster| command(&own_flags, Some(cluster)))
}

pub fn evaluate(
    launcher: Option<Launcher>,
    flags: EvalFlags,
    shared: &[SharedSetting],
    guard: Guard,
) -> Result<ExitCode, Failure> {
    let Some(mut launcher) = launcher.filter(|launcher| launcher.size > 1) else {
        eval::run(&flags, guard, None)?;
        return Ok(ExitCode::SUCCESS);
    };
    // The job that trains in the same folder is another, even if its launcher cannot tell.
    launcher.job += " eval";
    let folder = flags.output_dir.as_deref().unwrap_or(&flags.model[0]);
    if hub::is_name(folder) {
        refuse!("ranks need a folder to meet in; pass --output-dir FOLDER");
    }
    if flags.output_dir.is_none() && !flags.watch && !folder.is_dir() {
        refuse!("there is no folder {}; give a model's folder, or the --model-dir of a run", folder.display());
    }
    let own_flags = flags.clone();
    serve(launcher, folder, &flags.cluster, &flags.device, shared, move |cluster| {
        eval::run(&own_flags, guard, Some(cluster))
    })
}

/// Runs `command` with NCCL kept to loopback.
pub fn on_this_host<T>(command: impl FnOnce() -> T) -> T {
    // SAFETY: no command has begun, so there is no other thread.
    unsafe { direct_nccl(false, None) };
    command()
}

pub fn serve(
    launcher: Launcher,
    folder: &Path,
    cluster: &ClusterFlags,
    device: &DeviceFlags,
    settings: &[SharedSetting],
    command: impl FnOnce(&mut Cluster) -> Result<(), Failure> + Send + 'static,
) -> Result<ExitCode, Failure> {
    let report = |error| Failure::from(error).announce();
    let rank = Rank { launcher, folder, network: cluster.network(), device: device.options(), settings, report };
    let coordinate = |cluster: &mut Cluster| command(cluster).map_or_else(Failure::announce, |()| 0);
    // SAFETY: no command has begun, so there is no other thread.
    Ok(unsafe { rank.serve(coordinate) }?.into())
}
