//! The checkpointer's protocol: names and a graph under one lock, which is never held while a recipe runs
//! or a value is dropped.

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::super::remat::{Garbage, Graph, Origin, Restore, ValueId, Victim};
use crate::sync::{Mutex, lock};
use crate::{Error, Result};

/// A handle to storage. Clones share it.
pub(crate) trait Handle: Clone {
    /// The same for all handles to one storage, and different for any other that is not empty.
    fn identity(&self) -> u64;
    fn bytes(&self) -> usize;
    /// How many handles there are.
    fn owners(&self) -> usize;
}

/// Values of type `V`, with recipes of type `R`.
pub(crate) struct Store<V, R>(Mutex<State<V, R>>);

#[derive(Clone, Copy, Default)]
pub(crate) struct Figures {
    pub(crate) names: usize,
    /// Of all resident storage, each counted once.
    pub(crate) bytes: usize,
    pub(crate) evictions: u64,
    pub(crate) recomputations: u64,
    pub(crate) recompute_cost: f64,
}

struct State<V, R> {
    graph: Graph<V, R>,
    names: HashMap<Box<str>, Name>,
    /// The resident values on each storage: several, where views of it are stored.
    sharers: HashMap<u64, SmallVec<[ValueId; 1]>>,
    figures: Figures,
}

#[derive(Clone, Copy)]
struct Name {
    id: ValueId,
    /// Counts as one lock.
    pinned: bool,
}

/// Resident values that can be neither evicted nor forgotten while this lives.
pub(crate) struct Lease<'a, V: Handle, R> {
    store: &'a Store<V, R>,
    ids: SmallVec<[ValueId; 4]>,
    pub(crate) values: SmallVec<[V; 2]>,
}

/// What stands in the way of storing a value under some name.
pub(crate) struct Room<'a, V: Handle, R> {
    /// At least this much cannot be evicted.
    pub(crate) stuck_bytes: usize,
    /// What dropping the name's present value would free.
    pub(crate) replaced_bytes: usize,
    /// Keeps that value from being evicted meanwhile.
    replaced: Lease<'a, V, R>,
}

impl<V: Handle, R> Store<V, R> {
    pub(crate) fn new() -> Self {
        let (graph, names, sharers, figures) = Default::default();
        Self(Mutex::new(State { graph, names, sharers, figures }))
    }

    /// Changes the state, and then drops whatever it let go of.
    fn change<U>(&self, change: impl FnOnce(&mut State<V, R>) -> U) -> U {
        let mut state = lock(&self.0);
        let outcome = change(&mut state);
        let garbage = state.collect();
        drop(state);
        drop(garbage);
        outcome
    }

    /// The values of `names`. `replay` runs the recipes that this takes, and must not unwind.
    pub(crate) fn acquire(
        &self,
        names: &[&str],
        replay: impl Fn(&R, &[V]) -> Result<V>,
    ) -> Result<Lease<'_, V, R>>
    where
        R: Clone,
    {
        let (ids, resident) = self.change(|state| {
            let ids = names.iter().map(|name| state.find(name)).collect::<Result<SmallVec<_>>>()?;
            ids.iter().for_each(|&id| state.graph.lock(id));
            state.graph.touch(&ids);
            let resident = state.handles(&ids);
            Ok::<_, Error>((ids, resident))
        })?;
        let mut lease = Lease { store: self, ids, values: SmallVec::new() };
        lease.values = match resident {
            Some(values) => values,
            None => self.restore(&lease.ids, replay)?,
        };
        Ok(lease)
    }

