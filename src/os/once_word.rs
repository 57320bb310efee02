//! A word that is set once, by whichever thread is first. `loom-tests/` checks this file.
//!
//! Nobody waits, so a `fork` cannot catch it half done.

use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::{AcqRel, Acquire};

/// The value in `word`, which starts as zero. If there is none yet, `make` offers one, which goes to
/// `discard` if another thread's came first.
pub(super) fn get_or_make(
    word: &AtomicU64,
    make: impl FnOnce() -> Option<u32>,
    discard: impl FnOnce(u32),
) -> Option<u32> {
    if word.load(Acquire) == 0
        && let Some(value) = make()
        && word.compare_exchange(0, u64::from(value) + 1, AcqRel, Acquire).is_err()
    {
        discard(value);
    }
    word.load(Acquire).checked_sub(1).map(|value| value as u32)
}
