//! What is kept, and what it weighs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;

use proptest::prelude::*;
use tensorheap::policy::dataset::{DatasetCache, Eviction, Sample, Scale};
use tensorheap::tensor::Tensor;

use crate::support::*;

const POLICIES: [Eviction; 2] = [Eviction::Never, Eviction::LeastRecentlyUsed];

#[test]
fn later_shuffled_epochs_hit_the_share_that_fits() {
    for room in [25, 50, 75] {
        let cache = room_for(room).build_fn(0..100, load);
        for epoch in 0..5 {
            read(&cache, shuffled(100, epoch));
            assert_eq!(cache.stats().hits, epoch * room as u64);
        }
        let stats = cache.stats();
        assert_eq!((stats.peak_bytes, stats.samples, stats.evictions), (room * KIB, room, 0));
        assert_eq!((stats.misses, stats.loads), (500 - stats.hits, 500 - stats.hits));
    }
}

#[test]
fn recency_follows_favourites_that_change() {
    let cache = room_for(10).eviction(Eviction::LeastRecentlyUsed).build_fn(0..100, load);
    for favourites in [0..10, 50..60] {
        read(&cache, favourites.clone().cycle().take(100));
        assert!(kept(&cache).into_iter().eq(favourites));
    }
    assert_eq!((cache.stats().misses, cache.stats().evictions), (20, 10));
}

#[test]
fn an_oversized_sample_is_served_and_evicts_nothing() {
    for eviction in POLICIES {
        let cache = room_for(2).eviction(eviction).build_fn([], |&bytes: &usize| Ok(vec![0u8; bytes]));
        cache.get(&KIB).unwrap();
        assert_eq!(cache.get(&(2 * KIB + 1)).unwrap().len(), 2 * KIB + 1);
        assert_eq!((cache.stats().samples, cache.stats().held_bytes), (1, KIB));
    }
}

#[test]
fn a_hit_copies_nothing_and_a_sample_outlives_its_cache() {
    let cache = room_for(1).build_fn(0..1, load);
    let (first, second) = (cache.get(&7).unwrap(), cache.get(&7).unwrap());
    assert!(Arc::ptr_eq(&first, &second));
    drop(cache);
    assert_eq!(id_of(&first), 7);
}

#[test]
fn a_caller_cannot_change_the_kept_sample() {
    let cache = room_for(1).build_fn(0..1, load);
    let mut sample = cache.get(&7).unwrap();
    assert!(Arc::get_mut(&mut sample).is_none());
    assert!(Tensor::clone(&sample).as_mut_slice().is_err());
}

#[test]
fn with_caching_off_every_read_loads() {
    let cache = room_for(10).cache(false).build_fn(0..10, load);
    read(&cache, [1, 1, 1]);
    let stats = cache.stats();
    assert_eq!((stats.loads, stats.hits, stats.peak_bytes, stats.hit_ratio()), (3, 0, 0, 0.0));
}

fn weight_of<V: Sample>(make: fn() -> V) -> usize {
    let cache = DatasetCache::from_fn([], usize::MAX, move |_: &()| Ok(make()));
    cache.get(&()).unwrap();
    cache.stats().held_bytes
}

#[test]
fn a_sample_weighs_the_storage_that_it_keeps_alive() {
    fn tensor() -> Tensor<u32> {
        load(&0).unwrap()
    }
    assert_eq!(weight_of(|| (tensor(), Tensor::<i64>::zeros(&[8]), 7u8)), KIB + 64);
    assert_eq!(weight_of(|| [Some(tensor()), None, Some(tensor())]), 2 * KIB);
    assert_eq!(weight_of(|| vec![tensor(); 3]), KIB + 3 * size_of::<Tensor<u32>>(), "clones share storage");
    assert_eq!(weight_of(|| tensor().slice(0, 0..1, 1).unwrap()), KIB, "a view keeps it all");
    assert_eq!(weight_of(|| (Vec::<f32>::with_capacity(10), String::from("label"))), 45);
    assert!(weight_of(|| BTreeMap::from([("image", tensor()), ("mask", tensor())])) >= 2 * KIB);
}

