//! The check of the ops that read only logits, and so need no model.

use lockstep_graph::ops::{MixLogits, SampleCandidate, ScoreLogits, Scores, TopCandidates};
use lockstep_graph::{DType, Graph, Plan, Shape};

use super::SelfCheck;
use crate::Error;

const NAME: &str = "logit ops";
const ROWS: usize = 3;
/// Only from this size on does `top_candidates` have as many threads, and as much for each, as with a real model.
const LARGE_VOCABULARY: usize = 9001;
const CANDIDATES: usize = 8;

impl SelfCheck {
    pub(super) fn logit_ops(&self) -> Result<(), Error> {
        let vocabulary = self.model.vocab_size;
        let mut graph = Graph::default();
        let mut value = |name, dtype, columns| graph.persistent(name, dtype, Shape::fixed(ROWS, columns));
        let [logits, other] = ["logits", "other"].map(|name| value(name, DType::F32, vocabulary));
        let zeros = value("zeros", DType::U32, 1);
        let scores = value("scores", DType::F32, Scores::COLUMNS);
        let sample = SampleCandidate {
            logits,
            vocabulary,
            banned_logit: value("banned", DType::F32, 1),
            positions: zeros,
            slots: zeros,
            keys: value("keys", DType::U32, 2),
            temperature: 2.0,
            top_k: 40,
            top_p: 0.9,
            filler_id: 0,
            ids: value("ids", DType::U32, 2),
            log_probabilities: value("log-probabilities", DType::F32, 2),
        };
        let best = TopCandidates {
            logits: value("many logits", DType::F32, LARGE_VOCABULARY),
            vocabulary: LARGE_VOCABULARY,
            banned_logit: None,
            positions: zeros,
            excluded_id: Some(0),
            eos_id: 1,
            min_length: 1,
            ids: value("best ids", DType::U32, CANDIDATES),
            log_probabilities: value("best log-probabilities", DType::F32, CANDIDATES),
        };
        graph.push(best);
        graph.push(MixLogits { mixture: logits, members: 2, logits: other, vocabulary });
        graph.push(ScoreLogits { logits, vocabulary, labels: zeros, smoothing: 0.1, scores });
        graph.push(sample);

        let mut pair = self.load(false, |target| Ok(Plan::new(vec![(NAME, graph.clone().verified()?)], target)))?;
        let wave = |step: f32, width: usize| Vec::from_iter((0..ROWS * width).map(|at| 6.0 * (step * at as f32).sin()));
        for device in [&mut *pair.cpu, &mut *pair.gpu] {
            device.write("logits", &wave(0.7, vocabulary))?;
            device.write("other", &wave(1.9, vocabulary))?;
            device.write("many logits", &wave(0.7, LARGE_VOCABULARY))?;
        }
        self.compare_ops(&mut pair, NAME)
    }
}
