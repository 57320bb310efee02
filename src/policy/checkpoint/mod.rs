//! Named tensors under a byte budget, recomputed after they were evicted.

mod recipe;
mod store;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use recipe::Run;
use recipe::{Recipe, seed};
use store::{Figures, Handle, Lease, Store};

use super::{contain, ratio, require_measure};
use crate::Result;
use crate::arena::{Budget, Reclaim};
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
pub struct Checkpointer<M: Memory = DefaultMemory>(Arc<Shared<M>>);

struct Shared<M: Memory> {
    /// Every value in it is charged to `budget`.
    store: Store<AnyTensor<M>, Arc<Recipe<M>>>,
    budget: Budget,
    recipes: AtomicU64,
}

/// A checkpointer's figures.
///
/// ```
/// # use tensorheap::{policy::Checkpointer, tensor::Tensor};
/// let checkpoints = Checkpointer::new(100);
/// checkpoints.store("a", Tensor::<u8>::zeros(&[60]), 1.0)?;
/// checkpoints.store("b", Tensor::<u8>::zeros(&[70]), 1.0)?;
/// assert_eq!((checkpoints.stats().resident_bytes, checkpoints.stats().evictions), (70, 1));
/// # Ok::<(), tensorheap::Error>(())
/// ```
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
    ///
    /// ```
    /// assert_eq!(tensorheap::policy::Checkpointer::new(0).stats().utilization(), 0.0);
    /// ```
    #[doc(alias = "utilisation")]
    pub fn utilization(&self) -> f64 {
        ratio(self.resident_bytes as f64, self.limit_bytes as f64)
    }
}

impl Checkpointer {
    /// A checkpointer for tensors in the default memory, with a budget of its own.
    ///
    /// ```
    /// assert_eq!(tensorheap::policy::Checkpointer::new(1 << 20).stats().limit_bytes, 1 << 20);
    /// ```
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
        let shared = Arc::new(Shared { store: Store::new(), budget, recipes: AtomicU64::new(0) });
        shared.budget.register(&shared);
        Self(shared)
    }
}

impl<M: Memory + Clone> Checkpointer<M> {
    /// Stores a tensor with no recipe, in place of any of that name. `cost` is what making it again would
    /// cost the caller. It can be evicted, and is then lost, but not while it is the input of a recipe.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if `cost` is negative or not finite;
    /// [`OutOfMemory`](crate::Error::OutOfMemory). A value too large for the budget evicts nothing. Where
    /// the old value has to make way for the new, it stays evicted if another thread takes that room first.
    ///
    /// ```
    /// # use tensorheap::{policy::Checkpointer, tensor::Tensor};
    /// let checkpoints = Checkpointer::new(100);
    /// checkpoints.store("small", Tensor::<u8>::zeros(&[100]), 1.0)?;
    /// assert!(checkpoints.store("large", Tensor::<u8>::zeros(&[101]), 1.0).is_err());
    /// assert!(checkpoints.contains("small"));
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    #[doc(alias = "store_checkpoint")]
    pub fn store(&self, name: &str, tensor: impl Into<AnyTensor<M>>, cost: f64) -> Result<()> {
        self.admit(name, tensor.into(), require_measure("cost", cost)?, None)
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
        let inputs = self.acquire(inputs)?;
        let body = Box::new(move |run: &Run<'_, M>| recipe(run).map(AnyTensor::from));
        let recipe = Arc::new(Recipe { body, seed: seed(self.0.recipes.fetch_add(1, Relaxed)) });
        let value = recipe.run(&inputs.values, false)?;
        self.admit(name, value.clone(), cost, Some((recipe, &inputs)))?;
        value.downcast()
    }

    /// The value of `name`, recomputed if need be. It shares the stored tensor's storage, so it is read-only,
    /// and keeps the value from being evicted until it is dropped.
    ///
    /// # Errors
    /// [`NotFound`](crate::Error::NotFound); [`Evicted`](crate::Error::Evicted) if it is lost;
    /// [`InvalidArgument`](crate::Error::InvalidArgument) if it holds another type; whatever recomputing it
    /// fails with, after which it can be asked for again.
    ///
    /// ```
    /// let checkpoints = tensorheap::policy::Checkpointer::new(1024);
    /// assert!(matches!(checkpoints.get::<f32>("x"), Err(tensorheap::Error::NotFound(_))));
    /// ```
    #[doc(alias = "get_checkpoint")]
    pub fn get<T: Element>(&self, name: &str) -> Result<Tensor<T, M>> {
        self.acquire(&[name])?.values.swap_remove(0).downcast()
    }

    /// Makes the value of `name` resident, and keeps it, and any that replaces it, from being evicted.
    ///
    /// # Errors
    /// As for [`Self::get`].
    ///
    /// ```
    /// # use tensorheap::{policy::Checkpointer, tensor::Tensor};
    /// let checkpoints = Checkpointer::new(100);
    /// checkpoints.store("a", Tensor::<u8>::zeros(&[60]), 1.0)?;
    /// checkpoints.pin("a")?;
    /// assert!(checkpoints.store("b", Tensor::<u8>::zeros(&[60]), 1.0).is_err());
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn pin(&self, name: &str) -> Result<()> {
        loop {
            let _resident = self.acquire(&[name])?;
            // This fails only if another thread has removed or replaced the value since.
            if self.0.store.set_pinned(name, true).is_some() {
                return Ok(());
            }
        }
    }

    /// Ends a pin, and tells whether there was one.
    ///
    /// ```
    /// assert!(!tensorheap::policy::Checkpointer::new(100).unpin("a"));
    /// ```
    pub fn unpin(&self, name: &str) -> bool {
        self.0.store.set_pinned(name, false) == Some(true)
    }

    /// Whether `name` can be had: it is resident, or has a recipe.
    ///
    /// ```
    /// assert!(!tensorheap::policy::Checkpointer::new(100).contains("a"));
    /// ```
    #[doc(alias = "has_checkpoint")]
    pub fn contains(&self, name: &str) -> bool {
        self.0.store.residence(name).is_some()
    }

    /// Whether `name` can be had without recomputing it.
    ///
    /// ```
    /// assert!(!tensorheap::policy::Checkpointer::new(100).is_resident("a"));
    /// ```
    pub fn is_resident(&self, name: &str) -> bool {
        self.0.store.residence(name) == Some(true)
    }

    /// Removes a name, pinned or not, and tells whether it was there. The value is freed at once, but its
    /// recipe stays while others need it. An input with no recipe has to stay itself, until they are gone.
    ///
    /// ```
    /// # use tensorheap::{policy::Checkpointer, tensor::Tensor};
    /// let checkpoints = Checkpointer::new(100);
    /// checkpoints.store("a", Tensor::<u8>::zeros(&[60]), 1.0)?;
    /// assert!(checkpoints.remove("a"));
    /// assert_eq!(checkpoints.stats().resident_bytes, 0);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn remove(&self, name: &str) -> bool {
        self.0.store.remove(name)
    }

