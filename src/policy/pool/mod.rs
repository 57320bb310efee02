//! Reusing tensors' storage.

mod options;
mod shelf;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

pub use options::{PoolOptions, PoolStats};
use shelf::{Counts, Shelf};

use crate::arena::{Budget, Reclaim};
use crate::tensor::{AnyTensor, DefaultMemory, Device, Element, Memory, Storage, Tensor, checked_len};
use crate::{Error, Result};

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
pub struct Pool<M: Memory = DefaultMemory>(Arc<Shared<M>>);

struct Shared<M: Memory> {
    /// Unshared, initialised, on `memory`'s device, and charged to `budget`.
    shelf: Shelf<Storage<M>>,
    memory: M,
    budget: Option<Budget>,
    max_tensor_bytes: usize,
}

impl Pool {
    /// A pool in the default memory, with the default options.
    ///
    /// ```
    /// assert_eq!(tensorheap::policy::Pool::new().stats().operations(), 0);
    /// ```
    pub fn new() -> Self {
        Self::with_options(PoolOptions::new())
    }

    /// A pool in the default memory.
    ///
    /// ```
    /// # use tensorheap::policy::{Pool, PoolOptions};
    /// let pool = Pool::with_options(PoolOptions::new().max_per_size(50));
    /// ```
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
    ///
    /// ```
    /// # use tensorheap::{allocator_api2::alloc::Global, policy::Pool};
    /// let pool = Pool::new_in(Global);
    /// assert_eq!(pool.zeros::<u8>(&[2])?.as_slice()?, [0, 0]);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn new_in(memory: M) -> Self {
        Self::with_options_in(PoolOptions::new(), memory)
    }

    /// A pool in `memory`.
    ///
    /// ```
    /// # use tensorheap::{allocator_api2::alloc::Global, policy::{Pool, PoolOptions}};
    /// let pool = Pool::with_options_in(PoolOptions::new().max_per_size(50), Global);
    /// ```
    pub fn with_options_in(options: PoolOptions, memory: M) -> Self {
        let PoolOptions { max_bytes, max_per_size, max_tensor_bytes, budget } = options;
        let shelf = Shelf::new(max_bytes, max_per_size);
        let shared = Arc::new(Shared { shelf, memory, budget, max_tensor_bytes });
        // A memory that is budgeted by itself can take idle storage back too.
        shared.budget.iter().chain(&shared.memory.budgets()).for_each(|budget| budget.register(&shared));
        Self(shared)
    }
}

impl<M: Memory + Clone> Pool<M> {
    /// A contiguous tensor of zeros.
    ///
    /// # Errors
    /// [`Error::Shape`] if the shape overflows; [`Error::OutOfMemory`], or the device's error.
    ///
    /// ```
    /// let pool = tensorheap::policy::Pool::new();
    /// pool.zeros::<f32>(&[2])?.fill(7.0)?;
    /// assert_eq!(pool.zeros::<f32>(&[2])?.as_slice()?, [0.0, 0.0]);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    #[doc(alias = "get_tensor")]
    pub fn zeros<T: Element>(&self, shape: &[usize]) -> Result<Pooled<T, M>> {
        self.request(shape, true)
    }

    /// A contiguous tensor to be filled. It is not zeroed, so it may hold what an earlier user of this pool
    /// left in it.
    ///
    /// # Errors
    /// As for [`Self::zeros`].
    ///
    /// ```
    /// let mut ones = tensorheap::policy::Pool::new().get::<f32>(&[2])?;
    /// ones.fill(1.0)?;
    /// assert_eq!(ones.sum(), 2.0);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn get<T: Element>(&self, shape: &[usize]) -> Result<Pooled<T, M>> {
        self.request(shape, false)
    }

    fn request<T: Element>(&self, shape: &[usize], zeroed: bool) -> Result<Pooled<T, M>> {
        let bytes = checked_len(shape)? * size_of::<T>();
        let tensor = match self.0.shelf.take(bytes) {
            Some(storage) => Tensor::from_storage(storage, shape, zeroed)?,
            None => Tensor::from_storage(self.allocate(bytes)?, shape, false)?,
        };
        Ok(Pooled { tensor: Some(tensor), pool: self.clone() })
    }

    #[cold]
    fn allocate(&self, bytes: usize) -> Result<Storage<M>> {
        let allocate = || Storage::zeroed(bytes, self.0.memory.clone(), self.0.budget.as_ref());
        match allocate() {
            // A budget asks for idle storage by itself, but a full device or heap does not.
            Err(Error::OutOfMemory(report))
                if report.limit.is_none_or(|limit| bytes <= limit) && self.clear() > 0 =>
            {
                allocate()
            }
            outcome => outcome,
        }
    }
}

