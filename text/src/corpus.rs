//! The encoded corpus: one file that every worker maps, so that they share its pages and none has to hold it.
//!
//! ```text
//! header   "LOCKCORP", then as u64: version, pairs, tokens, shares
//! ids      u32 x tokens: source 0, target 0, source 1, ...; then a zero if the count is odd
//! bounds   u64 x (2 pairs + 1): where each sentence starts among the ids, and where the last one ends
//! shares   u64 x 2 each: the pairs of a weighted part, and its draws in an epoch
//! ```
//!
//! Numbers are little-endian.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};
use lockstep_spec::SpecialTokens;
use memmap2::{Advice, Mmap};
use tempfile::TempPath;
use xxhash_rust::xxh3::Xxh3Default;

use crate::atomic::create_partial;
use crate::mixture::{Mixture, Share};
use crate::{Error, Vocabulary};

const _: () = assert!(cfg!(target_endian = "little"), "numbers are stored as they lie in memory");

const MAGIC: [u8; 8] = *b"LOCKCORP";
const VERSION: u64 = 1;
const HEADER_BYTES: usize = size_of::<Header>();
const BUFFER_BYTES: usize = 1 << 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: u64,
    pairs: u64,
    tokens: u64,
    shares: u64,
}

impl Header {
    /// Offsets are `u128`, which is wide enough for whatever a damaged header claims.
    fn bounds_start(&self) -> u128 {
        HEADER_BYTES as u128 + u128::from(self.tokens).next_multiple_of(2) * 4
    }

    fn shares_start(&self) -> u128 {
        self.bounds_start() + (2 * u128::from(self.pairs) + 1) * 8
    }

    fn file_bytes(&self) -> u128 {
        self.shares_start() + u128::from(self.shares) * size_of::<Share>() as u128
    }
}

/// Both sides end in EOS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair<'a> {
    pub source: &'a [u32],
    pub target: &'a [u32],
}

impl Pair<'_> {
    /// The tokens by which the target is longer than the source.
    pub fn extra_length(self) -> usize {
        self.target.len().saturating_sub(self.source.len())
    }
}

/// The kept pairs, in the order of the input. There is at least one.
pub struct Corpus {
    path: PathBuf,
    file: File,
    /// The file's time of modification when its bytes were last known to be right.
    modified: Mutex<SystemTime>,
    map: Mmap,
    pairs: u64,
    bounds_start: usize,
    pub(crate) mixture: Mixture,
}

impl Corpus {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = File::open(path).map_err(Error::reading(path))?;
        let modified = Mutex::new(modified(&file).map_err(Error::reading(path))?);
        // SAFETY: a corpus is published by renaming, and lockstep never writes to it afterwards. If another program
        // does, `check_unchanged` ends the job.
        let map = unsafe { Mmap::map(&file) }.map_err(Error::reading(path))?;
        let bad = |problem| Error::BadCorpus { path: path.to_owned(), problem };
        let header = read_header(&map).map_err(bad)?;
        let mixture = Mixture::new(cast_slice(&map[header.shares_start() as usize..]).to_vec(), header.pairs);
        let mixture = mixture.ok_or_else(|| bad("its weights do not fit its pairs".into()))?;
        // Reading ahead of shuffled pairs would only push out useful pages. It is a hint, so failure is harmless.
        let _ = map.advise(Advice::Random);
        let bounds_start = header.bounds_start() as usize;
        Ok(Self { path: path.into(), file, modified, map, pairs: header.pairs, bounds_start, mixture })
    }

    /// Fails if the file was overwritten in place, which changes the map. Removing, replacing or touching it does no harm.
    pub fn check_unchanged(&self, checksum: &str) -> Result<(), Error> {
        let mut known = self.modified.lock().unwrap_or_else(PoisonError::into_inner);
        let now = modified(&self.file).map_err(Error::reading(&self.path))?;
        if now != *known && self.checksum_of_file().map_err(Error::reading(&self.path))? != checksum {
            return Err(Error::Overwritten { path: self.path.clone() });
        }
        *known = now;
        Ok(())
    }

    /// Reads the file and not the map, whose pages would count as the process's memory, and which raises SIGBUS if the
    /// file has shrunk.
    pub(crate) fn checksum_of_file(&self) -> io::Result<String> {
        let mut file = BufReader::with_capacity(BUFFER_BYTES, &self.file);
        let mut hasher = Xxh3Default::new();
        file.rewind()?;
        io::copy(&mut file, &mut hasher)?;
        Ok(format!("{:032x}", hasher.digest128()))
    }

    #[expect(clippy::len_without_is_empty, reason = "a corpus is never empty")]
    pub fn len(&self) -> u64 {
        self.pairs
    }

    /// The pairs in an epoch, which weights make more or fewer than [`len`](Self::len).
    pub fn epoch_len(&self) -> u64 {
        self.mixture.epoch_len
    }

    /// The whole file, for reading from start to end.
    pub(crate) fn bytes(&self) -> &[u8] {
        let _ = self.map.advise(Advice::Sequential);
        &self.map
    }

    /// The tokens in the longest sentence, if every sentence lies in its place, ends in EOS and has only valid ids.
    pub(crate) fn longest_if_valid(&self, vocabulary: &Vocabulary) -> Option<usize> {
        let SpecialTokens { pad, eos, .. } = vocabulary.special_tokens();
        let (ids, bounds) = self.ids_and_bounds();
        let mut longest = 0;
        for ends in bounds.windows(2) {
            let sentence = ids.get(ends[0] as usize..ends[1] as usize).filter(|ids| ids.last() == Some(&eos))?;
            longest = longest.max(sentence.len());
        }
        let used = &ids[bounds[0] as usize..bounds[bounds.len() - 1] as usize];
        // A fold with no early exit is vectorised.
        let size = vocabulary.size() as u32;
        let has_bad_id = used.iter().fold(false, |found, &id| found | (id == pad) | (id >= size));
        (!has_bad_id).then_some(longest)
    }

    fn ids_and_bounds(&self) -> (&[u32], &[u64]) {
        let (ids, bounds) = self.map.split_at(self.bounds_start);
        (cast_slice(&ids[HEADER_BYTES..]), &cast_slice(bounds)[..=2 * self.pairs as usize])
    }

    /// Panics unless `index` is below [`len`](Self::len).
    pub fn pair(&self, index: u64) -> Pair<'_> {
        let (ids, bounds) = self.ids_and_bounds();
        let [start, middle, end] = [0, 1, 2].map(|step| bounds[2 * index as usize + step] as usize);
        Pair { source: &ids[start..middle], target: &ids[middle..end] }
    }
}

