use lockstep_model::decode::beam::MAX_BEAM_SIZE;
use lockstep_spec::setting::{BEAM_SIZE, DECODE_BATCH_SIZE, EXTRA_DECODE_LENGTH, MAX_LENGTH, N_BEST};
use lockstep_spec::{LENGTH_LIMIT, SourceOptions, TranslatorOptions};

use crate::line_encoder::{LineEncoder, line};
use crate::paragraph::Paragraph;
use crate::runners::{SearchRunner, beam_search};
use crate::sentences::warn_if_incomplete;
use crate::{Backend, Error, Model, Translation};

const INPUT: &str = "the input";

pub fn check_options(options: &TranslatorOptions) -> Result<(), Error> {
    let beam_size = options.decode.beam_size;
    Error::check_range(BEAM_SIZE, beam_size, 1..=MAX_BEAM_SIZE)?;
    Error::check_range(N_BEST, options.n_best, 1..=MAX_BEAM_SIZE)?;
    Error::check_range(DECODE_BATCH_SIZE, options.batch_size, 1..=TranslatorOptions::MAX_BATCH_SIZE)?;
    Error::check_range(MAX_LENGTH, options.max_length, 2..=LENGTH_LIMIT)?;
    Error::check_range(EXTRA_DECODE_LENGTH, options.decode.extra_decode_length, 0..=LENGTH_LIMIT)?;
    if options.n_best > beam_size && options.decode.sampling.is_none() {
        return Err(Error::BeamTooNarrow { n_best: options.n_best, beam_size });
    }
    Ok(())
}

/// Beam search with one model on one device.
pub struct Translator {
    runner: SearchRunner,
    encoder: LineEncoder,
    options: TranslatorOptions,
}

impl Model {
    pub fn translator(&self, backend: &Backend, mut options: TranslatorOptions) -> Result<Translator, Error> {
        check_options(&options)?;
        options.keep_within_positions(self.spec());
        let mut runner = SearchRunner::new(self.spec(), beam_search(options), backend)?;
        runner.load_weights(&self.weights)?;
        Ok(Translator { runner, encoder: self.description.line_encoder(), options })
    }
}

impl Translator {
    /// For each sentence its translations, best first. There is at least one, which is blank for a blank sentence.
    pub fn translate(&mut self, sentences: &[impl AsRef<str>]) -> Result<Vec<Vec<Translation>>, Error> {
        let TranslatorOptions { decode, max_length, .. } = self.options;
        let mut lines = Vec::new();
        for (number, sentence) in (1..).zip(sentences) {
            lines.push(Paragraph::whole(
                number,
                self.encoder.source(&line(number, sentence.as_ref()), INPUT, max_length)?,
            ));
        }
        let sources =
            Vec::from_iter(lines.iter().flat_map(|line| line.sources(&self.options, SourceOptions::default())));
        let mut results = self.runner.translate(&sources)?.into_iter().map(Result::ok);
        let mut all = Vec::new();
        for paragraph @ &Paragraph { line, .. } in &lines {
            let found = paragraph.translations(&mut results, &self.encoder.vocabulary, &self.options);
            let found =
                found.ok_or_else(|| Error::NotANumber { file: INPUT.into(), line, precision: decode.precision })?;
            warn_if_incomplete(&found[0], &decode, INPUT, line);
            all.push(found);
        }
        Ok(all)
    }
}
