//! Sleeping on a word.

use std::ptr;

use crate::sync::atomic::AtomicU32;

/// Spins before sleeping: a few microseconds, which outlasts any of our critical sections unless its
/// thread has lost its core.
pub(crate) const SPINS: u32 = 128;

/// Sleeps if `word` is still `expected`. It may wake for no reason.
pub(crate) fn wait(word: &AtomicU32, expected: u32) {
    futex(word, libc::FUTEX_WAIT, expected);
}

pub(crate) fn wake_one(word: &AtomicU32) {
    futex(word, libc::FUTEX_WAKE, 1);
}

fn futex(word: &AtomicU32, operation: libc::c_int, value: u32) {
    let _errno = super::SavedErrno::new();
    let no_timeout = ptr::null::<libc::timespec>();
    // SAFETY: waiting and waking read only the word, which is alive.
    unsafe {
        libc::syscall(libc::SYS_futex, word.as_ptr(), operation | libc::FUTEX_PRIVATE_FLAG, value, no_timeout)
    };
}
