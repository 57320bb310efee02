//! The only layer that knows the platform. Nothing here allocates or unwinds.

mod addr;
mod bell;
mod linux;
mod lock;
#[cfg(any(test, feature = "_fuzz"))]
pub(crate) mod mock;
mod once_word;
mod raw_lock;

use std::ffi::CStr;
use std::time::Duration;

pub(crate) use addr::{Addr, Extent};
pub(crate) use bell::Bell;
use linux::futex;
pub(crate) use linux::inspect::note_environment;
pub(crate) use linux::loader::{is_in_loader, note_loader};
pub(crate) use linux::process::{
    ThreadExit, fatal, may_be_vforked, note_process, on_fork, pin_library, warn,
};
pub(crate) use linux::thread::await_exit_of_spawned;
pub(crate) use linux::{Linux, sanitizer, tools};
#[cfg(feature = "_sampler")]
pub(crate) use linux::{address_space::AddressSpace, objects};
pub(crate) use lock::{Guard, Lock};

/// The smallest page of any kernel, and the unit in which the heap measures memory on all.
pub(crate) const PAGE: usize = 4096;

/// The unit in which memory is reserved and moved: one huge page, where the kernel's are this size.
pub(crate) const FRAME: usize = 2 << 20;

/// All addresses that the kernel hands out unasked lie below this.
pub(crate) const ADDRESS_LIMIT: usize = 1 << 48;

/// The cheap half of a full fence, whose other half is [`Os::barrier`].
#[inline(always)]
pub(crate) fn half_fence() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
}

/// What the heap needs from the kernel. Tests put in one with faults and other page sizes.
///
/// # Safety
///
/// Mapped memory must be readable, writable, zero at first and nobody else's, and each method must do
/// to it what it says and no more.
pub(crate) unsafe trait Os: Sync {
    /// The kernel's page size: a power of two from 4 KiB to [`FRAME`].
    fn page_size(&self) -> usize;

    /// Maps whole pages, never huge ones, anywhere. `len` is a multiple of the page size.
    fn map(&self, len: usize) -> Option<Extent>;

    /// Maps whole frames, at `near` if that is free and otherwise where there is room to grow.
    fn reserve(&self, len: usize, near: Option<Addr>) -> Result<Extent, Refusal>;

    /// Unmaps whole pages, or fails and leaves them as they were.
    ///
    /// # Safety
    ///
    /// The caller owns `extent` and has no more use for it.
    unsafe fn unmap(&self, extent: Extent) -> bool;

    /// Whether the process has mappings to spare for unmapping the middle of one.
    fn may_split_mapping(&self) -> bool;

    /// Gives whole pages back, so that they read as zero. On failure they may hold anything.
    ///
    /// # Safety
    ///
    /// The caller owns `extent` and has no more use for its contents.
    unsafe fn purge(&self, extent: Extent) -> bool;

    /// Lets the kernel take these frames if it runs short before they are next written. They then read as zero.
    ///
    /// # Safety
    ///
    /// The caller owns `frames` and has no more use for their contents.
    unsafe fn lend(&self, frames: Extent);

    /// Asks that these frames be backed by huge pages from now on, or never. It may refuse the first.
    fn advise_huge(&self, frames: Extent, huge: bool) -> bool;

    /// Breaks the huge page at `addr`, if any, into small ones, which can be given back one by one.
    fn split(&self, addr: Addr);

    /// Splits a frame that is in use. Linux 6.12 and later then take the pages that hold only zeros.
    fn shed_zeros(&self, frame: Extent);

    /// Whether nearly all of a frame's pages take memory for this process alone. The page of zeros, which counts as
    /// resident, does not.
    fn is_private(&self, frame: Extent) -> Option<bool>;

    /// Whether the program has locked any of these pages in memory.
    fn is_locked(&self, extent: Extent) -> bool;

    /// Whether [`Os::move_frames`] is worth trying.
    fn can_move(&self) -> bool;

    /// Moves the pages behind `from` to `to`, leaving zeros. It may stop after any frame.
    ///
    /// # Safety
    ///
    /// The caller owns both ranges, which are whole frames and do not overlap, and has no more use for
    /// the contents of the second.
    unsafe fn move_frames(&self, from: Extent, to: Addr) -> Moved;

    /// For each page that `extent` touches, a byte that is odd if it is resident. None if the kernel will not
    /// say truly, or `states` has less than a byte for each [`PAGE`].
    fn residency<'a>(&self, extent: Extent, states: &'a mut [u8]) -> Option<&'a [u8]>;

    /// Copies pages that anyone may be using, or fails.
    fn peek<const N: usize>(&self, pages: [Addr; N], copies: &mut [[u8; PAGE]; N]) -> bool;

    /// A number that differs between the threads that exist.
    fn thread(&self) -> usize;

    /// Has every thread run a full fence, or fails.
    fn barrier(&self) -> bool;

    /// Finds out about the machine, which takes several system calls.
    fn machine(&self) -> Machine;

    /// Shows `read` the value of an environment variable, if it is set.
    fn variable(&self, name: &CStr, read: impl FnOnce(&[u8]));

    /// The time on a monotonic clock.
    fn now(&self) -> Duration;

    /// Blocks the calling thread.
    fn sleep(&self, time: Duration);

    /// Runs `work` on a detached thread that takes no signals.
    fn spawn(&self, work: fn()) -> bool;
}

/// Why memory could not be reserved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// It might fit if something else were given back.
    Exhausted,
    /// Giving back would not help.
    TooLarge,
}

/// The outcome of [`Os::move_frames`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Moved {
    /// How many bytes moved, from the start. The rest of the source is as it was.
    pub len: usize,
    /// A part of the destination that a failed move may have unmapped. It could be another's by now,
    /// so it must never be touched again.
    pub lost: Option<Extent>,
}

/// The facts that matter only once the heap is big.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Machine {
    /// The machine's memory, or the container's limit if that is less.
    pub memory: usize,
    /// Whether asking for huge pages gets any, and none larger than a frame.
    pub huge_frames: bool,
}
