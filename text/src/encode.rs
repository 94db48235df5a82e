//! Tokenizing a raw corpus on all cores, and counting the pairs that are dropped.

use std::collections::HashMap;
use std::path::Path;
use std::thread;

use crate::alignment::Alignment;
use crate::corpus::CorpusWriter;
use crate::coverage::Coverage;
use crate::dropped_pairs::DroppedPairs;
use crate::mixture::{Share, tempered};
use crate::raw_corpus::{Part, RawPair};
use crate::report::Dropped;
use crate::space::spaced_words;
use crate::spool::{Located, Sentence};
use crate::store::DROPPED;
use crate::tally::Tally;
use crate::{Error, Findings, Pair, RawCorpus, Report, Side, Vocabulary};

/// How much text a thread takes at a time.
const CHUNK_BYTES: usize = 256 << 10;
/// A thread's cache starts afresh once its words are this long in all.
const CACHE_BYTES: usize = 1 << 20;

impl RawCorpus {
    /// Writes the file that [`Corpus::open`](crate::Corpus::open) maps. It appears whole or not at all. The pairs that a
    /// cleaned corpus drops go in a file beside it.
    ///
    /// A pair is dropped if a side is blank or has more tokens, EOS included, than `max_length` or `batch_size`.
    /// `progress` gets the number of pairs done so far, up to [`pairs`](Self::pairs).
    pub fn encode(
        &self,
        vocabulary: &Vocabulary,
        max_length: usize,
        batch_size: usize,
        output: &Path,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(Report, Findings), Error> {
        let tags = self.parts.iter().map(|part| part.tag.as_deref().map(|text| self.tag(text, vocabulary)).transpose());
        let tags = tags.collect::<Result<Vec<_>, _>>()?;
        let reserved_ids = vocabulary.reserved_ids();
        let ids = Vocabulary::ids_of(vocabulary.sizes(), vocabulary.special_tokens());
        let threads = thread::available_parallelism().map_or(1, usize::from);
        let encoder = Encoder::new(if self.is_tokenized { &ids } else { vocabulary }, &tags, max_length);
        let mut encoders = vec![encoder; threads];
        let mut writer = CorpusWriter::create(output).map_err(Error::writing(output))?;
        let mut dropped =
            self.verdicts.as_ref().map(|_| DroppedPairs::create(&output.with_file_name(DROPPED))).transpose()?;
        let mut tally = Tally::default();
        let mut alignment = Alignment::default();
        let mut coverage = Coverage::new(vocabulary, self);
        let mut kept = vec![0; self.parts.len()];
        let mut pairs = self.all_pairs().peekable();
        while pairs.peek().is_some() {
            let chunks = (0..threads).map(|_| next_chunk(&mut pairs)).collect::<Result<Vec<_>, _>>()?;
            let outcomes =
                encode_chunks(&mut encoders, &chunks, || chunks.iter().flatten().for_each(|pair| alignment.add(pair)));
            for (pair, outcome) in chunks.iter().flatten().zip(outcomes) {
                let (outcome, is_joined) = outcome?;
                tally.report.joins_tags |= is_joined;
                let mut leave_out = |reason| {
                    tally.leave_out(pair, reason);
                    dropped
                        .iter_mut()
                        .filter(|_| reason != Dropped::HeldOut)
                        .try_for_each(|file| file.add(pair, reason))
                };
                match outcome {
                    Outcome::Dropped(reason) => leave_out(reason)?,
                    Outcome::Ids(source, target) if source.len().max(target.len()) > batch_size => {
                        leave_out(Dropped::OverBudget)?;
                    }
                    Outcome::Ids(source, target) => {
                        let ids = Pair { source: &source, target: &target };
                        writer.push(ids).map_err(Error::writing(output))?;
                        let is_tagged = pair.tag.is_some() || reserved_ids.contains(&source[0]);
                        // An imported tokenizer may put a language or a prefix before the tag.
                        tally.keep(ids, is_tagged && !vocabulary.is_imported());
                        coverage.add(pair, ids);
                        kept[pair.part] += 1;
                    }
                }
            }
            progress(tally.report.pairs());
        }
        let dropped = Vec::from_iter(dropped.map(DroppedPairs::publish).transpose()?);
        if tally.report.kept == 0 {
            return Err(Error::NoPairs { report: tally.report.into() });
        }
        let weights = Vec::from_iter(self.parts.iter().map(|part| part.weight));
        let weights =
            self.mixing_temperature.map_or(weights.clone(), |temperature| tempered(&weights, &kept, temperature));
        writer.publish(&shares(&weights, &kept)).map_err(Error::writing(output))?;
        let details = [tally.details(), dropped, self.layouts.clone(), self.describe_parts(&weights, &kept)].concat();
        let mut findings = Findings { details, warnings: alignment.warnings(), source_tag_ids: tally.source_tag_ids() };
        findings.warnings.extend(tally.length_warning());
        coverage.report(&mut findings);
        if !self.is_tokenized && !vocabulary.is_ids() {
            self.advise(&mut findings)?;
        }
        Ok((tally.report, findings))
    }

    fn tag<'a>(&self, text: &'a str, vocabulary: &Vocabulary) -> Result<Tag<'a>, Error> {
        let mut ids = text.split(' ').map(|token| vocabulary.reserved_id(token)).collect::<Result<Vec<_>, _>>()?;
        // The spaces between several tags may have ids too.
        if ids.len() > 1 {
            ids = vocabulary.encode(text, "", 0)?;
            ids.pop();
        }
        Ok(Tag { text, ids, is_encoded_alone: self.encodes_tags_alone })
    }

    fn describe_parts(&self, weights: &[f64], kept: &[u64]) -> Vec<String> {
        let epoch: f64 = weights.iter().zip(kept).map(|(weight, &kept)| weight * kept as f64).sum();
        let lines = self.parts.iter().zip(weights).zip(kept).map(|((Part { name, pairs, tag, .. }, weight), &kept)| {
            let tag = tag.as_ref().map_or(String::new(), |tag| format!(", tag {tag}"));
            let percent = 100.0 * weight * kept as f64 / epoch;
            let weight = if self.mixing_temperature.is_some() { format!("{weight:.3}") } else { weight.to_string() };
            format!("{name}: kept {kept} of {pairs}, weight {weight}{tag}, {percent:.1}% of an epoch's pairs")
        });
        if self.is_mixed() { lines.collect() } else { Vec::new() }
    }
}

