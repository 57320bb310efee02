//! Memory that has already been faulted in.

use crate::{KIB, MIB};
use std::io;
use std::ptr::{self, NonNull};

const SMALLEST_PAGE: usize = 4 * KIB;
const HUGE_PAGE: usize = 2 * MIB;

/// Zeroed, resident memory straight from the kernel, on huge pages where it grants them.
pub struct WarmPages {
    mapping: *mut libc::c_void,
    start: NonNull<u8>,
    bytes: usize,
}

impl WarmPages {
    /// Maps and touches at least `bytes`.
    ///
    /// # Panics
    /// If the kernel refuses the mapping.
    pub fn new(bytes: usize) -> Self {
        let bytes = bytes.next_multiple_of(HUGE_PAGE);
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let mapping = unsafe { libc::mmap(ptr::null_mut(), bytes + HUGE_PAGE, access, flags, -1, 0) };
        assert!(mapping != libc::MAP_FAILED, "mapping {bytes} bytes: {}", io::Error::last_os_error());
        let start = mapping.cast::<u8>().map_addr(|address| address.next_multiple_of(HUGE_PAGE));
        // SAFETY: the mapping is one huge page longer than `bytes`, so the aligned range lies inside it.
        unsafe {
            libc::madvise(start.cast(), bytes, libc::MADV_HUGEPAGE);
            (0..bytes).step_by(SMALLEST_PAGE).for_each(|offset| start.add(offset).write_volatile(0));
        }
        Self { mapping, start: NonNull::new(start).expect("nothing is mapped at zero"), bytes }
    }

    /// The first byte, which is aligned to a huge page.
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The memory as elements.
    ///
    /// # Safety
    /// `T` is a number, or another type that any bytes are valid for.
    pub unsafe fn elements<T>(&mut self) -> &mut [T] {
        // SAFETY: the range is mapped, aligned and borrowed through `self`; the caller vouches for `T`.
        unsafe { std::slice::from_raw_parts_mut(self.start.cast().as_ptr(), self.bytes / size_of::<T>()) }
    }
}

impl Drop for WarmPages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and nothing borrows it any more.
        unsafe { libc::munmap(self.mapping, self.bytes + HUGE_PAGE) };
    }
}
