//! Tells AddressSanitizer which bytes of a live block the program may touch. In any other build, nothing.
//!
//! Bytes must be unpoisoned before they go back to their allocator, which may know nothing of the sanitizer.

/// Whether anyone is looking.
pub(crate) const IS_SEEN: bool = cfg!(address_sanitizer);

#[cfg(address_sanitizer)]
unsafe extern "C" {
    // They change only the sanitizer's own books.
    safe fn __asan_poison_memory_region(start: *const u8, len: usize);
    safe fn __asan_unpoison_memory_region(start: *const u8, len: usize);
}

/// Makes any access to these bytes of host memory an error.
#[inline(always)]
pub(crate) fn poison(_start: *const u8, _len: usize) {
    #[cfg(address_sanitizer)]
    __asan_poison_memory_region(_start, _len);
}

#[inline(always)]
pub(crate) fn unpoison(_start: *const u8, _len: usize) {
    #[cfg(address_sanitizer)]
    __asan_unpoison_memory_region(_start, _len);
}
