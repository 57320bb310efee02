//! Under a budget that others share.

use std::sync::{Arc, Mutex};

use tensorheap::TensorHeap;
use tensorheap::arena::{Budget, Budgeted, Charge, Reclaim};
use tensorheap::policy::Manager;
use tensorheap::policy::dataset::{DatasetOptions, Eviction, PreloadState};
use tensorheap::tensor::Tensor;

use crate::support::*;

fn under(budget: &Budget) -> DatasetOptions {
    DatasetOptions::new().name("stars").budget(budget.clone())
}

#[test]
fn it_fills_the_free_room_and_hits_that_share() {
    let budget = Budget::new(40 * KIB);
    let _weights = budget.charge(15 * KIB).unwrap();
    let cache = under(&budget).build_fn(0..100, load);
    assert!(matches!(cache.preload().wait().state, PreloadState::Full));
    (0..3).for_each(|epoch| read(&cache, shuffled(100, epoch)));
    assert_eq!((cache.stats().hits, budget.stats().live_bytes), (3 * 25, 40 * KIB));
    cache.clear();
    assert_eq!(budget.stats().live_bytes, 15 * KIB);
}

#[test]
fn it_gives_back_no_more_than_is_needed_and_refills() {
    for (eviction, left) in [(Eviction::Never, 0..7), (Eviction::LeastRecentlyUsed, 3..10)] {
        let budget = Budget::new(10 * KIB);
        let cache = under(&budget).eviction(eviction).build_fn([], load);
        read(&cache, 0..10);
        let activations = budget.charge(2 * KIB + 1).unwrap();
        assert!(kept(&cache).into_iter().eq(left));
        drop(activations);
        read(&cache, 20..30);
        assert_eq!(cache.stats().samples, 10);
    }
}

#[test]
fn under_a_manager_samples_go_after_idle_storage_and_before_checkpoints() {
    let manager = Manager::new(10 * KIB);
    let zeros = |kib: usize| manager.pool().zeros::<u8>(&[kib * KIB]).unwrap();
    manager.checkpoints().store("activations", zeros(4), 1.0).unwrap();
    drop(zeros(2));
    let cache = under(manager.budget()).build_fn(0..100, load);
    cache.preload().wait();
    assert_eq!(cache.stats().samples, 4);
    let _in_place_of_idle_storage = manager.budget().charge(2 * KIB).unwrap();
    assert_eq!(cache.stats().samples, 4);
    let _in_place_of_samples = zeros(4);
    assert_eq!((cache.stats().samples, manager.stats().peak_bytes), (0, 10 * KIB));
    assert!(manager.checkpoints().get::<u8>("activations").is_ok());
}

#[test]
fn samples_in_use_stay_and_the_error_names_their_holder() {
    let budget = Budget::new(10 * KIB);
    let cache = under(&budget).build_fn([], load);
    read(&cache, 0..10);
    let _batch = [4, 9].map(|id| cache.get(&id).unwrap());
    assert!(budget.charge(9 * KIB).unwrap_err().to_string().ends_with("stars holds 2048"));
    assert_eq!(kept(&cache), [4, 9]);
}

#[test]
fn a_sample_whose_storage_is_shared_frees_nothing_so_the_next_goes_too() {
    let budget = Budget::new(3 * KIB);
    let cache = under(&budget).build_fn([], load);
    read(&cache, 0..3);
    let view = cache.get(&2).unwrap().slice(0, 0..1, 1).unwrap();
    let _needed = budget.charge(KIB).unwrap();
    assert_eq!((kept(&cache), budget.free_bytes()), (vec![0], 0));
    drop(view);
    assert_eq!(budget.free_bytes(), KIB);
}

#[test]
fn recency_makes_room_at_its_own_cost_and_only_where_that_helps() {
    let budget = Budget::new(10 * KIB);
    let bystander = under(&budget).build_fn([], load);
    read(&bystander, 0..6);
    let cache = under(&budget).eviction(Eviction::LeastRecentlyUsed).build_fn([], |&id: &usize| {
        Tensor::try_full(&[if id == 99 { 5 * KIB / 4 } else { KIB / 4 }], id as u32)
    });
    read(&cache, (0..20).chain([99]));
    assert_eq!((kept(&cache), bystander.stats().samples), (vec![16, 17, 18, 19], 6));
}

