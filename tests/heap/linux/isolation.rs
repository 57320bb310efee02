//! Running the calling test again in a fresh process.

use std::env;
use std::process::{Command, Output};

use super::process::WATCHDOG_SECONDS;

/// Tells the fresh process which of a test's cases it is for.
const CASE: &str = "HEAP_TEST_CASE";

/// Names the emulator that this program runs under, if any: the kernel could not start it without.
const EMULATOR: &str = "HEAP_TEST_EMULATOR";

/// Not zero, which the harness would also give if it had found no test to run.
const PASSED: i32 = 42;

/// Runs `body` in a process of its own, and returns how that ended. In such a process it returns `None`
/// for every case but the process's own.
pub fn run_case(case: &str, variables: &[(&str, &str)], body: impl FnOnce()) -> Option<Output> {
    if let Ok(ours) = env::var(CASE) {
        if ours == case {
            // SAFETY: no preconditions.
            unsafe { libc::alarm(WATCHDOG_SECONDS) };
            body();
            std::process::exit(PASSED);
        }
        return None;
    }
    let mut words = env::var_os(EMULATOR).into_iter().chain([env::current_exe().unwrap().into()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    // The harness names each test's thread after it.
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture", "--include-ignored"]);
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"TENSORHEAP_")) {
        command.env_remove(name);
    }
    // Printing a backtrace takes memory, which the test may have used up.
    command.env("RUST_BACKTRACE", "0").env(CASE, case).envs(variables.iter().copied());
    Some(command.output().unwrap())
}

/// `body` must pass in a process with these variables, which writes exactly `stderr`.
#[track_caller]
pub fn isolated_with(variables: &[(&str, &str)], stderr: &str, body: impl FnOnce()) {
    if let Some(output) = run_case(&format!("{variables:?}"), variables, body) {
        let written = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(PASSED), "{variables:?}: {}\n{written}", output.status);
        assert_eq!(written, stderr);
    }
}

#[track_caller]
pub fn isolated(body: impl FnOnce()) {
    isolated_with(&[], "", body);
}
