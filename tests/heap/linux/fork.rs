//! Forking, as data loaders and Python's `multiprocessing` do.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use super::isolation::{isolated, isolated_with};
use super::process::{in_forked_child, resident, status};
use super::{eventually, set};
use crate::block::Block;
use crate::shelf::{Shelf, mixed_size};
use crate::{KIB, MIB};

/// Forks `count` times while other threads keep calling `busy`.
fn fork_beside(busy: impl Fn(&mut Rng) + Sync, count: usize, child: impl Fn()) {
    let (busy, done) = (&busy, &AtomicBool::new(false));
    thread::scope(|scope| {
        for mut rng in (0..3).map(Rng::with_seed) {
            scope.spawn(move || {
                while !done.load(Relaxed) {
                    busy(&mut rng);
                }
            });
        }
        let forks = std::panic::AssertUnwindSafe(|| (0..count).for_each(|_| in_forked_child(&child)));
        let outcome = std::panic::catch_unwind(forks);
        done.store(true, Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn fork_while_allocating_leaves_the_child_every_tier_and_the_inherited_blocks() {
    static SHELF: Shelf = Shelf::new();
    isolated(|| {
        set(|settings| settings.delay = Duration::from_millis(4));
        fork_beside(
            |rng| SHELF.churn(rng, 20, mixed_size),
            20,
            || {
                SHELF.churn(&mut Rng::with_seed(9), 100, mixed_size);
                SHELF.clear();
                assert!(Block::new(100).resize(5 * MIB));
                tensorheap::trim();
            },
        );
    });
}

#[test]
fn fork_while_every_lock_is_busy_does_not_deadlock() {
    let take_every_lock = || {
        drop([100, 100 * KIB, 200 * KIB].map(|size| std::hint::black_box(Vec::<u8>::with_capacity(size))));
        std::hint::black_box(tensorheap::stats());
    };
    isolated(|| fork_beside(|_| take_every_lock(), 60, take_every_lock));
}

#[test]
fn fork_while_the_background_thread_runs_leaves_a_child_that_gives_memory_back() {
    isolated(|| {
        set(|settings| settings.delay = Duration::MAX);
        let inherited = Block::new(32 * MIB);
        drop(Block::new(32 * MIB));
        assert_eq!(status("Threads:"), 3);
        in_forked_child(|| {
            assert!(resident() < 40 * MIB, "the inherited cache has gone");
            drop((inherited, Block::new(MIB)));
            assert!(resident() < 8 * MIB && status("Threads:") == 1, "it could `unshare` now");
            set(|settings| settings.delay = Duration::from_millis(20));
            drop(Block::new(32 * MIB));
            eventually(|| resident() < 8 * MIB && status("Threads:") == 1);
        });
    });
}

#[test]
fn a_program_with_one_thread_forks_with_one_and_keeps_no_cache_unwatched() {
    isolated(|| {
        in_forked_child(|| {
            drop(Block::new(64 * MIB));
            let _held = Block::new(32 * MIB);
            assert_eq!(status("Threads:"), 2);
            in_forked_child(|| {});
            assert!(status("Threads:") == 1 && resident() < 44 * MIB);
            let _more = Block::new(32 * MIB);
            assert_eq!(status("Threads:"), 2);
        });
    });
}

#[test]
fn fork_handlers_of_the_program_may_allocate() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn allocate() {
        drop([Block::new(50 * KIB), Block::new(MIB)]);
        CALLS.fetch_add(1, Relaxed);
    }
    isolated(|| {
        // SAFETY: the handler can be called at any time.
        unsafe { libc::pthread_atfork(Some(allocate), Some(allocate), Some(allocate)) };
        in_forked_child(|| assert_eq!(CALLS.load(Relaxed), 2));
        assert_eq!(CALLS.load(Relaxed), 2);
    });
}

#[test]
fn fork_handlers_that_are_older_than_the_heaps_may_allocate() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn allocate() {
        if std::env::var_os("EARLY_HANDLERS").is_some() {
            drop([Block::new(100), Block::new(50 * KIB), Block::new(3 * MIB)]);
            CALLS.fetch_add(1, Relaxed);
        }
    }
    extern "C" fn register() {
        // SAFETY: the handler can be called at any time.
        unsafe { libc::pthread_atfork(Some(allocate), Some(allocate), Some(allocate)) };
    }
    #[used]
    #[unsafe(link_section = ".init_array.00100")]
    static EARLY: extern "C" fn() = register;

    isolated_with(&[("EARLY_HANDLERS", "1")], "", || {
        in_forked_child(|| assert_eq!(CALLS.load(Relaxed), 2));
        assert_eq!(CALLS.load(Relaxed), 2);
    });
}

#[test]
fn the_background_thread_does_not_keep_a_process_alive() {
    extern "C" fn fork_and_exit(_: *mut c_void) -> *mut c_void {
        // SAFETY: as `in_forked_child`. The child ends when this thread does, and the heap's has.
        unsafe {
            let (child, mut status) = (libc::fork(), 1);
            if child == 0 {
                std::mem::forget(Block::new(32 * MIB));
                return ptr::null_mut();
            }
            libc::waitpid(child, &mut status, 0);
            ptr::without_provenance_mut(status as usize)
        }
    }
    isolated(|| {
        let (mut thread, mut status) = (std::mem::MaybeUninit::uninit(), ptr::dangling_mut());
        // SAFETY: the handle is written before it is read.
        unsafe {
            libc::pthread_create(thread.as_mut_ptr(), ptr::null(), fork_and_exit, ptr::null_mut());
            libc::pthread_join(thread.assume_init(), &mut status);
        }
        assert!(status.is_null());
    });
}
