//! Which folders are served, and whether they have changed.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use lockstep_checkpoint::Run;

/// The latest change to a model's folder or to a file in it.
type Stamp = Option<(i64, i64)>;

pub struct Watch {
    models: Vec<PathBuf>,
    is_on: bool,
    stamps: Vec<Stamp>,
}

impl Watch {
    pub fn new(models: &[PathBuf], is_on: bool) -> Self {
        let mut watch = Self { models: models.into(), is_on, stamps: Vec::new() };
        watch.has_changed();
        watch
    }

    pub fn folders(&self) -> Vec<PathBuf> {
        self.models.clone()
    }

    /// Whether any has, since the last call.
    pub fn has_changed(&mut self) -> bool {
        if !self.is_on {
            return false;
        }
        // A run that has had a best model is followed there for good, since that is missing while it is replaced.
        for model in &mut self.models {
            let best = Run::new(model).best_folder();
            if best.is_dir() {
                *model = best;
            }
        }
        let stamps = Vec::from_iter(self.models.iter().map(|folder| stamp(folder)));
        std::mem::replace(&mut self.stamps, stamps) != self.stamps
    }
}

fn stamp(folder: &Path) -> Stamp {
    let run = Run::new(folder);
    let newest = run.steps().ok().and_then(|steps| steps.into_iter().max());
    let model = newest.map_or(folder.into(), |step| run.checkpoint_folder(step));
    let files = model.read_dir().ok()?.flatten().map(|entry| entry.path());
    files.chain([model]).filter_map(|path| path.metadata().ok()).map(|found| (found.ctime(), found.ctime_nsec())).max()
}
