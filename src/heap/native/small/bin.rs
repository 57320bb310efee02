//! A thread's stack of free blocks of one class, which another thread can take away. `loom-tests/` checks this file.
//!
//! It is an array of addresses, not a list through the blocks: popping never waits for a cold block's memory,
//! and a write after free cannot derail it.
//!
//! The owner uses no lock and no atomic read-modify-write. It first uses the slot and moves `top`, and only then
//! checks the bound. A thief first closes the bounds, then makes every thread run a fence, and then reads `top`. So
//! either the thief sees the move, or the owner sees a [`Miss`]. With a miss, the owner takes the lock that the thief
//! holds, and finds out whether its move was seen.

use std::ops::Range;

use crate::os::{Addr, half_fence};
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicU32, AtomicUsize};

#[derive(Default)]
pub struct Slot(AtomicUsize);

impl Slot {
    pub fn of(block: Addr) -> Self {
        Self(AtomicUsize::new(block.0))
    }

    #[inline(always)]
    pub fn get(&self) -> Addr {
        Addr(self.0.load(Relaxed))
    }

    #[inline(always)]
    pub fn set(&self, block: Addr) {
        self.0.store(block.0, Relaxed);
    }
}

/// Its blocks are in the slots above `bottom`, up to `top`. A miss may read the slot at `bottom`, and write the one
/// above `limit`. So a bin of zeros is both empty and full, and needs the first two slots to be spare.
///
/// Only the owner writes `top`. The other fields are written under the cache's lock.
#[derive(Default)]
#[repr(C, align(16))]
pub struct Bin {
    top: AtomicU32,
    bottom: AtomicU32,
    limit: AtomicU32,
    /// The `top` up to which a thief has taken the blocks.
    taken: AtomicU32,
}

/// A pop or a push that went beyond its bound. The owner must settle it before it uses the cache again.
#[derive(Clone, Copy)]
#[must_use]
pub struct Miss(pub Addr);

/// What a closed bin's `bottom` and `limit` were.
#[derive(Clone, Copy, Default)]
pub struct Bounds(u32, u32);

impl Bin {
    /// # Safety
    ///
    /// This thread owns the bin, has settled its misses, and has placed it within `slots`.
    #[inline(always)]
    pub unsafe fn pop(&self, slots: &[Slot]) -> Result<Addr, Miss> {
        let top = self.top.load(Relaxed);
        // SAFETY: the caller's contract.
        let block = unsafe { slots.get_unchecked(top as usize) }.get();
        self.top.store(top.wrapping_sub(1), Release);
        half_fence();
        if top > self.bottom.load(Relaxed) { Ok(block) } else { Err(Miss(block)) }
    }

    /// # Safety
    ///
    /// As [`Bin::pop`].
    #[inline(always)]
    pub unsafe fn push(&self, slots: &[Slot], block: Addr) -> Result<(), Miss> {
        let top = self.top.load(Relaxed);
        // SAFETY: the caller's contract.
        unsafe { slots.get_unchecked(top as usize + 1) }.set(block);
        self.top.store(top.wrapping_add(1), Release);
        half_fence();
        if top < self.limit.load(Relaxed) { Ok(()) } else { Err(Miss(block)) }
    }

    /// The block that was pushed last, if it holds any and is open. Otherwise anything.
    ///
    /// # Safety
    ///
    /// As [`Bin::pop`].
    #[inline(always)]
    pub unsafe fn peek(&self, slots: &[Slot]) -> Addr {
        // SAFETY: the caller's contract.
        unsafe { slots.get_unchecked(self.top.load(Relaxed) as usize) }.get()
    }

    /// Makes every pop and push miss, from the thief's next barrier on.
    pub fn close(&self) -> Bounds {
        let bounds = Bounds(self.bottom.load(Relaxed), self.limit.load(Relaxed));
        self.reopen(Bounds(u32::MAX, 0));
        bounds
    }

    pub fn reopen(&self, Bounds(bottom, limit): Bounds) {
        self.bottom.store(bottom, Relaxed);
        self.limit.store(limit, Relaxed);
    }

    /// The slots whose blocks are the thief's, once it has closed the bin and run a barrier.
    pub fn take_all(&self, Bounds(bottom, limit): Bounds) -> Range<usize> {
        let top = self.top.load(Acquire).min(limit).max(bottom);
        self.taken.store(top, Relaxed);
        bottom as usize + 1..top as usize + 1
    }

    /// Whether the thief saw the move that missed. If so, it has happened: a popped block is the owner's, and a
    /// pushed one was taken.
    pub fn was_move_seen(&self) -> bool {
        self.top.load(Relaxed) == self.taken.load(Relaxed)
    }

    // The rest is for the owner, under the lock, while the bin is open.

    /// The slots that hold its blocks, the oldest first.
    pub fn held(&self) -> Range<usize> {
        self.bottom.load(Relaxed) as usize + 1..self.top.load(Relaxed) as usize + 1
    }

    pub fn capacity(&self) -> usize {
        (self.limit.load(Relaxed) - self.bottom.load(Relaxed)) as usize
    }

    /// Moves `top`, as to undo a miss.
    pub fn shift(&self, blocks: isize) {
        self.top.store(self.top.load(Relaxed).wrapping_add_signed(blocks as i32), Relaxed);
    }

    /// Makes it hold the blocks in `held`, with room for `capacity`.
    pub fn place(&self, held: Range<usize>, capacity: usize) {
        self.top.store(held.end as u32 - 1, Relaxed);
        self.reopen(Bounds(held.start as u32 - 1, (held.start - 1 + capacity) as u32));
    }
}
