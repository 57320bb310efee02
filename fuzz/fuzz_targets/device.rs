//! The device allocator under streams, events, graphs and driver faults, on a driver that checks
//! every call and every access.
#![no_main]

#[path = "../../tests/device/script.rs"]
mod script;
#[path = "../../tests/device/strict.rs"]
mod strict;

libfuzzer_sys::fuzz_target!(|program: &[u8]| {
    script::run(program, 0..0);
});