/// There are no shares without weights, so that the order of the data is that of the files joined.
fn shares(weights: &[f64], kept: &[u64]) -> Vec<Share> {
    if weights.iter().all(|&weight| weight == 1.0) {
        return Vec::new();
    }
    weights.iter().zip(kept).filter(|&(_, &kept)| kept > 0).map(|(&weight, &kept)| Share::new(kept, weight)).collect()
}

fn next_chunk<'a>(pairs: &mut impl Iterator<Item = Result<RawPair<'a>, Error>>) -> Result<Vec<RawPair<'a>>, Error> {
    let mut chunk = Vec::new();
    let mut bytes = 0;
    while bytes < CHUNK_BYTES
        && let Some(pair) = pairs.next().transpose()?
    {
        bytes += pair.bytes() + size_of::<RawPair>();
        chunk.push(pair);
    }
    Ok(chunk)
}

/// The outcomes in the order of the pairs, so that the number of threads changes nothing.
fn encode_chunks(
    encoders: &mut [Encoder],
    chunks: &[Vec<RawPair>],
    meanwhile: impl FnOnce(),
) -> Vec<Result<(Outcome, bool), Error>> {
    thread::scope(|scope| {
        let jobs = encoders.iter_mut().zip(chunks).filter(|(_, chunk)| !chunk.is_empty());
        let threads: Vec<_> = jobs
            .map(|(encoder, chunk)| scope.spawn(|| chunk.iter().map(|pair| encoder.pair(pair)).collect::<Vec<_>>()))
            .collect();
        meanwhile();
        threads.into_iter().flat_map(|thread| thread.join().expect("encoding does not panic")).collect()
    })
}

enum Outcome {
    Dropped(Dropped),
    Ids(Vec<u32>, Vec<u32>),
}

/// One tag or several.
struct Tag<'a> {
    text: &'a str,
    ids: Vec<u32>,
    /// See [`Inputs::encodes_tags_alone`](crate::Inputs::encodes_tags_alone).
    is_encoded_alone: bool,
}

