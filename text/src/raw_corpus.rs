//! Parallel text that has been read and checked, but not yet tokenized.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{iter, thread};

use lockstep_spec::SpecialTokens;
use xxhash_rust::xxh3::{Xxh3, xxh3_128_with_seed};

use crate::clean::Verdicts;
use crate::held_out::HeldOut;
use crate::lines::check_inputs;
use crate::report::Dropped;
use crate::spool::{Input, Located, Sentence, Skips, Spool};
use crate::tfrecord::Shard;
use crate::tsv::{SpreadsheetSigns, columns};
use crate::vocabulary::MAX_VOCABULARY_SIZE;
use crate::{Cleaning, Error, Inputs, LineReader, Records, TestSentences, Vocabulary, ids};

pub(crate) struct RawPair<'a> {
    /// The source and its target.
    pub(crate) sides: [Located<'a>; 2],
    /// An index into [`RawCorpus::parts`].
    pub(crate) part: usize,
    pub(crate) tag: Option<&'a str>,
    pub(crate) is_held_out: bool,
    /// Set if it could not be read, or is noise. It is then no part of the digest.
    pub(crate) excluded: Option<Dropped>,
}

impl RawPair<'_> {
    /// The pair's size with its line endings, which is never zero.
    pub(crate) fn bytes(&self) -> usize {
        self.sides.iter().map(|side| side.sentence.bytes().len() + 1).sum()
    }
}

/// A run of pairs with one weight and one tag.
pub(crate) struct Part {
    pub(crate) name: String,
    pub(crate) pairs: u64,
    pub(crate) weight: f64,
    pub(crate) tag: Option<String>,
}

pub struct RawCorpus {
    sources: Spool,
    targets: Spool,
    pub(crate) parts: Vec<Part>,
    /// The lines are ids, whatever the vocabulary.
    pub(crate) is_tokenized: bool,
    pub(crate) encodes_tags_alone: bool,
    pub(crate) held_out: HeldOut,
    pub(crate) mixing_temperature: Option<f64>,
    /// Set once it has been cleaned.
    pub(crate) verdicts: Option<Verdicts>,
    pub(crate) test_sentences: TestSentences,
    /// How tables were read.
    pub(crate) layouts: Vec<String>,
    digest: u128,
    /// The bytes that went into the digest.
    pub(crate) text_bytes: u64,
}

impl RawCorpus {
    /// Reads every file once, so pipes work, and keeps the text in unnamed temporary files in the folder `scratch`.
    pub fn read(inputs: &Inputs, scratch: &Path) -> Result<Self, Error> {
        check_inputs(inputs.paths())?;
        inputs.corpora.iter().try_for_each(|path| Records::format_of(path).map(drop))?;
        let mut sources = Spool::new(scratch)?;
        let mut targets = Spool::new(scratch)?;
        let mut sizes = read_sides(inputs, &mut sources, &mut targets)?;
        for path in &inputs.tsv {
            read_tsv(path, inputs.skips(), [&mut sources, &mut targets])?;
            sizes.push(name_and_lines(&sources.inputs[sources.inputs.len() - 1..]));
        }
        let mut layouts = Vec::new();
        for (index, path) in inputs.corpora.iter().enumerate() {
            let mut records = Records::open(path, &inputs.sides.of_file(index))?;
            layouts.extend(records.layout.take());
            read_records(records, inputs.skips(), [&mut sources, &mut targets])?;
            sizes.push(name_and_lines(&sources.inputs[sources.inputs.len() - 1..]));
        }
        if !inputs.shards.is_empty() {
            inputs.shards.iter().try_for_each(|path| read_shard(path, [&mut sources, &mut targets]))?;
            sizes.push(name_and_lines(&sources.inputs[sources.inputs.len() - inputs.shards.len()..]));
        }
        sources.finish().and(targets.finish())?;
        let parts = Vec::from_iter(sizes.into_iter().enumerate().map(|(part, (name, pairs))| Part {
            name,
            pairs,
            weight: inputs.weights.get(part).copied().unwrap_or(1.0),
            tag: inputs.tags.get(part).cloned().flatten(),
        }));
        let mut raw = Self {
            sources,
            targets,
            parts,
            is_tokenized: !inputs.shards.is_empty(),
            encodes_tags_alone: inputs.encodes_tags_alone,
            held_out: HeldOut::new(),
            mixing_temperature: inputs.mixing_temperature,
            verdicts: None,
            test_sentences: inputs.test_sentences.clone(),
            layouts,
            digest: 0,
            text_bytes: 0,
        };
        raw.verdicts = match &inputs.cleaning {
            Cleaning::Off => None,
            Cleaning::On => Some(raw.find_noise(scratch)?),
            Cleaning::AsSaved(path) => Some(raw.load_cleaning(path, scratch)?),
        };
        (raw.digest, raw.text_bytes) = raw.hash()?;
        Ok(raw)
    }

