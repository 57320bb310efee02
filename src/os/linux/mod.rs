//! [`Os`] on Linux.

#[cfg(feature = "_sampler")]
pub(super) mod address_space;
mod file;
pub(super) mod futex;
pub(crate) mod inspect;
pub(super) mod loader;
mod machine;
mod mappings;
#[cfg(feature = "_sampler")]
pub(crate) mod objects;
pub(super) mod process;
mod remap;
pub(crate) mod sanitizer;
pub(super) mod thread;
pub(crate) mod tools;

use std::ffi::{CStr, c_int};
use std::time::Duration;

use super::{ADDRESS_LIMIT, Addr, Extent, FRAME, Machine, Moved, Os, PAGE, Refusal};

/// Smaller requests fit any machine, and save asking for its size.
const SURELY_PLAUSIBLE: usize = 64 << 20;

/// Linux 5.18 and later. The libc crate has it only for glibc.
const MADV_DONTNEED_LOCKED: c_int = 24;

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
        mmap(None, len, 0).inspect(|&extent| _ = advise(extent, libc::MADV_NOHUGEPAGE))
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
        let discard = |advice| unsafe { libc::madvise(extent.start.as_ptr(), extent.len(), advice) == 0 };
        discard(libc::MADV_DONTNEED) || discard(MADV_DONTNEED_LOCKED)
    }

    unsafe fn lend(&self, frames: Extent) {
        let _errno = SavedErrno::new();
        // SAFETY: the caller gives the contents up.
        unsafe { libc::madvise(frames.start.as_ptr(), frames.len(), libc::MADV_FREE) };
    }

    fn advise_huge(&self, frames: Extent, huge: bool) -> bool {
        let _errno = SavedErrno::new();
        // Taking the advice back is what bounds the memory, so only giving it is ever refused.
        let has_room = mappings::may_add(2);
        if huge {
            has_room && advise(frames, libc::MADV_HUGEPAGE)
        } else {
            advise(frames, libc::MADV_NOHUGEPAGE)
        }
    }

    fn split(&self, addr: Addr) {
        let _errno = SavedErrno::new();
        // To age one page of a huge one, the kernel must split it.
        advise(Extent::new(addr, 1).outer(self.page_size()), libc::MADV_COLD);
    }

    fn shed_zeros(&self, frame: Extent) {
        let _errno = SavedErrno::new();
        // Unmapping brings the kernel's figure for the peak up to date. A split does not, and would flatter it.
        // SAFETY: just mapped, and known to nobody.
        mmap(None, self.page_size(), 0).into_iter().for_each(|page| _ = unsafe { munmap(page) });
        self.split(frame.start);
    }

    fn is_private(&self, frame: Extent) -> Option<bool> {
        let _errno = SavedErrno::new();
        inspect::is_private(frame)
    }

    fn is_locked(&self, extent: Extent) -> bool {
        let _errno = SavedErrno::new();
        inspect::is_locked(extent)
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

    fn residency<'a>(&self, extent: Extent, states: &'a mut [u8]) -> Option<&'a [u8]> {
        let _errno = SavedErrno::new();
        inspect::residency(extent, states)
    }

    fn peek<const N: usize>(&self, pages: [Addr; N], copies: &mut [[u8; PAGE]; N]) -> bool {
        let _errno = SavedErrno::new();
        inspect::peek(pages, copies)
    }

    fn thread(&self) -> usize {
        // SAFETY: no preconditions.
        unsafe { libc::pthread_self() as usize }
    }

    fn barrier(&self) -> bool {
        let _errno = SavedErrno::new();
        thread::barrier()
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
        // `nanosleep` would let the thread be cancelled.
        futex::wait(&std::sync::atomic::AtomicU32::new(0), 0, Some(time));
    }

    fn spawn(&self, work: fn()) -> bool {
        let _errno = SavedErrno::new();
        thread::spawn(work)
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

/// `advice` must be of a kind that changes no contents.
fn advise(extent: Extent, advice: c_int) -> bool {
    // SAFETY: it changes no contents.
    unsafe { libc::madvise(extent.start.as_ptr(), extent.len(), advice) == 0 }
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
