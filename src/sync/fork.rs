//! A lock that a forked child never finds taken.
//!
//! Whoever holds one also holds a [`Pass`], and `fork` waits until there is no pass. Our handlers are registered after
//! the allocator's, and so run before them: the holder of a pass can still allocate.

use std::cell::Cell;
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
pub(super) use std::thread::JoinHandle;
use std::time::Duration;

/// On two cache lines of its own, since processors fetch them in pairs.
#[repr(align(128))]
struct Passes(AtomicUsize);

/// More keeps more threads off each other's cache lines, and takes longer to look through at a fork.
static PASSES: [Passes; 32] = [const { Passes(AtomicUsize::new(0)) }; 32];
static FORKS_UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
static GENERATION: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// Whether this thread holds a lock already, so that `fork` is waiting for it and not the other way round.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// A number that is different in a forked child.
#[inline]
pub(crate) fn process() -> usize {
    watch_forks();
    GENERATION.load(Relaxed)
}

/// Holds off `fork`.
struct Pass(&'static AtomicUsize);

impl Pass {
    #[inline]
    fn new() -> Self {
        watch_forks();
        let passes = &PASSES[super::this_thread() % PASSES.len()].0;
        loop {
            passes.fetch_add(1, SeqCst);
            let pass = Self(passes);
            if FORKS_UNDER_WAY.load(SeqCst) == 0 || IS_INSIDE.get() {
                return pass;
            }
            drop(pass);
            await_zero(&FORKS_UNDER_WAY);
        }
    }
}

impl Drop for Pass {
    #[inline]
    fn drop(&mut self) {
        self.0.fetch_sub(1, Release);
    }
}

#[cold]
fn await_zero(count: &AtomicUsize) {
    while count.load(SeqCst) > 0 {
        thread::sleep(Duration::from_micros(50));
    }
}

#[inline]
fn watch_forks() {
    extern "C" fn before() {
        FORKS_UNDER_WAY.fetch_add(1, SeqCst);
        PASSES.iter().for_each(|passes| await_zero(&passes.0));
        // Other libraries' handlers run on this thread, and may drop tensors.
        IS_INSIDE.set(true);
    }
    extern "C" fn in_parent() {
        IS_INSIDE.set(false);
        FORKS_UNDER_WAY.fetch_sub(1, SeqCst);
    }
    extern "C" fn in_child() {
        IS_INSIDE.set(false);
        FORKS_UNDER_WAY.store(0, Relaxed);
        // Those of threads that were about to see the fork and step back.
        PASSES.iter().for_each(|passes| passes.0.store(0, Relaxed));
        GENERATION.fetch_add(1, Relaxed);
    }
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    // Threads that race each register, so that none takes a lock unwatched. The handlers can run twice.
    if !IS_WATCHING.load(Acquire) {
        // SAFETY: the handlers touch only atomics and a plain thread-local.
        #[cfg(unix)]
        unsafe {
            libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child))
        };
        IS_WATCHING.store(true, Release);
    }
}

/// Starts a thread. std takes a lock of its own as one starts and as it ends, so `fork` is held off at both times.
pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread_local!(static ENDING: Cell<Option<Pass>> = const { Cell::new(None) });
    let starting = Pass::new();
    thread::Builder::new().name(name.into()).spawn(move || {
        drop(starting);
        work();
        ENDING.set(Some(Pass::new()));
    })
}

/// A mutex for sections that are short and wait for nothing but other such locks. It is never poisoned.
#[derive(Default)]
pub(crate) struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        let pass = (!IS_INSIDE.get()).then(Pass::new);
        let guard = super::lock(&self.0);
        IS_INSIDE.set(true);
        Guard { guard, pass }
    }

    #[inline]
    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Nested ones are dropped innermost first.
pub(crate) struct Guard<'a, T> {
    guard: MutexGuard<'a, T>,
    /// Only the outermost has one.
    pass: Option<Pass>,
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.pass.is_some() {
            IS_INSIDE.set(false);
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}
