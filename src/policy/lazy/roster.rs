//! A manager's computed lazy values, cheapest first.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::{Arc, Mutex, Weak};

use super::super::ratio;
use super::slot::Slot;
use crate::Result;
use crate::arena::{Budget, Reclaim};
use crate::sync::lock;
use crate::tensor::{AnyTensor, Memory};

/// The bits of a cost per byte, which sort as it does, and then the order of computation.
type Rank = (u64, u64);

/// Its lock is never held together with a slot's.
pub(in super::super) struct Roster<M: Memory> {
    budget: Budget,
    state: Mutex<State<M>>,
}

struct State<M: Memory> {
    slots: BTreeMap<Rank, Weak<Slot<Cached<M>>>>,
    bytes: usize,
    computations: u64,
}

/// A computed value, which is on the roster for as long as it lives.
pub(super) struct Cached<M: Memory> {
    pub(super) tensor: AnyTensor<M>,
    listing: Option<(Arc<Roster<M>>, Rank)>,
}

impl<M: Memory> Cached<M> {
    pub(super) fn unlisted(tensor: AnyTensor<M>) -> Self {
        Self { tensor, listing: None }
    }

    fn would_free_memory(&self) -> bool {
        self.tensor.storage().owners() == 1 && self.tensor.storage_bytes() > 0
    }
}

impl<M: Memory> Drop for Cached<M> {
    fn drop(&mut self) {
        if let Some((roster, rank)) = &self.listing {
            let mut state = lock(&roster.state);
            state.slots.remove(rank);
            state.bytes -= self.tensor.storage_bytes();
        }
    }
}

impl<M: Memory> Roster<M> {
    pub(in super::super) fn new(budget: Budget) -> Self {
        Self { budget, state: Mutex::new(State { slots: BTreeMap::new(), bytes: 0, computations: 0 }) }
    }

    /// Charges and lists a value that is about to go into `slot`.
    pub(super) fn list(
        self: &Arc<Self>,
        tensor: AnyTensor<M>,
        cost: f64,
        slot: &Arc<Slot<Cached<M>>>,
    ) -> Result<Cached<M>> {
        tensor.charge_to(&self.budget)?;
        let mut state = lock(&self.state);
        let rank = (ratio(cost, tensor.storage_bytes() as f64).to_bits(), state.computations);
        state.slots.insert(rank, Arc::downgrade(slot));
        state.bytes += tensor.storage_bytes();
        state.computations += 1;
        Ok(Cached { tensor, listing: Some((self.clone(), rank)) })
    }

    pub(in super::super) fn bytes(&self) -> usize {
        lock(&self.state).bytes
    }

    /// The first answer of `visit`, which gets each value's slot and cost per byte, cheapest first.
    fn find<U>(&self, visit: impl Fn(&Slot<Cached<M>>, f64) -> Option<U>) -> Option<U> {
        let mut after = Bound::Unbounded;
        loop {
            let state = lock(&self.state);
            let (&rank, slot) = state.slots.range((after, Bound::Unbounded)).next()?;
            let slot = slot.upgrade();
            drop(state);
            if let Some(answer) = slot.and_then(|slot| visit(&slot, f64::from_bits(rank.0))) {
                return Some(answer);
            }
            after = Bound::Excluded(rank);
        }
    }
}

impl<M: Memory + Send + Sync> Reclaim for Roster<M> {
    fn name(&self) -> &str {
        "the lazy cache"
    }

    fn held_bytes(&self) -> usize {
        self.bytes()
    }

    fn restore_cost(&self) -> Option<f64> {
        self.find(|slot, cost| slot.peek(Cached::would_free_memory)?.then_some(cost))
    }

    fn reclaim(&self, _wanted_bytes: usize) -> usize {
        self.find(|slot, _| slot.take_if(Cached::would_free_memory))
            .map_or(0, |cached| cached.tensor.storage_bytes())
    }
}
