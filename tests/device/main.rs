//! The device allocator's logic, on drivers that need no GPU and no `cuda` feature.
#![cfg(feature = "device")]

mod graphs;
mod guest;
mod hazards;
mod pages;
mod programs;
mod reports;
mod script;
#[cfg(feature = "trace")]
mod simulate;
mod strict;
#[cfg(feature = "trace")]
mod targets;

use tensorheap::device::{Access, Block, CachingAllocator, StreamHandle};

use strict::Strict;

const MIB: usize = 1 << 20;
const AMPLE: usize = 1 << 30;

/// An allocator on the strict driver. At the end of a test the driver must have seen no breach.
struct Rig {
    driver: Strict,
    allocator: CachingAllocator<Strict>,
}

/// A stream and its number on the device.
struct Lane(StreamHandle<Strict>, usize);

impl Rig {
    fn new(has_pages: bool, capacity: usize) -> Self {
        let driver = Strict::new(has_pages.then_some(strict::PAGE), capacity);
        Self { allocator: CachingAllocator::new(driver.clone()), driver }
    }

    /// One with pages and one with segments.
    fn both(capacity: usize) -> [Self; 2] {
        [true, false].map(|has_pages| Self::new(has_pages, capacity))
    }

    fn lane(&self, number: usize) -> Lane {
        self.driver.device().closed.remove(&number);
        Lane(self.allocator.add_stream(number), number)
    }

    /// Announces work and queues it.
    fn queue(&self, lane: &Lane, block: &Block<Strict>, access: Access) {
        block.record_use(&lane.0, access).unwrap();
        self.driver.device().launch(lane.1, block.address()..block.address() + block.len() as u64, access);
    }

    /// A new block with a write queued on it.
    fn written(&self, lane: &Lane, bytes: usize) -> Block<Strict> {
        let block = lane.0.allocate(bytes).unwrap();
        self.queue(lane, &block, Access::Write);
        block
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.driver.device().assert_no_breach();
        }
    }
}
