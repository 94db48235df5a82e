//! The forward pass over given translations (teacher forcing), which training and scoring share.

use lockstep_graph::{DType, Graph, Shape, ValueId};
use lockstep_spec::{Dropouts, ModelSpec};

use crate::batch::{BATCH_TOKENS, LABELS, SENTENCES, SOURCE, Sentences, TARGET};
use crate::transformer::{Logits, SelfAttention, Transformer};

/// What a [`MicroBatch`](crate::batch::MicroBatch) feeds.
pub struct Inputs {
    pub source: Sentences,
    pub target: Sentences,
    pub labels: ValueId,
    pub batch_tokens: ValueId,
}

impl Inputs {
    pub fn declare(g: &mut Graph, capacity: usize) -> Self {
        let sentences = g.live_rows(SENTENCES, capacity);
        let [source, target] =
            [SOURCE, TARGET].map(|side| Sentences::declare(g, side, sentences, capacity).with_dropout(g, side));
        let labels = g.persistent(LABELS, DType::U32, g[target.ids].shape);
        let batch_tokens = g.persistent(BATCH_TOKENS, DType::F32, Shape::SCALAR);
        Self { source, target, labels, batch_tokens }
    }
}

/// The results of the forward pass over one micro-batch.
pub struct Forward {
    pub encoded: ValueId,
    pub decoded: ValueId,
    pub embedding: ValueId,
    pub scores: ValueId,
    pub loss: ValueId,
}

impl Forward {
    /// Appends the pass, for up to `capacity` tokens a side, in sentences of up to `max_length`.
    pub fn build(
        g: &mut Graph,
        spec: ModelSpec,
        dropouts: Dropouts,
        label_smoothing: f32,
        capacity: usize,
        max_length: usize,
    ) -> Self {
        let Inputs { source, target, labels, batch_tokens } = Inputs::declare(g, capacity);
        let model = Transformer::new(g, spec, dropouts, max_length);
        let encoded = model.encode(g, source);
        let memory = model.cross_attention_key_values(g, encoded, source);
        let decoded = model.decode(g, target, SelfAttention::Causal, &memory);
        let Logits { weight: embedding, bias } = model.logits(g);
        let (loss, scores) =
            g.scoped("loss", |g| g.cross_entropy(decoded, embedding, bias, labels, batch_tokens, label_smoothing));
        Self { encoded, decoded, embedding, scores, loss }
    }
}
