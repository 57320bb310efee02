use std::io::Write;

use serde_json::{Value, json};
use tensorheap::device::{CachingAllocator, DeviceOptions, SimulatedDriver};
use tensorheap::trace::snapshot::{self, Reason};

use crate::shared;

#[track_caller]
fn assert_refused(file: &[u8], words: &str) {
    let error = snapshot::read(file).unwrap_err().to_string();
    assert!(error.contains(words), "{error:?} lacks {words:?}");
}

fn text(text: &str) -> Vec<u8> {
    [&[0x8c, text.len() as u8], text.as_bytes()].concat()
}

/// A snapshot with no segments, and these opcodes for the items of `device_traces`.
fn with_histories(opcodes: &[u8]) -> Vec<u8> {
    [b"\x80\x04}(", &text("segments")[..], b"]", &text("device_traces"), b"](", opcodes, b"eu."].concat()
}

#[test]
fn our_own_snapshots_round_trip_wherever_their_history_starts() {
    for entries in [0, 1, 7, 500, usize::MAX] {
        let options = DeviceOptions::new().history_entries(entries);
        let allocator = CachingAllocator::with_options(SimulatedDriver::new(), options);
        let (stream, mut random) = (allocator.add_stream(0), fastrand::Rng::with_seed(1));
        let (mut live, mut sum, mut peak) = (Vec::new(), 0, 0);
        for _ in 0..if entries == usize::MAX { 40_000 } else { 1000 } {
            let bytes = random.usize(1..1000) << random.usize(0..17);
            live.push((stream.allocate(bytes).unwrap(), bytes as u64));
            sum += bytes as u64;
            peak = sum.max(peak);
            while live.len() > random.usize(20..60) {
                sum -= live.swap_remove(random.usize(..live.len())).1;
            }
        }
        let (device, stats) =
            (&snapshot::read(&allocator.snapshot().to_pickle()[..]).unwrap()[0], allocator.stats());
        assert_eq!((device.final_allocated_bytes, device.missing_frees), (sum, 0), "{entries}");
        assert_eq!(device.final_reserved_bytes, stats.reserved_bytes as u64);
        if entries == usize::MAX {
            assert_eq!(device.peak_allocated_bytes, peak);
            assert_eq!(device.peak_reserved_bytes, stats.peak_reserved_bytes as u64);
        } else {
            assert!((sum..=peak).contains(&device.peak_allocated_bytes) && device.events == entries);
        }
    }
}

#[test]
fn a_pickle_that_imports_or_calls_is_refused() {
    let print = [b"\x80\x04", &text("builtins")[..], &text("print"), b"\x93)R."].concat();
    for file in [&print[..], b"\x80\x02cbuiltins\nprint\n)R.", b"\x80\x02K\x01Q.", b"\x80\x02}}b."] {
        assert_refused(file, "none was run");
    }
}

#[test]
fn what_is_no_snapshot_gets_its_cause() {
    assert_refused(b"", "empty");
    assert_refused(b"\x80\x04}.", "no valid \"segments\"");
    assert_refused(b"\x80\x04]K\x01a.", "a segment is not a dict");
    assert_refused(b"\x80\x04]\x94h\x00a.", "a segment is not a dict");
    assert_refused(b"\x80\x04j\xff\xff\xff\xff.", "damaged");
    assert_refused(b"\x80\x04Nr\xff\xff\xff\xff.", "damaged");
    assert_refused(b"\x80\x04X\xff\xff\xff\xff", "limit of 16 MiB");
    assert_refused(&[&b"\x80\x04"[..], &[b'('; 1001]].concat(), "limit of 1000");
    let whole = with_histories(b"]");
    (2..whole.len()).for_each(|len| assert_refused(&whole[..len], "cut short"));
}

#[test]
fn sharing_cannot_multiply_the_work() {
    let alloc =
        [b"}(", &text("action")[..], &text("alloc"), &text("addr"), b"K\0", &text("size"), b"K\x08"].concat();
    let frame = [b"}(", &text("filename")[..], &text("a.py"), &text("name"), &text("f"), b"u\x94"].concat();
    // 100,000 events share one stack of 100,000 frames.
    let (frames, events) = (b"h\x00".repeat(99_999), b"h\x01".repeat(99_999));
    let history =
        [b"](", &alloc[..], &text("frames"), b"](", &frame, &frames, b"eu\x94", &events, b"e"].concat();
    let device = &snapshot::read(&with_histories(&history)[..]).unwrap()[0];
    assert_eq!(device.events, 100_000);
    assert_eq!(device.holders[0].site.as_ref().unwrap().to_string(), "a.py:0 f");
    assert_refused(&with_histories(&[&history[..], b"\x94h\x02"].concat()), "appears twice");

    let mut packer = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packer
        .write_all(&with_histories(&[b"](", &alloc[..], b"u\x94", &b"h\0".repeat(4_200_000), b"e"].concat()))
        .unwrap();
    assert_refused(&packer.finish().unwrap(), "256 times its size");
}

#[test]
#[ignore = "reads ../shared"]
fn real_snapshots_of_every_layout_have_their_published_figures() {
    let expected = std::fs::read(shared("snapshots/expected.json")).unwrap();
    let expected: Value = serde_json::from_slice(&expected).unwrap();
    for (name, expected) in expected["files"].as_object().unwrap() {
        let devices = snapshot::open(shared("snapshots").join(name)).unwrap();
        assert_eq!(devices.len(), expected.as_object().unwrap().len(), "{name}");
        for device in devices {
            assert!(device.failures.iter().all(|failure| failure.reason == Reason::Full));
            let ooms = device.failures.iter().map(|failure| {
                json!({
                    "event": failure.event,
                    "request_bytes": failure.request_bytes,
                    "device_free_bytes": failure.device_free_bytes,
                    "allocated_bytes": failure.allocated_bytes,
                    "reserved_bytes": failure.reserved_bytes,
                })
            });
            let found = json!({
                "events": device.events,
                "peak_allocated_bytes": device.peak_allocated_bytes,
                "peak_allocated_event": device.peak_event,
                "peak_reserved_bytes": device.peak_reserved_bytes,
                "end_allocated_bytes": device.final_allocated_bytes,
                "end_reserved_bytes": device.final_reserved_bytes,
                "expandable": device.is_expandable,
                "ooms": Value::from_iter(ooms),
            });
            for (key, value) in found.as_object().unwrap() {
                assert_eq!(value, &expected[device.index.to_string()][key], "{key} of {name}");
            }
            assert_eq!(
                device.holders.iter().map(|held| held.bytes).sum::<u64>(),
                device.peak_allocated_bytes
            );
        }
    }
}
