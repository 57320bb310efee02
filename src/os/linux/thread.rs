//! Our own thread, and the barrier that we can make all others run.

use std::ffi::{c_int, c_long, c_void};
use std::mem::{self, MaybeUninit};
use std::ptr;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Linux;
use crate::os::Os;

/// Of the thread that was spawned last.
static SPAWNED: AtomicI64 = AtomicI64::new(0);

/// How often, and how many times, to look whether it has gone. Its number could be another thread's by now.
const PATIENCE: (Duration, u32) = (Duration::from_micros(100), 20_000);

pub(super) fn id() -> c_long {
    // SAFETY: no preconditions.
    unsafe { libc::syscall(libc::SYS_gettid) }
}

pub(super) fn spawn(work: fn()) -> bool {
    extern "C" fn start(work: *mut c_void) -> *mut c_void {
        SPAWNED.store(id(), Relaxed);
        // SAFETY: the name ends in a zero, and `spawn` made `work` from a `fn()`.
        let work = unsafe {
            libc::pthread_setname_np(libc::pthread_self(), c"tensorheap".as_ptr());
            mem::transmute::<*mut c_void, fn()>(work)
        };
        work();
        ptr::null_mut()
    }

    let (mut all, mut before, mut thread) =
        (MaybeUninit::uninit(), MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each value is filled by the call before the one that reads it.
    unsafe {
        // The thread inherits the mask, so there is no moment at which it could take a signal.
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let started = libc::pthread_create(thread.as_mut_ptr(), ptr::null(), start, work as *mut c_void) == 0;
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        if started {
            libc::pthread_detach(thread.assume_init());
        }
        started
    }
}

/// Waits until the kernel has forgotten a thread whose work is done. `pthread_join` returns before that, while
/// `unshare` still counts it.
pub(crate) fn await_exit_of_spawned() {
    let _errno = super::SavedErrno::new();
    let spawned = SPAWNED.load(Relaxed);
    // SAFETY: signal zero only asks whether the thread exists.
    let exists = || unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), spawned, 0) == 0 };
    (0..PATIENCE.1).take_while(|_| spawned != 0 && exists()).for_each(|_| Linux.sleep(PATIENCE.0));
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
