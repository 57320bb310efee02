use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::{Cell, RefCell};

use tensorheap::Error;
use tensorheap::trace::AllocTrace;

const TRACE: &str =
    "event,id,bytes\nalloc,0,5000\nalloc,1,0\nstep\nalloc,2,33\nfree,1,\nfree,0,\nalloc,3,9000\n";

/// Hands out zeroed blocks up to a size, and counts the bytes that come back changed.
#[derive(Default)]
struct Watcher {
    largest: usize,
    live: Cell<usize>,
    /// What was live after each allocation.
    levels: RefCell<Vec<usize>>,
    written: Cell<usize>,
}

// SAFETY: forwards to the system allocator, or fails.
unsafe impl GlobalAlloc for Watcher {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > self.largest || layout.size() == 0 || layout.align() != 64 {
            return std::ptr::null_mut();
        }
        self.live.update(|live| live + layout.size());
        self.levels.borrow_mut().push(self.live.get());
        // SAFETY: the caller's contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block is live, this long, and was zeroed.
        let bytes = unsafe { std::slice::from_raw_parts(block, layout.size()) };
        self.written.update(|written| written + bytes.iter().filter(|&&byte| byte != 0).count());
        self.live.update(|live| live - layout.size());
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(block, layout) }
    }
}

#[test]
fn every_byte_is_written_and_every_block_returned() {
    let watcher = Watcher { largest: usize::MAX, ..Watcher::default() };
    AllocTrace::read(TRACE.as_bytes()).unwrap().replay(&watcher).unwrap();
    assert_eq!(watcher.levels.take(), [5000, 5033, 9033]);
    assert_eq!((watcher.written.get(), watcher.live.get()), (14_033, 0));
}

#[test]
fn a_refused_request_is_an_error_and_leaks_nothing() {
    let watcher = Watcher { largest: 8000, ..Watcher::default() };
    let result = AllocTrace::read(TRACE.as_bytes()).unwrap().replay(&watcher);
    let Err(Error::OutOfMemory(report)) = result else { panic!("{result:?}") };
    assert_eq!((report.requested, report.live, watcher.live.get()), (9000, Some(33), 0));
}
