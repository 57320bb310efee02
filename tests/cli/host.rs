use serde_json::json;

use crate::{Folder, assert_has, assert_includes};

const PEAK: u64 = (12 << 20) + 100;

#[test]
fn the_report_sets_the_two_allocators_side_by_side() {
    let run = Folder::new().run("replay run.csv");
    let header = "allocator time page faults peak requested peak resident";
    assert_has(&run.report(), &["run.csv: 4 allocations in 2 steps", header]);
    for allocator in ["  tensorheap ", "  system "] {
        assert!(
            run.stdout.lines().any(|row| row.starts_with(allocator) && row.contains("12.00 MiB")),
            "{run:?}"
        );
    }
}

#[test]
fn json_has_the_figures_of_both_and_the_bytes_were_really_resident() {
    let ours = Folder::new().run("replay run.csv --json").json();
    assert_includes(
        &ours,
        json!({ "device": "host", "allocations": 4, "steps": 2, "peak_requested_bytes": PEAK }),
    );
    for run in [&ours, &ours["system"]] {
        assert!(run["seconds"].as_f64().unwrap() > 0.0);
        if cfg!(target_os = "linux") {
            let figure = |key: &str| run[key].as_u64().unwrap();
            let grown = figure("peak_resident_bytes") - figure("start_resident_bytes");
            assert!((PEAK * 9 / 10..3 * PEAK).contains(&grown) && figure("page_faults") > 0, "{run}");
        }
    }
}

#[test]
fn the_system_allocator_can_be_left_out() {
    let folder = Folder::new();
    assert!(folder.run("replay run.csv --no-system --json").json()["system"].is_null());
    assert!(!folder.run("replay run.csv --no-system").report().contains("system"));
}

#[test]
fn a_trace_with_no_memory_replays() {
    let folder = Folder::new();
    for rows in ["", "step\n", "alloc,0,0\nfree,0\n"] {
        let report = folder.pipe(&format!("event,id,bytes\n{rows}"), "replay --plot run.svg").report();
        assert!(report.contains("0 B") && !(report + &folder.read("run.svg")).contains("NaN"));
    }
}

#[test]
#[cfg(unix)]
fn a_trace_too_large_for_the_machine_is_refused_before_it_starts() {
    let run = Folder::new().pipe("event,id,bytes\nalloc,0,500000000000000\n", "replay");
    run.assert_fails(1, &["too large", "454.7 TiB", "--device simulated"]);
    assert_eq!(run.stdout, "");
}

#[cfg(target_os = "linux")]
mod linux {
    use std::io;
    use std::os::unix::process::CommandExt;

    use super::*;
    use crate::Run;

    /// Replays one block under `ulimit -d`.
    fn replay_limited(block_bytes: u64, limit_bytes: u64) -> Run {
        let folder = Folder::new();
        let mut command = folder.command("replay --json");
        let limit = libc::rlimit { rlim_cur: limit_bytes as _, rlim_max: limit_bytes as _ };
        // SAFETY: `setrlimit` is one system call, which is safe between fork and exec.
        unsafe {
            command.pre_exec(move || match libc::setrlimit(libc::RLIMIT_DATA, &limit) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            })
        };
        Run::of(&mut command, &format!("event,id,bytes\nalloc,0,{block_bytes}\n"))
    }

    #[test]
    fn the_processes_own_limit_counts() {
        replay_limited(300 << 20, 256 << 20).assert_fails(1, &["too large", "ulimit"]);
    }

    #[test]
    fn with_room_for_our_heap_alone_the_comparison_is_left_out() {
        let run = replay_limited(200 << 20, 264 << 20);
        run.assert_fails(0, &["warning: the system allocator is left out"]);
        let expected = json!({ "peak_requested_bytes": 200 << 20, "system": null });
        assert_includes(&serde_json::from_str(&run.stdout).unwrap(), expected);
    }

    #[test]
    fn the_heaps_own_limit_names_the_line_that_broke_it() {
        let folder = Folder::new();
        let mut command = folder.command("replay");
        let trace = "event,id,bytes\nalloc,0,1000\n\nalloc,1,50000000\n";
        let run = Run::of(command.env("TENSORHEAP_LIMIT", "32MiB"), trace);
        run.assert_fails(1, &["<stdin>", "line 4", "50000000 bytes requested"]);
    }

    #[test]
    fn the_plot_shows_live_against_resident() {
        let folder = Folder::new();
        folder.run("replay run.csv --plot run.svg").report();
        let labels = ["live, peak 12.00 MiB", "tensorheap resident", "system resident", "block 0", "line 5"];
        assert_has(&folder.read("run.svg"), &labels);
    }
}