    fn restore(&self, ids: &[ValueId], replay: impl Fn(&R, &[V]) -> Result<V>) -> Result<SmallVec<[V; 2]>>
    where
        R: Clone,
    {
        let mut restore = Restore::new(&lock(&self.0).graph, ids);
        while let Some((recipe, cost, inputs)) = self.change(|state| {
            let next = restore.next(&mut state.graph)?;
            let (recipe, cost, inputs) = state.graph.recipe(next);
            Some((recipe.clone(), cost, state.handles(inputs).expect("a recipe's inputs are resident")))
        }) {
            let outcome = replay(&recipe, &inputs);
            drop(inputs);
            let mut value =
                Some(outcome.inspect_err(|_| self.change(|state| restore.abandon(&mut state.graph)))?);
            // If another thread was faster, `value` stays where it is, and is dropped after the lock.
            self.change(|State { graph, sharers, figures, .. }| {
                restore.done(graph, |id| {
                    let value = value.take().expect("a recipe has one output");
                    share(sharers, figures, id, &value);
                    value
                });
                figures.recomputations += 1;
                figures.recompute_cost += cost;
            });
        }
        Ok(lock(&self.0).handles(ids).expect("they are locked, and restored"))
    }

    /// Gives `name` to `value`. A pin stays with the name.
    pub(crate) fn insert(&self, name: &str, value: V, cost: f64, recipe: Option<(R, &Lease<'_, V, R>)>) {
        self.change(|State { graph, names, sharers, figures }| {
            let origin = match recipe {
                Some((recipe, inputs)) => Origin::Recipe(graph.add_recipe(recipe, cost, &inputs.ids)),
                None => Origin::Replaceable,
            };
            graph.touch(&[]);
            let bytes = value.bytes() as u64;
            let id = graph.insert(value, bytes, cost, origin);
            share(sharers, figures, id, graph.get(id).expect("it is new"));
            let pinned = names.get(name).is_some_and(|old| old.pinned);
            if pinned {
                graph.lock(id);
            }
            if let Some(old) = names.insert(name.into(), Name { id, pinned }) {
                old.release(graph);
            }
        });
    }

    pub(crate) fn room_for(&self, name: &str) -> Room<'_, V, R> {
        let mut state = lock(&self.0);
        let stuck_bytes = (state.figures.bytes as u64).saturating_sub(state.graph.evictable_bytes()) as usize;
        let replaced = state.names.get(name).and_then(|&Name { id, pinned }| {
            let (graph, value) = (&state.graph, state.graph.get(id)?);
            let is_needed =
                graph.locks(id) > pinned.into() || (graph.is_read(id) && graph.producer(id).is_none());
            (!is_needed && value.owners() == 1).then(|| (id, value.bytes()))
        });
        let ids: SmallVec<_> = replaced.iter().map(|&(id, _)| id).collect();
        ids.iter().for_each(|&id| state.graph.lock(id));
        let replaced_bytes = replaced.map_or(0, |(_, bytes)| bytes);
        Room { stuck_bytes, replaced_bytes, replaced: Lease { store: self, ids, values: SmallVec::new() } }
    }

    /// Pins or unpins a name, and returns whether it was pinned. To be pinned it must be resident.
    pub(crate) fn set_pinned(&self, name: &str, pinned: bool) -> Option<bool> {
        self.change(|State { graph, names, .. }| {
            let name = names.get_mut(name).filter(|name| !pinned || graph.get(name.id).is_some())?;
            match (name.pinned, pinned) {
                (false, true) => graph.lock(name.id),
                (true, false) => graph.unlock(name.id),
                _ => {}
            }
            Some(std::mem::replace(&mut name.pinned, pinned))
        })
    }

    pub(crate) fn remove(&self, name: &str) -> bool {
        self.change(|state| state.names.remove(name).map(|name| name.release(&mut state.graph)).is_some())
    }

    pub(crate) fn clear(&self) {
        self.change(|state| {
            // In a fixed order, as it decides which slots later values get.
            let mut names: Vec<_> = state.names.drain().map(|(_, name)| name).collect();
            names.sort_unstable_by_key(|name| name.id);
            names.into_iter().for_each(|name| name.release(&mut state.graph));
        });
    }

    /// `None` if `name` cannot be had; otherwise whether it is resident.
    pub(crate) fn residence(&self, name: &str) -> Option<bool> {
        let state = lock(&self.0);
        let id = state.names.get(name)?.id;
        state.graph.is_restorable(id).then(|| state.graph.get(id).is_some())
    }

