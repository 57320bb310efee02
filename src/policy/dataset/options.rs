//! How a cache is set up.

use std::fmt;
use std::num::NonZero;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::source::FnSource;
use super::{DatasetCache, Id, Observer, Sample, Source};
use crate::Result;
use crate::arena::Budget;

/// Loads wait for disks as well as for cores: requests in flight, against samples in flight.
const DEFAULT_THREADS: RangeInclusive<usize> = 8..=64;

/// The limit of a cache that was given neither a limit nor a budget: useful on a laptop, against
/// harmless in a small container.
const DEFAULT_MAX_BYTES: usize = 1 << 30;

/// What happens to a new sample when the cache is full.
///
/// ```
/// use tensorheap::policy::dataset::{DatasetOptions, Eviction};
///
/// let options = DatasetOptions::new().max_bytes(32).eviction(Eviction::LeastRecentlyUsed);
/// let cache = options.build_fn(0..10, |&id: &u8| Ok(vec![id; 16]));
/// for id in [0, 1, 0, 2] {
///     cache.get(&id)?;
/// }
/// assert!(cache.peek(&0).is_some() && cache.peek(&1).is_none());
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Eviction {
    /// It is served and not kept. Optimal for epochs, shuffled or not: with room for half the data,
    /// half the reads of each later epoch hit. A shared budget can still take samples back.
    #[default]
    Never,
    /// It replaces the samples read longest ago. For access with favourites that change.
    #[doc(alias = "LRU")]
    LeastRecentlyUsed,
}

/// Sets up a [`DatasetCache`].
///
/// ```
/// use tensorheap::policy::dataset::DatasetOptions;
///
/// let options = DatasetOptions::new().name("train").max_bytes(1 << 20).threads(50).preload(true);
/// let cache = options.build_fn(0..100, |&id: &u8| Ok(vec![id; 16]));
/// assert_eq!(cache.get(&7)?[0], 7);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct DatasetOptions {
    pub(super) name: String,
    max_bytes: Option<usize>,
    pub(super) budget: Option<Budget>,
    pub(super) cost_per_byte: f64,
    pub(super) eviction: Eviction,
    cache: bool,
    pub(super) preload: bool,
    pub(super) threads: usize,
    pub(super) observer: Option<Arc<dyn Observer>>,
}

impl Default for DatasetOptions {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            name: "dataset".into(),
            max_bytes: None,
            budget: None,
            cost_per_byte: 0.0,
            eviction: Eviction::default(),
            cache: true,
            preload: false,
            threads: cores.clamp(*DEFAULT_THREADS.start(), *DEFAULT_THREADS.end()),
            observer: None,
        }
    }
}

impl DatasetOptions {
    /// The defaults: 1 GiB, no eviction, no preloading.
    pub fn new() -> Self {
        Self::default()
    }

    /// What the observer and out-of-memory errors call the dataset. By default, `dataset`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The most that the kept samples may hold. By default the [`budget`](Self::budget)'s limit, or
    /// with no budget, 1 GiB.
    pub fn max_bytes(self, bytes: usize) -> Self {
        Self { max_bytes: Some(bytes), ..self }
    }

    /// Counts the kept samples against a budget that others share, such as a manager's. The cache
    /// takes only room that is free, and gives samples back when another needs the room.
    pub fn budget(self, budget: Budget) -> Self {
        Self { budget: Some(budget), ..self }
    }

    /// What loading a byte again costs, in the unit of the costs that the budget's other holders
    /// were given; the cheapest gives memory back first. By default, and for anything that is not
    /// above zero, samples go after a pool's spare tensors and before anything that has a cost.
    ///
    /// ```
    /// # use tensorheap::{arena::Budget, policy::dataset::DatasetOptions};
    /// let budget = Budget::new(32);
    /// let [remote, local] = [100.0, 1.0].map(|cost| {
    ///     let options = DatasetOptions::new().budget(budget.clone()).cost_per_byte(cost);
    ///     options.build_fn([0], |&id: &u8| Ok(vec![id; 16]))
    /// });
    /// remote.get(&0)?;
    /// local.get(&0)?;
    /// let _needed = budget.charge(16)?;
    /// assert!(remote.peek(&0).is_some() && local.peek(&0).is_none());
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn cost_per_byte(self, cost: f64) -> Self {
        Self { cost_per_byte: cost, ..self }
    }

    /// What happens to a new sample when the cache is full.
    pub fn eviction(self, eviction: Eviction) -> Self {
        Self { eviction, ..self }
    }

    /// Whether samples are kept at all; by default they are. If not, every read loads, and a preload
    /// ends at once.
    #[doc(alias = "use_cache")]
    pub fn cache(self, keep: bool) -> Self {
        Self { cache: keep, ..self }
    }

    /// Whether a preload starts at construction; by default none does.
    /// [`DatasetCache::last_preload`] gives its handle.
    #[doc(alias = "preload_cache")]
    pub fn preload(self, at_construction: bool) -> Self {
        Self { preload: at_construction, ..self }
    }

    /// How many threads a preload or a prefetching iterator loads on. At least 1; by default one for
    /// each core, from 8 to 64. A network file system may want 50 whatever the cores.
    #[doc(alias = "_determine_numprocs_preload")]
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: threads.max(1), ..self }
    }

    /// Who is told how long hits, misses and preloading take.
    pub fn observer(self, observer: impl Observer) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }

    /// A cache over `source`. See [`Source`] for one in full.
    pub fn build<S: Source>(self, source: S) -> DatasetCache<S::Id, S::Sample> {
        DatasetCache::with_options(Box::new(source), self)
    }

    /// A cache over a closure. `ids` are collected now, and are those that a preload goes through.
    pub fn build_fn<K: Id, V: Sample>(
        self,
        ids: impl IntoIterator<Item = K>,
        load: impl Fn(&K) -> Result<V> + Send + Sync + 'static,
    ) -> DatasetCache<K, V> {
        self.build(FnSource { ids: ids.into_iter().collect(), load })
    }

    /// The most that the cache could ever hold.
    pub(super) fn limit(&self) -> usize {
        match (self.max_bytes, &self.budget) {
            _ if !self.cache => 0,
            (own, Some(budget)) => own.unwrap_or(usize::MAX).min(budget.limit_bytes()),
            (own, None) => own.unwrap_or(DEFAULT_MAX_BYTES),
        }
    }
}

impl fmt::Debug for DatasetOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DatasetOptions")
            .field("name", &self.name)
            .field("max_bytes", &self.limit())
            .field("budget", &self.budget)
            .field("eviction", &self.eviction)
            .field("preload", &self.preload)
            .field("threads", &self.threads)
            .finish_non_exhaustive()
    }
}
