use serde_json::json;

use crate::{Folder, assert_has, assert_includes};

#[test]
fn json_has_the_allocators_figures() {
    let figures = Folder::new().run("replay run.csv --device simulated --json").json();
    let expected = json!({
        "device": "simulated",
        "peak_requested_bytes": (12 << 20) + 100,
        "peak_reserved_bytes": 14 << 20,
        "host_waits": 0,
        "moved_bytes": 0,
        "steps": 2,
        "capacity_bytes": null,
    });
    assert_includes(&figures, expected);
    assert!(figures["driver_calls"].as_u64().unwrap() > 0);
}

#[test]
fn the_driver_time_is_called_a_model_and_stands_beside_pytorchs() {
    let (folder, trace) = (Folder::new(), "event,id,bytes\nalloc,0,4000000\n");
    let report = folder.pipe(trace, "replay --device simulated --capacity 10MiB").report();
    assert_has(
        &report,
        &["modelled driver time", "tensorheap 4.00 MiB 6 0.1 ms", "PyTorch, default runs out"],
    );
    let figures = folder.pipe(trace, "replay --device simulated --json").json();
    assert_includes(&figures, json!({ "modelled_driver_us": 138, "event_calls": 0 }));
    let expected = json!({ "fits": true, "peak_reserved_bytes": 20 << 20, "modelled_driver_us": 69 });
    assert_includes(&figures["pytorch"]["expandable"], expected);
}

#[test]
fn an_80_gb_job_needs_no_memory() {
    let trace = "event,id,bytes\nalloc,0,39000000000\nalloc,1,40000000000\n";
    let report = Folder::new().pipe(trace, "replay --device SIMULATED --capacity 80GB").report();
    assert_has(&report, &["peak requested 73.57 GiB", "capacity 74.51 GiB", "simulated device"]);
}

#[test]
fn repeats_add_steps_and_equal_steps_add_no_driver_calls() {
    let folder = Folder::new();
    let once = folder.run("replay run.csv --device simulated --json").json();
    let more = folder.run("replay run.csv --device simulated --json --repeat 20").json();
    assert_includes(&more, json!({ "steps": 22, "allocations": 24, "driver_calls": once["driver_calls"] }));
    assert_has(&folder.run("replay run.csv --device simulated --repeat 20").report(), &["step 1 of 22"]);

    let stepless = folder.pipe("event,id,bytes\nalloc,0,8\n", "replay --device simulated --repeat 1");
    stepless.assert_fails(1, &["no step"]);
}

#[test]
fn running_out_of_capacity_fails_and_names_the_event() {
    let run = Folder::new().run("replay run.csv --device simulated --capacity 10MiB --json");
    run.assert_fails(1, &["run.csv", "event 3 (line 4)", "4194304 bytes requested", "8388608 live"]);
    assert_eq!(run.stdout, "");
}

#[test]
fn the_plot_shows_live_against_reserved() {
    let folder = Folder::new();
    folder.run("replay run.csv --device simulated --repeat 3 --plot run.svg").report();
    assert_has(&folder.read("run.svg"), &["live, peak 12.00 MiB", "reserved, peak 14.00 MiB", "block 0"]);
}
