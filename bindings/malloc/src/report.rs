//! What `tensorheap run` can say only from inside the command, which has taken over its process.
//!
//! Nothing here allocates, since the program may have used up its limit.

use std::ffi::CStr;
use std::fmt;
use std::fs::File;
use std::io::{self, Cursor, Write};
use std::os::fd::FromRawFd;
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;
use std::sync::OnceLock;

/// Where our copy of standard error goes, out of the way of the numbers that programs choose for themselves.
const HIGH_DESCRIPTOR: libc::c_int = 200;

/// That copy, and what it is. Many programs close their own before we run.
static STATS_TO: OnceLock<(File, Option<(u64, u64)>)> = OnceLock::new();

/// Whether the variable names this process. Its children inherit the variable too.
fn is_named_in(variable: &CStr) -> bool {
    // SAFETY: the name ends in a zero, and so does any value.
    let value =
        unsafe { NonNull::new(libc::getenv(variable.as_ptr())).map(|id| CStr::from_ptr(id.as_ptr())) };
    value.and_then(|id| id.to_str().ok()?.parse().ok()) == Some(std::process::id())
}

fn identity(file: &File) -> Option<(u64, u64)> {
    file.metadata().ok().map(|data| (data.dev(), data.ino()))
}

extern "C" fn on_load() {
    if is_named_in(c"TENSORHEAP_RUN") && !crate::control::is_active() {
        _ = writeln!(
            io::stderr(),
            "tensorheap: this program has a malloc of its own, and does not use the heap"
        );
    } else if is_named_in(c"TENSORHEAP_RUN_STATS")
        // SAFETY: it passes no pointer.
        && let copy @ 0.. = unsafe { libc::fcntl(libc::STDERR_FILENO, libc::F_DUPFD_CLOEXEC, HIGH_DESCRIPTOR) }
    {
        // SAFETY: the descriptor is new.
        let file = unsafe { File::from_raw_fd(copy) };
        let identity = identity(&file);
        _ = STATS_TO.set((file, identity));
    }
}

extern "C" fn on_exit() {
    let Some((copy, original)) = STATS_TO.get().filter(|_| is_named_in(c"TENSORHEAP_RUN_STATS")) else {
        return;
    };
    let stats = tensorheap::stats();
    let [peak, live, cached] = [stats.peak_bytes, stats.live_bytes, stats.cached_bytes].map(|bytes| {
        fmt::from_fn(move |out| write!(out, "{bytes} bytes ({:.1} MiB)", bytes as f64 / f64::from(1 << 20)))
    });
    let mut buffer = Cursor::new([0; 256]);
    _ = writeln!(buffer, "tensorheap: peak {peak}, live {live}, cached {cached}");
    let line = &buffer.get_ref()[..buffer.position() as usize];
    // The program may have closed our copy, and opened a file of its own in that place.
    _ = if identity(copy) == *original { (&*copy).write_all(line) } else { io::stderr().write_all(line) };
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = on_exit;
