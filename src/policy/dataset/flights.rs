//! Loads in flight: however many threads miss on one id, one of them loads it.

use std::hash::Hash;
use std::iter;

use hashbrown::HashMap;

use crate::sync::{Arc, Mutex, lock};

struct Flight<T> {
    leader: usize,
    /// Locked by the leader while it loads, so to lock it is to wait. It stays `None` if the
    /// leader unwinds.
    outcome: Mutex<Option<T>>,
}

struct Table<K, T> {
    by_id: HashMap<K, Arc<Flight<T>>>,
    /// The flight that each waiting thread waits for. Its leader ends these waits as it leaves, so none is
    /// stale, and they form no cycle.
    by_waiter: HashMap<usize, Arc<Flight<T>>>,
}

impl<K, T> Table<K, T> {
    /// Whether `flight` cannot end before `thread` goes on.
    fn depends_on(&self, flight: &Arc<Flight<T>>, thread: usize) -> bool {
        iter::successors(Some(flight), |flight| self.by_waiter.get(&flight.leader))
            .any(|flight| flight.leader == thread)
    }
}

/// The loads in flight.
///
/// Looking for a kept value, keeping one and forgetting one all happen under the table's lock. So a
/// thread finds the value or its flight, and a load that began before `forget` is not kept after it.
pub(super) struct Flights<K, T> {
    table: Mutex<Table<K, T>>,
}

/// The leader's place in the table, which it leaves on drop.
pub(super) struct Leader<'a, K: Hash + Eq, T> {
    flights: &'a Flights<K, T>,
    id: &'a K,
    flight: &'a Arc<Flight<T>>,
}

impl<K: Hash + Eq + Clone, T: Clone> Flights<K, T> {
    pub(super) fn new() -> Self {
        Self { table: Mutex::new(Table { by_id: HashMap::new(), by_waiter: HashMap::new() }) }
    }

    /// The outcome of the load of `id` in flight, or else what `find` finds, or else what `load`
    /// returns. `None` means that the thread numbered `caller` would wait for itself, directly or
    /// through other threads' loads.
    pub(super) fn share(
        &self,
        id: &K,
        caller: usize,
        find: impl Fn() -> Option<T>,
        load: impl FnOnce(&Leader<'_, K, T>) -> T,
    ) -> Option<T> {
        let mut table = loop {
            let mut table = lock(&self.table);
            let Some(flight) = table.by_id.get(id).cloned() else { break table };
            if table.depends_on(&flight, caller) {
                return None;
            }
            table.by_waiter.insert(caller, Arc::clone(&flight));
            drop(table);
            if let Some(outcome) = &*lock(&flight.outcome) {
                return Some(outcome.clone());
            }
        };
        if let Some(found) = find() {
            return Some(found);
        }
        let flight = Arc::new(Flight { leader: caller, outcome: Mutex::new(None) });
        let mut outcome = lock(&flight.outcome);
        table.by_id.insert(id.clone(), Arc::clone(&flight));
        drop(table);
        // Leaves the table before `outcome` is unlocked: whoever has seen a failure can try anew.
        let leader = Leader { flights: self, id, flight: &flight };
        Some(outcome.insert(load(&leader)).clone())
    }

    /// Disowns the loads in flight whose ids are `stale`, and runs `remove` before any other begins.
    /// Those already waiting for such a load still get its outcome.
    pub(super) fn forget<R>(&self, stale: impl Fn(&K) -> bool, remove: impl FnOnce() -> R) -> R {
        let mut table = lock(&self.table);
        table.by_id.retain(|id, _| !stale(id));
        remove()
    }
}

impl<K: Hash + Eq, T> Leader<'_, K, T> {
    /// Runs `keep`, unless the id was forgotten since the load began.
    pub(super) fn if_current<R>(&self, keep: impl FnOnce() -> R) -> Option<R> {
        let table = lock(&self.flights.table);
        self.is_in(&table).then(keep)
    }

    fn is_in(&self, table: &Table<K, T>) -> bool {
        table.by_id.get(self.id).is_some_and(|flight| Arc::ptr_eq(flight, self.flight))
    }
}

impl<K: Hash + Eq, T> Drop for Leader<'_, K, T> {
    fn drop(&mut self) {
        let mut table = lock(&self.flights.table);
        table.by_waiter.retain(|_, flight| !Arc::ptr_eq(flight, self.flight));
        if self.is_in(&table) {
            table.by_id.remove(self.id);
        }
    }
}
