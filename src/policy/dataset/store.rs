//! The samples that are kept, what they weigh, and which goes next.

use std::borrow::Borrow;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash};
use std::time::Duration;
use std::{hint, mem, thread};

use hashbrown::{DefaultHashBuilder, HashTable};

use super::Eviction;
use super::lanes::Lanes;
use super::weight::{Tally, Weight};
use crate::arena::Charge;
use crate::sync::Arc;
use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Readers that never meet, against the lanes that every write takes.
const MAX_LANES: usize = 64;

/// One step of a lane's clock. The remainder is the lane's index, so no two readings are equal.
const TICK: u64 = MAX_LANES as u64 + 1;

/// How often a writer spins on a reader before it sleeps: a reader that runs is gone by then, and one that
/// does not needs the core.
const SPINS: u32 = 100;

thread_local! {
    static LANE: Cell<usize> = const { Cell::new(0) };
}

/// A number that no other living thread has.
pub(super) fn this_thread() -> usize {
    LANE.with(|lane| std::ptr::from_ref(lane).addr())
}

/// What became of a loaded sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Admission {
    Kept,
    /// It was invalidated while it loaded.
    Stale,
    /// It is larger than the whole limit.
    Oversized,
    NoRoom,
}

/// A sample on its way in or out. Dropping one frees memory, so that happens outside every lock.
pub(super) struct Parcel<V> {
    pub(super) sample: Arc<V>,
    pub(super) weight: Weight,
    /// For the bytes outside tensors. A tensor's charge lives with its storage.
    pub(super) charge: Option<Charge>,
}

/// All that a hit touches.
struct Entry<K, V> {
    id: K,
    sample: Arc<V>,
    used_at: AtomicU64,
    queued_at: u64,
}

/// The rest of an entry.
struct Record {
    hash: u64,
    weight: Weight,
    charge: Option<Charge>,
}

/// Each entry has one record, in `queue` under its `queued_at`; `tally` is the sum of their weights.
///
/// A hit only stamps `used_at`. The entry moves to that place in the queue when it reaches the front.
struct Contents<K, V> {
    entries: HashTable<Entry<K, V>>,
    queue: BTreeMap<u64, Record>,
    tally: Tally,
    peak_bytes: usize,
    evictions: u64,
}

/// Written by the lane's holder alone, so with plain loads and stores.
struct Lane {
    hits: AtomicU64,
    /// A Lamport clock, which every insertion synchronises. So recency is exact on one thread, and
    /// between threads that read at once it is exact to one insertion.
    clock: AtomicU64,
}

impl Lane {
    fn new(index: usize) -> Self {
        Self { hits: AtomicU64::new(0), clock: AtomicU64::new(index as u64) }
    }
}

#[inline]
fn advance(counter: &AtomicU64, step: u64) -> u64 {
    let value = counter.load(Relaxed) + step;
    counter.store(value, Relaxed);
    value
}

#[derive(Clone, Copy)]
pub(super) struct Figures {
    pub(super) samples: usize,
    pub(super) bytes: usize,
    pub(super) peak_bytes: usize,
    pub(super) evictions: u64,
}

pub(super) struct Store<K, V> {
    contents: Lanes<Contents<K, V>, Lane>,
    hasher: DefaultHashBuilder,
    by_recency: bool,
    limit: usize,
}

impl<K: Hash + Eq, V> Store<K, V> {
    pub(super) fn new(limit: usize, eviction: Eviction, cores: usize) -> Self {
        let (entries, queue, tally) = Default::default();
        let contents = Contents { entries, queue, tally, peak_bytes: 0, evictions: 0 };
        Self {
            contents: Lanes::new(contents, cores.min(MAX_LANES), Lane::new),
            hasher: DefaultHashBuilder::default(),
            by_recency: eviction == Eviction::LeastRecentlyUsed,
            limit,
        }
    }

    /// Counts as a hit and as a use, if it finds the sample.
    #[inline]
    pub(super) fn get<Q: Hash + Eq + ?Sized>(&self, id: &Q) -> Option<Arc<V>>
    where
        K: Borrow<Q>,
    {
        let hash = self.hasher.hash_one(id);
        self.read(move |contents, lane| {
            let entry = contents.entries.find(hash, |entry| entry.id.borrow() == id)?;
            advance(&lane.hits, 1);
            if self.by_recency {
                entry.used_at.store(advance(&lane.clock, TICK), Relaxed);
            }
            Some(Arc::clone(&entry.sample))
        })
    }

    pub(super) fn peek<Q: Hash + Eq + ?Sized>(&self, id: &Q) -> Option<Arc<V>>
    where
        K: Borrow<Q>,
    {
        let hash = self.hasher.hash_one(id);
        self.read(|contents, _| {
            contents
                .entries
                .find(hash, |entry| entry.id.borrow() == id)
                .map(|entry| Arc::clone(&entry.sample))
        })
    }

    pub(super) fn evicts(&self) -> bool {
        self.by_recency
    }

    pub(super) fn has_room_for(&self, weight: &Weight) -> bool {
        self.read(|contents, _| contents.has_room_for(weight, self.limit))
    }