#[test]
fn recency_makes_room_for_a_sample_of_which_only_a_part_fits() {
    let budget = Budget::new(3 * KIB);
    let cache = under(&budget)
        .eviction(Eviction::LeastRecentlyUsed)
        .build_fn([], |&kib: &usize| Ok((Tensor::<u8>::try_zeros(&[kib * KIB])?, load(&0)?)));
    [0, 2].iter().for_each(|kib| drop(cache.get(kib).unwrap()));
    assert!(cache.peek(&2).is_some() && cache.peek(&0).is_none());
}

#[test]
fn a_reclaimer_may_drop_a_cache_whose_loader_waits_for_its_memory() {
    struct Owner(Mutex<Option<(Cache, Charge)>>, Gate);
    impl Reclaim for Owner {
        fn name(&self) -> &str {
            "owner"
        }
        fn held_bytes(&self) -> usize {
            0
        }
        fn reclaim(&self, _: usize) -> usize {
            let Some((cache, charge)) = self.0.lock().unwrap().take() else { return 0 };
            self.1.open();
            drop(cache);
            charge.bytes()
        }
    }

    let (gate, budget) = (Gate::default(), Budget::new(2 * KIB));
    let (loader, scratch) = (gate.loader(|_| true), budget.clone());
    let cache = room_for(1)
        .build_fn(0..1, move |id| loader(id).and_then(|sample| scratch.charge(KIB).and(Ok(sample))));
    let preload = cache.preload();
    gate.await_arrivals(1);
    let owner = Arc::new(Owner(Mutex::new(Some((cache, budget.charge(2 * KIB).unwrap()))), gate));
    budget.register(&owner);
    let _needed = budget.charge(KIB).unwrap();
    let progress = preload.wait();
    assert_eq!((progress.done, progress.failed), (1, 0));
}

#[test]
fn bytes_outside_tensors_are_charged_too() {
    let budget = Budget::new(4 * KIB);
    let cache = under(&budget).build_fn(0..10, |id| Ok((load(id)?, vec![0u8; KIB])));
    (0..10).for_each(|id| drop(cache.get(&id).unwrap()));
    assert_eq!((cache.stats().samples, budget.free_bytes()), (2, 0));
    drop(cache);
    assert_eq!(budget.free_bytes(), 4 * KIB);
}

#[test]
fn a_loader_that_allocates_under_the_budget_counts_once_and_does_not_cycle_the_cache() {
    let budget = Budget::new(25 * KIB);
    let memory = Budgeted::new(TensorHeap, budget.clone());
    let loader = move |_: &usize| Tensor::<u8, _>::try_zeros_in(&[KIB], memory.clone());
    let cache = under(&budget).threads(1).build_fn(0..100, loader);
    assert!(matches!(cache.preload().wait().state, PreloadState::Full));
    assert_eq!((cache.stats().samples, cache.stats().loads), (25, 26));
    (0..4).flat_map(|epoch| shuffled(100, epoch)).for_each(|id| drop(cache.get(&id).unwrap()));
    // One place is where each miss is loaded.
    assert!(cache.stats().hits >= 4 * 24);
}

#[test]
fn a_reclaimer_may_drop_a_prefetch_whose_loader_waits_for_its_memory() {
    struct Reader(Mutex<Option<Box<dyn Send>>>, Gate);
    impl Reclaim for Reader {
        fn name(&self) -> &str {
            "reader"
        }
        fn held_bytes(&self) -> usize {
            0
        }
        fn reclaim(&self, _: usize) -> usize {
            let _dropped = self.0.lock().unwrap().take();
            self.1.open();
            KIB
        }
    }

    let (gate, budget) = (Gate::default(), Budget::new(KIB));
    let (loader, scratch) = (gate.loader(|id| id == 1), budget.clone());
    let load = move |id: &usize| loader(id).and_then(|sample| scratch.charge(*id).and(Ok(sample)));
    let mut prefetch = Box::leak(Box::new(room_for(2).build_fn([], load))).prefetch(0..2);
    prefetch.next();
    gate.await_arrivals(1);
    let reader = Arc::new(Reader(Mutex::new(Some(Box::new((prefetch, budget.charge(KIB))))), gate));
    budget.register(&reader);
    assert!(budget.charge(10).is_ok());
}
