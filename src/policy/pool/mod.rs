//! Reusing tensors' storage.

mod options;
mod shelf;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use smallvec::SmallVec;

pub use options::{PoolOptions, PoolStats};
use shelf::Shelf;

use super::{discard, tally};
use crate::arena::{Budget, Charge, Holder};
use crate::sync::Lock;
use crate::tensor::{
    AnyTensor, DefaultMemory, Device, Element, Memory, Parked, STORAGE_OVERHEAD, Storage, Tensor, checked_len,
};
use crate::{Error, Result};

/// What an idle storage costs beside its bytes, with its places in tables that may be half empty.
const ENTRY_BYTES: usize = STORAGE_OVERHEAD + 256;

/// Keeps the storage of returned tensors for the next request of the same size, whatever its shape and
/// dtype. Once it is warm, it calls no allocator.
///
/// A pool serves one memory, and so one device. Clones are handles to the same pool, for any thread.
///
/// ```
/// let pool = tensorheap::policy::Pool::new();
/// drop(pool.zeros::<f32>(&[8, 8])?);
/// let same_storage = pool.zeros::<i64>(&[32])?;
/// assert_eq!(pool.stats().hits, 1);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[doc(alias = "TensorPool", alias = "GradientMemoryPool")]
pub struct Pool<M: Memory = DefaultMemory>(Arc<Depot<M>>);

struct Depot<M: Memory> {
    /// Unshared, initialised, of `memory`, and counted by our budgets and no others.
    shelf: Lock<Shelf<(Parked<M>, Option<Charge>)>>,
    memory: M,
    memory_budgets: SmallVec<[Budget; 1]>,
    options: PoolOptions,
    /// The mark of the storage that it has allocated or adopted.
    number: usize,
}

impl Pool {
    /// A pool in the default memory, with the default options.
    pub fn new() -> Self {
        Self::with_options(PoolOptions::new())
    }

    /// A pool in the default memory.
    pub fn with_options(options: PoolOptions) -> Self {
        Self::with_options_in(options, DefaultMemory::default())
    }
}

impl Default for Pool {
    fn default() -> Self {
        Self::new()
    }
}

impl<M: Memory + Send + Sync + 'static> Pool<M> {
    /// A pool in `memory`, such as a device's, with the default options.
    pub fn new_in(memory: M) -> Self {
        Self::with_options_in(PoolOptions::new(), memory)
    }

    /// A pool in `memory`.
    pub fn with_options_in(options: PoolOptions, memory: M) -> Self {
        static POOLS: AtomicUsize = AtomicUsize::new(1);
        let (shelf, memory_budgets) = (Lock::new(Shelf::new()), Storage::budgets_of(&memory));
        let number = POOLS.fetch_add(1, Relaxed);
        let shared = Arc::new(Depot { shelf, memory, memory_budgets, options, number });
        shared.budgets().for_each(|budget| budget.enrol(&shared));
        Self(shared)
    }
}

impl<M: Memory + Clone> Pool<M> {
    /// A contiguous tensor of zeros.
    ///
    /// # Errors
    /// [`Error::Shape`] if the shape overflows; [`Error::OutOfMemory`], or the device's error.
    #[doc(alias = "get_tensor")]
    pub fn zeros<T: Element>(&self, shape: &[usize]) -> Result<Pooled<T, M>> {
        self.request(shape, true)
    }

    /// A contiguous tensor to be filled. It is not zeroed, so it may hold what an earlier user of this pool
    /// left in it.
    ///
    /// # Errors
    /// As for [`Self::zeros`].
    pub fn get<T: Element>(&self, shape: &[usize]) -> Result<Pooled<T, M>> {
        self.request(shape, false)
    }

    fn request<T: Element>(&self, shape: &[usize], zeroed: bool) -> Result<Pooled<T, M>> {
        let bytes = checked_len(shape)? * size_of::<T>();
        let idle = self.0.shelf.lock().take(bytes);
        let tensor = match idle {
            Some((parked, _)) => Tensor::from_storage(parked.into_storage(), shape, zeroed)?,
            None => Tensor::from_storage(self.allocate(bytes)?, shape, false)?,
        };
        Ok(Pooled { tensor: Some(tensor), pool: self.clone() })
    }

