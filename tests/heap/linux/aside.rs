//! The heap when it has stepped aside. `.ci/heavy/user-bugs` runs it under the real tools.

use std::alloc::GlobalAlloc;

use tensorheap::allocator_api2::alloc::Allocator;
use tensorheap::{TensorHeap, sizeless, stats};

use super::isolation::isolated_with;
use super::process::peak_resident;
use crate::block::layout;
use crate::{KIB, MIB};

const ASIDE: (&str, &str) = ("TENSORHEAP_STEP_ASIDE", "1");

/// Our own runs under sanitizers include this, or they might be testing the system's allocator.
#[test]
fn these_tests_run_on_the_native_heap() {
    assert!(sizeless::is_in_slab(&raw mut *Box::new(1u8)));
}

#[test]
fn blocks_are_mallocs_own_with_our_alignment_and_no_surplus() {
    isolated_with(&[ASIDE], "", || {
        for size in [1, 100, 257, 5000, 300 * KIB] {
            let before = stats().live_bytes;
            let block = TensorHeap.allocate(layout(size, 1)).unwrap();
            assert_eq!((block.len(), stats().live_bytes - before), (size, size));
            let block = block.cast::<u8>().as_ptr();
            assert!(!sizeless::is_in_slab(block) && (size < 256 || block.addr().is_multiple_of(64)));
            // SAFETY: each call gets the block that the last returned, with its layout.
            unsafe {
                let block = TensorHeap.realloc(block, layout(size, 1), size + 1);
                assert!(libc::malloc_usable_size(block.cast()) > size);
                assert_eq!(stats().live_bytes - before, size + 1);
                TensorHeap.dealloc(block, layout(size + 1, 1));
            }
        }
    });
}

#[test]
fn the_limit_of_the_environment_holds() {
    isolated_with(&[ASIDE, ("TENSORHEAP_LIMIT", "8MiB")], "", || {
        let _held = Vec::<u8>::with_capacity(5 * MIB);
        assert!(Vec::<u8>::new().try_reserve(5 * MIB).is_err());
    });
}

#[test]
fn a_sparse_table_stays_sparse() {
    isolated_with(&[ASIDE], "", || {
        let table = std::hint::black_box(vec![0u8; 256 * MIB]);
        assert!(table.as_ptr().addr().is_multiple_of(64) && peak_resident() < 32 * MIB);
    });
}
