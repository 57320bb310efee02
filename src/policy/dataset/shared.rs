//! What a cache shares with its threads and its budget: the path from a miss to a kept sample.
//!
//! Locks are taken in this order: the table of flights, then the store. The loader, the observer,
//! the budget and a sample's destructor run under neither.

use std::borrow::Borrow;
use std::hash::Hash;
use std::num::NonZero;
use std::ops::RangeInclusive;
use std::thread;
use std::time::{Duration, Instant};

use super::flights::{Flights, Leader};
use super::sample::{charge_if_free, weigh};
use super::source::AnySource;
use super::store::{Admission, Parcel, Store, this_thread};
use super::{DatasetOptions, DatasetStats, Id, Metric, Observer, Sample};
use crate::arena::{Budget, Reclaim};
use crate::policy::contain;
use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};
use crate::sync::{Arc, Mutex, lock};
use crate::{Error, Result};

/// Loads wait for disks as well as for cores: requests in flight, against samples in flight.
const DEFAULT_THREADS: RangeInclusive<usize> = 8..=64;

type Outcome<V> = Result<(Arc<V>, Admission)>;

pub(super) struct Shared<K, V> {
    pub(super) name: String,
    pub(super) source: Box<dyn AnySource<K, V>>,
    pub(super) store: Store<K, V>,
    pub(super) flights: Flights<K, Outcome<V>>,
    pub(super) limit: usize,
    pub(super) threads: usize,
    observer: Option<Arc<dyn Observer>>,
    budget: Option<Budget>,
    cost_per_byte: f64,
    /// How often the budget has taken memory back.
    reclaims: AtomicU64,
    /// The figures of misses and loads. The store has the rest.
    loading: Mutex<DatasetStats>,
}

impl<K: Id, V: Sample> Shared<K, V> {
    pub(super) fn new(source: Box<dyn AnySource<K, V>>, options: DatasetOptions) -> Arc<Self> {
        let (limit, cores) = (options.limit(), thread::available_parallelism().map_or(1, NonZero::get));
        let shared = Arc::new(Self {
            name: options.name,
            source,
            store: Store::new(limit, options.eviction, cores),
            flights: Flights::new(),
            limit,
            threads: options.threads.unwrap_or(cores.clamp(*DEFAULT_THREADS.start(), *DEFAULT_THREADS.end())),
            observer: options.observer,
            budget: options.budget,
            // Zero is for memory whose content nobody needs.
            cost_per_byte: options.cost_per_byte.max(f64::MIN_POSITIVE),
            reclaims: AtomicU64::new(0),
            loading: Mutex::default(),
        });
        if let Some(budget) = &shared.budget {
            budget.register(&shared);
        }
        shared
    }

    #[inline]
    pub(super) fn get<Q: Hash + Eq + ToOwned<Owned = K> + ?Sized>(&self, id: &Q) -> Result<Arc<V>>
    where
        K: Borrow<Q>,
    {
        self.hit(id).map_or_else(|| self.miss(&id.to_owned()), Ok)
    }

    /// The first half of a read. Counts nothing unless it finds the sample.
    #[inline]
    pub(super) fn hit<Q: Hash + Eq + ?Sized>(&self, id: &Q) -> Option<Arc<V>>
    where
        K: Borrow<Q>,
    {
        if self.observer.is_none() { self.store.get(id) } else { self.timed_hit(id) }
    }

    #[inline(never)]
    fn timed_hit<Q: Hash + Eq + ?Sized>(&self, id: &Q) -> Option<Arc<V>>
    where
        K: Borrow<Q>,
    {
        let began = Instant::now();
        self.store.get(id).inspect(|_| self.observe(Metric::CacheHit, began.elapsed()))
    }

    #[cold]
    fn miss(&self, id: &K) -> Result<Arc<V>> {
        let began = self.observer.is_some().then(Instant::now);
        lock(&self.loading).misses += 1;
        let outcome = self.fetch(id, self.store.evicts());
        if let Some(began) = began {
            self.observe(Metric::CacheMiss, began.elapsed());
        }
        outcome.map(|(sample, _)| sample)
    }

    pub(super) fn preload(&self, id: &K) -> Result<Admission> {
        self.fetch(id, false).map(|(_, admission)| admission)
    }

