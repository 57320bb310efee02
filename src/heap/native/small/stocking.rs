//! How many blocks of each class a thread keeps.
//!
//! A bin starts with no room. It grows while it keeps running dry or full, up to a batch that makes the
//! pool's lock cheap, and beyond that only if it swings between the two. A thread that frees much and
//! allocates nothing shrinks all its bins, since each block that it keeps pins a slab.

use std::sync::atomic::Ordering::Relaxed;

use super::SmallBlocks;
use super::bin::{Miss, Slot};
use super::caches::WORTH_SWEEPING;
use super::class::Class;
use super::thread_cache::{Locked, Owner};
use crate::heap::native::keeper::Call;
use crate::heap::native::misuse::UNCACHED;
use crate::os::{Addr, Os};

/// The most that one thread's bins may hold: hits against memory that no other thread can use.
pub const THREAD_BYTES: usize = 4 << 20;

/// A thread that gives back this much without once running dry is only freeing.
const DRAINING_BYTES: usize = 2 << 20;

/// A capacity: so many bytes of blocks, within bounds on their number.
struct Capacity {
    bytes: usize,
    least: usize,
    most: usize,
}

const FIRST: Capacity = Capacity { bytes: 2 << 10, least: 1, most: 16 };
const DRAINING: Capacity = Capacity { bytes: 8 << 10, least: 0, most: 32 };
const BATCH: Capacity = Capacity { bytes: 32 << 10, least: 1, most: 256 };
const SWINGING: Capacity = Capacity { bytes: 1 << 20, least: 2, most: 2048 };

impl Capacity {
    fn of(&self, class: Class) -> usize {
        if class.is_span() { self.least } else { class.block_at(self.bytes).max(self.least).min(self.most) }
    }
}

impl<O: Os> SmallBlocks<'_, O> {
    /// Goes on with a pop that missed. For a class of spans, it takes no new ones.
    pub fn refill(self, owner: Owner, class: Class, Miss(block): Miss) -> Option<Addr> {
        let Some(mut cache) = owner.settle(class, -1) else { return Some(block) };
        cache.pop(class).or_else(|| {
            cache.state.drained_bytes = 0;
            let is_swinging = std::mem::take(&mut cache.state.overflowed[class.index()]);
            self.grow(&mut cache, class, if is_swinging { &SWINGING } else { &BATCH });
            let (capacity, shard) = (cache.bin(class).capacity(), cache.state.shard);
            if capacity <= 2 {
                return self.take_one(shard, class);
            }
            let batch = (capacity / 2).min(BATCH.of(class));
            cache.refill(class, batch, |slots| self.slabs.take(self.pages, shard, class, slots));
            cache.pop(class)
        })
    }

    /// Goes on with a push that missed.
    ///
    /// # Safety
    ///
    /// The caller owned the block, which is of `class`, and has no more use for it.
    pub unsafe fn overflow(self, owner: Owner, class: Class, Miss(block): Miss) {
        let Some(mut cache) = owner.settle(class, 1) else { return };
        let is_draining = cache.state.drained_bytes >= DRAINING_BYTES;
        let ceiling = if is_draining { &DRAINING } else { &BATCH };
        if cache.push(class, block) || self.grow(&mut cache, class, ceiling) && cache.push(class, block) {
            return;
        }
        cache.state.overflowed[class.index()] = !is_draining;
        let capacity = cache.bin(class).capacity();
        let keep = if is_draining { 0 } else { capacity - capacity.div_ceil(2).min(BATCH.of(class)) };
        self.flush(&cache, class, keep);
        // A few tensors that are freed in a row say nothing of the thread.
        if !class.is_span() && !is_draining {
            cache.state.drained_bytes += (capacity - keep).max(1) * class.size();
            if cache.state.drained_bytes >= DRAINING_BYTES {
                Class::with_spans().for_each(|class| self.shrink(&mut cache, class, DRAINING.of(class)));
            }
        }
        if !cache.push(class, block) {
            // SAFETY: the caller's contract.
            unsafe { self.give_back(class, &[Slot::of(block)]) };
        }
    }

    fn flush(self, cache: &Locked, class: Class, keep: usize) {
        // SAFETY: a bin holds free blocks of its class, and these leave it.
        cache.drain(class, keep, |blocks| unsafe { self.give_back(class, blocks) });
    }

    /// Doubles a bin's capacity if it is under `ceiling`, and says whether it did.
    fn grow(self, cache: &mut Locked, class: Class, ceiling: &Capacity) -> bool {
        let old = cache.bin(class).capacity();
        let new = (2 * old).max(FIRST.of(class)).min(ceiling.of(class));
        if UNCACHED || new <= old || self.caches.shortages.load(Relaxed) > 0 {
            return false;
        }
        // Without a background thread, it takes the freeing of spans to give idle memory back.
        if class.is_span() && !self.pages.settings().background_thread {
            return false;
        }
        let more = (new - old) * class.size();
        while cache.state.capacity_bytes + more > THREAD_BYTES {
            for other in Class::with_spans().filter(|&other| other != class) {
                self.shrink(cache, other, cache.bin(other).capacity() / 2);
            }
        }
        let has_grown = cache.set_capacity(class, new);
        if has_grown && self.caches.stock.fetch_add(more, Relaxed) + more > WORTH_SWEEPING {
            self.pages.bell.ring(Call::STOCK);
        }
        has_grown
    }

    fn shrink(self, cache: &mut Locked, class: Class, capacity: usize) {
        if let Some(less @ 1..) = cache.bin(class).capacity().checked_sub(capacity) {
            self.flush(cache, class, capacity);
            cache.set_capacity(class, capacity);
            self.caches.stock.fetch_sub(less * class.size(), Relaxed);
        }
    }
}