    #[cold]
    fn allocate(&self, bytes: usize) -> Result<Storage<M>> {
        // One request for both where it can be, so that nothing is lost to the first before the second refuses.
        let innermost = |own| self.0.memory_budgets.iter().find(|inner| inner.is_within(own)).unwrap_or(own);
        let budget = self.0.options.budget.as_ref().map(innermost).cloned();
        let allocate = || Storage::zeroed(bytes, self.0.memory.clone(), budget.as_slice());
        // A budget asks for idle storage by itself, but a full device or heap does not.
        let may_fit = |limit: Option<usize>| limit.is_none_or(|limit| bytes <= limit);
        let storage = match allocate() {
            Err(Error::OutOfMemory(report)) if may_fit(report.limit) && self.clear() > 0 => allocate(),
            outcome => outcome,
        }?;
        storage.marks().origin.store(self.0.number, Relaxed);
        Ok(storage)
    }
}

impl<M: Memory> Pool<M> {
    /// Returns a tensor, from this pool or not, and tells whether its storage was kept.
    ///
    /// It is just dropped if another owner shares its storage, if that is not known to be of this pool's memory, stream
    /// and budgets, or if a limit rules it out. Charges to any other budget end.
    ///
    /// ```
    /// let pool = tensorheap::policy::Pool::new();
    /// assert!(pool.put(pool.zeros::<f32>(&[4])?));
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    ///
    /// A tensor cannot be returned twice, or used afterwards:
    ///
    /// ```compile_fail,E0382
    /// let pool = tensorheap::policy::Pool::new();
    /// let tensor = pool.zeros::<f32>(&[4]).unwrap();
    /// pool.put(tensor);
    /// pool.put(tensor);
    /// ```
    #[doc(alias = "return_tensor")]
    pub fn put(&self, tensor: impl Into<AnyTensor<M>>) -> bool {
        let Ok(storage) = tensor.into().into_storage() else { return false };
        let (Depot { shelf, options, .. }, bytes) = (&*self.0, storage.bytes());
        let is_wanted = (1..=options.max_tensor_bytes).contains(&bytes) && options.max_per_size > 0;
        if !(is_wanted && self.0.adopt(&storage)) {
            return false;
        }
        let (mut shelf, mut displaced) = (shelf.lock(), Vec::new());
        let overhead = tally::overhead(shelf.total.pooled_tensors * ENTRY_BYTES, ENTRY_BYTES);
        let Some(room) = options.max_bytes.checked_sub(bytes + overhead) else { return false };
        let payer = self.0.budgets().next().filter(|_| overhead > 0);
        let charge = payer.and_then(|budget| budget.charge_if_free(overhead));
        // Under the lock, so that a request which finds it charged also finds it on the shelf.
        let is_covered = || options.budget.iter().all(|budget| storage.account().cover_if_free(budget));
        if payer.is_some() != charge.is_some() || !is_covered() {
            return false;
        }
        if shelf.size(bytes).stats.pooled_tensors >= options.max_per_size {
            displaced.extend(shelf.pop_coldest(Some(bytes)));
        }
        while shelf.total.pooled_bytes + shelf.overhead > room {
            displaced.extend(shelf.pop_coldest(None));
        }
        shelf.put((Parked::new(storage), charge), bytes, overhead);
        if !displaced.is_empty() {
            discard(shelf, displaced, self.0.budgets());
        }
        true
    }

    /// Frees the coldest storage until at most the share `keep` of the idle bytes is left, and returns how
    /// many bytes that freed.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] unless `keep` is between 0 and 1.
    #[doc(alias = "clear_pool")]
    pub fn trim(&self, keep: f64) -> Result<usize> {
        if !(0.0..=1.0).contains(&keep) {
            return Err(Error::InvalidArgument(format!("the share to keep must be 0 to 1, found {keep}")));
        }
        let idle = self.stats().pooled_bytes;
        // To the nearest byte, as 0.29 x 100 is just under 29.
        Ok(self.0.release(idle.saturating_sub((idle as f64 * keep).round() as usize)))
    }

    /// Frees all idle storage, and returns its bytes. Tensors in use and statistics are not affected.
    #[doc(alias = "clear_all")]
    pub fn clear(&self) -> usize {
        self.0.release(usize::MAX)
    }

    /// Where its tensors are.
    pub fn device(&self) -> Device {
        self.0.memory.device()
    }

