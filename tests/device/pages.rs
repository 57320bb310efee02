//! Moving pages instead of creating them.

use tensorheap::device::{Access, Block, CachingAllocator, SimulatedDriver};

use crate::{Lane, MIB, Rig, Strict};

/// Leaves `holes` free runs of 8 MiB between live blocks.
fn fragment(rig: &Rig, lane: &Lane, holes: usize) -> Vec<Block<Strict>> {
    let blocks: Vec<_> = (0..2 * holes).map(|_| rig.written(lane, 8 * MIB)).collect();
    blocks.into_iter().skip(1).step_by(2).collect()
}

#[test]
fn idle_pages_move_before_any_are_created_and_nobody_waits() {
    let rig = Rig::new(true, 1 << 30);
    let lane = rig.lane(0);
    let _kept = fragment(&rig, &lane, 8);
    let _stitched = rig.written(&lane, 64 * MIB);
    let stats = rig.allocator.stats();
    assert_eq!((stats.reserved_bytes, stats.moved_bytes, stats.host_waits), (128 * MIB, 64 << 20, 0));
}

#[test]
fn moved_pages_are_found_mapped_the_next_time() {
    let rig = Rig::new(true, 1 << 30);
    let lane = rig.lane(0);
    let _kept = fragment(&rig, &lane, 8);
    drop(rig.written(&lane, 64 * MIB));
    let calls = rig.driver.device().calls;
    for bytes in [64, 8, 50, 20] {
        drop(rig.written(&lane, bytes * MIB));
    }
    assert_eq!(rig.driver.device().calls, calls);
}

#[test]
fn a_growing_tensor_maps_only_its_growth() {
    let rig = Rig::new(true, 1 << 30);
    let lane = rig.lane(0);
    let _kept = fragment(&rig, &lane, 16);
    (10..=128).for_each(|size| drop(rig.written(&lane, size * MIB)));
    // It starts again only when it outgrows the addresses of its view.
    assert_eq!(rig.allocator.stats().moved_bytes, (40 + 128) << 20);
}

#[test]
fn emptying_the_cache_takes_idle_pages_out_of_a_view_in_use() {
    let rig = Rig::new(true, 1 << 30);
    let lane = rig.lane(0);
    let _kept = fragment(&rig, &lane, 8);
    drop(rig.written(&lane, 64 * MIB));
    let stitched = rig.written(&lane, 20 * MIB);
    rig.allocator.empty_cache().unwrap();
    assert_eq!(rig.allocator.stats().reserved_bytes, 84 * MIB);
    rig.queue(&lane, &stitched, Access::Write);
}

#[test]
fn stale_views_are_unmapped_but_never_under_queued_work() {
    let rig = Rig::new(true, 2 << 30);
    let lane = rig.lane(0);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut live: Vec<_> = (0..12).map(|_| None).collect();
    let mut churn_until_moved = |times_reserved| {
        let mut stats = rig.allocator.stats();
        while stats.moved_bytes <= times_reserved * stats.reserved_bytes as u64 {
            assert!(stats.allocations < 10_000, "too little moves for any view to go stale");
            live[rng.usize(..12)] = Some(rig.written(&lane, rng.usize(MIB..128 * MIB)));
            stats = rig.allocator.stats();
        }
    };
    churn_until_moved(20);
    assert_eq!(rig.driver.device().unmaps, 0);
    rig.driver.device().finish(lane.1);
    churn_until_moved(22);
    assert!(rig.driver.device().unmaps > 0);
    assert_eq!(rig.driver.device().host_waits, 0);
}

#[test]
fn huge_blocks_take_few_calls_and_waste_less_than_a_page() {
    let allocator = CachingAllocator::new(SimulatedDriver::new());
    let stream = allocator.add_stream(0);
    let _blocks = [(); 10].map(|()| stream.allocate(5_000_000_000).unwrap());
    let stats = allocator.stats();
    assert!(stats.driver_calls <= 4000 && stats.cached_bytes < 2 * MIB, "{stats:?}");
}

#[test]
fn addresses_are_used_again_after_the_cache_is_emptied() {
    let allocator = CachingAllocator::new(SimulatedDriver::new());
    let stream = allocator.add_stream(0);
    let round = |_| {
        let (scratch, output) = (stream.allocate(8 << 30).unwrap(), stream.allocate(4 * MIB).unwrap());
        drop(scratch);
        allocator.empty_cache().unwrap();
        output
    };
    let outputs: Vec<_> = (0..20).map(round).collect();
    assert!(outputs.iter().all(|output| output.address() < 130 << 30));
}

