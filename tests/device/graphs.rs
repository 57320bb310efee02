//! What a graph holds, and for how long.

use tensorheap::Error;
use tensorheap::device::Access::{Read, Write};

use crate::{AMPLE, MIB, Rig};

#[test]
fn a_graph_finds_its_addresses_intact() {
    for rig in Rig::both(AMPLE) {
        let (main, other) = (rig.lane(0), rig.lane(1));
        let (input, unrelated) = (rig.written(&main, 40 * MIB), rig.written(&main, 40 * MIB));
        let capture = main.0.begin_capture().unwrap();
        rig.driver.device().closed.insert(main.1);
        input.record_use(&main.0, Read).unwrap();
        let scratch = main.0.allocate(40 * MIB).unwrap();
        let used = [&input, &scratch].map(|block| block.address()..block.address() + block.len() as u64);
        drop((input, scratch, unrelated));
        // The captured stream's free memory passes on without a call on that stream.
        drop(rig.written(&other, 40 * MIB));
        assert_eq!(rig.allocator.stats().reserved_bytes, 120 * MIB);
        rig.driver.device().closed.clear();
        let graph = capture.finish();

        rig.allocator.empty_cache().unwrap();
        let _neighbour = rig.written(&main, 40 * MIB);
        graph.record_launch(&other.0).unwrap();
        rig.driver.device().launch(other.1, used[0].clone(), Read);
        rig.driver.device().launch(other.1, used[1].clone(), Write);
        drop(graph);
        let _heirs = [40 * MIB; 2].map(|bytes| rig.written(&main, bytes));
        assert_eq!(rig.allocator.stats().reserved_bytes, 120 * MIB);
    }
}

#[test]
fn a_capture_spans_the_streams_that_join_it() {
    let rig = Rig::new(true, AMPLE);
    let (main, side) = (rig.lane(0), rig.lane(1));
    let mut capture = main.0.begin_capture().unwrap();
    capture.join(&side.0).unwrap();
    assert!(matches!(capture.join(&side.0), Err(Error::InvalidArgument(_))));
    drop(side.0.allocate(512).unwrap());
    let graph = capture.finish();
    assert_eq!(rig.allocator.stats().allocated_bytes, 512);
    drop(graph);
    drop(side.0.allocate(512).unwrap());
    assert_eq!(rig.allocator.stats().allocated_bytes, 0);
}

#[test]
fn a_captured_step_holds_its_peak_and_not_its_sum() {
    for rig in Rig::both(AMPLE) {
        let lane = rig.lane(0);
        let capture = lane.0.begin_capture().unwrap();
        let layer = || [1000, 24 * MIB].map(|bytes| lane.0.allocate(bytes).unwrap());
        let mut activations = layer();
        (0..100).for_each(|_| activations = layer());
        let _graph = capture.finish();
        drop(activations);
        assert_eq!(rig.allocator.stats().allocated_bytes, 2 * (1024 + 24 * MIB));
        assert_eq!(rig.allocator.stats().peak_reserved_bytes, 50 * MIB);
    }
}

#[test]
fn a_captured_step_of_changing_sizes_holds_little_more_than_its_peak() {
    for seed in 0..10 {
        let (rig, mut rng) = (Rig::new(true, 8 * AMPLE), fastrand::Rng::with_seed(seed));
        let lane = rig.lane(0);
        // A warm cache has room to spread out in, which the graph should leave to others.
        drop(rig.written(&lane, 2 * AMPLE * (seed as usize % 2)));
        rig.allocator.reset_peak();
        let capture = lane.0.begin_capture().unwrap();
        let mut live: Vec<_> = (0..12).map(|_| None).collect();
        for _ in 0..500 {
            live[rng.usize(..12)] = Some(lane.0.allocate(rng.usize(1..128 * MIB)).unwrap());
        }
        let peak = rig.allocator.stats().peak_requested_bytes;
        let _graph = capture.finish();
        let held = rig.allocator.stats().allocated_bytes;
        // Each of the live blocks may strand part of a handle at either end.
        assert!(peak <= held && held <= peak * 5 / 4, "{seed}: {held} for {peak}");
    }
}

#[test]
fn what_a_capture_drops_goes_to_no_other_branch_or_stream() {
    for rig in Rig::both(AMPLE) {
        let [main, side, other] = [0, 1, 2].map(|number| rig.lane(number));
        let mut capture = main.0.begin_capture().unwrap();
        let (private, shared) = (main.0.allocate(40 * MIB).unwrap(), main.0.allocate(40 * MIB).unwrap());
        shared.record_use(&other.0, Read).unwrap();
        let dropped = [private, shared].map(|block| block.address());
        capture.join(&side.0).unwrap();
        let later = [&side, &other, &main, &main].map(|lane| lane.0.allocate(40 * MIB).unwrap());
        assert_eq!(
            later.map(|block| dropped.iter().position(|&it| it == block.address())),
            [None, None, Some(0), None]
        );
    }
}

/// The branches share no block, so the program has no reason to order them.
#[test]
fn a_block_made_on_one_branch_and_used_on_another_races_with_no_dropped_block() {
    for rig in Rig::both(AMPLE) {
        let (main, side) = (rig.lane(0), rig.lane(1));
        let mut capture = main.0.begin_capture().unwrap();
        capture.join(&side.0).unwrap();
        drop(rig.written(&main, 40 * MIB));
        rig.queue(&side, &main.0.allocate(40 * MIB).unwrap(), Write);
    }
}

#[test]
fn on_a_full_device_a_capture_uses_what_it_dropped_for_any_size() {
    for rig in Rig::both(64 * MIB) {
        let lane = rig.lane(0);
        let _capture = lane.0.begin_capture().unwrap();
        drop(lane.0.allocate(64 * MIB).unwrap());
        lane.0.allocate(4096).unwrap();
    }
}
