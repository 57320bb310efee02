//! The protocol of a lazy value: one thread computes, the others wait, and nobody waits in a circle.

use std::{mem, ptr};

use crate::sync::{Condvar, Mutex, lock, wait};

/// A value that is computed on demand. No lock is held while it is computed or dropped.
pub(crate) struct Slot<V> {
    state: Mutex<State<V>>,
    turn_ended: Condvar,
}

enum State<V> {
    Empty,
    /// `cleared`: the result may rest on what was true before the clearing, so it will not be kept.
    Computing {
        thread: usize,
        cleared: bool,
    },
    Ready(V),
}

pub(crate) enum Entry<'a, V, U> {
    Ready(U),
    /// The caller is to compute the value.
    Turn(Turn<'a, V>),
    /// Waiting would never end.
    Cycle,
}

/// The right to compute. Dropping it, as an error or a panic does, lets the next thread try.
pub(crate) struct Turn<'a, V> {
    slot: &'a Slot<V>,
    waits: &'a Waits,
}

/// Who waits for whom, across all slots. It never holds a cycle. Locked after a slot's lock.
pub(crate) type Waits = Mutex<Vec<Wait>>;

pub(crate) struct Wait {
    waiter: usize,
    computer: usize,
    slot: usize,
}

impl<V> Slot<V> {
    pub(crate) fn new() -> Self {
        Self { state: Mutex::new(State::Empty), turn_ended: Condvar::new() }
    }

    /// Reads the value, after waiting for whoever computes it. `thread` identifies the caller.
    pub(crate) fn enter<'a, U>(
        &'a self,
        thread: usize,
        waits: &'a Waits,
        read: impl FnOnce(&V) -> U,
    ) -> Entry<'a, V, U> {
        let mut state = lock(&self.state);
        loop {
            match *state {
                State::Ready(ref value) => return Entry::Ready(read(value)),
                State::Empty => {
                    *state = State::Computing { thread, cleared: false };
                    return Entry::Turn(Turn { slot: self, waits });
                }
                State::Computing { thread: computer, .. } => {
                    if !self.note_wait(thread, computer, &mut lock(waits)) {
                        return Entry::Cycle;
                    }
                    state = wait(&self.turn_ended, state);
                }
            }
        }
    }

    /// Reads the value if it is there, without waiting for a computation.
    pub(crate) fn peek<U>(&self, read: impl FnOnce(&V) -> U) -> Option<U> {
        match &*lock(&self.state) {
            State::Ready(value) => Some(read(value)),
            State::Empty | State::Computing { .. } => None,
        }
    }

    /// Takes the value out, if it is there and `may_go` agrees.
    pub(crate) fn take_if(&self, may_go: impl FnOnce(&V) -> bool) -> Option<V> {
        let mut state = lock(&self.state);
        if matches!(&*state, State::Ready(value) if may_go(value)) { state.take() } else { None }
    }

    /// Takes the value out, and disowns a computation that is under way.
    pub(crate) fn clear(&self) -> Option<V> {
        match &mut *lock(&self.state) {
            State::Computing { cleared, .. } => {
                *cleared = true;
                None
            }
            state => state.take(),
        }
    }

    /// False if `computer` is `waiter`, or waits for it by any way.
    fn note_wait(&self, waiter: usize, computer: usize, waits: &mut Vec<Wait>) -> bool {
        let awaited =
            |&thread: &usize| waits.iter().find(|wait| wait.waiter == thread).map(|wait| wait.computer);
        if std::iter::successors(Some(computer), awaited).any(|thread| thread == waiter) {
            return false;
        }
        // After a spurious wake-up it is noted already.
        if awaited(&waiter).is_none() {
            waits.push(Wait { waiter, computer, slot: ptr::from_ref(self).addr() });
        }
        true
    }
}

impl<V> State<V> {
    fn take(&mut self) -> Option<V> {
        match mem::replace(self, Self::Empty) {
            Self::Ready(value) => Some(value),
            Self::Empty | Self::Computing { .. } => None,
        }
    }
}

impl<V> Turn<'_, V> {
    /// Keeps `value`, unless the slot was cleared meanwhile.
    pub(crate) fn finish(self, value: V) {
        let unwanted = self.end(Some(value));
        mem::forget(self);
        drop(unwanted);
    }

    fn end(&self, mut value: Option<V>) -> Option<V> {
        let mut state = lock(&self.slot.state);
        let cleared = matches!(*state, State::Computing { cleared: true, .. });
        *state = value.take_if(|_| !cleared).map_or(State::Empty, State::Ready);
        lock(self.waits).retain(|wait| wait.slot != ptr::from_ref(self.slot).addr());
        self.slot.turn_ended.notify_all();
        value
    }
}

impl<V> Drop for Turn<'_, V> {
    fn drop(&mut self) {
        self.end(None);
    }
}
