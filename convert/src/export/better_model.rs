//! A run's folder stands for its newest model, which may not be its best.

use std::path::Path;

use lockstep_checkpoint::{Criterion, Metrics, Model, Ranking, Run, TrainerState};
use lockstep_spec::setting::MODEL;

/// Warns if `folder` is a run whose best model scored better than `newest`, or if only the best has a score.
pub fn warn_of_better_model(folder: &Path, newest: &Model) {
    if let Some(comparison) = compare(folder, newest) {
        let best = Run::new(folder).best_folder();
        tracing::warn!("{comparison}; to export the best model, pass {MODEL} {}", best.display());
    }
}

fn compare(folder: &Path, newest: &Model) -> Option<String> {
    let step = newest.step().filter(|_| newest.folder() != folder)?;
    let best_step = Model::open(&Run::new(folder).best_folder()).ok()?.step()?;
    let retention = newest.trainer_state::<TrainerState>()?.retention;
    let scores = Metrics::scores(folder).ok()?;
    let until_best = &scores[..=scores.iter().rposition(|score| score.step == Some(best_step))?];
    let ranking = Ranking::new(Criterion::latest(retention, until_best)?, &scores);
    let criterion = &ranking.criterion;
    let best = ranking.merit(best_step)?;
    let own = match ranking.merit(step) {
        Some(own) if own >= best => return None,
        Some(own) => criterion.figure(own),
        None => "no score".into(),
    };
    Some(format!(
        "this is the newest checkpoint, step {step}, with {own} on {}, where step {best_step} has {}",
        criterion.set_names(&scores),
        criterion.figure(best)
    ))
}
