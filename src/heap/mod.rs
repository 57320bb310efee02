//! The heap's interface, on the system allocator.

use allocator_api2::alloc::{AllocError, Allocator};
use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::NonNull;

/// The heap.
#[derive(Clone, Copy, Debug, Default)]
pub struct TensorHeap;

// SAFETY: forwards to the system allocator.
unsafe impl GlobalAlloc for TensorHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(block, layout) }
    }
}

// SAFETY: forwards to the system allocator.
unsafe impl Allocator for TensorHeap {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        allocator_api2::alloc::System.allocate(layout)
    }
    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { allocator_api2::alloc::System.deallocate(block, layout) }
    }
}

/// The heap's figures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// In blocks that the program holds.
    pub live_bytes: usize,
    /// Free, but kept resident for reuse.
    pub cached_bytes: usize,
    /// Address space mapped from the kernel.
    pub mapped_bytes: usize,
    /// The most that live and cached bytes have come to.
    pub peak_bytes: usize,
}

/// The heap's figures now.
pub fn stats() -> Stats {
    Stats::default()
}

/// Gives cached memory back now.
pub fn trim() {}
