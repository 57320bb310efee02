//! Faults that other allocators have had, with pages and with plain segments.

use tensorheap::Error;
use tensorheap::device::Access::{Read, Write};

use crate::{AMPLE, MIB, Rig};

#[test]
fn the_strict_driver_notices_a_race() {
    let driver = crate::Strict::new(None, AMPLE);
    let address = tensorheap::device::Driver::allocate_segment(&driver, 512).unwrap();
    driver.device().launch(0, address..address + 512, Write);
    driver.device().launch(1, address + 511..address + 512, Read);
    assert!(std::panic::catch_unwind(|| driver.device().assert_no_breach()).is_err());
}

#[test]
fn a_hit_and_its_free_make_no_driver_call() {
    for rig in Rig::both(AMPLE) {
        let lanes = [rig.lane(0), rig.lane(1)];
        let step =
            || lanes.each_ref().map(|lane| [100, 3 * MIB, 40 * MIB].map(|bytes| rig.written(lane, bytes)));
        drop(step());
        let calls = rig.driver.device().calls;
        (0..10).for_each(|_| drop(step()));
        assert_eq!(rig.driver.device().calls, calls);
    }
}

#[test]
fn small_blocks_do_not_pin_a_huge_segment() {
    for small in [100, MIB, 3 * MIB] {
        for rig in Rig::both(AMPLE) {
            rig.allocator.set_limit(Some(280 * MIB)).unwrap();
            let lane = rig.lane(0);
            drop(rig.written(&lane, 256 * MIB));
            let _kept = [small; 4].map(|bytes| rig.written(&lane, bytes));
            rig.written(&lane, 256 * MIB);
        }
    }
}

#[test]
fn memory_is_not_stranded_per_stream() {
    for rig in Rig::both(AMPLE) {
        let lanes: Vec<_> = (0..32).map(|number| rig.lane(number)).collect();
        for lane in &lanes {
            drop([1000, 64 * MIB].map(|bytes| rig.written(lane, bytes)));
            rig.driver.device().finish(lane.1);
            assert_eq!(rig.allocator.stats().reserved_bytes, 66 * MIB);
        }
        let stats = rig.allocator.stats();
        assert_eq!((stats.stream_waits, stats.host_waits), (0, 0));
    }
}

#[test]
fn the_only_fit_waits_on_an_event_and_the_first_call_succeeds() {
    for rig in Rig::both(64 * MIB) {
        let (a, b) = (rig.lane(0), rig.lane(1));
        let block = rig.written(&a, 64 * MIB);
        rig.queue(&b, &block, Read);
        drop(block);
        rig.written(&a, 64 * MIB);
        assert_eq!(rig.driver.device().host_waits, 0);
    }
}

#[test]
fn finished_memory_is_taken_before_busy_memory() {
    for rig in Rig::both(AMPLE) {
        let [busy, done, taker] = [0, 1, 2].map(|number| rig.lane(number));
        let blocks = [rig.written(&busy, 64 * MIB), rig.written(&done, 80 * MIB)];
        let finished = blocks[1].address();
        drop(blocks);
        rig.driver.device().finish(done.1);
        assert_eq!(rig.written(&taker, 64 * MIB).address(), finished);
        assert_eq!(rig.allocator.stats().stream_waits, 0);
    }
}

#[test]
fn streams_with_small_needs_are_not_chained() {
    for rig in Rig::both(AMPLE) {
        let lanes = [rig.lane(0), rig.lane(1)];
        lanes.iter().cycle().take(20).for_each(|lane| drop(rig.written(lane, 4096)));
        assert_eq!(rig.allocator.stats().stream_waits, 0);
    }
}

#[test]
fn a_block_reused_on_a_and_first_used_on_b_waits_for_a() {
    for rig in Rig::both(AMPLE) {
        let (a, b) = (rig.lane(0), rig.lane(1));
        let address = rig.written(&a, 4096).address();
        let reused = a.0.allocate(4096).unwrap();
        assert_eq!(reused.address(), address);
        rig.queue(&b, &reused, Write);
    }
}

