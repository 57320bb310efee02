//! The lock's protocol. `loom-tests/` checks this file.

use super::futex;
use crate::sync::atomic::AtomicU32;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const FREE: u32 = 0;
const HELD: u32 = 1;
/// Held, and someone may be asleep on it.
const CONTENDED: u32 = 2;

/// Takes the lock that `state` stands for: zero when free.
#[inline]
pub(super) fn acquire(state: &AtomicU32) {
    if !try_acquire(state) {
        acquire_contended(state);
    }
}

#[inline]
pub(super) fn try_acquire(state: &AtomicU32) -> bool {
    state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
}

#[cold]
fn acquire_contended(state: &AtomicU32) {
    for _ in 0..futex::SPINS {
        std::hint::spin_loop();
        if state.load(Relaxed) == FREE && try_acquire(state) {
            return;
        }
    }
    // Having slept, we cannot know that we were the only sleeper, so we take it as contended.
    while state.swap(CONTENDED, Acquire) != FREE {
        futex::wait(state, CONTENDED, None);
    }
}

#[inline]
pub(super) fn release(state: &AtomicU32) {
    if state.swap(FREE, Release) == CONTENDED {
        futex::wake_one(state);
    }
}