#[test]
fn samples_that_own_no_memory_are_bounded_too() {
    let cache = DatasetCache::from_fn(0..1000, 80, |&id: &u64| Ok(id));
    cache.preload().wait();
    assert_eq!(cache.stats().samples, 10);
}

#[test]
fn storage_that_samples_share_counts_until_the_last_one_goes() {
    let whole = load(&0).unwrap();
    let cache = room_for(1).build_fn(0..100, move |&row: &usize| whole.slice(0, row..=row, 1));
    cache.preload().wait();
    assert_eq!(cache.stats().samples, 100);
    for id in 0..100 {
        assert_eq!(cache.stats().held_bytes, KIB);
        assert!(cache.invalidate(&id));
    }
    assert_eq!(cache.stats().held_bytes, 0);
}

#[test]
fn absurd_weights_do_not_overflow() {
    struct Huge;
    impl Sample for Huge {
        fn weigh(&self, scale: &mut Scale) {
            scale.add_bytes(usize::MAX);
        }
    }
    let cache = DatasetCache::from_fn(0..3, usize::MAX, |_: &u8| Ok((Huge, Huge, load(&0)?)));
    cache.preload().wait();
    assert_eq!(cache.stats().samples, 1);
}

#[test]
fn threads_that_read_invalidate_and_preload_never_pass_the_limit() {
    for eviction in POLICIES {
        let budget = tensorheap::arena::Budget::new(30 * KIB);
        let cache = room_for(20).budget(budget.clone()).eviction(eviction).threads(2).build_fn(0..50, load);
        let churn = |seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            for _ in 0..2000 {
                read(&cache, [rng.usize(..50)]);
                match rng.u8(..100) {
                    0 => cache.clear(),
                    1 => _ = cache.preload(),
                    2..10 => _ = budget.charge(rng.usize(..20 * KIB)),
                    10..20 => _ = cache.invalidate(&rng.usize(..50)),
                    _ => {}
                }
            }
        };
        thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || churn(seed))));
        cache.preload().wait();
        let stats = cache.stats();
        assert!(stats.peak_bytes <= 20 * KIB);
        assert_eq!((stats.hits + stats.misses, stats.held_bytes), (8000, kept(&cache).len() * KIB));
        drop(cache);
        assert_eq!(budget.stats().live_bytes, 0);
    }
}

proptest! {
    /// An id's sample has as many bytes as the id says. The model lists ids, least recently used first.
    #[test]
    fn each_policy_matches_a_list(
        by_recency: bool,
        limit in 0..60usize,
        steps in prop::collection::vec((0..20u8, 1..25usize), 0..150),
    ) {
        let options = room_for(0).max_bytes(limit).eviction(POLICIES[usize::from(by_recency)]);
        let cache = options.build_fn([], |&bytes: &usize| Ok(vec![0u8; bytes]));
        let mut model: Vec<usize> = Vec::new();
        for (action, id) in steps {
            let was_kept = model.contains(&id);
            model.retain(|&other| other != id);
            match action {
                0 => (cache.clear(), model.clear()).0,
                1..4 => prop_assert_eq!(cache.invalidate(&id), was_kept),
                _ => {
                    let hits = cache.stats().hits;
                    prop_assert_eq!(cache.get(&id).unwrap().len(), id);
                    prop_assert_eq!(cache.stats().hits - hits, u64::from(was_kept));
                    model.push(id);
                    while model.iter().sum::<usize>() > limit {
                        model.remove(if by_recency && id <= limit { 0 } else { model.len() - 1 });
                    }
                }
            }
            // Peeking must not disturb the order.
            prop_assert!((1..25).all(|id| cache.peek(&id).is_some() == model.contains(&id)));
            prop_assert_eq!(cache.stats().held_bytes, model.iter().sum::<usize>());
        }
    }
}
