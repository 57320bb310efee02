//! The pool, the checkpointer, lazy values, the aggregator and their manager.

#![cfg(feature = "policy")]

mod aggregator;
mod checkpointer;
mod lazy;
mod manager;
mod pool;
mod recompute;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tensorheap::tensor::Tensor;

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
fn allocator_calls(work: impl FnOnce()) -> usize {
    let before = ALLOCATOR_CALLS.get();
    work();
    ALLOCATOR_CALLS.get() - before
}

fn bytes(count: usize) -> Tensor<u8> {
    Tensor::zeros(&[count])
}

/// Counts a recipe's runs.
#[derive(Clone, Default)]
struct Counter(Arc<AtomicUsize>);

impl Counter {
    /// Returns the count before.
    fn tick(&self) -> usize {
        self.0.fetch_add(1, SeqCst)
    }

    fn count(&self) -> usize {
        self.0.load(SeqCst)
    }
}
