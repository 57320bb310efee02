//! The profiler, through both of its switches. The program that is profiled is this one, run again.
//!
//! `.ci/heavy/profiles` has C++, `dlopen` and pprof's own reader.

#![cfg(all(
    feature = "cli",
    native,
    target_env = "gnu",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]

use std::hint::black_box;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs, thread};

#[global_allocator]
static HEAP: tensorheap::TensorHeap = tensorheap::TensorHeap;

const MB: usize = 1_000_000;

/// Says how the profiled program ends.
const END: &str = "PROFILE_TEST_END";

macro_rules! sites {
    ($($name:ident: $count:expr, $size:expr;)*) => {$(
        #[inline(never)]
        fn $name() -> Vec<Vec<u8>> {
            (0..$count).map(|_| black_box(Vec::with_capacity($size))).collect()
        }
    )*};
}

sites! {
    small_blocks: 10_000, 976;
    tensors: 5, 10 * MB;
    leaked: 1000, 9976;
    before_the_peak: 1, 60 * MB;
    after_the_peak: 1, 20 * MB;
    in_forked_child: 1000, MB;
}

#[inline(never)]
fn grown() -> Vec<u8> {
    let mut bytes = Vec::new();
    (1..=10).for_each(|step| bytes.reserve_exact(step * MB));
    bytes
}

/// 100 MB are live at its peak, and 30 at its end.
#[test]
fn program() {
    let Ok(end) = env::var(END) else { return };
    drop(before_the_peak());
    let workers = [(); 3].map(|()| thread::spawn(small_blocks));
    (0..20).for_each(|_| fork_and_allocate(libc::fork));
    let held = (workers.map(|worker| worker.join().unwrap()), tensors(), grown());
    std::mem::forget(leaked());
    drop(held);
    if let Ok(library) = env::var("LD_PRELOAD") {
        load_a_copy_of(library.split(':').next().unwrap());
    }
    fork_and_allocate(libc::fork);
    std::mem::forget(after_the_peak());
    env::set_current_dir("/").unwrap();
    if end == "killed" {
        // SAFETY: no preconditions.
        unsafe { libc::raise(libc::SIGKILL) };
    }
}

/// As a program has that links the library too.
fn load_a_copy_of(library: &str) {
    fs::copy(library, "copy.so").unwrap();
    // SAFETY: the name ends in a zero.
    assert!(!unsafe { libc::dlopen(c"./copy.so".as_ptr(), libc::RTLD_NOW) }.is_null());
}

fn fork_and_allocate(fork: unsafe extern "C" fn() -> libc::pid_t) {
    let mut status = 1;
    // SAFETY: the child takes no lock but the heap's, and never returns.
    unsafe {
        if fork() == 0 {
            libc::alarm(60);
            libc::_exit((in_forked_child().len() != 1000).into());
        }
        libc::wait(&mut status);
    }
    assert_eq!(status, 0);
}

/// Says that the program below is to run.
const UNRULY: &str = "PROFILE_TEST_UNRULY";

/// It does what the heap puts up with, while no thread holds one of its locks.
#[test]
fn unruly_program() {
    extern "C" fn allocate(_: libc::c_int) {
        black_box(Vec::<u8>::with_capacity(2000));
    }
    unsafe extern "C" fn fork_without_handlers() -> libc::pid_t {
        // SAFETY: as `fork`.
        unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) as libc::pid_t }
    }
    if env::var_os(UNRULY).is_none() {
        return;
    }
    let churn = || drop(black_box(Vec::<u8>::with_capacity(3000)));
    allocate(0);
    churn();
    // SAFETY: the handler's blocks and this thread's are in different bins of its cache.
    unsafe {
        libc::alarm(20);
        libc::signal(libc::SIGUSR1, allocate as *const () as usize);
        let this = libc::pthread_self();
        let pause = || thread::sleep(std::time::Duration::from_micros(200));
        let sender = thread::spawn(move || {
            (0..200).for_each(|_| _ = (pause(), libc::pthread_kill(this, libc::SIGUSR1)))
        });
        while !sender.is_finished() {
            churn();
        }
        sender.join().unwrap();
    }
    fork_and_allocate(fork_without_handlers);
}

fn folder() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn run(folder: &Path, file: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensorheap"));
    command.args(["run", "--profile", file, "--"]).current_dir(folder).env("XDG_CACHE_HOME", folder);
    command
}

fn switched_on(folder: &Path, file: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "program"]).current_dir(folder).env("TENSORHEAP_PROFILE", file).env(END, "exit");
    command
}

/// The bytes of the bars with this name, at the peak and at the end.
fn held_by(svg: &str, site: &str) -> [usize; 2] {
    let figure =
        |bar: &str, name| bar.split(name).nth(1).unwrap().split('"').next().unwrap().parse().unwrap();
    let bars = |start: &str| -> Vec<[usize; 2]> {
        let bars = svg.split("<title>").filter(|bar| bar.starts_with(start));
        bars.map(|bar| [figure(bar, "fg:x=\""), figure(bar, "fg:w=\"")]).collect()
    };
    let (end, bars) = (bars("2. ")[0][0], bars(&format!("{site} (")));
    [false, true]
        .map(|at_end| bars.iter().filter(|[x, _]| (*x >= end) == at_end).map(|[_, bytes]| bytes).sum())
}

