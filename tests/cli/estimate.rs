use serde_json::json;

use crate::{Folder, OPERATORS, assert_has, assert_includes};

#[test]
fn the_report_says_how_much_where_and_what() {
    let report = Folder::new().run("estimate step.jsonl --changes").report();
    let phrases = [
        "step.jsonl: 6 operators, memory on cpu",
        "peak 4.00 KiB 4,100 bytes line 3, crowd",
        "final 120 B",
        "reserved 2.00 MiB",
        "crowd 1 2.93 KiB 73.2%",
        "a 1000 B f32[10, 25] line 2, grow",
        "3 +3000 4100 crowd 4 -3000 1100 del",
    ];
    assert_has(&report, &phrases);
}

#[test]
fn json_has_the_totals_the_peak_and_on_request_every_change() {
    let folder = Folder::new();
    let plain = folder.run("estimate step.jsonl --json --top 1").json();
    let place = json!({ "line": 3, "op": "crowd" });
    let expected = json!({
        "device": "cpu",
        "operators": 6,
        "peak_bytes": 4100,
        "final_bytes": 120,
        "reserved_bytes": 2 << 20,
        "peak_at": place,
        "largest_at_peak": [{ "name": "b", "bytes": 3000, "shape": [3000], "dtype": "u8", "made_by": place }],
    });
    assert_includes(&plain, expected);
    assert_eq!(plain["peak_by_operator"][1], json!({ "op": "grow", "tensors": 1, "bytes": 1000 }));
    assert!(plain.get("compute_ratio").is_none() && plain.get("changes").is_none());

    let full = folder.run("estimate --json --changes step.jsonl").json();
    let changes: Vec<_> = full["changes"].as_array().unwrap().iter().map(|c| &c["change_bytes"]).collect();
    assert_eq!(changes, [100, 1000, 3000, -3000, 20, -1000]);
    assert_eq!(
        full["changes"][3],
        json!({ "line": 4, "op": "del", "change_bytes": -3000, "live_bytes": 1100 })
    );
}

#[test]
fn a_budget_is_a_share_or_a_size_and_has_a_price() {
    let folder = Folder::new();
    let budgets = [("3100", 3100, 1.25), ("3.5KiB", 3584, 1.25), ("80%", 3280, 1.25), ("100%", 4100, 1.0)];
    for (budget, bytes, ratio) in budgets {
        let fit = folder.run(&format!("estimate step.jsonl --json --budget {budget}")).json();
        let expected =
            json!({ "budget_bytes": bytes, "fits": true, "compute_ratio": ratio, "peak_bytes": 4100 });
        assert_includes(&fit, expected);
    }
    assert_has(&folder.run("estimate step.jsonl --budget 8GiB").report(), &["no recomputation"]);
}

#[test]
fn the_verdict_is_by_what_pytorch_reserves_and_the_allowance() {
    let folder = Folder::new();
    // The second tensor does not fit the first one's segment, but an expandable one grows.
    let trace = r#"{"op":"argument","outputs":[{"name":"w","shape":[20971520],"dtype":"u8","role":"weight"}]}
        {"op":"f","outputs":[{"name":"a","shape":[41943040],"dtype":"u8"}]}
        {"op":"del","inputs":["a"]}
        {"op":"g","outputs":[{"name":"b","shape":[62914560],"dtype":"u8","role":"gradient"}]}"#;
    let expected = json!({
        "peak_bytes": 80 << 20,
        "weights_bytes": 20 << 20,
        "gradients_bytes": 60 << 20,
        "activations_bytes": 0,
        "pytorch_reserved_bytes": 120 << 20,
        "pytorch_expandable_bytes": 80 << 20,
        "fits": true,
    });
    assert_includes(&folder.pipe(trace, "estimate --json --gpu 130MiB --allowance 10MiB").json(), expected);
    let report = folder.pipe(trace, "estimate --gpu 129MiB --allowance 10MiB --plot step.svg").report();
    assert_has(&report, &["does not fit: it needs 130.0 MiB", "would fit with PYTORCH_CUDA_ALLOC_CONF"]);
    assert_has(&folder.read("step.svg"), &["PyTorch reserves, peak 120.0 MiB"]);
}

#[test]
fn a_model_without_python_gets_one_line() {
    let run = crate::Run::of(Folder::new().command("estimate --model gpt2").env("PATH", ""), "");
    run.assert_fails(1, &["pip install 'tensorheap[torch]'"]);
    assert_eq!(run.stderr.lines().count(), 1);
}

