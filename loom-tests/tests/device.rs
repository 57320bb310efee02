//! The device allocator's real source under every interleaving of frees, requests and dying streams,
//! on the driver that reports each race between streams and each early unmap.

extern crate self as tensorheap;

use loom::thread::{Builder, JoinHandle};
use loom_tests::sync;

// Only parts of these are used here, and the `cuda` feature is not this package's.
#[allow(dead_code, unused_imports, unexpected_cfgs)]
#[path = "../../src/device/mod.rs"]
mod device;
#[allow(dead_code, unexpected_cfgs)]
#[path = "../../src/error.rs"]
mod error;
#[allow(dead_code)]
#[path = "../../tests/device/strict.rs"]
mod strict;

use device::{Access, Block, CachingAllocator, StreamHandle};
use error::{Error, OutOfMemory, Result};
use strict::{PAGE, Strict};

/// A stream whose every use is queued on the device too.
struct Lane {
    stream: StreamHandle<Strict>,
    number: usize,
    driver: Strict,
}

impl Lane {
    fn queue(&self, block: &Block<Strict>, access: Access) {
        block.record_use(&self.stream, access).unwrap();
        let addresses = block.address()..block.address() + block.len() as u64;
        self.driver.device().launch(self.number, addresses, access);
    }

    fn written(&self, bytes: usize) -> Result<Block<Strict>> {
        self.stream.allocate(bytes).inspect(|block| self.queue(block, Access::Write))
    }
}

/// Loom's own stacks are too small for an unoptimised miss.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    Builder::new().stack_size(1 << 17).spawn(work).unwrap()
}

/// Runs `test` with two streams of a device of `pages` pages, which must hold nothing afterwards.
fn model(pages: usize, test: fn([Lane; 2])) {
    for has_pages in [true, false] {
        loom::model(move || {
            let run = move || {
                let driver = Strict::new(has_pages.then_some(PAGE), pages * PAGE);
                let allocator = CachingAllocator::new(driver.clone());
                let lane =
                    |number| Lane { stream: allocator.add_stream(number), number, driver: driver.clone() };
                let lanes = [0, 1].map(lane);
                drop(allocator);
                test(lanes);
                driver.device().assert_holds_nothing();
            };
            spawn(run).join().unwrap();
        });
    }
}

#[test]
fn a_block_dropped_on_another_thread_is_reused_only_after_that_threads_work() {
    model(1, |[a, b]| {
        let block = a.written(PAGE).unwrap();
        let reader = spawn(move || {
            b.queue(&block, Access::Read);
            drop(block);
            b
        });
        let early = a.written(PAGE);
        let _b = reader.join().unwrap();
        // The first try may have come before the drop; the second cannot have.
        early.or_else(|_| a.written(PAGE)).unwrap();
    });
}

#[test]
fn two_threads_never_get_the_same_bytes_unordered() {
    model(1, |[a, b]| {
        let other = spawn(move || b.written(PAGE).is_ok());
        let is_served = a.written(PAGE).is_ok();
        assert!(other.join().unwrap() || is_served);
    });
}

#[test]
fn a_free_races_with_the_death_of_its_stream() {
    model(1, |[a, b]| {
        let block = a.written(PAGE).unwrap();
        let owner = spawn(move || {
            let Lane { stream, number, driver } = a;
            drop(stream);
            driver.device().closed.insert(number);
        });
        drop(block);
        b.written(PAGE).unwrap();
        owner.join().unwrap();
    });
}

#[test]
fn emptying_the_cache_never_unmaps_under_another_threads_work() {
    model(2, |[a, b]| {
        let block = a.written(PAGE).unwrap();
        let user = spawn(move || b.queue(&block, Access::Write));
        a.stream.allocator().empty_cache().unwrap();
        user.join().unwrap();
    });
}

#[test]
fn a_graph_and_a_block_let_go_on_different_threads() {
    model(1, |[a, b]| {
        let capture = a.stream.begin_capture().unwrap();
        let block = a.stream.allocate(PAGE).unwrap();
        let (graph, start) = (capture.finish(), block.address());
        let launcher = spawn(move || {
            graph.record_launch(&b.stream).unwrap();
            b.driver.device().launch(b.number, start..start + PAGE as u64, Access::Write);
        });
        drop(block);
        let early = a.written(PAGE);
        launcher.join().unwrap();
        early.or_else(|_| a.written(PAGE)).unwrap();
    });
}
