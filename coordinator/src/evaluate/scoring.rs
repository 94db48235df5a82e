//! How a model is scored on test sets. Training and evaluation jobs share this, so their scores agree.

use std::time::{Duration, Instant};

use lockstep_checkpoint::{Likelihood, Model, Score};
use lockstep_engine::description::Description;
use lockstep_engine::line_encoder::line;
use lockstep_engine::sentences::translations;
use lockstep_protocol::{Answer, EvaluatorSetup, Task};
use lockstep_spec::setting::EXTRA_DECODE_LENGTH;
use lockstep_spec::{Ensemble, LENGTH_LIMIT, PairScore, Place, Processor, ScorerOptions, Source, TranslatorOptions};
use lockstep_text::{BleuOptions, Line, Pair, Side, Vocabulary, bleu, chrf};

use super::{EvalOptions, Evaluators, MetricCommand, TestSet};
use crate::Error;

/// Test sets in one model's vocabulary.
pub struct EncodedTestSets {
    options: EvalOptions,
    command: Option<MetricCommand>,
    vocabulary: Vocabulary,
    sets: Vec<EncodedTestSet>,
}

struct EncodedTestSet {
    text: TestSet,
    sources: Vec<Vec<u32>>,
    references: Vec<Vec<u32>>,
    /// Tokenizing the sources counts towards the speed that is reported.
    time_to_encode: Duration,
}

/// How a model did on one test set.
pub struct TestResult {
    pub score: Score,
    pub translations: Vec<String>,
    /// Names the first line whose scores were not numbers. Such lines count as blank.
    pub not_a_number: Option<lockstep_engine::Error>,
    /// The lines whose search reached the length limit.
    pub cut_lines: Vec<u64>,
}

impl EncodedTestSets {
    pub fn new(
        texts: Vec<TestSet>,
        options: EvalOptions,
        command: Option<MetricCommand>,
        model: &Description,
    ) -> Result<Self, Error> {
        let max_length = options.translator.max_length;
        let longest_reference = model.ensemble.within_positions(4 * max_length).min(LENGTH_LIMIT);
        let mut sets = Vec::new();
        for text in texts {
            // Each set gets its own warnings.
            let encoder = model.line_encoder();
            let [source_file, reference_file] = &text.files;
            let started = Instant::now();
            let sources = lines(&text.sources).map(|line| encoder.source(&line, source_file, max_length));
            let sources = sources.collect::<Result<_, _>>()?;
            let time_to_encode = started.elapsed();
            let references = lines(&text.references)
                .map(|line| encoder.truncated(Side::Target, &line, reference_file, longest_reference));
            let references = references.collect::<Result<_, _>>()?;
            let set = EncodedTestSet { text, sources, references, time_to_encode };
            set.check_references_fit(options.translator.decode.extra_decode_length);
            sets.push(set);
        }
        Ok(Self { options, command, vocabulary: model.vocabulary.clone(), sets })
    }

    /// Each set's name and pairs.
    pub fn pairs(&self) -> impl Iterator<Item = (&str, Vec<Pair<'_>>)> {
        self.sets.iter().map(|set| (set.text.name.as_str(), set.pairs().collect()))
    }

    /// An evaluator's setup, with no more memory than these sentences need.
    pub fn setup(&self, ensemble: Ensemble, processor: Processor, place: Place) -> EvaluatorSetup {
        let longest_source = self.sets.iter().flat_map(|set| &set.sources).map(Vec::len).fold(1, usize::max);
        let longest_side =
            self.sets.iter().flat_map(|set| &set.references).map(Vec::len).fold(longest_source, usize::max);
        let translator = TranslatorOptions { n_best: 1, max_length: longest_source, ..self.options.translator };
        let scorer = ScorerOptions {
            precision: translator.decode.precision,
            label_smoothing: self.options.label_smoothing,
            max_length: longest_side,
        };
        EvaluatorSetup { ensemble, processor, place, translator: Some(translator), scorer: Some(scorer) }
    }

    /// A result for each test set. Several `models` are an ensemble.
    pub fn score(&self, evaluators: &mut Evaluators<'_>, models: &[Model]) -> Result<Vec<TestResult>, Error> {
        evaluators.load(models)?;
        self.sets.iter().map(|set| self.score_one(set, evaluators, models)).collect()
    }

