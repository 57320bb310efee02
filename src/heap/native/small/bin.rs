//! A thread's stack of free blocks of one class.

use std::cell::Cell;
use std::{ptr, slice};

use crate::os::{Addr, Extent};

/// An array of addresses, not a list through the blocks: popping never waits for a cold block's memory,
/// and a write after free cannot derail it.
///
/// `bottom <= top <= limit <= bottom + slots`. With no storage all three are null, so that a bin that
/// was never set up is both empty and full, and the fast paths need no other test.
#[repr(C, align(32))]
pub struct Bin {
    top: Cell<*mut Addr>,
    bottom: Cell<*mut Addr>,
    limit: Cell<*mut Addr>,
    slots: Cell<u32>,
    /// Whether it has had to give blocks away since it last ran dry.
    pub overflowed: Cell<bool>,
}

impl Bin {
    pub const fn new() -> Self {
        Self {
            top: Cell::new(ptr::null_mut()),
            bottom: Cell::new(ptr::null_mut()),
            limit: Cell::new(ptr::null_mut()),
            slots: Cell::new(0),
            overflowed: Cell::new(false),
        }
    }

    #[inline(always)]
    pub fn pop(&self) -> Option<Addr> {
        let top = self.top.get();
        // SAFETY: the slots from `bottom` up to `top` hold addresses.
        (top != self.bottom.get()).then(|| unsafe {
            self.top.set(top.sub(1));
            top.sub(1).read()
        })
    }

    /// False if it is full.
    #[inline(always)]
    pub fn push(&self, block: Addr) -> bool {
        let top = self.top.get();
        let has_room = top != self.limit.get();
        if has_room {
            // SAFETY: the slots up to `limit` are in the storage.
            unsafe {
                top.write(block);
                self.top.set(top.add(1));
            }
        }
        has_room
    }

    pub fn len(&self) -> usize {
        (self.top.get().addr() - self.bottom.get().addr()) / size_of::<Addr>()
    }

    pub fn capacity(&self) -> usize {
        (self.limit.get().addr() - self.bottom.get().addr()) / size_of::<Addr>()
    }

    /// Sets the capacity, as far as the contents and the storage allow.
    pub fn set_capacity(&self, capacity: usize) {
        let capacity = capacity.min(self.slots.get() as usize).max(self.len());
        self.limit.set(self.bottom.get().wrapping_add(capacity));
    }

    pub fn storage(&self) -> Extent {
        Extent::new(Addr::of(self.bottom.get()), self.slots.get() as usize * size_of::<Addr>())
    }

    /// Moves to other storage, and returns the old.
    ///
    /// # Safety
    ///
    /// `storage` is aligned, initialised, has room for the capacity, and is the bin's until it is returned.
    pub unsafe fn replace_storage(&self, storage: Extent) -> Extent {
        let (old, len, capacity) = (self.storage(), self.len(), self.capacity());
        let bottom = storage.start.as_ptr::<Addr>();
        if len > 0 {
            // SAFETY: the caller's contract.
            unsafe { ptr::copy_nonoverlapping(self.bottom.get(), bottom, len) };
        }
        self.bottom.set(bottom);
        self.top.set(bottom.wrapping_add(len));
        self.limit.set(bottom.wrapping_add(capacity));
        self.slots.set((storage.len() / size_of::<Addr>()) as u32);
        old
    }

    /// Lets `fill` write up to `most` blocks into an empty bin and say how many. The first is popped first.
    pub fn refill(&self, most: usize, fill: impl FnOnce(&mut [Addr]) -> usize) {
        self.lend(most.min(self.capacity()), |slots| {
            let count = fill(slots);
            slots[..count].reverse();
            count
        });
    }

    /// Hands all but the newest `keep` blocks to `take`.
    pub fn drain(&self, keep: usize, take: impl FnOnce(&mut [Addr])) {
        let surplus = self.len().saturating_sub(keep);
        if surplus > 0 {
            self.lend(self.len(), |blocks| {
                take(&mut blocks[..surplus]);
                blocks.copy_within(surplus.., 0);
                keep
            });
        }
    }

    /// Lends out the first `count` slots, within the capacity, to a function that returns the new length.
    /// It must not use this bin.
    fn lend(&self, count: usize, borrower: impl FnOnce(&mut [Addr]) -> usize) {
        if count > 0 {
            // SAFETY: the slots are in the storage, which is initialised and which only this bin uses.
            let len = borrower(unsafe { slice::from_raw_parts_mut(self.bottom.get(), count) });
            self.top.set(self.bottom.get().wrapping_add(len.min(count)));
        }
    }
}
