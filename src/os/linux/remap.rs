//! Moving pages with `mremap`, without ever leaving a hole that another thread's `mmap` could take.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use super::{Linux, advise, errno, inspect, mappings, mmap, munmap};
use crate::os::{Addr, Extent, FRAME, Moved, Os};

const UNTRIED: u8 = 0;
const WORKS: u8 = 1;
const BROKEN: u8 = 2;

static SUPPORT: AtomicU8 = AtomicU8::new(UNTRIED);

/// Linux 5.7 and later. The libc crate has it only for glibc.
const MREMAP_DONTUNMAP: libc::c_int = 4;

pub(super) fn is_supported() -> bool {
    if SUPPORT.load(Relaxed) == UNTRIED
        && let Some(works) = try_on_scratch_pages()
    {
        SUPPORT.fetch_max(if works { WORKS } else { BROKEN }, Relaxed);
    }
    SUPPORT.load(Relaxed) == WORKS
}

/// Old kernels refuse the call, and some emulators accept it but forget that the source stays mapped.
fn try_on_scratch_pages() -> Option<bool> {
    let page = Linux.page_size();
    let scratch = mmap(None, 2 * page, 0)?;
    let (from, to) = (Extent::new(scratch.start, page), scratch.start + page);
    // SAFETY: both pages are ours alone. Asking the kernel to write the source cannot fault.
    unsafe {
        let moved = mremap(from, to);
        let works = moved && libc::syscall(libc::SYS_clock_gettime, libc::CLOCK_MONOTONIC, from.start.0) == 0;
        let may_have_holes = if moved { !works } else { errno() != libc::EINVAL };
        if !may_have_holes {
            munmap(scratch);
        }
        Some(works)
    }
}

/// # Safety
///
/// As [`Os::move_frames`].
pub(super) unsafe fn move_frames(from: Extent, to: Addr) -> Moved {
    // A move would unlock its source, and put the source's state in place of the destination's.
    if inspect::is_locked(from) || inspect::is_locked(Extent::new(to, from.len())) {
        return Moved::default();
    }
    let mut len = 0;
    while len < from.len() && is_supported() && mappings::may_add(2) {
        // Before Linux 6.17 a move across mappings fails; since then it can fail half done.
        let piece = first_mapping(Extent::between(from.start + len, from.end));
        if piece.is_empty() {
            break;
        }
        // SAFETY: parts of the caller's two ranges.
        if !unsafe { mremap(piece, to + len) } {
            return Moved { len, lost: recover(Extent::new(to + len, piece.len())) };
        }
        len += piece.len();
    }
    Moved { len, lost: None }
}

/// A failed move may have unmapped its destination. If we can map it afresh, it did and all is well. If
/// not, what is there is either still ours or already another thread's, and nothing can tell which.
fn recover(destination: Extent) -> Option<Extent> {
    match mmap(Some(destination.start), destination.len(), libc::MAP_NORESERVE) {
        Some(again) if again == destination => {
            advise(again, libc::MADV_NOHUGEPAGE);
            return None;
        }
        // SAFETY: just mapped, and known to nobody.
        Some(elsewhere) => _ = unsafe { munmap(elsewhere) },
        None => {}
    }
    SUPPORT.store(BROKEN, Relaxed);
    Some(destination)
}

/// As many frames from the start of `frames` as lie in one mapping.
fn first_mapping(frames: Extent) -> Extent {
    let first = |count: usize| Extent::new(frames.start, count * FRAME);
    if is_one_mapping(frames) {
        return frames;
    }
    let (mut good, mut bad) = (0, frames.len() / FRAME);
    while bad - good > 1 {
        let middle = good.midpoint(bad);
        *(if is_one_mapping(first(middle)) { &mut good } else { &mut bad }) = middle;
    }
    first(good)
}

/// Asks to grow `extent` in place: the kernel says `EFAULT` if it spans mappings, before it looks for room.
fn is_one_mapping(extent: Extent) -> bool {
    let extra = Extent::new(extent.end, Linux.page_size());
    // SAFETY: growing in place takes only addresses that were free, and those are given back at once.
    unsafe {
        if libc::mremap(extent.start.as_ptr(), extent.len(), extent.len() + extra.len(), 0)
            == libc::MAP_FAILED
        {
            return errno() == libc::ENOMEM;
        }
        munmap(extra);
    }
    true
}

/// # Safety
///
/// The caller owns both ranges, and has no more use for the contents of the second.
unsafe fn mremap(from: Extent, to: Addr) -> bool {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | MREMAP_DONTUNMAP;
    // SAFETY: the caller's contract.
    unsafe {
        libc::syscall(libc::SYS_mremap, from.start.0, from.len(), from.len(), flags as usize, to.0) != -1
    }
}
