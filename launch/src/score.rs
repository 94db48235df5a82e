//! `lockstep score`

use std::path::Path;

use lockstep_coordinator::inference::Inference;
use lockstep_engine::Error;
use lockstep_spec::{PairScore, ScorerOptions};
use lockstep_text::{Line, LineReader, PairFiles, SpreadsheetSigns};
use serde::Serialize;

use crate::failure::{Failure, refuse};
use crate::flags::ScoreFlags;
use crate::models;
use crate::output::json;
use crate::stream::{BATCHES_IN_A_WINDOW, Stream, is_file};

#[derive(Serialize)]
struct JsonLine {
    /// `None` for a pair that is too long.
    log_probability: Option<f64>,
    tokens: u32,
}

pub fn run(flags: &ScoreFlags) -> Result<(), Failure> {
    let pairs = match (&flags.source, &flags.target, &flags.tsv, &flags.corpus) {
        (Some(source), Some(target), ..) => PairFiles::Sides([source, target]),
        (_, _, Some(tsv), _) => PairFiles::Tsv(tsv),
        (.., Some(corpus)) => PairFiles::Corpus(corpus),
        _ => refuse!(
            "scoring needs --source FILE and --target FILE, or --tsv or --corpus FILE; see `lockstep score --help`"
        ),
    };
    let inputs = pairs.paths();
    let sides = flags.columns.sides(&flags.languages);
    let output = flags.output.as_deref().unwrap_or(Path::new("-"));
    let is_file = inputs.iter().all(|input| is_file(input));
    if is_file && !inputs.contains(&Path::new("-")) {
        // The files are checked first, since scores of pairs that do not belong together are worse than none.
        pairs.stream(&sides)?.try_for_each(|pair| pair.map(drop))?;
    }
    let options = ScorerOptions { precision: flags.dtype, max_length: flags.max_length, ..ScorerOptions::default() };
    let config = flags.workers.inference(models::folder(&flags.model)?, flags.ids, &flags.languages, &flags.device);
    let (mut model, options) = Inference::scorer(&config, options)?;

    let encode = {
        let files = inputs.map(LineReader::name_of);
        let encoder = model.encoder.clone();
        move |pair: [Line; 2]| Ok((pair[0].number, encoder.pair(&pair, &files, options.max_length)?))
    };
    let not_a_number = |line| Error::NotANumber { file: LineReader::name_of(inputs[1]), line, precision: flags.dtype };
    let stream = Stream { output, window: BATCHES_IN_A_WINDOW * model.sentences_at_once, is_file, verb: "scored" };
    let mut tsv = flags.tsv.as_deref().map(|path| (LineReader::name_of(path), SpreadsheetSigns::default()));
    let checked = pairs.stream(&sides)?.filter_map(Result::transpose).map(move |pair| {
        let [source, target] = pair?;
        if let Some((file, signs)) = &mut tsv {
            for warning in signs.warnings([&source.text, &target.text], file, source.number) {
                tracing::warn!("{warning}");
            }
        }
        Ok([source, target])
    });
    stream.run(checked, encode, |window| {
        let (numbers, pairs): (Vec<_>, _) = window.into_iter().unzip();
        let scores = numbers.into_iter().zip(model.score(pairs)?);
        Ok(scores.map(|(number, score)| Ok(line(score.ok_or_else(|| not_a_number(number))?, flags.json))).collect())
    })
}

fn line(score: PairScore, as_json: bool) -> String {
    let log_probability = (score.tokens > 0).then_some(score.log_probability);
    if as_json {
        json(&JsonLine { log_probability, tokens: score.tokens })
    } else {
        format!("{:.6}", log_probability.unwrap_or(f64::NEG_INFINITY))
    }
}
