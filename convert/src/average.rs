//! Checkpoint averaging: the elementwise mean of several models' weights.

use std::path::{Path, PathBuf};

use lockstep_checkpoint::{Criterion, Metrics, Model, Ranking, Run, Tensor, Tensors, TrainerState, save_model};
use lockstep_engine::vocabulary;
use lockstep_engine::weights::finite_weights;
use lockstep_spec::config_file::ModelConfig;
use lockstep_spec::{Metric, Retention};

use crate::Error;

const DEFAULT_COUNT: usize = 5;
/// The cosine similarity below which weights count as unrelated. Models from different seeds have about 0.
const LEAST_SIMILARITY: f64 = 0.3;

/// Which models to average.
#[derive(Clone, Copy, Debug)]
pub enum Selection<'a> {
    Models(&'a [PathBuf]),
    /// A run's newest checkpoints that are not damaged. Without a count, up to five of the same kind as the newest.
    Last {
        run: &'a Path,
        count: Option<usize>,
    },
    /// The checkpoints that scored best during training. Without a metric, by the one that the run went by.
    Best {
        run: &'a Path,
        count: usize,
        metric: Option<Metric>,
    },
}

/// Writes the mean to the new folder `output`, and returns the models that went into it.
pub fn average(selection: Selection<'_>, output: &Path) -> Result<Vec<Model>, Error> {
    // Every model is opened before any is read, so that a live run's pruning cannot take one away.
    let models = match selection {
        Selection::Models(folders) => open_all(folders)?,
        Selection::Last { run, count } => last(run, count)?,
        Selection::Best { run, count, metric } => open_all(&best(run, count, metric)?)?,
    };
    let first = models.first().ok_or(Error::NoModels)?;
    let spec = first.spec()?;
    let first_vocabulary = vocabulary::of_model(first, spec)?;

    let mut sums = Tensors::<Vec<f64>>::new();
    for model in &models {
        let is_alike = model.spec()? == spec
            && match (&first_vocabulary, vocabulary::of_model(model, spec)?) {
                (Some(first), Some(other)) => first.same_as(&other),
                (first, other) => first.is_none() && other.is_none(),
            };
        if !is_alike {
            return Err(Error::Mismatch { first: first.folder().into(), other: model.folder().into() });
        }
        let weights = finite_weights(model, spec, "leave that model out")?;
        if let Some(similarity) = similarity(&sums, &weights).filter(|&similarity| similarity < LEAST_SIMILARITY) {
            tracing::warn!(
                "{} is unrelated to the models before it (their weights have a cosine similarity of {similarity:.2}), so \
                 the mean will translate badly; average nearby checkpoints of one run, or models fine-tuned from one",
                model.folder().display()
            );
        }
        for (name, Tensor { shape, values }) in weights {
            let sum = sums.entry(name).or_insert_with(|| Tensor { shape, values: vec![0.0; values.len()] });
            sum.values.iter_mut().zip(values).for_each(|(sum, value)| *sum += f64::from(value));
        }
    }
    let mut means = <Tensors>::new();
    for (name, Tensor { shape, values }) in sums {
        let values = values.into_iter().map(|sum| (sum / models.len() as f64) as f32).collect();
        means.insert(name, Tensor { shape, values });
    }
    let config = ModelConfig { spec, notes: first.notes()? };
    save_model(output, &config, &means, first.tokenizer()?.as_deref())?;
    Ok(models)
}

/// The cosine similarity of the matrices, or `None` if there are no `sums` yet. Vectors are left out, since the norms'
/// scales are near 1 in every model.
fn similarity(sums: &Tensors<Vec<f64>>, weights: &Tensors) -> Option<f64> {
    let mut product = 0.0;
    let mut squares = [0.0; 2];
    for (name, sum) in sums.iter().filter(|(_, sum)| sum.shape.len() == 2) {
        for (&sum, &weight) in sum.values.iter().zip(&weights.get(name)?.values) {
            product += sum * f64::from(weight);
            squares[0] += sum * sum;
            squares[1] += f64::from(weight).powi(2);
        }
    }
    Some(product / (squares[0] * squares[1]).sqrt()).filter(|cosine| cosine.is_finite())
}

fn open_all(folders: &[PathBuf]) -> Result<Vec<Model>, Error> {
    folders.iter().map(|folder| Ok(Model::open(folder)?)).collect()
}

fn last(folder: &Path, count: Option<usize>) -> Result<Vec<Model>, Error> {
    let run = Run::new(folder);
    let opened = run.steps()?.into_iter().rev().filter_map(|step| {
        Model::open(&run.checkpoint_folder(step))
            .inspect_err(|error| tracing::warn!("step {step} is left out: {error}"))
            .ok()
    });
    let mut models = Vec::from_iter(opened.take(count.unwrap_or(DEFAULT_COUNT)));
    let Some(newest) = models.first() else {
        Model::open(folder)?;
        return Err(Error::NotARun { folder: folder.into() });
    };
    if count.is_none() {
        // A run's checkpoints are float models until it has ranges, and step 0 is the model before fine-tuning.
        let newest_spec = newest.spec()?;
        let is_alike = |model: &&Model| model.step() != Some(0) && model.spec().is_ok_and(|spec| spec == newest_spec);
        models.truncate(1 + models[1..].iter().take_while(is_alike).count());
    } else if count > Some(models.len()) {
        return Err(Error::TooFewCheckpoints { run: folder.into(), found: models.len() });
    }
    models.reverse();
    Ok(models)
}

fn best(folder: &Path, count: usize, metric: Option<Metric>) -> Result<Vec<PathBuf>, Error> {
    let scores = Metrics::scores(folder)?;
    let recorded = || Some(Model::open(folder).ok()?.trainer_state::<TrainerState>()?.retention);
    let retention = recorded().unwrap_or_default();
    let criterion = Criterion::latest(Retention { metric: metric.unwrap_or(retention.metric), ..retention }, &scores);
    let criterion = criterion.ok_or_else(|| Error::NoScores { run: folder.into() })?;
    let mut steps = Ranking::new(criterion, &scores).best_first();
    if steps.len() < count {
        return Err(Error::TooFewScores { run: folder.into(), found: steps.len() });
    }
    steps.truncate(count);
    steps.sort();

    let run = Run::new(folder);
    let step_of_best = Model::open(&run.best_folder()).ok().and_then(|best| best.step());
    let find = |step| match run.checkpoint_folder(step) {
        checkpoint if checkpoint.exists() => Ok(checkpoint),
        _ if step_of_best == Some(step) => Ok(run.best_folder()),
        _ => Err(Error::Pruned { run: folder.into(), step, count }),
    };
    steps.into_iter().map(find).collect()
}
