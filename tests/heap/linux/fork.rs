//! Forking, as data loaders and Python's `multiprocessing` do.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use super::isolation::isolated;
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
            set(|settings| settings.delay = Duration::from_millis(20));
            drop(inherited);
            eventually(|| resident() < 8 * MIB && status("Threads:") == 1);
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
