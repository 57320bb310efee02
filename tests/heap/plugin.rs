//! A library with the heap as its allocator, for the tests of `dlopen`.

use std::hint::black_box;

#[global_allocator]
static HEAP: tensorheap::TensorHeap = tensorheap::TensorHeap;

/// Fills a thread cache, writes and frees a block of `bytes`, and returns the heap's peak.
#[unsafe(no_mangle)]
pub extern "C" fn work(bytes: usize) -> usize {
    black_box((1..200).map(|len| vec![1u8; len]).collect::<Vec<_>>());
    black_box(vec![1u8; bytes]);
    tensorheap::stats().peak_bytes
}