    fn hash(&self) -> Result<(u128, u64), Error> {
        let mut hash = Xxh3::new();
        let mut text_bytes = 0;
        for pair in self.valid_pairs() {
            let pair = pair?;
            for side in &pair.sides {
                hash.update(side.sentence.bytes());
                hash.update(b"\n");
            }
            text_bytes += pair.bytes() as u64;
        }
        if self.is_mixed() {
            for Part { pairs, weight, tag, .. } in &self.parts {
                hash.update(&[0xfe]);
                hash.update(&[pairs.to_le_bytes(), weight.to_le_bytes()].concat());
                hash.update(tag.as_deref().unwrap_or_default().as_bytes());
            }
        }
        if let Some(temperature) = self.mixing_temperature {
            hash.update(&temperature.to_le_bytes());
        }
        Ok((hash.digest128(), text_bytes))
    }

    pub(crate) fn is_mixed(&self) -> bool {
        self.mixing_temperature.is_some() || self.parts.iter().any(|part| part.weight != 1.0 || part.tag.is_some())
    }

    /// Identifies the text, however it was compressed or divided into files. Saved runs hold it, so it never changes.
    ///
    /// It is the XXH3-128 of each pair's trimmed source, LF, trimmed target and LF. A line over
    /// [`MAX_LINE_BYTES`](crate::MAX_LINE_BYTES) counts as the one byte 0xFF; a pair that is unreadable, untranslated or
    /// noise is left out. Any weights, tags and temperature follow. If pairs are held out, that is hashed again with their
    /// number as seed.
    pub fn digest(&self) -> String {
        let digest = match self.held_out.len() {
            0 => self.digest,
            count => xxh3_128_with_seed(&self.digest.to_le_bytes(), count as u64),
        };
        format!("{digest:032x}")
    }

    /// The pairs read, including those that will be dropped.
    pub fn pairs(&self) -> u64 {
        self.parts.iter().map(|part| part.pairs).sum()
    }

    /// The largest id in lines that are ids; at least EOS.
    pub fn largest_id(&self) -> Result<u32, Error> {
        let vocabulary = Vocabulary::ids(MAX_VOCABULARY_SIZE);
        let mut largest = vocabulary.special_tokens().eos;
        for pair in self.valid_pairs() {
            for side in pair?.sides {
                if let Sentence::Text(text) = side.sentence {
                    largest = vocabulary.encode(&text, side.file, side.line)?.into_iter().fold(largest, u32::max);
                }
            }
        }
        Ok(largest)
    }

    pub(crate) fn all_pairs(&self) -> impl Iterator<Item = Result<RawPair<'_>, Error>> {
        let parts = self.parts.iter().enumerate().flat_map(|(index, part)| iter::repeat_n(index, part.pairs as usize));
        let sides = self.sources.sentences().zip(self.targets.sentences());
        let mut readable = 0..;
        sides.zip(parts).map(move |((source, target), part)| {
            let tag = self.parts[part].tag.as_deref();
            let sides = [source?, target?];
            let skipped =
                |side: &Located| if let Sentence::Skipped(reason) = side.sentence { Some(reason) } else { None };
            let excluded = sides.iter().find_map(skipped).or_else(|| self.verdicts.as_ref()?.get(readable.next()?));
            let pair = RawPair { sides, part, tag, is_held_out: false, excluded };
            let is_held_out = !self.held_out.is_empty() && self.held_out.contains_key(&pair.source_hash());
            Ok(RawPair { is_held_out, ..pair })
        })
    }

    /// Signs that a file was read otherwise than was meant.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for input in self.sources.inputs.iter().chain(&self.targets.inputs) {
            // A TSV file is an input of both sides.
            let of_encoding = input.encoding_warning().filter(|warning| !warnings.contains(warning));
            warnings.extend(input.warnings.iter().cloned().chain(of_encoding));
        }
        warnings
    }

    /// The pairs that the digest covers.
    pub(crate) fn valid_pairs(&self) -> impl Iterator<Item = Result<RawPair<'_>, Error>> {
        self.all_pairs().filter(|pair| !pair.as_ref().is_ok_and(|pair| pair.excluded.is_some()))
    }
}

