//! `lockstep bleu`

use lockstep_text::{BleuCounts, BleuOptions, ChrfCounts, RESAMPLES, Role, Statistics, TestTexts, p_value};
use serde::Serialize;

use crate::failure::{Failure, refuse};
use crate::flags::BleuFlags;
use crate::output::{Output, json};

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    scores: Scores,
    sentences: usize,
    signature: String,
    #[serde(flatten)]
    comparison: Option<Comparison>,
}

#[derive(Serialize)]
struct Scores {
    bleu: f64,
    chrf: f64,
    chrf_plus_plus: f64,
    precisions: [f64; 4],
    brevity_penalty: f64,
    length_ratio: f64,
}

#[derive(Serialize)]
struct Comparison {
    baseline: Scores,
    /// BLEU's.
    p_value: f64,
    chrf_p_value: f64,
    chrf_plus_plus_p_value: f64,
}

/// One system's statistics, for each sentence.
struct System {
    bleu: Vec<BleuCounts>,
    chrf: Vec<ChrfCounts>,
    chrf_plus_plus: Vec<ChrfCounts>,
}

pub fn run(flags: &BleuFlags) -> Result<(), Failure> {
    let systems =
        [&flags.translation].into_iter().chain(&flags.baseline).map(|path| (Role::Translation, path.as_path()));
    let files = Vec::from_iter(systems.chain(flags.reference.iter().map(|path| (Role::Reference, path.as_path()))));
    let choice = flags.columns.sides_in([flags.source_lang.clone(), flags.target_lang.clone()]);
    let TestTexts { texts, mut warnings } = TestTexts::read(&files, &choice)?;
    let (systems, references) = texts.split_at(files.len() - flags.reference.len());
    if systems[0].lines.is_empty() {
        refuse!("{} and {} are empty; there is nothing to score", systems[0].name, references[0].name);
    }
    warnings.extend(flags.tokenize.mismatch(&references[0].lines, &references[0].name));
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));

    let options = BleuOptions { tokenizer: flags.tokenize, lowercase: flags.lowercase };
    let references = Vec::from_iter(references.iter().map(|text| &text.lines));
    let systems = Vec::from_iter(systems.iter().map(|text| System::of(&text.lines, &references, options)));
    let report = Report {
        scores: systems[0].scores(),
        sentences: systems[0].bleu.len(),
        signature: options.signature(references.len()),
        comparison: systems.get(1).map(|baseline| systems[0].compared_with(baseline)),
    };
    Output::standard().lines(if flags.json { vec![json(&report)] } else { report.lines() })
}

impl System {
    fn of(translations: &[String], references: &[&Vec<String>], options: BleuOptions) -> Self {
        Self {
            bleu: BleuCounts::of_sentences(translations, references, options),
            chrf: ChrfCounts::of_sentences(translations, references, false),
            chrf_plus_plus: ChrfCounts::of_sentences(translations, references, true),
        }
    }

    fn scores(&self) -> Scores {
        let bleu = BleuCounts::total(&self.bleu);
        Scores {
            bleu: bleu.score(),
            chrf: ChrfCounts::total(&self.chrf).score(),
            chrf_plus_plus: ChrfCounts::total(&self.chrf_plus_plus).score(),
            precisions: bleu.precisions(),
            brevity_penalty: bleu.brevity_penalty(),
            length_ratio: bleu.length_ratio(),
        }
    }

    fn compared_with(&self, baseline: &Self) -> Comparison {
        Comparison {
            baseline: baseline.scores(),
            p_value: p_value(&self.bleu, &baseline.bleu),
            chrf_p_value: p_value(&self.chrf, &baseline.chrf),
            chrf_plus_plus_p_value: p_value(&self.chrf_plus_plus, &baseline.chrf_plus_plus),
        }
    }
}

impl Report {
    fn lines(&self) -> Vec<String> {
        let Self { scores, sentences, signature, comparison } = self;
        let Scores { bleu, chrf, chrf_plus_plus, precisions, brevity_penalty, length_ratio } = scores;
        let precisions = precisions.map(|precision| format!("{precision:.1}")).join("/");
        let mut lines = vec![format!(
            "BLEU {bleu:.2}  chrF {chrf:.2}  sentences {sentences}  chrF++ {chrf_plus_plus:.2}  precisions {precisions}  \
             brevity penalty {brevity_penalty:.3}  length ratio {length_ratio:.3}  {signature}"
        )];
        if let Some(Comparison { baseline, p_value, chrf_p_value, chrf_plus_plus_p_value }) = comparison {
            let Scores { bleu, chrf, chrf_plus_plus, .. } = baseline;
            lines.push(format!(
                "baseline: BLEU {bleu:.2} (p = {p_value:.4})  chrF {chrf:.2} (p = {chrf_p_value:.4})  chrF++ \
                 {chrf_plus_plus:.2} (p = {chrf_plus_plus_p_value:.4})  paired bootstrap, {RESAMPLES} resamples"
            ));
        }
        lines
    }
}
