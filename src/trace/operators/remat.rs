//! Runs an operator trace through the checkpointer's graph under a byte budget, with no real memory.
//!
//! Each storage is a value, and writing to it in place makes a new value, so a recipe always reads what
//! its operator read. Run again, an in-place operator writes a copy. Views cost nothing to restore.

use std::collections::BTreeSet;

use super::Fit;
use super::{Kind, Op, OpTrace};
use crate::remat::{Graph, Origin, Restore, ValueId};

/// An argument up to this fraction of the budget is small, like a running statistic.
const SMALL_ARGUMENT_DIVISOR: u64 = 1024;
/// A budget just above the least possible can take exponential time. A run gives up after this many
/// replays for each operator, plus [`SPARE_REPLAYS`].
const REPLAYS_PER_OPERATOR: u64 = 16;
const SPARE_REPLAYS: u64 = 1 << 20;

/// Why it does not fit.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shortfall {
    /// The operator's index, or the number of operators for making the results resident at the end.
    pub op: usize,
    /// Its outputs and all that could not be evicted. `None` if the run gave up on endless recomputation.
    pub needed_bytes: Option<u64>,
}

/// Fits the storages of `device` into `budget_bytes`. `progress` gets the number of operators done, and
/// may start again from zero.
pub(super) fn run(
    trace: &OpTrace,
    device: u16,
    budget_bytes: u64,
    progress: &mut dyn FnMut(usize),
) -> Result<Fit, Shortfall> {
    let (costs, costs_from_bytes) = costs(trace);
    let mut best: Option<Result<Fit, Shortfall>> = None;
    // When an argument is cleared or overwritten, either its old content is kept, or what was computed
    // from it can no longer be evicted. Which is better depends on the program, so each rule is tried.
    for keep_bytes in [0, budget_bytes / SMALL_ARGUMENT_DIVISOR, u64::MAX] {
        let mut run = Run {
            trace,
            device,
            budget_bytes,
            keep_bytes,
            graph: Graph::default(),
            current: vec![None; trace.storages.len()],
            rule_mattered: false,
            extra_cost: 0.0,
            outcome: Fit { costs_from_bytes, ..Fit::default() },
        };
        let result = run.all(&costs, progress);
        let unbeatable = result.as_ref().is_ok_and(|outcome| outcome.recomputations == 0);
        let better = match (&result, &best) {
            (_, None) | (Ok(_), Some(Err(_))) => true,
            (Ok(new), Some(Ok(old))) => new.compute_ratio < old.compute_ratio,
            (Err(new), Some(Err(old))) => new.op > old.op,
            (Err(_), Some(Ok(_))) => false,
        };
        if better {
            best = Some(result);
        }
        if unbeatable || !run.rule_mattered {
            break;
        }
    }
    best.expect("a rule was tried")
}

/// Each operator's cost, and whether any is a stand-in: its bytes touched, at the pace of the timed operators.
fn costs(trace: &OpTrace) -> (Vec<f64>, bool) {
    let touched = |op: &Op| -> f64 {
        let only_views = !op.outputs.is_empty() && op.outputs.clone().all(|output| !writes(trace, output));
        if op.kind != Kind::Compute || only_views {
            return 0.0;
        }
        let tensors = trace.inputs(op).iter().copied().chain(op.outputs.clone());
        tensors.map(|tensor| trace.tensor_bytes(tensor).min(trace.storage_of(tensor).bytes) as f64).sum()
    };
    let timed = |op: &Op| op.cost_ns.filter(|_| op.kind == Kind::Compute).map(|ns| ns as f64);
    let (timed_ns, timed_bytes) = (trace.ops.iter().filter_map(|op| Some((timed(op)?, touched(op)))))
        .fold((0.0, 0.0), |sum, (ns, bytes)| (sum.0 + ns, sum.1 + bytes));
    let ns_per_byte = if timed_ns > 0.0 && timed_bytes > 0.0 { timed_ns / timed_bytes } else { 1.0 };
    let costs = trace.ops.iter().map(|op| timed(op).unwrap_or_else(|| touched(op) * ns_per_byte));
    (costs.collect(), trace.ops.iter().any(|op| timed(op).is_none() && touched(op) > 0.0))
}

/// Whether an output is new storage or written in place, as opposed to a view.
fn writes(trace: &OpTrace, output: u32) -> bool {
    trace.tensors[output as usize].mutates || trace.storage_of(output).owner == output
}

/// The bytes that a step needed, as in [`Shortfall::needed_bytes`].
type Step = Result<(), Option<u64>>;

struct Run<'a> {
    trace: &'a OpTrace,
    device: u16,
    budget_bytes: u64,
    /// The largest argument whose old content is kept for recipes.
    keep_bytes: u64,
    /// A recipe's payload is the size of all its outputs.
    graph: Graph<(), u64>,
    /// Each live storage's latest value.
    current: Vec<Option<ValueId>>,
    /// A larger `keep_bytes` would have made a difference.
    rule_mattered: bool,
    extra_cost: f64,
    outcome: Fit,
}

