use crate::strict::Strict;
use tensorheap::allocator_api2::alloc::{Allocator, Layout};
use tensorheap::allocator_api2::vec::Vec;
use tensorheap::arena::{Aligned, Budget, Budgeted, Scratch};

#[test]
fn alignment_and_content_survive_growing_and_shrinking() {
    let mut bytes = Vec::new_in(Aligned::new(Strict::default()));
    for byte in 0..=255u8 {
        bytes.push(byte);
        assert_eq!(bytes.as_ptr().addr() % 64, 0);
    }
    for len in [200, 63, 1] {
        bytes.truncate(len);
        bytes.shrink_to_fit();
        assert_eq!(bytes.as_ptr().addr() % 64, 0);
        assert!(bytes.iter().copied().eq(0..len as u8));
    }
}

#[test]
fn a_stricter_request_keeps_its_own_alignment() {
    let allocator = Aligned::to::<16>(Strict::default());
    for (asked, given) in [(1, 16), (256, 256)] {
        let layout = Layout::from_size_align(3, asked).unwrap();
        let block = allocator.allocate(layout).unwrap().cast::<u8>();
        assert_eq!(block.addr().get() % given, 0);
        // SAFETY: just allocated with this layout.
        unsafe { allocator.deallocate(block, layout) };
    }
}

#[test]
fn zeroed_growth_is_zero() {
    let allocator = Aligned::new(Strict::default());
    let (small, large) = (Layout::new::<[u8; 3]>(), Layout::new::<[u8; 300]>());
    // SAFETY: each call gets the latest block with its layout.
    unsafe {
        let block = allocator.allocate_zeroed(small).unwrap().cast();
        let block = allocator.grow_zeroed(block, small, large).unwrap();
        assert_eq!(block.cast::<u8>().addr().get() % 64, 0);
        assert_eq!(block.as_ref()[..300], [0; 300]);
        allocator.deallocate(block.cast(), large);
    }
}

#[test]
fn surplus_that_an_adaptor_hid_does_not_show_in_zeroed_growth() {
    fn check(allocator: impl Allocator) {
        let (small, large) = (Layout::new::<[u8; 3]>(), Layout::new::<[u8; 300]>());
        // SAFETY: each call gets the latest block with its layout.
        unsafe {
            let block = allocator.allocate(small).unwrap().cast();
            let block = allocator.shrink(block, small, small).unwrap();
            assert_eq!(block.len(), 3);
            let block = allocator.grow_zeroed(block.cast(), small, large).unwrap();
            assert_eq!(block.as_ref()[3..300], [0; 297]);
            allocator.deallocate(block.cast(), large);
        }
    }
    check(Aligned::new(Strict::default()));
    check(Budgeted::new(Strict::default(), Budget::new(300)));
}

#[test]
fn elements_of_no_size_and_of_wide_alignment_pass_through_every_arena() {
    #[derive(Clone, Copy)]
    #[repr(align(4096))]
    struct Page<T>(T);

    fn check(allocator: impl Allocator + Clone) {
        let mut pages = Vec::new_in(allocator.clone());
        for byte in 0..9u8 {
            pages.push(Page(byte));
            pages.shrink_to_fit();
            assert_eq!(pages.as_ptr().addr() % 4096, 0);
        }
        assert!(pages.iter().map(|page| page.0).eq(0..9));
        let nothing = Layout::new::<Page<()>>();
        let block = allocator.allocate(nothing).unwrap().cast::<u8>();
        assert_eq!(block.addr().get() % 4096, 0);
        // SAFETY: just allocated with this layout.
        unsafe { allocator.deallocate(block, nothing) };
    }
    let (budget, scratch) = (Budget::unlimited(), Scratch::new());
    check(Aligned::new(Strict::default()));
    check(&scratch);
    check(Aligned::new(Budgeted::new(&scratch, budget.clone())));
    assert_eq!(budget.stats().live_bytes, 0);
}

#[test]
fn a_size_that_overflows_once_aligned_is_refused() {
    let layout = Layout::array::<u8>(isize::MAX as usize).unwrap();
    assert!(Aligned::new(Strict::default()).allocate(layout).is_err());
}

#[test]
fn holds_a_hash_map() {
    let mut squares = hashbrown::HashMap::new_in(Aligned::new(Strict::default()));
    squares.extend((0..1000u32).map(|n| (n, n * n)));
    squares.retain(|n, _| *n < 10);
    squares.shrink_to_fit();
    assert_eq!(squares[&9], 81);
}
