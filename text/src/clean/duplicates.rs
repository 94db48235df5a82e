//! Exact and near duplicates, by their hashes. Of each group, the first pair stays.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use bytemuck::{bytes_of, bytes_of_mut};

use crate::report::Dropped;

/// With 100 million pairs, one partition's table then takes about 50 MiB.
const PARTITIONS: u64 = 64;

#[derive(Clone, Copy)]
pub(super) struct Hashes {
    pub exact: u64,
    /// Of the letters and digits, whatever their case and Unicode form.
    pub near: u64,
}

/// For each near hash, the exact one of its first pair.
#[derive(Default)]
pub(super) struct Seen(HashMap<u64, u64>);

impl Seen {
    pub fn add(&mut self, Hashes { exact, near }: Hashes) -> Option<Dropped> {
        match self.0.entry(near) {
            Entry::Occupied(first) if *first.get() == exact => Some(Dropped::Duplicate),
            Entry::Occupied(_) => Some(Dropped::NearDuplicate),
            Entry::Vacant(entry) => {
                entry.insert(exact);
                None
            }
        }
    }
}

/// Temporary files, among which pairs are divided so that duplicates meet.
pub(super) struct Partitions(Vec<BufWriter<File>>);

impl Partitions {
    pub fn new(scratch: &Path) -> io::Result<Self> {
        (0..PARTITIONS).map(|_| tempfile::tempfile_in(scratch).map(BufWriter::new)).collect::<Result<_, _>>().map(Self)
    }

    pub fn add(&mut self, index: u64, Hashes { exact, near }: Hashes) -> io::Result<()> {
        self.0[(near % PARTITIONS) as usize].write_all(bytes_of(&[index, exact, near]))
    }

    pub fn each_duplicate(self, mut found: impl FnMut(u64, Dropped)) -> io::Result<()> {
        for mut partition in self.0 {
            partition.rewind()?;
            let mut entries = BufReader::new(partition.get_ref());
            let mut seen = Seen::default();
            while !entries.fill_buf()?.is_empty() {
                let mut entry = [0; 3];
                entries.read_exact(bytes_of_mut(&mut entry))?;
                let [index, exact, near] = entry;
                if let Some(kind) = seen.add(Hashes { exact, near }) {
                    found(index, kind);
                }
            }
        }
        Ok(())
    }
}