impl Run<'_> {
    fn all(&mut self, costs: &[f64], progress: &mut dyn FnMut(usize)) -> Result<Fit, Shortfall> {
        for (index, op) in self.trace.ops.iter().enumerate() {
            self.outcome.resident_bytes.push(0);
            let step = match op.kind {
                Kind::Argument | Kind::Compute => self.compute(op, costs[index]),
                Kind::Del | Kind::Clear => self.free(op, index),
            };
            step.map_err(|needed_bytes| Shortfall { op: index, needed_bytes })?;
            self.read_memory();
            progress(index + 1);
        }
        let results: Vec<_> = self.current.iter().flatten().copied().collect();
        self.acquire(&results).map_err(|needed_bytes| Shortfall { op: costs.len(), needed_bytes })?;
        let base_cost: f64 = costs.iter().sum();
        self.outcome.compute_ratio = 1.0 + if base_cost > 0.0 { self.extra_cost / base_cost } else { 0.0 };
        Ok(std::mem::take(&mut self.outcome))
    }

    fn compute(&mut self, op: &Op, cost: f64) -> Step {
        let trace = self.trace;
        let storage = |tensor: u32| trace.tensors[tensor as usize].storage as usize;
        let written: BTreeSet<_> = op.outputs.clone().filter(|&t| writes(trace, t)).map(storage).collect();
        let read = trace.inputs(op).iter().map(|&input| storage(input)).chain(written.iter().copied());
        let inputs: Vec<_> = read.filter_map(|storage| self.current[storage]).collect();
        self.acquire(&inputs)?;

        // An argument stays one when it is overwritten. If its old content cannot be kept, the operator
        // cannot be run again, and all that it writes are arguments.
        let is_argument = |run: &Self, storage: usize| {
            run.current[storage].is_some_and(|id| run.graph.producer(id).is_none())
        };
        let overwritten: Vec<_> = written.iter().filter_map(|&storage| self.current[storage]).collect();
        overwritten.iter().try_for_each(|&id| self.give_up_content(id))?;
        let arguments: Vec<_> =
            overwritten.into_iter().filter(|&id| self.graph.producer(id).is_none()).collect();
        let repeatable = op.kind == Kind::Compute
            && arguments.len() < written.len()
            && arguments.iter().all(|&id| self.may_keep(id));
        let copies = arguments.iter().filter(|&&id| repeatable || self.graph.is_read(id));
        let fresh = written.iter().filter(|&&storage| self.current[storage].is_none());
        let sizes = copies.map(|&id| self.graph.bytes(id)).chain(fresh.map(|&storage| self.bytes(storage)));
        self.make_room(sizes.sum())?;

        let output_bytes = written.iter().map(|&storage| self.bytes(storage)).sum();
        let recipe = repeatable.then(|| self.graph.add_recipe(output_bytes, cost, &inputs));
        self.graph.touch(&inputs);
        let mut replaced = Vec::new();
        for storage in written {
            let recipe = recipe.filter(|_| !is_argument(self, storage));
            let origin = recipe.map_or(Origin::Argument, Origin::Recipe);
            let id = self.graph.insert((), self.bytes(storage), cost, origin);
            replaced.extend(self.current[storage].replace(id));
        }
        inputs.into_iter().for_each(|id| self.graph.unlock(id));
        replaced.into_iter().for_each(|id| self.graph.release(id));
        Ok(())
    }

    fn free(&mut self, op: &Op, index: usize) -> Step {
        for &tensor in self.trace.inputs(op) {
            let storage = self.trace.tensors[tensor as usize].storage as usize;
            if self.trace.storages[storage].freed_by as usize == index
                && let Some(id) = self.current[storage].take()
            {
                self.give_up_content(id)?;
                self.graph.release(id);
            }
        }
        Ok(())
    }

    /// Before an argument's content goes: unless it may be kept, sees to it that no recipe needs it.
    fn give_up_content(&mut self, id: ValueId) -> Step {
        if self.graph.producer(id).is_none() && self.graph.is_read(id) && !self.may_keep(id) {
            for dependant in self.graph.held_dependants(id) {
                self.acquire(&[dependant])?;
                self.graph.detach(dependant);
                self.graph.unlock(dependant);
            }
        }
        Ok(())
    }

    fn may_keep(&mut self, id: ValueId) -> bool {
        let small = self.graph.bytes(id) <= self.keep_bytes;
        self.rule_mattered |= !small;
        small
    }

    /// Locks `ids`, and makes them resident.
    fn acquire(&mut self, ids: &[ValueId]) -> Step {
        ids.iter().for_each(|&id| self.graph.lock(id));
        let mut restore = Restore::new(&self.graph, ids);
        while let Some(recipe) = restore.next(&mut self.graph) {
            let (&output_bytes, cost, _) = self.graph.recipe(recipe);
            self.make_room(output_bytes)?;
            self.note_level(self.graph.resident_bytes() + output_bytes);
            restore.done(&mut self.graph, |_| ());
            self.extra_cost += cost;
            self.outcome.recomputations += 1;
            if self.outcome.recomputations > SPARE_REPLAYS + REPLAYS_PER_OPERATOR * self.trace.len() as u64 {
                return Err(None);
            }
        }
        Ok(())
    }

    fn make_room(&mut self, bytes: u64) -> Step {
        loop {
            let needed = self.graph.resident_bytes().saturating_add(bytes);
            if needed <= self.budget_bytes {
                return Ok(());
            }
            let victim = self.graph.victim(|()| true).ok_or(Some(needed))?;
            self.graph.evict(victim.id);
            self.outcome.evictions += 1;
        }
    }

    fn read_memory(&mut self) {
        drop(self.graph.take_garbage());
        self.note_level(self.graph.resident_bytes());
    }

    fn note_level(&mut self, bytes: u64) {
        debug_assert!(bytes <= self.budget_bytes);
        self.outcome.peak_bytes = self.outcome.peak_bytes.max(bytes);
        if let Some(level) = self.outcome.resident_bytes.last_mut() {
            *level = bytes.max(*level);
        }
    }

    /// Storages on other devices take part, as they carry dependencies, but take no room.
    fn bytes(&self, storage: usize) -> u64 {
        let storage = &self.trace.storages[storage];
        if storage.device == self.device { storage.bytes } else { 0 }
    }
}

#[cfg(test)]
mod tests;