    pub(crate) fn figures(&self) -> Figures {
        let state = lock(&self.0);
        Figures { names: state.names.len(), ..state.figures }
    }

    /// The cost per byte of what would be evicted next.
    pub(crate) fn restore_cost(&self) -> Option<f64> {
        lock(&self.0).victim().map(|victim| victim.cost_per_byte)
    }

    /// Frees one storage, by evicting every value on it, and returns its bytes.
    pub(crate) fn evict(&self) -> Option<usize> {
        self.change(|state| {
            let value = state.graph.get(state.victim()?.id)?;
            let bytes = value.bytes();
            for id in state.sharers[&value.identity()].clone() {
                state.graph.evict(id);
                state.figures.evictions += 1;
            }
            Some(bytes)
        })
    }
}

impl<V: Handle, R> State<V, R> {
    fn find(&self, name: &str) -> Result<ValueId> {
        match self.names.get(name) {
            Some(&Name { id, .. }) if self.graph.is_restorable(id) => Ok(id),
            Some(_) => Err(Error::Evicted(name.into())),
            None => Err(Error::NotFound(name.into())),
        }
    }

    /// `None` unless all are resident.
    fn handles(&self, ids: &[ValueId]) -> Option<SmallVec<[V; 2]>> {
        let resident = ids.iter().all(|&id| self.graph.get(id).is_some());
        resident.then(|| ids.iter().filter_map(|&id| self.graph.get(id).cloned()).collect())
    }

    /// A value is in use if its storage has a handle that is not ours. New ones are made under the lock.
    fn victim(&self) -> Option<Victim> {
        self.graph.victim(|value| {
            // A recipe that does not repeat itself can bring a value back with no storage.
            let Some(sharers) = self.sharers.get(&value.identity()) else { return false };
            value.owners() == sharers.len() && sharers.iter().all(|&id| self.graph.is_evictable(id))
        })
    }

    fn collect(&mut self) -> Garbage<V, R> {
        let garbage = self.graph.take_garbage();
        for (id, value) in garbage.values.iter().filter(|(_, value)| value.bytes() > 0) {
            let sharers = self.sharers.get_mut(&value.identity()).expect("it was resident");
            sharers.swap_remove(sharers.iter().position(|sharer| sharer == id).expect("it was resident"));
            if sharers.is_empty() {
                self.sharers.remove(&value.identity());
                self.figures.bytes -= value.bytes();
            }
        }
        garbage
    }
}

/// Notes that `value` becomes resident.
fn share<V: Handle>(
    sharers: &mut HashMap<u64, SmallVec<[ValueId; 1]>>,
    figures: &mut Figures,
    id: ValueId,
    value: &V,
) {
    if value.bytes() > 0 {
        let sharers = sharers.entry(value.identity()).or_default();
        figures.bytes += if sharers.is_empty() { value.bytes() } else { 0 };
        sharers.push(id);
    }
}

impl<V: Handle, R> Room<'_, V, R> {
    /// Evicts the value that `name` is about to lose, pinned or not, unless another thread took it up since.
    pub(crate) fn vacate(mut self, name: &str) {
        let Some(id) = self.replaced.ids.pop() else { return };
        self.replaced.store.change(|State { graph, names, .. }| {
            let entry = names.get(name).filter(|entry| entry.id == id);
            let pinned = entry.is_some_and(|entry| entry.pinned);
            graph.unlock_and_free(id);
            if pinned {
                graph.unlock(id);
            }
            if entry.is_some() && graph.is_evictable(id) {
                graph.evict(id);
            }
            if pinned {
                graph.lock(id);
            }
        });
    }
}

impl Name {
    fn release<V, R>(self, graph: &mut Graph<V, R>) {
        if self.pinned {
            graph.unlock(self.id);
        }
        graph.release(self.id);
    }
}

impl<V: Handle, R> Drop for Lease<'_, V, R> {
    fn drop(&mut self) {
        self.values.clear();
        if !self.ids.is_empty() {
            self.store.change(|state| self.ids.iter().for_each(|&id| state.graph.unlock_and_free(id)));
        }
    }
}
