//! A thread's free blocks, and how many of each class it keeps.
//!
//! A bin starts with no room. It grows while it keeps running dry or full, up to a batch that makes the
//! pool's lock cheap, and beyond that only if it swings between the two. A thread that frees much and
//! allocates nothing shrinks all its bins, since each block that it keeps pins a slab.

use std::alloc::Layout;
use std::cell::Cell;

use super::bin::Bin;
use super::class::{self, Class};
use super::slabs::{Shard, Slabs};
use crate::heap::native::pages::PageHeap;
use crate::os::{Addr, Extent, Os, sanitizer};

/// The most that one thread's bins may hold: hits against memory that no other thread can use.
const THREAD_BYTES: usize = 4 << 20;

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
const SWINGING: Capacity = Capacity { bytes: 1 << 20, least: 1, most: 2048 };

impl Capacity {
    fn of(&self, class: Class) -> usize {
        class.block_at(self.bytes).max(self.least).min(self.most)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Life {
    /// It has not needed the heap yet.
    New,
    Caching(Shard),
    /// Its exit has run, or cannot be watched for: every block goes straight to and from the pools.
    Uncached,
}

/// Only its own thread touches it, and nothing points to it.
#[repr(C)]
pub struct ThreadCache {
    bins: [Bin; class::COUNT],
    life: Cell<Life>,
    /// The bytes that the bins would hold if all were full.
    capacity_bytes: Cell<usize>,
    /// The bytes given back since a bin last ran dry.
    drained_bytes: Cell<usize>,
}

impl ThreadCache {
    pub const fn new() -> Self {
        Self {
            bins: [const { Bin::new() }; class::COUNT],
            life: Cell::new(Life::New),
            capacity_bytes: Cell::new(0),
            drained_bytes: Cell::new(0),
        }
    }

    #[inline(always)]
    pub fn bin(&self, class: Class) -> &Bin {
        &self.bins[class.index()]
    }

    pub fn is_new(&self) -> bool {
        self.life.get() == Life::New
    }

    /// The bytes of its free blocks, and of the arrays that list them.
    pub fn bytes(&self) -> usize {
        Class::all().map(|class| self.bin(class).len() * class.size() + self.bin(class).storage().len()).sum()
    }

    /// Checks its accounts, and lists all the blocks that it holds.
    #[cfg(any(test, fuzzing))]
    pub fn check(&self) -> Vec<Extent> {
        let capacity_bytes: usize = Class::all().map(|class| self.bin(class).capacity() * class.size()).sum();
        assert!(self.capacity_bytes.get() == capacity_bytes && capacity_bytes <= THREAD_BYTES);
        let mut held = Vec::new();
        for class in Class::all().filter(|&class| !self.bin(class).storage().is_empty()) {
            let bin = self.bin(class);
            assert!(bin.len() <= bin.capacity() && bin.capacity() * size_of::<Addr>() <= bin.storage().len());
            let blocks: Vec<Addr> = std::iter::from_fn(|| bin.pop()).collect();
            assert!(blocks.iter().rev().all(|&block| bin.push(block)));
            held.extend(blocks.into_iter().map(|block| Extent::new(block, class.size())));
            held.push(bin.storage());
        }
        held
    }
}

/// A thread's cache, with the heap that it belongs to.
pub struct SmallBlocks<'a, O> {
    pub cache: &'a ThreadCache,
    pub slabs: &'a Slabs,
    pub pages: &'a PageHeap<O>,
}

impl<O: Os> SmallBlocks<'_, O> {
    /// The thread must call [`SmallBlocks::stop_caching`] before it exits.
    pub fn start_caching(&self) {
        self.cache.life.set(Life::Caching(self.slabs.join()));
    }

    pub fn stop_caching(&self) {
        self.empty();
        if let Life::Caching(shard) = self.cache.life.replace(Life::Uncached) {
            self.slabs.leave(shard);
        }
    }

    /// Gives back all blocks, and the bins' storage.
    pub fn empty(&self) {
        for class in Class::all().filter(|&class| !self.cache.bin(class).storage().is_empty()) {
            self.shrink(class, 0);
            // SAFETY: the capacity is zero.
            unsafe { self.replace_storage(class, Extent::EMPTY) };
        }
    }

    pub fn allocate(&self, class: Class) -> Option<Addr> {
        let bin = self.cache.bin(class);
        bin.pop().or_else(|| {
            self.cache.drained_bytes.set(0);
            let swinging = bin.overflowed.replace(false);
            self.grow(class, if swinging { &SWINGING } else { &BATCH });
            if bin.capacity() <= 2 {
                return self.take_one(class);
            }
            let batch = (bin.capacity() / 2).min(BATCH.of(class));
            bin.refill(batch, |slots| self.slabs.take(self.pages, self.shard(), class, slots));
            bin.pop()
        })
    }

