//! Sharing a process and a device with others.

use tensorheap::Error;
use tensorheap::device::Access::Read;

use crate::{AMPLE, MIB, Rig};

#[test]
fn a_stream_that_someone_else_captures_is_passed_over() {
    for rig in Rig::both(AMPLE) {
        let (theirs, ours) = (rig.lane(0), rig.lane(1));
        let live = rig.written(&theirs, 64 * MIB);
        drop(rig.written(&theirs, 64 * MIB));
        rig.driver.device().refusing.insert(theirs.1);
        drop(rig.written(&ours, 64 * MIB));
        assert!(matches!(live.record_use(&ours.0, Read), Err(Error::InvalidArgument(_))));
        rig.allocator.empty_cache().unwrap();
        assert_eq!(rig.allocator.stats().reserved_bytes, 128 * MIB);

        // Nor is its work forgotten if it is dropped meanwhile.
        drop((theirs, live));
        rig.allocator.empty_cache().unwrap();
        assert_eq!(rig.allocator.stats().reserved_bytes, 128 * MIB);
        rig.driver.device().refusing.clear();
        rig.allocator.empty_cache().unwrap();
        rig.driver.device().assert_holds_nothing();
    }
}

#[test]
fn scarce_addresses_still_give_spans_that_merge() {
    let rig = Rig::new(true, AMPLE);
    rig.driver.device().address_space = Some(3 * AMPLE);
    let lane = rig.lane(0);
    drop([(); 32].map(|()| rig.written(&lane, 32 * MIB)));
    rig.written(&lane, AMPLE);
    let stats = rig.allocator.stats();
    assert_eq!((stats.moved_bytes, stats.num_alloc_retries), (0, 0));
}

#[test]
fn with_no_addresses_for_a_move_the_cache_grows_instead() {
    let rig = Rig::new(true, AMPLE);
    rig.driver.device().address_space = Some(AMPLE);
    let lane = rig.lane(0);
    let blocks: Vec<_> = (0..16).map(|_| rig.written(&lane, 9 * MIB)).collect();
    let _kept: Vec<_> = blocks.into_iter().skip(1).step_by(2).collect();
    rig.written(&lane, 40 * MIB);
    assert_eq!(rig.allocator.stats().moved_bytes, 0);
}

#[test]
fn a_block_that_waits_for_their_capture_holds_up_no_other() {
    for rig in Rig::both(4 * AMPLE) {
        let [theirs, copy, compute] = [0, 1, 2].map(|number| rig.lane(number));
        rig.queue(&compute, &rig.written(&theirs, 8 * MIB), Read);
        rig.driver.device().refusing.insert(theirs.1);
        (0..200).for_each(|_| rig.queue(&compute, &rig.written(&copy, 8 * MIB), Read));
        let peak = rig.allocator.stats().peak_reserved_bytes;
        assert!(peak <= 48 * MIB, "{peak}");
    }
}
