//! The ordered, lazy, parallel iterator.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use tensorheap::Error;
use tensorheap::policy::dataset::{Sample, Scale};

use crate::support::*;

#[test]
fn samples_come_in_the_order_asked_for_with_repeats() {
    let cache = room_for(10).build_fn([], load);
    let order: Vec<_> = shuffled(300, 1).iter().map(|id| id % 40).collect();
    let samples = cache.prefetch(order.clone());
    assert_eq!(samples.len(), 300);
    assert!(samples.map(|(id, sample)| (id, id_of(&sample.unwrap()))).eq(order.iter().map(|&id| (id, id))));
    assert_eq!(cache.stats().hits + cache.stats().misses, 300);
}

#[test]
fn later_prefetched_epochs_hit_the_share_that_fits() {
    let cache = room_for(25).build_fn(0..100, load);
    for epoch in 0..4 {
        cache.prefetch(shuffled(100, epoch)).for_each(drop);
        assert_eq!(cache.stats().hits, epoch * 25);
    }
}

#[test]
fn it_takes_ids_only_as_the_window_allows() {
    let (cache, taken) = (room_for(10).build_fn([], load), Cell::new(0));
    let mut samples = cache.prefetch((0..).inspect(|_| taken.set(taken.get() + 1))).window(5);
    assert_eq!(taken.get(), 0);
    for yielded in 0..20 {
        samples.next();
        assert_eq!(taken.get(), yielded + 5);
    }
}

#[test]
fn finished_loads_do_not_pile_up_behind_a_slow_one() {
    #[derive(Default)]
    struct Census {
        alive: AtomicUsize,
        most: AtomicUsize,
    }
    struct Counted(Arc<Census>);
    impl Sample for Counted {
        fn weigh(&self, _: &mut Scale) {}
    }
    impl Drop for Counted {
        fn drop(&mut self) {
            self.0.alive.fetch_sub(1, SeqCst);
        }
    }

    let (gate, census) = (Gate::default(), Arc::<Census>::default());
    let (loader, counter) = (gate.loader(|id| id == 0), Arc::clone(&census));
    let cache = room_for(0).threads(4).build_fn([], move |id| {
        counter.most.fetch_max(counter.alive.fetch_add(1, SeqCst) + 1, SeqCst);
        loader(id).map(|_| Counted(Arc::clone(&counter)))
    });
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(cache.prefetch(0..1000).window(10).count(), 1000));
        until(|| cache.stats().loads >= 9);
        (0..1000).for_each(|_| thread::yield_now());
        gate.open();
    });
    assert!((9..=10).contains(&census.most.load(SeqCst)));
    assert_eq!(census.alive.load(SeqCst), 0);
}

#[test]
fn loads_run_in_parallel() {
    let gate = Gate::default();
    let cache = room_for(10).threads(1).build_fn([], gate.loader(|_| true));
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(cache.prefetch(0..20).threads(6).count(), 20));
        gate.await_arrivals(6);
        gate.open();
    });
}

#[test]
fn a_failure_takes_its_place_in_the_order_and_stops_nothing() {
    let cache = room_for(10).threads(1).build_fn([], |id| match id {
        1 => Err(Error::other("torn")),
        2 => panic!("worse"),
        _ => load(id),
    });
    let outcomes: Vec<_> = cache.prefetch(0..4).map(|(_, sample)| sample).collect();
    assert!(matches!(outcomes[..], [Ok(_), Err(Error::Other(_)), Err(Error::Panicked(_)), Ok(_)]));
}

#[test]
fn dropping_it_ends_its_threads() {
    let token = Arc::new(());
    let held = Arc::clone(&token);
    let cache = room_for(10).build_fn([], move |id| (&held, load(id)).1);
    cache.prefetch(0..).window(0).threads(0).next();
    assert_eq!(cache.stats().loads, 1, "a window and a crew of none are of one");
    cache.prefetch(0..).next();
    drop(cache);
    assert_eq!(Arc::strong_count(&token), 1);
}
