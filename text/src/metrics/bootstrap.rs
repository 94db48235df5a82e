//! Paired bootstrap resampling (Koehn, 2004), as sacreBLEU's `--paired-bs` does it.

use super::Statistics;
use crate::random::Random;

pub const RESAMPLES: usize = 1000;

/// How likely so large a difference between two systems is by chance. Each has the statistics of the same sentences.
pub fn p_value<S: Statistics>(system: &[S], baseline: &[S]) -> f64 {
    let difference = |sentences: &[usize]| {
        let [first, second] =
            [system, baseline].map(|all| S::total(sentences.iter().map(|&index| &all[index])).score());
        (first - second).abs()
    };
    let observed = difference(&Vec::from_iter(0..system.len()));
    let mut random = Random::new(0);
    let mut resample = || Vec::from_iter((0..system.len()).map(|_| (random.draw() % system.len() as u64) as usize));
    let differences = Vec::from_iter((0..RESAMPLES).map(|_| difference(&resample())));
    // Centred, they are what chance alone would give.
    let mean = differences.iter().sum::<f64>() / RESAMPLES as f64;
    let larger = differences.iter().filter(|&difference| difference - mean > observed).count();
    (larger + 1) as f64 / (RESAMPLES + 1) as f64
}
