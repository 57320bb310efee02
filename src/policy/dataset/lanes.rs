//! A reader-writer lock whose readers share no cache line.
//!
//! A reader locks one lane and a writer locks them all. That suits a cache whose reads take
//! nanoseconds and whose writes each follow a load.

use std::cell::{Cell, UnsafeCell};
use std::sync::TryLockError;

use crate::sync::{Mutex, MutexGuard, lock};

/// Two cache lines, since processors fetch lines in pairs.
#[repr(align(128))]
struct Lane<L>(Mutex<L>);

/// A `T` that any one lane allows to read, and all lanes together allow to write. Each lane also
/// guards an `L`, in which its readers can count without atomics.
pub(super) struct Lanes<T, L> {
    /// A power of two of them, so never none.
    lanes: Box<[Lane<L>]>,
    value: UnsafeCell<T>,
}

// SAFETY: as for `RwLock`: readers on several threads share `&T`, and a writer on any thread gets
// `&mut T`. Each `L` is behind its own mutex.
unsafe impl<T: Send + Sync, L: Send> Sync for Lanes<T, L> {}

impl<T, L> Lanes<T, L> {
    /// At least `count` lanes, each made by `lane` from its index.
    pub(super) fn new(value: T, count: usize, lane: impl Fn(usize) -> L) -> Self {
        let lanes = (0..count.next_power_of_two()).map(|index| Lane(Mutex::new(lane(index)))).collect();
        Self { lanes, value: UnsafeCell::new(value) }
    }

    /// Reads in the lane that `choice` names. A thread that finds its lane taken moves to the next
    /// for good, so busy threads end up apart.
    #[inline]
    pub(super) fn read<R>(&self, choice: &Cell<usize>, read: impl FnOnce(&T, &mut L) -> R) -> R {
        let mut lane = match self.lane(choice.get()).try_lock() {
            Ok(lane) => lane,
            Err(TryLockError::Poisoned(lane)) => lane.into_inner(),
            Err(TryLockError::WouldBlock) => self.change_lane(choice),
        };
        // SAFETY: we hold a lane, so no writer holds them all.
        read(unsafe { &*self.value.get() }, &mut lane)
    }

    pub(super) fn write<R>(&self, write: impl FnOnce(&mut T, &mut [MutexGuard<'_, L>]) -> R) -> R {
        // Always in the same order, so two writers cannot deadlock.
        let mut lanes: Vec<_> = self.lanes.iter().map(|lane| lock(&lane.0)).collect();
        // SAFETY: we hold every lane, so nobody else reads or writes.
        write(unsafe { &mut *self.value.get() }, &mut lanes)
    }

    /// Visits every lane, holding up one reader at a time.
    pub(super) fn each_lane(&self, mut visit: impl FnMut(&L)) {
        self.lanes.iter().for_each(|lane| visit(&lock(&lane.0)));
    }

    #[inline]
    fn lane(&self, choice: usize) -> &Mutex<L> {
        &self.lanes[choice & (self.lanes.len() - 1)].0
    }

    #[cold]
    fn change_lane(&self, choice: &Cell<usize>) -> MutexGuard<'_, L> {
        choice.set(choice.get().wrapping_add(1));
        lock(self.lane(choice.get()))
    }
}
