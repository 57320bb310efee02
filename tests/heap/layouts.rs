//! Every layout that a program may ask for, or free with.

use std::hint::black_box;

use tensorheap::TensorHeap;
use tensorheap::allocator_api2::alloc::Allocator;

use crate::block::{Block, is_all, layout};
use crate::{KIB, MIB};

/// A gibibyte, where there are addresses enough.
const LARGEST_ALIGN: usize = if usize::BITS == 64 { 1 << 30 } else { 16 * MIB };

/// Each power of two up to `most`, with its neighbours and a size between.
fn sizes(most: usize) -> impl Iterator<Item = usize> {
    (1..=most.ilog2()).flat_map(|shift| [(1 << shift) - 1, 1 << shift, (1 << shift) + 1, 3 << (shift - 1)])
}

// A `Block` checks its own alignment and contents.

#[test]
fn alignment_holds_for_every_size_up_to_a_gibibyte_of_it() {
    for align in (0..=LARGEST_ALIGN.ilog2()).map(|shift| 1 << shift) {
        for size in sizes(256 * KIB).chain([3 * MIB]) {
            let _two_at_once =
                [Block::try_new(layout(size, align)).unwrap(), Block::zeroed(layout(size, align))];
        }
    }
}

#[test]
fn alignment_is_64_bytes_for_any_plain_vector_of_256() {
    for len in 64..5000 {
        let tensors = [(); 3].map(|()| Vec::<f32>::with_capacity(len));
        assert!(tensors.iter().all(|tensor| black_box(tensor.as_ptr()).addr() % 64 == 0), "{len}");
    }
}

#[test]
fn alignment_and_contents_survive_realloc_across_tiers_and_below_the_alignment() {
    for align in [1, 16, 64, 4 * KIB, 8 * KIB, 2 * MIB, LARGEST_ALIGN] {
        let mut block = Block::try_new(layout(1, align)).unwrap();
        let mut obstacles = Vec::new();
        for size in [7, 255, 256, 5000, 128 * KIB, 128 * KIB + 1, 5 * MIB, 13 * MIB, MIB, 300, 6 * MIB, 1] {
            assert!(block.resize(size));
            obstacles.push(Block::new(200 * KIB));
        }
    }
}

#[test]
fn alignment_may_change_in_grow_and_shrink() {
    let shapes = || {
        [24, 4000, 200 * KIB, 5 * MIB]
            .into_iter()
            .flat_map(|size| [8, 2048, MIB].map(|align| layout(size, align)))
    };
    for (old, new) in shapes().flat_map(|old| shapes().map(move |new| (old, new))) {
        let block = TensorHeap.allocate(old).unwrap().cast::<u8>();
        // SAFETY: the block is used within its layout, and given up with it.
        unsafe {
            block.write_bytes(7, old.size());
            let resize = if new.size() >= old.size() { TensorHeap::grow } else { TensorHeap::shrink };
            let block = resize(&TensorHeap, block, old, new).unwrap().cast::<u8>();
            assert_eq!(block.addr().get() % new.align(), 0);
            assert!(is_all(std::slice::from_raw_parts(block.as_ptr(), old.size().min(new.size())), 7));
            TensorHeap.deallocate(block, new);
        }
    }
}

#[test]
fn surplus_length_is_usable_and_any_size_within_it_frees_the_block() {
    for asked in sizes(256 * KIB).flat_map(|size| [1, 16, 512].map(|align| layout(size, align))) {
        let blocks = [(); 3].map(|()| TensorHeap.allocate(asked).unwrap());
        let granted = blocks[0].len();
        assert!(granted >= asked.size());
        // SAFETY: the whole of each block is ours, and each of these sizes fits it.
        unsafe {
            (1..).zip(blocks).for_each(|(value, block)| block.cast::<u8>().write_bytes(value, granted));
            assert!((1..).zip(blocks).all(|(value, block)| is_all(block.as_ref(), value)));
            for (block, size) in
                blocks.into_iter().zip([asked.size(), asked.size().midpoint(granted), granted])
            {
                TensorHeap.deallocate(block.cast(), layout(size, asked.align()));
            }
        }
    }
    // A block in the wrong class would stop the process as it goes back to its slab.
    tensorheap::trim();
}

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
#[test]
fn sloppy_layout_with_a_smaller_alignment_does_no_harm() {
    use std::alloc::GlobalAlloc;

    for align in (1..=12).map(|shift| 1 << shift) {
        for size in (1..=40).chain([100, 1000]).map(|count| count * align) {
            // SAFETY: the heap promises to accept this, although the trait does not.
            unsafe { TensorHeap.dealloc(black_box(TensorHeap.alloc(layout(size, align))), layout(size, 1)) };
            let _both_kinds = [Block::new(size), Block::try_new(layout(size, align)).unwrap()];
        }
    }
    tensorheap::trim();
}

#[test]
fn zeroing_holds_for_reused_memory() {
    for size in sizes(8 * MIB) {
        drop([Block::new(size), Block::new(size)]);
        let _reused = [Block::zeroed(layout(size, 1)), Block::zeroed(layout(size, 64))];
    }
}

#[test]
fn zeroing_holds_for_memory_that_was_shrunk_then_grown() {
    for size in [30, 1000, 100 * KIB, 300 * KIB, 9 * MIB] {
        for kept in [1, size / 2, size - 1] {
            let (whole, part) = (layout(size, 8), layout(kept, 8));
            let block = TensorHeap.allocate(whole).unwrap();
            // SAFETY: each call gets the block that the last returned, with its layout.
            unsafe {
                block.cast::<u8>().write_bytes(7, block.len());
                let block = TensorHeap.shrink(block.cast(), whole, part).unwrap();
                let block = TensorHeap.grow_zeroed(block.cast(), part, whole).unwrap();
                let (old, new) = block.as_ref().split_at(kept);
                assert!(is_all(old, 7) && is_all(new, 0), "{kept} of {size}");
                TensorHeap.deallocate(block.cast(), whole);
            }
        }
    }
}

#[test]
fn zeroing_covers_the_surplus_length() {
    for asked in sizes(128 * KIB).map(|size| layout(size, 1)) {
        // SAFETY: the whole of each block is ours, and it is freed with its layout.
        unsafe {
            let dirty = TensorHeap.allocate(asked).unwrap();
            dirty.cast::<u8>().write_bytes(7, dirty.len());
            TensorHeap.deallocate(dirty.cast(), asked);
            let clean = TensorHeap.allocate_zeroed(asked).unwrap();
            assert!(is_all(clean.as_ref(), 0), "{asked:?}");
            TensorHeap.deallocate(clean.cast(), asked);
        }
    }
}

#[test]
fn absurd_sizes_give_null_and_a_failed_realloc_keeps_its_block() {
    let most = isize::MAX as usize;
    // With 32 bits, anything less can be had.
    let absurd = if usize::BITS == 64 { &[most, most - 4096, most / 2 + most / 4][..] } else { &[most] };
    for &size in absurd {
        assert!(Block::try_new(layout(size, 1)).is_none());
        assert!(TensorHeap.allocate_zeroed(layout(size, 1)).is_err());
        assert!(black_box(&mut Vec::<u8>::new()).try_reserve_exact(size).is_err());
        for old in [100, 200 * KIB, 5 * MIB] {
            assert!(!Block::new(old).resize(size));
        }
    }
    #[cfg(target_pointer_width = "64")]
    assert!(Block::try_new(layout(1, 1 << 62)).is_none());
}
