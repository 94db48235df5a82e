//! The Transformer of "Attention Is All You Need", with the options of [`Variant`](lockstep_spec::Variant). Training
//! and decoding share this code; precision, gradients and replication are applied from outside.
//!
//! A parameter is declared where it is used, so its scope is its name in a checkpoint. Batches are packed: an
//! activation has a row for each token of all the sentences, and `width` is the hidden size.
//!
//! These functions only add ops to a [`Graph`]. Nothing is computed until a device runs its plan.

use lockstep_graph::dropout::Dropout;
use lockstep_graph::ops::{Attention, AttentionScores, BeamRows, Function, Lookup, Projections, RelativeBias};
use lockstep_graph::{DType, Graph, Role, Shape, ValueId};
use lockstep_spec::{Activation, Biases, Dropouts, ModelSpec, Norm, Padding, Positions};

use crate::batch::Sentences;
use crate::positions::{BUCKETS, POSITION_ENCODINGS};

pub const EMBEDDING: &str = "embedding.weight";
/// The scope of the encoder.
pub(crate) const ENCODER: &str = "encoder";

pub(crate) struct Transformer {
    spec: ModelSpec,
    dropouts: Dropouts,
    max_length: usize,
    /// `[vocabulary, width]`: the target's, and unless they have their own, also the source's and the logits'.
    embedding: ValueId,
    /// `[max length, width]`, unless the positions are learned.
    position_encodings: Option<ValueId>,
}

/// The source as cross-attention sees it.
pub(crate) struct Memory {
    /// For each decoder layer, keys and values side by side: `[source tokens, 2 * heads * head_dim]`.
    pub key_values: Vec<ValueId>,
    /// Which rows belong to each source sentence. A packed batch needs this in place of a padding mask.
    spans: ValueId,
}

/// The projection onto the vocabulary.
pub(crate) struct Logits {
    pub weight: ValueId,
    pub bias: Option<ValueId>,
}

/// The attention mask of self-attention, and where its keys and values come from.
#[derive(Clone, Copy)]
pub(crate) enum SelfAttention<'a> {
    /// A token sees its whole sentence.
    Bidirectional,
    /// A token sees itself and the tokens before it.
    Causal,
    /// Causal attention for decoding one position at a time, with earlier keys and values from the KV cache.
    KvCache(&'a BeamRows),
}

impl Transformer {
    pub fn new(g: &mut Graph, spec: ModelSpec, dropouts: Dropouts, max_length: usize) -> Self {
        let embedding = g.parameter(EMBEDDING, Role::Embedding, &[spec.vocab_size, spec.hidden_size]);
        let is_learned = matches!(spec.variant.conventions.positions, Positions::Learned { .. });
        let shape = Shape::fixed(max_length, spec.hidden_size);
        let position_encodings =
            (!is_learned).then(|| g.persistent(&g.scoped_name(POSITION_ENCODINGS), DType::F32, shape));
        Self { spec, dropouts, max_length, embedding, position_encodings }
    }

    /// Returns the encoder's output, `[source tokens, width]`.
    pub fn encode(&self, g: &mut Graph, source: Sentences) -> ValueId {
        g.scoped(ENCODER, |g| {
            let own_embedding = |size| g.parameter(EMBEDDING, Role::Embedding, &[size, self.spec.hidden_size]);
            let embedding = self.spec.variant.source_vocab_size.map_or(self.embedding, own_embedding);
            let mut x = self.embed(g, embedding, source);
            let scores = self.self_attention_scores(g);
            for layer in 0..self.spec.encoder_layers {
                g.scoped(&format!("layers.{layer}"), |g| {
                    x = self.residual(g, "self_attention", x, source, |g, x| {
                        self.self_attention(g, x, source, SelfAttention::Bidirectional, scores)
                    });
                    x = self.residual(g, "feed_forward", x, source, |g, x| self.feed_forward(g, x, source));
                });
            }
            self.finish_stack(g, x, source)
        })
    }

    /// Projects the encoder's output once, for all the decoding steps to come.
    pub fn cross_attention_key_values(&self, g: &mut Graph, encoded: ValueId, source: Sentences) -> Memory {
        let key_values = (0..self.spec.decoder_layers).map(|layer| {
            g.scoped(&format!("decoder.layers.{layer}.cross_attention"), |g| {
                self.split_heads(g, encoded, &["key", "value"])
            })
        });
        Memory { key_values: key_values.collect(), spans: source.spans }
    }

