//! [`TensorHeap`] under each of the allocator traits.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::{self, NonNull};

#[cfg(feature = "testing")]
use super::testing::Scopes;
use super::{TensorHeap, backend, layouts};
#[cfg(feature = "testing")]
use crate::observer::Observer;

// SAFETY: the backend returns null or an aligned block that is nobody else's, and never unwinds.
unsafe impl GlobalAlloc for TensorHeap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        layouts::note(backend::allocate(layout), layout)
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        layouts::note(backend::allocate_zeroed(layout), layout)
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        layouts::check(block, layout);
        // SAFETY: the same contract.
        unsafe { backend::free(block, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the same contract, which also says that the new size makes a valid layout.
        unsafe { reallocate(block, layout, Layout::from_size_align_unchecked(new_size, layout.align())) }
    }
}

/// # Safety
///
/// The caller owns the block, which `old` fits. Unless the result is null, it owns that instead.
#[inline]
unsafe fn reallocate(block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
    layouts::check(block, old);
    // SAFETY: the same contract.
    let moved = layouts::note(unsafe { backend::reallocate(block, old, new) }, new);
    if moved.is_null() {
        layouts::note(block, old);
    }
    moved
}

type Block = NonNull<[u8]>;

#[inline]
fn usable_size(layout: Layout) -> usize {
    if layouts::ARE_CHECKED { layout.size() } else { backend::usable_size(layout) }
}

#[inline]
fn with_len(len: usize, block: *mut u8) -> Option<Block> {
    NonNull::new(ptr::slice_from_raw_parts_mut(block, len))
}

/// Tensors come straight here, and so would pass a test's global allocator by.
#[inline(always)]
fn observed(_bytes: usize, allocate: impl FnOnce() -> Option<Block>) -> Option<Block> {
    #[cfg(feature = "testing")]
    let allocate = || Scopes.allocation(_bytes, allocate);
    allocate()
}

#[inline]
fn allocate(layout: Layout) -> Option<Block> {
    if layout.size() == 0 {
        return with_len(0, ptr::without_provenance_mut(layout.align()));
    }
    // SAFETY: the layout is not empty.
    observed(layout.size(), || with_len(usable_size(layout), unsafe { TensorHeap.alloc(layout) }))
}

#[inline]
fn allocate_zeroed(layout: Layout) -> Option<Block> {
    if layout.size() == 0 {
        return allocate(layout);
    }
    // The surplus must be zero too.
    let whole = Layout::from_size_align(usable_size(layout), layout.align()).ok()?;
    // SAFETY: the layout is not empty.
    observed(layout.size(), || with_len(whole.size(), unsafe { TensorHeap.alloc_zeroed(whole) }))
}

/// # Safety
///
/// As `Allocator::deallocate`.
#[inline]
unsafe fn deallocate(block: NonNull<u8>, layout: Layout) {
    if layout.size() != 0 {
        #[cfg(feature = "testing")]
        Scopes.freeing(block, layout.size());
        // SAFETY: the caller's contract; it is not one of the empty blocks, which we make up.
        unsafe { TensorHeap.dealloc(block.as_ptr(), layout) };
    }
}

/// # Safety
///
/// As `Allocator::grow` or `Allocator::shrink`.
#[inline]
unsafe fn resize(block: NonNull<u8>, old: Layout, new: Layout) -> Option<Block> {
    if old.size() == 0 || new.size() == 0 {
        // SAFETY: the caller's contract; there is nothing to copy.
        return allocate(new).inspect(|_| unsafe { deallocate(block, old) });
    }
    // SAFETY: the caller's contract.
    let resize = || with_len(usable_size(new), unsafe { reallocate(block.as_ptr(), old, new) });
    #[cfg(feature = "testing")]
    let resize = || Scopes.resizing(block, [old.size(), new.size()], resize);
    resize()
}

/// # Safety
///
/// As `Allocator::grow_zeroed`.
unsafe fn grow_zeroed(block: NonNull<u8>, old: Layout, new: Layout) -> Option<Block> {
    if old.size() == 0 {
        return allocate_zeroed(new);
    }
    // SAFETY: the caller's contract, by which the new block is at least as long as the old layout.
    unsafe {
        resize(block, old, new)
            .inspect(|grown| grown.cast::<u8>().add(old.size()).write_bytes(0, grown.len() - old.size()))
    }
}

macro_rules! implement_allocator {
    ($($module:ident)::+) => {
        const _: () = {
            use $($module)::+::{AllocError, Allocator};

            // SAFETY: all values of `TensorHeap` are the one heap, whose blocks stay valid until they are
            // freed, and every layout that fits a block frees it.
            unsafe impl Allocator for TensorHeap {
                #[inline]
                fn allocate(&self, layout: Layout) -> Result<Block, AllocError> {
                    allocate(layout).ok_or(AllocError)
                }

                #[inline]
                fn allocate_zeroed(&self, layout: Layout) -> Result<Block, AllocError> {
                    allocate_zeroed(layout).ok_or(AllocError)
                }

                #[inline]
                unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
                    // SAFETY: the same contract.
                    unsafe { deallocate(block, layout) }
                }

                #[inline]
                unsafe fn grow(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Result<Block, AllocError> {
                    // SAFETY: the same contract.
                    unsafe { resize(block, old, new) }.ok_or(AllocError)
                }

                unsafe fn grow_zeroed(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Result<Block, AllocError> {
                    // SAFETY: the same contract.
                    unsafe { grow_zeroed(block, old, new) }.ok_or(AllocError)
                }

                #[inline]
                unsafe fn shrink(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Result<Block, AllocError> {
                    // SAFETY: the same contract.
                    unsafe { resize(block, old, new) }.ok_or(AllocError)
                }
            }
        };
    };
}

implement_allocator!(allocator_api2::alloc);
#[cfg(feature = "allocator-api2-04")]
implement_allocator!(allocator_api2_04::alloc);
#[cfg(feature = "nightly")]
implement_allocator!(std::alloc);
