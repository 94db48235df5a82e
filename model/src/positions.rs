//! What the model knows of positions that is computed and not trained.

use lockstep_spec::{ModelSpec, Positions};

use crate::Feed;

pub(crate) const POSITION_ENCODINGS: &str = "position_encodings";
/// The buckets of relative positions, in the scope of the encoder and in that of the decoder.
pub(crate) const BUCKETS: &str = "buckets";

/// What to write once to a plan for sentences of up to `count` tokens.
pub fn position_feed(spec: ModelSpec, count: usize) -> Feed {
    let kind = spec.variant.conventions.positions;
    let mut feed = Feed::default();
    if let Some(encodings) = position_encodings(kind, count, spec.hidden_size) {
        feed.set(POSITION_ENCODINGS, encodings.into_iter().map(f32::to_bits));
    }
    if let Positions::Relative { buckets, max_distance } = kind {
        let distances = -(max_distance as isize)..=max_distance as isize;
        let half = buckets / 2;
        let both_ways =
            |ahead: isize| bucket(ahead.unsigned_abs(), half, max_distance) + u32::from(ahead > 0) * half as u32;
        feed.set(format!("encoder.{BUCKETS}"), distances.clone().map(both_ways));
        feed.set(
            format!("decoder.{BUCKETS}"),
            distances.map(|ahead| bucket(ahead.min(0).unsigned_abs(), buckets, max_distance)),
        );
    }
    feed
}

/// What is added to the embeddings at the first `count` positions, `[count, width]`, unless that is learned.
pub fn position_encodings(kind: Positions, count: usize, width: usize) -> Option<Vec<f32>> {
    let half = width / 2;
    match kind {
        Positions::Sinusoidal => Some(sinusoids(0..count, half, half - 1)),
        Positions::SinusoidalFromTwo => Some(sinusoids(2..count + 2, half, half - 1)),
        Positions::SinusoidalMarian => Some(sinusoids(0..count, half, half)),
        Positions::Relative { .. } => Some(vec![0.0; count * width]),
        Positions::Learned { .. } => None,
    }
}

/// Wavelength `steps` is 10000 times the first.
fn sinusoids(positions: std::ops::Range<usize>, half: usize, steps: usize) -> Vec<f32> {
    let angle = move |position: usize, j: usize| position as f64 * 10000f64.powf(-(j as f64) / steps as f64);
    let row = |position| {
        let sines = (0..half).map(move |j| angle(position, j).sin());
        sines.chain((0..half).map(move |j| angle(position, j).cos()))
    };
    positions.flat_map(row).map(|value| value as f32).collect()
}

/// Half of the buckets hold one distance each, and the others grow geometrically up to `max_distance`.
fn bucket(distance: usize, buckets: usize, max_distance: usize) -> u32 {
    let exact = buckets / 2;
    if distance < exact {
        return distance as u32;
    }
    let growth = (distance as f64 / exact as f64).ln() / (max_distance as f64 / exact as f64).ln();
    // A distance on a boundary must not be rounded into the bucket below.
    let far = exact + (growth * (buckets - exact) as f64 + 1e-6) as usize;
    far.min(buckets - 1) as u32
}