#[test]
fn missing_costs_are_owned_up_to() {
    let folder = Folder::new();
    let untimed = OPERATORS.replace("cost_ns", "note");
    for (trace, missing) in [(OPERATORS, false), (&untimed, true)] {
        assert_eq!(folder.pipe(trace, "estimate --budget 80%").report().contains("bytes touched"), missing);
        assert_eq!(folder.pipe(trace, "estimate --budget 80% --json").json()["costs_from_bytes"], missing);
    }
}

#[test]
fn a_budget_that_cannot_be_met_fails_and_names_the_operator() {
    let folder = Folder::new();
    let run = folder.run("estimate step.jsonl --budget 50%");
    run.assert_fails(1, &["step.jsonl", "2050 bytes", "\"crowd\" on line 3", "3100 bytes"]);
    assert_has(&run.stdout, &["4,100 bytes"]);

    let run = folder.run("estimate step.jsonl --budget 50% --json --plot step.svg");
    run.assert_fails(1, &["crowd"]);
    let expected = json!({ "fits": false, "needed_bytes": 3100, "needed_at": { "line": 3, "op": "crowd" } });
    assert_includes(&serde_json::from_str(&run.stdout).unwrap(), expected);
    assert_has(&folder.read("step.svg"), &["Peak: 4.00 KiB"]);
}

#[test]
fn the_busiest_device_is_reported_unless_another_is_named() {
    let folder = Folder::new();
    folder.write("step.jsonl", OPERATORS.replace(r#""u8""#, r#""u8","device":"cuda:1""#));
    assert_has(&folder.run("estimate step.jsonl").report(), &["memory on cuda:1", "peak on cpu 1.09 KiB"]);
    let on_cpu = folder.run("estimate step.jsonl --json --device CPU").json();
    assert_eq!(on_cpu["peak_bytes"], 1120);
    assert_eq!(on_cpu["devices"][1], json!({ "device": "cuda:1", "peak_bytes": 3000, "final_bytes": 0 }));
    folder.run("estimate step.jsonl --device mps").assert_fails(1, &["\"cpu\", \"cuda:1\""]);
}

#[test]
fn a_workspace_counts_while_its_operator_runs() {
    let folder = Folder::new();
    let estimate = folder.run("estimate step.jsonl --json --workspace join=4KB --workspace grow=1").json();
    assert_includes(&estimate, json!({ "peak_bytes": 5120, "final_bytes": 120, "operators": 6 }));
    assert_eq!(estimate["peak_at"]["op"], "join");
    folder.run("estimate step.jsonl --workspace jion=1").assert_fails(1, &["no operator named \"jion\""]);
}

#[test]
fn a_step_beyond_any_device_still_gets_its_peak() {
    let run = Folder::new().pipe(&OPERATORS.replace("3000", "1000000000000000"), "estimate --json");
    run.assert_fails(0, &["warning: reserved bytes are unknown"]);
    let expected = json!({ "peak_bytes": 1_000_000_000_001_100_u64, "reserved_bytes": null });
    assert_includes(&serde_json::from_str(&run.stdout).unwrap(), expected);
}

#[test]
fn the_plot_shows_live_reserved_and_recomputed() {
    let folder = Folder::new();
    folder.run("estimate step.jsonl --budget 80% --plot step.svg").report();
    let labels =
        ["live, peak 4.00 KiB", "reserved, peak 2.00 MiB", "recomputation, peak 3.03 KiB", "line 3, crowd"];
    assert_has(&folder.read("step.svg"), &labels);
}

#[test]
fn names_stay_plain_text_everywhere() {
    let folder = Folder::new();
    let name = r#"<i>\u001b[31m\u009b\u202e\n"#;
    let trace = OPERATORS.replace("crowd", name).replace("\"b\"", &format!("\"{name}b\""));
    let undefined = format!(r#"{{"op":"f","inputs":["{name}x"]}}"#);
    let runs = [
        folder.pipe(&trace, "estimate --changes --budget 1 --plot step.svg"),
        folder.pipe(&trace, "estimate --changes --json"),
        folder.pipe(&undefined, "estimate"),
    ];
    for text in runs.iter().map(|run| run.stdout.clone() + &run.stderr).chain([folder.read("step.svg")]) {
        assert!(text.contains("[31m") && !text.contains(['\x1b', '\u{9b}', '\u{202e}']), "{text:?}");
    }
    assert!(!folder.read("step.svg").contains("<i>"));
    assert_eq!(runs[1].json()["largest_at_peak"][0]["name"], "<i>\x1b[31m\u{9b}\u{202e}\nb");
}
