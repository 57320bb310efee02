//! The pool's idle storage, by size and by age.

use std::collections::VecDeque;

use hashbrown::HashMap;

use super::super::slab::Slab;
use crate::sync::{Mutex, lock};

/// How many sizes with nothing pooled keep their statistics and their queue. More helps a program that
/// cycles through very many sizes to stay free of allocations, and costs about 100 bytes for each.
const SPARE_SIZES: usize = 4096;

/// Items of type `S`, each with a size. They are always dropped with the lock released.
pub(crate) struct Shelf<S> {
    max_bytes: usize,
    max_per_size: usize,
    state: Mutex<State<S>>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub(crate) hits: u64,
    pub(crate) misses: u64,
    pub(crate) returns: u64,
    pub(crate) items: usize,
}

/// Every item is in its size's queue and in the list by age, in the same order. `bytes` is their total.
struct State<S> {
    items: Slab<Item<S>>,
    sizes: HashMap<usize, Size>,
    coldest: Option<usize>,
    warmest: Option<usize>,
    bytes: usize,
    total: Counts,
}

struct Item<S> {
    storage: S,
    bytes: usize,
    colder: Option<usize>,
    warmer: Option<usize>,
}

#[derive(Default)]
struct Size {
    /// Coldest first.
    queue: VecDeque<usize>,
    counts: Counts,
}

impl<S> Shelf<S> {
    pub(crate) fn new(max_bytes: usize, max_per_size: usize) -> Self {
        let (items, sizes, total) = Default::default();
        let state = State { items, sizes, coldest: None, warmest: None, bytes: 0, total };
        Self { max_bytes, max_per_size, state: Mutex::new(state) }
    }

    /// The warmest item of this size. Counts a hit or a miss.
    pub(crate) fn take(&self, bytes: usize) -> Option<S> {
        let state = &mut *lock(&self.state);
        let size = state.size(bytes);
        let Some(index) = size.queue.pop_back() else {
            size.counts.misses += 1;
            state.total.misses += 1;
            return None;
        };
        size.counts.hits += 1;
        state.total.hits += 1;
        Some(state.unlink(index).0)
    }

    /// Adds an item, in place of the coldest ones if a limit demands it. False if it can never fit.
    pub(crate) fn put(&self, storage: S, bytes: usize) -> bool {
        if bytes > self.max_bytes || self.max_per_size == 0 {
            return false;
        }
        loop {
            let mut state = lock(&self.state);
            let (has_room, index) = (bytes <= self.max_bytes - state.bytes, state.items.next_index());
            let size = state.size(bytes);
            let displaced = if size.queue.len() >= self.max_per_size {
                state.pop_coldest_of(bytes)
            } else if has_room {
                size.queue.push_back(index);
                size.counts.returns += 1;
                state.link(storage, bytes);
                return true;
            } else {
                state.pop_coldest()
            };
            drop(state);
            drop(displaced);
        }
    }

    /// Drops the coldest item, and returns its size.
    pub(crate) fn drop_coldest(&self) -> Option<usize> {
        let coldest = lock(&self.state).pop_coldest();
        coldest.map(|(_storage, bytes)| bytes)
    }

    pub(crate) fn bytes(&self) -> usize {
        lock(&self.state).bytes
    }

    /// The totals, and the bytes.
    pub(crate) fn totals(&self) -> (Counts, usize) {
        let state = lock(&self.state);
        (state.total, state.bytes)
    }

    /// In no order.
    pub(crate) fn by_size(&self) -> Vec<(usize, Counts)> {
        let counts = |size: &Size| Counts { items: size.queue.len(), ..size.counts };
        lock(&self.state).sizes.iter().map(|(&bytes, size)| (bytes, counts(size))).collect()
    }
}

impl<S> State<S> {
    fn size(&mut self, bytes: usize) -> &mut Size {
        // Twice the items, so that each sweep is paid for by the sizes that it removes.
        if self.sizes.len() > SPARE_SIZES + 2 * self.total.items && !self.sizes.contains_key(&bytes) {
            self.sizes.retain(|_, size| !size.queue.is_empty());
        }
        self.sizes.entry(bytes).or_default()
    }

    fn pop_coldest(&mut self) -> Option<(S, usize)> {
        self.pop_coldest_of(self.items[self.coldest?].bytes)
    }

    fn pop_coldest_of(&mut self, bytes: usize) -> Option<(S, usize)> {
        let index = self.sizes.get_mut(&bytes)?.queue.pop_front()?;
        Some(self.unlink(index))
    }

    fn link(&mut self, storage: S, bytes: usize) {
        let index = self.items.insert(Item { storage, bytes, colder: self.warmest, warmer: None });
        match self.warmest.replace(index) {
            Some(colder) => self.items[colder].warmer = Some(index),
            None => self.coldest = Some(index),
        }
        self.bytes += bytes;
        self.total.items += 1;
        self.total.returns += 1;
    }

    fn unlink(&mut self, index: usize) -> (S, usize) {
        let Item { storage, bytes, colder, warmer } = self.items.remove(index);
        match colder {
            Some(colder) => self.items[colder].warmer = warmer,
            None => self.coldest = warmer,
        }
        match warmer {
            Some(warmer) => self.items[warmer].colder = colder,
            None => self.warmest = colder,
        }
        self.bytes -= bytes;
        self.total.items -= 1;
        (storage, bytes)
    }
}
