//! Names and a graph under one lock, which is never held while a recipe runs or a value is dropped.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use hashbrown::{HashMap, HashSet};
use smallvec::SmallVec;

use super::super::tally::{self, Kept, Tally, block_of};
use super::super::{contain, discard};
use super::{CheckpointStats, Recipe};
use crate::arena::{Budget, Holder};
use crate::remat::{Graph, Origin, RecipeId, Restore, ValueId, Victim};
use crate::sync::{Flight, Guard, Lock, this_thread};
use crate::tensor::{AnyTensor, Memory};
use crate::{Error, Result};

/// What a value costs beside its bytes and its name, with its places in tables that may be half empty.
const ENTRY_BYTES: usize = 768;

/// The names of lost values are forgotten once they are this many, and an eighth of all. More tells `NotFound` from
/// `Evicted` for longer, and holds memory that nothing counts.
const LOST_NAMES: usize = 1024;

pub(super) struct Store<M: Memory> {
    state: Lock<State<M>>,
    /// Counts every resident value.
    pub(super) budget: Budget,
    pub(super) recipes: AtomicU64,
}

pub(super) struct State<M: Memory> {
    pub(super) graph: Graph<Kept<M>, Arc<Recipe<M>>>,
    pub(super) names: HashMap<Box<str>, Name>,
    pub(super) tally: Tally<ValueId>,
    /// The sum over the resident values.
    books: usize,
    pub(super) stats: CheckpointStats,
    /// The recipes that threads are inside. Nobody waits for another thread's replay, so only recursion makes a ring.
    replays: Vec<(usize, RecipeId)>,
    /// While another thread leads it, nothing here may change.
    pledged: Option<Flight>,
    /// How many there are, and whether any were forgotten.
    lost_names: (usize, bool),
}

pub(super) struct Name {
    pub(super) id: ValueId,
    /// Counts as one lock.
    pub(super) pinned: bool,
}

/// Values that can be neither evicted nor forgotten while this lives.
pub(super) struct Lease<'a, M: Memory> {
    store: &'a Store<M>,
    ids: SmallVec<[ValueId; 4]>,
    pub(super) values: SmallVec<[AnyTensor<M>; 2]>,
}

impl<M: Memory> Store<M> {
    pub(super) fn new(budget: Budget) -> Self {
        let (graph, names, tally, books, stats, replays, pledged, lost_names) = Default::default();
        let state = State { graph, names, tally, books, stats, replays, pledged, lost_names };
        Self { state: Lock::new(state), budget, recipes: AtomicU64::new(0) }
    }

