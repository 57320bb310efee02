//! A thread's free blocks. They are listed in a mapping of their own, which no overrun of a block can reach, and which
//! outlives a thread that exits unnoticed.

use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::bin::{Bin, Bounds, Miss, Slot};
use super::class::{self, Class};
use super::slabs::Shard;
use crate::os::{Addr, Extent, Guard, Lock, Os};

/// Enough for every bin to grow to its greatest capacity. Only those that are used take memory.
const SLOTS: usize = 96 << 10;

/// Zeros are an empty one.
#[repr(C)]
pub struct ThreadCache {
    bins: [Bin; class::WITH_SPANS],
    /// The bytes by which the spans that it has lent are longer than their blocks need. Only its owner uses it.
    pub surplus: AtomicUsize,
    /// Where the spans of its owner's last large blocks start. Only its owner uses them.
    pub recent: [AtomicUsize; 2],
    pub(super) state: Lock<State>,
    /// The next in the lists of all caches and of spare ones, under their lock.
    pub(super) next: [AtomicPtr<Self>; 2],
    slots: [Slot; SLOTS],
}

pub struct State {
    pub shard: Shard,
    /// Whether its bins are closed, and its owner has yet to find out.
    is_robbed: bool,
    /// Whether its owner has been here since the last sweep.
    pub is_active: bool,
    /// The bytes that the bins would hold if all were full.
    pub capacity_bytes: usize,
    /// The bytes given back since a bin last ran dry.
    pub drained_bytes: usize,
    /// After the two spare ones.
    slots_used: usize,
    /// The greatest capacity that each bin has slots for.
    room: [u16; class::WITH_SPANS],
    /// Whether each bin has had to give blocks away since it last ran dry.
    pub overflowed: [bool; class::WITH_SPANS],
}

/// The right to pop and push. It stays on one thread.
#[derive(Clone, Copy)]
pub struct Owner(&'static ThreadCache, PhantomData<*const ()>);

/// A cache whose bins are open, in its owner's hands alone.
pub struct Locked {
    cache: &'static ThreadCache,
    pub state: Guard<'static, State>,
}

impl Deref for Owner {
    type Target = ThreadCache;

    fn deref(&self) -> &ThreadCache {
        self.0
    }
}

impl Owner {
    /// # Safety
    ///
    /// No other thread owns the cache, for as long as this is used.
    pub(super) unsafe fn new(cache: &'static ThreadCache) -> Self {
        Self(cache, PhantomData)
    }

    pub(super) fn cache(self) -> &'static ThreadCache {
        self.0
    }

    /// # Safety
    ///
    /// A miss is passed to [`Owner::settle`] before the cache is used again.
    #[inline(always)]
    pub unsafe fn pop(self, class: Class) -> Result<Addr, Miss> {
        // SAFETY: the caller's contract, and `Locked` places bins only within the slots.
        unsafe { self.0.bins[class.index()].pop(&self.0.slots) }
    }

    /// # Safety
    ///
    /// As [`Owner::pop`].
    #[inline(always)]
    pub unsafe fn push(self, class: Class, block: Addr) -> Result<(), Miss> {
        // SAFETY: as in `pop`.
        unsafe { self.0.bins[class.index()].push(&self.0.slots, block) }
    }

    /// A quick guess at [`Owner::was_freed_last`], which errs only towards yes.
    #[inline(always)]
    pub fn may_be_freed_last(self, class: Class, block: Addr) -> bool {
        // SAFETY: as in `pop`, whose callers have settled their misses.
        unsafe { self.0.bins[class.index()].peek(&self.0.slots) == block }
    }

    pub fn was_freed_last(self, class: Class, block: Addr) -> bool {
        self.may_be_freed_last(class, block)
            && self.lock().blocks(class).last().is_some_and(|last| last.get() == block)
    }

    /// Locks it after a miss that moved a bin's top by `step`. None if the pop or push has happened after all.
    pub(super) fn settle(self, class: Class, step: isize) -> Option<Locked> {
        let (state, bin) = (self.0.state.lock(), &self.0.bins[class.index()]);
        let has_happened = state.is_robbed && bin.was_move_seen();
        bin.shift(-step);
        Some(self.open(state)).filter(|_| !has_happened)
    }

    pub(super) fn lock(self) -> Locked {
        self.open(self.0.state.lock())
    }

    fn open(self, mut state: Guard<'static, State>) -> Locked {
        // All at once, since a push to a closed bin writes a slot that may now be given to another.
        if std::mem::take(&mut state.is_robbed) {
            self.0.bins.iter().for_each(|bin| bin.place(1..1, 0));
        }
        state.is_active = true;
        Locked { cache: self.0, state }
    }
}

impl State {
    pub fn has_slots(&self) -> bool {
        self.slots_used > 0
    }
}