impl<M: Memory> Pool<M> {
    /// Returns a tensor, from this pool or not, and tells whether its storage was kept.
    ///
    /// It is just dropped if another owner shares its storage, if it is on another device or came from a
    /// `Vec` or a file, or if a limit rules it out.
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
        let (shared, bytes) = (&*self.0, storage.bytes());
        (1..=shared.max_tensor_bytes).contains(&bytes)
            && storage.memory().device() == self.device()
            && shared.budget.as_ref().is_none_or(|budget| storage.charge_if_free(budget))
            && shared.shelf.put(storage, bytes)
    }

    /// Frees the coldest storage until at most the share `keep` of the idle bytes is left, and returns how
    /// many bytes that freed.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] unless `keep` is between 0 and 1.
    ///
    /// ```
    /// let pool = tensorheap::policy::Pool::new();
    /// drop([pool.get::<u8>(&[8])?, pool.get::<u8>(&[8])?]);
    /// assert_eq!(pool.trim(0.5)?, 8);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    #[doc(alias = "clear_pool")]
    pub fn trim(&self, keep: f64) -> Result<usize> {
        if !(0.0..=1.0).contains(&keep) {
            return Err(Error::InvalidArgument(format!(
                "the share to keep must be from 0 to 1, found {keep}"
            )));
        }
        let idle = self.0.shelf.bytes();
        // To the nearest byte, as 0.29 x 100 is just under 29.
        Ok(self.0.release(idle.saturating_sub((idle as f64 * keep).round() as usize)))
    }

    /// Frees all idle storage, and returns its bytes. Tensors in use and statistics are not affected.
    ///
    /// ```
    /// let pool = tensorheap::policy::Pool::new();
    /// drop(pool.get::<u8>(&[8]));
    /// assert_eq!(pool.clear(), 8);
    /// ```
    #[doc(alias = "clear_all")]
    pub fn clear(&self) -> usize {
        self.0.release(self.0.shelf.bytes())
    }

    /// Where its tensors are.
    ///
    /// ```
    /// assert_eq!(tensorheap::policy::Pool::new().device(), tensorheap::tensor::Device::Host);
    /// ```
    pub fn device(&self) -> Device {
        self.0.memory.device()
    }

    /// The figures now.
    ///
    /// ```
    /// assert_eq!(tensorheap::policy::Pool::new().stats().hit_ratio(), 0.0);
    /// ```
    #[doc(alias = "get_stats")]
    pub fn stats(&self) -> PoolStats {
        let (counts, bytes) = self.0.shelf.totals();
        stats(counts, bytes)
    }

    /// The figures for each storage size, in bytes. Once there are thousands of sizes with nothing pooled,
    /// those are forgotten here, though not in the totals.
    ///
    /// ```
    /// let pool = tensorheap::policy::Pool::new();
    /// drop(pool.get::<f32>(&[4]));
    /// assert_eq!(pool.stats_by_size()[&16].pooled_tensors, 1);
    /// ```
    pub fn stats_by_size(&self) -> BTreeMap<usize, PoolStats> {
        let sizes = self.0.shelf.by_size().into_iter();
        sizes.map(|(bytes, counts)| (bytes, stats(counts, bytes * counts.items))).collect()
    }
}

fn stats(Counts { hits, misses, returns, items }: Counts, pooled_bytes: usize) -> PoolStats {
    PoolStats { hits, misses, returns, pooled_tensors: items, pooled_bytes }
}

impl<M: Memory> Shared<M> {
    fn release(&self, wanted_bytes: usize) -> usize {
        let mut released = 0;
        while released < wanted_bytes
            && let Some(bytes) = self.shelf.drop_coldest()
        {
            released += bytes;
        }
        released
    }
}

impl<M: Memory + Send + Sync> Reclaim for Shared<M> {
    fn name(&self) -> &str {
        "the pool"
    }

    fn held_bytes(&self) -> usize {
        self.shelf.bytes()
    }

    fn restore_cost(&self) -> Option<f64> {
        (self.held_bytes() > 0).then_some(0.0)
    }

    fn reclaim(&self, wanted_bytes: usize) -> usize {
        self.release(wanted_bytes)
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
    ///
    /// ```
    /// let pool = tensorheap::policy::Pool::new();
    /// drop(pool.zeros::<f32>(&[4])?.keep());
    /// assert_eq!(pool.stats().pooled_tensors, 0);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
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
