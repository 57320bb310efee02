use std::io::Write;

use serde_json::{Value, json};

use crate::{Folder, assert_has, assert_includes};

const MIB: u64 = 1 << 20;

fn pickle(value: &Value) -> Vec<u8> {
    let within =
        |empty: u8, items: Vec<Vec<u8>>, add: u8| [&[empty, b'('], &items.concat()[..], &[add]].concat();
    match value {
        Value::String(text) => [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat(),
        Value::Number(number) => [b"\x8a\x08", &number.as_i64().unwrap().to_le_bytes()[..]].concat(),
        Value::Array(items) => within(b']', items.iter().map(pickle).collect(), b'e'),
        Value::Object(map) => within(
            b'}',
            map.iter().flat_map(|(key, value)| [pickle(&json!(key)), pickle(value)]).collect(),
            b'u',
        ),
        _ => b"N".into(),
    }
}

/// An event that this line of `train.py` caused, by way of PyTorch and a library.
fn event(action: &str, address_mib: u64, mib: u64, line: u64) -> Value {
    let frame = |file, line, name| json!({ "filename": file, "line": line, "name": name });
    let frames = [
        frame("CUDACachingAllocator.cpp", 0, "malloc"),
        frame("/env/lib/python3.12/site-packages/torch/nn/functional.py", 9, "linear"),
        frame("/env/lib/python3.12/site-packages/peft/layer.py", 8, "call"),
        frame("/job/train.py", line, "step"),
        frame("/job/train.py", 99, "<module>"),
    ];
    let key = if action == "oom" { "device_free" } else { "addr" };
    json!({ "action": action, key: address_mib * MIB, "size": mib * MIB, "stream": 0, "frames": frames })
}

/// A folder whose file `s` is a snapshot of device 1, with this history and this much reserved at the end.
fn folder_with(reserved_mib: u64, history: &[Value]) -> Folder {
    let segment = json!({ "device": 1, "address": 0, "total_size": reserved_mib * MIB, "blocks": [] });
    let top = json!({ "segments": [segment], "device_traces": [[], history], "unknown": null });
    let folder = Folder::new();
    folder.write("s", [b"\x80\x02", &pickle(&top)[..], b"."].concat());
    folder
}

/// Each step keeps 2 MiB from line 12, and passes through 30 MiB from line 11.
fn leaking_steps(count: u64) -> Vec<Value> {
    let step =
        |n| [event("alloc", 0, 30, 11), event("alloc", 50 + 2 * n, 2, 12), event("free_completed", 0, 30, 0)];
    (0..count).flat_map(step).collect()
}

#[test]
fn the_users_own_lines_are_named_at_the_peak_and_where_memory_grows() {
    let folder = folder_with(100, &leaking_steps(5));
    let phrases = [
        "Device 1: at most 40.00 MiB allocated and 100.0 MiB reserved",
        "train.py:11 step 1 30.00 MiB 75.0%",
        "train.py:12 step 5 10.00 MiB 25.0%",
        "grows over 5 steps each step to train.py:12 step 2.00 MiB 8.00 MiB",
    ];
    assert_has(&folder.run("explain s --plot s.svg").report(), &phrases);
    assert_has(&folder.read("s.svg"), &["reserved, peak 100.0 MiB", "train.py:11"]);
    let expected = json!({ "device": 1, "peak_allocated_bytes": 40 * MIB, "peak_reserved_bytes": 100 * MIB });
    assert_includes(&folder.run("explain s --json").json()["devices"][0], expected);
    folder.run("explain s --cuda 0").assert_fails(1, &["its devices are [1]"]);
}

#[test]
fn growth_is_not_claimed_of_a_steady_or_a_short_run() {
    let steady: Vec<_> =
        (0..4).flat_map(|_| [event("alloc", 0, 9, 1), event("free_completed", 0, 9, 0)]).collect();
    assert_has(&folder_with(20, &steady).run("explain s").report(), &["Nothing grows over its 4 steps"]);
    assert_has(&folder_with(100, &leaking_steps(2)).run("explain s").report(), &["growth is unknown"]);
}

#[test]
fn what_is_dropped_every_few_steps_grows_only_by_what_stays() {
    // Line 12 gathers 2 MiB a step. Every tenth step frees them, or all but one.
    let growth = |kept: u64| {
        let mut history = Vec::new();
        for (n, step) in (0..).zip(leaking_steps(86).chunks(3)) {
            history.extend_from_slice(step);
            if n % 10 == 9 {
                history.extend((n - 9 + kept..=n).map(|n| event("free_completed", 50 + 2 * n, 2, 0)));
            }
        }
        folder_with(300, &history).run("explain s --json").json()["devices"][0]["growth"].take()
    };
    assert_eq!(growth(0), json!([]));
    let per_step = growth(1)[0]["bytes_per_step"].as_u64().unwrap();
    assert!((MIB / 10..MIB / 4).contains(&per_step), "{per_step}");
}

#[test]
fn a_full_card_is_told_from_a_fragmented_one() {
    // Four segments of 120 MiB each keep one block: 20 MiB at their start, or 2 MiB behind a block that is freed.
    let failing = |is_behind: bool, free_mib, request_mib| {
        let mut history = Vec::new();
        for start in [0, 120, 240, 360] {
            history.push(event("segment_alloc", start, 120, 0));
            if is_behind {
                history.extend([event("alloc", start, 21, 1), event("alloc", start + 21, 2, 2)]);
                history.extend([event("alloc", start + 23, 97, 1)]);
            } else {
                history.extend([event("alloc", start, 120, 1), event("free_completed", start, 120, 0)]);
                history.push(event("alloc", start, 20, 2));
            }
        }
        for start in [0, 120, 240, 360].into_iter().filter(|_| is_behind) {
            history
                .extend([event("free_completed", start, 21, 0), event("free_completed", start + 23, 97, 0)]);
        }
        history.push(event("oom", free_mib, request_mib, 7));
        folder_with(480, &history)
    };
    let cases = [
        (failing(false, 5, 410), "full", false, "truly full, 5.00 MiB short"),
        (failing(false, 5, 400), "fragmented", true, "it would have fitted"),
        // Each small block pins a page of 20 MiB.
        (failing(true, 5, 440), "fragmented", false, "would not have helped"),
        (failing(false, 900, 400), "limited", false, "set_per_process_memory_fraction"),
    ];
    for (folder, cause, would_fit, words) in cases {
        let expected = json!({ "cause": cause, "expandable_would_fit": would_fit });
        assert_includes(&folder.run("explain s --json").json()["devices"][0]["ooms"][0], expected);
        assert_has(&folder.run("explain s").report(), &["requested by train.py:7", words]);
    }
}

#[test]
fn a_gzipped_snapshot_is_explained_and_replayed_unless_it_is_damaged() {
    let folder = folder_with(100, &leaking_steps(5));
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packer.write_all(&std::fs::read(folder.0.path().join("s")).unwrap()).unwrap();
    let mut packed = packer.finish().unwrap();
    folder.write("z", &packed);
    assert_eq!(folder.run("explain z --json").json(), folder.run("explain s --json").json());
    for file in ["s", "z"] {
        let replayed = folder.run(&format!("replay {file} --device simulated --json")).json();
        assert_includes(&replayed, json!({ "peak_requested_bytes": 40 * MIB, "allocations": 10 }));
    }
    folder.write("z", &packed[..packed.len() / 2]);
    folder.run("explain z").assert_fails(1, &["cut short"]);
    *packed.iter_mut().nth_back(5).unwrap() ^= 1;
    folder.write("z", &packed);
    folder.run("explain z").assert_fails(1, &["checksum"]);
}

#[test]
fn the_names_in_a_stack_stay_plain_text() {
    let history = json!(leaking_steps(3)).to_string().replace("step", r"<i>\u001b[31m\u202e");
    let folder = folder_with(100, &serde_json::from_str::<Vec<_>>(&history).unwrap());
    let runs = ["explain s --plot s.svg", "explain s --json"].map(|command| folder.run(command).stdout);
    for text in runs.into_iter().chain([folder.read("s.svg")]) {
        assert!(text.contains("[31m") && !text.contains(['\x1b', '\u{202e}']), "{text:?}");
    }
    assert!(!folder.read("s.svg").contains("<i>"));
}
