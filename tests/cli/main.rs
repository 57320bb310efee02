//! The `tensorheap` command, run as its users run it.
#![cfg(feature = "cli")]

mod estimate;
mod explain;
mod host;
#[cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]
mod run;
mod simulated;
mod streams;

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

/// Two steps over 8 MiB of weights, each with 4 MiB of its own. The peak is 12 MiB and 100 bytes.
const ALLOCATIONS: &str = "event,id,bytes,stream
alloc,0,8388608,0
step,,,
alloc,1,4194304,0
alloc,2,100,0
free,1,,0
free,2,,0
step,,,
alloc,3,4194304,0
free,3,,0
";

/// With 1,000 bytes less than its peak of 4,100, `a` is evicted for `b` and computed again for `join`.
const OPERATORS: &str = r#"{"op":"argument","outputs":[{"name":"x","shape":[25],"dtype":"f32"}]}
{"op":"grow","inputs":["x"],"outputs":[{"name":"a","shape":[10,25],"dtype":"f32"}],"cost_ns":100}
{"op":"crowd","inputs":["x"],"outputs":[{"name":"b","shape":[3000],"dtype":"u8"}],"cost_ns":200}
{"op":"del","inputs":["b"]}
{"op":"join","inputs":["a"],"outputs":[{"name":"c","shape":[10],"dtype":"f16"}],"cost_ns":100}
{"op":"del","inputs":["a"]}
"#;

/// A working folder that holds `run.csv` and `step.jsonl`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("run.csv", ALLOCATIONS);
        folder.write("step.jsonl", OPERATORS);
        folder
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tensorheap"));
        command.args(arguments.split_whitespace()).current_dir(&self.0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn run(&self, arguments: &str) -> Run {
        self.pipe("", arguments)
    }

    fn pipe(&self, input: &str, arguments: &str) -> Run {
        Run::of(&mut self.command(arguments), input)
    }
}

#[derive(Debug)]
struct Run {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Run {
    fn of(command: &mut Command, input: &str) -> Self {
        let mut child = command.spawn().unwrap();
        // The command may refuse its arguments, or a line, without reading on.
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// The report of a run that succeeded with nothing on standard error, with single spaces.
    #[track_caller]
    fn report(&self) -> String {
        assert_eq!((self.code, self.stderr.as_str()), (Some(0), ""));
        self.stdout.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    fn json(&self) -> Value {
        self.report();
        assert_eq!(self.stdout.lines().count(), 1);
        serde_json::from_str(&self.stdout).unwrap()
    }

    #[track_caller]
    fn assert_fails(&self, code: i32, words: &[&str]) {
        assert_eq!(self.code, Some(code), "{self:?}");
        assert_has(&self.stderr, words);
    }
}

#[track_caller]
fn assert_has(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in {text:?}");
    }
}

/// Asserts that an object has these keys with these values, among others.
#[track_caller]
fn assert_includes(object: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(object.get(key), Some(value), "{key} of {object}");
    }
}

#[test]
fn help_names_every_command_and_flag() {
    let folder = Folder::new();
    let help = folder.run("--help").report();
    assert_has(&help, &["replay", "estimate", "explain"]);
    assert!(!help.contains("replay-child"));
    assert_has(
        &folder.run("replay --help").report(),
        &["--device", "--capacity", "--repeat", "--json", "--plot"],
    );
    assert_has(&folder.run("estimate --help").report(), &["--budget", "--changes", "--json", "--plot"]);
    assert_has(&folder.run("--version").report(), &[env!("CARGO_PKG_VERSION")]);
}

#[test]
fn wrong_usage_exits_with_2_and_says_what_is_expected() {
    let folder = Folder::new();
    let cases = [
        ("", "Usage"),
        ("estimat step.jsonl", "'estimate'"),
        ("estimate step.jsonl --budget half", "such as 50%"),
        ("estimate step.jsonl --budget 0.5", "such as 50%"),
        ("estimate step.jsonl --budget NaN%", "such as 50%"),
        ("estimate step.jsonl --budget -5%", "such as 50%"),
        ("estimate step.jsonl --workspace grow", "OP=BYTES"),
        ("estimate step.jsonl --gpu 24", "24GiB"),
        ("estimate step.jsonl --train", "cannot be used"),
        ("estimate --train", "--model"),
        ("estimate --model gpt2 --inference --checkpointing", "cannot be used"),
        ("estimate step.jsonl --model gpt2", "cannot be used"),
        ("estimate --model gpt2 --optimizer sgd", "--train"),
        ("estimate --model gpt2 --batch 0", "--batch"),
        ("replay run.csv --device tpu", "simulated"),
        ("replay run.csv --device simulated --capacity lots", "80GB"),
        ("replay run.csv --device simulated --repeat many", "--repeat"),
        ("replay run.csv --capacity 1GiB", "--device simulated"),
        ("replay run.csv --repeat 2", "--device simulated"),
    ];
    for (arguments, words) in cases {
        let run = folder.run(arguments);
        run.assert_fails(2, &[words]);
        assert_eq!(run.stdout, "");
    }
}