    pub(super) fn lock(&self) -> Guard<'_, State<M>> {
        loop {
            let state = self.state.lock();
            let Some(pledged) = state.pledged.clone().filter(Flight::is_anothers) else { return state };
            drop(state);
            if pledged.wait().is_err() {
                return self.state.lock();
            }
        }
    }

    /// Changes the state, and then drops whatever it let go of.
    pub(super) fn change<U>(&self, change: impl FnOnce(&mut State<M>) -> U) -> U {
        let mut state = self.lock();
        let outcome = change(&mut state);
        let garbage = state.graph.take_garbage();
        for (id, value) in &garbage.values {
            state.tally.remove(block_of(value), *id);
            state.books -= value.books.0;
        }
        let budget = (!garbage.values.is_empty()).then_some(&self.budget);
        discard(state, garbage, budget);
        outcome
    }

    /// Gives `name` to `value`, in one step with its charge. A pin stays with the name.
    pub(super) fn insert(
        &self,
        name: &str,
        value: AnyTensor<M>,
        cost: f64,
        recipe: Option<(Arc<Recipe<M>>, &Lease<'_, M>)>,
    ) -> Result<()> {
        // A recipe's entry outlasts its value, so it is the program's until it is removed.
        let entry_bytes = if recipe.is_some() { 0 } else { ENTRY_BYTES + name.len() };
        let (bytes, overhead) = (value.storage_bytes(), tally::overhead(self.lock().books, entry_bytes));
        let (mut value, mut old) = (Some(Kept::new(value)), self.lease());
        let mut attempt = |state: &mut State<M>| {
            old.ids.drain(..).for_each(|id| state.graph.unlock_and_free(id));
            let (replaced, State { graph, names, tally, books, .. }) = (state.replaceable(name), state);
            let account = value.as_ref().expect("it succeeds once").storage().account();
            let old_account = replaced.and_then(|id| graph.get(id)).map(|old| old.storage().account());
            let charge = account.exchange(&self.budget, overhead, old_account).inspect_err(|_| {
                // It pays for its successor, and must not be lost for less.
                old.ids.extend(replaced.inspect(|&id| graph.lock(id)));
            })?;
            let mut value = value.take().expect("it succeeds once");
            value.books = (entry_bytes, charge);
            *books += entry_bytes;
            let origin = match &recipe {
                Some((recipe, inputs)) => Origin::Recipe(graph.add_recipe(recipe.clone(), cost, &inputs.ids)),
                None => Origin::Replaceable,
            };
            let block = block_of(&value);
            graph.touch(&[]);
            let id = graph.insert(value, bytes as u64, cost, origin);
            let pinned = names.get(name).is_some_and(|old| old.pinned);
            tally.add(block, id);
            pinned.then(|| graph.lock(id));
            names.insert(name.into(), Name { id, pinned }).into_iter().for_each(|old| old.release(graph));
            Ok(())
        };
        self.budget.obtain(bytes + overhead, || self.change(&mut attempt))
    }

    fn lease(&self) -> Lease<'_, M> {
        Lease { store: self, ids: SmallVec::new(), values: SmallVec::new() }
    }

    fn evict(&self, is_loss: bool) -> bool {
        self.change(|state| {
            let Some(value) = state.victim(is_loss).and_then(|victim| state.graph.get(victim.id)) else {
                return false;
            };
            for id in state.tally.sharers(block_of(value)).to_vec() {
                state.graph.evict(id);
                state.stats.evictions += 1;
            }
            state.lost_names.0 += usize::from(is_loss);
            if state.lost_names.0 > LOST_NAMES.max(state.names.len() / 8) {
                state.forget(|graph, id| !graph.is_restorable(id));
                state.lost_names = (0, true);
            }
            true
        })
    }
}

impl<M: Memory + Clone> Store<M> {
    /// The values of `names`, recomputed if need be.
    pub(super) fn acquire(&self, names: &[&str]) -> Result<Lease<'_, M>> {
        let mut lease = self.lease();
        let mut state = self.lock();
        lease.ids = names.iter().map(|name| state.find(name)).collect::<Result<_>>()?;
        lease.ids.iter().for_each(|&id| state.graph.lock(id));
        state.graph.touch(&lease.ids);
        if lease.ids.iter().any(|&id| state.graph.get(id).is_none()) {
            let restore = Restore::new(&state.graph, &lease.ids);
            drop(state);
            self.restore(restore)?;
            state = self.lock();
        }
        lease.values = state.handles(&lease.ids);
        drop(state);
        Ok(lease)
    }

    fn restore(&self, mut restore: Restore<'_>) -> Result<()> {
        while let Some((replay, is_inside, recipe, cost, inputs)) = self.change(|state| {
            let replay = (this_thread(), restore.next(&mut state.graph)?);
            let ((recipe, cost, inputs), is_inside) =
                (state.graph.recipe(replay.1), state.replays.contains(&replay));
            let next = (replay, is_inside, recipe.clone(), cost, state.handles(inputs));
            state.replays.push(replay);
            Some(next)
        }) {
            let value = if is_inside { Err(Error::Cycle) } else { recipe.run(&inputs, true) };
            let value =
                contain(|| value.and_then(|value| value.charge_to(&self.budget).map(|()| Kept::new(value))));
            drop(inputs);
            // If another thread was faster, the value stays here, and is dropped after the lock.
            let mut value = value.map(Some);
            self.change(|State { graph, tally, stats, replays, .. }| {
                let ours = replays.iter().position(|other| *other == replay);
                replays.swap_remove(ours.expect("it was pushed"));
                let Ok(value) = &mut value else { return restore.abandon(graph) };
                restore.done(graph, |id| {
                    value.take().inspect(|value| tally.add(block_of(value), id)).expect("it has one output")
                });
                stats.recomputations += 1;
                stats.recompute_cost += cost;
            });
            value?;
        }
        Ok(())
    }
}

