//! The last lines of a run: its loss curve and its figures, from step 0 however often it was resumed.

use std::path::Path;

use lockstep_checkpoint::{Criterion, Metrics, Ranking, TrainEvent};
use lockstep_spec::{Metric, Retention};

const COLUMNS: usize = 60;
const ROWS: usize = 6;
const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn show(run_folder: &Path, retention: Retention) {
    match lines(run_folder, retention) {
        Ok(lines) => lines.iter().for_each(|line| tracing::info!("{line}")),
        Err(error) => tracing::warn!("{error}, so there is no summary"),
    }
}

fn lines(run_folder: &Path, retention: Retention) -> Result<Vec<String>, lockstep_checkpoint::Error> {
    let events = Metrics::train_events(run_folder)?;
    let scores = Metrics::scores(run_folder)?;
    let Some(TrainEvent { epoch, target_tokens, skipped_steps, step, .. }) = events.last() else { return Ok(vec![]) };
    let losses = events.iter().filter_map(|event| Some((event.step, event.loss.filter(|&loss| loss > 0.0)?)));
    let mut lines = curve(&Vec::from_iter(losses));
    let skipped = if *skipped_steps > 0 { format!(", {skipped_steps} of them skipped") } else { String::new() };
    lines.push(format!("in all: {step} steps{skipped}, {epoch:.2} epochs, {target_tokens} target tokens"));
    if let Some(criterion) = Criterion::latest(retention, &scores).filter(|_| scores.len() > 1)
        && let ranking = Ranking::new(criterion, &scores)
        && let Some(&step) = ranking.best_first().first()
    {
        let extreme = if retention.metric == Metric::Loss { "lowest" } else { "highest" };
        let figure = ranking.criterion.figure(ranking.merit(step).expect("it is ranked"));
        let (metric, value) = figure.split_once(' ').expect("it has a name");
        lines.push(format!("{extreme} {metric} on {}: {value} at step {step}", ranking.criterion.set_names(&scores)));
    }
    Ok(lines)
}

/// Bars on a log scale, which keeps the first steps from flattening the rest. `points` are in order of their steps.
fn curve(points: &[(u64, f64)]) -> Vec<String> {
    let [(first, _), _, .., (last, _)] = *points else { return vec![] };
    let edge = |column: usize| {
        let step = first as f64 + (last as f64 - first as f64) * column as f64 / (COLUMNS - 1) as f64;
        points.partition_point(|point| (point.0 as f64) < step).min(points.len() - 1)
    };
    // A loss is a mean over the steps before it, so a column with no point of its own takes the next.
    let bars = Vec::from_iter((0..COLUMNS).map(|column| {
        let own = &points[edge(column)..edge(column + 1).max(edge(column) + 1)];
        own.iter().map(|point| point.1).sum::<f64>() / own.len() as f64
    }));
    let (low, high) = bars.iter().fold((f64::MAX, 0.0_f64), |(low, high), &bar| (low.min(bar), high.max(bar)));
    let height = |bar: f64| 1 + ((bar / low).ln() / (high / low).ln() * (8 * ROWS - 1) as f64).round() as usize;

    let mut lines = Vec::from_iter((0..ROWS).rev().map(|row| {
        let label = match row {
            0 => format!("{low:.3}"),
            _ if row == ROWS - 1 => format!("loss {high:.3}"),
            _ => String::new(),
        };
        let cells = String::from_iter(bars.iter().map(|&bar| EIGHTHS[height(bar).saturating_sub(8 * row).min(8)]));
        format!("{label:>11} │{}", cells.trim_end())
    }));
    lines.push(format!("{:>11}  {first:<half$}{last:>half$}", "step", half = COLUMNS / 2));
    lines
}
