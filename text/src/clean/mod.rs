//! Finding the pairs that would harm training: in all of a corpus to drop them, or in a sample as advice.

mod duplicates;
mod features;
mod rules;

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use lockstep_spec::setting::CLEAN;
use memmap2::MmapMut;

use crate::atomic::create_partial;
use crate::report::Dropped;
use crate::{Error, Findings, RawCorpus};
use duplicates::{Partitions, Seen};
use features::{Featurizer, PairFeatures};
use rules::Rules;
pub use rules::TestSentences;

/// The rules and the advice come from about this many pairs.
const SAMPLE_PAIRS: u64 = 50_000;
/// The sample is made of runs of this many, so that it has duplicates that lie close together.
const SAMPLE_RUN: u64 = 100;
/// More noise than this share of the sample is a warning.
const HARMLESS_PERCENT: usize = 5;
const KEPT: u8 = 0;

/// A byte for each readable pair: [`KEPT`], or why it is dropped. It lies in a file, so the heap does not grow with it.
pub(crate) struct Verdicts(MmapMut);

impl Verdicts {
    fn map(file: &File) -> io::Result<Self> {
        // SAFETY: the file has no name, so nothing else can change it.
        unsafe { MmapMut::map_mut(file) }.map(Self)
    }

    pub(crate) fn get(&self, index: usize) -> Option<Dropped> {
        Dropped::NOISE.get(usize::from(*self.0.get(index)?).checked_sub(1)?).copied()
    }
}

/// Saved runs hold these numbers, so they never change.
fn byte_of(verdict: Option<Dropped>) -> u8 {
    Dropped::NOISE.iter().position(|&noise| Some(noise) == verdict).map_or(KEPT, |index| index as u8 + 1)
}

impl RawCorpus {
    pub(crate) fn find_noise(&self, scratch: &Path) -> Result<Verdicts, Error> {
        let rules = Rules::fit(&self.sample()?, &self.test_sentences);
        let failed = Error::writing(scratch);
        let mut verdicts = BufWriter::new(tempfile::tempfile_in(scratch).map_err(&failed)?);
        let mut partitions = Partitions::new(scratch).map_err(&failed)?;
        let mut featurizer = Featurizer::new();
        for (index, pair) in (0..).zip(self.valid_pairs()) {
            let features = featurizer.pair(&pair?);
            let verdict = features.as_ref().and_then(|features| rules.judge(features));
            verdicts.write_all(&[byte_of(verdict)]).map_err(&failed)?;
            if let (Some(features), None) = (features, verdict) {
                partitions.add(index, features.hashes).map_err(&failed)?;
            }
        }
        let mut verdicts = verdicts.flush().and_then(|()| Verdicts::map(verdicts.get_ref())).map_err(&failed)?;
        partitions.each_duplicate(|index, kind| verdicts.0[index as usize] = byte_of(Some(kind))).map_err(&failed)?;
        Ok(verdicts)
    }

    /// Keeps which pairs were dropped, so that a resume depends on neither the test sets nor the rules.
    pub fn save_cleaning(&self, path: &Path) -> Result<(), Error> {
        let Some(Verdicts(bytes)) = &self.verdicts else { return Ok(()) };
        let write = || -> io::Result<()> {
            let (file, partial) = create_partial(path)?;
            let mut encoder = zstd::Encoder::new(file, 0)?;
            encoder.include_checksum(true)?;
            encoder.write_all(bytes)?;
            encoder.finish()?.sync_data()?;
            Ok(partial.persist(path)?)
        };
        write().map_err(Error::writing(path))
    }

    pub(crate) fn load_cleaning(&self, path: &Path, scratch: &Path) -> Result<Verdicts, Error> {
        let mut file = tempfile::tempfile_in(scratch).map_err(Error::writing(scratch))?;
        let saved = File::open(path).and_then(zstd::Decoder::new);
        saved.and_then(|saved| io::copy(&mut saved.take(self.pairs()), &mut file)).map_err(|cause| {
            let name = path.display();
            Error::BadFile(format!(
                "cannot read {name} ({cause}); delete it, and pass {CLEAN} and the run's first test sets"
            ))
        })?;
        Verdicts::map(&file).map_err(Error::writing(scratch))
    }

    /// Tells what cleaning would drop, unless it has been done, and of text in several Unicode forms.
    pub(crate) fn advise(&self, findings: &mut Findings) -> Result<(), Error> {
        let sample = self.sample()?;
        for (side, name) in ["sources", "targets"].into_iter().enumerate() {
            let decomposed = sample.iter().filter(|pair| pair.sides[side].is_decomposed).count();
            let composed = sample.iter().filter(|pair| pair.sides[side].is_composed).count();
            if decomposed > 0 && composed > 0 {
                findings.warnings.push(format!(
                    "of {} sampled {name}, {composed} have composed Unicode (NFC) and {decomposed} have not, so one word \
                     gets different tokens; convert them with `uconv -x nfc`",
                    sample.len()
                ));
            }
        }
        if self.verdicts.is_some() {
            return Ok(());
        }
        let rules = Rules::fit(&sample, &self.test_sentences);
        let mut seen = Seen::default();
        let verdicts =
            Vec::from_iter(sample.iter().filter_map(|pair| rules.judge(pair).or_else(|| seen.add(pair.hashes))));
        let count = |noise: Dropped| (verdicts.iter().filter(|&&verdict| verdict == noise).count(), noise.reason());
        let counts = Dropped::NOISE.map(count).into_iter().filter(|&(count, _)| count > 0);
        let counts = Vec::from_iter(counts.map(|(count, reason)| format!("{count} {reason}"))).join(", ");
        let advice = format!("of {} sampled pairs, {CLEAN} would drop {}: {counts}", sample.len(), verdicts.len());
        match verdicts.len() {
            0 => {}
            count if 100 * count > HARMLESS_PERCENT * sample.len() => findings.warnings.push(advice),
            _ => findings.details.push(advice),
        }
        Ok(())
    }

    /// Evenly spaced runs of each part, or all of a small corpus.
    fn sample(&self) -> Result<Vec<PairFeatures>, Error> {
        let stride = self.pairs().div_ceil(SAMPLE_PAIRS).max(1);
        let mut featurizer = Featurizer::new();
        let mut seen = vec![0; self.parts.len()];
        let mut sample = Vec::with_capacity((SAMPLE_PAIRS + SAMPLE_RUN * self.parts.len() as u64) as usize);
        for pair in self.valid_pairs() {
            let pair = pair?;
            if (seen[pair.part] / SAMPLE_RUN).is_multiple_of(stride) {
                sample.extend(featurizer.pair(&pair));
            }
            seen[pair.part] += 1;
        }
        Ok(sample)
    }
}
