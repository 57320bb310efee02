//! A global allocator that counts each thread's calls.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static ALLOCATOR_CALLS: Cell<usize> = const { Cell::new(0) };
}

struct CountCalls;

#[global_allocator]
static GLOBAL: CountCalls = CountCalls;

// SAFETY: every call goes to `System` unchanged.
unsafe impl GlobalAlloc for CountCalls {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATOR_CALLS.set(ALLOCATOR_CALLS.get() + 1);
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        ALLOCATOR_CALLS.set(ALLOCATOR_CALLS.get() + 1);
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(block, layout) }
    }
}

/// How often `work` calls the global allocator on this thread.
pub fn allocator_calls(work: impl FnOnce()) -> usize {
    let before = ALLOCATOR_CALLS.get();
    work();
    ALLOCATOR_CALLS.get() - before
}