    /// The figures now.
    #[doc(alias = "get_stats")]
    pub fn stats(&self) -> PoolStats {
        self.0.shelf.lock().total
    }

    /// The figures for each storage size, in bytes. Once there are thousands of sizes with nothing pooled,
    /// those are forgotten here, though not in the totals.
    pub fn stats_by_size(&self) -> BTreeMap<usize, PoolStats> {
        self.0.shelf.lock().sizes.iter().map(|(&bytes, size)| (bytes, size.stats)).collect()
    }
}

impl<M: Memory> Depot<M> {
    fn budgets(&self) -> impl Iterator<Item = &Budget> {
        self.options.budget.iter().chain(&self.memory_budgets)
    }

    /// Makes unshared storage this pool's own, if it is of its memory, and ends its charges to other budgets.
    fn adopt(&self, storage: &Storage<M>) -> bool {
        if storage.marks().origin.load(Relaxed) != self.number {
            let (theirs, ours) = (storage.account().signers(), &self.memory_budgets);
            let is_alike = theirs.len() == ours.len() && ours.iter().all(|a| theirs.iter().any(|b| a.is(b)));
            if !(is_alike && self.memory.is_same(storage.memory())) {
                return false;
            }
            storage.marks().origin.store(self.number, Relaxed);
        }
        storage.account().leave_all_but(self.options.budget.as_ref());
        true
    }

    fn release(&self, wanted_bytes: usize) -> usize {
        let (mut shelf, mut coldest, mut released) = (self.shelf.lock(), Vec::new(), 0);
        while released < wanted_bytes
            && let Some(idle) = shelf.pop_coldest(None)
        {
            released += idle.0.bytes();
            coldest.push(idle);
        }
        discard(shelf, coldest, self.budgets());
        released
    }
}

impl<M: Memory + Send + Sync> Holder for Depot<M> {
    fn name(&self) -> &str {
        "the pool"
    }

    fn held_bytes(&self) -> usize {
        self.shelf.lock().total.pooled_bytes
    }

    fn cost(&self) -> Option<f64> {
        (self.held_bytes() > 0).then_some(0.0)
    }

    fn give(&self, wanted_bytes: usize) -> Option<usize> {
        (self.release(wanted_bytes) > 0).then(|| self.shelf.lock().total.pooled_tensors)
    }
}

impl<M: Memory> Clone for Pool<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Memory> fmt::Debug for Pool<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.device()).field(&self.stats()).finish()
    }
}

/// A [`Tensor`] that returns to its [`Pool`] when it is dropped, unless a view of it is still alive then.
///
/// ```
/// let pool = tensorheap::policy::Pool::new();
/// let tensor = pool.zeros::<f32>(&[2, 3])?;
/// assert_eq!(tensor.shape(), [2, 3]);
/// drop(tensor);
/// assert_eq!(pool.stats().pooled_tensors, 1);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub struct Pooled<T: Element, M: Memory = DefaultMemory> {
    /// `None` only on the way out.
    tensor: Option<Tensor<T, M>>,
    pool: Pool<M>,
}

impl<T: Element, M: Memory> Pooled<T, M> {
    /// Keeps the tensor for good. It counts against the pool's budget until it is freed.
    #[must_use = "dropping the result frees the storage instead of pooling it"]
    pub fn keep(mut self) -> Tensor<T, M> {
        self.tensor.take().expect("it is taken once")
    }
}

impl<T: Element, M: Memory> Deref for Pooled<T, M> {
    type Target = Tensor<T, M>;

    fn deref(&self) -> &Tensor<T, M> {
        self.tensor.as_ref().expect("it is there until the end")
    }
}

impl<T: Element, M: Memory> DerefMut for Pooled<T, M> {
    fn deref_mut(&mut self) -> &mut Tensor<T, M> {
        self.tensor.as_mut().expect("it is there until the end")
    }
}

impl<T: Element, M: Memory> Drop for Pooled<T, M> {
    fn drop(&mut self) {
        if let Some(tensor) = self.tensor.take() {
            self.pool.put(tensor);
        }
    }
}

impl<T: Element, M: Memory> From<Pooled<T, M>> for AnyTensor<M> {
    fn from(pooled: Pooled<T, M>) -> Self {
        pooled.keep().into()
    }
}

impl<T: Element, M: Memory> fmt::Debug for Pooled<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pooled").field(&**self).finish()
    }
}
