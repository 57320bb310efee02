//! Errors, statistics and snapshots.

use tensorheap::Error;
use tensorheap::device::{Access, CachingAllocator, DeviceOptions, SimulatedDriver};

use crate::{MIB, Rig};

#[test]
fn running_out_says_why_and_leaves_the_allocator_usable() {
    for rig in Rig::both(1 << 30) {
        rig.allocator.set_limit(Some(64 * MIB)).unwrap();
        let lane = rig.lane(0);
        let _kept = rig.written(&lane, 40 * MIB);
        drop(rig.written(&lane, 10 * MIB));
        let Err(Error::OutOfMemory(report)) = lane.0.allocate(30 * MIB) else { panic!("it fitted") };
        assert_eq!((report.requested, report.live, report.limit), (30 * MIB, Some(40 * MIB), Some(64 * MIB)));
        assert_eq!((report.cached, report.largest_free), (Some(10 * MIB), Some(10 * MIB)));
        for absurd in [1 << 50, isize::MAX as usize, usize::MAX] {
            assert!(matches!(lane.0.allocate(absurd), Err(Error::OutOfMemory(_))));
        }
        rig.written(&lane, 24 * MIB);
        assert_eq!(rig.allocator.stats().num_ooms, 4);
    }
}

#[test]
fn a_request_that_the_driver_refuses_keeps_none_of_its_pages() {
    let rig = Rig::new(true, 64 * MIB);
    assert!(rig.lane(0).0.allocate(66 * MIB).is_err());
    rig.driver.device().assert_holds_nothing();
    assert_eq!(rig.allocator.stats().num_alloc_retries, 1);
}

#[test]
fn lowering_the_limit_gives_memory_back() {
    for rig in Rig::both(1 << 30) {
        drop(rig.written(&rig.lane(0), 100 * MIB));
        rig.allocator.set_limit(Some(50 * MIB)).unwrap();
        rig.driver.device().assert_holds_nothing();
    }
}

#[test]
fn statistics_follow_a_block_through_its_life() {
    let rig = Rig::new(true, 1 << 30);
    let figures = || {
        let stats = rig.allocator.stats();
        [stats.requested_bytes, stats.allocated_bytes, stats.active_bytes, stats.reserved_bytes]
    };
    let (a, b) = (rig.lane(0), rig.lane(1));
    let block = rig.written(&a, 1000);
    assert_eq!(figures(), [1000, 1024, 1024, 2 * MIB]);
    rig.queue(&b, &block, Access::Read);
    drop(block);
    assert_eq!(figures(), [0, 0, 1024, 2 * MIB]);
    rig.allocator.empty_cache().unwrap();
    assert_eq!(figures(), [0; 4]);
    let stats = rig.allocator.stats();
    assert_eq!((stats.peak_requested_bytes, stats.peak_reserved_bytes), (1000, 2 * MIB));
    assert_eq!((stats.allocations, stats.frees, stats.host_waits), (1, 1, 1));
}

/// `.ci/heavy/snapshot` sets `TENSORHEAP_SNAPSHOT_DIR`, and gives the files to PyTorch's reader.
#[test]
fn a_snapshot_holds_every_state_and_action() {
    for (name, plain_segments) in [("pages", false), ("segments", true)] {
        let options = DeviceOptions::new().plain_segments(plain_segments).history_entries(1000).ordinal(1);
        let allocator = CachingAllocator::with_options(SimulatedDriver::new(), options);
        let (a, b) = (allocator.add_stream(0), allocator.add_stream(1));
        drop(a.allocate(3 << 30).unwrap());
        allocator.empty_cache().unwrap();
        // Memory that is mapped in one piece, and then changes its class and its stream.
        drop(a.allocate(8 * MIB).unwrap());
        let _parts = [a.allocate(4096).unwrap(), b.allocate(3 * MIB).unwrap()];
        let mut blocks: Vec<_> = (0..8).map(|_| a.allocate(20 * MIB + 1).unwrap()).collect();
        blocks = blocks.into_iter().step_by(2).collect();
        blocks.extend([a.allocate(70 * MIB).unwrap(), b.allocate(1000).unwrap()]);
        blocks.swap_remove(0).record_use(&b, Access::Read).unwrap();
        assert!(a.allocate(1 << 50).is_err());

        let snapshot = allocator.snapshot();
        let pickle = String::from_utf8_lossy(&snapshot.to_pickle()).into_owned();
        let release = if plain_segments { "segment_free" } else { "segment_unmap" };
        for word in ["active_allocated", "active_pending_free", "inactive", "free_completed", "oom", release]
        {
            assert!(pickle.contains(word), "{name} lacks {word}");
        }
        if let Some(folder) = std::env::var_os("TENSORHEAP_SNAPSHOT_DIR") {
            let stats = allocator.stats();
            let file = format!("{name}-{}-{}.pickle", stats.requested_bytes, stats.reserved_bytes);
            snapshot.save(std::path::Path::new(&folder).join(file)).unwrap();
        }
    }
}
