use std::ops::Range;

use bytemuck::cast_slice;
use lockstep_graph::ops::{AdvanceBeams, BeamOptions, Hypotheses, Stopping, TopCandidates};

use super::Kernels;
use crate::cpu::arena::Operands;
use crate::cpu::matrix::{Matrix, runs};
use crate::cpu::pool::LINE;
use crate::cpu::prefetch::{PREFETCH_COLUMNS, prefetch_piece};
use crate::cpu::simd::{exp, inlined, lane_sum, vectorized};

const MAX_BEAM_SIZE: usize = AdvanceBeams::MAX_BEAM_SIZE;

impl Kernels<'_> {
    pub(super) fn top_candidates(&mut self, op: &TopCandidates) {
        let Self { level, operands, .. } = *self;
        let logits = operands.matrix(op.logits).columns_in(0..op.vocabulary);
        let positions = operands.slice::<u32>(op.positions);
        let banned_logits = op.banned_logit.map(|id| operands.slice::<f32>(id));
        let count = operands.value(op.ids).shape.columns;
        let ids = operands.slice_mut::<u32>(op.ids).chunks_mut(count);
        let tasks = (0..logits.rows()).zip(ids.zip(operands.slice_mut::<f32>(op.log_probabilities).chunks_mut(count)));
        self.team.for_each(tasks, |(row, (ids, scores)), _| {
            let too_early = (positions[row] as usize) < op.min_length;
            let excluded = [op.excluded_id, too_early.then_some(op.eos_id)];
            select(level, logits, row, excluded, banned_logits.map(|all| all[row]), ids, scores);
        });
    }

    pub(super) fn advance_beams(&mut self, op: &AdvanceBeams) {
        let operands = self.operands;
        let limits = &operands.slice::<u32>(op.limits)[..operands.live_rows(op.limits)];
        let options = operands.slice::<BeamOptions>(op.options);
        let slots_each = operands.value(op.candidate_ids).shape.columns / 2;
        let max_length = operands.value(op.rows.lineage).shape.columns;
        let beams = |sentence: usize| Beams {
            slots: sentence * slots_each..sentence * slots_each + options[sentence].beam_size as usize,
            candidates_each: 2 * slots_each,
            max_length,
            limit: limits[sentence] as usize,
            eos_id: op.eos_id,
            alpha: options[sentence].alpha,
            n_best: options[sentence].n_best as usize,
            stopping: options[sentence].stopping(),
            candidate_ids: operands.slice(op.candidate_ids),
            candidate_scores: operands.slice(op.candidate_log_probabilities),
        };
        let mut lists = Lists {
            alive: List::new(operands, op.alive),
            finished: List::new(operands, op.finished),
            lineage: operands.slice_mut(op.rows.lineage),
        };
        let [ids, positions, slots, failed] =
            [op.rows.ids, op.rows.positions, op.rows.slots, op.failed].map(|id| operands.slice_mut::<u32>(id));
        let spans = &mut operands.slice_mut::<[u32; 2]>(op.rows.spans)[..limits.len()];
        let cache_positions = operands.slice::<u32>(op.rows.cache_shape)[0];

        for (sentence, [first, count]) in spans.iter_mut().enumerate().filter(|(_, [_, count])| *count > 0) {
            let rows = *first as usize..(*first + *count) as usize;
            let position = positions[rows.start];
            let beams = beams(sentence);
            let outcome = beams.advance(&mut lists, rows, position as usize);
            failed[sentence] = match outcome {
                Outcome::NotANumber => AdvanceBeams::NOT_A_NUMBER,
                Outcome::GoesOn if position + 1 >= cache_positions => AdvanceBeams::CACHE_FULL,
                Outcome::GoesOn | Outcome::Done => 0,
            };
            *count = match outcome {
                Outcome::GoesOn if failed[sentence] != 0 => 0,
                Outcome::GoesOn if op.prunes => beams.contenders(&lists) as u32,
                Outcome::GoesOn => beams.slots.len() as u32,
                Outcome::Done | Outcome::NotANumber => 0,
            };
        }

        let mut row = 0;
        for (sentence, [first, count]) in spans.iter_mut().enumerate() {
            *first = row as u32;
            for slot in (sentence * slots_each..).take(*count as usize) {
                let length = lists.alive.lengths[slot];
                ids[row] = lists.alive.ids[slot * max_length + length as usize - 1];
                positions[row] = length;
                slots[row] = slot as u32;
                row += 1;
            }
        }
        operands.slice_mut::<u32>(op.rows.count)[0] = row as u32;
    }
}

