//! The pool's idle storage, by size and by age.

use std::collections::VecDeque;

use hashbrown::HashMap;
use slab::Slab;

use super::PoolStats;

/// How many sizes with nothing pooled keep their statistics and their queue. More helps a program that
/// cycles through very many sizes to stay free of allocations, and costs about 100 bytes for each.
const SPARE_SIZES: usize = 4096;

/// Every item is in its size's queue and in the list by age, in the same order.
pub(super) struct Shelf<S> {
    items: Slab<Item<S>>,
    pub(super) sizes: HashMap<usize, Size>,
    coldest: Option<usize>,
    warmest: Option<usize>,
    pub(super) total: PoolStats,
    /// The sum over the items.
    pub(super) overhead: usize,
}

struct Item<S> {
    storage: S,
    bytes: usize,
    overhead: usize,
    colder: Option<usize>,
    warmer: Option<usize>,
}

#[derive(Default)]
pub(super) struct Size {
    /// Coldest first.
    queue: VecDeque<usize>,
    pub(super) stats: PoolStats,
}

impl<S> Shelf<S> {
    pub(super) fn new() -> Self {
        let (items, sizes, total) = Default::default();
        Self { items, sizes, coldest: None, warmest: None, total, overhead: 0 }
    }

    /// The warmest item of this size. Counts a hit or a miss.
    pub(super) fn take(&mut self, bytes: usize) -> Option<S> {
        let index = self.size(bytes).queue.pop_back();
        self.count(bytes, |stats| *if index.is_some() { &mut stats.hits } else { &mut stats.misses } += 1);
        Some(self.unlink(index?))
    }

    pub(super) fn put(&mut self, storage: S, bytes: usize, overhead: usize) {
        let index = self.items.insert(Item { storage, bytes, overhead, colder: self.warmest, warmer: None });
        *self.warmest.replace(index).map_or(&mut self.coldest, |colder| &mut self.items[colder].warmer) =
            Some(index);
        self.size(bytes).queue.push_back(index);
        self.overhead += overhead;
        self.count(bytes, |stats| {
            stats.returns += 1;
            stats.pooled_tensors += 1;
            stats.pooled_bytes += bytes;
        });
    }

    /// The coldest item of this size, or of any.
    pub(super) fn pop_coldest(&mut self, bytes: Option<usize>) -> Option<S> {
        let bytes = bytes.unwrap_or(self.items[self.coldest?].bytes);
        let index = self.size(bytes).queue.pop_front()?;
        let storage = self.unlink(index);
        if self.items.is_empty() && self.items.capacity() > SPARE_SIZES {
            self.items = Slab::new();
            self.sizes.values_mut().for_each(|size| size.queue = VecDeque::new());
        }
        Some(storage)
    }

    pub(super) fn size(&mut self, bytes: usize) -> &mut Size {
        // Twice the items, so that each sweep is paid for by the sizes that it removes.
        if self.sizes.len() > SPARE_SIZES + 2 * self.items.len() && !self.sizes.contains_key(&bytes) {
            self.sizes.retain(|_, size| !size.queue.is_empty());
        }
        self.sizes.entry(bytes).or_default()
    }

    fn count(&mut self, bytes: usize, count: impl Fn(&mut PoolStats)) {
        count(&mut self.total);
        count(&mut self.size(bytes).stats);
    }

    fn unlink(&mut self, index: usize) -> S {
        let Item { storage, bytes, overhead, colder, warmer } = self.items.remove(index);
        *colder.map_or(&mut self.coldest, |colder| &mut self.items[colder].warmer) = warmer;
        *warmer.map_or(&mut self.warmest, |warmer| &mut self.items[warmer].colder) = colder;
        self.overhead -= overhead;
        self.count(bytes, |stats| {
            stats.pooled_tensors -= 1;
            stats.pooled_bytes -= bytes;
        });
        storage
    }
}
