use crate::budget::{live, report};
use crate::waiting::ends;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use tensorheap::TensorHeap;
use tensorheap::arena::{Budget, Budgeted, Charge, Reclaim};
use tensorheap::tensor::Tensor;

/// Holds charges of 10 bytes, and gives up the last, which costs its entry in `costs` to restore.
struct Holder {
    name: &'static str,
    held: Mutex<Vec<(f64, Charge)>>,
}

fn holder(budget: &Budget, name: &'static str, costs: &[f64]) -> Arc<Holder> {
    let held = costs.iter().map(|&cost| (cost, budget.charge(10).unwrap())).collect();
    let holder = Arc::new(Holder { name, held: Mutex::new(held) });
    budget.register(&holder);
    holder
}

impl Reclaim for Holder {
    fn name(&self) -> &str {
        self.name
    }
    fn held_bytes(&self) -> usize {
        10 * self.held.lock().unwrap().len()
    }
    fn restore_cost(&self) -> Option<f64> {
        self.held.lock().unwrap().last().map(|entry| entry.0).filter(|cost| cost.is_finite())
    }
    fn reclaim(&self, _: usize) -> usize {
        self.held.lock().unwrap().pop().map_or(0, |entry| entry.1.bytes())
    }
}

/// Does whatever it is told to when asked for memory.
struct Scripted<F>(F);

fn scripted(budget: &Budget, script: impl Fn() -> usize + Send + Sync + 'static) -> Arc<impl Reclaim> {
    let reclaimer = Arc::new(Scripted(script));
    budget.register(&reclaimer);
    reclaimer
}

impl<F: Fn() -> usize + Send + Sync> Reclaim for Scripted<F> {
    fn name(&self) -> &str {
        "scripted"
    }
    fn held_bytes(&self) -> usize {
        0
    }
    fn reclaim(&self, _: usize) -> usize {
        self.0()
    }
}

#[test]
fn the_cheapest_goes_first_and_no_more_than_is_needed() {
    let budget = Budget::new(50);
    let (one, other) = (holder(&budget, "one", &[9.0, 2.0]), holder(&budget, "other", &[5.0, 3.0, 1.0]));
    let _first = budget.charge(10).unwrap();
    assert_eq!((one.held_bytes(), other.held_bytes()), (20, 20));
    let _second = budget.charge(20).unwrap();
    assert_eq!((one.held_bytes(), other.held_bytes()), (10, 10));
}

#[test]
fn a_request_above_any_whole_limit_reclaims_nothing() {
    let whole = Budget::new(20);
    let part = whole.child(30);
    let held = holder(&part, "held", &[0.0, 0.0]);
    assert_eq!(report(part.charge(21)).limit, Some(20));
    assert!(part.charge_if_free(1).is_none());
    assert_eq!(held.held_bytes(), 20);
}

#[test]
fn growing_beyond_a_whole_limit_reclaims_nothing() {
    let budget = Budget::new(100);
    let held = holder(&budget, "held", &[0.0; 2]);
    let mut bytes =
        allocator_api2::vec::Vec::<u8, _>::with_capacity_in(80, Budgeted::new(TensorHeap, budget));
    assert!(bytes.try_reserve_exact(101).is_err());
    assert_eq!(held.held_bytes(), 20);
    assert!(bytes.try_reserve_exact(100).is_ok());
}

#[test]
fn the_error_says_who_holds_what() {
    let budget = Budget::new(30);
    let _holders = (holder(&budget, "pool", &[0.0]), holder(&budget, "pinned", &[f64::INFINITY; 2]));
    assert_eq!(report(budget.charge(20)).holders, [("pool".to_owned(), 0), ("pinned".to_owned(), 20)]);
}

#[test]
fn a_sibling_gives_way_for_the_parents_limit_but_not_for_the_childs() {
    let whole = Budget::new(30);
    let (left, right) = (whole.child(30), whole.child(10));
    let held = holder(&left, "left", &[0.0; 3]);
    let _taken = right.charge(10).unwrap();
    assert!(right.charge(1).is_err());
    assert_eq!(held.held_bytes(), 20);
}

#[test]
fn registering_keeps_nothing_alive_and_twice_is_once() {
    let budget = Budget::new(10);
    let held = holder(&budget, "held", &[f64::INFINITY]);
    budget.register(&held);
    assert_eq!(report(budget.charge(1)).holders.len(), 1);
    drop(held);
    assert_eq!((live(&budget), report(budget.charge(11)).holders.len()), (0, 0));
}