/// Gives the ids of [`Vocabulary::encode`]. With a learnt BPE it remembers each word's ids, which is far faster.
#[derive(Clone)]
struct Encoder<'a> {
    vocabulary: &'a Vocabulary,
    /// The tag of each part of the corpus.
    tags: &'a [Option<Tag<'a>>],
    /// A line that holds one of these cannot be taken word by word.
    reserved: Vec<String>,
    max_length: usize,
    /// With a learnt BPE, the bytes beyond which a line is sure to be too long.
    max_bytes: Option<usize>,
    cache: HashMap<Box<str>, Box<[u32]>>,
    cached_bytes: usize,
}

impl<'a> Encoder<'a> {
    fn new(vocabulary: &'a Vocabulary, tags: &'a [Option<Tag<'a>>], max_length: usize) -> Self {
        let max_bytes = vocabulary.longest_token_if_cut_at_spaces().map(|bytes| bytes.saturating_mul(max_length));
        Self {
            vocabulary,
            tags,
            reserved: vocabulary.reserved_tokens(),
            max_length,
            max_bytes,
            cache: HashMap::new(),
            cached_bytes: 0,
        }
    }

    /// Also whether the pair [joins its tag](Report::joins_tags).
    fn pair(&mut self, pair: &RawPair) -> Result<(Outcome, bool), Error> {
        let dropped = |reason| Ok((Outcome::Dropped(reason), false));
        if let Some(reason) = pair.excluded {
            return dropped(reason);
        }
        if pair.is_held_out {
            return dropped(Dropped::HeldOut);
        }
        let (mut source, target) =
            match (self.side(Side::Source, &pair.sides[0])?, self.side(Side::Target, &pair.sides[1])?) {
                (Some(ids), _) | (_, Some(ids)) if ids.is_empty() => return dropped(Dropped::Blank),
                (Some(source), Some(target)) => (source, target),
                _ => return dropped(Dropped::TooLong),
            };
        let mut is_joined = false;
        if let Some(tag) = &self.tags[pair.part] {
            source.splice(..0, tag.ids.iter().copied());
            if let Some(joined) = self.after_tag(tag, &pair.sides[0])? {
                is_joined = joined != source;
                source = joined;
            }
        }
        let is_too_long = source.len().max(target.len()) > self.max_length;
        Ok((if is_too_long { Outcome::Dropped(Dropped::TooLong) } else { Outcome::Ids(source, target) }, is_joined))
    }

    /// A sentence's ids, or `None` if it is too long to be worth encoding.
    fn side(&mut self, which: Side, side: &Located) -> Result<Option<Vec<u32>>, Error> {
        let Sentence::Text(text) = &side.sentence else { return Ok(None) };
        if self.max_bytes.is_some_and(|max_bytes| text.len() > max_bytes) {
            return Ok(None);
        }
        if self.goes_word_by_word(text) {
            self.word_by_word(text, side.file, side.line).map(Some)
        } else {
            self.vocabulary.encode_side(which, text, side.file, side.line).map(Some)
        }
    }

    /// The ids of the tag, a space and the source, as `translate` gets them. `None` if the tag's id before the source's
    /// own ids is right.
    fn after_tag(&self, tag: &Tag, source: &Located) -> Result<Option<Vec<u32>>, Error> {
        match &source.sentence {
            Sentence::Text(text) if !tag.is_encoded_alone && !self.goes_word_by_word(text) => {
                self.vocabulary.encode(&format!("{} {text}", tag.text), source.file, source.line).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn goes_word_by_word(&self, text: &str) -> bool {
        self.max_bytes.is_some() && !text.is_empty() && !self.reserved.iter().any(|token| text.contains(token))
    }

    fn word_by_word(&mut self, text: &str, file: &str, line: u64) -> Result<Vec<u32>, Error> {
        if self.cached_bytes > CACHE_BYTES {
            self.cache.clear();
            self.cached_bytes = 0;
        }
        let eos = self.vocabulary.special_tokens().eos;
        let mut ids = Vec::with_capacity(text.len() / 3);
        for word in spaced_words(text) {
            if let Some(known) = self.cache.get(word) {
                ids.extend_from_slice(known);
                continue;
            }
            let mut found = self.vocabulary.encode_untrimmed(Side::Source, word, file, line)?;
            found.pop_if(|id| *id == eos);
            ids.extend_from_slice(&found);
            self.cached_bytes += word.len();
            self.cache.insert(word.into(), found.into());
        }
        ids.push(eos);
        Ok(ids)
    }
}
