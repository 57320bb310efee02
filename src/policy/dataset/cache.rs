//! The cache as its user sees it.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;

use super::preload::Preloader;
use super::shared::Shared;
use super::source::AnySource;
use super::{DatasetOptions, DatasetStats, Id, Prefetch, Preload, Sample, Source};
use crate::Result;
use crate::sync::{Arc, Mutex, lock};

/// Samples `V` by id `K`, loaded on first use and kept within a limit in bytes.
///
/// Share it between threads by reference or in an [`Arc`]. Dropping it ends its threads, after the
/// loads that they have begun. Dropped by its own loader or by a budget's reclaimer, it does not wait.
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
    preloader: Mutex<Preloader<K>>,
    shared: Arc<Shared<K, V>>,
}

impl<K: Id, V: Sample> DatasetCache<K, V> {
    /// A cache of at most `max_bytes` over `source`. [`DatasetOptions`] has the other settings.
    ///
    /// ```
    /// # use tensorheap::policy::dataset::{DatasetCache, Source};
    /// fn in_one_gib<S: Source>(source: S) -> DatasetCache<S::Id, S::Sample> {
    ///     DatasetCache::new(source, 1 << 30)
    /// }
    /// ```
    pub fn new(source: impl Source<Id = K, Sample = V>, max_bytes: usize) -> Self {
        DatasetOptions::new().max_bytes(max_bytes).build(source)
    }

    /// A cache of at most `max_bytes` over a closure. `ids` are those that a preload goes through.
    ///
    /// ```
    /// # use tensorheap::policy::dataset::DatasetCache;
    /// let cache = DatasetCache::from_fn(0..10, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
    /// assert_eq!(cache.source_len(), 10);
    /// ```
    pub fn from_fn(
        ids: impl IntoIterator<Item = K>,
        max_bytes: usize,
        load: impl Fn(&K) -> Result<V> + Send + Sync + 'static,
    ) -> Self {
        DatasetOptions::new().max_bytes(max_bytes).build_fn(ids, load)
    }

    pub(super) fn with_options(source: Box<dyn AnySource<K, V>>, options: DatasetOptions) -> Self {
        let preload = options.preload;
        let cache = Self { preloader: Mutex::new(Preloader::new()), shared: Shared::new(source, options) };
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
    /// [`Error::Cycle`] if a loader asks for the id that it is loading, or for one whose load waits for it.
    ///
    /// [`Error::Panicked`]: crate::Error::Panicked
    /// [`Error::Cycle`]: crate::Error::Cycle
    ///
    /// ```
    /// # use {std::sync::Arc, tensorheap::policy::dataset::DatasetCache};
    /// let cache = DatasetCache::from_fn([], 1 << 20, |name: &String| Ok(name.to_uppercase()));
    /// assert!(Arc::ptr_eq(&cache.get("cat")?, &cache.get("cat")?));
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    #[inline]
    #[doc(alias = "get_or_load")]
    pub fn get<Q: Hash + Eq + ToOwned<Owned = K> + ?Sized>(&self, id: &Q) -> Result<Arc<V>>
    where
        K: Borrow<Q>,
    {
        self.shared.get(id)
    }

    /// The sample if it is cached. Never loads, and counts neither as a read nor as a use.
    ///
    /// ```
    /// # use tensorheap::policy::dataset::DatasetCache;
    /// let cache = DatasetCache::from_fn(0..10, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
    /// assert!(cache.peek(&3).is_none());
    /// ```
    pub fn peek<Q: Hash + Eq + ?Sized>(&self, id: &Q) -> Option<Arc<V>>
    where
        K: Borrow<Q>,
    {
        self.shared.store.peek(id)
    }

    /// Forgets a sample, and says whether it was cached. A load of it that is under way will not be
    /// kept, so a later read sees the source as it is now.
    ///
    /// ```
    /// # use tensorheap::policy::dataset::DatasetCache;
    /// let cache = DatasetCache::from_fn(0..10, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
    /// cache.get(&3)?;
    /// assert!(cache.invalidate(&3) && cache.peek(&3).is_none());
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn invalidate<Q: Hash + Eq + ?Sized>(&self, id: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        let Shared { flights, store, .. } = &*self.shared;
        flights.forget(|loading| loading.borrow() == id, || store.remove(id)).is_some()
    }

    /// [Invalidates](Self::invalidate) every sample. A preload that is running goes on from where it is.
    ///
    /// ```
    /// # use tensorheap::policy::dataset::DatasetCache;
    /// let cache = DatasetCache::from_fn(0..10, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
    /// cache.preload().wait();
    /// cache.clear();
    /// assert_eq!(cache.stats().held_bytes, 0);
    /// ```
    pub fn clear(&self) {
        self.shared.flights.forget(|_| true, || self.shared.store.take_all());
    }

    /// Starts to load the source's ids in the background, until they or the budget run out. It never
    /// evicts. If a preload is running already, this is its handle.
    ///
    /// ```
    /// # use tensorheap::policy::dataset::DatasetCache;
    /// let cache = DatasetCache::from_fn(0..10, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
    /// cache.preload().wait();
    /// assert!(cache.peek(&9).is_some());
    /// ```
    pub fn preload(&self) -> Preload<K> {
        let total = self.source_len();
        lock(&self.preloader).start(&self.shared, total)
    }

    /// The handle of the latest preload, running or not, such as one that began at construction.
    ///
    /// ```
    /// # use tensorheap::policy::dataset::DatasetCache;
    /// let cache = DatasetCache::from_fn(0..10, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
    /// assert!(cache.last_preload().is_none());
    /// ```
    pub fn last_preload(&self) -> Option<Preload<K>> {
        lock(&self.preloader).latest()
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
    ///
    /// ```
    /// # use tensorheap::policy::dataset::DatasetCache;
    /// let cache = DatasetCache::from_fn(0..10, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
    /// assert!(cache.ids().eq(0..10));
    /// ```
    pub fn ids(&self) -> impl Iterator<Item = K> + Send {
        self.shared.source.ids()
    }

    /// How many ids the source has. [`stats`](Self::stats) says how many are cached.
    ///
    /// ```
    /// # use tensorheap::policy::dataset::DatasetCache;
    /// let cache = DatasetCache::from_fn(0..10, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
    /// assert_eq!((cache.source_len(), cache.stats().samples), (10, 0));
    /// ```
    pub fn source_len(&self) -> usize {
        self.shared.source.len()
    }

    /// The dataset's [name](DatasetOptions::name).
    ///
    /// ```
    /// # use tensorheap::policy::dataset::DatasetCache;
    /// assert_eq!(DatasetCache::from_fn(0..10, 0, |&id: &u8| Ok(id)).name(), "dataset");
    /// ```
    pub fn name(&self) -> &str {
        &self.shared.name
    }

    /// The figures now.
    ///
    /// ```
    /// # use tensorheap::policy::dataset::DatasetCache;
    /// let cache = DatasetCache::from_fn(0..10, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
    /// cache.get(&3)?;
    /// assert_eq!(cache.stats().misses, 1);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn stats(&self) -> DatasetStats {
        self.shared.stats()
    }
}

impl<K: Id, V: Sample> fmt::Debug for DatasetCache<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DatasetCache").field("name", &self.name()).field("stats", &self.stats()).finish()
    }
}