#[track_caller]
fn assert_is_true_to_the_program(path: &Path) {
    let svg = fs::read_to_string(path).unwrap();
    for (site, expected) in [
        ("small_blocks", [30, 0]),
        ("tensors", [50, 0]),
        ("grown", [10, 0]),
        ("leaked", [10, 10]),
        ("before_the_peak", [0, 0]),
        ("after_the_peak", [0, 20]),
        ("in_forked_child", [0, 0]),
    ] {
        let found = held_by(&svg, &format!("profile::{site}"));
        let is_near =
            |moment: usize| found[moment].abs_diff(expected[moment] * MB) <= expected[moment] * MB / 10;
        assert!(is_near(0) && is_near(1), "{site}: {found:?}");
    }
    assert!(!svg.contains("tensorheap::heap"), "the heap's own calls are shown");
}

#[test]
fn a_rust_program_writes_its_own_profile_where_it_started() {
    let folder = folder();
    let output = switched_on(folder.path(), "a & b.SVG").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_is_true_to_the_program(&folder.path().join("a & b.SVG"));
}

#[test]
fn the_command_sees_a_programs_own_copy_of_the_heap_and_outlives_a_kill() {
    let folder = folder();
    let mut command = run(folder.path(), "heap.svg");
    command.args(["sh", "-c", "/bin/true; exec \"$0\" --exact program"]).arg(env::current_exe().unwrap());
    let output = command.env(END, "killed").output().unwrap();
    assert_eq!(output.status.signal(), Some(libc::SIGKILL), "{output:?}");
    assert_is_true_to_the_program(&folder.path().join("heap.svg"));
}

#[test]
fn signals_reach_the_program_and_its_status_is_kept() {
    let folder = folder();
    let mut command = run(folder.path(), "heap.pb.gz");
    command.args(["sh", "-c", "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done"]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    // SAFETY: it is our child.
    unsafe { libc::kill(child.id() as libc::pid_t, libc::SIGTERM) };
    assert_eq!(child.wait().unwrap().code(), Some(7));
    let (file, mut bytes) = (fs::File::open(folder.path().join("heap.pb.gz")).unwrap(), Vec::new());
    flate2::read::GzDecoder::new(file).read_to_end(&mut bytes).unwrap();
    assert!(String::from_utf8_lossy(&bytes).contains("peak_space"));
}

#[test]
fn an_alarm_that_was_set_before_the_command_started_reaches_the_program() {
    let folder = folder();
    let mut command = run(folder.path(), "heap.svg");
    // SAFETY: it is one system call.
    unsafe {
        command.pre_exec(|| {
            libc::alarm(1);
            Ok(())
        })
    };
    assert_eq!(command.args(["sleep", "30"]).output().unwrap().status.signal(), Some(libc::SIGALRM));
}

#[test]
fn the_program_inherits_no_descriptor_or_signal_mask_of_ours() {
    let (folder, line) = (folder(), "ls /proc/self/fd; exec grep -E '^Sig(Ign|Blk)' /proc/self/status");
    let profiled = run(folder.path(), "heap.svg").args(["sh", "-c", line]).output().unwrap();
    let plain = Command::new("sh").args(["-c", line]).current_dir(&folder).output().unwrap();
    assert!(profiled.status.success(), "{profiled:?}");
    assert_eq!(String::from_utf8(profiled.stdout), String::from_utf8(plain.stdout));
}

#[test]
fn a_file_that_cannot_be_written_is_refused_before_the_run_and_a_failed_start_leaves_none() {
    let folder = folder();
    let output = run(folder.path(), "missing/heap.svg").args(["touch", "ran"]).output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("cannot write a profile to missing/heap.svg"));
    assert_eq!(output.status.code(), Some(125));
    assert_eq!(run(folder.path(), "heap.svg").arg("./missing").output().unwrap().status.code(), Some(127));
    assert!(["ran", "heap.svg"].iter().all(|name| !folder.path().join(name).exists()));
}

#[test]
fn a_handler_that_allocates_does_not_hang_and_a_child_of_clone_is_not_sampled() {
    let folder = folder();
    let mut command = run(folder.path(), "heap.svg");
    command.arg(env::current_exe().unwrap()).args(["--exact", "unruly_program"]).env(UNRULY, "1");
    let output = command.env("TENSORHEAP_BACKGROUND_THREAD", "0").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(!fs::read_to_string(folder.path().join("heap.svg")).unwrap().contains("in_forked_child"));
}

/// `timeout` and service managers send more than one.
#[test]
fn signals_that_come_as_the_program_ends_do_not_cost_the_profile() {
    let folder = folder();
    let line = "kill -STOP $PPID; kill -HUP $PPID; kill -TERM $PPID; (sleep 0.5; kill -CONT $PPID) & exit 7";
    let output = run(folder.path(), "heap.svg").args(["sh", "-c", line]).output().unwrap();
    assert!(output.status.code() == Some(7) && folder.path().join("heap.svg").exists(), "{output:?}");
}

/// In a container of the program's, the same numbers name other processes.
#[test]
fn an_inherited_variable_empties_no_ordinary_file() {
    let folder = folder();
    fs::write(folder.path().join("data"), "precious").unwrap();
    let line = "TENSORHEAP_RUN_PROFILE=$$:data exec ls";
    assert!(run(folder.path(), "heap.svg").args(["sh", "-c", line]).output().unwrap().status.success());
    assert!(fs::read(folder.path().join("data")).unwrap() == b"precious");
}
