use crate::strict::Strict;
use std::ptr::NonNull;
use tensorheap::allocator_api2::alloc::{AllocError, Allocator, Global, Layout};
use tensorheap::allocator_api2::vec::Vec;
use tensorheap::arena::{Aligned, Budget, Budgeted};
use tensorheap::tensor::Tensor;
use tensorheap::{Error, OutOfMemory};

pub fn live(budget: &Budget) -> usize {
    budget.stats().live_bytes
}

pub fn report<T>(outcome: tensorheap::Result<T>) -> OutOfMemory {
    match outcome.err() {
        Some(Error::OutOfMemory(report)) => report,
        other => panic!("expected exhausted memory, found {other:?}"),
    }
}

#[test]
fn follows_a_vector_to_the_byte() {
    let budget = Budget::new(1000);
    let mut values = Vec::<u32, _>::with_capacity_in(10, Budgeted::new(Strict::default(), budget.clone()));
    values.extend([1, 2, 3]);
    values.reserve_exact(247);
    assert_eq!(live(&budget), 1000);
    assert!(values.try_reserve_exact(248).is_err());
    values.shrink_to_fit();
    assert_eq!((live(&budget), &values[..]), (12, &[1, 2, 3][..]));
    drop(values);
    assert_eq!((live(&budget), budget.stats().peak_bytes), (0, 1000));
}

#[test]
fn a_hash_map_cannot_free_more_than_was_charged() {
    let budget = Budget::unlimited();
    let _ballast = budget.charge(1000);
    let mut map = hashbrown::HashMap::new_in(Budgeted::new(Strict::default(), budget.clone()));
    for key in 0..200u8 {
        map.insert(key, ());
        assert_eq!(live(&budget), 1000 + map.allocation_size());
    }
    drop(map);
    assert_eq!(live(&budget), 1000);
}

#[test]
fn the_allocators_own_failure_is_refunded() {
    let (strict, budget) = (Strict::default(), Budget::new(1000));
    let mut values = Vec::<u8, _>::with_capacity_in(10, Budgeted::new(strict.clone(), budget.clone()));
    strict.exhaust(true);
    assert!(values.try_reserve(100).is_err());
    assert_eq!(live(&budget), 10);
}

#[test]
fn a_parents_refusal_leaves_no_trace_in_the_child() {
    let parent = Budget::new(100);
    let (child, _held) = (parent.child(90), parent.charge(60));
    let refusal = report(child.charge(50));
    assert_eq!((refusal.requested, refusal.live, refusal.limit), (50, Some(60), Some(100)));
    assert_eq!(child.stats().peak_bytes, 0);
    let _fits = child.charge(40).unwrap();
    assert_eq!((live(&child), live(&parent)), (40, 100));
}

#[test]
fn huge_charges_do_not_wrap() {
    let budget = Budget::unlimited();
    let _held = budget.charge(2);
    assert!(budget.charge(usize::MAX - 1).is_err());
    assert!(Budget::new(0).charge(0).is_ok());
}

#[test]
fn threads_get_exactly_the_limit_between_them() {
    let whole = Budget::new(1000);
    let grab = || {
        let part = whole.child(400);
        std::iter::from_fn(|| part.charge(1).ok()).collect::<std::vec::Vec<_>>()
    };
    let held =
        std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(grab)).map(|thread| thread.join().unwrap()));
    assert_eq!(held.iter().flatten().count(), 1000);
    drop(held);
    assert_eq!((live(&whole), whole.stats().peak_bytes), (0, 1000));
}

#[test]
fn a_tensor_and_its_views_fit_a_budget_of_exactly_its_bytes() {
    let budget = Budget::new(4096);
    let memory = Aligned::new(Budgeted::new(Strict::default(), budget.clone()));
    let tensor = Tensor::<f32, _>::zeros_in(&[32, 32], &memory);
    let row = tensor.transpose(0, 1).unwrap().select(0, 1).unwrap();
    row.charge_to(&budget).unwrap();
    drop(tensor);
    let refusal = report(row.to_contiguous());
    assert_eq!((refusal.requested, refusal.live, refusal.limit), (128, Some(4096), Some(4096)));
    drop(row);
    assert_eq!(live(&budget), 0);
}

