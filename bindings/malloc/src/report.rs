//! What `tensorheap run` can say only from inside the command, which has taken over its process.
//!
//! Nothing here allocates, since the program may have used up its limit.

use std::ffi::{CStr, c_int};
use std::fmt;
use std::io::{self, Cursor, Write};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::OnceLock;

/// Where our copy of standard error goes, out of the way of the numbers that programs choose for themselves.
const HIGH_DESCRIPTOR: c_int = 200;

/// A device and an inode.
type Identity = (libc::dev_t, libc::ino_t);

/// Where the statistics go. Many programs close their standard error before we run, or open something else there.
struct Destination {
    process: u32,
    file: Identity,
    /// It is no descriptor if the program may not have so many.
    copy: c_int,
}

static STATS_TO: OnceLock<Destination> = OnceLock::new();

/// Whether the variable names this process. Its children inherit the variable too.
fn is_named_in(variable: &CStr) -> bool {
    // SAFETY: the name ends in a zero, and so does any value.
    let value =
        unsafe { NonNull::new(libc::getenv(variable.as_ptr())).map(|id| CStr::from_ptr(id.as_ptr())) };
    value.and_then(|id| id.to_str().ok()?.parse().ok()) == Some(std::process::id())
}

fn identity(descriptor: c_int) -> Option<Identity> {
    let mut data = MaybeUninit::uninit();
    // SAFETY: success fills `data`.
    let data = unsafe { (libc::fstat(descriptor, data.as_mut_ptr()) == 0).then(|| data.assume_init()) }?;
    Some((data.st_dev, data.st_ino))
}

extern "C" fn on_load() {
    if tensorheap::sizeless::has_checker() && crate::control::is_active() {
        _ = writeln!(io::stderr(), "tensorheap: the heap hides this program's blocks from its sanitizer");
    }
    if is_named_in(c"TENSORHEAP_RUN") && !crate::control::is_active() {
        _ = writeln!(
            io::stderr(),
            "tensorheap: this program has a malloc of its own, or a checker's, and does not use the heap"
        );
    } else if is_named_in(c"TENSORHEAP_RUN_STATS")
        && let Some(file) = identity(libc::STDERR_FILENO)
    {
        // SAFETY: it passes no pointer.
        let copy = unsafe { libc::fcntl(libc::STDERR_FILENO, libc::F_DUPFD_CLOEXEC, HIGH_DESCRIPTOR) };
        _ = STATS_TO.set(Destination { process: std::process::id(), file, copy });
        // SAFETY: it is safe to call at any time.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
}

/// A daemon would otherwise keep its parent's reader waiting for ever.
extern "C" fn in_child() {
    if let Some(to) = STATS_TO.get().filter(|to| identity(to.copy) == Some(to.file)) {
        // SAFETY: it is still our copy.
        unsafe { libc::close(to.copy) };
    }
}

extern "C" fn on_exit() {
    let Some(to) = STATS_TO.get().filter(|to| to.process == std::process::id()) else { return };
    let Some(descriptor) =
        [to.copy, libc::STDERR_FILENO].into_iter().find(|&it| identity(it) == Some(to.file))
    else {
        return;
    };
    let stats = tensorheap::stats();
    let [peak, live, cached] = [stats.peak_bytes, stats.live_bytes, stats.cached_bytes].map(|bytes| {
        fmt::from_fn(move |out| write!(out, "{bytes} bytes ({:.1} MiB)", bytes as f64 / f64::from(1 << 20)))
    });
    let mut buffer = Cursor::new([0; 256]);
    _ = writeln!(buffer, "tensorheap: peak {peak}, live {live}, cached {cached}");
    // SAFETY: so much of the buffer has been written.
    unsafe { libc::write(descriptor, buffer.get_ref().as_ptr().cast(), buffer.position() as usize) };
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = on_exit;
