//! What the kernel says about this process, read without allocating; and forking it.

use std::fs::File;
use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A deadlocked process is ended after this long.
pub const WATCHDOG_SECONDS: u32 = 300;

/// The number after `key` in a file of `/proc`, in bytes if it is a size.
pub fn figure(path: &str, key: &str) -> usize {
    let mut buffer = [0; 8192];
    let len = File::open(path).unwrap().read(&mut buffer).unwrap();
    let line =
        str::from_utf8(&buffer[..len]).unwrap().lines().find_map(|line| line.strip_prefix(key)).unwrap();
    match line.trim().strip_suffix(" kB") {
        Some(kibibytes) => kibibytes.parse::<usize>().unwrap() << 10,
        None => line.trim().parse().unwrap(),
    }
}

pub fn status(key: &str) -> usize {
    figure("/proc/self/status", key)
}

/// Without the program's code, which is large in a debug build.
pub fn resident() -> usize {
    status("RssAnon:")
}

/// Without the program's code.
pub fn peak_resident() -> usize {
    status("VmHWM:") - status("RssFile:")
}

pub fn mapping_count() -> usize {
    let (mut file, mut buffer) = (File::open("/proc/self/maps").unwrap(), [0; 4096]);
    let lines_of_next_piece = || {
        let len = file.read(&mut buffer).unwrap();
        (len > 0).then(|| buffer[..len].iter().filter(|&&byte| byte == b'\n').count())
    };
    std::iter::from_fn(lines_of_next_piece).sum()
}

/// `body` must pass in a forked child.
#[track_caller]
pub fn in_forked_child(body: impl FnOnce()) {
    // SAFETY: the child takes no lock but the heap's and glibc's, which are made ready for it, and never returns.
    let status = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(WATCHDOG_SECONDS);
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        let mut status = 0;
        assert!(child > 0 && libc::waitpid(child, &mut status, 0) == child);
        status
    };
    assert_eq!(status, 0, "the forked child failed");
}
