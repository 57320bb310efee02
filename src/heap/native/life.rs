//! The process's heap through the life of a thread, and through `fork`.

use std::ffi::c_void;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::global::{self, HEAP};
use super::small::Owner;
use super::{aside, local, sampler};
use crate::os::{self, ThreadExit};

/// A thread that only frees gets a cache after this many calls. The C library frees a few blocks after a thread's
/// destructors have run, and a cache that was made then would never be given up.
const FREES_BEFORE_CACHING: u8 = 32;

/// In place of a process's number, once the child of a `fork` has forgotten the other threads.
const IN_CHILD: u32 = u32::MAX;

static THREAD_EXIT: ThreadExit = ThreadExit::new(on_thread_exit);

#[inline(always)]
pub fn fast_cache() -> Option<Owner> {
    local::with(|local| local.fast_cache.get())
}

#[inline(always)]
pub fn cache() -> Option<Owner> {
    local::with(|local| local.cache.get())
}

/// Runs a slow path.
#[inline(always)]
pub fn with_cache<T>(is_allocating: bool, work: impl FnOnce(Option<Owner>) -> T) -> T {
    // Fork handlers that were registered before ours run while we hold the locks, and may call the heap.
    let is_forking = local::with(|local| local.forking_in.get()) != 0;
    let process = is_forking.then(|| unlock_after_fork(|parent| parent != std::process::id()));
    let outcome = work(cache().or_else(|| start(is_allocating)));
    process.into_iter().for_each(lock_for_fork);
    outcome
}

#[cold]
fn start(is_allocating: bool) -> Option<Owner> {
    local::with(|local| {
        // It may call `calloc`, here perhaps from a `free` that glibc makes under the lock of `pthread_create`.
        let watch_exit = || {
            local.must_not_spawn.set(true);
            let is_watched = THREAD_EXIT.watch_this_thread();
            local.must_not_spawn.set(false);
            is_watched
        };
        // First, for that `calloc`.
        if local.has_started.replace(true) {
            return None;
        }
        let frees = local.frees.replace(local.frees.get() + 1);
        if is_allocating || frees == FREES_BEFORE_CACHING {
            local.cache.set(watch_exit().then(|| HEAP.small().join()).flatten());
            local.fast_cache.set(local.cache.get().filter(|_| !sampler::is_on()));
        } else {
            // So that those few cannot make up the number.
            _ = frees == FREES_BEFORE_CACHING / 2 && watch_exit();
            local.has_started.set(false);
        }
        local.cache.get()
    })
}

extern "C" fn on_thread_exit(_: *mut c_void) {
    local::with(|local| {
        local.has_started.set(true);
        local.fast_cache.set(None);
        // Later destructors may grow the heap, and nobody may be left to dismiss a background thread.
        local.must_not_spawn.set(true);
    });
    if let Some(owner) = local::with(|local| local.cache.take()) {
        // SAFETY: the thread has just given it up.
        unsafe { HEAP.small().leave(owner) };
        // A process ends with its last thread, which must be the program's.
        dismiss_keeper_if_alone();
    }
}

fn dismiss_keeper_if_alone() {
    if HEAP.caches.threads() > cache().iter().len() {
        return;
    }
    if HEAP.pages.bell.is_attended() {
        HEAP.pages.dismiss_keeper();
        global::await_unwanted_keeper();
    } else {
        global::await_retired_keeper();
    }
}

/// Runs as the program or library loads.
#[used]
#[unsafe(link_section = ".init_array.00101")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        os::pin_library();
        os::note_loader();
        watch_forks();
    }
    on_load
};

/// Registers the heap's fork handlers, once. Those that are registered later run outside its locks.
pub fn watch_forks() {
    extern "C" fn prepare() {
        // The child must not find another thread in the middle of choosing.
        aside::is_chosen();
        // A program with one thread forks with one, as it would without us. Python counts them, and warns.
        dismiss_keeper_if_alone();
        lock_for_fork(std::process::id());
    }
    extern "C" fn in_parent() {
        unlock_after_fork(|_| false);
    }
    extern "C" fn in_child() {
        unlock_after_fork(|_| true);
    }
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.swap(true, Relaxed) {
        os::note_process();
        os::on_fork(prepare, in_parent, in_child);
    }
}

#[cold]
fn lock_for_fork(process: u32) {
    HEAP.before_fork();
    local::with(|local| local.forking_in.set(process));
}

/// Returns what to lock with again.
#[cold]
fn unlock_after_fork(is_child_of: fn(u32) -> bool) -> u32 {
    let process @ 1.. = local::with(|local| local.forking_in.take()) else { return 0 };
    // SAFETY: `lock_for_fork` has locked it.
    unsafe { HEAP.after_fork() };
    if process == IN_CHILD || !is_child_of(process) {
        return process;
    }
    os::note_process();
    HEAP.forget_other_threads(cache());
    sampler::stop_in_child();
    IN_CHILD
}
