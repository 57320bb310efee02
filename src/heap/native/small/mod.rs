//! Small blocks: size classes, slabs of them, and each thread's cache.

mod bin;
mod caches;
mod class;
mod slabs;
mod stocking;
mod thread_cache;

use std::sync::atomic::Ordering::Relaxed;

pub use bin::Miss;
use bin::Slot;
pub use caches::Caches;
pub use class::Class;
use slabs::Shard;
pub use slabs::Slabs;
pub use thread_cache::Owner;

use super::pages::PageHeap;
use crate::os::{Addr, Extent, Os};

/// The parts of a heap that its threads' caches draw on.
pub struct SmallBlocks<'a, O> {
    pub caches: &'a Caches,
    pub slabs: &'a Slabs,
    pub pages: &'a PageHeap<O>,
}

impl<O> Clone for SmallBlocks<'_, O> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<O> Copy for SmallBlocks<'_, O> {}

impl<O: Os> SmallBlocks<'_, O> {
    /// For a class of spans, only what the cache holds.
    #[inline]
    pub fn allocate(self, cache: Option<Owner>, class: Class) -> Option<Addr> {
        let Some(owner) = cache else { return self.take_one(Shard::COMMON, class) };
        // SAFETY: `refill` settles the miss.
        unsafe { owner.pop(class) }.map_or_else(|miss| self.refill(owner, class, miss), Some)
    }

    /// # Safety
    ///
    /// The caller owns the block, which is of `class`, and has no more use for it.
    #[inline]
    pub unsafe fn free(self, cache: Option<Owner>, class: Class, block: Addr) {
        // SAFETY: the caller's contract, and `overflow` settles the miss.
        unsafe {
            match cache {
                Some(owner) => {
                    owner.push(class, block).unwrap_or_else(|miss| self.overflow(owner, class, miss))
                }
                None => self.give_back(class, &[Slot::of(block)]),
            }
        }
    }

    /// Shows `visit` each block in a thread's cache.
    pub fn for_each_cached(self, owner: Owner, mut visit: impl FnMut(Extent)) {
        let cache = owner.lock();
        for class in Class::with_spans() {
            for block in cache.blocks(class).iter().map(Slot::get) {
                let span = self.pages.map.get(block).filter(|_| class.is_span());
                visit(span.map_or(Extent::new(block, class.size()), |span| span.extent()));
            }
        }
        #[cfg(any(test, feature = "_fuzz"))]
        {
            let capacity: usize =
                Class::with_spans().map(|class| cache.bin(class).capacity() * class.size()).sum();
            assert!(cache.state.capacity_bytes == capacity && capacity <= stocking::THREAD_BYTES);
        }
    }

    fn take_one(self, shard: Shard, class: Class) -> Option<Addr> {
        let block = [Slot::default()];
        (!class.is_span() && self.slabs.take(self.pages, shard, class, &block) == 1).then(|| block[0].get())
    }

    /// # Safety
    ///
    /// The caller owns the blocks, which are of `class`, and has no more use for them.
    unsafe fn give_back(self, class: Class, blocks: &[Slot]) {
        if !class.is_span() {
            // SAFETY: the same contract.
            return unsafe { self.slabs.give_back(self.pages, class, blocks) };
        }
        for span in blocks.iter().filter_map(|block| self.pages.map.get(block.get())) {
            span.is_cached.store(false, Relaxed);
            // SAFETY: the caller's contract; the block is all that is in the span.
            unsafe { self.pages.free(span) };
        }
    }
}
