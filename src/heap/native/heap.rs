//! One whole heap: which tier serves a layout, and what to do when memory runs out.

use std::alloc::Layout;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::Contents;
use super::large::LargeBlocks;
use super::misuse::CHECKED;
use super::pages::PageHeap;
use super::small::{Caches, Class, Miss, Owner, Slabs, SmallBlocks};
use crate::heap::Stats;
use crate::os::{Addr, Extent, Os, Refusal, sanitizer};

/// Most methods take the calling thread's cache, if it has one, which must be of this heap.
pub struct Heap<O> {
    pub pages: PageHeap<O>,
    pub slabs: Slabs,
    pub caches: Caches,
}

impl<O: Os> Heap<O> {
    /// `keeper` calls [`Heap::keep`] on this heap.
    pub const fn new(os: O, keeper: fn()) -> Self {
        Self { pages: PageHeap::new(os, keeper), slabs: Slabs::new(), caches: Caches::new() }
    }

    #[inline]
    pub fn allocate(&self, cache: Option<Owner>, layout: Layout, contents: Contents) -> Option<Addr> {
        let outcome = self.try_allocate(cache, layout, contents);
        self.conclude(cache, layout, contents, outcome)
    }

    /// Goes on with an allocation whose pop has missed.
    pub fn refill(
        &self,
        owner: Owner,
        class: Class,
        miss: Miss,
        layout: Layout,
        contents: Contents,
    ) -> Option<Addr> {
        let outcome = hand_out(self.small().refill(owner, class, miss), class, layout, contents);
        self.conclude(Some(owner), layout, contents, outcome)
    }

    /// # Safety
    ///
    /// The caller owns the block, which `layout` fits, and has no more use for it.
    #[inline]
    pub unsafe fn free(&self, cache: Option<Owner>, block: Addr, layout: Layout) {
        let extent = Extent::new(block, layout.size());
        match class_of(layout) {
            Some(class) => {
                sanitizer::forbid(Extent::new(block, class.size()));
                // SAFETY: the caller's contract; every layout that fits a block names its class.
                unsafe { self.small().free(cache, class, block) }
            }
            // SAFETY: the caller's contract.
            None => unsafe { self.large(cache).free(extent) },
        }
    }

    /// On failure the old block is as it was.
    ///
    /// # Safety
    ///
    /// The caller owns the block, which `old` fits. On success it owns the one returned instead.
    pub unsafe fn reallocate(
        &self,
        cache: Option<Owner>,
        block: Addr,
        old: Layout,
        new: Layout,
    ) -> Option<Addr> {
        if CHECKED {
            match class_of(old) {
                Some(class) => self.slabs.expect_taken(&self.pages, class, block),
                None => _ = self.large(cache).span_of(Extent::new(block, old.size())),
            }
        }
        let (large, extent) = (self.large(cache), Extent::new(block, old.size()));
        let is_large_growth = class_of(old).is_none() && new.size() > old.size();
        let contents =
            if is_large_growth { self.pages.growth_of(large.span_of(extent)) } else { Contents::Any };
        let resized = match (class_of(old), class_of(new)) {
            (Some(from), Some(to)) if from == to => {
                sanitizer::forbid(Extent::new(block, to.size()));
                sanitizer::allow(Extent::new(block, new.size()));
                Some(block)
            }
            // SAFETY: the caller's contract.
            (None, None) => unsafe { large.resize(extent, new, contents) },
            _ => None,
        };
        resized.or_else(|| {
            let moved = self.allocate(cache, new, contents)?;
            // SAFETY: the caller owns the old block and we the new, and both hold the bytes copied.
            unsafe {
                ptr::copy_nonoverlapping::<u8>(block.as_ptr(), moved.as_ptr(), old.size().min(new.size()));
                self.free(cache, block, old);
            }
            Some(moved)
        })
    }

    pub fn trim(&self, cache: Option<Owner>) {
        self.small().empty_all(cache);
        self.slabs.trim(&self.pages);
        self.pages.trim();
    }