vectorized! {
    use isa;

    /// Fills `ids` and `best` with a row's highest log-probabilities, by insertion. Most lines have nothing to insert.
    fn select(all: Matrix<'_>, row: usize, excluded: [Option<u32>; 2], banned: Option<f32>, ids: &mut [u32], best: &mut [f32]) {
        let logits: &[f32] = cast_slice(all.row(row).bytes);
        let last = best.len() - 1;
        let mut held = 0;
        for (line, first_id) in logits.chunks(LINE).zip((0..).step_by(LINE)) {
            let mut contenders = match <&[f32; LINE]>::try_from(line) {
                Ok(line) if held > last => isa.above(*line, best[last]),
                _ => (1 << line.len()) - 1,
            };
            while contenders != 0 {
                let lane = contenders.trailing_zeros();
                let logit = line[lane as usize];
                let id = first_id + lane;
                let mut place = held;
                contenders &= contenders - 1;
                if excluded.contains(&Some(id)) {
                    continue;
                }
                while place > 0 && best[place - 1] < logit {
                    if place <= last {
                        (best[place], ids[place]) = (best[place - 1], ids[place - 1]);
                    }
                    place -= 1;
                }
                if place <= last {
                    (best[place], ids[place]) = (logit, id);
                    held = best.len().min(held + 1);
                }
            }
        }
        let passed_over = excluded.into_iter().flatten().filter_map(|id| logits.get(id as usize).copied()).chain(banned);
        let highest = passed_over.fold(best[0], f32::max);
        let mut partition = banned.map_or(0.0, |logit| exp(isa, logit - highest));
        for run in runs(logits.len(), PREFETCH_COLUMNS) {
            prefetch_piece(&all, row + 1, run.clone());
            partition += lane_sum(isa, &logits[run], inlined!(|x| exp(isa, x - highest)));
        }
        let log_partition = partition.ln();
        best.iter_mut().for_each(|score| *score = *score - highest - log_partition);
    }
}

struct List<'a> {
    ids: &'a mut [u32],
    lengths: &'a mut [u32],
    scores: &'a mut [f32],
}

impl<'a> List<'a> {
    fn new(operands: &Operands<'a>, Hypotheses { ids, lengths, scores }: Hypotheses) -> Self {
        Self { ids: operands.slice_mut(ids), lengths: operands.slice_mut(lengths), scores: operands.slice_mut(scores) }
    }
}

#[derive(Clone, Copy, Default)]
struct Extension {
    /// The slot of the hypothesis that it extends.
    parent: usize,
    id: u32,
    log_probability: f32,
}

#[derive(PartialEq)]
enum Outcome {
    GoesOn,
    Done,
    NotANumber,
}

/// The hypotheses of all sentences.
struct Lists<'a> {
    alive: List<'a>,
    finished: List<'a>,
    lineage: &'a mut [u32],
}

/// The search of one sentence.
struct Beams<'a> {
    /// As many as its beam size.
    slots: Range<usize>,
    candidates_each: usize,
    max_length: usize,
    limit: usize,
    eos_id: u32,
    alpha: f32,
    n_best: usize,
    stopping: Stopping,
    candidate_ids: &'a [u32],
    candidate_scores: &'a [f32],
}

