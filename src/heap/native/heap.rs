//! One whole heap: which tier serves a layout, and what to do when memory runs out.

use std::alloc::Layout;
use std::ptr;

use super::Contents;
use super::large::LargeBlocks;
use super::misuse::CHECKED;
use super::pages::PageHeap;
use super::small::{Class, Slabs, SmallBlocks, ThreadCache};
use super::zeroing::Sparseness;
use crate::heap::Stats;
use crate::os::{Addr, Extent, Os, Refusal, sanitizer};

/// Each method takes the calling thread's cache, which must never be used with another heap.
pub struct Heap<O> {
    pub pages: PageHeap<O>,
    pub slabs: Slabs,
    sparseness: Sparseness,
}

impl<O: Os> Heap<O> {
    pub const fn new(os: O, background_entry: fn()) -> Self {
        Self {
            pages: PageHeap::new(os, background_entry),
            slabs: Slabs::new(),
            sparseness: Sparseness::new(),
        }
    }

    pub fn allocate(&self, cache: &ThreadCache, layout: Layout, contents: Contents) -> Option<Addr> {
        match self.try_allocate(cache, layout, contents) {
            Ok(block) => Some(block),
            Err(Refusal::Exhausted) => self.allocate_after_dropping_caches(cache, layout, contents),
            Err(Refusal::TooLarge) => None,
        }
    }

    /// # Safety
    ///
    /// The caller owns the block, which `layout` fits, and has no more use for it.
    pub unsafe fn free(&self, cache: &ThreadCache, block: Addr, layout: Layout) {
        let extent = Extent::new(block, layout.size());
        match class_of(layout) {
            Some(class) => {
                sanitizer::forbid(Extent::new(block, class.size()));
                // SAFETY: the caller's contract; every layout that fits a block names its class.
                unsafe { self.small(cache).free(class, block) }
            }
            // SAFETY: the caller's contract.
            None => unsafe { self.large().free(extent) },
        }
    }

    /// On failure the old block is as it was.
    ///
    /// # Safety
    ///
    /// The caller owns the block, which `old` fits. On success it owns the one returned instead.
    pub unsafe fn reallocate(
        &self,
        cache: &ThreadCache,
        block: Addr,
        old: Layout,
        new: Layout,
    ) -> Option<Addr> {
        if CHECKED {
            match class_of(old) {
                Some(class) => self.slabs.expect_taken(&self.pages, class, block),
                None => _ = self.large().span_of(Extent::new(block, old.size())),
            }
        }
        let resized = match (class_of(old), class_of(new)) {
            (Some(from), Some(to)) if from == to => {
                sanitizer::forbid(Extent::new(block, to.size()));
                sanitizer::allow(Extent::new(block, new.size()));
                Some(block)
            }
            // SAFETY: the caller's contract.
            (None, None) => unsafe { self.large().resize(Extent::new(block, old.size()), new) },
            _ => None,
        };
        resized.or_else(|| {
            let moved = self.allocate(cache, new, Contents::Any)?;
            // SAFETY: the caller owns the old block and we the new, and both hold the bytes copied.
            unsafe {
                ptr::copy_nonoverlapping::<u8>(block.as_ptr(), moved.as_ptr(), old.size().min(new.size()));
                self.free(cache, block, old);
            }
            Some(moved)
        })
    }

    pub fn trim(&self, cache: &ThreadCache) {
        self.small(cache).empty();
        self.pages.await_transit();
        self.pages.trim();
    }

    pub fn stats(&self, cache: &ThreadCache) -> Stats {
        let free_in_slabs = self.slabs.free_bytes() + cache.bytes();
        let mut stats = self.pages.stats();
        // Other threads may have freed slabs between the two readings.
        let free_in_slabs = free_in_slabs.min(stats.live_bytes);
        stats.live_bytes -= free_in_slabs;
        stats.cached_bytes += free_in_slabs;
        stats
    }

    pub fn small<'a>(&'a self, cache: &'a ThreadCache) -> SmallBlocks<'a, O> {
        SmallBlocks { cache, slabs: &self.slabs, pages: &self.pages }
    }

    fn large(&self) -> LargeBlocks<'_, O> {
        LargeBlocks { pages: &self.pages, sparseness: &self.sparseness }
    }

    fn try_allocate(&self, cache: &ThreadCache, layout: Layout, contents: Contents) -> Result<Addr, Refusal> {
        let Some(class) = class_of(layout) else { return self.large().allocate(layout, contents) };
        let block = self.small(cache).allocate(class).ok_or(Refusal::Exhausted)?;
        sanitizer::forbid(Extent::new(block, class.size()));
        sanitizer::allow(Extent::new(block, layout.size()));
        if contents == Contents::Zeros {
            // SAFETY: the block is ours, and holds the layout.
            unsafe { block.as_ptr::<u8>().write_bytes(0, layout.size()) };
        }
        Ok(block)
    }

    #[cold]
    fn allocate_after_dropping_caches(
        &self,
        cache: &ThreadCache,
        layout: Layout,
        contents: Contents,
    ) -> Option<Addr> {
        self.small(cache).empty();
        self.pages.await_transit();
        self.try_allocate(cache, layout, contents).ok().or_else(|| {
            self.pages.unmap_free_frames();
            self.try_allocate(cache, layout, contents).ok()
        })
    }
}

/// The class that serves `layout`, or none if it is large.
#[inline]
pub fn class_of(layout: Layout) -> Option<Class> {
    if !sanitizer::ENABLED {
        return Class::of(layout);
    }
    Class::of(Layout::from_size_align(sanitizer::with_red_zone(layout.size()), layout.align()).ok()?)
}