#[test]
fn adopted_storage_counts_once_at_every_level_until_it_is_freed() {
    let whole = Budget::new(400);
    let [left, right] = [(); 2].map(|()| whole.child(400));
    let tensor = Tensor::<f32>::zeros(&[100]);
    let view = tensor.slice(0, ..1, 1).unwrap();
    assert!(!view.is_charged_to(&whole));
    for budget in [&left, &right, &whole, &left] {
        tensor.charge_to(budget).unwrap();
        assert!(view.is_charged_to(budget));
    }
    drop(tensor);
    assert_eq!([&left, &right, &whole].map(live), [400; 3]);
    drop(view);
    assert_eq!([&left, &right, &whole].map(live), [0; 3]);
}

#[test]
fn a_child_adopts_what_its_parent_allocated_without_charging_it_again() {
    let whole = Budget::new(400);
    let part = whole.child(400);
    let tensor = Tensor::<f32, _>::zeros_in(&[100], Budgeted::new(Strict::default(), whole.clone()));
    assert!(!tensor.is_charged_to(&part));
    tensor.charge_to(&part).unwrap();
    assert_eq!((live(&part), live(&whole)), (400, 400));
    let values = tensor.into_vec().unwrap();
    assert_eq!((live(&part), live(&whole), values.len()), (0, 400, 100));
}

#[test]
fn racing_adoptions_leave_one_charge() {
    for _ in 0..200 {
        let (budget, tensor) = (Budget::unlimited(), Tensor::<u8>::zeros(&[10]));
        std::thread::scope(|scope| _ = [(); 2].map(|()| scope.spawn(|| tensor.charge_to(&budget).unwrap())));
        assert_eq!(live(&budget), 10);
    }
}

/// Serves requests below a size by itself, and grows by copying.
struct Router<A>(usize, A);

// SAFETY: a block goes back to where its size sent it.
unsafe impl<A: Allocator> Allocator for Router<A> {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        if layout.size() < self.0 { Global.allocate(layout) } else { self.1.allocate(layout) }
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe {
            if layout.size() < self.0 {
                Global.deallocate(block, layout)
            } else {
                self.1.deallocate(block, layout)
            }
        }
    }
}

#[test]
fn storage_counts_once_whatever_allocator_stands_between() {
    for threshold in [1, 500, 5000] {
        let budget = Budget::new(1000);
        let tensor =
            Tensor::<u8, _>::zeros_in(&[1000], Router(threshold, Budgeted::new(Global, budget.clone())));
        assert_eq!(tensor.is_charged_to(&budget), threshold <= 1000);
        tensor.charge_to(&budget).unwrap();
        assert_eq!(live(&budget), 1000);
    }
    let budget = Budget::new(1000);
    let values = Vec::<u8, _>::with_capacity_in(1000, Router(1, Budgeted::new(Global, budget.clone())));
    Tensor::from_vec(&[0], values).unwrap().charge_to(&budget).unwrap();
}

#[test]
fn adaptors_that_stand_on_each_other_count_once_in_what_they_share() {
    let whole = Budget::new(1000);
    let [left, right] = [(); 2].map(|()| whole.child(2000));
    let memory = Budgeted::new(Router(1, Budgeted::new(Strict::default(), left.clone())), right.clone());
    let mut values = Vec::<u8, _>::with_capacity_in(300, &memory);
    values.reserve_exact(1000);
    assert_eq!([&left, &right, &whole].map(live), [1000; 3]);
    values.shrink_to(200);
    let tensor = Tensor::<u8, _>::zeros_in(&[800], &memory);
    assert!(
        [&left, &right, &whole].iter().all(|budget| tensor.is_charged_to(budget) && live(budget) == 1000)
    );
    drop((values, tensor));
    assert_eq!([&left, &right, &whole].map(live), [0; 3]);
}
