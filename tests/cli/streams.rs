//! Files, pipes and terminals.

use std::io;

use crate::{ALLOCATIONS, Folder, OPERATORS, Run, assert_has};

/// Each way to run, with a trace for it and that trace's file.
const COMMANDS: [(&str, &str, &str); 3] = [
    ("estimate", OPERATORS, "step.jsonl"),
    ("replay --device simulated", ALLOCATIONS, "run.csv"),
    ("replay", ALLOCATIONS, "run.csv"),
];

#[test]
fn standard_input_as_windows_saves_it_reads_like_the_file() {
    let folder = Folder::new();
    for (command, trace, file) in COMMANDS {
        let peak = if command == "estimate" { "peak_bytes" } else { "peak_requested_bytes" };
        let expected = folder.run(&format!("{command} --json {file}")).json()[peak].as_u64().unwrap();
        let saved = format!("\u{feff}{}", trace.replace('\n', "\r\n\r\n"));
        for source in ["", "-"] {
            assert_eq!(folder.pipe(&saved, &format!("{command} --json {source}")).json()[peak], expected);
        }
    }
}

#[test]
fn a_malformed_trace_gets_its_file_line_and_cause_and_no_report() {
    let folder = Folder::new();
    let overflow = r#"{"op":"f","outputs":[{"name":"z","shape":[9999999999,9999999999],"dtype":"f32"}]}"#;
    let cases = [
        ("replay", ALLOCATIONS, "free,1,,0", ":11: id 1 is freed twice"),
        ("replay --device simulated", ALLOCATIONS, "alloc,9,many,0", ":11: bytes must be a whole number"),
        ("estimate", OPERATORS, r#"{"op":"f","inputs":["z"]}"#, ":7: tensor \"z\" is not defined"),
        ("estimate", OPERATORS, overflow, ":7: tensor \"z\" has the shape"),
        ("estimate", "", ALLOCATIONS, ":1: expected one JSON object a line"),
        ("replay", "", OPERATORS, ":1: expected a header"),
        ("estimate", "", "", ":1: the trace is empty"),
        ("replay", "", "", ":1: the trace is empty"),
    ];
    for (command, good, bad, words) in cases {
        let trace = format!("{good}{bad}");
        folder.write("bad", &trace);
        for (argument, name) in [("bad", "bad"), ("-", "<stdin>")] {
            let run = folder.pipe(&trace, &format!("{command} {argument} --json"));
            run.assert_fails(1, &[&format!("error: {name}{words}")]);
            assert_eq!((run.stdout.as_str(), run.stderr.lines().count()), ("", 1));
        }
    }
}

#[test]
fn another_kind_of_file_is_named_by_every_reader() {
    let folder = Folder::new();
    let files: [(&[u8], &str); 6] = [
        (b"PK\x03\x04\x14\0\r\0", "a zip archive"),
        (b"\x93NUMPY\x01\0v\0{'descr': '<f4'}\n", "a numpy array"),
        (b"\x02\0\0\0\0\0\0\0{}", "a safetensors file"),
        (b"{\n  \"model_type\": \"gpt2\"\n}", "a model's configuration"),
        (b"{\"traceEvents\": []}", "a profiler's timeline"),
        (b"\x28\xb5\x2f\xfd\0", "a zstd file"),
    ];
    for (bytes, kind) in files {
        folder.write("other", bytes);
        for command in ["estimate", "replay", "explain"] {
            folder.run(&format!("{command} other")).assert_fails(1, &[kind]);
        }
    }
    folder.write("other", b"\x80\x04].");
    folder.run("estimate other").assert_fails(1, &["is for `explain`"]);
    folder.run("explain run.csv").assert_fails(1, &["is for `replay`"]);
    folder.run("explain step.jsonl").assert_fails(1, &["is for `estimate`"]);
}

#[test]
fn a_file_that_cannot_be_read_or_written_is_named() {
    let folder = Folder::new();
    for (command, trace, file) in COMMANDS {
        folder.run(&format!("{command} missing")).assert_fails(1, &["error: missing: "]);
        folder.run(&format!("{command} .")).assert_fails(1, &["error: .: "]);
        folder.run(&format!("{command} {file} --plot no/x.svg")).assert_fails(1, &["error: no/x.svg: "]);
        folder.run(&format!("{command} {file} --plot x.png")).assert_fails(2, &["ends in .svg"]);
        folder.write("trace.svg", trace);
        folder.run(&format!("{command} trace.svg --plot ./trace.svg")).assert_fails(1, &["overwrite"]);
        assert_eq!(folder.read("trace.svg"), trace);
    }
}

/// Runs with nobody reading standard output, as after `head` has ended.
fn unread(folder: &Folder, arguments: &str, input: &str) -> Run {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    Run::of(folder.command(arguments).stdout(writer), input)
}

#[test]
fn a_closed_pipe_is_no_error_and_the_plot_is_still_drawn() {
    for (command, trace, _) in COMMANDS {
        for flag in ["", "--json"] {
            let folder = Folder::new();
            unread(&folder, &format!("{command} {flag} --plot x.svg"), trace).report();
            assert_has(&folder.read("x.svg"), &["</svg>"]);
        }
    }
}

#[test]
fn a_closed_pipe_does_not_hide_a_missed_budget() {
    let long = OPERATORS.to_owned() + &"{\"op\":\"sync\"}\n".repeat(5000);
    for flag in ["", "--json"] {
        unread(&Folder::new(), &format!("estimate --changes {flag}"), &long).report();
        unread(&Folder::new(), &format!("estimate --changes --budget 1 {flag}"), &long)
            .assert_fails(1, &["budget"]);
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::fs::File;
    use std::io::{Read, Write};
    use std::os::fd::FromRawFd;
    use std::process::{Command, Stdio};
    use std::ptr::{null, null_mut};

    use super::*;

    /// A new terminal: the side that shows what is written, and the side that a program gets.
    fn terminal() -> (File, File) {
        let (mut screen, mut program) = (0, 0);
        // SAFETY: the two descriptors are valid for the writes, and are new and ours once it succeeds.
        unsafe {
            assert_eq!(libc::openpty(&mut screen, &mut program, null_mut(), null(), null()), 0);
            (File::from_raw_fd(screen), File::from_raw_fd(program))
        }
    }

    #[test]
    fn an_endless_trace_of_new_names_is_refused_with_or_without_a_memory_limit() {
        for (ulimit, words) in [("ulimit -v 150000", "not enough memory"), (":", "limit of 256 MiB")] {
            let script = format!("{ulimit}; exec \"$0\" estimate");
            let mut shell = Command::new("sh");
            shell.args(["-c", &script, env!("CARGO_BIN_EXE_tensorheap")]);
            let mut child = shell.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
            let (mut input, name) = (child.stdin.take().unwrap(), "n".repeat(1 << 20));
            assert!((0..1000).any(|number| writeln!(input, r#"{{"op":"{number}{name}"}}"#).is_err()));
            let ended = child.wait_with_output().unwrap();
            assert_eq!(ended.status.code(), Some(1));
            assert_has(&String::from_utf8_lossy(&ended.stderr), &[words]);
        }
    }

    #[test]
    fn a_full_disk_is_an_error() {
        let folder = Folder::new();
        let full = File::options().write(true).open("/dev/full").unwrap();
        Run::of(folder.command("estimate step.jsonl").stdout(full), "").assert_fails(1, &["No space"]);
    }

    #[test]
    fn progress_shows_on_a_terminal_and_stays_out_of_the_output() {
        let folder = Folder::new();
        for (command, trace, _) in COMMANDS {
            let (mut screen, program) = terminal();
            let arguments = format!("{command} --json");
            Run::of(folder.command(&arguments).env("TERM", "xterm").stderr(program), trace).json();
            // Reading ends in an error once the other side is closed.
            let mut shown = Vec::new();
            let _ = screen.read_to_end(&mut shown);
            assert_has(&String::from_utf8_lossy(&shown), &["reading"]);
        }
    }

    #[test]
    fn with_no_trace_named_it_does_not_wait_for_the_keyboard() {
        let (_screen, program) = terminal();
        let output = Folder::new().command("estimate").stdin(program).output().unwrap();
        assert_has(&String::from_utf8_lossy(&output.stderr), &["name a trace file"]);
    }
}
