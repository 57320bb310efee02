//! Calling the heap's background thread. A lost call shows as a deadlock.

use loom_tests::{futex, sync};
use sync::atomic::AtomicU32;
use sync::{Arc, Mutex};

#[path = "../../src/os/bell.rs"]
#[allow(dead_code)]
mod bell;

use bell::Bell;

const WORK: u32 = 2;

fn model(test: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(test);
}

/// An attended bell, and the work that waits.
fn hired() -> Arc<(Bell, Mutex<u32>)> {
    futex::set_up();
    let shared = Arc::new((Bell(AtomicU32::new(0)), Mutex::new(0)));
    assert!(shared.0.hire() && !shared.0.hire());
    shared
}

#[test]
fn no_call_is_slept_through() {
    model(|| {
        let shared = hired();
        let ringer = shared.clone();
        let ringer = loom::thread::spawn(move || {
            for _ in 0..2 {
                *ringer.1.lock().unwrap() += 1;
                assert!(ringer.0.ring(WORK));
            }
        });
        loop {
            shared.0.listen();
            if *shared.1.lock().unwrap() == 2 {
                break;
            }
            shared.0.wait(0, None);
        }
        ringer.join().unwrap();
    });
}

#[test]
fn a_ringer_knows_when_a_retiring_listener_has_missed_its_work() {
    model(|| {
        let shared = hired();
        let ringer = shared.clone();
        let ringer = loom::thread::spawn(move || {
            *ringer.1.lock().unwrap() += 1;
            ringer.0.ring(WORK)
        });
        let was_seen = loop {
            shared.0.listen();
            let was_seen = *shared.1.lock().unwrap() == 1;
            if shared.0.retire() {
                break was_seen;
            }
        };
        assert!(!ringer.join().unwrap() || was_seen);
    });
}
