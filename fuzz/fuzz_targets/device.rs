//! The device allocator under streams, events, graphs and driver faults, on a driver that checks
//! every call and every access.
#![no_main]

#[path = "../../tests/device/script.rs"]
mod script;
#[path = "../../tests/device/strict.rs"]
mod strict;

/// Short inputs are padded to this, since races need a few dozen steps to arise.
const LEAST_BYTES: usize = 300;

/// The fuzzer favours runs of equal bytes, which would be one operation on one stream. Mixing each
/// byte with its position makes varied programs of them.
fn scramble((position, byte): (usize, u8)) -> u8 {
    let mixed = (position as u32).wrapping_mul(0x9e37_79b9);
    byte ^ ((mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b) >> 24) as u8
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let bytes = input.iter().copied().cycle().take(input.len().max(LEAST_BYTES));
    script::run(&bytes.enumerate().map(scramble).collect::<Vec<_>>(), 0..0);
});