fn modified(file: &File) -> io::Result<SystemTime> {
    file.metadata()?.modified()
}

fn read_header(file: &[u8]) -> Result<Header, String> {
    let header = file.get(..HEADER_BYTES).map(bytemuck::pod_read_unaligned::<Header>);
    let header = header.filter(|header| header.magic == MAGIC && header.pairs > 0).ok_or("its header is missing")?;
    if header.version != VERSION {
        return Err(format!("it has format version {}, but this lockstep reads version {VERSION}", header.version));
    }
    if header.file_bytes() != file.len() as u128 {
        return Err(format!("it has {} bytes instead of {}", file.len(), header.file_bytes()));
    }
    Ok(header)
}

/// Writes under another name, and removes that file if it is dropped before [`publish`](Self::publish).
pub(crate) struct CorpusWriter {
    path: PathBuf,
    partial: TempPath,
    header: Header,
    file: BufWriter<File>,
    /// The bounds wait on disk until the ids are complete.
    bounds: BufWriter<File>,
}

impl CorpusWriter {
    pub(crate) fn create(path: &Path) -> io::Result<Self> {
        let (file, partial) = create_partial(path)?;
        let file = BufWriter::with_capacity(BUFFER_BYTES, file);
        let bounds = tempfile::tempfile_in(partial.parent().expect("it is an absolute path"))?;
        let bounds = BufWriter::with_capacity(BUFFER_BYTES, bounds);
        let header = Header { magic: MAGIC, version: VERSION, pairs: 0, tokens: 0, shares: 0 };
        let mut writer = Self { path: path.to_owned(), partial, header, file, bounds };
        writer.file.write_all(bytes_of(&header))?;
        writer.bounds.write_all(bytes_of(&header.tokens))?;
        Ok(writer)
    }

    pub(crate) fn push(&mut self, pair: Pair) -> io::Result<()> {
        for ids in [pair.source, pair.target] {
            self.header.tokens += ids.len() as u64;
            self.file.write_all(cast_slice(ids))?;
            self.bounds.write_all(bytes_of(&self.header.tokens))?;
        }
        self.header.pairs += 1;
        Ok(())
    }

    pub(crate) fn publish(mut self, shares: &[Share]) -> io::Result<()> {
        if self.header.tokens % 2 == 1 {
            self.file.write_all(bytes_of(&0u32))?;
        }
        self.bounds.rewind()?;
        io::copy(self.bounds.get_mut(), &mut self.file)?;
        self.file.write_all(cast_slice(shares))?;
        self.header.shares = shares.len() as u64;
        self.file.rewind()?;
        self.file.write_all(bytes_of(&self.header))?;
        self.file.flush()?;
        self.file.get_ref().sync_data()?;
        Ok(self.partial.persist(&self.path)?)
    }
}
