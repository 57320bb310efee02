//! Sleeping on a word.

use std::ptr;
use std::time::Duration;

use crate::sync::atomic::AtomicU32;

/// Spins before sleeping: a few microseconds, which outlasts most of our critical sections unless its
/// thread has lost its core.
pub(crate) const SPINS: u32 = 128;

/// Sleeps if `word` is still `expected`. It may wake for no reason.
pub(crate) fn wait(word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
    let timeout = timeout.map(|time| libc::timespec {
        tv_sec: time.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: time.subsec_nanos().into(),
    });
    futex(word, libc::FUTEX_WAIT, expected, timeout.as_ref());
}

pub(crate) fn wake_one(word: &AtomicU32) {
    futex(word, libc::FUTEX_WAKE, 1, None);
}

fn futex(word: &AtomicU32, operation: libc::c_int, value: u32, timeout: Option<&libc::timespec>) {
    let _errno = super::SavedErrno::new();
    let timeout = timeout.map_or(ptr::null(), ptr::from_ref);
    // SAFETY: waiting and waking read only the word and the timeout, which are alive.
    unsafe {
        libc::syscall(libc::SYS_futex, word.as_ptr(), operation | libc::FUTEX_PRIVATE_FLAG, value, timeout)
    };
}