    fn score_one(
        &self,
        set: &EncodedTestSet,
        evaluators: &mut Evaluators<'_>,
        models: &[Model],
    ) -> Result<TestResult, Error> {
        let decode = self.options.translator.decode;
        let started = Instant::now();
        let mut texts = Vec::new();
        let mut not_a_number = None;
        let mut cut_lines = Vec::new();
        let task = Task::Translate(set.sources.iter().cloned().map(Source::from).collect());
        for (line, answer) in (1..).zip(evaluators.answer(&task)?) {
            if let Answer::Translated(hypotheses) = answer {
                let best = translations(&self.vocabulary, hypotheses, &decode).swap_remove(0);
                cut_lines.extend(best.is_cut.then_some(line));
                texts.push(best.text);
            } else {
                texts.push(String::new());
                let file = set.text.files[0].clone();
                not_a_number.get_or_insert(lockstep_engine::Error::NotANumber {
                    file,
                    line,
                    precision: decode.precision,
                });
            }
        }
        let seconds = (set.time_to_encode + started.elapsed()).as_secs_f64();

        let references = &set.text.all_references();
        let cased = BleuOptions { tokenizer: set.text.tokenizer, lowercase: false };
        let command =
            self.command.as_ref().map(|command| command.score(&set.text, &texts, || evaluators.wait_a_moment()));
        let alone = models.first().filter(|_| models.len() == 1);
        let score = Score {
            step: alone.and_then(Model::step),
            set: set.text.name.clone(),
            bleu: bleu(&texts, references, cased),
            bleu_uncased: bleu(&texts, references, BleuOptions { lowercase: true, ..cased }),
            chrf: chrf(&texts, references),
            command: command.transpose()?.flatten(),
            sentences: texts.len(),
            signature: cased.signature(references.len()),
            likelihood: likelihood(set, evaluators)?,
            settings: set.text.settings(&self.options),
            quantized_bits: models[0].spec()?.variant.quantization.map(|quantization| quantization.bits),
            scheduled: None,
            sentences_per_second: Some(texts.len() as f64 / seconds),
            checksum: alone.and_then(Model::checksum),
        };
        Ok(TestResult { score, translations: texts, not_a_number, cut_lines })
    }
}

impl EncodedTestSet {
    fn pairs(&self) -> impl Iterator<Item = Pair<'_>> {
        self.sources.iter().zip(&self.references).map(|(source, target)| Pair { source, target })
    }

    fn check_references_fit(&self, extra_decode_length: usize) {
        let needed = |pair: Pair| if pair.source.is_empty() { 0 } else { pair.extra_length() };
        let too_long =
            Vec::from_iter((1..).zip(self.pairs().map(needed)).filter(|&(_, extra)| extra > extra_decode_length));
        let Some(most) = too_long.iter().map(|&(_, extra)| extra).max() else { return };
        let first_line: u64 = too_long[0].0;
        tracing::warn!(
            "{} of the {} references in {} cannot fit the length limit, the first on line {first_line}, so even a \
             perfect model would lose BLEU; raise {EXTRA_DECODE_LENGTH} to {most}",
            too_long.len(),
            self.references.len(),
            self.text.files[1]
        );
    }
}

fn lines(texts: &[String]) -> impl Iterator<Item = Line> {
    (1..).zip(texts).map(|(number, text)| line(number, text))
}

/// The references' likelihood, which has no figures if any pair's score is not a number.
fn likelihood(set: &EncodedTestSet, evaluators: &mut Evaluators<'_>) -> Result<Likelihood, Error> {
    let pairs = set.sources.iter().zip(&set.references).map(|(source, reference)| [source.clone(), reference.clone()]);
    let answers = evaluators.answer(&Task::Score(pairs.collect()))?;
    let scored = |answer| if let Answer::Scored(score) = answer { Some(score) } else { None };
    let scores: Option<Vec<PairScore>> = answers.into_iter().map(scored).collect();
    Ok(scores.as_deref().map(Likelihood::of).unwrap_or_default())
}
