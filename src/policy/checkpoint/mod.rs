//! Named tensors under a byte budget, recomputed after they were evicted.

mod recipe;
mod store;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub use recipe::Run;
use recipe::{Recipe, seed};
use store::{State, Store};

use super::{ratio, require_measure};
use crate::Result;
use crate::arena::Budget;
use crate::tensor::{AnyTensor, DefaultMemory, Element, Memory, Tensor};

/// Holds named tensors of any dtype within a byte budget. To make room it evicts the one that is cheapest to
/// bring back, for its size and the time since its last use, and recomputes it when it is needed.
///
/// A value is never evicted while it is pinned, or while any tensor outside shares its storage. Costs are in
/// any one unit, such as operations or nanoseconds. Clones are handles to the same checkpointer.
///
/// ```
/// use tensorheap::{policy::Checkpointer, tensor::Tensor};
///
/// let checkpoints = Checkpointer::new(2 * 4096);
/// checkpoints.store("x", Tensor::full(&[1024], 3.0f32), 1.0)?;
/// for (name, factor) in [("double", 2.0), ("triple", 3.0)] {
///     checkpoints.compute(name, &["x"], 1024.0, move |run| {
///         let mut y = run.input::<f32>(0)?.to_contiguous()?;
///         y.scale(factor)?;
///         Ok(y)
///     })?;
/// }
/// assert!(!checkpoints.is_resident("double"));
/// assert_eq!(checkpoints.get::<f32>("double")?.get(&[0]), Some(6.0));
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[doc(alias = "GradientCheckpointer")]
pub struct Checkpointer<M: Memory = DefaultMemory>(Arc<Store<M>>);

/// A checkpointer's figures.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct CheckpointStats {
    /// Names, those of evicted values included.
    pub checkpoints: usize,
    /// The storage that it holds. Views of one storage count once.
    pub resident_bytes: usize,
    /// The budget's limit.
    pub limit_bytes: usize,
    /// Values evicted to make room.
    pub evictions: u64,
    /// Recipes run again.
    pub recomputations: u64,
    /// The sum of their costs.
    pub recompute_cost: f64,
}

impl CheckpointStats {
    /// Resident bytes over the limit, or zero if that is zero.
    #[doc(alias = "utilisation")]
    pub fn utilization(&self) -> f64 {
        ratio(self.resident_bytes as f64, self.limit_bytes as f64)
    }
}

impl Checkpointer {
    /// A checkpointer for tensors in the default memory, with a budget of its own.
    pub fn new(limit_bytes: usize) -> Self {
        Self::with_budget(Budget::new(limit_bytes))
    }
}

impl<M: Memory + Clone + Send + Sync + 'static> Checkpointer<M> {
    /// A checkpointer for tensors in any memory, which evicts whenever `budget` is short.
    ///
    /// A value is charged when it is stored. For room to be made before it is allocated, take it from a
    /// pool or a memory that is under the same budget.
    ///
    /// ```
    /// # use tensorheap::{arena::Budget, policy::Checkpointer, tensor::Tensor};
    /// let budget = Budget::new(100);
    /// let checkpoints = Checkpointer::with_budget(budget.clone());
    /// checkpoints.store("a", Tensor::<u8>::zeros(&[60]), 1.0)?;
    /// let _other_use = budget.charge(50)?;
    /// assert!(!checkpoints.contains("a"));
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn with_budget(budget: Budget) -> Self {
        let store = Arc::new(Store::new(budget));
        store.budget.enrol(&store);
        Self(store)
    }
}

impl<M: Memory + Clone> Checkpointer<M> {
    /// Stores a tensor with no recipe, in place of any of that name. `cost` is what making it again would
    /// cost the caller. It can be evicted, and is then lost: but only for a request that this lets fit the budget, and
    /// not while it is the input of a recipe.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if `cost` is negative or not finite;
    /// [`OutOfMemory`](crate::Error::OutOfMemory). The name then has the value that it had.
    #[doc(alias = "store_checkpoint")]
    pub fn store(&self, name: &str, tensor: impl Into<AnyTensor<M>>, cost: f64) -> Result<()> {
        self.0.insert(name, tensor.into(), require_measure("cost", cost)?, None)
    }

