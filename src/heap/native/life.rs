//! The process's heap through the life of a thread, and through `fork`.

use std::cell::Cell;
use std::ffi::c_void;

use super::global::HEAP;
use super::small::Owner;
use crate::os::{self, ThreadExit};

/// A thread that only frees gets a cache after this many calls. The C library frees a few blocks after a thread's
/// destructors have run, and a cache that was made then would never be given up.
const FREES_BEFORE_CACHING: u8 = 32;

#[derive(Clone, Copy)]
enum Life {
    /// It has made so many calls, and no allocation.
    New(u8),
    /// It has a cache; or it has none for good, since its exit has run or cannot be watched for.
    Started,
}

static THREAD_EXIT: ThreadExit = ThreadExit::new(on_thread_exit);

// With no destructors they stay usable to the thread's very end.
thread_local! {
    static CACHE: Cell<Option<Owner>> = const { Cell::new(None) };
    static LIFE: Cell<Life> = const { Cell::new(Life::New(0)) };
    /// While this thread holds the heap's locks for a `fork`, the process in which it took them.
    static FORKING: Cell<Option<u32>> = const { Cell::new(None) };
}

#[inline(always)]
pub fn cache() -> Option<Owner> {
    CACHE.get()
}

/// Runs a slow path.
#[inline(always)]
pub fn with_cache<T>(is_allocating: bool, work: impl FnOnce(Option<Owner>) -> T) -> T {
    // Fork handlers that were registered before ours run while we hold the locks, and may call the heap.
    let is_forking = FORKING.get().is_some();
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
    match LIFE.get() {
        Life::New(calls) if !is_allocating && calls < FREES_BEFORE_CACHING => LIFE.set(Life::New(calls + 1)),
        Life::New(_) => {
            // First, since watching for the exit may call `calloc`.
            LIFE.set(Life::Started);
            CACHE.set(THREAD_EXIT.watch_this_thread().then(|| HEAP.small().join()).flatten());
        }
        Life::Started => {}
    }
    cache()
}

extern "C" fn on_thread_exit(_: *mut c_void) {
    if let Some(owner) = CACHE.take() {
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
        os::on_fork(before_fork, after_fork);
    }
    on_load
};

#[cold]
extern "C" fn before_fork() {
    HEAP.before_fork();
    FORKING.set(Some(std::process::id()));
}

#[cold]
extern "C" fn after_fork() {
    let Some(parent) = FORKING.take() else { return };
    // SAFETY: `before_fork` has locked it.
    unsafe { HEAP.after_fork() };
    if std::process::id() != parent {
        HEAP.forget_other_threads(cache());
    }
}
