//! Looking at pages that may be in use. The kernel does the looking, so it matters not whether their owner
//! writes, protects or unmaps them meanwhile.

use super::file::File;
use super::{Linux, errno, munmap};
use crate::os::{Addr, Extent, FRAME, Os, PAGE, once_word};
use crate::sync::atomic::AtomicU64;

pub(super) fn residency(extent: Extent, states: &mut [u8]) -> Option<&[u8]> {
    static IS_TRUTHFUL: AtomicU64 = AtomicU64::new(0);
    let is_truthful = once_word::get_or_make(&IS_TRUTHFUL, || denies_an_absent_page().map(u32::from), drop)?;
    if is_truthful == 1 { mincore(extent, states) } else { None }
}

fn mincore(extent: Extent, states: &mut [u8]) -> Option<&[u8]> {
    let page = Linux.page_size();
    let pages = extent.outer(page);
    let states = states.get_mut(..pages.len() / page)?;
    // SAFETY: there is a byte for each page.
    (unsafe { libc::mincore(pages.start.as_ptr(), pages.len(), states.as_mut_ptr()) } == 0).then_some(states)
}

/// gVisor says that every page is resident.
fn denies_an_absent_page() -> Option<bool> {
    let (len, flags) = (Linux.page_size(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new mapping, which is ours alone. Being inaccessible, it stays absent even under `mlockall`.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0);
        let page = (start != libc::MAP_FAILED).then(|| Extent::new(Addr::of(start), len))?;
        let denies = mincore(page, &mut [0]).is_some_and(|states| states[0] & 1 == 0);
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
    const EXCLUSIVE: u64 = 1 << 56;
    let (page, mut buffer) = (Linux.page_size(), [0; FRAME / PAGE * 8]);
    let file = File::open(&[b"/proc/thread-self/pagemap"])?;
    let entries = file.read_at(frame.start.0 / page * 8, buffer.get_mut(..frame.len() / page * 8)?)?;
    let private = entries.as_chunks().0.iter().filter(|&&entry| u64::from_ne_bytes(entry) & EXCLUSIVE != 0);
    Some(private.count() * page >= frame.len() / 16 * 15)
}

pub(super) fn is_locked(extent: Extent) -> bool {
    // SAFETY: it does nothing to private memory, but refuses any that is locked.
    unsafe {
        libc::syscall(libc::SYS_msync, extent.start.0, extent.len(), libc::MS_INVALIDATE) != 0
            && errno() == libc::EBUSY
    }
}
