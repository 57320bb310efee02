//! Bringing evicted values back, on a stack of our own so that a chain may be of any length.

use std::collections::{BTreeMap, BTreeSet};

use super::{Graph, RecipeId, ValueId};

/// A restoration in progress. The driver runs the recipe that [`next`](Self::next) names and reports
/// it [`done`](Self::done), until there is none; if it gives up, it must [`abandon`](Self::abandon).
///
/// The graph may change between calls, and other restorations may be under way.
#[derive(Debug)]
pub(crate) struct Restore<'a> {
    /// The values to bring back that are not yet known to be resident.
    targets: &'a [ValueId],
    /// Recipes that wait for an input, innermost last. Each has locked its inputs, or owes them a lock.
    stack: Vec<Frame>,
    /// The locks owed to inputs that were missing. They are taken only when this restoration gets to the
    /// value: otherwise one that stalls would pin the whole chain that another brings back meanwhile.
    owed: BTreeMap<ValueId, usize>,
    /// Recipes that are still to run.
    planned: BTreeSet<RecipeId>,
}

#[derive(Debug)]
struct Frame {
    recipe: RecipeId,
    /// The output that it is run for.
    wanted: ValueId,
    /// How many of its inputs are known to be resident.
    ready: usize,
}

impl<'a> Restore<'a> {
    /// Plans to bring back `targets`, which are restorable and which the caller has locked.
    pub(crate) fn new<V, R>(graph: &Graph<V, R>, targets: &'a [ValueId]) -> Self {
        let mut restore =
            Self { targets, stack: Vec::new(), owed: BTreeMap::new(), planned: BTreeSet::new() };
        let missing = targets.iter().filter(|&&id| graph.get(id).is_none());
        missing.filter_map(|&id| graph.producer(id)).for_each(|recipe| restore.plan(graph, recipe));
        restore
    }

    /// The next recipe to run, whose inputs are resident and locked. `None` once all targets are resident.
    pub(crate) fn next<V, R>(&mut self, graph: &mut Graph<V, R>) -> Option<RecipeId> {
        loop {
            let Some(frame) = self.stack.last_mut() else {
                let target = *self.targets.split_off_first()?;
                if graph.get(target).is_none() {
                    self.push(graph, target);
                }
                continue;
            };
            // Another restoration, or a recipe with several outputs, may have done the work.
            if graph.get(frame.wanted).is_some() {
                self.pop(graph);
                continue;
            }
            match graph.recipes[frame.recipe.0].inputs.get(frame.ready) {
                None => return Some(frame.recipe),
                Some(&input) if graph.get(input).is_some() => {
                    frame.ready += 1;
                    self.take_owed_locks(graph, input);
                }
                Some(&input) => self.push(graph, input),
            }
        }
    }

    /// The recipe from `next` has run: `output` gives the payload of each output that is missing.
    pub(crate) fn done<V, R>(&mut self, graph: &mut Graph<V, R>, mut output: impl FnMut(ValueId) -> V) {
        let recipe = &graph.recipes[self.stack.last().expect("a recipe was named").recipe.0];
        let (inputs, outputs) = (recipe.inputs.clone(), recipe.outputs.clone());
        graph.touch(&inputs);
        for id in outputs.into_iter().flatten() {
            let value = &mut graph.values[id.0];
            value.last_used = graph.clock;
            if value.payload.is_none() {
                value.payload = Some(output(id));
                graph.resident_bytes += value.bytes;
                graph.leave_region(id);
                graph.review(id);
            }
            self.take_owed_locks(graph, id);
        }
        self.pop(graph);
    }

    /// Undoes every lock that this restoration took.
    pub(crate) fn abandon<V, R>(&mut self, graph: &mut Graph<V, R>) {
        self.planned.clear();
        while !self.stack.is_empty() {
            self.pop(graph);
        }
    }

    fn push<V, R>(&mut self, graph: &mut Graph<V, R>, wanted: ValueId) {
        let recipe = graph.producer(wanted).expect("an evicted value that is needed has a recipe");
        self.plan(graph, recipe);
        for input in graph.recipes[recipe.0].inputs.clone() {
            *self.owed.entry(input).or_default() += 1;
            if graph.get(input).is_some() {
                self.take_owed_locks(graph, input);
            }
        }
        self.stack.push(Frame { recipe, wanted, ready: 0 });
    }

    fn take_owed_locks<V, R>(&mut self, graph: &mut Graph<V, R>, id: ValueId) {
        (0..self.owed.remove(&id).unwrap_or(0)).for_each(|_| graph.lock(id));
    }

    fn plan<V, R>(&mut self, graph: &Graph<V, R>, recipe: RecipeId) {
        let mut pending = vec![recipe];
        while let Some(recipe) = pending.pop() {
            if self.planned.insert(recipe) {
                let missing = graph.recipes[recipe.0].inputs.iter().filter(|&&id| graph.get(id).is_none());
                pending.extend(missing.filter_map(|&id| graph.producer(id)));
            }
        }
    }

    fn pop<V, R>(&mut self, graph: &mut Graph<V, R>) {
        let Some(Frame { recipe, .. }) = self.stack.pop() else { return };
        self.planned.remove(&recipe);
        // The recipe outlives this: its wanted output is read by the frame below, or locked by the caller.
        for input in graph.recipes[recipe.0].inputs.clone() {
            self.take_owed_locks(graph, input);
            graph.unlock(input);
            let value = &graph.values[input.0];
            if !value.held && value.candidate.is_some() && !self.is_wanted_again(graph, input) {
                graph.evict(input);
            }
        }
    }

    /// Whether a value that came back only as a stepping stone leads to anything else that is missing.
    ///
    /// If not, it goes at once: it looks fresh, so its score would let it push out values of more use.
    fn is_wanted_again<V, R>(&self, graph: &Graph<V, R>, id: ValueId) -> bool {
        graph.readers(id).any(|(reader, recipe)| {
            self.planned.contains(&reader)
                || recipe.outputs().any(|output| graph.values[output.0].held && graph.get(output).is_none())
        })
    }
}
