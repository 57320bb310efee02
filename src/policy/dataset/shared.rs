//! What a cache shares with its threads and its budget: the path from a miss to a kept sample.
//!
//! One lock guards the samples and the loads in flight. So a thread finds the one or the other, and a load that began
//! before an id was forgotten is not kept after it. The loader, the observer and a sample's destructor run outside it.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::super::{contain, discard};
use super::sample::Weight;
use super::source::AnySource;
use super::store::Store;
use super::{DatasetOptions, DatasetStats, Eviction, Id, Metric, Sample};
use crate::Result;
use crate::arena::{Budget, Holder};
use crate::sync::{Flight, Leader, Sharded};

pub(super) struct Shared<K, V> {
    pub(super) source: Box<dyn AnySource<K, V>>,
    pub(super) options: DatasetOptions,
    /// Its readers count the hits.
    pub(super) state: Sharded<State<K, V>>,
    /// Ticks at each use that eviction goes by.
    clock: AtomicU64,
}

pub(super) struct State<K, V> {
    pub(super) store: Store<K, V>,
    pub(super) loads: HashMap<K, Load<V>>,
    stats: DatasetStats,
    /// How often the budget has taken memory back.
    pub(super) reclaims: u64,
}

/// The sample has a cell of its own, so that a preload can wait for the outcome without keeping it alive.
pub(super) type Load<V> = (Flight, Arc<OnceLock<Result<Admission>>>, Arc<OnceLock<Arc<V>>>);

/// What became of a loaded sample.
#[derive(Clone, Copy)]
pub(super) enum Admission {
    /// Or it was invalidated while it loaded.
    Kept,
    /// It is larger than the whole limit.
    Oversized,
    NoRoom,
}

impl<K, V> Shared<K, V> {
    pub(super) fn clear(&self) {
        let mut state = self.state.lock();
        let garbage = (std::mem::replace(&mut state.store, Store::new()), std::mem::take(&mut state.loads));
        discard(state, garbage, &self.options.budget);
    }
}

impl<K: Id, V: Sample> Shared<K, V> {
    pub(super) fn new(source: Box<dyn AnySource<K, V>>, options: DatasetOptions) -> Arc<Self> {
        let (loads, stats, reclaims, clock) = Default::default();
        let state = Sharded::new(State { store: Store::new(), loads, stats, reclaims });
        let shared = Arc::new(Self { source, options, state, clock });
        shared.options.budget.iter().for_each(|budget| budget.enrol(&shared));
        shared
    }

    /// The first half of a read. Counts nothing unless it finds the sample.
    #[inline]
    pub(super) fn hit<Q: Hash + Eq + ?Sized>(&self, id: &Q) -> Option<Arc<V>>
    where
        K: Borrow<Q>,
    {
        let began = self.options.observer.is_some().then(Instant::now);
        let mut state = self.state.read();
        let entry = state.store.entries.get(id)?;
        if self.options.eviction == Eviction::LeastRecentlyUsed {
            entry.used_at.store(self.clock.fetch_add(1, Relaxed), Relaxed);
        }
        let sample = entry.sample.clone();
        state.count += 1;
        drop(state);
        began.inspect(|began| self.observe(Metric::CacheHit, began.elapsed()));
        Some(sample)
    }

    /// The second half.
    pub(super) fn miss(&self, id: &K) -> Result<Arc<V>> {
        let began = Instant::now();
        self.state.lock().stats.misses += 1;
        let outcome = self.fetch(id, true);
        self.observe(Metric::CacheMiss, began.elapsed());
        outcome.map(|(_, sample)| sample.expect("a read gets the sample"))
    }

    pub(super) fn observe(&self, metric: Metric, duration: Duration) {
        let DatasetOptions { observer, name, .. } = &self.options;
        observer.iter().for_each(|observer| observer.record(name, metric, duration));
    }

    pub(super) fn stats(&self) -> DatasetStats {
        let (hits, state) = (self.state.count(), self.state.read());
        let (samples, held_bytes) = (state.store.entries.len(), state.store.bytes());
        DatasetStats { hits, samples, held_bytes, max_bytes: self.options.limit(), ..state.stats }
    }

    /// Loads the sample, unless another thread is doing so or has just done so. Only a read gets it, or evicts for it.
    pub(super) fn fetch(&self, id: &K, is_read: bool) -> Result<(Admission, Option<Arc<V>>)> {
        loop {
            let mut state = self.state.lock();
            if let Some(entry) = state.store.entries.get(id) {
                return Ok((Admission::Kept, is_read.then(|| entry.sample.clone())));
            }
            let (outcome, cell) = match state.loads.get(id).filter(|(flight, ..)| !flight.is_over()) {
                Some((flight, outcome, cell)) => {
                    let (flight, outcome, cell) =
                        (flight.clone(), outcome.clone(), is_read.then(|| cell.clone()));
                    drop(state);
                    flight.wait().map(|()| (outcome, cell))?
                }
                None => {
                    let leader = Leader::new();
                    let (flight, outcome, cell): Load<V> = (leader.flight(), Arc::default(), Arc::default());
                    state.loads.insert(id.clone(), (leader.flight(), outcome.clone(), cell.clone()));
                    drop(state);
                    let ours = is_read.then(|| cell.clone());
                    _ = outcome.set(self.load(id, &flight, cell, is_read));
                    (outcome, ours)
                }
            };
            if let Some(outcome) = outcome.get() {
                return Ok((outcome.clone()?, cell.and_then(|cell| cell.get().cloned())));
            }
        }
    }