/// The stream in the middle has a wait and no work, so the driver calls it idle.
#[test]
fn memory_passes_through_a_stream_that_never_uses_it() {
    for rig in Rig::both(64 * MIB) {
        let [a, b, c] = [0, 1, 2].map(|number| rig.lane(number));
        drop(rig.written(&a, 64 * MIB));
        drop(b.0.allocate(64 * MIB).unwrap());
        rig.written(&c, 64 * MIB);
        assert_eq!(rig.allocator.stats().stream_waits, 2);
    }
}

#[test]
fn readers_wait_once_for_the_writer_and_not_for_each_other() {
    let rig = Rig::new(true, AMPLE);
    let lanes = [0, 1, 2].map(|number| rig.lane(number));
    let weights = rig.written(&lanes[0], 4096);
    lanes.iter().cycle().take(30).for_each(|lane| rig.queue(lane, &weights, Read));
    assert_eq!(rig.allocator.stats().stream_waits, 2);
    rig.queue(&lanes[1], &weights, Write);
    assert_eq!(rig.allocator.stats().stream_waits, 4);
}

#[test]
fn reserved_stays_bounded_while_the_host_runs_ahead() {
    for rig in Rig::both(AMPLE) {
        let (copy, compute) = (rig.lane(0), rig.lane(1));
        for _ in 0..200 {
            let batch = rig.written(&copy, 8 * MIB);
            rig.queue(&compute, &batch, Read);
        }
        assert!(rig.allocator.stats().peak_reserved_bytes <= 32 * MIB);
        assert_eq!(rig.driver.device().host_waits, 0);
    }
}

#[test]
fn a_stream_dies_while_busy() {
    for last_event_fails in [false, true] {
        for rig in Rig::both(64 * MIB) {
            let (doomed, heir) = (rig.lane(0), rig.lane(1));
            let block = rig.written(&doomed, 64 * MIB);
            let next = rig.driver.device().calls + 1;
            rig.driver.device().faults = next..next + usize::from(last_event_fails);
            drop(doomed);
            rig.driver.device().closed.insert(0);
            drop(block);
            let _newcomer = rig.lane(2);
            rig.written(&heir, 64 * MIB);
            assert_eq!(rig.driver.device().host_waits, usize::from(last_event_fails));
        }
    }
}

#[test]
fn teardown_survives_a_driver_that_refuses_everything() {
    for rig in Rig::both(AMPLE) {
        let (driver, lane) = (rig.driver.clone(), rig.lane(0));
        let block = rig.written(&lane, 8 * MIB);
        driver.device().faults = 0..usize::MAX;
        drop((rig, lane, block));
        driver.device().assert_no_breach();
    }
}

#[test]
fn everything_is_given_back() {
    for rig in Rig::both(AMPLE) {
        let (driver, a, b) = (rig.driver.clone(), rig.lane(0), rig.lane(1));
        let work = || [1, MIB, 5 * MIB, 70 * MIB].map(|bytes| rig.written(&a, bytes));
        work().iter().for_each(|block| rig.queue(&b, block, Read));
        rig.allocator.empty_cache().unwrap();
        driver.device().assert_holds_nothing();

        // Also without being asked, once the last owner is gone.
        let last = work();
        drop((rig, a, b));
        assert!(driver.device().held_bytes > 0);
        drop(last);
        driver.device().assert_holds_nothing();
    }
}

#[test]
fn a_stream_of_another_allocator_is_refused() {
    let [ours, theirs] = Rig::both(AMPLE);
    let block = ours.written(&ours.lane(0), 512);
    assert!(matches!(block.record_use(&theirs.lane(0).0, Read), Err(Error::InvalidArgument(_))));
}

#[test]
fn threads_share_blocks_and_streams() {
    for rig in Rig::both(AMPLE) {
        let (sender, receiver) = std::sync::mpsc::sync_channel(4);
        let rig = &rig;
        std::thread::scope(|scope| {
            for (number, sender) in [sender.clone(), sender].into_iter().enumerate() {
                scope.spawn(move || {
                    let lane = rig.lane(number);
                    (0..200).for_each(|n| sender.send(rig.written(&lane, 1 + n % 7 * 3 * MIB)).unwrap());
                });
            }
            let consumer = rig.lane(2);
            receiver.iter().for_each(|block| rig.queue(&consumer, &block, Write));
        });
        rig.allocator.empty_cache().unwrap();
        rig.driver.device().assert_holds_nothing();
    }
}
