//! One hard limit over all the policies.

use std::fmt;
use std::sync::Arc;

use super::aggregator::Accumulators;
use super::lazy::Roster;
use super::{
    Accumulator, Aggregator, CheckpointStats, Checkpointer, Lazy, Pool, PoolOptions, PoolStats,
    require_measure,
};
use crate::Result;
use crate::arena::{Budget, Holder};
use crate::tensor::{DefaultMemory, Element, Memory, Tensor};

/// A pool, a checkpointer, lazy values and aggregators under one hard limit, for any number of threads.
///
/// When a request does not fit, it takes back what is cheapest to restore: idle storage first, and then
/// checkpoints and lazy values by their cost per byte. When nothing is left, the error says who holds what.
/// Clones are handles to the same manager.
///
/// ```
/// use tensorheap::policy::Manager;
///
/// let manager = Manager::new(1000);
/// manager.checkpoints().store("activations", manager.pool().zeros::<u8>(&[700])?, 1.0)?;
/// manager.checkpoints().pin("activations")?;
/// let error = manager.pool().zeros::<u8>(&[400]).unwrap_err();
/// assert!(error.to_string().contains("the checkpointer holds 700"));
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[doc(alias = "GradientMemoryManager")]
#[derive(Clone)]
pub struct Manager<M: Memory = DefaultMemory> {
    budget: Budget,
    pool: Pool<M>,
    checkpoints: Checkpointer<M>,
    lazy_values: Arc<Roster<M>>,
    accumulators: Arc<Accumulators>,
}

/// A manager's figures. They are read one after another, so they add up only while no other thread is at work.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ManagerStats {
    /// The hard limit.
    pub limit_bytes: usize,
    /// All that counts against it now.
    pub live_bytes: usize,
    /// The most that ever did.
    pub peak_bytes: usize,
    /// The pool's figures.
    pub pool: PoolStats,
    /// The checkpointer's.
    pub checkpoints: CheckpointStats,
    /// Of the lazy values that are computed.
    pub lazy_bytes: usize,
    /// Of the aggregators' accumulators.
    pub aggregator_bytes: usize,
    /// The rest of what is live: tensors in the program's hands, and whatever else draws on the budget.
    pub other_bytes: usize,
}

impl Manager {
    /// A manager of the default memory.
    pub fn new(limit_bytes: usize) -> Self {
        Self::new_in(limit_bytes, DefaultMemory::default())
    }
}

impl<M: Memory + Clone + Send + Sync + 'static> Manager<M> {
    /// A manager of `memory`, such as a device's.
    pub fn new_in(limit_bytes: usize, memory: M) -> Self {
        // The limit bounds the pool already.
        Self::with_options_in(Budget::new(limit_bytes), PoolOptions::new().max_bytes(usize::MAX), memory)
    }

    /// A manager of `memory` under `budget`, which replaces any in the pool's options.
    pub fn with_options_in(budget: Budget, pool: PoolOptions, memory: M) -> Self {
        // The pool registers first, and so goes before values that claim to cost nothing.
        let pool = Pool::with_options_in(pool.budget(budget.clone()), memory);
        let checkpoints = Checkpointer::with_budget(budget.clone());
        let (lazy_values, accumulators) = (Roster::new(Some(budget.clone())), Arc::default());
        budget.enrol(&lazy_values);
        budget.enrol(&accumulators);
        Self { budget, pool, checkpoints, lazy_values, accumulators }
    }

    /// Where tensors under the limit come from.
    pub fn pool(&self) -> &Pool<M> {
        &self.pool
    }

    /// The checkpointer.
    pub fn checkpoints(&self) -> &Checkpointer<M> {
        &self.checkpoints
    }

    /// A lazy value under the limit. `cost` is that of running `recipe`, in the unit of the checkpoints' costs.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if `cost` is negative or not finite.
    ///
    /// ```
    /// # use tensorheap::{policy::Manager, tensor::Tensor};
    /// let manager = Manager::new(100);
    /// let table = manager.lazy(1.0, || Tensor::<u8>::try_zeros(&[80]))?;
    /// table.get()?;
    /// let _urgent = manager.pool().zeros::<u8>(&[50])?;
    /// assert!(!table.is_computed());
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    #[doc(alias = "is_expensive")]
    pub fn lazy<T: Element>(
        &self,
        cost: f64,
        recipe: impl Fn() -> Result<Tensor<T, M>> + Send + Sync + 'static,
    ) -> Result<Lazy<T, M>> {
        Ok(self.lazy_values.clone().lazy(require_measure("cost", cost)?, recipe))
    }

    /// An empty aggregator, whose accumulator will come from the pool.
    pub fn aggregator<A: Accumulator>(&self) -> Aggregator<A, M> {
        Aggregator::drawing_on(self.pool.clone(), self.accumulators.clone())
    }

    /// The budget, to put more under the same limit: a dataset cache, an allocator, a tensor from elsewhere.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// The figures now.
    #[doc(alias = "get_memory_stats")]
    pub fn stats(&self) -> ManagerStats {
        let (budget, pool, checkpoints) = (self.budget.stats(), self.pool.stats(), self.checkpoints.stats());
        let (lazy_bytes, aggregator_bytes) = (self.lazy_values.held_bytes(), self.accumulators.held_bytes());
        let held = [pool.pooled_bytes, checkpoints.resident_bytes, lazy_bytes, aggregator_bytes];
        ManagerStats {
            limit_bytes: budget.limit_bytes,
            live_bytes: budget.live_bytes,
            peak_bytes: budget.peak_bytes,
            pool,
            checkpoints,
            lazy_bytes,
            aggregator_bytes,
            other_bytes: held.into_iter().fold(budget.live_bytes, usize::saturating_sub),
        }
    }
}

impl<M: Memory + Clone + Send + Sync + 'static> fmt::Debug for Manager<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Manager").field(&self.stats()).finish()
    }
}