impl ThreadCache {
    pub(super) fn map(os: &impl Os) -> Option<&'static Self> {
        let mapping = os.map(size_of::<Self>().next_multiple_of(os.page_size()))?;
        // SAFETY: it is mapped for good, and zeros are a valid cache.
        Some(unsafe { &*mapping.start.as_ptr() })
    }

    /// Hands all its blocks to `take`, and forgets its capacities. It fails if `barrier` does, which must have the
    /// owner run a full fence unless that is the caller or there is none.
    pub(super) fn rob(
        &self,
        state: &mut State,
        barrier: impl FnOnce() -> bool,
        mut take: impl FnMut(Class, &[Slot]),
    ) -> bool {
        if !state.has_slots() {
            return true;
        }
        let bounds: [Bounds; class::WITH_SPANS] = std::array::from_fn(|index| self.bins[index].close());
        if !barrier() {
            self.bins.iter().zip(bounds).for_each(|(bin, bounds)| bin.reopen(bounds));
            return false;
        }
        for ((class, bin), bounds) in Class::with_spans().zip(&self.bins).zip(bounds) {
            take(class, &self.slots[bin.take_all(bounds)]);
        }
        (state.is_robbed, state.capacity_bytes, state.drained_bytes, state.slots_used) = (true, 0, 0, 0);
        (state.room, state.overflowed) = ([0; _], [false; _]);
        true
    }

    /// Gives back the memory of its slots, unless they are in use.
    pub(super) fn purge_slots(&self, state: &State, os: &impl Os) {
        let pages = Extent::new(Addr::of(self.slots.as_ptr().cast_mut()), size_of_val(&self.slots))
            .inner(os.page_size());
        if !state.has_slots() {
            // SAFETY: they are atomic, and what a miss reads from them or writes to them now is not used.
            unsafe { os.purge(pages) };
        }
    }
}

impl Locked {
    pub fn bin(&self, class: Class) -> &Bin {
        &self.cache.bins[class.index()]
    }

    /// Its blocks, the oldest first.
    pub fn blocks(&self, class: Class) -> &'static [Slot] {
        &self.cache.slots[self.bin(class).held()]
    }

    pub fn pop(&self, class: Class) -> Option<Addr> {
        let block = self.blocks(class).last()?.get();
        self.bin(class).shift(-1);
        Some(block)
    }

    /// False if it is full.
    pub fn push(&self, class: Class, block: Addr) -> bool {
        self.refill(class, 1, |slots| slots.iter().map(|slot| slot.set(block)).count()) == 1
    }

    /// Lets `fill` write up to `most` more blocks and say how many. The first is popped first.
    pub fn refill(&self, class: Class, most: usize, fill: impl FnOnce(&[Slot]) -> usize) -> usize {
        let (bin, held) = (self.bin(class), self.bin(class).held());
        let slots = &self.cache.slots[held.end..][..most.min(bin.capacity() - held.len())];
        let filled = &slots[..fill(slots)];
        for (low, high) in filled.iter().zip(filled.iter().rev()).take(filled.len() / 2) {
            let block = low.get();
            low.set(high.get());
            high.set(block);
        }
        bin.shift(filled.len() as isize);
        filled.len()
    }

    /// Hands all but the newest `keep` blocks to `take`.
    pub fn drain(&self, class: Class, keep: usize, take: impl FnOnce(&[Slot])) {
        let (bin, held) = (self.bin(class), self.bin(class).held());
        let surplus = held.len().saturating_sub(keep);
        if surplus > 0 {
            take(&self.blocks(class)[..surplus]);
            self.relocate(class, held.start + surplus..held.end, held.start, bin.capacity());
        }
    }

    /// `capacity` must hold its blocks. False if there are no slots for it.
    pub fn set_capacity(&mut self, class: Class, capacity: usize) -> bool {
        let held = self.bin(class).held();
        let mut start = held.start;
        if capacity > usize::from(self.state.room[class.index()]) {
            // Few sizes, each eight times the last, so that a bin seldom moves.
            let room = [4, 32, 256, 2048].into_iter().find(|&room| room >= capacity).unwrap_or(SLOTS);
            start = 2 + self.state.slots_used;
            if start + room >= SLOTS {
                return false;
            }
            self.state.slots_used += room + 1;
            self.state.room[class.index()] = room as u16;
        }
        self.state.capacity_bytes += capacity * class.size();
        self.state.capacity_bytes -= self.bin(class).capacity() * class.size();
        self.relocate(class, held, start, capacity);
        true
    }

    fn relocate(&self, class: Class, blocks: Range<usize>, start: usize, capacity: usize) {
        if start != blocks.start {
            let slots = &self.cache.slots;
            slots[start..].iter().zip(&slots[blocks.clone()]).for_each(|(to, from)| to.set(from.get()));
        }
        self.bin(class).place(start..start + blocks.len(), capacity);
    }
}