/// The name and size of each part. Equally long lists pair file with file; otherwise their concatenations are paired.
fn read_sides(inputs: &Inputs, sources: &mut Spool, targets: &mut Spool) -> Result<Vec<(String, u64)>, Error> {
    // With a thread for each side, one program may feed two pipes in any order.
    let abandoned = AtomicBool::new(false);
    let skip = inputs.skips();
    thread::scope(|scope| {
        let targets = scope.spawn(|| targets.read(&inputs.targets, skip, &abandoned));
        // Only the sources cut the other side short, so that the same input always gives the same error.
        let sources = sources.read(&inputs.sources, skip, &abandoned);
        abandoned.store(sources.is_err(), Ordering::Relaxed);
        sources.and(targets.join().expect("reading does not panic"))
    })?;
    let [sources, targets] = [sources, targets].map(|spool| &mut spool.inputs);
    if sources.len() != targets.len() {
        return Ok(vec![pair_up([sources, targets])?]);
    }
    sources.chunks_mut(1).zip(targets.chunks_mut(1)).map(|(source, target)| pair_up([source, target])).collect()
}

/// Sets aside the blank lines that end the files, if they are all that keeps the sides from matching.
fn pair_up(mut sides: [&mut [Input]; 2]) -> Result<(String, u64), Error> {
    let filled = sides.each_ref().map(|side| side.iter().map(|input| input.last_text_line).sum::<u64>());
    let lines = sides.each_ref().map(|side| name_and_lines(side).1);
    let has_gap = sides.iter().any(|side| side.iter().rev().skip(1).any(|input| input.last_text_line < input.lines));
    // Blank lines that both sides have alike stay, since the digest has always covered them.
    if filled[0] == filled[1] && (lines[0] != lines[1] || has_gap) {
        sides.iter_mut().flat_map(|side| side.iter_mut()).for_each(|input| input.lines = input.last_text_line);
    }
    let [(first, first_lines), (second, second_lines)] = sides.map(|side| name_and_lines(side));
    if first_lines != second_lines {
        return Err(Error::LineCounts { first, first_lines, second, second_lines });
    }
    Ok((first, first_lines))
}

fn name_and_lines(inputs: &[Input]) -> (String, u64) {
    let names: Vec<&str> = inputs.iter().map(|input| input.name.as_str()).collect();
    (names.join(" + "), inputs.iter().map(|input| input.lines).sum())
}

fn read_tsv(path: &Path, skips: Skips, mut spools: [&mut Spool; 2]) -> Result<(), Error> {
    let reader = LineReader::open(path)?;
    let file = reader.name().to_owned();
    spools.iter_mut().for_each(|spool| spool.begin(&file));
    let mut signs = SpreadsheetSigns::default();
    let mut warnings = Vec::new();
    for (number, line) in (1..).zip(reader) {
        let sides = match Sentence::of(line, skips)? {
            Sentence::Text(text) => match columns(&text, &file, number) {
                Ok(sides) => {
                    warnings.extend(signs.warnings(sides, &file, number));
                    sides.map(|side| Sentence::Text(side.into()))
                }
                Err(error) => both(skips.skip(error)?),
            },
            unusable => both(unusable),
        };
        spools.iter_mut().zip(&sides).try_for_each(|(spool, side)| spool.push(side))?;
    }
    let inputs = spools.map(|spool| spool.inputs.last_mut().expect("it has begun"));
    inputs[0].warnings = warnings;
    let filled = inputs[0].last_text_line.max(inputs[1].last_text_line);
    inputs.into_iter().for_each(|input| input.lines = filled);
    Ok(())
}

fn read_records(records: Records, skips: Skips, mut spools: [&mut Spool; 2]) -> Result<(), Error> {
    spools.iter_mut().for_each(|spool| spool.begin(&records.name));
    for record in records {
        let (line, sides) = match record {
            Ok(record) => {
                let sides = record.pair().map(|sides| sides.map(|side| Sentence::Text(side.into())));
                (record.line, sides.unwrap_or_else(|| both(Sentence::Skipped(Dropped::Untranslated))))
            }
            Err(error) => (error.bad_line().unwrap_or_default(), both(skips.skip(error)?)),
        };
        spools.iter_mut().zip(&sides).try_for_each(|(spool, side)| spool.push_numbered(line, side))?;
    }
    Ok(())
}

fn both(sentence: Sentence) -> [Sentence; 2] {
    [sentence.clone(), sentence]
}

/// A record becomes a line of ids on each side.
fn read_shard(path: &Path, mut spools: [&mut Spool; 2]) -> Result<(), Error> {
    let mut shard = Shard::open(path)?;
    spools.iter_mut().for_each(|spool| spool.begin(&shard.name));
    while let Some(sides) = shard.next_pair()? {
        for (spool, side) in spools.iter_mut().zip(&sides) {
            spool.push(&Sentence::Text(ids::print(side, SpecialTokens::DEFAULT.eos)))?;
        }
    }
    Ok(())
}
