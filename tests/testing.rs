//! `tensorheap::testing`. These tests run in parallel on purpose.

#![cfg(feature = "testing")]

use std::alloc::System;
use std::collections::TryReserveError;
use std::hint::black_box;
use std::panic::{UnwindSafe, catch_unwind};
use std::sync::{Barrier, Mutex, OnceLock};
use std::thread;

use tensorheap::TensorHeap;
use tensorheap::allocator_api2::vec::Vec as VecIn;
use tensorheap::testing::{Meter, Usage, assert_no_allocation, fail_each, fail_nth, measure};

#[global_allocator]
static HEAP: Meter<System> = Meter::new(System);

fn block(bytes: usize) -> Vec<u8> {
    black_box(Vec::with_capacity(bytes))
}

fn try_block(bytes: usize) -> Result<Vec<u8>, TryReserveError> {
    let mut block = Vec::new();
    block.try_reserve_exact(bytes)?;
    Ok(black_box(block))
}

/// Bytes and blocks: live, at the peak, and in total.
fn figures(usage: Usage) -> [(usize, usize); 3] {
    let total = (usage.total_bytes as usize, usage.total_blocks as usize);
    [(usage.live_bytes, usage.live_blocks), (usage.peak_bytes, usage.peak_blocks), total]
}

fn panic_of<T>(work: impl FnOnce() -> T + UnwindSafe) -> String {
    *catch_unwind(|| drop(work())).unwrap_err().downcast().unwrap()
}

#[test]
fn a_scope_counts_its_own_blocks_and_not_those_from_before() {
    let (freed, mut resized) = (block(5000), block(7));
    let (_kept, usage) = measure(|| {
        drop(freed);
        drop([block(100), block(20)]);
        assert!(resized.try_reserve_exact(isize::MAX as usize).is_err());
        resized.reserve_exact(30);
        let mut kept = block(3);
        assert!(kept.try_reserve_exact(isize::MAX as usize).is_err());
        kept
    });
    assert_eq!(figures(usage), [(33, 2), (120, 2), (153, 4)]);
}

#[test]
fn blocks_straight_from_the_heap_count_and_fail_as_tensors_are_made() {
    let work = || {
        let mut values = VecIn::<u8, _>::new_in(TensorHeap);
        values.try_reserve_exact(10).ok()?;
        values.try_reserve_exact(1000).ok()?;
        values.push(1);
        Some(values)
    };
    assert_eq!(figures(measure(work).1), [(1000, 1), (1000, 1), (1010, 2)]);
    assert_eq!(fail_each(work), 2);
}

#[test]
fn an_outer_scope_includes_the_inner_and_inherits_its_blocks() {
    let (inner, outer) = measure(|| {
        let first = block(100);
        let (second, inner) = measure(|| (drop(first), block(10)));
        drop(second);
        inner
    });
    assert_eq!([inner, outer].map(figures), [[(10, 1); 3], [(0, 0), (100, 1), (110, 2)]]);
}

#[test]
fn other_threads_frees_count_and_their_allocations_do_not() {
    let (turn, letter) = (Barrier::new(2), Mutex::new(Vec::new()));
    thread::scope(|threads| {
        threads.spawn(|| {
            for _ in 0..2 {
                turn.wait();
                *letter.lock().unwrap() = block(5000);
                turn.wait();
            }
        });
        // Some platforms' locks allocate when they are first used.
        turn.wait();
        turn.wait();
        let (_, usage) = fail_nth(1, || {
            *letter.lock().unwrap() = block(100);
            turn.wait();
            turn.wait();
        });
        assert_eq!((figures(usage), usage.has_failed), ([(0, 0), (100, 1), (100, 1)], false));
    });
}

#[test]
fn scopes_on_many_threads_stay_exact() {
    thread::scope(|threads| {
        for size in 1..=4 {
            threads.spawn(move || {
                for _ in 0..500 {
                    let (_, usage) = measure(|| [(); 3].map(|()| block(size)).into_iter().next());
                    assert_eq!(figures(usage), [(size, 1), (3 * size, 3), (3 * size, 3)]);
                }
            });
        }
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_forked_child_allocates_and_measures_whatever_other_threads_were_doing() {
    let fork = || {
        let mut status = 1;
        // SAFETY: the child only allocates, and never returns.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(10);
                libc::_exit((figures(measure(|| block(5)).1) != [(5, 1); 3]).into());
            }
            libc::waitpid(child, &mut status, 0);
        }
        status
    };
    let forker = thread::spawn(move || (0..100).all(|_| fork() == 0));
    while !forker.is_finished() {
        measure(|| block(1));
    }
    assert!(forker.join().unwrap());
}

#[test]
fn a_step_that_allocates_is_told_how_much() {
    let spare = block(10);
    assert_no_allocation(|| drop(spare));
    let message = panic_of(|| assert_no_allocation(|| drop(block(24))));
    assert_eq!(message, "expected no allocation, but there were 1, of 24 bytes");
}

#[test]
fn only_the_nth_allocation_fails() {
    for n in 0..4 {
        let (failed, usage) = fail_nth(n, || [(); 3].map(|()| try_block(8).is_err()));
        assert_eq!((failed, usage.has_failed), ([0, 1, 2].map(|index| index == n), n < 3));
    }
}

#[test]
fn a_panic_passes_through_a_failing_scope_and_closes_it() {
    let n = black_box(7);
    assert_eq!(panic_of(|| fail_nth(0, || panic!("number {n}"))), "number 7");
    assert!(try_block(8).is_ok());
}

#[test]
fn a_leak_is_found_with_the_failure_that_causes_it_and_a_lazy_static_is_none() {
    static TABLE: OnceLock<Vec<u8>> = OnceLock::new();
    let sound = || (TABLE.get_or_init(|| block(9)), try_block(1).and_then(|_first| try_block(2)));
    assert_eq!(fail_each(sound), 2);
    let leaky = || {
        let first = std::mem::ManuallyDrop::new(try_block(16)?);
        try_block(2).map(|_| std::mem::ManuallyDrop::into_inner(first))
    };
    assert_eq!(panic_of(|| fail_each(leaky)), "16 bytes in 1 blocks leaked when allocation 1 failed");
    let careless = || try_block(5).map(std::mem::forget);
    assert_eq!(panic_of(|| fail_each(careless)), "5 bytes in 1 blocks leaked when no allocation failed");
}
