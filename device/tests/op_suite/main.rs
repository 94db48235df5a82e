//! The op suite: every kernel of every back end, in every precision, against a plain reference.
//!
//! A [`case`] is a graph and its inputs. The [`harness`] runs it in an arena filled with NaN and holds each op to the
//! [`reference`], whose arithmetic ([`bounded`]) carries its own tolerance. The gradients are also held to
//! [`finite_differences`]. A new device needs only an entry in [`backends`].

mod backends;
mod beam_search;
mod bounded;
mod case;
mod cases;
mod collectives;
mod cuda;
mod finite_differences;
mod harness;
mod muon;
mod reference;

use lockstep_graph::DType;
use lockstep_graph::ops::Op;

use case::Case;

/// Makes a test for each kind of device out of each function that returns cases.
macro_rules! families {
    ($($module:ident::{$($family:ident),* $(,)?}),* $(,)?) => {
        const FAMILIES: &[fn() -> Vec<Case>] = &[$($(cases::$module::$family),*),*];

        $(mod $module {
            $(fn $family(devices: crate::backends::Devices) {
                crate::harness::check_family(devices, &crate::cases::$module::$family());
            })*
            crate::backends::on_each_device!($($family),*);
        })*
    };
}

families! {
    activate::{forward, gradient, far_from_zero},
    attention::{forward, gradient, empty_spans, large_scores, masked_keys_weigh_nothing, nan_stays_in_its_head, other_scores, cached, cached_with_other_scores},
    batch_norm::{forward, merging, gradient, moving_statistics},
    candidates::{best_ids, ties, not_a_number, banned_logit},
    constrain::{bans, forced_ids},
    digest::{of_words, of_floats},
    ensemble::{mixing, scores},
    epilogues::{on_embed, on_linear, on_pointwise, on_activate, on_layer_norm_gradient, across_blocks},
    fused::{forward, backward, activation, one_total_twice},
    loss::{scores, gradient, bias, ties, extreme_logits, overflowing_gradient},
    matmuls::{linear, wide_output, weight_gradient, overflow_and_underflow},
    quantize::{rounding, ranges, integers, integer_matmuls, ceilings},
    rows::{
        embed, embed_with_other_conventions, embed_gradient, layer_norm, layer_norm_gradient, rms_norm, awkward_rows,
        sum_rows, narrowing, special_values,
    },
    sample::{draws},
    update::{gradient_squares, decisions, adam, adam_with_decay_on_a_share, fill, whole_steps, all_reduce_alone},
}

#[test]
fn every_op_is_exercised() {
    let backends = backends::all(backends::Devices::Cpu);
    let target = &*backends[0].machines[0];
    let cases = FAMILIES.iter().flat_map(|family| family()).filter(|case| !case.large);
    let graphs = cases
        .map(|case| case.graph)
        .chain([beam_search::DecodeOptions::new(1, 1, 0.0).graph, muon::case([2, 3], DType::F32, 1).0.graph])
        .chain(collectives::timed_sum());
    let programs = graphs.flat_map(|graph| harness::staged(graph, target));
    let exercised: Vec<_> = programs.flat_map(|graph| graph.nodes().to_vec()).map(|node| node.op.name()).collect();
    let missing: Vec<_> = Op::NAMES.iter().filter(|name| !exercised.contains(name)).collect();
    assert!(missing.is_empty(), "no small case exercises {missing:?}");
}
