//! A reader-writer lock whose readers share no cache line, and pay for one atomic exchange.
//!
//! A reader takes one lane and a writer takes them all. That suits a cache whose reads last nanoseconds
//! and whose writes each follow a load.

use std::cell::UnsafeCell;

use crate::sync::atomic::AtomicBool;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{Mutex, lock};

/// Two cache lines, since processors fetch lines in pairs.
#[repr(align(128))]
struct Lane<L> {
    taken: AtomicBool,
    notes: L,
}

impl<L> Lane<L> {
    #[inline]
    fn try_take(&self) -> bool {
        self.taken.compare_exchange(false, true, Acquire, Relaxed).is_ok()
    }
}

/// Lanes that are taken, and left on drop.
struct Taken<'a, L>(&'a [Lane<L>]);

impl<L> Drop for Taken<'_, L> {
    #[inline]
    fn drop(&mut self) {
        self.0.iter().for_each(|lane| lane.taken.store(false, Release));
    }
}

/// A `T` that any one lane allows to read, and all lanes together allow to write.
///
/// Nobody sleeps on a fast lane, so leaving one is a plain store. A reader who finds it taken uses the slow
/// lane, a mutex, which a writer takes first. Each lane has notes `L` that one thread holds at a time.
pub(super) struct Lanes<T, L> {
    /// A power of two of them, so never none.
    fast: Box<[Lane<L>]>,
    slow: Mutex<()>,
    slow_notes: L,
    value: UnsafeCell<T>,
}

// SAFETY: as for `RwLock`: readers on several threads share `&T`, and a writer on any thread gets `&mut T`.
unsafe impl<T: Send + Sync, L: Sync> Sync for Lanes<T, L> {}

impl<T, L> Lanes<T, L> {
    /// At least `count` fast lanes. `notes` gets each one's index, and the next index for the slow lane.
    pub(super) fn new(value: T, count: usize, notes: impl Fn(usize) -> L) -> Self {
        let count = count.next_power_of_two();
        let fast =
            (0..count).map(|index| Lane { taken: AtomicBool::new(false), notes: notes(index) }).collect();
        Self { fast, slow: Mutex::new(()), slow_notes: notes(count), value: UnsafeCell::new(value) }
    }

    /// Reads in the lane that `choice` names. If that is taken, calls `crowded`: threads that then choose
    /// another for the future end up apart.
    #[inline]
    pub(super) fn read<R>(&self, choice: usize, crowded: impl FnOnce(), read: impl FnOnce(&T, &L) -> R) -> R {
        let lane = &self.fast[choice & (self.fast.len() - 1)];
        if !lane.try_take() {
            crowded();
            return self.read_slowly(read);
        }
        let _taken = Taken(std::slice::from_ref(lane));
        // SAFETY: we hold a lane, so no writer holds them all.
        read(unsafe { &*self.value.get() }, &lane.notes)
    }

    #[cold]
    fn read_slowly<R>(&self, read: impl FnOnce(&T, &L) -> R) -> R {
        let _slow = lock(&self.slow);
        // SAFETY: we hold a lane, so no writer holds them all.
        read(unsafe { &*self.value.get() }, &self.slow_notes)
    }

    /// While a reader is in the way, calls `back_off` with the number of attempts so far.
    pub(super) fn write<R>(&self, back_off: impl Fn(u32), write: impl FnOnce(&mut T) -> R) -> R {
        let _slow = lock(&self.slow);
        let mut taken = Taken(&[]);
        for (index, lane) in self.fast.iter().enumerate() {
            let mut attempts = 0u32;
            while !lane.try_take() {
                back_off(attempts);
                attempts = attempts.saturating_add(1);
            }
            taken.0 = &self.fast[..=index];
        }
        // SAFETY: we hold every lane, so nobody else reads or writes.
        write(unsafe { &mut *self.value.get() })
    }

    /// Every lane's notes. Only inside [`Self::write`] do they hold still.
    pub(super) fn notes(&self) -> impl Iterator<Item = &L> {
        self.fast.iter().map(|lane| &lane.notes).chain([&self.slow_notes])
    }
}
