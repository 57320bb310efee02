//! The samples that are kept, what they weigh, and which goes next.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hashbrown::HashMap;

use super::super::tally::{Block, Tally, shrink};
use super::sample::Weight;
use super::{Eviction, Id};

/// Each entry is in `queue` under its `queued_at`. A hit only stamps `used_at`, so that it needs no exclusive lock: the
/// entry moves to that place when it reaches the front.
pub(super) struct Store<K, V> {
    pub(super) entries: HashMap<K, Entry<V>>,
    queue: BTreeMap<u64, (K, Weight)>,
    tally: Tally,
    own_bytes: usize,
    pub(super) books: usize,
}

pub(super) struct Entry<V> {
    pub(super) sample: Arc<V>,
    pub(super) used_at: AtomicU64,
    queued_at: u64,
}

/// What has left the store, to be dropped outside the lock.
pub(super) type Removed<V> = (Arc<V>, Weight);

impl<K, V> Store<K, V> {
    /// What an entry costs beside its sample's bytes, with its places in tables that may be two thirds empty.
    pub(super) const ENTRY_BYTES: usize =
        3 * size_of::<(K, Entry<V>)>() + 2 * size_of::<(u64, K, Weight)>() + 32;

    pub(super) fn new() -> Self {
        let (entries, queue, tally) = Default::default();
        Self { entries, queue, tally, own_bytes: 0, books: 0 }
    }

    pub(super) fn bytes(&self) -> usize {
        self.own_bytes.saturating_add(self.tally.bytes)
    }

    pub(super) fn has_room_for(&self, weight: &Weight, limit: usize) -> bool {
        weight.bytes_where(|block: Block| self.tally.sharers(block).is_empty()) <= limit - self.bytes()
    }
}

impl<K: Id, V> Store<K, V> {
    /// The id is absent, there is room, and `now` is later than every stamp.
    pub(super) fn insert(&mut self, id: &K, sample: Arc<V>, weight: Weight, now: u64) {
        self.entries.insert(id.clone(), Entry { sample, used_at: AtomicU64::new(now), queued_at: now });
        self.own_bytes += weight.own_bytes;
        self.books += weight.books;
        weight.blocks.iter().for_each(|&block| self.tally.add(block, ()));
        self.queue.insert(now, (id.clone(), weight));
    }

    pub(super) fn remove<Q: Hash + Eq + ?Sized>(&mut self, id: &Q) -> Option<Removed<V>>
    where
        K: Borrow<Q>,
    {
        self.take(self.entries.get(id)?.queued_at)
    }

    /// Evicts the least recently used sample, or else the newest: under steady pressure a few places then change hands
    /// and the rest go on hitting, whereas taking the oldest would cycle the whole cache.
    pub(super) fn evict(&mut self, eviction: Eviction, only_idle: bool) -> Option<Removed<V>> {
        let may_go = |entry: &Entry<V>| !only_idle || Arc::strong_count(&entry.sample) == 1;
        if eviction == Eviction::Never {
            return self.take(*self.queue.iter().rev().find(|(_, (id, _))| may_go(&self.entries[id]))?.0);
        }
        let mut from = 0;
        loop {
            let (&place, (id, _)) = self.queue.range(from..).next()?;
            let entry = self.entries.get_mut(id)?;
            entry.queued_at = entry.used_at.load(Relaxed);
            if entry.queued_at != place {
                let record = self.queue.remove(&place)?;
                self.queue.insert(entry.queued_at, record);
            } else if may_go(entry) {
                return self.take(place);
            }
            from = place + 1;
        }
    }

    fn take(&mut self, place: u64) -> Option<Removed<V>> {
        let (id, weight) = self.queue.remove(&place)?;
        self.own_bytes -= weight.own_bytes;
        self.books -= weight.books;
        weight.blocks.iter().for_each(|&block| self.tally.remove(block, ()));
        let entry = self.entries.remove(&id)?;
        shrink(&mut self.entries);
        Some((entry.sample, weight))
    }
}
