//! Sequences of heap operations, settings and kernel faults, under the heap checker.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| tensorheap::fuzz_heap(input));
