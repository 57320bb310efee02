//! The one way to wait for another thread's work. It never waits in a ring, or for a thread that `fork` left behind.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::iter;
use std::sync::Arc;
use std::time::Duration;

use super::atomic::AtomicUsize;
use super::atomic::Ordering::{Acquire, Release};
use super::{Condvar, Lock, Mutex, fork, global, lock, this_thread, thread_local, wait_until};
use crate::{Error, Result};

global! {
    /// The flight that each blocked thread awaits. A flight that is over leads nowhere, so there is never a ring.
    static WAITS: Lock<BTreeMap<usize, Flight>> = Lock::new(BTreeMap::new());
}

thread_local! {
    static FLIGHTS_LED: Cell<usize> = const { Cell::new(0) };
}

const NOT_BEGUN: usize = 0;
const OVER: usize = usize::MAX;

/// Work that others may wait for. Its outcome goes wherever they agree on: if it is missing, the work was abandoned.
#[derive(Clone)]
pub(crate) struct Flight(Arc<State>);

struct State {
    process: usize,
    /// The thread's number while it is at work.
    leader: AtomicUsize,
    is_awaited: Mutex<bool>,
    ended: Condvar,
}

impl Flight {
    fn leader(&self) -> usize {
        if self.0.process == fork::process() { self.0.leader.load(Acquire) } else { OVER }
    }

    /// In a forked child, all that the parent began is over.
    pub(crate) fn is_over(&self) -> bool {
        self.leader() == OVER
    }

    /// Whether it is still to end, and this thread is not the one to end it.
    pub(crate) fn is_anothers(&self) -> bool {
        ![OVER, this_thread()].contains(&self.leader())
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Waits until it is over, or gives [`Error::Cycle`] if it cannot be until this thread goes on.
    pub(crate) fn wait(&self) -> Result<()> {
        self.wait_for(Duration::MAX).map(drop)
    }

    /// As [`Self::wait`], but no longer than `patience`. Returns whether it is over.
    pub(crate) fn wait_for(&self, patience: Duration) -> Result<bool> {
        if self.is_over() {
            return Ok(true);
        }
        let (me, mut waits) = (this_thread(), WAITS.lock());
        let awaited_by = |thread: &usize| waits.get(thread).map(Self::leader);
        if iter::successors(Some(self.leader()), awaited_by).any(|thread| thread == me) {
            return Err(Error::Cycle);
        }
        waits.insert(me, self.clone());
        drop(waits);
        let mut is_awaited = lock(&self.0.is_awaited);
        *is_awaited = true;
        wait_until(&self.0.ended, is_awaited, patience, || self.is_over());
        WAITS.lock().remove(&me);
        Ok(self.is_over())
    }
}

/// The duty to do a flight's work. Dropping it ends the flight; once begun, it stays on its thread.
pub(crate) struct Leader(Flight);

impl Leader {
    /// For work that this thread begins now.
    pub(crate) fn new() -> Self {
        Self::pending().begin()
    }

    /// For work that another thread will [`begin`](Self::begin), without first waiting for anything.
    pub(crate) fn pending() -> Self {
        let (leader, is_awaited) = (AtomicUsize::new(NOT_BEGUN), Mutex::new(false));
        Self(Flight(Arc::new(State { process: fork::process(), leader, is_awaited, ended: Condvar::new() })))
    }

    pub(crate) fn begin(self) -> Self {
        self.0.0.leader.store(this_thread(), Release);
        FLIGHTS_LED.with(|count| count.set(count.get() + 1));
        self
    }

    pub(crate) fn flight(&self) -> Flight {
        self.0.clone()
    }

    /// Whether any thread could be waiting for this one.
    pub(super) fn is_this_thread_one() -> bool {
        FLIGHTS_LED.with(Cell::get) > 0
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        let state = &self.0.0;
        if state.leader.swap(OVER, Release) != NOT_BEGUN {
            FLIGHTS_LED.with(|count| count.set(count.get() - 1));
        }
        // A thread of the parent may have held the mutex at the fork.
        if state.process == fork::process() && *lock(&state.is_awaited) {
            state.ended.notify_all();
        }
    }
}
