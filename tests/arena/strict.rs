//! An allocator that gives the least that `Allocator` promises, and checks all that it demands.

// Each test binary uses its own part of this.
#![allow(dead_code)]

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use tensorheap::allocator_api2::alloc::{AllocError, Allocator, Layout, System};

/// Length beyond what was asked for, which a caller may use, and may include when freeing.
const SURPLUS: usize = 40;

/// Blocks are dirty, longer than asked, and aligned to exactly what was asked. A free with another alignment,
/// a double free and a leak all panic.
#[derive(Clone, Debug, Default)]
pub struct Strict(Arc<State>);

#[derive(Debug, Default)]
struct State {
    live: Mutex<HashMap<usize, Layout>>,
    calls: AtomicUsize,
    exhausted: AtomicBool,
}

impl Strict {
    pub fn live_blocks(&self) -> usize {
        self.0.live.lock().unwrap().len()
    }

    pub fn allocations(&self) -> usize {
        self.0.calls.load(Relaxed)
    }

    pub fn exhaust(&self, exhausted: bool) {
        self.0.exhausted.store(exhausted, Relaxed);
    }
}

impl Drop for State {
    fn drop(&mut self) {
        assert!(std::thread::panicking() || self.live.get_mut().unwrap().is_empty(), "leaked: {self:?}");
    }
}

fn padded(layout: Layout) -> Layout {
    Layout::from_size_align(layout.align() + layout.size() + SURPLUS, 2 * layout.align()).unwrap()
}

// SAFETY: each block lies inside one of the system's, which is freed as it was allocated.
unsafe impl Allocator for Strict {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        if self.0.exhausted.load(Relaxed) {
            return Err(AllocError);
        }
        let whole = System.allocate(padded(layout))?.cast::<u8>();
        // SAFETY: inside the block just allocated.
        let start = unsafe {
            whole.write_bytes(0xa5, padded(layout).size());
            whole.add(layout.align())
        };
        self.0.calls.fetch_add(1, Relaxed);
        self.0.live.lock().unwrap().insert(start.addr().get(), layout);
        Ok(NonNull::slice_from_raw_parts(start, layout.size() + SURPLUS))
    }

    unsafe fn grow_zeroed(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        let grown = self.allocate_zeroed(new)?;
        let asked = self.0.live.lock().unwrap()[&block.addr().get()];
        // SAFETY: both blocks are that long. The surplus is content too, which may be kept.
        unsafe {
            block.copy_to_nonoverlapping(grown.cast(), grown.len().min(asked.size() + SURPLUS));
            self.deallocate(block, old);
        }
        Ok(grown)
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        let asked = self.0.live.lock().unwrap().remove(&block.addr().get()).expect("not a live block");
        assert_eq!(layout.align(), asked.align(), "freed with another alignment");
        assert!((asked.size()..=asked.size() + SURPLUS).contains(&layout.size()), "freed with another size");
        // SAFETY: the system's block, as it was allocated above.
        unsafe { System.deallocate(block.sub(asked.align()), padded(asked)) }
    }
}
