//! Tells AddressSanitizer which of our bytes the program may touch. Without the feature `asan`, nothing.

use crate::os::Extent;
use crate::poison::{self, poison, unpoison};

pub(crate) const ENABLED: bool = cfg!(feature = "asan") && poison::IS_SEEN;

/// The room for a block of `size`, with a forbidden stretch after it so that an overrun cannot land in the
/// next block. If the size is a multiple of an alignment up to 4096, so is the room.
#[inline(always)]
pub(crate) fn with_red_zone(size: usize) -> usize {
    if ENABLED { size.saturating_add((size & size.wrapping_neg()).clamp(16, 4096)) } else { size }
}

/// Makes any access to `extent` an error.
#[inline(always)]
pub(crate) fn forbid(extent: Extent) {
    if ENABLED {
        poison(extent.start.as_ptr(), extent.len());
    }
}

#[inline(always)]
pub(crate) fn allow(extent: Extent) {
    if ENABLED {
        unpoison(extent.start.as_ptr(), extent.len());
    }
}
