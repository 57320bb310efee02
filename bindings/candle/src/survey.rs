//! What a graph takes in memory and costs to compute, as far as candle lets that be seen.
//!
//! candle has no allocator hook, and shows of a graph only the tensors that gradients pass through: neither
//! their operators nor their constant operands. So the scratch of a backward pass is bounded by candle's worst
//! operator, and the constants are found afterwards, by the gradients that candle computes for them too.
//! `tests/training/memory.rs` holds these bounds against a counting allocator.

use std::collections::HashSet;
use std::hash::{Hash, Hasher};

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor};

use crate::storage::{self, Storages, dense_bytes};

/// The most copies of a result that are alive while it is differentiated: GELU's 17, the 4 behind the
/// gradient that it was given, and the 3 of one that waits.
pub const COPIES_OF_A_RESULT: usize = 24;
/// The same for a view, a weight or a weight's cast, which are never behind a GELU.
const COPIES_OF_A_VIEW: usize = 6;
/// How many multiply-adds of a matrix product take as long as writing one element.
const MULTIPLY_ADDS_PER_ELEMENT: f64 = 32.0;

/// A point in time, which tells a block's own tensors from those that it was given or captured.
#[derive(Clone, Copy)]
pub struct Moment(u64);

impl Moment {
    pub fn now() -> Result<Self> {
        Ok(Self::of(&Tensor::zeros((), DType::U8, &Device::Cpu)?))
    }

    pub fn precedes(self, tensor: &Tensor) -> bool {
        self.0 < Self::of(tensor).0
    }

    /// candle numbers its tensors as it makes them, and shows the number only to a hasher.
    fn of(tensor: &Tensor) -> Self {
        let mut moment = Self(0);
        tensor.id().hash(&mut moment);
        moment
    }
}

impl Hasher for Moment {
    fn write_usize(&mut self, number: usize) {
        self.0 = number as u64;
    }

    fn write(&mut self, _: &[u8]) {
        unreachable!("a tensor's id is one usize");
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// The tensors that the roots' gradients pass through, each after its operands.
pub fn nodes(roots: &[Tensor]) -> Vec<&Tensor> {
    let mut seen = HashSet::new();
    let all = roots.iter().flat_map(|root| root.sorted_nodes().into_iter().rev());
    all.filter(|node| seen.insert(node.id())).collect()
}

/// Whether a node is a variable that gets a gradient.
pub fn is_trained(node: &Tensor) -> bool {
    node.is_variable() && node.dtype().is_float()
}

/// What can be seen of a graph before it is differentiated, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Visible {
    /// Freed with the graph.
    pub own: usize,
    /// All results in it, those from before its block too.
    pub results: usize,
    /// The gradients of its variables.
    pub gradients: usize,
    /// The most that differentiating it has in flight.
    pub scratch: usize,
}

impl Visible {
    /// `is_counted` tells the storages that are charged elsewhere.
    pub fn of(nodes: &[&Tensor], is_counted: impl Fn(&Tensor) -> bool) -> Self {
        let (mut visible, mut seen) = (Self::default(), Storages::default());
        for (index, &node) in nodes.iter().enumerate() {
            let new_bytes = seen.add([node]);
            let result_bytes = if node.is_variable() { 0 } else { new_bytes };
            let operand = nodes[index.saturating_sub(1)];
            let casts_a_weight = is_trained(operand) && operand.dtype() != node.dtype();
            let copies =
                if result_bytes == 0 || casts_a_weight { COPIES_OF_A_VIEW } else { COPIES_OF_A_RESULT };
            visible.own += if is_counted(node) { 0 } else { new_bytes };
            visible.results += result_bytes;
            visible.gradients += if is_trained(node) { dense_bytes(node) } else { 0 };
            visible.scratch = visible.scratch.max(dense_bytes(node).saturating_mul(copies));
        }
        // In a graph of many small results, it is the gradients that wait for their turn that add up.
        visible.scratch = visible.scratch.max(visible.results);
        visible
    }
}

/// What only a backward pass shows of a graph, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hidden {
    /// Constants that may be freed with the graph, such as dropout's masks.
    pub constants: usize,
    /// The gradients of variables and constants, and all that they point to: candle keeps them to the end.
    pub retained: usize,
}

impl Hidden {
    pub fn of(nodes: &[&Tensor], gradients: &GradStore) -> Self {
        let ids: HashSet<_> = nodes.iter().map(|node| node.id()).collect();
        let results = || nodes.iter().filter(|node| !node.is_variable());
        let shapes: HashSet<_> = results().map(|node| node.dims()).collect();
        let mut seen: HashSet<_> = nodes.iter().map(|node| storage::address(node)).collect();
        let (mut hidden, mut terms) = (Self::default(), 0);
        for (id, gradient) in gradients.get_ids().filter_map(|&id| Some((id, gradients.get_id(id)?))) {
            // A constant of any other shape is a frozen weight, which outlives the graph.
            if !ids.contains(&id) && shapes.contains(gradient.dims()) {
                hidden.constants += dense_bytes(gradient);
            }
            let mut steps = gradient.sorted_nodes();
            steps.retain(|step| seen.insert(storage::address(step)));
            hidden.retained +=
                dense_bytes(gradient) + steps.iter().copied().map(storage::bytes).sum::<usize>();
            terms += steps.len().div_ceil(2);
        }
        // Each term of such a sum is a product with some result's gradient. Which one does not show.
        let mut sizes: Vec<_> = results().map(|node| dense_bytes(node)).collect();
        sizes.sort_unstable();
        hidden.retained += sizes.iter().rev().take(terms).sum::<usize>();
        hidden
    }
}

/// The work of computing the nodes that are newer than `start`, in elements written. It uses no clock, so the
/// same program always recomputes the same blocks.
pub fn cost(nodes: &[&Tensor], start: Moment) -> f64 {
    let mut seen = HashSet::new();
    let mut cost = 0.0;
    for (index, node) in nodes.iter().enumerate() {
        if seen.insert(storage::address(node)) && start.precedes(node) {
            let terms = terms_per_element(node, nodes[index.saturating_sub(1)]);
            cost += node.elem_count() as f64 * (1.0 + terms as f64 / MULTIPLY_ADDS_PER_ELEMENT);
        }
    }
    cost
}

/// Guesses a product's inner dimension from the node before it, which is mostly its last operand.
fn terms_per_element(result: &Tensor, operand: &Tensor) -> usize {
    match (result.dims(), operand.dims()) {
        ([_, channels, _, ..], [kernels, kernel @ ..]) if operand.is_variable() && channels == kernels => {
            kernel.iter().product()
        }
        (result, operand) if result == operand => 0,
        ([.., columns], [.., inner, right_columns]) if columns == right_columns => *inner,
        ([.., rows, _], [.., left_rows, inner]) if rows == left_rows => *inner,
        _ => 0,
    }
}
