//! The list of all threads' caches, through which those that lie unused are emptied.

use std::iter::successors;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::SmallBlocks;
use super::thread_cache::{Owner, State, ThreadCache};
use crate::heap::native::keeper::{Call, Rest};
use crate::os::{Lock, Os};

/// Caches that can hold no more than this between them are left alone.
pub const WORTH_SWEEPING: usize = 6 << 20;

/// While the heap grows, that is less, and a cache is emptied after lying unused for only so long.
const WHILE_GROWING: (usize, Duration) = (2 << 20, Duration::from_millis(10));

/// So many caches of exited threads keep their slots resident, for the next threads.
const WARM_SPARES: usize = 8;

const ALL: usize = 0;
const SPARE: usize = 1;

/// The order of locks is the roll, one cache, and then those of the slabs and pages.
pub struct Caches {
    pub roll: Lock<Roll>,
    /// The sum of their capacities in bytes. It is a hint.
    pub(super) stock: AtomicUsize,
    /// How many threads are short of memory. No bin may grow meanwhile.
    pub(super) shortages: AtomicUsize,
}

pub struct Roll {
    first: [Option<&'static ThreadCache>; 2],
    spares: usize,
    threads: usize,
    last_sweep: Duration,
}

impl Roll {
    const EMPTY: Self = Self { first: [None; 2], spares: 0, threads: 0, last_sweep: Duration::ZERO };

    fn push(&mut self, list: usize, cache: &'static ThreadCache) {
        let next = self.first[list].replace(cache);
        cache.next[list].store(next.map_or(ptr::null_mut(), |next| ptr::from_ref(next).cast_mut()), Relaxed);
    }

    fn iter(&self, list: usize) -> impl Iterator<Item = &'static ThreadCache> + use<> {
        // SAFETY: only `push` writes a link.
        successors(self.first[list], move |cache| unsafe { cache.next[list].load(Relaxed).as_ref() })
    }
}

impl Caches {
    pub const fn new() -> Self {
        Self { roll: Lock::new(Roll::EMPTY), stock: AtomicUsize::new(0), shortages: AtomicUsize::new(0) }
    }

    /// How many threads have one.
    pub fn threads(&self) -> usize {
        self.roll.lock().threads
    }

    /// For the child of a `fork`. The other threads' caches may have been in any state, so their blocks are lost.
    pub fn forget_all_but(&self, ours: Option<Owner>) {
        let mut roll = self.roll.lock();
        *roll = Roll { threads: ours.iter().count(), ..Roll::EMPTY };
        ours.into_iter().for_each(|ours| roll.push(ALL, ours.cache()));
        self.stock.store(ours.map_or(0, |ours| ours.state.lock().capacity_bytes), Relaxed);
        self.shortages.store(0, Relaxed);
    }
}

impl<O: Os> SmallBlocks<'_, O> {
    /// A cache for this thread, which should pass it to [`SmallBlocks::leave`] before it exits.
    pub fn join(self) -> Option<Owner> {
        let mut roll = self.caches.roll.lock();
        let mut spares = roll.iter(SPARE);
        let cache = match spares.next() {
            Some(spare) => {
                (roll.first[SPARE], roll.spares) = (spares.next(), roll.spares - 1);
                spare
            }
            None => ThreadCache::map(&self.pages.os).inspect(|cache| roll.push(ALL, cache))?,
        };
        roll.threads += 1;
        drop(roll);
        // SAFETY: it is new, or its last owner has left it.
        let owner = unsafe { Owner::new(cache) };
        owner.lock().state.shard = self.slabs.join();
        owner.surplus.store(0, Relaxed);
        Some(owner)
    }

    /// # Safety
    ///
    /// The thread does not use `owner` again.
    pub unsafe fn leave(self, owner: Owner) {
        let mut state = owner.state.lock();
        self.rob(&owner, &mut state, || true);
        self.slabs.leave(state.shard);
        drop(state);
        let mut roll = self.caches.roll.lock();
        if roll.spares >= WARM_SPARES {
            owner.purge_slots(&owner.state.lock(), &self.pages.os);
        }
        roll.push(SPARE, owner.cache());
        (roll.spares, roll.threads) = (roll.spares + 1, roll.threads - 1);
    }

    /// Empties every cache. That of the calling thread, if it is given, needs no help from the kernel.
    pub fn empty_all(self, ours: Option<Owner>) {
        let roll = self.caches.roll.lock();
        for cache in roll.iter(ALL) {
            let is_ours = ours.is_some_and(|ours| ptr::eq(ours.cache(), cache));
            self.empty(cache, &mut cache.state.lock(), || is_ours || self.pages.os.barrier());
        }
        self.pages.empty_exchange();
    }

    /// Runs `work` while no thread caches any block.
    pub fn without_caches<T>(self, ours: Option<Owner>, work: impl FnOnce() -> T) -> T {
        // An owner reads this under its cache's lock, so it either sees it or is robbed afterwards.
        self.caches.shortages.fetch_add(1, Relaxed);
        self.empty_all(ours);
        let outcome = work();
        self.caches.shortages.fetch_sub(1, Relaxed);
        outcome
    }

    /// For when the heap has grown, perhaps for want of what idle threads hold.
    pub fn sweep_after_growth(self) {
        self.sweep(WHILE_GROWING);
    }

    /// The background thread's part: sweeps if that is due, and says when it next will be.
    pub fn watch_caches(self) -> Rest {
        self.sweep((WORTH_SWEEPING, self.pages.period().max(WHILE_GROWING.1)))
    }

    /// Empties the caches whose owners have not needed the slow paths since the last sweep, if that was `period` ago.
    fn sweep(self, (least, period): (usize, Duration)) -> Rest {
        if self.caches.stock.load(Relaxed) <= least {
            return Rest::FOR_EVER;
        }
        let now = self.pages.os.now();
        let Some(mut roll) = self.caches.roll.try_lock() else { return Rest::until(now + WHILE_GROWING.1) };
        if now >= roll.last_sweep.saturating_add(period) {
            roll.last_sweep = now;
            for cache in roll.iter(ALL) {
                if let Some(mut state) = cache.state.try_lock()
                    && !std::mem::take(&mut state.is_active)
                    && !self.empty(cache, &mut state, || self.pages.os.barrier())
                {
                    return Rest::FOR_EVER.deaf_to(Call::STOCK);
                }
            }
        }
        Rest::until(roll.last_sweep.saturating_add(period)).deaf_to(Call::STOCK)
    }

    fn empty(self, cache: &ThreadCache, state: &mut State, barrier: impl FnOnce() -> bool) -> bool {
        if !state.has_slots() {
            return true;
        }
        let is_empty = self.rob(cache, state, barrier);
        cache.purge_slots(state, &self.pages.os);
        self.pages.poll_frames();
        is_empty
    }

    fn rob(self, cache: &ThreadCache, state: &mut State, barrier: impl FnOnce() -> bool) -> bool {
        let before = state.capacity_bytes;
        // SAFETY: a bin holds free blocks of its class, and these have left it.
        let is_empty = cache.rob(state, barrier, |class, blocks| unsafe { self.give_back(class, blocks) });
        self.caches.stock.fetch_sub(before - state.capacity_bytes, Relaxed);
        is_empty
    }
}
