//! The ops that take a softmax over the vocabulary.

use lockstep_graph::ops::{ConstrainLogits, CrossEntropy, MixLogits, SampleCandidate, ScoreLogits, TopCandidates};

use super::{Matrix, Operands, Results, dot, log_softmax, row_products, softmax, table, transpose};
use crate::bounded::{Bounded, ZERO, between, constant, exact};

impl Operands<'_> {
    /// The logits and their gradients are activations, so they pass through the input's type.
    pub(super) fn cross_entropy(&self, op: &CrossEntropy) -> Results {
        let (dtype, input, labels) = (self.graph[op.input].dtype, self.matrix(op.input), self.integers(op.labels));
        let (embeddings, divisor) = (self.factor(op.table, dtype), self.vector(op.divisor)[0]);
        let (rows, vocabulary) = (input.len(), embeddings.len());
        let mut bias = op.bias.map_or(vec![ZERO; vocabulary], |id| self.vector(id));
        if self.departures.narrow_bias {
            bias.iter_mut().for_each(|x| *x = x.stored(dtype));
        }
        let logits = table(rows, vocabulary, |i, id| (dot(&input[i], &embeddings[id]) + bias[id]).stored(dtype));

        let targets = Vec::from_iter(labels.iter().map(|&label| smoothed(label, vocabulary, op.smoothing)));
        let scores: Matrix = (0..rows).map(|i| token_scores(&logits[i], labels[i], op.smoothing)).collect();
        let loss = scores.iter().map(|scores| scores[0]).sum::<Bounded>() / divisor;
        let mut results = vec![(op.scores, scores), (op.loss, vec![vec![loss]])];

        if let Some(gradient) = &op.gradient {
            let factor = self.vector(gradient.loss_gradient)[0] / divisor;
            let predicted: Matrix = logits.iter().map(|row| softmax(row)).collect();
            let of_logits =
                table(rows, vocabulary, |i, id| ((predicted[i][id] - targets[i][id]) * factor).stored(dtype));
            let by_feature = transpose(&self.factor(gradient.table, dtype), self.columns(op.input));
            results.push((gradient.input_gradient, row_products(&of_logits, &by_feature)));
            results.extend(gradient.table_gradient.map(|total| self.add_outer_products(total, &of_logits, &input)));
            results.extend(gradient.bias_gradient.map(|total| self.add_rows(total, &of_logits)));
        }
        results
    }

    pub(super) fn constrain_logits(&self, op: &ConstrainLogits) -> Results {
        const IMPOSSIBLE: Bounded = exact(f64::NEG_INFINITY);
        let [positions, slots, history, limits] =
            [op.positions, op.slots, op.history, op.limits].map(|id| self.integers(id));
        let history: Vec<_> = history.chunks(self.columns(op.history)).collect();
        let beam_size = history.len() / self.graph[op.limits].shape.capacity();
        let mut all_logits = self.matrix(op.logits);
        let mut banned_logits = Vec::new();
        for ((logits, position), slot) in all_logits.iter_mut().zip(positions).zip(slots) {
            let logits = &mut logits[..op.vocabulary];
            let is_last = position + 1 == limits[slot / beam_size];
            let first =
                op.forced_first.filter(|_| position == 0).map(|ids| self.integers(ids)[slot / beam_size] as u32);
            let forced = if op.forces_eos && is_last { Some(op.eos_id) } else { first };
            if let Some(id) = forced {
                logits.fill(IMPOSSIBLE);
                logits[id as usize] = ZERO;
                banned_logits.push(vec![IMPOSSIBLE]);
                continue;
            }
            let so_far = [&[op.start_id as usize], &history[slot][..position]].concat();
            let repeats = |id: usize| {
                let extended = [&so_far[..], &[id]].concat();
                op.ngram_size > 0 && so_far.windows(op.ngram_size).any(|run| extended.ends_with(run))
            };
            let is_banned = |&id: &usize| {
                Some(id as u32) == op.banned_id || (id as u32 == op.eos_id && position < op.min_length) || repeats(id)
            };
            let banned = (0..op.vocabulary).filter(is_banned).map(|id| std::mem::replace(&mut logits[id], IMPOSSIBLE));
            banned_logits.push(vec![log_sum_exp(&banned.collect::<Vec<_>>())]);
        }
        vec![(op.logits, all_logits), (op.banned_logit, banned_logits)]
    }

    pub(super) fn top_candidates(&self, op: &TopCandidates) -> Results {
        let (count, mut ids, mut scores) = (self.columns(op.ids), Vec::new(), Vec::new());
        let banned = op.banned_logit.map(|id| self.matrix(id));
        for (row, (logits, position)) in self.matrix(op.logits).iter().zip(self.integers(op.positions)).enumerate() {
            let logits = &logits[..op.vocabulary];
            let log_probabilities = log_softmax(&[logits, banned.as_ref().map_or(&[], |all| &all[row])].concat());
            if log_probabilities.iter().any(|x| x.value.is_nan()) {
                ids.push(vec![between(0.0, (logits.len() - 1) as f64); count]);
                scores.push(vec![exact(f64::NAN); count]);
                continue;
            }
            let excluded =
                |id: usize| Some(id as u32) == op.excluded_id || (id as u32 == op.eos_id && position < op.min_length);
            let mut ranked: Vec<_> = (0..logits.len()).filter(|&id| !excluded(id)).collect();
            ranked.sort_by(|&a, &b| logits[b].value.partial_cmp(&logits[a].value).unwrap().then(a.cmp(&b)));
            ids.push(ranked[..count].iter().map(|&id| exact(id as f64)).collect());
            scores.push(ranked[..count].iter().map(|&id| log_probabilities[id]).collect());
        }
        vec![(op.ids, ids), (op.log_probabilities, scores)]
    }

    pub(super) fn sample_candidate(&self, op: &SampleCandidate) -> Results {
        let [positions, slots, keys] = [op.positions, op.slots, op.keys].map(|id| self.integers(id));
        let (mut ids, mut scores) = (Vec::new(), Vec::new());
        for (row, (logits, banned)) in self.matrix(op.logits).iter().zip(self.matrix(op.banned_logit)).enumerate() {
            let logits = &logits[..op.vocabulary];
            let log_probabilities = log_softmax(&[logits, &banned].concat());
            let key =
                SampleCandidate::row_key([0, 1].map(|word| keys[2 * slots[row] + word] as u32), positions[row] as u32);
            let (id, score) = if log_probabilities.iter().any(|x| x.value.is_nan()) {
                (between(0.0, (logits.len() - 1) as f64), exact(f64::NAN))
            } else {
                let drawn =
                    gumbel_max(op, &Vec::from_iter(logits.iter().map(|x| x.value / f64::from(op.temperature))), key);
                (exact(drawn as f64), log_probabilities[drawn])
            };
            ids.push(vec![id, exact(op.filler_id.into())]);
            scores.push(vec![score, exact(f64::NEG_INFINITY)]);
        }
        vec![(op.ids, ids), (op.log_probabilities, scores)]
    }

    pub(super) fn mix_logits(&self, op: &MixLogits) -> Results {
        let mut mixtures = self.matrix(op.mixture);
        let members = exact(op.members as f64);
        for (mixture, logits) in mixtures.iter_mut().zip(self.matrix(op.logits)) {
            let [old, new] = [&*mixture, &logits].map(|row| log_softmax(&row[..op.vocabulary]));
            for (logit, (old, new)) in mixture.iter_mut().zip(old.into_iter().zip(new)) {
                let larger = exact(old.value.max(new.value));
                let mean = (members * (old - larger).exp() + (new - larger).exp()) / (members + exact(1.0));
                // The mixture keeps its own partition function.
                *logit = *logit - old + larger + mean.ln();
            }
        }
        vec![(op.mixture, mixtures)]
    }

    pub(super) fn score_logits(&self, op: &ScoreLogits) -> Results {
        let rows = self.matrix(op.logits).into_iter().zip(self.integers(op.labels));
        vec![(
            op.scores,
            rows.map(|(logits, label)| token_scores(&logits[..op.vocabulary], label, op.smoothing)).collect(),
        )]
    }
}