    /// Each row of `target` holds the id before the one that it predicts, or the decoder's start id.
    /// Returns `[target tokens, width]`, before the projection onto the vocabulary.
    pub fn decode(&self, g: &mut Graph, target: Sentences, kind: SelfAttention<'_>, memory: &Memory) -> ValueId {
        g.scoped("decoder", |g| {
            let mut x = self.embed(g, self.embedding, target);
            let scores = self.self_attention_scores(g);
            for (layer, &key_value) in memory.key_values.iter().enumerate() {
                g.scoped(&format!("layers.{layer}"), |g| {
                    x = self.residual(g, "self_attention", x, target, |g, x| {
                        self.self_attention(g, x, target, kind, scores)
                    });
                    x = self.residual(g, "cross_attention", x, target, |g, x| {
                        let projections = Projections::Split { query: self.split_heads(g, x, &["query"]), key_value };
                        let scores = AttentionScores { relative: None, ..scores };
                        let context = self.attend(g, projections, target, memory.spans, false, scores);
                        self.join_heads(g, context)
                    });
                    x = self.residual(g, "feed_forward", x, target, |g, x| self.feed_forward(g, x, target));
                });
            }
            let x = self.finish_stack(g, x, target);
            if !self.spec.variant.conventions.scale_output {
                return x;
            }
            g.scoped("scale", |g| g.activate(x, Function::Scale((self.spec.hidden_size as f32).powf(-0.5)), false))
        })
    }

    pub fn logits(&self, g: &mut Graph) -> Logits {
        let ModelSpec { vocab_size, hidden_size, variant, .. } = self.spec;
        let own =
            variant.untied_output.then(|| g.parameter("logits.weight", Role::Embedding, &[vocab_size, hidden_size]));
        let bias = variant.output_bias.then(|| g.parameter("logits.bias", Role::Bias, &[vocab_size]));
        Logits { weight: own.unwrap_or(self.embedding), bias }
    }

    /// Projects `decoded` onto the vocabulary: `[tokens, vocabulary]`, with padding. It has no gradient.
    pub fn project(&self, g: &mut Graph, decoded: ValueId) -> ValueId {
        let Logits { weight, bias } = self.logits(g);
        let weight = g.padded(weight);
        let bias = bias.map(|bias| g.padded_bias(bias));
        g.scoped("logits", |g| g.linear(decoded, weight, bias))
    }

    /// Ids `[tokens, 1]` become `[tokens, width]`.
    fn embed(&self, g: &mut Graph, embedding: ValueId, rows: Sentences) -> ValueId {
        let conventions = self.spec.variant.conventions;
        let lookup = Lookup {
            scale: self.spec.embedding_scale(),
            padding_id: match conventions.padding {
                Padding::Zero | Padding::Frozen => conventions.special_tokens.pad,
                Padding::Trained => Lookup::NO_ID,
            },
            zeroes_padding: conventions.padding == Padding::Zero,
        };
        let (encodings, first_position) = match conventions.positions {
            Positions::Learned { count, unused } => {
                (g.parameter("positions.weight", Role::Positions, &[unused + count, self.spec.hidden_size]), unused)
            }
            Positions::Sinusoidal
            | Positions::SinusoidalFromTwo
            | Positions::SinusoidalMarian
            | Positions::Relative { .. } => (self.position_encodings.expect("they are not learned"), 0),
        };
        let mut x = g.embed(embedding, rows.ids, lookup, encodings, first_position, rows.positions);
        if self.spec.variant.embedding_norm {
            x = self.norm(g, "embedding_norm", x);
        }
        g.dropout(x, dropout(g, "input", self.dropouts.layer_postprocess, rows))
    }

    /// All layers of a stack share its relative bias.
    fn self_attention_scores(&self, g: &mut Graph) -> AttentionScores {
        let conventions = self.spec.variant.conventions;
        let mut scores = AttentionScores { relative: None, scaled: conventions.scale_attention };
        if let Positions::Relative { buckets, max_distance } = conventions.positions {
            scores.relative = Some(RelativeBias {
                table: g.parameter("relative_bias.weight", Role::Positions, &[buckets, self.spec.num_heads]),
                buckets: g.persistent(&g.scoped_name(BUCKETS), DType::U32, Shape::fixed(1, 2 * max_distance + 1)),
            });
        }
        scores
    }

    fn finish_stack(&self, g: &mut Graph, x: ValueId, rows: Sentences) -> ValueId {
        let variant = self.spec.variant;
        let x = if variant.post_norm { x } else { self.norm(g, "norm", x) };
        let rate = if variant.conventions.final_dropout { self.dropouts.layer_postprocess } else { 0.0 };
        g.dropout(x, dropout(g, "output", rate, rows))
    }

    /// `x + dropout(sublayer(norm(x)))`, or with post-norm `norm(x + dropout(sublayer(x)))`, all `[tokens, width]`.
    fn residual(
        &self,
        g: &mut Graph,
        name: &str,
        x: ValueId,
        rows: Sentences,
        sublayer: impl FnOnce(&mut Graph, ValueId) -> ValueId,
    ) -> ValueId {
        let post_norm = self.spec.variant.post_norm;
        let norm = |g: &mut Graph, x| self.norm(g, &format!("{name}_norm"), x);
        let input = if post_norm { x } else { norm(g, x) };
        let sum = g.scoped(name, |g| {
            let y = sublayer(g, input);
            let y = g.dropout(y, dropout(g, "output", self.dropouts.layer_postprocess, rows));
            g.add(x, y)
        });
        if post_norm { norm(g, sum) } else { sum }
    }