    pub(super) fn observe(&self, metric: Metric, duration: Duration) {
        if let Some(observer) = &self.observer {
            observer.record(&self.name, metric, duration);
        }
    }

    pub(super) fn reclaims(&self) -> u64 {
        self.reclaims.load(Relaxed)
    }

    pub(super) fn stats(&self) -> DatasetStats {
        let (loading, kept) = (*lock(&self.loading), self.store.figures());
        DatasetStats {
            hits: self.store.hits(),
            evictions: kept.evictions,
            samples: kept.samples,
            held_bytes: kept.bytes,
            peak_bytes: kept.peak_bytes,
            max_bytes: self.limit,
            ..loading
        }
    }

    /// Loads the sample, unless another thread is doing so or has just done so.
    fn fetch(&self, id: &K, evict: bool) -> Outcome<V> {
        let find = || self.store.peek(id).map(|sample| Ok((sample, Admission::Kept)));
        let load = |leader: &Leader<'_, K, Outcome<V>>| {
            let sample = Arc::new(self.load(id)?);
            let admission = contain(|| Ok(self.admit(id, &sample, leader, evict)))?;
            Ok((sample, admission))
        };
        self.flights.share(id, this_thread(), find, load).unwrap_or(Err(Error::Cycle))
    }

    fn load(&self, id: &K) -> Result<V> {
        let began = Instant::now();
        let sample = contain(|| self.source.load(id));
        let time = began.elapsed();
        let mut loading = lock(&self.loading);
        loading.loads += 1;
        loading.failed_loads += u64::from(sample.is_err());
        loading.load_time += time;
        loading.max_load_time = loading.max_load_time.max(time);
        sample
    }

    fn admit(&self, id: &K, sample: &Arc<V>, leader: &Leader<'_, K, Outcome<V>>, evict: bool) -> Admission {
        let weight = weigh(&**sample);
        if weight.bytes() > self.limit {
            return Admission::Oversized;
        }
        // Most misses of a full cache end here, having held up no reader.
        if !evict && !self.store.has_room_for(&weight) {
            return Admission::NoRoom;
        }
        let mut parcel = Parcel { sample: Arc::clone(sample), weight, charge: None };
        if self.budget.as_ref().is_some_and(|budget| !self.charge(budget, &mut parcel, evict)) {
            return Admission::NoRoom;
        }
        // Taken only if the load is current, so that a stale parcel is dropped outside the lock.
        let (id, mut parcel) = (id.clone(), Some(parcel));
        match leader.if_current(|| parcel.take().map(|parcel| self.store.insert(id, parcel, evict))).flatten()
        {
            Some(Ok(_evicted)) => Admission::Kept,
            Some(Err(_refused)) => Admission::NoRoom,
            None => Admission::Stale,
        }
    }

    /// Finds the parcel room in the budget. If it may `evict`, that is at this cache's cost alone.
    fn charge(&self, budget: &Budget, parcel: &mut Parcel<V>, evict: bool) -> bool {
        // Judged first: an attempt that fails leaves some of the sample's tensors charged.
        let may_evict =
            evict && parcel.weight.bytes() <= budget.free_bytes().saturating_add(self.held_bytes());
        loop {
            parcel.charge = charge_if_free(&*parcel.sample, &parcel.weight, budget);
            if parcel.charge.is_some() {
                return true;
            }
            if !(may_evict && self.store.evict_idle().is_some()) {
                return false;
            }
        }
    }
}

impl<K: Id, V: Sample> Reclaim for Shared<K, V> {
    fn name(&self) -> &str {
        &self.name
    }

    fn held_bytes(&self) -> usize {
        self.store.figures().bytes
    }

    fn restore_cost(&self) -> Option<f64> {
        (self.held_bytes() > 0).then_some(self.cost_per_byte)
    }

    /// Stops at the first sample that frees anything: the budget asks again if that was too little.
    fn reclaim(&self, _wanted_bytes: usize) -> usize {
        let Some(budget) = &self.budget else { return 0 };
        while let Some(parcel) = self.store.evict_idle() {
            self.reclaims.fetch_add(1, Relaxed);
            // Only the budget knows whether some other tensor shares the storage.
            let live_bytes = budget.stats().live_bytes;
            drop(parcel);
            let released = live_bytes.saturating_sub(budget.stats().live_bytes);
            if released > 0 {
                return released;
            }
        }
        0
    }
}
