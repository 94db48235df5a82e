//! Several models in one graph, each in a scope of its own. A lone model has none, and so keeps its tensors' names.

use lockstep_graph::ops::MixLogits;
use lockstep_graph::passes::{Normalizer, Purpose};
use lockstep_graph::{Error, Graph, Tensor, ValueId};
use lockstep_spec::{Dropouts, Ensemble, ModelSpec};

use crate::forward::Forward;
use crate::techniques::{quantizer, with_norms_under};
use crate::{Feed, position_feed};

/// Runs `build` for each member, in its scope.
pub(crate) fn each<T>(
    g: &mut Graph,
    ensemble: &Ensemble,
    mut build: impl FnMut(&mut Graph, usize, ModelSpec) -> T,
) -> Vec<T> {
    let members = ensemble.members().iter().enumerate();
    members.map(|(index, &spec)| scoped(g, ensemble, index, |g| build(g, index, spec))).collect()
}

/// Logits whose softmax is the mean of the members'. Each is mixed in at once, so only two exist at a time.
pub(crate) fn mean_logits(
    g: &mut Graph,
    ensemble: &Ensemble,
    mut logits: impl FnMut(&mut Graph, usize, ModelSpec) -> ValueId,
) -> ValueId {
    let mut mixture = None;
    each(g, ensemble, |g, index, spec| match (mixture, logits(g, index, spec)) {
        (Some(mixture), logits) => g.push(MixLogits { mixture, members: index, logits, vocabulary: spec.vocab_size }),
        (None, logits) => mixture = Some(logits),
    });
    mixture.expect("there is a member")
}

/// What each program starts from: the weights, then the norms' statistics, then the ranges.
pub fn parameter_layout(ensemble: &Ensemble) -> Graph {
    let mut graph = Graph::default();
    each(&mut graph, ensemble, |g, _, spec| Forward::build(g, spec, Dropouts::default(), 0.0, 1, 1));
    let mut graph = with_moving_norms(graph, ensemble).expect("the model's graph is sound");
    if let Some(quantizer) = quantizer(ensemble.first().variant, Purpose::FakeQuantization) {
        quantizer.declare_ranges(&mut graph);
    }
    graph.parameters_only()
}

pub(crate) fn with_moving_norms(graph: Graph, ensemble: &Ensemble) -> Result<Graph, Error> {
    ensemble.members().iter().enumerate().try_fold(graph, |graph, (index, spec)| {
        with_norms_under(graph, &prefix(ensemble, index), spec.variant, |_| Normalizer::Moving)
    })
}

/// Where a plan keeps the tensors of one member, under the names that its checkpoint has for them.
pub fn member_tensors(ensemble: &Ensemble, index: usize) -> Vec<Tensor> {
    let prefix = prefix(ensemble, index);
    let own = |tensor: &Tensor| Some(Tensor { name: tensor.name.strip_prefix(&prefix)?.into(), ..tensor.clone() });
    parameter_layout(ensemble).tensors().filter_map(own).collect()
}

/// The [`position_feed`] of every member.
pub fn position_feeds(ensemble: &Ensemble, count: usize) -> Feed {
    let of_member = |(index, &spec): (usize, &ModelSpec)| {
        position_feed(spec, count).0.into_iter().map(move |(name, words)| (prefix(ensemble, index) + &name, words))
    };
    Feed(ensemble.members().iter().enumerate().flat_map(of_member).collect())
}

fn scope(ensemble: &Ensemble, index: usize) -> Option<String> {
    (ensemble.members().len() > 1).then(|| format!("members.{index}"))
}

fn prefix(ensemble: &Ensemble, index: usize) -> String {
    scope(ensemble, index).map(|scope| scope + ".").unwrap_or_default()
}

fn scoped<T>(g: &mut Graph, ensemble: &Ensemble, index: usize, build: impl FnOnce(&mut Graph) -> T) -> T {
    match scope(ensemble, index) {
        Some(scope) => g.scoped(&scope, build),
        None => build(g),
    }
}
