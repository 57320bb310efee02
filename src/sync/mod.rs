//! The primitives of every concurrent protocol, the one way to wait, and the one crew of workers.
//!
//! `loom-tests/` swaps this file and `fork.rs`, and runs the rest as it is.

#[cfg(feature = "_crew")]
mod crew;
mod flight;
mod fork;
mod sharded;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
pub(crate) use std::sync::*;
pub(crate) use std::thread_local;
use std::{cell::Cell, time::Duration};

#[cfg(feature = "_crew")]
pub(crate) use crew::{Crew, Order, Worker};
#[cfg(feature = "_crew")]
use crossbeam_channel as channel;
pub(crate) use flight::{Flight, Leader};
pub(crate) use fork::{Guard, Lock, process};
pub(crate) use sharded::Sharded;

/// Of a [`Sharded`]. More keeps more readers apart, and makes each write dearer.
const SHARDS: usize = 8;

/// A `static` that holds a lock, which loom must make anew for each run.
macro_rules! global {
    ($item:item) => {
        $item
    };
}
use global;

/// Locks `mutex`, poisoned or not: our critical sections leave their data whole at every panic point.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits until `is_done`, or for `patience`.
fn wait_until<T>(
    condvar: &Condvar,
    guard: MutexGuard<'_, T>,
    patience: Duration,
    is_done: impl Fn() -> bool,
) {
    drop(condvar.wait_timeout_while(guard, patience, |_| !is_done()));
}

/// A number above zero that no other thread has.
#[inline]
pub(crate) fn this_thread() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    thread_local!(static NUMBER: Cell<usize> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(NEXT.fetch_add(1, Relaxed));
    }
    NUMBER.get()
}
