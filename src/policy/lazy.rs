//! A tensor that is computed on first use.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::tally::{Kept, Tally, block_of};
use super::{contain, discard, ratio};
use crate::Result;
use crate::arena::{Budget, Holder};
use crate::sync::{Flight, Leader, Lock};
use crate::tensor::{DefaultMemory, Element, Memory, Tensor};

/// A tensor that is computed once, on first use, however many threads ask.
///
/// One from [`Manager::lazy`](super::Manager::lazy) also counts against the manager's limit. Under pressure
/// it is dropped, unless it is in use, and computed again when it is next asked for.
///
/// ```
/// use tensorheap::{policy::Lazy, tensor::Tensor};
///
/// let mask = Lazy::new(|| Tensor::try_from_fn(&[4, 4], |i| i % 4 <= i / 4));
/// assert!(!mask.is_computed());
/// assert_eq!(mask.get()?.sum(), 10);
/// assert!(mask.is_computed());
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[doc(alias = "LazyGradient")]
pub struct Lazy<T: Element, M: Memory = DefaultMemory> {
    /// Locked before the roster.
    slot: Lock<Slot>,
    roster: Arc<Roster<M>>,
    recipe: Box<dyn Fn() -> Result<Tensor<T, M>> + Send + Sync>,
    cost: f64,
}

#[derive(Default)]
enum Slot {
    #[default]
    Empty,
    Computing(Flight),
    /// The roster may have dropped it since.
    Listed(Rank),
}

/// The bits of a cost per byte, which sort as it does, and then the order of computation.
type Rank = (u64, u64);

/// The computed values of a manager, or of one lazy value that has none.
pub(super) struct Roster<M: Memory> {
    budget: Option<Budget>,
    list: Lock<List<M>>,
}

struct List<M: Memory> {
    values: BTreeMap<Rank, Kept<M>>,
    tally: Tally,
    computations: u64,
}

impl<T: Element, M: Memory + Clone> Lazy<T, M> {
    /// A value that `recipe` will compute. It stays until it is cleared.
    pub fn new(recipe: impl Fn() -> Result<Tensor<T, M>> + Send + Sync + 'static) -> Self {
        Roster::new(None).lazy(0.0, recipe)
    }

    /// The value. One thread computes it while the others wait; if that fails, the next one tries.
    ///
    /// # Errors
    /// The recipe's own; [`Panicked`](crate::Error::Panicked) if it panics; [`Cycle`](crate::Error::Cycle) if it needs
    /// this value, by whatever way; [`OutOfMemory`](crate::Error::OutOfMemory) if the result does not fit the budget.
    pub fn get(&self) -> Result<Tensor<T, M>> {
        let leader = loop {
            let mut slot = self.slot.lock();
            match &*slot {
                Slot::Computing(flight) if !flight.is_over() => {
                    let flight = flight.clone();
                    drop(slot);
                    flight.wait()?;
                    continue;
                }
                Slot::Listed(rank) => {
                    if let Some(value) = self.roster.list.lock().values.get(rank) {
                        return value.downcast_ref().cloned();
                    }
                }
                _ => {}
            }
            let leader = Leader::new();
            *slot = Slot::Computing(leader.flight());
            break leader;
        };
        let tensor = contain(&self.recipe)?;
        self.roster.budget.iter().try_for_each(|budget| tensor.charge_to(budget))?;
        let (value, mut slot) = (Kept::new(tensor.clone().into()), self.slot.lock());
        if matches!(&*slot, Slot::Computing(flight) if flight.is(&leader.flight())) {
            let List { values, tally, computations } = &mut *self.roster.list.lock();
            *computations += 1;
            let rank = (ratio(self.cost, value.storage_bytes() as f64).to_bits(), *computations);
            tally.add(block_of(&value), ());
            values.insert(rank, value);
            *slot = Slot::Listed(rank);
        }
        Ok(tensor)
    }
}

impl<T: Element, M: Memory> Lazy<T, M> {
    /// Whether the value is there. This never waits for a computation.
    pub fn is_computed(&self) -> bool {
        matches!(&*self.slot.lock(), Slot::Listed(rank) if self.roster.list.lock().values.contains_key(rank))
    }

    /// Drops the value, so that the next [`get`](Self::get) computes it again. A computation that is under
    /// way still answers its caller, but its result is not kept.
    #[doc(alias = "clear_cache")]
    pub fn clear(&self) {
        let slot = std::mem::take(&mut *self.slot.lock());
        if let Slot::Listed(rank) = slot {
            self.roster.remove(|_| Some(rank));
        }
    }
}

impl<T: Element, M: Memory> Drop for Lazy<T, M> {
    fn drop(&mut self) {
        self.clear();
    }
}

impl<T: Element, M: Memory> fmt::Debug for Lazy<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lazy").field("is_computed", &self.is_computed()).finish_non_exhaustive()
    }
}

impl<M: Memory> Roster<M> {
    pub(super) fn new(budget: Option<Budget>) -> Arc<Self> {
        let list = List { values: BTreeMap::new(), tally: Tally::default(), computations: 0 };
        Arc::new(Self { budget, list: Lock::new(list) })
    }

    pub(super) fn lazy<T: Element>(
        self: Arc<Self>,
        cost: f64,
        recipe: impl Fn() -> Result<Tensor<T, M>> + Send + Sync + 'static,
    ) -> Lazy<T, M> {
        Lazy { slot: Lock::default(), roster: self, recipe: Box::new(recipe), cost }
    }

    fn remove(&self, choose: impl FnOnce(&List<M>) -> Option<Rank>) -> bool {
        let mut list = self.list.lock();
        let Some(value) = choose(&list).and_then(|rank| list.values.remove(&rank)) else { return false };
        list.tally.remove(block_of(&value), ());
        discard(list, value, &self.budget);
        true
    }
}

impl<M: Memory> List<M> {
    fn cheapest_idle(&self) -> Option<Rank> {
        self.values.iter().find_map(|(&rank, value)| value.is_idle().then_some(rank))
    }
}

impl<M: Memory + Send + Sync> Holder for Roster<M> {
    fn name(&self) -> &str {
        "the lazy cache"
    }

    fn held_bytes(&self) -> usize {
        self.list.lock().tally.bytes
    }

    fn cost(&self) -> Option<f64> {
        self.list.lock().cheapest_idle().map(|(cost, _)| f64::from_bits(cost))
    }

    fn give(&self, _wanted_bytes: usize) -> Option<usize> {
        self.remove(List::cheapest_idle).then(|| self.list.lock().values.len())
    }
}
