//! From a MODEL on the command line to a folder.

use std::path::{Path, PathBuf};

use lockstep_coordinator::cluster::Cluster;

use crate::failure::Failure;
use crate::hub;

pub fn folder(model: &Path) -> Result<PathBuf, Failure> {
    if hub::is_name(model) { hub::download(model) } else { Ok(model.into()) }
}

/// As [`folder`], on rank 0 while the other ranks wait.
pub fn folder_for_job(model: &Path, cluster: Option<&mut Cluster>) -> Result<PathBuf, Failure> {
    Cluster::while_idle(cluster, || folder(model))
}

pub fn folders_for_job(models: &[PathBuf], mut cluster: Option<&mut Cluster>) -> Result<Vec<PathBuf>, Failure> {
    models.iter().map(|model| folder_for_job(model, cluster.as_deref_mut())).collect()
}
