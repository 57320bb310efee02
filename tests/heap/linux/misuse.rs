//! Faults planted in the program, which the features `checked` and `asan` must catch.

use std::alloc::GlobalAlloc;
use std::hint::black_box;

use tensorheap::TensorHeap;

use super::isolation::run_case;
use crate::block::layout;
use crate::{KIB, MIB};

/// Small and large, with slack after them and without.
const SIZES: [usize; 6] = [13, 64, 4 * KIB, 128 * KIB, 200 * KIB + 1, 4 * MIB];

/// For each size, gives `fault` a block between live neighbours. It must be stopped with `message`.
fn is_caught(message: &str, fault: unsafe fn(*mut u8, usize)) {
    for size in SIZES {
        let ended = run_case(&format!("{message} {size}"), &[], || {
            // SAFETY: none. The process is expected to stop at the fault.
            unsafe {
                let blocks = [(); 3].map(|()| black_box(TensorHeap.alloc(layout(size, 1))));
                blocks[1].write_bytes(1, size);
                fault(blocks[1], size);
            }
        });
        if let Some(output) = ended {
            let written = String::from_utf8_lossy(&output.stderr);
            assert!(
                written.contains(message) && !output.status.success(),
                "{size}: {}\n{written}",
                output.status
            );
        }
    }
}

/// # Safety
///
/// As `GlobalAlloc::dealloc`.
unsafe fn free(block: *mut u8, size: usize) {
    // SAFETY: the same contract.
    unsafe { TensorHeap.dealloc(black_box(block), layout(size, 1)) };
}

macro_rules! faults {
    ($feature:literal: $($name:ident: $message:literal, |$block:pat_param, $size:pat_param| $fault:expr;)+) => {$(
        #[cfg(feature = $feature)]
        #[test]
        fn $name() {
            // SAFETY: none. This is the planted fault.
            is_caught($message, |$block, $size| unsafe { _ = black_box($fault) });
        }
    )+};
}

faults! { "checked":
    checked_stops_a_double_free: "tensorheap: double free", |block, size| (free(block, size), free(block, size));
    checked_stops_realloc_after_free: "tensorheap: double free",
        |block, size| (free(block, size), TensorHeap.realloc(block, layout(size, 1), size - 1));
    checked_stops_too_large_a_size: "tensorheap: wrong size", |block, size| free(block, 2 * size);
    checked_stops_too_small_a_size: "tensorheap: wrong size", |block, size| free(block, size / 2);
    checked_stops_realloc_with_a_wrong_size: "tensorheap: wrong size",
        |block, size| TensorHeap.realloc(block, layout(size / 2, 1), size / 2 - 1);
    checked_stops_a_pointer_into_a_block: "tensorheap: foreign pointer", |block, size| free(block.add(8), size);
    checked_stops_a_block_of_another_allocator: "tensorheap: foreign pointer",
        |_, size| free(libc::malloc(size).cast(), size);
}

faults! { "asan":
    asan_sees_an_overrun_by_one_byte: "AddressSanitizer: use-after-poison", |block, size| block.add(size).write(1);
    asan_sees_an_overrun_after_shrinking: "AddressSanitizer: use-after-poison",
        |block, size| TensorHeap.realloc(block, layout(size, 1), size - 2).add(size - 2).read();
    asan_sees_a_use_after_free: "AddressSanitizer: use-after-poison",
        |block, size| (free(block, size), block.add(size - 1).read());
    asan_sees_a_use_after_realloc: "AddressSanitizer: use-after-poison",
        |block, size| (TensorHeap.realloc(block, layout(size, 1), 3 * size), block.read());
}
