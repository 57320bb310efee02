//! The model of PyTorch's allocator. The device tests hold it to the peaks of real runs.

use tensorheap::trace::AllocTrace;
use tensorheap::trace::pytorch::{Mode, Usage, replay};

const MIB: u64 = 1 << 20;

/// A positive number allocates that many MiB, and `-n` frees the n-th allocation.
fn run(script: &[i64], mode: Mode, capacity_mib: u64) -> Usage {
    let mut csv = String::from("event,id,bytes\n");
    let mut id = 0;
    for &step in script {
        id += i64::from(step > 0);
        csv += &if step > 0 { format!("alloc,{id},{}\n", step << 20) } else { format!("free,{},\n", -step) };
    }
    replay(&AllocTrace::read(csv.as_bytes()).unwrap(), mode, Some(capacity_mib * MIB))
}

#[test]
fn a_full_device_gets_its_free_segments_back() {
    let usage = run(&[40, -1, 60], Mode::Default, 80);
    assert_eq!((usage.ran_out_at, usage.peak_reserved_bytes), (None, 60 * MIB));
    assert_eq!((usage.calls.mallocs, usage.calls.frees, usage.calls.total()), (2, 1, 3));
}

#[test]
fn a_small_block_pins_its_segment_but_only_its_own_pages() {
    let script = [100, -1, 70, 20, -2, 80];
    assert_eq!(run(&script, Mode::Default, 130).ran_out_at, Some(5));
    let usage = run(&script, Mode::Expandable, 140);
    assert_eq!((usage.ran_out_at, usage.peak_reserved_bytes), (None, 120 * MIB));
    let calls = usage.calls;
    assert_eq!(
        [calls.creates, calls.maps, calls.set_accesses, calls.unmaps, calls.releases],
        [9, 9, 2, 3, 3]
    );
}
