//! Looking at pages that may be in use. The kernel does the looking, so it matters not whether their owner
//! writes, protects or unmaps them meanwhile.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::file::File;
use super::{Linux, errno, munmap};
use crate::os::{Addr, Extent, FRAME, Os, PAGE, once_word};
use crate::sync::atomic::AtomicU64;

/// In an entry of the page map.
const PRESENT: u64 = 1 << 63;
const EXCLUSIVE: u64 = 1 << 56;

pub(super) fn residency(extent: Extent, states: &mut [u8]) -> Option<&[u8]> {
    static IS_TRUTHFUL: AtomicU64 = AtomicU64::new(0);
    let ask = || if is_filtered_service() { Some(0) } else { denies_an_absent_page().map(u32::from) };
    let is_truthful = once_word::get_or_make(&IS_TRUTHFUL, ask, drop)?;
    let page = Linux.page_size();
    let pages = extent.outer(page);
    let states = states.get_mut(..pages.len() / page)?;
    if is_truthful == 1 {
        return mincore(pages.start, states).then_some(states);
    }
    let mut slots = states.iter_mut();
    read_page_map(pages, |entry| _ = slots.next().map(|slot| *slot = u8::from(entry & PRESENT != 0)))?;
    Some(states)
}

fn mincore(start: Addr, states: &mut [u8]) -> bool {
    // SAFETY: there is a byte for each page.
    unsafe { libc::mincore(start.as_ptr(), states.len() * Linux.page_size(), states.as_mut_ptr()) == 0 }
}

/// Shows `visit` the kernel's entry for each page.
fn read_page_map(pages: Extent, mut visit: impl FnMut(u64)) -> Option<()> {
    let (page, mut buffer) = (Linux.page_size(), [0; FRAME / PAGE * 8]);
    let file = File::open(&[b"/proc/thread-self/pagemap"])?;
    for part in pages.cut(FRAME) {
        let entries = file.read_at(part.start.0 / page * 8, buffer.get_mut(..part.len() / page * 8)?)?;
        entries.as_chunks().0.iter().for_each(|&entry| visit(u64::from_ne_bytes(entry)));
    }
    Some(())
}

static IS_SERVICE: AtomicBool = AtomicBool::new(false);

/// For the heap's first use. Later, another thread could be changing the environment.
pub(crate) fn note_environment() {
    Linux.variable(c"INVOCATION_ID", |_| IS_SERVICE.store(true, Relaxed));
}

/// systemd's usual filter of system calls kills a service that calls `mincore`.
fn is_filtered_service() -> bool {
    // SAFETY: it only asks.
    IS_SERVICE.load(Relaxed) && unsafe { libc::prctl(libc::PR_GET_SECCOMP) } > 0
}

/// gVisor says that every page is resident.
fn denies_an_absent_page() -> Option<bool> {
    let (len, flags) = (Linux.page_size(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new mapping, which is ours alone. Being inaccessible, it stays absent even under `mlockall`.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0);
        let page = (start != libc::MAP_FAILED).then(|| Extent::new(Addr::of(start), len))?;
        let mut state = [0];
        let denies = mincore(page.start, &mut state) && state[0] & 1 == 0;
        munmap(page);
        Some(denies)
    }
}

pub(super) fn peek<const N: usize>(pages: [Addr; N], copies: &mut [[u8; PAGE]; N]) -> bool {
    let from = pages.map(|page| libc::iovec { iov_base: page.as_ptr(), iov_len: PAGE });
    let to = libc::iovec { iov_base: copies.as_mut_ptr().cast(), iov_len: N * PAGE };
    // SAFETY: it writes only to `copies`, and fails at a page that it cannot read.
    let copied = unsafe {
        libc::syscall(
            libc::SYS_process_vm_readv,
            super::thread::id(),
            &raw const to,
            1usize,
            from.as_ptr(),
            N,
            0usize,
        )
    };
    copied as usize == N * PAGE
}

pub(super) fn is_private(frame: Extent) -> Option<bool> {
    let mut private = 0;
    read_page_map(frame, |entry| private += usize::from(entry & EXCLUSIVE != 0))?;
    Some(private * Linux.page_size() >= frame.len() / 16 * 15)
}

pub(super) fn is_locked(extent: Extent) -> bool {
    // SAFETY: it does nothing to private memory, but refuses any that is locked.
    unsafe {
        libc::syscall(libc::SYS_msync, extent.start.0, extent.len(), libc::MS_INVALIDATE) != 0
            && errno() == libc::EBUSY
    }
}
