//! [`Os`] on Linux.

mod file;
pub(super) mod futex;
mod machine;
mod mappings;
pub(super) mod process;
mod remap;
pub(crate) mod sanitizer;

use std::ffi::{CStr, c_int};
use std::time::Duration;

use super::{ADDRESS_LIMIT, Addr, Extent, FRAME, Machine, Moved, Os, Refusal};

/// Smaller requests fit any machine, and save asking for its size.
const SURELY_PLAUSIBLE: usize = 64 << 20;

/// The real kernel.
pub(crate) struct Linux;

// SAFETY: each method is the system call of that meaning, on private anonymous memory.
unsafe impl Os for Linux {
    fn page_size(&self) -> usize {
        // SAFETY: no preconditions.
        unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
    }

    fn map(&self, len: usize) -> Option<Extent> {
        let _errno = SavedErrno::new();
        mmap(None, len, 0).inspect(|&extent| advise(extent, libc::MADV_NOHUGEPAGE))
    }

    fn reserve(&self, len: usize, near: Option<Addr>) -> Result<Extent, Refusal> {
        let _errno = SavedErrno::new();
        // Uncharged reservations keep `fork` working when they add up to more than the machine has. One
        // request that large is charged, so that the kernel's overcommit policy can refuse it.
        let plausible = len <= SURELY_PLAUSIBLE || len <= machine::memory_and_swap();
        let (flags, refusal) =
            if plausible { (libc::MAP_NORESERVE, Refusal::Exhausted) } else { (0, Refusal::TooLarge) };
        let extent = map_frames(len, near, flags).ok_or(refusal)?;
        advise(extent, libc::MADV_NOHUGEPAGE);
        Ok(extent)
    }

    unsafe fn unmap(&self, extent: Extent) -> bool {
        let _errno = SavedErrno::new();
        // SAFETY: the caller gives the extent up.
        unsafe { munmap(extent) }
    }

    fn may_split_mapping(&self) -> bool {
        let _errno = SavedErrno::new();
        mappings::may_add(1)
    }

    unsafe fn purge(&self, extent: Extent) -> bool {
        let _errno = SavedErrno::new();
        // SAFETY: the caller gives the contents up.
        unsafe { libc::madvise(extent.start.as_ptr(), extent.len(), libc::MADV_DONTNEED) == 0 }
    }

    fn advise_huge(&self, frames: Extent, huge: bool) {
        let _errno = SavedErrno::new();
        // Huge frames grow from one end and merge; it is the exceptions among them that add mappings.
        if huge {
            advise(frames, libc::MADV_HUGEPAGE);
        } else if mappings::may_add(2) {
            advise(frames, libc::MADV_NOHUGEPAGE);
        }
    }

    fn can_move(&self) -> bool {
        let _errno = SavedErrno::new();
        remap::is_supported()
    }

    unsafe fn move_frames(&self, from: Extent, to: Addr) -> Moved {
        let _errno = SavedErrno::new();
        // SAFETY: the same contract.
        unsafe { remap::move_frames(from, to) }
    }

    fn is_resident(&self, addr: Addr) -> bool {
        let _errno = SavedErrno::new();
        let mut state = 0;
        // SAFETY: one page's state is one byte.
        unsafe { libc::mincore(addr.align_down(self.page_size()).as_ptr(), 1, &mut state) };
        state & 1 != 0
    }

    fn machine(&self) -> Machine {
        let _errno = SavedErrno::new();
        machine::inspect()
    }

    fn variable(&self, name: &CStr, read: impl FnOnce(&[u8])) {
        // SAFETY: `name` ends in a zero.
        let value = unsafe { libc::getenv(name.as_ptr()) };
        if !value.is_null() {
            // SAFETY: it is a C string, and whoever changes the environment must exclude readers.
            read(unsafe { CStr::from_ptr(value) }.to_bytes());
        }
    }

    fn now(&self) -> Duration {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is writable.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }

    fn sleep(&self, time: Duration) {
        let _errno = SavedErrno::new();
        std::thread::sleep(time);
    }

    fn spawn(&self, work: fn()) -> bool {
        let _errno = SavedErrno::new();
        process::spawn(work)
    }
}

/// Maps aligned frames where the next reservation can probably follow them, so that free space joins up.
fn map_frames(len: usize, near: Option<Addr>, flags: c_int) -> Option<Extent> {
    let first = mmap(near, len, flags)?;
    if Some(first.start) == near {
        return Some(first);
    }
    // The kernel fills the address space downwards from where it put that one.
    let clearing = first.start.0.checked_sub(random_gap()).map(|addr| Addr(addr).align_down(FRAME));
    // SAFETY: just mapped, and known to nobody.
    unsafe { munmap(first) };
    let second = mmap(clearing, len, flags)?;
    if second.start.offset_in(FRAME) == 0 {
        return Some(second);
    }
    // SAFETY: just mapped, and known to nobody.
    unsafe { munmap(second) };
    let roomy = mmap(None, len + FRAME, flags)?;
    let aligned = Extent::new(roomy.start.align_up(FRAME), len);
    for margin in roomy.around(aligned) {
        // SAFETY: just mapped, and outside what is returned.
        unsafe { munmap(margin) };
    }
    Some(aligned)
}

/// From 256 to 768 GiB: random, so that several copies of this library keep out of each other's way.
fn random_gap() -> usize {
    let noise = (Linux.now().subsec_nanos() as usize).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (1 << 38) + (noise >> 25)
}

/// `flags` must not hold `MAP_FIXED`.
fn mmap(hint: Option<Addr>, len: usize, flags: c_int) -> Option<Extent> {
    let hint = hint.filter(|hint| hint.0 + len <= ADDRESS_LIMIT / 2).unwrap_or(Addr(0));
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | flags;
    // SAFETY: without `MAP_FIXED`, nothing that exists is replaced.
    let start = unsafe { libc::mmap(hint.as_ptr(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
    (start != libc::MAP_FAILED).then(|| Extent::new(Addr::of(start), len))
}

/// # Safety
///
/// The caller owns `extent` and has no more use for it.
unsafe fn munmap(extent: Extent) -> bool {
    // SAFETY: the caller's contract.
    extent.is_empty() || unsafe { libc::munmap(extent.start.as_ptr(), extent.len()) == 0 }
}

/// `advice` must be about huge pages. A kernel without them refuses, which is as good.
fn advise(extent: Extent, advice: c_int) {
    // SAFETY: such advice changes no contents.
    unsafe { libc::madvise(extent.start.as_ptr(), extent.len(), advice) };
}

fn errno() -> c_int {
    // SAFETY: every thread has one.
    unsafe { *libc::__errno_location() }
}

/// Restores `errno` on drop: programs drop a buffer between a failed call and asking why it failed.
struct SavedErrno(c_int);

impl SavedErrno {
    fn new() -> Self {
        Self(errno())
    }
}

impl Drop for SavedErrno {
    fn drop(&mut self) {
        // SAFETY: every thread has one.
        unsafe { *libc::__errno_location() = self.0 };
    }
}
