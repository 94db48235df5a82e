//! `lockstep score`

use std::path::Path;

use lockstep_coordinator::cluster::Cluster;
use lockstep_coordinator::counted;
use lockstep_coordinator::inference::{Inference, InferenceConfig};
use lockstep_engine::Error;
use lockstep_spec::{PairScore, ScorerOptions};
use lockstep_text::{Line, LineReader, PairFiles, SpreadsheetSigns};
use serde::Serialize;

use crate::bulk::{Stream, is_file};
use crate::failure::{Failure, refuse};
use crate::flags::ScoreFlags;
use crate::output::json;
use crate::{models, signals};

#[derive(Serialize)]
struct JsonLine<'a> {
    /// `None` for a pair that is too long, untranslated or skipped.
    log_probability: Option<f64>,
    tokens: u32,
    /// Why the pair was skipped.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
}

pub fn run(flags: &ScoreFlags, mut cluster: Option<&mut Cluster>) -> Result<(), Failure> {
    let pairs = match (&flags.source, &flags.target, &flags.tsv, &flags.corpus) {
        (Some(source), Some(target), ..) => PairFiles::Sides([source, target]),
        (_, _, Some(tsv), _) => PairFiles::Tsv(tsv),
        (.., Some(corpus)) => PairFiles::Corpus(corpus),
        _ => refuse!(
            "scoring needs --source FILE and --target FILE, or --tsv FILE, or --corpus FILE; see `lockstep score --help`"
        ),
    };
    let inputs = pairs.paths();
    let sides = flags.columns.sides(&flags.languages);
    let output = flags.output.as_deref().unwrap_or(Path::new("-"));
    if flags.bulk.resume && cluster.is_none() {
        signals::stop_as_resumable()?;
    }
    if inputs.iter().all(|&input| is_file(input) && input != Path::new("-")) {
        // The files are checked first, since scores of pairs that do not belong together are worse than none.
        let is_fatal = |error: &lockstep_text::Error| !flags.bulk.skip_bad_lines || error.bad_line().is_none();
        let check = || pairs.stream(&sides)?.filter_map(Result::err).find(is_fatal).map_or(Ok(()), Err);
        Cluster::while_idle(cluster.as_deref_mut(), check)?;
    }
    let options = ScorerOptions { precision: flags.dtype, max_length: flags.max_length, ..ScorerOptions::default() };
    let models = models::folders_for_job(&flags.model, cluster.as_deref_mut())?;
    let config = flags.workers.inference(models, &flags.languages, &flags.device);
    let config = InferenceConfig { ids: flags.ids, timeout: flags.cluster.network().timeout, ..config };
    let (mut model, options) = Inference::scorer(&config, options, cluster)?;

    let encode = {
        let files = inputs.map(LineReader::name_of);
        let encoder = model.description.line_encoder();
        let mut signs = flags.tsv.as_ref().map(|_| SpreadsheetSigns::default());
        move |pair: Option<[Line; 2]>| {
            let Some(pair @ [source, target]) = &pair else { return Ok((None, Default::default())) };
            for warning in signs
                .iter_mut()
                .flat_map(|signs| signs.warnings([&source.text, &target.text], &files[0], source.number))
            {
                tracing::warn!("{warning}");
            }
            Ok((Some(source.number), encoder.pair(pair, &files, options.max_length)?))
        }
    };
    let not_a_number = |line| Error::NotANumber { file: LineReader::name_of(inputs[1]), line, precision: flags.dtype };
    let placeholder = |error: &str| line(PairScore::default(), Some(error), flags.json);
    let stream = Stream { inputs: &inputs, output, flags: &flags.bulk, verb: "scored", placeholder: &placeholder };
    let mut untranslated = 0;
    stream.run(&mut model, pairs.stream(&sides)?, encode, |model, blocks| {
        let numbers = Vec::from_iter(blocks.iter().flatten().map(|&(number, _)| number));
        untranslated += numbers.iter().filter(|number| number.is_none()).count();
        let scores =
            model.score(blocks.into_iter().map(|block| block.into_iter().map(|(_, pair)| pair).collect()).collect())?;
        let answer = |(number, score): (Option<u64>, Option<_>)| {
            Ok(line(score.ok_or_else(|| not_a_number(number.unwrap_or_default()))?, None, flags.json))
        };
        Ok(numbers.into_iter().zip(scores).map(answer).collect())
    })?;
    if untranslated > 0 {
        tracing::warn!("{} got no score", counted(untranslated, "untranslated record"));
    }
    Ok(())
}

fn line(score: PairScore, error: Option<&str>, as_json: bool) -> String {
    let log_probability = (score.tokens > 0).then_some(score.log_probability);
    if as_json {
        json(&JsonLine { log_probability, tokens: score.tokens, error })
    } else {
        format!("{:.6}", log_probability.unwrap_or(f64::NEG_INFINITY))
    }
}
