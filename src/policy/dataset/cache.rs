//! The cache as its user sees it.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use super::super::discard;
use super::preload::Preloader;
use super::shared::Shared;
use super::source::AnySource;
use super::{DatasetOptions, DatasetStats, Id, Prefetch, Preload, Sample, Source};
use crate::Result;

/// Samples `V` by id `K`, loaded on first use and kept within a limit in bytes.
///
/// Share it between threads by reference or in an [`Arc`]. Dropping it ends its threads, after the
/// loads that they have begun. Dropped by a loader, a lazy value's recipe or a reclaimer, it does not wait.
///
/// ```
/// use tensorheap::policy::dataset::DatasetCache;
/// use tensorheap::tensor::Tensor;
///
/// // 100 samples of 1 KiB, and room for 25.
/// let cache = DatasetCache::from_fn(0..100, 25 << 10, |&id: &u32| Tensor::try_full(&[256], id as f32));
/// for _epoch in 0..3 {
///     for (_id, sample) in cache.prefetch(0..100) {
///         assert_eq!(sample?.len(), 256);
///     }
/// }
/// assert_eq!(cache.stats().hits, 2 * 25);
/// # Ok::<(), tensorheap::Error>(())
/// ```
///
/// A cached sample cannot be changed:
///
/// ```compile_fail,E0596
/// # use tensorheap::policy::dataset::DatasetCache;
/// let cache = DatasetCache::from_fn(0..10, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
/// cache.get(&3).unwrap().fill(0);
/// ```
#[doc(alias = "TensorCacheMixin")]
pub struct DatasetCache<K, V> {
    preloader: Preloader<K>,
    shared: Arc<Shared<K, V>>,
}

impl<K: Id, V: Sample> DatasetCache<K, V> {
    /// A cache of at most `max_bytes` over `source`. [`DatasetOptions`] has the other settings.
    pub fn new(source: impl Source<Id = K, Sample = V>, max_bytes: usize) -> Self {
        DatasetOptions::new().max_bytes(max_bytes).build(source)
    }

    /// A cache of at most `max_bytes` over a closure. `ids` are those that a preload goes through.
    pub fn from_fn(
        ids: impl IntoIterator<Item = K>,
        max_bytes: usize,
        load: impl Fn(&K) -> Result<V> + Send + Sync + 'static,
    ) -> Self {
        DatasetOptions::new().max_bytes(max_bytes).build_fn(ids, load)
    }

    pub(super) fn with_options(source: Box<dyn AnySource<K, V>>, options: DatasetOptions) -> Self {
        let preload = options.preload;
        let cache = Self { preloader: Preloader(Default::default()), shared: Shared::new(source, options) };
        if preload {
            cache.preload();
        }
        cache
    }

    /// The sample, from the cache or else from the source. A hit copies nothing, and threads that
    /// miss on one id at once share one load.
    ///
    /// # Errors
    ///
    /// The loader's error, or [`Error::Panicked`] if it panicked; the next call tries again.
    /// [`Error::Cycle`] if the load waits for the caller, by whatever way.
    ///
    /// [`Error::Panicked`]: crate::Error::Panicked
    /// [`Error::Cycle`]: crate::Error::Cycle
    #[inline]
    #[doc(alias = "get_or_load")]
    pub fn get<Q: Hash + Eq + ToOwned<Owned = K> + ?Sized>(&self, id: &Q) -> Result<Arc<V>>
    where
        K: Borrow<Q>,
    {
        self.shared.hit(id).map_or_else(|| self.shared.miss(&id.to_owned()), Ok)
    }

    /// The sample if it is cached. Never loads, and counts neither as a read nor as a use.
    pub fn peek<Q: Hash + Eq + ?Sized>(&self, id: &Q) -> Option<Arc<V>>
    where
        K: Borrow<Q>,
    {
        self.shared.state.read().store.entries.get(id).map(|entry| entry.sample.clone())
    }

    /// Forgets a sample, and says whether it was cached. A load of it that is under way will not be
    /// kept, so a later read sees the source as it is now.
    pub fn invalidate<Q: Hash + Eq + ?Sized>(&self, id: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        let mut state = self.shared.state.lock();
        let (load, removed) = (state.loads.remove(id), state.store.remove(id));
        let was_cached = removed.is_some();
        discard(state, (load, removed), &self.shared.options.budget);
        was_cached
    }

    /// [Invalidates](Self::invalidate) every sample. A preload that is running goes on from where it is.
    pub fn clear(&self) {
        self.shared.clear();
    }

    /// Starts to load the source's ids in the background, until they or the budget run out. It never
    /// evicts. If a preload is running already, this is its handle.
    pub fn preload(&self) -> Preload<K> {
        self.preloader.start(&self.shared, self.source_len())
    }

    /// The handle of the latest preload, running or not, such as one that began at construction.
    pub fn last_preload(&self) -> Option<Preload<K>> {
        self.preloader.latest()
    }

    /// Reads `ids` in their order, loading a bounded window ahead in parallel. Each comes with what
    /// [`get`](Self::get) would give for it, so an error stops nothing.
    ///
    /// ```
    /// # use tensorheap::policy::dataset::DatasetCache;
    /// let cache = DatasetCache::from_fn(0..10, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
    /// let endless = (0..10).cycle();
    /// assert!(cache.prefetch(endless).map(|(id, _)| id).skip(9).take(2).eq([9, 0]));
    /// ```
    pub fn prefetch<I: IntoIterator<Item = K>>(&self, ids: I) -> Prefetch<'_, K, V, I::IntoIter> {
        Prefetch::new(&self.shared, ids.into_iter())
    }

    /// The source's ids, for an epoch to shuffle.
    pub fn ids(&self) -> impl Iterator<Item = K> + Send {
        self.shared.source.ids()
    }

    /// How many ids the source has. [`stats`](Self::stats) says how many are cached.
    pub fn source_len(&self) -> usize {
        self.shared.source.len()
    }

    /// The dataset's [name](DatasetOptions::name).
    pub fn name(&self) -> &str {
        &self.shared.options.name
    }

    /// The figures now.
    pub fn stats(&self) -> DatasetStats {
        self.shared.stats()
    }
}

impl<K, V> Drop for DatasetCache<K, V> {
    fn drop(&mut self) {
        self.preloader.stop();
        // Threads that were not waited for, or that `fork` left behind, must not keep the samples.
        self.shared.clear();
    }
}

impl<K: Id, V: Sample> fmt::Debug for DatasetCache<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DatasetCache").field("name", &self.name()).field("stats", &self.stats()).finish()
    }
}
