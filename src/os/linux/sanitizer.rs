//! Tells AddressSanitizer which of our bytes the program may touch. Without the feature `asan`, nothing.

use crate::os::Extent;

pub(crate) const ENABLED: bool = cfg!(feature = "asan");

#[cfg(feature = "asan")]
unsafe extern "C" {
    fn __asan_poison_memory_region(start: *const u8, len: usize);
    fn __asan_unpoison_memory_region(start: *const u8, len: usize);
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
