//! Which pairs make up a step, and how they are divided among ranks and, for gradient accumulation, micro-batches.
//!
//! Saved runs resume from a [`Cursor`], so the rule for a batch never changes.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::shuffle::Shuffle;
use crate::{Corpus, Pair};

/// Where a batch starts. Both numbers count from 0; `position` counts pairs in the epoch's shuffled order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub epoch: u64,
    pub position: u64,
}

#[derive(Debug)]
pub struct Batch<'a> {
    pub pairs: Vec<Pair<'a>>,
    /// After an epoch's last batch, the start of the next epoch.
    pub next: Cursor,
}

impl Corpus {
    /// The longest run of shuffled pairs from `cursor` whose source tokens and target tokens each fit `batch_size`.
    ///
    /// It never crosses an epoch's end, and an epoch's last two batches are evened out. It holds at least one pair.
    pub fn batch(&self, seed: u64, batch_size: usize, cursor: Cursor) -> Batch<'_> {
        let cursor = self.wrap(cursor);
        let shuffle = Shuffle::new(self.epoch_len(), seed, cursor.epoch);
        let pair_at = |position| self.pair(self.mixture.pair_index(seed, cursor.epoch, shuffle.at(position)));
        let run_from = |start: u64| fitting_run((start..self.epoch_len()).map(pair_at), batch_size);
        let mut pairs: Vec<Pair> = run_from(cursor.position).collect();
        let end = cursor.position + pairs.len() as u64;
        let following: Vec<Pair> = run_from(end).collect();
        if !following.is_empty() && end + following.len() as u64 == self.epoch_len() {
            pairs.truncate(evened_length(&pairs, &following));
        }
        let next = self.wrap(Cursor { position: cursor.position + pairs.len() as u64, ..cursor });
        Batch { pairs, next }
    }

    fn wrap(&self, cursor: Cursor) -> Cursor {
        if cursor.position < self.epoch_len() { cursor } else { Cursor { epoch: cursor.epoch + 1, position: 0 } }
    }
}

impl Batch<'_> {
    pub fn target_tokens(&self) -> usize {
        Tokens::of(&self.pairs).target
    }

    /// Each rank's micro-batches. The ranks get contiguous shares of `pairs`, equal in `cost` to within one pair.
    /// A share is cut into the fewest micro-batches, of even size, whose source tokens and target tokens each fit
    /// `capacity`. An idle rank gets one empty range.
    pub fn divide(&self, workers: usize, capacity: usize, cost: impl Fn(&Pair) -> u64) -> Vec<Vec<Range<usize>>> {
        let costs: Vec<u128> = self.pairs.iter().map(|pair| cost(pair).into()).collect();
        let total: u128 = costs.iter().sum();
        let mut end = 0;
        let mut cost_before = 0;
        let shares = (1..=workers).map(|ranks| {
            // With the cost divided equally among the ranks, a pair goes to the one that has its middle.
            let start = end;
            let twice_limit = 2 * total * ranks as u128;
            while end < costs.len()
                && (ranks == workers || (2 * cost_before + costs[end]) * (workers as u128) < twice_limit)
            {
                cost_before += costs[end];
                end += 1;
            }
            self.micro_batches(start..end, capacity, 1)
        });
        shares.collect()
    }

    /// Cuts each of the `shares` anew, into as many micro-batches as the one that has most.
    pub fn cut_alike(&self, shares: &mut [Vec<Range<usize>>], capacity: usize) {
        let count = shares.iter().map(Vec::len).max().unwrap_or(1);
        for share in shares.iter_mut().filter(|share| share.len() < count) {
            *share = self.micro_batches(share[0].start..share[share.len() - 1].end, capacity, count);
        }
    }

    /// Each rank's micro-batches, where all ranks need equally many. They are of even size, and as few as fit.
    pub fn divide_alike(&self, workers: usize, capacity: usize) -> Vec<Vec<Range<usize>>> {
        let runs = self.micro_batches(0..self.pairs.len(), capacity, workers);
        runs.chunks(runs.len() / workers).map(<[_]>::to_vec).collect()
    }

    /// A `multiple` of micro-batches, of which the last may be empty.
    fn micro_batches(
        &self,
        Range { mut start, end }: Range<usize>,
        capacity: usize,
        multiple: usize,
    ) -> Vec<Range<usize>> {
        let count = count_runs(&self.pairs[start..end], capacity).max(1).next_multiple_of(multiple);
        let ranges = (1..=count).rev().map(|runs_left| {
            let rest = &self.pairs[start..end];
            let length = fitting_run(rest.iter().copied(), tightest_limit(rest, runs_left, capacity)).count();
            start += length;
            start - length..start
        });
        ranges.collect()
    }
}

#[derive(Clone, Copy, Default)]
struct Tokens {
    source: usize,
    target: usize,
}

impl Tokens {
    fn of(pairs: &[Pair]) -> Self {
        pairs.iter().fold(Self::default(), Self::plus)
    }

    fn plus(self, pair: &Pair) -> Self {
        Self { source: self.source + pair.source.len(), target: self.target + pair.target.len() }
    }

    fn minus(self, pair: &Pair) -> Self {
        Self { source: self.source - pair.source.len(), target: self.target - pair.target.len() }
    }

    /// The smallest limit that these tokens fit.
    fn load(self) -> usize {
        self.source.max(self.target)
    }
}

/// The longest start of `pairs` that fits `limit`. The first pair is always taken, so that callers make progress.
fn fitting_run<'a>(pairs: impl Iterator<Item = Pair<'a>>, limit: usize) -> impl Iterator<Item = Pair<'a>> {
    pairs.enumerate().scan(Tokens::default(), move |tokens, (taken, pair)| {
        *tokens = tokens.plus(&pair);
        (taken == 0 || tokens.load() <= limit).then_some(pair)
    })
}

/// How many pairs `first` keeps, handing the rest to `last`, so that the larger of the two loads is least. On a tie it
/// keeps more. Both still fit, since handing over nothing is among the choices.
fn evened_length(first: &[Pair], last: &[Pair]) -> usize {
    let mut kept = Tokens::of(first);
    let mut rest = Tokens::of(last);
    let mut best_length = first.len();
    let mut best_load = kept.load().max(rest.load());
    for length in (1..first.len()).rev() {
        kept = kept.minus(&first[length]);
        rest = rest.plus(&first[length]);
        let load = kept.load().max(rest.load());
        if load < best_load {
            best_length = length;
            best_load = load;
        }
    }
    best_length
}

fn count_runs(mut pairs: &[Pair], limit: usize) -> usize {
    let mut runs = 0;
    while !pairs.is_empty() {
        pairs = &pairs[fitting_run(pairs.iter().copied(), limit).count()..];
        runs += 1;
    }
    runs
}

/// The smallest limit under which `pairs` need no more than `runs` runs, given that `capacity` is such a limit.
fn tightest_limit(pairs: &[Pair], runs: usize, capacity: usize) -> usize {
    let mut high = capacity;
    let mut low = Tokens::of(pairs).load().div_ceil(runs).min(high);
    while low < high {
        let middle = low.midpoint(high);
        if count_runs(pairs, middle) <= runs { high = middle } else { low = middle + 1 }
    }
    high
}