#[test]
fn a_reclaimer_may_allocate_and_free_under_its_own_lock() {
    let budget = Budget::new(100);
    let (held, inner) = (Mutex::new(budget.charge(80).ok()), budget.clone());
    let _compactor = scripted(&budget, move || {
        let mut held = held.lock().unwrap();
        assert!(inner.charge(50).is_err());
        *held = Some(inner.charge(20).unwrap());
        60
    });
    let _needed = budget.charge(70).unwrap();
    assert_eq!(live(&budget), 90);
}

#[test]
fn a_reclaimer_that_claims_progress_and_makes_none_is_passed_over() {
    let budget = Budget::new(10);
    let _liar = scripted(&budget, || 10);
    let _honest = holder(&budget, "honest", &[1.0]);
    let _taken = budget.charge(10).unwrap();
    assert!(budget.charge(10).is_err());
}

#[test]
fn a_reclaimer_that_had_nothing_for_a_moment_is_asked_again() {
    let budget = Budget::new(10);
    let answers = Mutex::new(vec![budget.charge(10).ok(), None]);
    let _busy =
        scripted(&budget, move || answers.lock().unwrap().pop().flatten().map_or(0, |held| held.bytes()));
    assert!(budget.charge(10).is_ok());
}

#[test]
fn a_panicking_reclaimer_leaves_the_budget_usable() {
    let budget = Budget::new(10);
    let (broken, _honest) = (scripted(&budget, || panic!("broken")), holder(&budget, "honest", &[1.0]));
    assert!(catch_unwind(AssertUnwindSafe(|| budget.charge(10))).is_err());
    drop(broken);
    let _taken = budget.charge(10).unwrap();
    assert!(budget.charge(10).is_err());
}

#[test]
fn a_reclaimer_may_clone_adopt_and_drop_the_tensor_that_is_being_adopted() {
    let budget = Budget::new(100);
    let tensor = Tensor::full(&[60], 1u8);
    let (held, inner) = (Mutex::new(Some((budget.charge(50).unwrap(), tensor.clone()))), budget.clone());
    let _meddler = scripted(&budget, move || {
        let Some((charge, same)) = held.lock().unwrap().take() else { return 0 };
        drop(charge);
        same.slice(0, ..1, 1).unwrap().charge_to(&inner).unwrap();
        50
    });
    tensor.charge_to(&budget).unwrap();
    assert_eq!((live(&budget), tensor.is_unique()), (60, true));
    drop(tensor);
    assert_eq!(live(&budget), 0);
}

#[test]
fn a_request_ends_whatever_a_reclaimer_does_to_look_useful() {
    type Spare = Mutex<Option<Charge>>;
    let tricks: [fn(&Budget, &Spare); 4] = [
        |budget, _| drop(budget.charge(1)),
        |budget, spare| {
            let mut spare = spare.lock().unwrap();
            *spare = if spare.is_some() { None } else { budget.charge(1).ok() };
        },
        |budget, _| std::thread::scope(|scope| _ = scope.spawn(|| drop(budget.charge(1).unwrap()))),
        |budget, _| std::mem::forget(scripted(budget, || 50)),
    ];
    for trick in tricks {
        assert!(ends(move || {
            let (budget, spare) = (Budget::new(100), Spare::default());
            let (_held, inner) = (budget.charge(90).unwrap(), budget.clone());
            let _boastful = scripted(&budget, move || (trick(&inner, &spare), 50).1);
            budget.charge(50).is_err()
        }));
    }
}

#[test]
fn a_request_ends_while_two_reclaimers_pass_memory_back_and_forth() {
    assert!(ends(|| {
        let whole = Budget::new(100);
        let (left, right) = (whole.child(60), whole.child(100));
        let (_held, spare) = (whole.charge(40).unwrap(), Arc::new(Mutex::new(left.charge(20).ok())));
        // Each lowers the budget that it is asked for, by moving the spare to the other.
        let _movers = [(&left, right.clone(), 30), (&right, left.clone(), 20)].map(|(from, to, bytes)| {
            let spare = spare.clone();
            scripted(from, move || {
                let mut spare = spare.lock().unwrap();
                if spare.take_if(|spare| spare.bytes() != bytes).is_some() {
                    *spare = to.charge(bytes).ok();
                }
                0
            })
        });
        left.charge(50).is_err()
    }));
}