#[test]
fn small_blocks_do_not_cut_off_the_free_end_of_the_large_ones() {
    let rig = Rig::new(true, 1 << 30);
    let lane = rig.lane(0);
    let sizes = [3 * MIB + 512].into_iter().chain([MIB / 8; 16]).cycle().take(17 * 20);
    let _blocks: Vec<_> = sizes.map(|bytes| rig.written(&lane, bytes)).collect();
    let stats = rig.allocator.stats();
    assert_eq!((stats.reserved_bytes, stats.moved_bytes), (102 * MIB, 0));
}

#[test]
fn a_block_is_stitched_from_more_holes_than_a_search_usually_looks_at() {
    let allocator = CachingAllocator::new(SimulatedDriver::new());
    let stream = allocator.add_stream(0);
    let blocks: Vec<_> = (0..250).map(|_| stream.allocate(16 * MIB).unwrap()).collect();
    let _kept: Vec<_> = blocks.into_iter().skip(1).step_by(2).collect();
    drop(stream.allocate(2000 * MIB).unwrap());
    let first = allocator.stats();
    drop(stream.allocate(2000 * MIB).unwrap());
    assert_eq!((first.reserved_bytes, allocator.stats().driver_calls), (4000 * MIB, first.driver_calls));
}

#[test]
fn the_smallest_hole_that_fits_is_taken_and_the_lowest_on_a_tie() {
    let allocator = CachingAllocator::new(SimulatedDriver::new());
    let stream = allocator.add_stream(0);
    let mut rng = fastrand::Rng::with_seed(1);
    // Close sizes, so that bins hold several, and many of each.
    let sizes: Vec<_> = (0..600).map(|_| 8 * MIB + 16384 * rng.usize(..64)).collect();
    let pairs = sizes.iter().map(|&bytes| [bytes, 64 * MIB].map(|it| stream.allocate(it).unwrap()));
    let (mut holes, _walls): (Vec<_>, Vec<_>) = pairs.map(|[hole, wall]| (hole, wall)).unzip();
    let mut free: Vec<_> = holes.iter().map(|block| (block.len(), block.address())).collect();
    free.sort_unstable();
    rng.shuffle(&mut holes);
    holes.clear();
    assert_eq!(allocator.stats().largest_free_bytes, free[599].0);
    for _ in 0..300 {
        let bytes = rng.usize(8 * MIB..8 * MIB + MIB / 2);
        let (_, best) = free.remove(free.partition_point(|&(size, _)| size < bytes));
        holes.push(stream.allocate(bytes).unwrap());
        assert_eq!(holes[holes.len() - 1].address(), best);
    }
}

#[test]
fn a_block_that_outgrows_the_end_of_a_reservation_is_moved_and_not_made_anew() {
    // Addresses come 64 GiB at a time. Either the growth does not fit them, or a whole handle does not.
    for spare in [0, 4 * MIB] {
        let allocator = CachingAllocator::new(SimulatedDriver::new());
        let stream = allocator.add_stream(0);
        let _weights = stream.allocate((40 << 30) - spare).unwrap();
        drop(stream.allocate(24 << 30).unwrap());
        stream.allocate((24 << 30) + 2 * MIB).unwrap();
        let stats = allocator.stats();
        assert!(stats.reserved_bytes <= stats.peak_requested_bytes / 100 * 101, "{spare}: {stats:?}");
    }
}

#[test]
fn under_a_limit_the_holes_between_live_blocks_still_serve_a_large_one() {
    // A huge block that comes first leaves its handles to the small ones.
    for first in [0, 3000 * MIB] {
        let allocator = CachingAllocator::new(SimulatedDriver::new());
        allocator.set_limit(3000 * MIB).unwrap();
        let stream = allocator.add_stream(0);
        drop(stream.allocate(first).unwrap());
        let mut blocks: Vec<_> = (0..500).map(|_| Some(stream.allocate(6 * MIB).unwrap())).collect();
        blocks.iter_mut().step_by(2).for_each(|block| *block = None);
        stream.allocate(1500 * MIB).unwrap();
    }
}