    /// Runs `recipe` on the values named by `inputs`, stores the result with the recipe, and returns it.
    ///
    /// The recipe must give the same result each time: see [`Run`]. It keeps its inputs, even if their names
    /// are removed or replaced. It should not own a clone of this checkpointer, which would then never be freed.
    ///
    /// # Errors
    /// Those of [`Self::get`] and [`Self::store`]; the recipe's own;
    /// [`Panicked`](crate::Error::Panicked) if it panics.
    ///
    /// ```
    /// # use tensorheap::{policy::Checkpointer, tensor::Tensor};
    /// let checkpoints = Checkpointer::new(1024);
    /// let ramp = checkpoints.compute("ramp", &[], 3.0, |_| Tensor::try_from_fn(&[3], |i| i as u8))?;
    /// assert_eq!(ramp.as_slice()?, [0, 1, 2]);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn compute<T: Element>(
        &self,
        name: &str,
        inputs: &[&str],
        cost: f64,
        recipe: impl Fn(&Run<'_, M>) -> Result<Tensor<T, M>> + Send + Sync + 'static,
    ) -> Result<Tensor<T, M>> {
        let cost = require_measure("cost", cost)?;
        let inputs = self.0.acquire(inputs)?;
        let body = Box::new(move |run: &Run<'_, M>| recipe(run).map(AnyTensor::from));
        let recipe = Arc::new(Recipe { body, seed: seed(self.0.recipes.fetch_add(1, Relaxed)) });
        let value = recipe.run(&inputs.values, false)?;
        self.0.insert(name, value.clone(), cost, Some((recipe, &inputs)))?;
        value.downcast()
    }

    /// The value of `name`, recomputed if need be. It shares the stored tensor's storage, so it is read-only,
    /// and keeps the value from being evicted until it is dropped.
    ///
    /// # Errors
    /// [`NotFound`](crate::Error::NotFound); [`Evicted`](crate::Error::Evicted) if it is lost;
    /// [`WrongDType`](crate::Error::WrongDType) if it holds another type; whatever recomputing it
    /// fails with, after which it can be asked for again.
    #[doc(alias = "get_checkpoint")]
    pub fn get<T: Element>(&self, name: &str) -> Result<Tensor<T, M>> {
        self.0.acquire(&[name])?.values.swap_remove(0).downcast()
    }

    /// Makes the value of `name` resident, and keeps it, and any that replaces it, from being evicted.
    ///
    /// # Errors
    /// As for [`Self::get`].
    pub fn pin(&self, name: &str) -> Result<()> {
        loop {
            let _resident = self.0.acquire(&[name])?;
            // This fails only if another thread has removed or replaced the value since.
            if self.set_pinned(name, true).is_some() {
                return Ok(());
            }
        }
    }

    /// Ends a pin, and tells whether there was one.
    pub fn unpin(&self, name: &str) -> bool {
        self.set_pinned(name, false) == Some(true)
    }

    /// Whether `name` can be had: it is resident, or has a recipe.
    #[doc(alias = "has_checkpoint")]
    pub fn contains(&self, name: &str) -> bool {
        self.0.lock().find(name).is_ok()
    }

    /// Whether `name` can be had without recomputing it.
    pub fn is_resident(&self, name: &str) -> bool {
        let state = self.0.lock();
        state.find(name).is_ok_and(|id| state.graph.get(id).is_some())
    }

    /// Removes a name, pinned or not, and tells whether it was there. The value is freed at once, but its
    /// recipe stays while others need it. An input with no recipe has to stay itself, until they are gone.
    pub fn remove(&self, name: &str) -> bool {
        self.0.change(|state| state.names.remove(name).map(|name| name.release(&mut state.graph)).is_some())
    }

    /// Removes every name. The counters go on.
    pub fn clear(&self) {
        self.0.change(|state| state.forget(|_, _| true));
    }

    /// The figures now.
    #[doc(alias = "get_stats")]
    pub fn stats(&self) -> CheckpointStats {
        let (state, limit_bytes) = (self.0.lock(), self.0.budget.limit_bytes());
        let (checkpoints, resident_bytes) = (state.names.len(), state.tally.bytes);
        CheckpointStats { checkpoints, resident_bytes, limit_bytes, ..state.stats }
    }

    /// Returns whether the name was pinned. To be pinned it must be resident.
    fn set_pinned(&self, name: &str, pinned: bool) -> Option<bool> {
        self.0.change(|State { graph, names, .. }| {
            let name = names.get_mut(name).filter(|name| !pinned || graph.get(name.id).is_some())?;
            if name.pinned != pinned {
                if pinned { graph.lock(name.id) } else { graph.unlock(name.id) }
            }
            Some(std::mem::replace(&mut name.pinned, pinned))
        })
    }
}

impl<M: Memory> Clone for Checkpointer<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Memory + Clone> fmt::Debug for Checkpointer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Checkpointer").field(&self.stats()).finish()
    }
}
