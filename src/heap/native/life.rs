//! The process's heap through the life of a thread, and through `fork`.

use std::ffi::c_void;

use super::global::{self, HEAP};
use super::local;
use super::small::Owner;
use crate::os::{self, ThreadExit};

/// A thread that only frees gets a cache after this many calls. The C library frees a few blocks after a thread's
/// destructors have run, and a cache that was made then would never be given up.
const FREES_BEFORE_CACHING: u8 = 32;

static THREAD_EXIT: ThreadExit = ThreadExit::new(on_thread_exit);

#[inline(always)]
pub fn cache() -> Option<Owner> {
    local::with(|local| local.cache.get())
}

/// Runs a slow path.
#[inline(always)]
pub fn with_cache<T>(is_allocating: bool, work: impl FnOnce(Option<Owner>) -> T) -> T {
    // Fork handlers that were registered before ours run while we hold the locks, and may call the heap.
    let is_forking = local::with(|local| local.forking_in.get()) != 0;
    if is_forking {
        after_fork();
    }
    let outcome = work(cache().or_else(|| start(is_allocating)));
    if is_forking {
        before_fork();
    }
    outcome
}

#[cold]
fn start(is_allocating: bool) -> Option<Owner> {
    local::with(|local| {
        if !is_allocating && local.frees.get() < FREES_BEFORE_CACHING {
            local.frees.update(|frees| frees + 1);
        // First, since watching for the exit may call `calloc`.
        } else if !local.has_started.replace(true) {
            local.cache.set(THREAD_EXIT.watch_this_thread().then(|| HEAP.small().join()).flatten());
        }
        local.cache.get()
    })
}

extern "C" fn on_thread_exit(_: *mut c_void) {
    if let Some(owner) = local::with(|local| local.cache.take()) {
        // SAFETY: the thread has just given it up.
        unsafe { HEAP.small().leave(owner) };
    }
}

/// Runs as the program or library loads.
#[used]
#[unsafe(link_section = ".init_array.00101")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        os::pin_library();
        os::on_fork(prepare_for_fork, after_fork);
    }
    on_load
};

extern "C" fn prepare_for_fork() {
    // A program with one thread forks with one, as it would without us. Python counts them, and warns.
    if HEAP.pages.bell.is_attended() && HEAP.caches.threads() == cache().iter().len() {
        HEAP.pages.dismiss_keeper();
        global::await_unwanted_keeper();
    }
    before_fork();
}

#[cold]
fn before_fork() {
    HEAP.before_fork();
    local::with(|local| local.forking_in.set(std::process::id()));
}

#[cold]
extern "C" fn after_fork() {
    let parent @ 1.. = local::with(|local| local.forking_in.take()) else { return };
    // SAFETY: `before_fork` has locked it.
    unsafe { HEAP.after_fork() };
    if std::process::id() != parent {
        HEAP.forget_other_threads(cache());
    }
}
