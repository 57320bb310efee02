//! `tensorheap run`.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Output};

use tempfile::TempDir;

const COMMAND: &str = env!("CARGO_BIN_EXE_tensorheap");

/// Runs a line of the shell, in which `$RUN` is the command, with a home of its own.
fn shell(home: &Path, line: &str) -> Output {
    let mut command = Command::new("sh");
    command
        .args(["-c", &format!("run() {{ \"$RUN\" run \"$@\"; }}; {line}")])
        .current_dir(home)
        .env("RUN", COMMAND);
    command
        .env("HOME", home)
        .env("TMPDIR", home)
        .env_remove("XDG_CACHE_HOME")
        .env_remove("LD_PRELOAD")
        .output()
        .unwrap()
}

fn home() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

#[track_caller]
fn stdout(home: &Path, line: &str) -> String {
    let output = shell(home, line);
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn refusal(home: &Path, line: &str) -> (i32, String) {
    let output = shell(home, line);
    (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn the_program_and_its_children_get_the_heap_once_beside_what_is_preloaded() {
    let home = home();
    let maps = stdout(home.path(), "LD_PRELOAD=libm.so.6 run -- sh -c 'cat /proc/self/maps; :'");
    assert!(maps.contains("libtensorheap_malloc.so") && maps.contains("libm.so.6"), "{maps}");
    assert_eq!(stdout(home.path(), "run \"$RUN\" run printenv LD_PRELOAD").matches("malloc.so").count(), 1);
}

#[test]
fn paths_that_the_loader_cannot_take_are_avoided() {
    let home = home();
    for folder in ["a b", "a:b"] {
        let line = format!("mkdir '{folder}'; HOME=\"$PWD/{folder}\" run cat /proc/self/maps");
        assert!(stdout(home.path(), &line).contains("libtensorheap_malloc.so"));
    }
}

#[test]
fn a_damaged_copy_of_the_library_is_replaced() {
    let line = "library=$(run printenv LD_PRELOAD); echo rubbish > \"$library\"; run cat /proc/self/maps";
    assert!(stdout(home().path(), line).contains("libtensorheap_malloc.so"));
}

#[test]
fn arguments_pass_as_they_are() {
    let (home, words) = (home(), [&b"--stats"[..], b"", b"a b", b"--", b"$x\xff"].map(OsStr::from_bytes));
    let mut command = Command::new(COMMAND);
    let output =
        command.args(["run", "--", "printf", "%s|"]).args(words).env("XDG_CACHE_HOME", home.path()).output();
    assert_eq!(output.unwrap().stdout, b"--stats||a b|--|$x\xff|");
}

#[test]
fn streams_signals_and_the_exit_status_are_the_programs() {
    let home = home();
    assert_eq!(stdout(home.path(), "echo in | run cat"), "in\n");
    assert_eq!(shell(home.path(), "run sh -c 'exit 7'").status.code(), Some(7));
    assert_eq!(
        shell(home.path(), "exec \"$RUN\" run sh -c 'kill -TERM $$'").status.signal(),
        Some(libc::SIGTERM)
    );
    for line in [
        "{} grep -E '^Sig(Ign|Blk)' /proc/self/status",
        "trap '' PIPE; {} grep SigIgn /proc/self/status",
        "{} ls /proc/self/fd <&-",
    ] {
        assert_eq!(
            stdout(home.path(), &line.replace("{}", "run")),
            stdout(home.path(), &line.replace("{}", ""))
        );
    }
}

#[test]
fn the_limit_holds_and_stats_come_once_even_if_standard_error_is_closed() {
    let (home, block) = (home(), "dd if=/dev/zero of=/dev/null bs=30M count=1 status=none");
    assert_ne!(refusal(home.path(), &format!("run --limit 20MiB {block}")).0, 0);
    assert!(refusal(home.path(), "run --limit 8 true").1.contains("as in 8GiB"));
    let (status, stats) =
        refusal(home.path(), &format!("run --limit 40MiB --stats sh -c '/bin/true; exec {block}'"));
    let peak: usize =
        stats.strip_prefix("tensorheap: peak ").unwrap().split(' ').next().unwrap().parse().unwrap();
    assert!(status == 0 && stats.lines().count() == 1 && (30 << 20..40 << 20).contains(&peak), "{stats}");
}

#[test]
fn stats_need_no_spare_descriptor_and_leave_none_in_a_forked_child() {
    let home = home();
    assert!(refusal(home.path(), "ulimit -n 64; run --stats true").1.starts_with("tensorheap: peak"));
    let has_copy = "test -e /proc/self/fd/200";
    assert_eq!(refusal(home.path(), &format!("run --stats sh -c '{has_copy} && ! ({has_copy}); exit'")).0, 0);
}

#[test]
fn a_program_that_would_not_get_the_heap_is_refused_with_the_reason() {
    let home = home();
    // Without its request for a loader, an executable is a static one.
    let mut bytes = fs::read("/bin/true").unwrap();
    let request = (64..).step_by(56).find(|&at| bytes[at..][..4] == 3u32.to_ne_bytes()).unwrap();
    bytes[request..][..4].fill(0);
    for (name, bytes, mode) in [
        ("static", &bytes[..], 0o755),
        ("script", b"#!./static\n", 0o755),
        ("setuid", &bytes, 0o4755),
        ("text", b"", 0o644),
    ] {
        fs::write(home.path().join(name), bytes).unwrap();
        fs::set_permissions(home.path().join(name), Permissions::from_mode(mode)).unwrap();
    }
    for (name, status, reason) in [
        ("./static", 125, "is statically linked"),
        ("./script", 125, "static is statically linked"),
        ("./setuid", 125, "is setuid"),
        ("./text", 126, "cannot run ./text"),
        ("missing", 127, "cannot run missing"),
    ] {
        let found = refusal(home.path(), &format!("run {name}"));
        assert!(found.0 == status && found.1.contains(reason), "{name}: {found:?}");
    }
}