    fn load(&self, id: &K, flight: &Flight, cell: Arc<OnceLock<Arc<V>>>, is_read: bool) -> Result<Admission> {
        let began = Instant::now();
        let loaded = contain(|| self.source.load(id));
        // Dropped last: until then the sample may be charged, and not yet reclaimable.
        let (time, _transit) = (began.elapsed(), Budget::transit(&self.options.budget));
        let (cell, evict) = (cell, is_read && self.options.eviction == Eviction::LeastRecentlyUsed);
        let (failed, sample) = (loaded.is_err(), loaded.map(|sample| cell.get_or_init(|| Arc::new(sample))));
        let mut weighed = sample.and_then(|sample| contain(|| Ok((sample, self.weigh(id, sample, evict)))));
        let mut evicted = Vec::new();

        let State { store, loads, stats, .. } = &mut *self.state.lock();
        (stats.loads, stats.failed_loads) = (stats.loads + 1, stats.failed_loads + u64::from(failed));
        (stats.load_time, stats.max_load_time) = (stats.load_time + time, stats.max_load_time.max(time));
        let is_current =
            loads.get(id).is_some_and(|(current, ..)| current.is(flight)) && loads.remove(id).is_some();
        let (sample, weight) = match &mut weighed {
            Ok((sample, Ok(weight))) if is_current => (sample, weight),
            Ok((_, admission)) => return Ok(admission.as_ref().err().copied().unwrap_or(Admission::Kept)),
            Err(error) => return Err(error.clone()),
        };
        while !store.has_room_for(weight, self.options.limit()) {
            let Some(victim) = evict.then(|| store.evict(self.options.eviction, false)).flatten() else {
                return Ok(Admission::NoRoom);
            };
            evicted.push(victim);
            stats.evictions += 1;
        }
        store.insert(id, sample.clone(), std::mem::take(weight), self.clock.fetch_add(1, Relaxed));
        stats.peak_bytes = stats.peak_bytes.max(store.bytes());
        Ok(Admission::Kept)
    }

    /// Weighs a sample and finds it room in the budget. If it may `evict`, that is at this cache's cost alone.
    fn weigh(&self, id: &K, sample: &V, evict: bool) -> Result<Weight, Admission> {
        let (limit, books) = (self.options.limit(), self.state.read().store.books);
        let mut weight = Weight::of(id, sample, books, Store::<K, V>::ENTRY_BYTES);
        let bytes = weight.bytes_where(|_| true);
        if bytes > limit {
            return Err(Admission::Oversized);
        }
        if !evict && !self.state.read().store.has_room_for(&weight, limit) {
            return Err(Admission::NoRoom);
        }
        let Some(budget) = &self.options.budget else { return Ok(weight) };
        // Nothing is evicted for a sample that could not fit even then.
        let may_evict = evict && bytes <= budget.free_bytes().saturating_add(self.held_bytes());
        while !weight.charge_if_free(sample, budget) {
            if !(may_evict && self.evict_idle(1)) {
                return Err(Admission::NoRoom);
            }
        }
        Ok(weight)
    }

    /// Evicts samples that no reader holds, until that may have freed `wanted_bytes`.
    fn evict_idle(&self, wanted_bytes: usize) -> bool {
        let (mut state, mut evicted) = (self.state.lock(), Vec::new());
        let before = state.store.bytes();
        while before - state.store.bytes() < wanted_bytes
            && let Some(victim) = state.store.evict(self.options.eviction, true)
        {
            evicted.push(victim);
        }
        let count = evicted.len() as u64;
        state.stats.evictions += count;
        discard(state, evicted, &self.options.budget);
        count > 0
    }
}

impl<K: Id, V: Sample> Holder for Shared<K, V> {
    fn name(&self) -> &str {
        &self.options.name
    }

    fn held_bytes(&self) -> usize {
        self.state.read().store.bytes()
    }

    /// Zero is for memory whose content nobody needs.
    fn cost(&self) -> Option<f64> {
        (self.held_bytes() > 0).then_some(self.options.cost_per_byte.max(f64::MIN_POSITIVE))
    }

    fn give(&self, wanted_bytes: usize) -> Option<usize> {
        self.state.lock().reclaims += 1;
        self.evict_idle(wanted_bytes).then(|| self.state.read().store.entries.len())
    }
}
