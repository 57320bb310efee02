//! How any thread calls the background thread, without a lock. `loom-tests/` checks this file.

use std::time::Duration;

use super::futex;
use crate::sync::atomic::AtomicU32;
use crate::sync::atomic::Ordering::Relaxed;

/// Set from when a listener is hired until it retires. Each other bit is a reason to ring.
const ATTENDED: u32 = 1;

/// A ringer changes something under a lock, and rings. The listener calls [`Bell::listen`], looks under that
/// lock, and waits. So it either sees the change or is woken, and the bell itself needs no ordering.
pub(crate) struct Bell(pub AtomicU32);

impl Bell {
    #[inline]
    pub fn is_attended(&self) -> bool {
        self.0.load(Relaxed) & ATTENDED != 0
    }

    /// Says whether a listener will see to it. Ringing again for the same `reason` costs one load.
    #[inline]
    pub fn ring(&self, reason: u32) -> bool {
        let is_new = |state| (state & (ATTENDED | reason) == ATTENDED).then_some(state | reason);
        match self.0.fetch_update(Relaxed, Relaxed, is_new) {
            Ok(_) => {
                futex::wake_one(&self.0);
                true
            }
            Err(state) => state & ATTENDED != 0,
        }
    }

    /// True if there was no listener. The caller must then start one, or call [`Bell::abandon`].
    pub fn hire(&self) -> bool {
        self.0.compare_exchange(0, ATTENDED, Relaxed, Relaxed).is_ok()
    }

    /// For a listener that could not be started, or that a `fork` left behind.
    pub fn abandon(&self) {
        self.0.store(0, Relaxed);
    }

    /// Forgets what has rung so far.
    pub fn listen(&self) {
        self.0.fetch_and(ATTENDED, Relaxed);
    }

    /// Sleeps until the timeout, or a ring since [`Bell::listen`] for a reason that is not `muted`.
    pub fn wait(&self, muted: u32, timeout: Option<Duration>) {
        self.0.fetch_or(muted, Relaxed);
        futex::wait(&self.0, ATTENDED | muted, timeout);
    }

    /// Fails if it has rung since [`Bell::listen`].
    pub fn retire(&self) -> bool {
        self.0.compare_exchange(ATTENDED, 0, Relaxed, Relaxed).is_ok()
    }
}
