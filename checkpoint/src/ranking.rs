//! Which steps scored best, and the count that early stopping goes by.

use std::collections::BTreeMap;

use lockstep_spec::{Metric, Retention};

use crate::{Score, ScoreSettings};

/// What steps are compared by. Only scores with just these data and settings can be.
#[derive(Clone)]
pub struct Criterion {
    pub metric: Metric,
    /// The sets whose mean decides.
    pub sets: Vec<ScoreSettings>,
    pub quantized_bits: Option<u32>,
}

impl Criterion {
    /// `sets` are all of a run's test sets.
    pub fn new(
        retention: Retention,
        sets: impl IntoIterator<Item = ScoreSettings>,
        quantized_bits: Option<u32>,
    ) -> Self {
        let sets = sets.into_iter().take(if retention.by_mean { usize::MAX } else { 1 }).collect();
        Self { metric: retention.metric, sets, quantized_bits }
    }

    /// That of the step which was scored last.
    pub fn latest(retention: Retention, scores: &[Score]) -> Option<Self> {
        let latest = scores.chunk_by(|a, b| a.step == b.step).next_back()?;
        Some(Self::new(retention, latest.iter().map(|score| score.settings.clone()), latest[0].quantized_bits))
    }

    /// A merit as people read it, such as `BLEU 24.30`.
    pub fn figure(&self, merit: f64) -> String {
        match self.metric {
            Metric::Bleu => format!("BLEU {merit:.2}"),
            Metric::Chrf => format!("chrF {merit:.2}"),
            Metric::Loss => format!("loss {:.3}", -merit),
            Metric::Command => format!("command {merit:.4}"),
        }
    }

    /// The deciding sets' names, as `scores` have them.
    pub fn set_names(&self, scores: &[Score]) -> String {
        let name = |set: &ScoreSettings| Some(scores.iter().rfind(|score| score.settings == *set)?.set.as_str());
        let names = Vec::from_iter(self.sets.iter().filter_map(name)).join(", ");
        if self.sets.len() > 1 { format!("the mean of {names}") } else { names }
    }

    /// Of one step's `scores`.
    fn merit(&self, scores: &[Score]) -> Option<f64> {
        let competing = || scores.iter().filter(|score| score.quantized_bits == self.quantized_bits);
        let merit = |set: &ScoreSettings| competing().rfind(|score| score.settings == *set)?.merit(self.metric);
        Some(self.sets.iter().map(merit).sum::<Option<f64>>()? / self.sets.len() as f64)
    }
}

pub struct Ranking {
    pub criterion: Criterion,
    steps: BTreeMap<u64, Entry>,
}

struct Entry {
    merit: f64,
    scheduled: bool,
}

impl Ranking {
    pub fn new(criterion: Criterion, scores: &[Score]) -> Self {
        let mut ranking = Self { criterion, steps: BTreeMap::new() };
        scores.chunk_by(|a, b| a.step == b.step).for_each(|of_step| ranking.add(of_step));
        ranking
    }

    /// Takes one step's `scores`, unless they cannot be compared.
    pub fn add(&mut self, scores: &[Score]) {
        if let Some((merit, step)) = self.criterion.merit(scores).zip(scores[0].step) {
            self.steps.insert(step, Entry { merit, scheduled: scores[0].scheduled == Some(true) });
        }
    }

    pub fn merit(&self, step: u64) -> Option<f64> {
        Some(self.steps.get(&step)?.merit)
    }

    /// The steps in order of merit. Of two that tie, the earlier comes first.
    pub fn best_first(&self) -> Vec<u64> {
        let mut ranked = Vec::from_iter(self.steps.iter().map(|(&step, entry)| (step, entry.merit)));
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        ranked.into_iter().map(|(step, _)| step).collect()
    }

    /// How many scheduled evaluations in a row, just before `step`, brought no improvement.
    pub fn stale_before(&self, step: u64) -> usize {
        let mut best = None;
        let mut stale = 0;
        for (_, entry) in self.steps.range(..step).filter(|(_, entry)| entry.scheduled) {
            if best.is_none_or(|best| entry.merit > best) {
                best = Some(entry.merit);
                stale = 0;
            } else {
                stale += 1;
            }
        }
        stale
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tie_keeps_the_earlier_and_only_scheduled_scores_try_patience() {
        let entries =
            [(10, 0.0, true), (20, 5.0, true), (25, 9.0, false), (30, 5.0, true), (40, 4.0, true), (50, 6.0, true)];
        let steps = entries.map(|(step, merit, scheduled)| (step, Entry { merit, scheduled })).into();
        let ranking = Ranking { criterion: Criterion::new(Retention::default(), [], None), steps };
        assert_eq!(ranking.best_first(), [25, 50, 20, 30, 40, 10]);
        assert_eq!([20, 30, 40, 50, 60].map(|step| ranking.stale_before(step)), [0, 0, 1, 2, 0]);
    }
}
