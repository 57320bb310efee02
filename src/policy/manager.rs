//! One hard limit over all the policies.

use std::fmt;
use std::sync::Arc;

use super::aggregator::Tally;
use super::lazy::Roster;
use super::{
    Accumulator, Aggregator, CheckpointStats, Checkpointer, Lazy, Pool, PoolOptions, PoolStats,
    require_measure,
};
use crate::Result;
use crate::arena::{Budget, Reclaim};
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
    accumulators: Arc<Tally>,
}

/// A manager's figures. They are read one after another, so they add up only while no other thread is at work.
///
/// ```
/// let manager = tensorheap::policy::Manager::new(1000);
/// let _weights = manager.pool().zeros::<u8>(&[300])?;
/// assert_eq!((manager.stats().live_bytes, manager.stats().other_bytes), (300, 300));
/// # Ok::<(), tensorheap::Error>(())
/// ```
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
    ///
    /// ```
    /// assert_eq!(tensorheap::policy::Manager::new(1 << 30).stats().limit_bytes, 1 << 30);
    /// ```
    pub fn new(limit_bytes: usize) -> Self {
        Self::new_in(limit_bytes, DefaultMemory::default())
    }
}

impl<M: Memory + Clone + Send + Sync + 'static> Manager<M> {
    /// A manager of `memory`, such as a device's.
    ///
    /// ```
    /// # use tensorheap::{allocator_api2::alloc::Global, policy::Manager};
    /// assert!(Manager::new_in(1000, Global).pool().zeros::<u8>(&[1001]).is_err());
    /// ```
    pub fn new_in(limit_bytes: usize, memory: M) -> Self {
        // The limit bounds the pool already.
        Self::with_options_in(Budget::new(limit_bytes), PoolOptions::new().max_bytes(usize::MAX), memory)
    }

    /// A manager of `memory` under `budget`, which replaces any in the pool's options.
    ///
    /// ```
    /// # use tensorheap::{allocator_api2::alloc::Global, arena::Budget, policy::{Manager, PoolOptions}};
    /// let whole = Budget::new(1000);
    /// let manager = Manager::with_options_in(whole.child(600), PoolOptions::new(), Global);
    /// let _held = manager.pool().zeros::<u8>(&[500])?;
    /// assert_eq!(whole.free_bytes(), 500);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn with_options_in(budget: Budget, pool: PoolOptions, memory: M) -> Self {
        // The pool registers first, and so goes before values that claim to cost nothing.
        let pool = Pool::with_options_in(pool.budget(budget.clone()), memory);
        let checkpoints = Checkpointer::with_budget(budget.clone());
        let (lazy_values, accumulators) = (Arc::new(Roster::new(budget.clone())), Arc::default());
        budget.register(&lazy_values);
        budget.register(&accumulators);
        Self { budget, pool, checkpoints, lazy_values, accumulators }
    }

    /// Where tensors under the limit come from.
    ///
    /// ```
    /// assert!(tensorheap::policy::Manager::new(100).pool().zeros::<f32>(&[26]).is_err());
    /// ```
    pub fn pool(&self) -> &Pool<M> {
        &self.pool
    }

    /// The checkpointer.
    ///
    /// ```
    /// let manager = tensorheap::policy::Manager::new(100);
    /// manager.checkpoints().store("x", manager.pool().zeros::<f32>(&[25])?, 1.0)?;
    /// assert_eq!(manager.stats().live_bytes, 100); // counted once
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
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
        Ok(Lazy::new(recipe).listed_in(self.lazy_values.clone(), require_measure("cost", cost)?))
    }

    /// An empty aggregator, whose accumulator will come from the pool.
    ///
    /// ```
    /// # use tensorheap::{policy::Manager, tensor::Tensor};
    /// let manager = Manager::new(100);
    /// let mut aggregator = manager.aggregator::<f32>();
    /// aggregator.add(&Tensor::<f32>::zeros(&[4]))?;
    /// assert_eq!(manager.stats().aggregator_bytes, 16);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn aggregator<A: Accumulator>(&self) -> Aggregator<A, M> {
        Aggregator::drawing_on(self.pool.clone(), self.accumulators.clone())
    }

    /// The budget, to put more under the same limit: a dataset cache, an allocator, a tensor from elsewhere.
    ///
    /// ```
    /// let manager = tensorheap::policy::Manager::new(100);
    /// let weights = tensorheap::tensor::Tensor::<u8>::zeros(&[60]);
    /// weights.charge_to(manager.budget())?;
    /// assert_eq!(manager.stats().live_bytes, 60);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// The figures now.
    ///
    /// ```
    /// assert_eq!(tensorheap::policy::Manager::new(100).stats().peak_bytes, 0);
    /// ```
    #[doc(alias = "get_memory_stats")]
    pub fn stats(&self) -> ManagerStats {
        let (budget, pool, checkpoints) = (self.budget.stats(), self.pool.stats(), self.checkpoints.stats());
        let (lazy_bytes, aggregator_bytes) = (self.lazy_values.bytes(), self.accumulators.held_bytes());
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
