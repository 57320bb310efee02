//! The budget's ledger, under every interleaving.

use loom::thread;
use loom_tests::sync;
use std::sync::{Arc, Weak};

#[allow(dead_code)]
#[path = "../../src/arena/ledger.rs"]
mod ledger;
use ledger::{ALL_LEVELS, Ledger, Reclaim};

fn ledger(limit: usize, parent: Option<&Arc<Ledger>>) -> Arc<Ledger> {
    Arc::new(Ledger::new(limit, parent.cloned()))
}

/// Runs both at once.
fn race<T: 'static, U>(other: impl FnOnce() -> T + 'static, this: impl FnOnce() -> U) -> (T, U) {
    let other = thread::spawn(other);
    let this = this();
    (other.join().unwrap(), this)
}

fn charge(ledger: &Arc<Ledger>, bytes: usize) -> impl FnOnce() -> bool + use<> {
    let ledger = ledger.clone();
    move || ledger.charge_reclaiming(bytes, ALL_LEVELS).is_ok()
}

/// Like a pool, it takes what it gives up out under its lock, and frees it after.
struct Spare {
    ledger: Arc<Ledger>,
    bytes: sync::Mutex<usize>,
    /// Charged while it frees, and released again.
    working_bytes: usize,
}

fn spare(ledger: &Arc<Ledger>, bytes: usize, working_bytes: usize) -> Arc<Spare> {
    assert!(charge(ledger, bytes)());
    let spare = Arc::new(Spare { ledger: ledger.clone(), bytes: sync::Mutex::new(bytes), working_bytes });
    ledger.register(&(Arc::downgrade(&spare) as Weak<dyn Reclaim>));
    spare
}

impl Reclaim for Spare {
    fn name(&self) -> &str {
        "spare"
    }
    fn held_bytes(&self) -> usize {
        *sync::lock(&self.bytes)
    }
    fn reclaim(&self, _: usize) -> usize {
        let bytes = std::mem::take(&mut *sync::lock(&self.bytes));
        if bytes > 0 {
            let worked = self.working_bytes > 0 && self.ledger.charge(self.working_bytes, ALL_LEVELS).is_ok();
            self.ledger.release(bytes + if worked { self.working_bytes } else { 0 }, ALL_LEVELS);
        }
        bytes
    }
}

fn model(body: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(body);
}

#[test]
fn of_two_siblings_that_fit_only_alone_exactly_one_gets_in() {
    model(|| {
        let whole = ledger(10, None);
        let (left, right) = (ledger(10, Some(&whole)), ledger(10, Some(&whole)));
        let (first, second) = race(charge(&left, 6), charge(&right, 6));
        assert_ne!(first, second);
        assert_eq!(whole.live_and_peak(), (6, 6));
        assert_eq!(if first { right } else { left }.live_and_peak(), (0, 0));
    });
}

#[test]
fn a_charge_that_the_parent_refuses_never_crowds_out_one_that_fits() {
    model(|| {
        let whole = ledger(10, None);
        let part = ledger(8, Some(&whole));
        assert!(charge(&whole, 5)());
        assert_eq!(race(charge(&part, 6), charge(&part, 4)), (false, true));
        assert_eq!(part.live_and_peak(), (4, 4));
    });
}

#[test]
fn a_release_racing_a_charge_is_not_lost() {
    model(|| {
        let whole = ledger(10, None);
        assert!(charge(&whole, 4)());
        assert!(race(charge(&whole, 3), || whole.release(4, ALL_LEVELS)).0);
        assert!(matches!(whole.live_and_peak(), (3, 4 | 7)));
    });
}

#[test]
fn memory_that_another_thread_is_reclaiming_is_waited_for() {
    model(|| {
        let whole = ledger(10, None);
        let _spare = spare(&whole, 10, 0);
        assert_eq!(race(charge(&whole, 5), charge(&whole, 5)), (true, true));
        assert_eq!(whole.live_and_peak(), (10, 10));
    });
}

#[test]
fn a_reclaimer_that_allocates_does_not_deadlock() {
    model(|| {
        let whole = ledger(10, None);
        let part = ledger(10, Some(&whole));
        let _spare = spare(&part, 8, 2);
        let (first, second) = race(charge(&whole, 6), charge(&part, 6));
        assert_ne!(first, second);
        assert_eq!(whole.live(), 6);
    });
}
