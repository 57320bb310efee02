//! Rematerialisation: which value to evict, and what to run to bring one back.
//!
//! The [`Graph`] knows nothing of tensors, memory or threads. It holds a payload `V` for each
//! resident value and `R` for each recipe, and its driver does the work between calls: the
//! checkpointer with real tensors and its lock released, the estimator with no memory at all.
//!
//! A value is *held* while its user can still ask for it, and is forgotten once it is neither held,
//! locked, nor an input of a recipe. A recipe is forgotten with its last output. Every value that a
//! recipe reads is resident or has a recipe of its own, so a recipe can always be run.

mod candidates;
mod evict;
mod regions;
mod restore;

use std::collections::BTreeSet;
use std::mem;

use slab::Slab;
use smallvec::SmallVec;

use candidates::Candidates;
pub(crate) use evict::Victim;
use regions::{Membership, Regions};
pub(crate) use restore::Restore;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ValueId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RecipeId(usize);

/// Where a value comes from, and so whether it may be evicted.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Origin {
    /// Nothing can bring it back: never evicted.
    Argument,
    /// Its user can make it again. Evicted only while no recipe reads it.
    Replaceable,
    /// An output of this recipe.
    Recipe(RecipeId),
}

#[derive(Debug)]
struct Value<V> {
    /// `Some` while resident.
    payload: Option<V>,
    bytes: u64,
    /// Of making it again from resident inputs.
    cost: f64,
    origin: Origin,
    readers: BTreeSet<RecipeId>,
    held: bool,
    locks: usize,
    last_used: u64,
    /// Its place among the candidates, while it may be evicted.
    candidate: Option<usize>,
    /// Its place in a region, while it is evicted and has a recipe.
    region: Option<Membership>,
}

#[derive(Debug)]
struct Recipe<R> {
    payload: R,
    cost: f64,
    inputs: SmallVec<[ValueId; 2]>,
    /// By position; `None` once forgotten.
    outputs: SmallVec<[Option<ValueId>; 1]>,
}

impl<R> Recipe<R> {
    fn outputs(&self) -> impl Iterator<Item = ValueId> {
        self.outputs.iter().flatten().copied()
    }
}

/// Payloads that the graph has let go of, for the driver to drop outside its lock.
#[derive(Debug)]
pub(crate) struct Garbage<V, R> {
    pub(crate) values: Vec<(ValueId, V)>,
    recipes: Vec<R>,
}

impl<V, R> Default for Garbage<V, R> {
    fn default() -> Self {
        Self { values: Vec::new(), recipes: Vec::new() }
    }
}

/// `resident_bytes` is the sum of `bytes` over the values with a payload.
#[derive(Debug)]
pub(crate) struct Graph<V, R> {
    values: Slab<Value<V>>,
    recipes: Slab<Recipe<R>>,
    /// What can be evicted and recomputed.
    candidates: Candidates,
    /// What can be evicted, and is then lost.
    losable: Candidates,
    regions: Regions,
    garbage: Garbage<V, R>,
    resident_bytes: u64,
    /// Counts uses, so that decisions are repeatable.
    clock: u64,
}

impl<V, R> Default for Graph<V, R> {
    fn default() -> Self {
        Self {
            values: Slab::default(),
            recipes: Slab::default(),
            candidates: Candidates::default(),
            losable: Candidates::default(),
            regions: Regions::default(),
            garbage: Garbage::default(),
            resident_bytes: 0,
            clock: 0,
        }
    }
}

impl<V, R> Graph<V, R> {
    /// Adds a recipe, whose outputs the caller inserts next. Each input must be [restorable].
    ///
    /// [restorable]: Self::is_restorable
    pub(crate) fn add_recipe(&mut self, payload: R, cost: f64, inputs: &[ValueId]) -> RecipeId {
        let recipe = Recipe { payload, cost, inputs: inputs.into(), outputs: SmallVec::new() };
        let recipe = RecipeId(self.recipes.insert(recipe));
        for &input in inputs {
            debug_assert!(self.is_restorable(input));
            self.values[input.0].readers.insert(recipe);
            self.review(input);
        }
        recipe
    }

    /// Adds a resident, held value. `cost` is finite and not negative.
    pub(crate) fn insert(&mut self, payload: V, bytes: u64, cost: f64, origin: Origin) -> ValueId {
        let id = ValueId(self.values.insert(Value {
            payload: Some(payload),
            bytes,
            cost,
            origin,
            readers: BTreeSet::new(),
            held: true,
            locks: 0,
            last_used: self.clock,
            candidate: None,
            region: None,
        }));
        if let Origin::Recipe(recipe) = origin {
            self.recipes[recipe.0].outputs.push(Some(id));
        }
        self.resident_bytes += bytes;
        self.review(id);
        id
    }

    /// The user lets go. The value is freed at once, unless a recipe needs it and it has none itself.
    pub(crate) fn release(&mut self, id: ValueId) {
        self.values[id.0].held = false;
        if self.is_evictable(id) {
            self.evict(id);
        }
        self.forget_unneeded(id);
    }

    /// Keeps a value from being evicted or forgotten. One that is evicted now stays once it is back.
    pub(crate) fn lock(&mut self, id: ValueId) {
        self.values[id.0].locks += 1;
        self.review(id);
    }