    /// Keeps the sample of an id that is absent, and returns those evicted for it. Hands it back if
    /// there is no room and it may not `evict`. It must weigh no more than the limit.
    pub(super) fn insert(&self, id: K, parcel: Parcel<V>, evict: bool) -> Result<Vec<Parcel<V>>, Parcel<V>> {
        let hash = self.hasher.hash_one(&id);
        self.write(|contents| {
            let mut evicted = Vec::new();
            while !contents.has_room_for(&parcel.weight, self.limit) {
                let victim = if evict { contents.least_recent(|_| true) } else { None };
                let Some(victim) = victim else { return Err(parcel) };
                evicted.push(contents.evict(victim));
            }
            let (Parcel { sample, weight, charge }, now) = (parcel, self.synchronise());
            let entry = Entry { id, sample, used_at: AtomicU64::new(now), queued_at: now };
            contents.entries.insert_unique(hash, entry, |entry| self.hasher.hash_one(&entry.id));
            contents.tally.add(&weight);
            contents.peak_bytes = contents.peak_bytes.max(contents.tally.bytes());
            contents.queue.insert(now, Record { hash, weight, charge });
            Ok(evicted)
        })
    }

    pub(super) fn remove<Q: Hash + Eq + ?Sized>(&self, id: &Q) -> Option<Parcel<V>>
    where
        K: Borrow<Q>,
    {
        let hash = self.hasher.hash_one(id);
        self.write(|contents| {
            let queued_at = contents.entries.find(hash, |entry| entry.id.borrow() == id)?.queued_at;
            Some(contents.take(queued_at))
        })
    }

    /// Empties the store. The memory is freed when the result is dropped.
    pub(super) fn take_all(&self) -> impl Sized + use<K, V> {
        self.write(|Contents { entries, queue, tally, .. }| {
            (mem::take(entries), mem::take(queue), mem::take(tally))
        })
    }

    /// Evicts one sample that no reader holds.
    ///
    /// Without recency that is the newest. Under steady pressure a few places then change hands and
    /// the rest go on hitting, whereas taking the oldest would cycle the whole cache.
    pub(super) fn evict_idle(&self) -> Option<Parcel<V>> {
        let is_idle = |entry: &Entry<K, V>| Arc::strong_count(&entry.sample) == 1;
        self.write(|contents| {
            let victim =
                if self.by_recency { contents.least_recent(is_idle) } else { contents.newest(is_idle) };
            victim.map(|victim| contents.evict(victim))
        })
    }

    pub(super) fn figures(&self) -> Figures {
        self.read(|Contents { entries, tally, peak_bytes, evictions, .. }, _| Figures {
            samples: entries.len(),
            bytes: tally.bytes(),
            peak_bytes: *peak_bytes,
            evictions: *evictions,
        })
    }

    pub(super) fn hits(&self) -> u64 {
        self.contents.notes().map(|lane| lane.hits.load(Relaxed)).sum()
    }

    #[inline]
    fn read<R>(&self, read: impl FnOnce(&Contents<K, V>, &Lane) -> R) -> R {
        let choice = LANE.get();
        self.contents.read(choice, || LANE.set(choice.wrapping_add(1)), read)
    }

    fn write<R>(&self, write: impl FnOnce(&mut Contents<K, V>) -> R) -> R {
        let back_off = |attempts| {
            if attempts < SPINS { hint::spin_loop() } else { thread::sleep(Duration::from_micros(1)) }
        };
        self.contents.write(back_off, write)
    }

    /// For a writer: a time later than every stamp so far, and earlier than every one to come.
    fn synchronise(&self) -> u64 {
        let clocks = || self.contents.notes().map(|lane| &lane.clock);
        let now = clocks().fold(0, |latest, clock| latest.max(clock.load(Relaxed) / TICK + 1)) * TICK;
        clocks().for_each(|clock| clock.store(now + clock.load(Relaxed) % TICK, Relaxed));
        now
    }
}

const PAIRED: &str = "every entry has a record, and every record an entry";

impl<K, V> Contents<K, V> {
    fn has_room_for(&self, weight: &Weight, limit: usize) -> bool {
        self.tally.growth(weight) <= limit - self.tally.bytes()
    }

    /// The place in the queue of the newest entry that is `eligible`.
    fn newest(&self, eligible: impl Fn(&Entry<K, V>) -> bool) -> Option<u64> {
        self.queue.iter().rev().find_map(|(&place, record)| {
            let entry = self.entries.find(record.hash, |entry| entry.queued_at == place).expect(PAIRED);
            eligible(entry).then_some(place)
        })
    }

    /// The place in the queue of the least recently used entry that is `eligible`.
    fn least_recent(&mut self, eligible: impl Fn(&Entry<K, V>) -> bool) -> Option<u64> {
        let mut from = 0;
        loop {
            let (&place, record) = self.queue.range(from..).next()?;
            let entry = self.entries.find_mut(record.hash, |entry| entry.queued_at == place).expect(PAIRED);
            let used_at = *entry.used_at.get_mut();
            if used_at > place {
                entry.queued_at = used_at;
                let record = self.queue.remove(&place).expect(PAIRED);
                self.queue.insert(used_at, record);
            } else if eligible(entry) {
                return Some(place);
            }
            from = place + 1;
        }
    }

    fn evict(&mut self, place: u64) -> Parcel<V> {
        self.evictions += 1;
        self.take(place)
    }

    fn take(&mut self, place: u64) -> Parcel<V> {
        let Record { hash, weight, charge } = self.queue.remove(&place).expect(PAIRED);
        let (entry, _) =
            self.entries.find_entry(hash, |entry| entry.queued_at == place).ok().expect(PAIRED).remove();
        self.tally.subtract(&weight);
        Parcel { sample: entry.sample, weight, charge }
    }
}
