//! Replay on the simulated device, and the figures that the allocator must keep on real workloads.

use std::fmt::Write;

use tensorheap::trace::pytorch::{self, Mode};
use tensorheap::trace::{AllocTrace, Simulation, SimulationOptions};

fn trace(rows: &str) -> AllocTrace {
    AllocTrace::read(format!("event,id,bytes,stream\n{rows}").as_bytes()).unwrap()
}

pub fn simulate(
    trace: &AllocTrace,
    capacity_bytes: Option<u64>,
    repeat: u64,
) -> tensorheap::Result<Simulation> {
    let options = SimulationOptions::new().capacity_bytes(capacity_bytes).repeat(repeat);
    trace.simulate(&options)
}

#[test]
fn running_out_of_capacity_names_the_event() {
    let trace = trace("alloc,7,3000000,0\nstep,,,\nalloc,8,3000000,0\n");
    let error = simulate(&trace, Some(5_000_000), 0).unwrap_err().to_string();
    assert!(error.starts_with("event 3 (line 4): out of memory: 3000000 bytes requested"), "{error}");
    let error = simulate(&trace, Some(7_000_000), 1).unwrap_err().to_string();
    assert!(error.starts_with("event 3 (line 4, repeat 1)"), "{error}");
}

#[test]
fn an_absurd_request_fails_at_once_whatever_the_capacity() {
    let error = simulate(&trace("alloc,0,100000000000000,0\n"), Some(u64::MAX), 0).unwrap_err().to_string();
    assert!(error.ends_with(&format!("{} allowed", 16u64 << 40)), "{error}");
}

#[test]
fn what_a_step_leaves_live_is_freed_a_step_later() {
    let at_the_end = trace("step,,,\nalloc,0,1000,0\n");
    assert_eq!(simulate(&at_the_end, None, 50).unwrap().peak_requested_bytes, 2000);
    let as_recorded = trace("step,,,\nalloc,0,1000,0\nstep,,,\nfree,0,,0\nalloc,1,1000,0\nstep,,,\n");
    let report = simulate(&as_recorded, None, 50).unwrap();
    assert_eq!((report.peak_requested_bytes, report.allocations), (1000, 52));
}

#[test]
fn every_call_is_counted_and_every_handle_priced() {
    let trace = trace("alloc,0,4000000,0\n");
    let ours = simulate(&trace, None, 0).unwrap();
    // One reservation, two handles with their mappings, and access for both.
    assert_eq!((ours.driver_calls, ours.event_calls, ours.modelled_driver_us), (6, 0, 2 * 69));
    for mode in [Mode::Default, Mode::Expandable] {
        assert_eq!(pytorch::replay(&trace, mode, None).calls.modelled_driver_us(), 69);
    }
}

#[test]
fn a_trace_without_steps_cannot_be_repeated() {
    assert!(simulate(&trace("alloc,0,1,0\n"), None, 1).is_err());
}

#[test]
fn streams_finish_a_thousand_events_late() {
    // Stream 1's first miss records the event that covers stream 0's free.
    let waits_after = |events| {
        let pause = "step,,,\n".repeat(events);
        let rows = format!("alloc,0,99000000,0\nfree,0,,0\nalloc,1,1,1\n{pause}alloc,2,90000000,1\n");
        simulate(&trace(&rows), None, 0).unwrap().stream_waits
    };
    assert_eq!((waits_after(998), waits_after(999)), (1, 0));
}

#[test]
fn steps_settle_although_blocks_outlive_them() {
    for seed in 0..10 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let sizes: Vec<_> = (0..40).map(|_| rng.u64(1..64 << 20)).collect();
        // Each block lives until its slot comes round again, which for some is in the next step.
        let slots: Vec<_> = (0..40).map(|_| rng.usize(..8)).collect();
        let (mut rows, mut holders) = (String::new(), [None; 8]);
        for id in 0..3 * 40 {
            rows += if id % 40 == 0 { "step,,,\n" } else { "" };
            if let Some(old) = holders[slots[id % 40]].replace(id) {
                writeln!(rows, "free,{old},,0").unwrap();
            }
            writeln!(rows, "alloc,{id},{},0", sizes[id % 40]).unwrap();
        }
        let report = simulate(&trace(&rows), None, 400).unwrap();
        assert!(report.last_driver_call_step < 300, "{seed}: {report:?}");
        assert!(report.peak_reserved_bytes <= report.peak_requested_bytes * 16 / 10, "{seed}: {report:?}");
    }
}
