//! The heap as a real process's global allocator. Each test is named for what users of allocators run into.
//!
//! Other page sizes and failing system calls are tested on a mock kernel, in `src/heap/native/tests.rs`.

#![cfg_attr(feature = "nightly", feature(allocator_api))]

mod block;
mod collections;
mod layouts;
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod linux;
mod shelf;
mod stress;

#[global_allocator]
static HEAP: tensorheap::TensorHeap = tensorheap::TensorHeap;

#[cfg(feature = "testing")]
#[test]
#[should_panic = "needs a `Meter` as the global allocator"]
fn measuring_without_a_meter_is_no_silent_zero() {
    tensorheap::testing::measure(|| ());
}

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
