//! The synchronisation primitives of every concurrent protocol: all that `loom-tests/` swaps.

// Which of these are used depends on the features and the platform.
#![allow(dead_code, unused_imports)]

pub(crate) use std::sync::*;

/// Locks `mutex`, poisoned or not: our critical sections leave their data whole at every panic point.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits on `condvar`, poisoned or not.
pub(crate) fn wait<'a, T>(condvar: &Condvar, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
    condvar.wait(guard).unwrap_or_else(PoisonError::into_inner)
}
