//! The memory plan: every value of a set of programs gets a place in one arena.
//!
//! ```text
//! | persistent buffers, shared by name | workspace of the running op and program | temporaries of that program |
//! ```

use std::collections::BTreeMap;
use std::ops::Range;

use crate::ops::Op;
use crate::{DType, GRADIENTS, Graph, Layout, Value, ValueId, WEIGHTS};

/// Suits vector loads on every device.
const ALIGNMENT: usize = 256;

/// What planning needs to know of a device.
pub trait Target {
    /// The layout that a forward or a backward matmul wants its weight in.
    fn weight_layout(&self, backward: bool) -> Layout;

    /// The size of a value whose layout is not row-major.
    fn packed_bytes(&self, value: &Value) -> usize;

    /// The scratch memory that `op` needs while it runs.
    fn workspace_bytes(&self, graph: &Graph, op: &Op) -> usize;

    /// The scratch memory that lasts from op to op of a program.
    fn program_workspace_bytes(&self, _graph: &Graph) -> usize {
        0
    }

    /// Whether a repeated program may have more live rows than in its last run.
    fn lets_rows_grow(&self) -> bool {
        false
    }

    /// Whether the op at `position` may run at the same time as the next, as in one fused kernel.
    fn runs_with_next(&self, _graph: &Graph, _position: usize) -> bool {
        false
    }
}

/// A value's bytes within the arena.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    pub bytes: Range<usize>,
    pub dtype: DType,
}

pub struct Program {
    pub name: &'static str,
    pub graph: Graph,
    ranges: Vec<Range<usize>>,
}

impl Program {
    /// Empty for a temporary that no op uses.
    pub fn bytes(&self, id: ValueId) -> Range<usize> {
        self.ranges[id.index()].clone()
    }
}

pub struct Plan {
    pub programs: Vec<Program>,
    pub workspace: Range<usize>,
    /// The end of the workspace.
    pub program_workspace: Range<usize>,
    pub arena_bytes: usize,
    named: BTreeMap<String, Location>,
}

impl Plan {
    /// The graphs must be verified. Only one program runs at a time, so they share the temporaries' memory.
    pub fn new(graphs: Vec<(&'static str, Graph)>, target: &dyn Target) -> Self {
        let size = |value: &Value| match value.layout {
            Layout::RowMajor => value.shape.capacity() * value.dtype.bytes(),
            Layout::PackedOverColumns | Layout::PackedOverRows => target.packed_bytes(value),
        };
        let (buffers, persistent_end) = place_buffers(graphs.iter().map(|(_, graph)| graph), size);
        let needs =
            graphs.iter().flat_map(|(_, graph)| graph.nodes.iter().map(|n| target.workspace_bytes(graph, &n.op)));
        let op_end = persistent_end + needs.max().unwrap_or(0).next_multiple_of(ALIGNMENT);
        let needs = graphs.iter().map(|(_, graph)| target.program_workspace_bytes(graph));
        let end = op_end + needs.max().unwrap_or(0).next_multiple_of(ALIGNMENT);

        let mut plan = Self {
            programs: Vec::new(),
            workspace: persistent_end..end,
            program_workspace: op_end..end,
            arena_bytes: end,
            named: BTreeMap::new(),
        };
        for (name, graph) in graphs {
            let mut ranges = place_temporaries(&graph, plan.workspace.end, target, size);
            for (value, range) in graph.values.iter().zip(&mut ranges) {
                if let Some(place) = &value.place {
                    let start = buffers[&place.buffer] + place.byte_offset;
                    *range = start..start + size(value);
                    plan.named
                        .entry(value.name.clone())
                        .or_insert(Location { bytes: range.clone(), dtype: value.dtype });
                }
                plan.arena_bytes = plan.arena_bytes.max(range.end);
            }
            plan.programs.push(Program { name, graph, ranges });
        }
        plan
    }

    /// # Panics
    /// If there is no such program.
    pub fn program(&self, name: &str) -> &Program {
        self.programs.iter().find(|program| program.name == name).unwrap_or_else(|| panic!("no program `{name}`"))
    }

    /// # Panics
    /// If there is no such persistent value.
    pub fn locate(&self, name: &str) -> &Location {
        self.named.get(name).unwrap_or_else(|| panic!("no persistent value `{name}`"))
    }
}

/// Returns where each named buffer starts, and where the last one ends.
fn place_buffers<'a>(
    graphs: impl Iterator<Item = &'a Graph>,
    size: impl Fn(&Value) -> usize,
) -> (BTreeMap<String, usize>, usize) {
    let mut buffers = BTreeMap::new();
    for (graph, value) in graphs.flat_map(|graph| graph.values.iter().map(move |value| (graph, value))) {
        if let Some(place) = &value.place {
            // The last parameter's padding lies past every view.
            let is_flat = [WEIGHTS, GRADIENTS].contains(&place.buffer.as_str());
            let least = if is_flat { graph.flat_elements(&place.buffer) * DType::F32.bytes() } else { 0 };
            let extent: &mut usize = buffers.entry(place.buffer.clone()).or_default();
            *extent = (*extent).max(place.byte_offset + size(value)).max(least);
        }
    }
    let mut end = 0;
    for entry in buffers.values_mut() {
        let extent = std::mem::replace(entry, end);
        end += extent.next_multiple_of(ALIGNMENT);
    }
    (buffers, end)
}

/// Largest first, each temporary takes the lowest gap among those that are alive at the same time.
/// An op's outputs never share memory with its inputs, and ops that run together count as one.
fn place_temporaries(
    graph: &Graph,
    base: usize,
    target: &dyn Target,
    size: impl Fn(&Value) -> usize,
) -> Vec<Range<usize>> {
    let mut lifetimes: BTreeMap<ValueId, Range<usize>> = BTreeMap::new();
    let mut time = 0;
    for (position, node) in graph.nodes.iter().enumerate() {
        for (_, id) in node.op.operands().into_iter().filter(|&(_, id)| graph[id].place.is_none()) {
            lifetimes.entry(id).or_insert(time..time).end = time + 1;
        }
        time += usize::from(!target.runs_with_next(graph, position));
    }
    let mut by_size: Vec<_> = lifetimes.into_iter().collect();
    by_size.sort_by_key(|&(id, _)| std::cmp::Reverse(size(&graph[id])));

    let mut ranges = vec![0..0; graph.values.len()];
    // (bytes, lifetime), in order of address
    let mut placed: Vec<(Range<usize>, Range<usize>)> = Vec::new();
    for (id, lifetime) in by_size {
        let length = size(&graph[id]);
        let mut start = base;
        for (taken, _) in placed.iter().filter(|(_, other)| other.start < lifetime.end && lifetime.start < other.end) {
            if start + length <= taken.start {
                break;
            }
            start = start.max(taken.end.next_multiple_of(ALIGNMENT));
        }
        ranges[id.index()] = start..start + length;
        placed.insert(placed.partition_point(|(taken, _)| taken.start < start), (start..start + length, lifetime));
    }
    ranges
}
