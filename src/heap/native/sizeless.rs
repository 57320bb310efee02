//! For callers that do not know a block's layout, as C's do not. It is not part of the API.

use std::alloc::Layout;

pub use super::global::reallocate;
use super::global::{self, HEAP};
pub use super::life::watch_forks;
use super::life::{self, with_cache};
use super::misuse::{self, UNCACHED};
use super::sampler;
use super::small::{Class, Owner};
use crate::os::tools::{self, Tool};
use crate::os::{Addr, PAGE};

/// The class of the slab that the address is in, if any.
#[inline(always)]
fn class_at(address: *mut u8) -> Option<Class> {
    Class::from_tag(HEAP.pages.map.tag(Addr::of(address)))
}

/// Whether the address is in one of the heap's slabs.
pub fn is_in_slab(address: *mut u8) -> bool {
    class_at(address).is_some()
}

/// Whether a sanitizer or the like is there to check `malloc`'s blocks.
pub fn has_checker() -> bool {
    tools::find() == Some(Tool::Checker)
}

/// A layout that fits the block. It ends the process if that is seen not to be a live one.
///
/// # Safety
///
/// The caller owns the block.
#[inline]
pub unsafe fn layout_of(block: *mut u8) -> Layout {
    let (size, align) = match class_at(block) {
        Some(class) => (class.size(), 1),
        // A large block may be short, so its alignment is what says that it is large.
        None => (HEAP.large(None).size_of(Addr::of(block)), 2 * PAGE),
    };
    // SAFETY: no block is nearly that long.
    unsafe { Layout::from_size_align_unchecked(size, align) }
}

/// Null is ignored.
///
/// # Safety
///
/// The caller owns the block, and has no more use for it.
#[inline]
pub unsafe fn free(block: *mut u8) {
    if !block.is_null() {
        // SAFETY: the caller's contract.
        unsafe { free_into(life::fast_cache, block, free_past_the_sampler) }
    }
}

/// # Safety
///
/// The caller owns the block, and has no more use for it. That is all that `otherwise` requires.
#[inline(always)]
unsafe fn free_into(cache: fn() -> Option<Owner>, block: *mut u8, otherwise: unsafe extern "C" fn(*mut u8)) {
    // SAFETY: the caller's contract.
    unsafe {
        let Some(class) = class_at(block) else { return otherwise(block) };
        match cache().filter(|owner| !UNCACHED && !owner.may_be_freed_last(class, Addr::of(block))) {
            Some(owner) => global::free_cached(block, owner, class),
            None => otherwise(block),
        }
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn free_past_the_sampler(block: *mut u8) {
    sampler::freeing(block);
    // SAFETY: as `free`.
    unsafe { if sampler::is_on() { free_into(life::cache, block, free_slowly) } else { free_slowly(block) } }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn free_slowly(block: *mut u8) {
    let (addr, class) = (Addr::of(block), class_at(block));
    with_cache(false, |cache| {
        if cache.zip(class).is_some_and(|(owner, class)| owner.was_freed_last(class, addr)) {
            misuse::double_free();
        }
        // SAFETY: as `free`.
        unsafe { HEAP.free(cache, addr, layout_of(block)) };
    });
}