    /// Removes every name. The counters go on.
    ///
    /// ```
    /// # use tensorheap::{policy::Checkpointer, tensor::Tensor};
    /// let checkpoints = Checkpointer::new(100);
    /// checkpoints.store("a", Tensor::<u8>::zeros(&[60]), 1.0)?;
    /// checkpoints.clear();
    /// assert_eq!(checkpoints.stats().checkpoints, 0);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn clear(&self) {
        self.0.store.clear();
    }

    /// The figures now.
    ///
    /// ```
    /// assert_eq!(tensorheap::policy::Checkpointer::new(100).stats().recompute_cost, 0.0);
    /// ```
    #[doc(alias = "get_stats")]
    pub fn stats(&self) -> CheckpointStats {
        let Figures { names, bytes, evictions, recomputations, recompute_cost } = self.0.store.figures();
        CheckpointStats {
            checkpoints: names,
            resident_bytes: bytes,
            limit_bytes: self.0.budget.limit_bytes(),
            evictions,
            recomputations,
            recompute_cost,
        }
    }

    fn acquire(&self, names: &[&str]) -> Result<Inputs<'_, M>> {
        self.0.store.acquire(names, |recipe, inputs| {
            contain(|| {
                let value = recipe.run(inputs, true)?;
                value.charge_to(&self.0.budget).map(|()| value)
            })
        })
    }

    fn admit(
        &self,
        name: &str,
        value: AnyTensor<M>,
        cost: f64,
        recipe: Option<(Arc<Recipe<M>>, &Inputs<'_, M>)>,
    ) -> Result<()> {
        let Shared { store, budget, .. } = &*self.0;
        if !value.storage().charge_if_free(budget) {
            let (room, bytes) = (store.room_for(name), value.storage_bytes());
            let added_bytes = bytes.saturating_sub(room.replaced_bytes);
            let can_never_fit =
                room.stuck_bytes.saturating_add(added_bytes).max(bytes) > budget.limit_bytes();
            if can_never_fit && let Some(error) = budget.shortage(bytes) {
                return Err(error);
            }
            if room.replaced_bytes > 0 {
                // The old value goes only once the rest is secured, and no other goes in its stead.
                let _rest = budget.charge(added_bytes)?;
                room.vacate(name);
            }
            value.charge_to(budget)?;
        }
        store.insert(name, value, cost, recipe);
        Ok(())
    }
}

type Inputs<'a, M> = Lease<'a, AnyTensor<M>, Arc<Recipe<M>>>;

impl<M: Memory + Clone> Handle for AnyTensor<M> {
    fn identity(&self) -> u64 {
        self.storage().identity()
    }

    fn bytes(&self) -> usize {
        self.storage_bytes()
    }

    fn owners(&self) -> usize {
        self.storage().owners()
    }
}

impl<M: Memory + Clone + Send + Sync> Reclaim for Shared<M> {
    fn name(&self) -> &str {
        "the checkpointer"
    }

    fn held_bytes(&self) -> usize {
        self.store.figures().bytes
    }

    fn restore_cost(&self) -> Option<f64> {
        self.store.restore_cost()
    }

    fn reclaim(&self, _wanted_bytes: usize) -> usize {
        self.store.evict().unwrap_or(0)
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