    /// # Safety
    ///
    /// The caller owns the block, which is of `class`, and has no more use for it.
    pub unsafe fn free(&self, class: Class, block: Addr) {
        let bin = self.cache.bin(class);
        if bin.push(block) {
            return;
        }
        let drained = self.cache.drained_bytes.get();
        let draining = drained >= DRAINING_BYTES;
        if self.grow(class, if draining { &DRAINING } else { &BATCH }) && bin.push(block) {
            return;
        }
        bin.overflowed.set(!draining);
        let keep =
            if draining { 0 } else { bin.capacity() - bin.capacity().div_ceil(2).min(BATCH.of(class)) };
        let drained = drained.saturating_add((bin.len() - keep.min(bin.len())).max(1) * class.size());
        self.cache.drained_bytes.set(drained);
        self.flush(class, keep);
        if !draining && drained >= DRAINING_BYTES {
            Class::all().for_each(|class| self.shrink(class, DRAINING.of(class)));
        }
        if !bin.push(block) {
            // SAFETY: the caller's contract.
            unsafe { self.slabs.give_back(self.pages, class, &mut [block]) };
        }
    }

    fn shard(&self) -> Shard {
        if let Life::Caching(shard) = self.cache.life.get() { shard } else { Shard::COMMON }
    }

    fn take_one(&self, class: Class) -> Option<Addr> {
        let mut block = [Addr(0)];
        (self.slabs.take(self.pages, self.shard(), class, &mut block) == 1).then_some(block[0])
    }

    fn flush(&self, class: Class, keep: usize) {
        // SAFETY: a bin holds free blocks of its class, and these leave it.
        self.cache
            .bin(class)
            .drain(keep, |blocks| unsafe { self.slabs.give_back(self.pages, class, blocks) });
    }

    /// Doubles a bin's capacity if it is under `ceiling`, and says whether it did.
    fn grow(&self, class: Class, ceiling: &Capacity) -> bool {
        let bin = self.cache.bin(class);
        let capacity = (2 * bin.capacity()).max(FIRST.of(class)).min(ceiling.of(class));
        if capacity <= bin.capacity() || !matches!(self.cache.life.get(), Life::Caching(_)) {
            return false;
        }
        if capacity * size_of::<Addr>() > bin.storage().len() {
            let Some(storage) = self.new_storage(capacity) else { return false };
            // SAFETY: it is a block of our own, with room for more than the present capacity.
            unsafe { self.replace_storage(class, storage) };
        }
        let others = || self.cache.capacity_bytes.get() - bin.capacity() * class.size();
        while others() + capacity * class.size() > THREAD_BYTES {
            for other in Class::all().filter(|&other| other != class) {
                self.shrink(other, self.cache.bin(other).capacity() / 2);
            }
        }
        self.set_capacity(class, capacity);
        true
    }

    fn shrink(&self, class: Class, capacity: usize) {
        if capacity < self.cache.bin(class).capacity() {
            self.flush(class, capacity);
            self.set_capacity(class, capacity);
        }
    }

    fn set_capacity(&self, class: Class, capacity: usize) {
        let bin = self.cache.bin(class);
        let others = self.cache.capacity_bytes.get() - bin.capacity() * class.size();
        bin.set_capacity(capacity);
        self.cache.capacity_bytes.set(others + bin.capacity() * class.size());
    }

    /// Storage comes in few sizes, each eight times the last, so that it is seldom replaced.
    fn new_storage(&self, capacity: usize) -> Option<Extent> {
        let slots = [32, 256, SWINGING.most].into_iter().find(|&slots| slots >= capacity)?;
        let len = slots * size_of::<Addr>();
        let storage = Extent::new(self.take_one(storage_class(len)?)?, len);
        sanitizer::allow(storage);
        Some(storage)
    }

    /// # Safety
    ///
    /// `storage` is empty or from [`SmallBlocks::new_storage`], and has room for the bin's capacity.
    unsafe fn replace_storage(&self, class: Class, storage: Extent) {
        // SAFETY: the caller's contract. Mapped memory is initialised, whatever it holds.
        let old = unsafe { self.cache.bin(class).replace_storage(storage) };
        if let Some(class) = storage_class(old.len()) {
            sanitizer::forbid(old);
            // SAFETY: `new_storage` took it from that class, and the bin has let go of it.
            unsafe { self.slabs.give_back(self.pages, class, &mut [old.start]) };
        }
    }
}

fn storage_class(len: usize) -> Option<Class> {
    Class::of(Layout::from_size_align(len, align_of::<Addr>()).ok()?)
}