    fn self_attention(
        &self,
        g: &mut Graph,
        x: ValueId,
        rows: Sentences,
        kind: SelfAttention<'_>,
        scores: AttentionScores,
    ) -> ValueId {
        let all = self.split_heads(g, x, &["query", "key", "value"]);
        let context = match kind {
            SelfAttention::Bidirectional => self.attend(g, Projections::Joined(all), rows, rows.spans, false, scores),
            SelfAttention::Causal => self.attend(g, Projections::Joined(all), rows, rows.spans, true, scores),
            SelfAttention::KvCache(beams) => g.cached_attention(all, self.spec.num_heads, scores, beams),
        };
        self.join_heads(g, context)
    }

    /// Multi-head attention, with the heads side by side in `[query tokens, heads * head_dim]`.
    fn attend(
        &self,
        g: &mut Graph,
        projections: Projections,
        queries: Sentences,
        key_spans: ValueId,
        causal: bool,
        scores: AttentionScores,
    ) -> ValueId {
        let output = g.attention_output(projections);
        g.push(Attention {
            projections,
            query_spans: queries.spans,
            key_spans,
            max_length: self.max_length,
            heads: self.spec.num_heads,
            causal,
            scores,
            dropout: dropout(g, "weights", self.dropouts.attention, queries),
            output,
        });
        output
    }

    /// Gives `[tokens, parts * heads * head_dim]`.
    fn split_heads(&self, g: &mut Graph, x: ValueId, parts: &[&str]) -> ValueId {
        dense(g, x, parts, self.spec.num_heads * self.spec.head_dim(), self.spec.variant.biases == Biases::All)
    }

    fn join_heads(&self, g: &mut Graph, context: ValueId) -> ValueId {
        dense(g, context, &["output"], self.spec.hidden_size, self.spec.variant.biases == Biases::All)
    }

    fn feed_forward(&self, g: &mut Graph, x: ValueId, rows: Sentences) -> ValueId {
        let variant = self.spec.variant;
        let has_bias = variant.biases != Biases::None;
        let x = match variant.gated {
            false => named_dense(g, x, "filter", self.spec.filter_size, has_bias),
            true => dense(g, x, &["gate", "filter"], self.spec.filter_size, has_bias),
        };
        let x = match variant.activation {
            Activation::Relu if !variant.gated => g.relu(x),
            Activation::Relu6 => g.relu6(x),
            Activation::Relu => g.activate(x, Function::Relu, true),
            Activation::Swish => g.activate(x, Function::Swish, variant.gated),
            Activation::Gelu => g.activate(x, Function::Gelu, variant.gated),
            Activation::GeluTanh => g.activate(x, Function::GeluTanh, variant.gated),
        };
        // The site is called "relu" whatever the activation.
        let x = g.dropout(x, dropout(g, "relu", self.dropouts.relu, rows));
        named_dense(g, x, "output", self.spec.hidden_size, has_bias)
    }

    fn norm(&self, g: &mut Graph, name: &str, x: ValueId) -> ValueId {
        let ModelSpec { hidden_size, variant, .. } = self.spec;
        g.scoped(name, |g| {
            let scale = g.parameter("scale", Role::NormScale, &[hidden_size]);
            let bias = (variant.norm != Norm::Rms).then(|| g.parameter("bias", Role::NormBias, &[hidden_size]));
            g.layer_norm(x, scale, bias, variant.conventions.layer_norm_epsilon)
        })
    }
}

/// A linear layer for each of `parts`, side by side from one matmul: `[tokens, parts * outputs]`.
fn dense(g: &mut Graph, x: ValueId, parts: &[&str], outputs: usize, has_bias: bool) -> ValueId {
    let names = |tensor: &str| Vec::from_iter(parts.iter().map(|part| format!("{part}.{tensor}")));
    let weight = g.stacked_parameter(&names("weight"), Role::Matrix, &[outputs, g[x].shape.columns]);
    let bias = has_bias.then(|| g.stacked_parameter(&names("bias"), Role::Bias, &[outputs]));
    g.linear(x, weight, bias)
}

/// One linear layer in a scope of its own, under which profiles show it.
fn named_dense(g: &mut Graph, x: ValueId, name: &str, outputs: usize, has_bias: bool) -> ValueId {
    g.scoped(name, |g| {
        let weight = g.parameter("weight", Role::Matrix, &[outputs, g[x].shape.columns]);
        let bias = has_bias.then(|| g.parameter("bias", Role::Bias, &[outputs]));
        g.linear(x, weight, bias)
    })
}

/// `None` outside training, where sentences have no dropout keys. The site's full name seeds its masks, so renaming
/// one changes every run's result.
fn dropout(g: &Graph, site: &str, rate: f32, rows: Sentences) -> Option<Dropout> {
    Dropout::new(rate, &g.scoped_name(site), rows.dropout_keys?)
}
