//! The heap's lock.

use loom::cell::UnsafeCell;
use loom_tests::{futex, sync};
use sync::Arc;
use sync::atomic::AtomicU32;

#[path = "../../src/os/raw_lock.rs"]
mod raw_lock;

fn count_under_the_lock(threads: usize, rounds: usize) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        futex::set_up();
        let shared = Arc::new((AtomicU32::new(0), UnsafeCell::new(0)));
        let work = |shared: Arc<(AtomicU32, UnsafeCell<usize>)>| {
            move || {
                for _ in 0..rounds {
                    raw_lock::acquire(&shared.0);
                    // SAFETY: loom fails the test unless the lock makes it so.
                    shared.1.with_mut(|count| unsafe { *count += 1 });
                    raw_lock::release(&shared.0);
                }
            }
        };
        let others: Vec<_> = (1..threads).map(|_| loom::thread::spawn(work(shared.clone()))).collect();
        work(shared.clone())();
        others.into_iter().for_each(|thread| thread.join().unwrap());
        // SAFETY: the other threads have ended.
        assert_eq!(shared.1.with(|count| unsafe { *count }), threads * rounds);
    });
}

#[test]
fn the_lock_excludes_and_publishes() {
    count_under_the_lock(2, 2);
}

#[test]
fn no_sleeper_is_forgotten() {
    count_under_the_lock(3, 1);
}
