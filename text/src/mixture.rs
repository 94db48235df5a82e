//! Which pairs an epoch holds when the parts of a corpus have weights.
//!
//! A part gives each epoch `weight * pairs` draws. They go round and round one shuffled order of the part, each epoch
//! carrying on where the last one ended, so over time all its pairs are seen equally often. Saved runs depend on this
//! rule, so it never changes.

use bytemuck::{Pod, Zeroable};

use crate::shuffle::Shuffle;

pub const MAX_WEIGHT: u64 = 1000;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Share {
    pairs: u64,
    draws: u64,
}

impl Share {
    pub(crate) fn new(pairs: u64, weight: f64) -> Self {
        Self { pairs, draws: ((pairs as f64 * weight).round() as u64).max(1) }
    }
}

/// Temperature sampling (Arivazhagan et al., 2019): a part's share of an epoch follows its weight times a root of its
/// `pairs`. The epoch keeps its length, unless that takes more than [`MAX_WEIGHT`].
pub(crate) fn tempered(weights: &[f64], pairs: &[u64], temperature: f64) -> Vec<f64> {
    let parts = || weights.iter().zip(pairs).map(|(weight, &pairs)| (weight, pairs as f64));
    let epoch: f64 = parts().map(|(weight, pairs)| weight * pairs).sum();
    let shares = Vec::from_iter(parts().map(|(weight, pairs)| weight * pairs.powf(1.0 / temperature)));
    let draws = shares.iter().map(|share| epoch * share / shares.iter().sum::<f64>());
    draws.zip(pairs).map(|(draws, &pairs)| (draws / pairs.max(1) as f64).min(MAX_WEIGHT as f64)).collect()
}

/// With no shares, an epoch holds each pair once.
pub(crate) struct Mixture {
    shares: Vec<Share>,
    pub(crate) epoch_len: u64,
}

impl Mixture {
    /// `None` unless the shares cover exactly these `pairs`.
    pub(crate) fn new(shares: Vec<Share>, pairs: u64) -> Option<Self> {
        if shares.is_empty() {
            return Some(Self { shares, epoch_len: pairs });
        }
        let mut left = pairs;
        let mut epoch_len = 0;
        for share in &shares {
            left = left.checked_sub(share.pairs)?;
            if !(1..=share.pairs * MAX_WEIGHT).contains(&share.draws) {
                return None;
            }
            epoch_len += share.draws;
        }
        (left == 0).then_some(Self { shares, epoch_len })
    }

    /// The index of the pair that is this `draw` of the epoch.
    pub(crate) fn pair_index(&self, seed: u64, epoch: u64, mut draw: u64) -> u64 {
        let mut first = 0;
        for (part, &Share { pairs, draws }) in (0..).zip(&self.shares) {
            if draw < draws {
                let turn = (u128::from(epoch) * u128::from(draws) + u128::from(draw)) % u128::from(pairs);
                // No real epoch has these keys.
                return first + Shuffle::new(pairs, seed, u64::MAX - part).at(turn as u64);
            }
            first += pairs;
            draw -= draws;
        }
        draw
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn over_the_epochs_each_pair_is_seen_as_often_as_its_weight_says() {
        let mixture = Mixture::new(vec![Share::new(8, 0.25), Share::new(2, 2.5)], 10).unwrap();
        let epoch = |epoch| Vec::from_iter((0..mixture.epoch_len).map(|draw| mixture.pair_index(1, epoch, draw)));
        let mut seen = [0; 10];
        (0..4).flat_map(epoch).for_each(|index| seen[index as usize] += 1);
        assert_eq!(seen, [1, 1, 1, 1, 1, 1, 1, 1, 10, 10]);
        // Saved runs depend on it.
        assert_eq!(epoch(1), [5, 1, 8, 9, 8, 9, 8]);
    }
}
