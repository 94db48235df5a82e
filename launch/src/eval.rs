//! `lockstep eval`

use std::ops::ControlFlow;

use lockstep_checkpoint::{Likelihood, Score};
use lockstep_coordinator::cluster::Cluster;
use lockstep_coordinator::evaluate::{EvalConfig, Scope, evaluate};
use lockstep_coordinator::guard::Guard;

use crate::failure::{Failure, refuse};
use crate::flags::EvalFlags;
use crate::output::{Output, json};
use crate::{models, signals};

pub fn run(flags: &EvalFlags, guard: Guard, mut cluster: Option<&mut Cluster>) -> Result<(), Failure> {
    let mut config = config(flags, guard);
    if config.test_sets.is_empty() {
        refuse!(
            "evaluation needs --bleu-source FILE and --bleu-ref FILE, or --bleu-tsv or --bleu-corpus FILE; see `lockstep eval --help`"
        );
    }
    config.others = models::folders_for_job(&flags.model, cluster.as_deref_mut())?;
    config.model = config.others.remove(0);
    if cluster.is_none() {
        signals::listen(None)?;
    }
    let mut has_heading = false;
    let mut print = |scores: &[Score]| {
        let lines = if flags.json {
            scores.iter().map(json).collect()
        } else if config.scope == Scope::One {
            scores.iter().map(line).collect()
        } else {
            table_rows(scores, !std::mem::replace(&mut has_heading, true))
        };
        Output::standard().lines(lines).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    };
    evaluate(&config, cluster, &mut print)?.break_value().map_or(Ok(()), Err)
}

fn config(flags: &EvalFlags, guard: Guard) -> EvalConfig {
    EvalConfig {
        model: flags.model[0].clone(),
        others: Vec::new(),
        scope: match (flags.watch, flags.all) {
            (true, _) => Scope::Watch,
            (false, true) => Scope::All,
            (false, false) => Scope::One,
        },
        output_dir: flags.output_dir.clone(),
        test_sets: flags.test_sets.files(flags.columns.sides(&flags.languages)),
        metric_command: flags.test_sets.metric_command.clone(),
        search: flags.decode.apply(flags.search.request()),
        languages: flags.languages.languages(),
        label_smoothing: flags.label_smoothing,
        ids: flags.ids,
        device: flags.device.options(),
        workers: flags.workers.wanted(),
        timeout: flags.cluster.network().timeout,
        guard,
    }
}

fn line(score: &Score) -> String {
    let step = score.step.map(|step| format!("step {step}  ")).unwrap_or_default();
    format!("{step}{}  sentences {}  {}", summary(score), score.sentences, score.signature)
}

/// A row for each of one step's `scores`.
fn table_rows(scores: &[Score], with_heading: bool) -> Vec<String> {
    let width = scores.iter().map(|score| score.set.chars().count()).fold("set".len(), usize::max);
    let mut lines = Vec::new();
    if with_heading {
        lines.push(format!("BLEU is {}", scores[0].signature));
        let others = scores.iter().filter(|score| score.signature != scores[0].signature);
        lines.extend(others.map(|score| format!("BLEU of {} is {}", score.set, score.signature)));
        lines.push(format!("    step  {:width$}    BLEU  uncased    chrF    loss  perplexity  accuracy", "set"));
    }
    for Score { step, set, bleu, bleu_uncased, chrf, command, likelihood, .. } in scores {
        let step = step.unwrap_or_default();
        let [loss, perplexity, accuracy] = figures(likelihood);
        lines.push(format!(
            "{step:>8}  {set:width$}  {bleu:>6.2}  {bleu_uncased:>7.2}  {chrf:>6.2}  {loss:>6.3}  {perplexity:>10.2}  \
             {accuracy:>7.1}%{}",
            command_score(*command)
        ));
    }
    lines
}

pub fn summary(Score { set, bleu, bleu_uncased, chrf, command, likelihood, .. }: &Score) -> String {
    let [loss, perplexity, accuracy] = figures(likelihood);
    format!(
        "{set}  BLEU {bleu:.2}  uncased {bleu_uncased:.2}  chrF {chrf:.2}  loss {loss:.3}  perplexity {perplexity:.2}  \
         accuracy {accuracy:.1}%{}",
        command_score(*command)
    )
}

fn command_score(score: Option<f64>) -> String {
    score.map(|score| format!("  command {score:.4}")).unwrap_or_default()
}

/// The loss, the perplexity and the accuracy in percent.
fn figures(&Likelihood { loss, perplexity, accuracy, .. }: &Likelihood) -> [f64; 3] {
    [loss, perplexity, accuracy.map(|share| 100.0 * share)].map(|figure| figure.unwrap_or(f64::NAN))
}
