//! Tells AddressSanitizer which of our bytes the program may touch. Without the feature `asan`, nothing.

use crate::os::Extent;

pub(crate) const ENABLED: bool = cfg!(feature = "asan");

#[cfg(feature = "asan")]
unsafe extern "C" {
    fn __asan_poison_memory_region(start: *const u8, len: usize);
    fn __asan_unpoison_memory_region(start: *const u8, len: usize);
}

/// The room for a block of `size`, with a forbidden stretch after it so that an overrun cannot land in the
/// next block. If the size is a multiple of an alignment up to 4096, so is the room.
#[inline(always)]
pub(crate) fn with_red_zone(size: usize) -> usize {
    if ENABLED { size.saturating_add((size & size.wrapping_neg()).clamp(16, 4096)) } else { size }
}

/// Makes any access to `extent` an error.
#[inline(always)]
pub(crate) fn forbid(_extent: Extent) {
    // SAFETY: it changes only the sanitizer's own books.
    #[cfg(feature = "asan")]
    unsafe {
        __asan_poison_memory_region(_extent.start.as_ptr(), _extent.len())
    };
}

#[inline(always)]
pub(crate) fn allow(_extent: Extent) {
    // SAFETY: it changes only the sanitizer's own books.
    #[cfg(feature = "asan")]
    unsafe {
        __asan_unpoison_memory_region(_extent.start.as_ptr(), _extent.len())
    };
}