    pub fn stats(&self, cache: Option<Owner>) -> Stats {
        let (mut free, purged) = self.slabs.free_bytes();
        cache.into_iter().for_each(|owner| self.small().for_each_cached(owner, |block| free += block.len()));
        let mut stats = self.pages.stats();
        // Other threads may have freed slabs between the two readings.
        let free = free.min(stats.live_bytes);
        stats.live_bytes -= free;
        stats.cached_bytes += free.saturating_sub(purged);
        stats
    }

    /// Takes every lock that a child could need, until [`Heap::after_fork`].
    pub fn before_fork(&self) {
        std::mem::forget(self.caches.roll.lock());
        self.slabs.before_fork();
        self.pages.before_fork();
    }

    /// # Safety
    ///
    /// This thread called [`Heap::before_fork`].
    pub unsafe fn after_fork(&self) {
        // SAFETY: the caller's contract.
        unsafe {
            self.pages.after_fork();
            self.slabs.after_fork();
            drop(self.caches.roll.resume());
        }
    }

    /// For the child of a `fork`.
    pub fn forget_other_threads(&self, cache: Option<Owner>) {
        self.caches.forget_all_but(cache);
        self.pages.forget_other_threads();
    }

    #[inline]
    pub fn small(&self) -> SmallBlocks<'_, O> {
        SmallBlocks { caches: &self.caches, slabs: &self.slabs, pages: &self.pages }
    }

    #[inline]
    pub fn large(&self, cache: Option<Owner>) -> LargeBlocks<'_, O> {
        LargeBlocks { small: self.small(), cache }
    }

    #[inline]
    fn try_allocate(
        &self,
        cache: Option<Owner>,
        layout: Layout,
        contents: Contents,
    ) -> Result<Addr, Refusal> {
        match class_of(layout) {
            Some(class) => hand_out(self.small().allocate(cache, class), class, layout, contents),
            None => self.large(cache).allocate(layout, contents),
        }
    }

    /// What an allocation does once it holds no lock.
    #[inline]
    fn conclude(
        &self,
        cache: Option<Owner>,
        layout: Layout,
        contents: Contents,
        outcome: Result<Addr, Refusal>,
    ) -> Option<Addr> {
        if self.pages.has_grown.load(Relaxed) {
            self.pages.has_grown.store(false, Relaxed);
            self.pages.hire_keeper();
            self.small().sweep_after_growth();
        }
        match outcome {
            Ok(block) => Some(block),
            Err(Refusal::Exhausted) => self.allocate_after_dropping_caches(cache, layout, contents),
            Err(Refusal::TooLarge) => None,
        }
    }

    #[cold]
    fn allocate_after_dropping_caches(
        &self,
        cache: Option<Owner>,
        layout: Layout,
        contents: Contents,
    ) -> Option<Addr> {
        self.small().without_caches(cache, || {
            self.pages.await_transit();
            self.try_allocate(cache, layout, contents).ok().or_else(|| {
                self.pages.unmap_free_frames();
                self.try_allocate(cache, layout, contents).ok()
            })
        })
    }
}

/// Readies a block of `class` that has just been taken for `layout`.
#[inline]
fn hand_out(block: Option<Addr>, class: Class, layout: Layout, contents: Contents) -> Result<Addr, Refusal> {
    let block = block.ok_or(Refusal::Exhausted)?;
    sanitizer::forbid(Extent::new(block, class.size()));
    sanitizer::allow(Extent::new(block, layout.size()));
    if contents == Contents::Zeros {
        // SAFETY: the block is ours, and holds the layout.
        unsafe { block.as_ptr::<u8>().write_bytes(0, layout.size()) };
    }
    Ok(block)
}

/// The class that serves `layout`, or none if it is large.
#[inline]
pub fn class_of(layout: Layout) -> Option<Class> {
    if !sanitizer::ENABLED {
        return Class::of(layout);
    }
    Class::of(Layout::from_size_align(sanitizer::with_red_zone(layout.size()), layout.align()).ok()?)
}
