//! A forked child goes on, whatever the parent's threads were doing.

#![cfg(all(feature = "policy", target_os = "linux"))]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::{process, thread};

use tensorheap::policy::Manager;
use tensorheap::policy::dataset::{DatasetOptions, Eviction, PreloadState};
use tensorheap::tensor::Tensor;

fn returns_in_a_child(body: impl FnOnce()) -> bool {
    let mut status = -1;
    // SAFETY: the child runs `body` and exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(20);
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        libc::waitpid(child, &mut status, 0);
    }
    status == 0
}

fn work_that_the_parent_began_is_done_again() {
    let (parent, gate, manager) = (process::id(), Arc::new(Barrier::new(4)), Manager::new(100));
    let inside = gate.clone();
    let slow = move |id: u8| {
        if process::id() == parent && id != 1 {
            inside.wait();
            inside.wait();
        }
        Tensor::try_full(&[10], id)
    };
    let lazy = manager
        .lazy(1.0, {
            let slow = slow.clone();
            move || slow(7)
        })
        .unwrap();
    let options = DatasetOptions::new().budget(manager.budget().clone()).threads(1);
    let mut cache = Some(options.build_fn([0], move |&id| slow(id)));
    let preload = cache.as_ref().unwrap().preload();
    thread::scope(|scope| {
        scope.spawn(|| lazy.get().unwrap());
        let mut prefetch = cache.as_ref().unwrap().prefetch([1, 2]);
        prefetch.next();
        gate.wait();
        let went_on = returns_in_a_child(|| {
            assert!(matches!(preload.wait().state, PreloadState::Cancelled));
            assert_eq!((lazy.get().unwrap().sum(), prefetch.next().unwrap().1.unwrap().sum()), (70, 20));
            assert!(matches!(cache.as_ref().unwrap().preload().wait().state, PreloadState::Complete));
            // SAFETY: the child never returns to the owners.
            unsafe { (drop(std::ptr::read(&prefetch)), drop(std::ptr::read(&cache))) };
            assert_eq!(manager.stats().live_bytes, 10);
        });
        gate.wait();
        assert!(went_on);
    });
    cache.take();
}

fn no_lock_is_found_taken() {
    let (manager, is_done) = (Manager::new(2000), AtomicBool::new(false));
    let options =
        DatasetOptions::new().budget(manager.budget().clone()).eviction(Eviction::LeastRecentlyUsed);
    let cache = options.threads(2).build_fn(0..30, |&id: &u8| Tensor::try_full(&[100], id));
    let lazy = manager.lazy(1.0, || Tensor::<u8>::try_zeros(&[100])).unwrap();
    let work = || {
        let preload = cache.preload();
        assert!(
            cache.prefetch(0..8).window(2).all(|(id, sample)| sample.unwrap().sum() == 100 * u64::from(id))
        );
        // What the parent's threads held stays charged in the child, so some of this may be refused.
        _ = (lazy.get(), manager.pool().get::<u8>(&[700]), manager.budget().charge(900));
        _ = manager.checkpoints().compute("x", &[], 1.0, |_| Tensor::<u8>::try_zeros(&[100]));
        preload.wait();
        cache.clear();
    };
    thread::scope(|scope| {
        let started = Arc::new(Barrier::new(3));
        for started in [started.clone(), started.clone()] {
            let (is_done, work) = (&is_done, &work);
            scope.spawn(move || {
                started.wait();
                while !is_done.load(Relaxed) {
                    work();
                }
            });
        }
        started.wait();
        let went_on = (0..200).all(|_| returns_in_a_child(work));
        is_done.store(true, Relaxed);
        assert!(went_on);
    });
}

/// One test, since a thread that the harness starts or ends during a fork leaves std unable to start any in the child.
#[test]
fn a_child_reads_loads_prefetches_and_drops() {
    work_that_the_parent_began_is_done_again();
    no_lock_is_found_taken();
}
