//! What the heap adds to the system allocator where it is not native. `tests/heap` checks the blocks themselves.
//!
//! One test, and not on the heap as global allocator, so that the figures are exact.

#![cfg(not(all(target_os = "linux", target_pointer_width = "64")))]

use tensorheap::allocator_api2::vec::Vec;
use tensorheap::{TensorHeap, configure, settings, stats};

fn set_limit(limit_bytes: Option<usize>) {
    let wanted = settings().limit_bytes(limit_bytes);
    configure(wanted);
    assert_eq!(settings(), wanted);
}

#[test]
fn the_fallback_keeps_its_promises() {
    every_byte_is_counted_and_the_limit_holds();
    #[cfg(target_os = "linux")]
    zeroing_and_growing_leave_untouched_pages_untouched();
}

fn every_byte_is_counted_and_the_limit_holds() {
    let figures = || (stats().live_bytes, stats().peak_bytes);
    let mut bytes = Vec::<u8, _>::with_capacity_in(100, TensorHeap);
    bytes.extend([1, 2, 3]);
    assert!(bytes.try_reserve_exact(isize::MAX as usize).is_err());
    assert_eq!(figures(), (100, 100));

    set_limit(Some(1000));
    bytes.reserve_exact(997);
    assert!(bytes.try_reserve_exact(998).is_err());
    assert!(Vec::<u8, _>::new_in(TensorHeap).try_reserve_exact(1).is_err());
    assert_eq!(figures(), (1000, 1000));

    // Shrinking is allowed above the limit.
    set_limit(Some(1));
    bytes.shrink_to_fit();
    assert_eq!((&bytes[..], figures()), (&[1, 2, 3][..], (3, 1000)));

    set_limit(None);
    bytes.reserve_exact(1997);
    drop(bytes);
    assert_eq!(figures(), (0, 2000));
}

#[cfg(target_os = "linux")]
fn zeroing_and_growing_leave_untouched_pages_untouched() {
    use std::alloc::{GlobalAlloc, Layout};

    let [short, long] = [64 << 20, 128 << 20].map(|size| Layout::from_size_align(size, 64).unwrap());
    // SAFETY: the layouts are not empty, and each call gets the block that the last returned.
    let status = unsafe {
        let block = TensorHeap.alloc_zeroed(short);
        assert!(!block.is_null());
        let block = std::hint::black_box(TensorHeap.realloc(block, short, long.size()));
        assert!(!block.is_null());
        TensorHeap.dealloc(block, long);
        std::fs::read_to_string("/proc/self/status").unwrap()
    };
    let peak_kib = status.split_whitespace().skip_while(|&word| word != "VmHWM:").nth(1).unwrap();
    assert!(peak_kib.parse::<usize>().unwrap() < 32 << 10, "{peak_kib} KiB were resident");
}
