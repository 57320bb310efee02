//! The names of `src/sync/mod.rs`, on loom's types.

pub use loom::sync::*;

/// Loom never forks.
pub fn process() -> usize {
    0
}

/// Locks `mutex`, poisoned or not.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
