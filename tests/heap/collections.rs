//! `TensorHeap` under the allocator traits.

use std::alloc::Layout;

use hashbrown::HashMap;
use tensorheap::TensorHeap;

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(align(8192))]
struct OverAligned(u8);

/// The same tests for each crate that has an `Allocator` trait.
macro_rules! collection_tests {
    ($module:ident, $($root:ident)::+) => {
        mod $module {
            use $($root)::+::{alloc::Allocator, boxed::Box, vec::Vec};

            use super::{Layout, OverAligned, TensorHeap};

            #[test]
            fn a_vector_grows_through_the_tiers_and_shrinks_to_nothing() {
                let mut numbers = Vec::new_in(TensorHeap);
                (0..100_000u64).for_each(|number| numbers.push(number));
                assert!(numbers.iter().copied().eq(0..100_000));
                numbers.truncate(3);
                numbers.shrink_to_fit();
                assert_eq!(numbers[..], [0, 1, 2]);
                numbers.clear();
                numbers.shrink_to_fit();
                assert!(numbers.try_reserve(isize::MAX as usize / 8).is_err());
            }

            #[test]
            fn a_box_holds_an_over_aligned_value() {
                let boxed = Box::new_in(OverAligned(3), TensorHeap);
                assert_eq!((*boxed, (&raw const *boxed).addr() % 8192), (OverAligned(3), 0));
            }

            #[test]
            fn empty_blocks_are_aligned_and_can_grow() {
                let (empty, full) = (Layout::new::<[OverAligned; 0]>(), Layout::new::<OverAligned>());
                let block = TensorHeap.allocate(empty).unwrap();
                assert_eq!((block.len(), block.addr().get() % 8192), (0, 0));
                // SAFETY: each call gets the block that the last returned, with its layout.
                unsafe {
                    let block = TensorHeap.grow_zeroed(block.cast(), empty, full).unwrap();
                    assert_eq!(block.as_ref(), [0; 8192]);
                    let block = TensorHeap.shrink(block.cast(), full, empty).unwrap();
                    TensorHeap.deallocate(block.cast(), empty);
                }
            }
        }
    };
}

collection_tests!(api2_02, tensorheap::allocator_api2);
#[cfg(feature = "allocator-api2-04")]
collection_tests!(api2_04, allocator_api2_04);
#[cfg(feature = "nightly")]
collection_tests!(nightly, std);

#[test]
fn hashbrown_grows_and_shrinks_in_the_surplus_length() {
    fn fill<const N: usize>() {
        let mut map = HashMap::new_in(TensorHeap);
        for key in 0..3000u16 {
            map.insert(key, [key as u8; N]);
            if key.is_power_of_two() {
                map.shrink_to_fit();
            }
        }
        map.retain(|key, _| key % 100 == 0);
        map.shrink_to_fit();
        assert!(map.len() == 30 && map.iter().all(|(&key, value)| *value == [key as u8; N]));
    }
    fill::<0>();
    fill::<5>();
    fill::<100>();
    // A block in the wrong class would stop the process as it goes back to its slab.
    tensorheap::trim();
}
