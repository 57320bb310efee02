//! Telling a child that has a copy of the memory from its parent, with no fork handler and no system call.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{Linux, SavedErrno};
use crate::os::Os;

/// The child of a `vfork` is still in its parent's.
pub(crate) enum AddressSpace {
    /// It is in a page that the kernel zeroes in every copy.
    Witness(&'static AtomicBool),
    /// Some sandboxes have no such pages.
    Process(u32),
}

impl AddressSpace {
    /// It takes a page for good.
    pub fn current() -> Self {
        let _errno = SavedErrno::new();
        // SAFETY: the page is ours and is never unmapped, and zero is `false`.
        let witness = Linux.map(Linux.page_size()).and_then(|page| unsafe {
            let is_wiped = libc::madvise(page.start.as_ptr(), page.len(), libc::MADV_WIPEONFORK) == 0;
            is_wiped.then(|| AtomicBool::from_ptr(page.start.as_ptr()))
        });
        witness.inspect(|it| it.store(true, Relaxed)).map_or(Self::Process(std::process::id()), Self::Witness)
    }

    #[inline]
    pub fn is_current(&self) -> bool {
        match self {
            Self::Witness(witness) => witness.load(Relaxed),
            Self::Process(id) => *id == std::process::id(),
        }
    }
}