impl Beams<'_> {
    /// Extends the hypotheses, which have `length` ids and ran as `rows`.
    fn advance(&self, lists: &mut Lists<'_>, rows: Range<usize>, length: usize) -> Outcome {
        let Self { ref slots, candidates_each, limit, .. } = *self;
        if rows.clone().any(|row| self.candidate_scores[row * candidates_each].is_nan()) {
            return Outcome::NotANumber;
        }

        // Each row's candidates are in order, so the best overall come from a merge.
        let mut taken = [0; MAX_BEAM_SIZE];
        let mut survivors = [Extension::default(); MAX_BEAM_SIZE];
        let mut survivor_count = 0;
        for rank in 0..2 * slots.len() {
            let heads = rows.clone().zip(slots.clone()).zip(&taken).map(|((row, parent), taken)| {
                let candidate = row * candidates_each + taken;
                let log_probability = lists.alive.scores[parent] + self.candidate_scores[candidate];
                Extension { parent, id: self.candidate_ids[candidate], log_probability }
            });
            let best = heads.reduce(|best, next| if next.log_probability > best.log_probability { next } else { best });
            let best = best.expect("the sentence has rows");
            taken[best.parent - slots.start] += 1;
            let is_eos = best.id == self.eos_id;
            let ends = match self.stopping {
                Stopping::Proven => is_eos,
                _ => rank < slots.len() && (is_eos || length + 1 >= limit),
            };
            // Banned ids fill the candidates where too few are allowed.
            if ends && best.log_probability > f32::NEG_INFINITY {
                self.finish(lists, best, length);
            }
            if !is_eos && survivor_count < slots.len() {
                survivors[survivor_count] = best;
                survivor_count += 1;
            }
        }
        // A parent has one EOS, so at least half of the extensions survive.
        self.reorder(lists, &survivors[..slots.len()], length);

        if length + 1 >= limit || self.is_settled(lists, length + 1) { Outcome::Done } else { Outcome::GoesOn }
    }

    fn is_settled(&self, lists: &Lists<'_>, length: usize) -> bool {
        let Self { ref slots, limit, .. } = *self;
        let best_at = |length| lists.alive.scores[slots.start] / self.stopping.length_penalty(length, self.alpha);
        let List { lengths, scores, .. } = &lists.finished;
        let last = slots.end - 1;
        match self.stopping {
            Stopping::Proven => {
                let worst_wanted = slots.clone().take(self.n_best).rev().find(|&slot| lengths[slot] > 0);
                worst_wanted.is_some_and(|slot| scores[slot] > best_at(limit))
            }
            _ if lengths[last] == 0 => false,
            Stopping::AtOnce => true,
            Stopping::AtPresentLength => best_at(length) <= scores[last],
            Stopping::AtLimit => best_at(limit) <= scores[last],
        }
    }

    /// How many of the alive hypotheses may yet be among its `n_best`.
    fn contenders(&self, lists: &Lists<'_>) -> usize {
        let Self { ref slots, limit, .. } = *self;
        let worst_wanted = slots.start + self.n_best - 1;
        if self.stopping != Stopping::Proven || lists.finished.lengths[worst_wanted] == 0 {
            return slots.len();
        }
        let penalty = self.stopping.length_penalty(limit, self.alpha);
        let alive = &lists.alive.scores[slots.clone()];
        alive.partition_point(|score| score / penalty >= lists.finished.scores[worst_wanted])
    }

    /// Inserts into the finished list, after any equal score.
    fn finish(&self, lists: &mut Lists<'_>, ended: Extension, length: usize) {
        let slots = &self.slots;
        let score = ended.log_probability / self.stopping.length_penalty(length + 1, self.alpha);
        let width = self.max_length;
        let List { ids, lengths, scores } = &mut lists.finished;
        let Some(place) = slots.clone().find(|&slot| lengths[slot] == 0 || score > scores[slot]) else { return };
        let moved = place..slots.end - 1;
        ids.copy_within(moved.start * width..moved.end * width, (place + 1) * width);
        lengths.copy_within(moved.clone(), place + 1);
        scores.copy_within(moved, place + 1);
        ids[place * width..][..length].copy_from_slice(&lists.alive.ids[ended.parent * width..][..length]);
        ids[place * width + length] = ended.id;
        lengths[place] = length as u32 + 1;
        scores[place] = score;
    }

    /// Makes `survivors` the alive hypotheses, each with its parent's ids and lineage.
    fn reorder(&self, lists: &mut Lists<'_>, survivors: &[Extension], length: usize) {
        let slots = self.slots.clone();
        let width = self.max_length;
        let mut column = [0; MAX_BEAM_SIZE];
        for table in [&mut *lists.alive.ids, &mut *lists.lineage] {
            for position in 0..length {
                column.iter_mut().zip(survivors).for_each(|(entry, s)| *entry = table[s.parent * width + position]);
                slots.clone().zip(&column).for_each(|(slot, &entry)| table[slot * width + position] = entry);
            }
        }
        for (slot, survivor) in slots.zip(survivors) {
            lists.alive.ids[slot * width + length] = survivor.id;
            lists.lineage[slot * width + length] = survivor.parent as u32;
            lists.alive.lengths[slot] = length as u32 + 1;
            lists.alive.scores[slot] = survivor.log_probability;
        }
    }
}
