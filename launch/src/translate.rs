//! `lockstep translate`

use std::path::Path;

use lockstep_coordinator::cluster::Cluster;
use lockstep_coordinator::inference::{Inference, InferenceConfig};
use lockstep_engine::Error;
use lockstep_engine::paragraph::Paragraph;
use lockstep_engine::sentences::{Translation, warn_if_incomplete};
use lockstep_spec::{SearchRequest, Source, SourceOptions};
use lockstep_text::{Line, LineReader};
use serde::Serialize;

use crate::bulk::Stream;
use crate::failure::{Failure, refuse};
use crate::flags::TranslateFlags;
use crate::output::json;
use crate::profile::{milliseconds, op_table};
use crate::{models, signals};

#[derive(Serialize)]
struct JsonLine<'a> {
    hypotheses: &'a [Translation],
    /// Why the line was skipped.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
}

pub fn run(flags: &TranslateFlags, mut cluster: Option<&mut Cluster>) -> Result<(), Failure> {
    let sampling = flags.sampling.sampling();
    let request = SearchRequest { n_best: flags.n_best, sampling, ..flags.decode.apply(flags.search.request()) };
    if flags.n_best > 1 && !flags.json {
        refuse!("--n-best {} needs --json, so that each input line still gets one output line", flags.n_best);
    }
    if flags.bulk.resume && cluster.is_none() {
        signals::stop_as_resumable()?;
    }
    let input = flags.input.as_deref().unwrap_or(Path::new("-"));
    let output = flags.output.as_deref().unwrap_or(Path::new("-"));
    let models = models::folders_for_job(&flags.model, cluster.as_deref_mut())?;
    let config = flags.workers.inference(models, &flags.languages, &flags.device);
    let config = InferenceConfig { ids: flags.ids, timeout: flags.cluster.network().timeout, ..config };
    let (mut model, options) = Inference::translator(&config, &request, cluster)?;
    let reader = LineReader::open(input)?;
    let file = reader.name().to_owned();

    let encode = {
        let file = file.clone();
        let encoder = model.description.line_encoder();
        let segmenter = model.description.segmenter(flags.languages.source_lang.as_deref());
        let splits = flags.split_sentences;
        move |line: Line| match splits {
            true => encoder.split(&line, &segmenter, &file, options.max_length),
            false => encoder.unsplit(&line, &segmenter, &file, options.max_length),
        }
    };
    let placeholder = |error: &str| match flags.json {
        true => json(&JsonLine { hypotheses: &[Translation::blank()], error: Some(error) }),
        false => String::new(),
    };
    let stream = Stream { inputs: &[input], output, flags: &flags.bulk, verb: "translated", placeholder: &placeholder };
    let mut wants_profile = flags.profile;
    stream.run(&mut model, reader, encode, |model, blocks| {
        let sources_of = |block: &Vec<Paragraph>| {
            Vec::from_iter(block.iter().flat_map(|line| line.sources(&options, SourceOptions::default())))
        };
        let sources = Vec::from_iter(blocks.iter().map(sources_of));
        let mut sentences = sources.iter().flatten().filter(|source| !source.ids.is_empty()).peekable();
        if wants_profile && sentences.peek().is_some() {
            wants_profile = false;
            show_profile(model, sentences.take(options.batch_size).cloned().collect())?;
        }
        let mut results = model.translate(sources)?.into_iter();
        let answer = |paragraph @ &Paragraph { line, .. }: &Paragraph| {
            let not_a_number = || Error::NotANumber { file: file.clone(), line, precision: options.decode.precision };
            let mut found = paragraph
                .translations(&mut results, &model.description.vocabulary, &options)
                .ok_or_else(not_a_number)?;
            warn_if_incomplete(&found[0], &options.decode, &file, line);
            Ok(if flags.json { json(&JsonLine { hypotheses: &found, error: None }) } else { found.swap_remove(0).text })
        };
        Ok(blocks.iter().flatten().map(answer).collect())
    })?;
    if wants_profile {
        tracing::warn!("{file} has no sentence, so --profile has nothing to time");
    }
    Ok(())
}

fn show_profile(model: &mut Inference<'_>, batch: Vec<Source>) -> Result<(), lockstep_coordinator::Error> {
    let profile = model.profile(batch)?;
    let encoder = format!("the encoder (sentences: {}, tokens: {})", profile.sentences, profile.source_tokens);
    let decoder = format!("decoding step {} (hypotheses: {})", profile.step, profile.hypotheses);
    for (part, times) in [(encoder, &profile.encoder), (decoder, &profile.decoder)] {
        tracing::info!("time per op, of {:.3} ms in {part}:", milliseconds(times));
        for line in op_table(times) {
            tracing::info!("{line}");
        }
    }
    Ok(())
}
