//! A lazy value's slot, in every interleaving.

use loom::sync::Arc;
use loom::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use loom::thread;
use loom_tests::sync;

#[path = "../../src/policy/lazy/slot.rs"]
mod slot;

use slot::{Entry, Slot, Waits};

struct World {
    slots: [Slot<usize>; 2],
    waits: Waits,
    counter: AtomicUsize,
}

#[derive(Debug, PartialEq)]
enum Failure {
    Recipe,
    Cycle,
}

type Got = Result<usize, Failure>;

impl World {
    fn get(&self, slot: usize, thread: usize, recipe: impl FnOnce() -> Got) -> Got {
        match self.slots[slot].enter(thread, &self.waits, |&value| value) {
            Entry::Ready(value) => Ok(value),
            Entry::Turn(turn) => recipe().inspect(|&value| turn.finish(value)),
            Entry::Cycle => Err(Failure::Cycle),
        }
    }
}

/// Runs `body` on threads 0 and 1, and `check` on their results.
fn race<U: 'static>(body: fn(&World, usize) -> U, check: fn(&World, [U; 2])) {
    loom::model(move || {
        let slots = [Slot::new(), Slot::new()];
        let world = Arc::new(World { slots, waits: Waits::default(), counter: AtomicUsize::new(0) });
        let theirs = world.clone();
        let other = thread::spawn(move || body(&theirs, 1));
        check(&world, [body(&world, 0), other.join().unwrap()]);
        assert!(sync::lock(&world.waits).is_empty());
    });
}

#[test]
fn two_askers_share_one_computation() {
    race(
        |world, thread| world.get(0, thread, || Ok(world.counter.fetch_add(1, SeqCst))),
        |_, got| assert_eq!(got, [Ok(0), Ok(0)]),
    );
}

#[test]
fn a_waiter_takes_over_after_a_failure() {
    race(
        |world, thread| {
            world.get(0, thread, || {
                if world.counter.fetch_add(1, SeqCst) == 0 { Err(Failure::Recipe) } else { Ok(7) }
            })
        },
        |_, got| assert!(got.contains(&Ok(7)) && got.contains(&Err(Failure::Recipe))),
    );
}

#[test]
fn values_that_need_each_other_fail_instead_of_deadlocking() {
    fn chase(world: &World, slot: usize, thread: usize) -> Got {
        world.get(slot, thread, || chase(world, 1 - slot, thread))
    }
    race(
        |world, thread| chase(world, thread, thread),
        |_, got| assert_eq!(got, [Err(Failure::Cycle), Err(Failure::Cycle)]),
    );
}

#[test]
fn a_shared_dependency_is_no_cycle() {
    race(
        |world, thread| match thread {
            0 => world.get(0, 0, || world.get(1, 0, || Ok(7))),
            _ => world.get(1, 1, || Ok(7)).and_then(|_| world.get(0, 1, || Ok(7))),
        },
        |_, got| assert_eq!(got, [Ok(7), Ok(7)]),
    );
}

#[test]
fn a_value_from_before_a_clear_is_never_kept() {
    race(
        |world, thread| match thread {
            0 => world.get(0, 0, || Ok(world.counter.load(SeqCst))).ok(),
            _ => {
                world.counter.store(1, SeqCst);
                world.slots[0].clear()
            }
        },
        |world, _| assert_ne!(world.slots[0].peek(|&value| value), Some(0)),
    );
}

#[test]
fn reclaiming_does_not_disturb_a_computation() {
    race(
        |world, thread| match thread {
            0 => world.get(0, 0, || Ok(7)).ok(),
            _ => world.slots[0].take_if(|_| true),
        },
        |world, [got, taken]| {
            assert_eq!(got, Some(7));
            assert_eq!(taken.xor(world.slots[0].peek(|&value| value)), Some(7));
        },
    );
}
