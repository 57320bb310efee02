//! Threads that exit, come and go, or sit on memory.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Barrier, Mutex};
use std::thread;

use tensorheap::stats;

use super::isolation::{isolated, isolated_with};
use super::process::peak_resident;
use super::{blocks, touched};
use crate::block::Block;
use crate::{KIB, MIB};

static DESTRUCTORS_RUN: AtomicUsize = AtomicUsize::new(0);

/// Leaves blocks in the thread's cache, if it has one.
fn allocate_in_destructor() {
    drop([blocks(20, 100), blocks(4, 8 * KIB), blocks(1, 200 * KIB)]);
    DESTRUCTORS_RUN.fetch_add(1, Relaxed);
}

/// Runs 50 threads that std knows nothing of, one by one. Nothing of them may stay live.
fn exit_cleanly(destructors_each: usize, body: extern "C" fn(*mut c_void) -> *mut c_void) {
    let (live, run) = (stats().live_bytes, DESTRUCTORS_RUN.load(Relaxed));
    for _ in 0..50 {
        let mut thread = std::mem::MaybeUninit::uninit();
        // SAFETY: the handle is written before it is read, and `body` ignores its argument.
        unsafe {
            assert_eq!(libc::pthread_create(thread.as_mut_ptr(), ptr::null(), body, ptr::null_mut()), 0);
            libc::pthread_join(thread.assume_init(), ptr::null_mut());
        }
    }
    assert_eq!((stats().live_bytes, DESTRUCTORS_RUN.load(Relaxed)), (live, run + 50 * destructors_each));
}

fn arm_thread_local() {
    struct Allocates;
    impl Drop for Allocates {
        fn drop(&mut self) {
            allocate_in_destructor();
        }
    }
    thread_local!(static LOCAL: Allocates = const { Allocates });
    LOCAL.with(|_| {});
}

/// Its destructor runs in two rounds, and so both before and after the heap's, whichever key is the older.
fn arm_pthread_key() {
    static KEY: std::sync::LazyLock<libc::pthread_key_t> = std::sync::LazyLock::new(|| {
        let mut key = 0;
        // SAFETY: `key` is writable.
        assert_eq!(unsafe { libc::pthread_key_create(&mut key, Some(destructor)) }, 0);
        key
    });
    fn set_rounds(rounds: usize) {
        // SAFETY: the key exists, and its value is only a number.
        unsafe { libc::pthread_setspecific(*KEY, ptr::without_provenance(rounds)) };
    }
    extern "C" fn destructor(rounds: *mut c_void) {
        allocate_in_destructor();
        set_rounds(rounds.addr() - 1);
    }
    set_rounds(2);
}

#[test]
fn thread_exit_allows_allocation_in_every_kind_of_destructor() {
    extern "C" fn body<const ARMED_FIRST: bool>(_: *mut c_void) -> *mut c_void {
        if !ARMED_FIRST {
            drop(Block::new(100));
        }
        arm_thread_local();
        arm_pthread_key();
        drop(Block::new(100));
        ptr::null_mut()
    }
    isolated(|| {
        exit_cleanly(3, body::<true>);
        exit_cleanly(3, body::<false>);
    });
}

#[test]
fn thread_exit_is_noticed_when_a_destructor_makes_the_first_allocation() {
    extern "C" fn only_key(_: *mut c_void) -> *mut c_void {
        arm_pthread_key();
        ptr::null_mut()
    }
    extern "C" fn only_local(_: *mut c_void) -> *mut c_void {
        arm_thread_local();
        ptr::null_mut()
    }
    isolated(|| {
        exit_cleanly(2, only_key);
        exit_cleanly(1, only_local);
    });
}

#[test]
fn thread_churn_with_survivors_levels_off() {
    isolated(|| {
        let mut survivors = Vec::with_capacity(10_000);
        let mut churn = |count| {
            for _ in 0..count / 20 {
                let work = || [Block::new(64), Block::new(3000), Block::new(20 * KIB)].into_iter().next();
                survivors.extend([(); 20].map(|()| thread::spawn(work)).map(|thread| thread.join().unwrap()));
            }
            stats()
        };
        let (early, late) = (churn(1000), churn(9000));
        assert_eq!(late.mapped_bytes, early.mapped_bytes);
        assert!(
            late.peak_bytes < 8 * MIB && late.live_bytes < early.live_bytes + 9000 * 80,
            "{early:?}, {late:?}"
        );
    });
}

#[test]
fn stranding_spares_threads_that_take_turns() {
    for sizes in [[4 * KIB, 60 * KIB], [MIB, 16 * MIB]] {
        isolated_with(&[("SIZES", &format!("{sizes:?}"))], "", || {
            let (turn, together) = (&Mutex::new(()), &Barrier::new(32));
            thread::scope(|scope| {
                for size in sizes.repeat(16) {
                    scope.spawn(move || {
                        let ours = turn.lock().unwrap();
                        drop((0..64 * MIB / size).map(|_| touched(size)).collect::<Vec<_>>());
                        drop(ours);
                        together.wait();
                    });
                    // So that threads start, and make their first slabs, in the middle of a turn.
                    thread::sleep(std::time::Duration::from_millis(3));
                }
            });
            assert!(peak_resident() < 80 * MIB, "{}", peak_resident());
        });
    }
}

/// The live bytes that a thread adds by doing `work` and then sleeping, given blocks that it must free.
fn held_by_a_sleeper(make: fn() -> Vec<Block>, work: fn(Vec<Block>)) -> usize {
    let (before, given, step) = (stats().live_bytes, make(), Barrier::new(2));
    thread::scope(|scope| {
        scope.spawn(|| {
            work(given);
            step.wait();
            step.wait();
        });
        step.wait();
        let held = stats().live_bytes.saturating_sub(before);
        step.wait();
        held
    })
}

#[test]
fn stranding_is_bounded_in_a_thread_that_only_frees() {
    isolated(|| {
        let held =
            held_by_a_sleeper(|| (0..20_000).map(|index| Block::new(8 << (index % 11))).collect(), drop);
        assert!(held < 512 * KIB, "{held}");
    });
}

#[test]
fn stranding_is_bounded_in_a_thread_that_sleeps_with_a_full_cache() {
    isolated(|| {
        let swing_in_many_classes = |_| {
            for size in (1..=32).map(|step| step * step * 128) {
                (0..12).for_each(|_| drop(blocks((MIB / size).min(200), size)));
            }
        };
        let held = held_by_a_sleeper(Vec::new, swing_in_many_classes);
        assert!(held < 4 * MIB + 256 * KIB, "{held}");
    });
}
