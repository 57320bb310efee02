//! Loads in flight: however many threads miss on one id, one of them loads it.

use std::hash::Hash;

use hashbrown::HashMap;

use crate::sync::{Arc, Mutex, lock};

struct Flight<T> {
    leader: usize,
    /// Locked by the leader while it loads, so to lock it is to wait. It stays `None` if the
    /// leader unwinds.
    outcome: Mutex<Option<T>>,
}

/// The loads in flight, by id.
///
/// Looking for a kept value, keeping one and forgetting one all happen under the table's lock. So a
/// thread finds the value or its flight, and a load that began before `forget` is not kept after it.
pub(super) struct Flights<K, T> {
    table: Mutex<HashMap<K, Arc<Flight<T>>>>,
}

/// The leader's place in the table, which it leaves on drop.
pub(super) struct Leader<'a, K: Hash + Eq, T> {
    flights: &'a Flights<K, T>,
    id: &'a K,
    flight: &'a Arc<Flight<T>>,
}

impl<K: Hash + Eq + Clone, T: Clone> Flights<K, T> {
    pub(super) fn new() -> Self {
        Self { table: Mutex::new(HashMap::new()) }
    }

    /// The outcome of the load of `id` in flight, or else what `find` finds, or else what `load`
    /// returns. `None` means that the thread numbered `caller` would wait for itself.
    pub(super) fn share(
        &self,
        id: &K,
        caller: usize,
        find: impl Fn() -> Option<T>,
        load: impl FnOnce(&Leader<'_, K, T>) -> T,
    ) -> Option<T> {
        let mut table = loop {
            let table = lock(&self.table);
            let Some(flight) = table.get(id).cloned() else { break table };
            drop(table);
            if flight.leader == caller {
                return None;
            }
            if let Some(outcome) = &*lock(&flight.outcome) {
                return Some(outcome.clone());
            }
        };
        if let Some(found) = find() {
            return Some(found);
        }
        let flight = Arc::new(Flight { leader: caller, outcome: Mutex::new(None) });
        let mut outcome = lock(&flight.outcome);
        table.insert(id.clone(), Arc::clone(&flight));
        drop(table);
        // Leaves the table before `outcome` is unlocked: whoever has seen a failure can try anew.
        let leader = Leader { flights: self, id, flight: &flight };
        Some(outcome.insert(load(&leader)).clone())
    }

    /// Disowns the loads in flight whose ids are `stale`, and runs `remove` before any other begins.
    /// Those already waiting for such a load still get its outcome.
    pub(super) fn forget<R>(&self, stale: impl Fn(&K) -> bool, remove: impl FnOnce() -> R) -> R {
        let mut table = lock(&self.table);
        table.retain(|id, _| !stale(id));
        remove()
    }
}

impl<K: Hash + Eq, T> Leader<'_, K, T> {
    /// Runs `keep`, unless the id was forgotten since the load began.
    pub(super) fn if_current<R>(&self, keep: impl FnOnce() -> R) -> Option<R> {
        let table = lock(&self.flights.table);
        self.is_in(&table).then(keep)
    }

    fn is_in(&self, table: &HashMap<K, Arc<Flight<T>>>) -> bool {
        table.get(self.id).is_some_and(|flight| Arc::ptr_eq(flight, self.flight))
    }
}

impl<K: Hash + Eq, T> Drop for Leader<'_, K, T> {
    fn drop(&mut self) {
        let mut table = lock(&self.flights.table);
        if self.is_in(&table) {
            table.remove(self.id);
        }
    }
}