    pub(crate) fn unlock(&mut self, id: ValueId) {
        self.values[id.0].locks -= 1;
        self.review(id);
        self.forget_unneeded(id);
    }

    /// As [`Self::unlock`], and frees the value if it was released while it was locked.
    pub(crate) fn unlock_and_free(&mut self, id: ValueId) {
        let released = !self.values[id.0].held && self.is_read(id);
        self.unlock(id);
        if released && self.is_evictable(id) {
            self.evict(id);
        }
    }

    /// Advances the clock, and counts a use of each of `ids`.
    pub(crate) fn touch(&mut self, ids: &[ValueId]) {
        self.clock += 1;
        ids.iter().for_each(|id| self.values[id.0].last_used = self.clock);
    }

    /// The payload, while the value is resident.
    pub(crate) fn get(&self, id: ValueId) -> Option<&V> {
        self.values[id.0].payload.as_ref()
    }

    pub(crate) fn bytes(&self, id: ValueId) -> u64 {
        self.values[id.0].bytes
    }

    pub(crate) fn is_restorable(&self, id: ValueId) -> bool {
        self.get(id).is_some() || self.producer(id).is_some()
    }

    /// Whether it is an input of any recipe.
    pub(crate) fn is_read(&self, id: ValueId) -> bool {
        !self.values[id.0].readers.is_empty()
    }

    pub(crate) fn producer(&self, id: ValueId) -> Option<RecipeId> {
        match self.values[id.0].origin {
            Origin::Recipe(recipe) => Some(recipe),
            Origin::Argument | Origin::Replaceable => None,
        }
    }

    /// A recipe's payload, cost and inputs.
    pub(crate) fn recipe(&self, id: RecipeId) -> (&R, f64, &[ValueId]) {
        let recipe = &self.recipes[id.0];
        (&recipe.payload, recipe.cost, &recipe.inputs)
    }

    pub(crate) fn is_evictable(&self, id: ValueId) -> bool {
        self.values[id.0].candidate.is_some()
    }

    pub(crate) fn locks(&self, id: ValueId) -> usize {
        self.values[id.0].locks
    }

    pub(crate) fn resident_bytes(&self) -> u64 {
        self.resident_bytes
    }

    pub(crate) fn take_garbage(&mut self) -> Garbage<V, R> {
        mem::take(&mut self.garbage)
    }

    /// The held values whose recipes read `id`, directly or through values that are not held.
    pub(crate) fn held_dependants(&self, id: ValueId) -> Vec<ValueId> {
        let (mut found, mut seen, mut pending) = (Vec::new(), BTreeSet::new(), vec![id]);
        while let Some(next) = pending.pop() {
            for reader in self.values[next.0].readers.iter().filter(|&&reader| seen.insert(reader)) {
                for output in self.recipes[reader.0].outputs() {
                    if self.values[output.0].held { found.push(output) } else { pending.push(output) }
                }
            }
        }
        found
    }

    /// Makes a resident value an argument, so that what it was computed from may go.
    pub(crate) fn detach(&mut self, id: ValueId) {
        debug_assert!(self.get(id).is_some());
        let origin = mem::replace(&mut self.values[id.0].origin, Origin::Argument);
        self.review(id);
        let mut inputs = Vec::new();
        self.forget_output(origin, id, &mut inputs);
        inputs.into_iter().for_each(|input| self.forget_unneeded(input));
    }

    /// Forgets `id` if nothing needs it, and then whatever only it needed.
    fn forget_unneeded(&mut self, id: ValueId) {
        let mut pending = Vec::new();
        let mut next = Some(id).filter(|&id| !self.is_needed(id));
        while let Some(id) = next {
            self.drop_payload(id);
            self.leave_region(id);
            let origin = self.values.remove(id.0).origin;
            self.forget_output(origin, id, &mut pending);
            next = pending.pop();
        }
    }

    /// Forgets a recipe with its last output, and adds the inputs that nothing needs now to `unneeded`.
    fn forget_output(&mut self, origin: Origin, id: ValueId, unneeded: &mut Vec<ValueId>) {
        let Origin::Recipe(recipe) = origin else { return };
        let outputs = &mut self.recipes[recipe.0].outputs;
        outputs.iter_mut().filter(|output| **output == Some(id)).for_each(|output| *output = None);
        if outputs.iter().any(Option::is_some) {
            return;
        }
        let Recipe { payload, inputs, .. } = self.recipes.remove(recipe.0);
        self.garbage.recipes.push(payload);
        for input in inputs {
            // An input that is passed twice is handled once.
            if self.values[input.0].readers.remove(&recipe) {
                self.review(input);
                unneeded.extend(Some(input).filter(|&input| !self.is_needed(input)));
            }
        }
    }

    fn is_needed(&self, id: ValueId) -> bool {
        let value = &self.values[id.0];
        value.held || value.locks > 0 || !value.readers.is_empty()
    }

    fn drop_payload(&mut self, id: ValueId) {
        let value = &mut self.values[id.0];
        if let Some(payload) = value.payload.take() {
            self.resident_bytes -= value.bytes;
            self.garbage.values.push((id, payload));
            self.review(id);
        }
    }
}