fn smoothed(label: usize, vocabulary: usize, smoothing: f32) -> Vec<Bounded> {
    let (right, wrong) = (1.0 - f64::from(smoothing), f64::from(smoothing) / (vocabulary - 1) as f64);
    (0..vocabulary).map(|id| constant(if id == label { right } else { wrong })).collect()
}

fn token_scores(logits: &[Bounded], label: usize, smoothing: f32) -> Vec<Bounded> {
    let target = smoothed(label, logits.len(), smoothing);
    let least_loss = constant(-target.iter().map(|p| p.value * (p.value + 1e-20).ln()).sum::<f64>());
    let log_probabilities = log_softmax(logits);
    let of_label = log_probabilities[label];
    let within = |top| if of_label.value.is_nan() { ZERO } else { within_top(logits, label, top) };
    vec![-dot(&target, &log_probabilities) - least_loss, of_label, within(1), within(5)]
}

/// The cuts as transformers defines them, by sorting.
fn gumbel_max(op: &SampleCandidate, logits: &[f64], key: u64) -> usize {
    let mut sorted = logits.to_vec();
    sorted.sort_by(|a, b| b.total_cmp(a));
    let least = if op.top_k == 0 { f64::NEG_INFINITY } else { sorted[op.top_k.min(sorted.len()) - 1] };
    let mass_where =
        |keeps: &dyn Fn(f64) -> bool| sorted.iter().filter(|&&x| keeps(x)).map(|x| (x - sorted[0]).exp()).sum::<f64>();
    let wanted = f64::from(op.top_p) * mass_where(&|x| x >= least);
    let kept = sorted.partition_point(|&own| own >= least && (op.top_p == 1.0 || mass_where(&|x| x > own) < wanted));
    let perturbed = |id: usize| logits[id] - (-(-f64::from(SampleCandidate::noise(key, id as u32))).ln_1p()).ln();
    (0..logits.len())
        .filter(|&id| logits[id] >= sorted[kept - 1])
        .max_by(|&a, &b| perturbed(a).total_cmp(&perturbed(b)))
        .unwrap()
}

/// Kernels take the terms in one at a time, and round each running result.
fn log_sum_exp(terms: &[Bounded]) -> Bounded {
    let Some(largest) = terms.iter().map(|x| x.value.abs()).reduce(f64::max) else { return exact(f64::NEG_INFINITY) };
    let value = terms.iter().map(|x| x.value.exp()).sum::<f64>().ln();
    let one_step = exact(largest.max(value.abs())) + (exact(1.0) + ZERO.exp()).ln();
    Bounded { value, error: terms.len() as f64 * one_step.error }
}

/// 1 if `label` is among the first `top` ids, with ties going to the lower id. Either, if rounding decides it.
fn within_top(logits: &[Bounded], label: usize, top: usize) -> Bounded {
    let outcome = |rival: fn(Bounded) -> f64, own: f64| {
        let ahead = |&id: &usize| if id < label { rival(logits[id]) >= own } else { rival(logits[id]) > own };
        f64::from((0..logits.len()).filter(|&id| id != label).filter(ahead).count() < top)
    };
    between(outcome(Bounded::high, logits[label].low()), outcome(Bounded::low, logits[label].high()))
}