impl<M: Memory> State<M> {
    pub(super) fn find(&self, name: &str) -> Result<ValueId> {
        match self.names.get(name) {
            Some(&Name { id, .. }) if self.graph.is_restorable(id) => Ok(id),
            None if !self.lost_names.1 => Err(Error::NotFound(name.into())),
            _ => Err(Error::Evicted(name.into())),
        }
    }

    /// Removes names, in a fixed order, as that decides which slots later values get.
    pub(super) fn forget(&mut self, goes: impl Fn(&Graph<Kept<M>, Arc<Recipe<M>>>, ValueId) -> bool) {
        let mut names: Vec<_> =
            self.names.extract_if(|_, name| goes(&self.graph, name.id)).map(|(_, name)| name).collect();
        names.sort_unstable_by_key(|name| name.id);
        names.into_iter().for_each(|name| name.release(&mut self.graph));
        tally::shrink(&mut self.names);
    }

    fn handles(&self, ids: &[ValueId]) -> SmallVec<[AnyTensor<M>; 2]>
    where
        M: Clone,
    {
        ids.iter().map(|&id| AnyTensor::clone(self.graph.get(id).expect("it is restored"))).collect()
    }

    /// The value of `name`, if losing its name would free it.
    fn replaceable(&self, name: &str) -> Option<ValueId> {
        let (&Name { id, pinned }, graph) = (self.names.get(name)?, &self.graph);
        let is_needed =
            graph.locks(id) > pinned.into() || (graph.is_read(id) && graph.producer(id).is_none());
        (!is_needed && graph.get(id)?.storage().owners() == 1).then_some(id)
    }

    /// Values on one storage go together. Only what can come back goes while another policy shares it.
    fn may_go(&self, value: &Kept<M>, is_loss: bool) -> bool {
        let sharers = self.tally.sharers(block_of(value));
        let may_go = |&id| self.graph.is_evictable(id) && (is_loss || self.graph.producer(id).is_some());
        let is_ours_alone = || value.storage().owners() == sharers.len();
        value.is_idle() && (!is_loss || is_ours_alone()) && sharers.iter().all(may_go)
    }

    fn victim(&self, is_loss: bool) -> Option<Victim> {
        let may_go = |value: &Kept<M>| self.may_go(value, is_loss);
        if is_loss { self.graph.sacrifice(may_go) } else { self.graph.victim(may_go) }
    }
}

impl<M: Memory + Send + Sync> Holder for Store<M> {
    fn name(&self) -> &str {
        "the checkpointer"
    }

    fn held_bytes(&self) -> usize {
        self.lock().tally.bytes
    }

    fn cost(&self) -> Option<f64> {
        Some(self.lock().victim(false)?.cost_per_byte)
    }

    fn give(&self, _wanted_bytes: usize) -> Option<usize> {
        self.evict(false).then(|| self.held_bytes())
    }

    fn cost_of_loss(&self) -> Option<f64> {
        Some(self.lock().victim(true)?.cost_per_byte)
    }

    fn pledge(&self, wanted_bytes: usize, during: Flight) -> usize {
        let (mut state, mut seen, mut bytes) = (self.lock(), HashSet::new(), 0);
        state.pledged = Some(during);
        state.graph.losable().filter(|value| state.may_go(value, true)).any(|value| {
            bytes += if seen.insert(block_of(value)) { value.storage_bytes() } else { 0 };
            bytes += value.books.1.as_ref().map_or(0, |charge| charge.bytes());
            bytes >= wanted_bytes
        });
        bytes
    }

    fn lose(&self) {
        self.evict(true);
    }
}

impl Name {
    pub(super) fn release<V, R>(self, graph: &mut Graph<V, R>) {
        self.pinned.then(|| graph.unlock(self.id));
        graph.release(self.id);
    }
}

impl<M: Memory> Drop for Lease<'_, M> {
    fn drop(&mut self) {
        self.values.clear();
        if !self.ids.is_empty() {
            self.store.change(|state| self.ids.iter().for_each(|&id| state.graph.unlock_and_free(id)));
        }
    }
}
