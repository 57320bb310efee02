//! Our own thread, and the barrier that we can make all others run.

use std::ffi::{c_int, c_long, c_void};
use std::mem::{self, MaybeUninit};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::time::Duration;

use super::Linux;
use crate::os::Os;

/// Of the thread that was spawned last.
static SPAWNED: AtomicI64 = AtomicI64::new(0);

/// Whether that one still has the program's file descriptors.
static SHARES_FILES: AtomicBool = AtomicBool::new(false);

/// The usual size. Asking for the default would take a lock under which glibc allocates.
const STACK: usize = 8 << 20;

/// How often, and how many times, to look whether it has gone. Its number could be another thread's by now.
const PATIENCE: (Duration, u32) = (Duration::from_micros(100), 20_000);

pub(super) fn id() -> c_long {
    // SAFETY: no preconditions.
    unsafe { libc::syscall(libc::SYS_gettid) }
}

/// Our thread must not take a descriptor that the program is counting on, or close one that `dup2` has put in its place.
pub(super) fn may_open_files() -> bool {
    !SHARES_FILES.load(Relaxed) || SPAWNED.load(Relaxed) != id()
}

/// For last words. Our thread has no standard error, so there it borrows that of the program.
pub(super) fn standard_error() -> c_long {
    if SHARES_FILES.load(Relaxed) || SPAWNED.load(Relaxed) != id() {
        return libc::STDERR_FILENO.into();
    }
    let flags = libc::O_WRONLY | libc::O_APPEND | libc::O_NOCTTY | libc::O_NONBLOCK;
    // SAFETY: the only pointer is a path that ends in a zero.
    unsafe {
        let process = libc::syscall(libc::SYS_pidfd_open, libc::getpid(), 0);
        match libc::syscall(libc::SYS_pidfd_getfd, process, libc::STDERR_FILENO, 0) {
            // Containers forbid it. Opened anew, a file has an offset of its own, and a socket fails.
            ..0 => libc::syscall(libc::SYS_openat, libc::AT_FDCWD, c"/proc/self/fd/2".as_ptr(), flags),
            copy => copy,
        }
    }
}

pub(super) fn spawn(work: fn()) -> bool {
    extern "C" fn start(work: *mut c_void) -> *mut c_void {
        SPAWNED.store(id(), Relaxed);
        // SAFETY: it closes only copies, the name ends in a zero, and `spawn` made `work` from a `fn()`.
        let work = unsafe {
            // Linux 5.9 and later.
            let refusal = libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE);
            SHARES_FILES.store(refusal != 0, Relaxed);
            libc::pthread_setname_np(libc::pthread_self(), c"tensorheap".as_ptr());
            mem::transmute::<*mut c_void, fn()>(work)
        };
        work();
        ptr::null_mut()
    }

    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let (mut attributes, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each value is filled by the call before the one that reads it.
    unsafe {
        let attributes = attributes.as_mut_ptr();
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_setstacksize(attributes, STACK);
        libc::pthread_attr_setdetachstate(attributes, libc::PTHREAD_CREATE_DETACHED);
        // The thread inherits the mask, so there is no moment at which it could take a signal.
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let started = libc::pthread_create(thread.as_mut_ptr(), attributes, start, work as *mut c_void) == 0;
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        libc::pthread_attr_destroy(attributes);
        started
    }
}

/// Waits until the kernel has forgotten a thread whose work is done. `pthread_join` returns before that, while
/// `unshare` still counts it. It stops waiting if that one `has_successor`, whose number we may have read.
pub(crate) fn await_exit_of_spawned(has_successor: impl Fn() -> bool) {
    let _errno = super::SavedErrno::new();
    let spawned @ 1.. = SPAWNED.load(Relaxed) else { return };
    // SAFETY: signal zero only asks whether the thread exists.
    let exists = || unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), spawned, 0) == 0 };
    for _ in (0..PATIENCE.1).take_while(|_| spawned != id() && exists()) {
        if has_successor() {
            return;
        }
        Linux.sleep(PATIENCE.0);
    }
    _ = SPAWNED.compare_exchange(spawned, 0, Relaxed, Relaxed);
}

/// Linux 4.14 and later.
pub(super) fn barrier() -> bool {
    const RUN: c_int = 1 << 3;
    const REGISTER: c_int = 1 << 4;
    // SAFETY: it only interrupts this process's threads.
    let membarrier = |command: c_int| unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 };
    membarrier(RUN) || membarrier(REGISTER) && membarrier(RUN)
}
