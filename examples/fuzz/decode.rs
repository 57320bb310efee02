//! A fuzz target that holds a decoder to its use of memory, beside all that AddressSanitizer finds.
//!
//! After `cargo fuzz init --target decode` and `cargo add --manifest-path fuzz/Cargo.toml tensorheap --features testing`,
//! copy this file to `fuzz/fuzz_targets/`, and `cargo fuzz run decode`.

#![no_main]

use std::collections::TryReserveError;

use tensorheap::TensorHeap;
use tensorheap::testing::{self, Meter};

#[global_allocator]
static HEAP: Meter<TensorHeap> = Meter::new(TensorHeap);

/// Each row is a byte for its length, and then that many pixels. One that is cut short ends the input.
fn decode(mut input: &[u8]) -> Result<Vec<Vec<f32>>, TryReserveError> {
    let mut rows = Vec::new();
    while let Some((&len, rest)) = input.split_first() {
        let Some((pixels, rest)) = rest.split_at_checked(len.into()) else { break };
        let mut row = Vec::new();
        row.try_reserve_exact(pixels.len())?;
        row.extend(pixels.iter().map(|&pixel| f32::from(pixel)));
        rows.try_reserve(1)?;
        rows.push(row);
        input = rest;
    }
    Ok(rows)
}

fn normalise(rows: &mut [Vec<f32>]) {
    rows.iter_mut().flatten().for_each(|pixel| *pixel /= 255.0);
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // A short file cannot ask for much memory.
    let (rows, usage) = testing::measure(|| decode(input));
    assert!(usage.peak_bytes <= 100 * input.len(), "{} bytes took {usage:?}", input.len());

    // The inner loop takes none.
    let mut rows = rows.expect("nothing failed");
    testing::assert_no_allocation(|| normalise(&mut rows));

    // Wherever memory runs out, nothing leaks.
    testing::fail_each(|| decode(input));
});
