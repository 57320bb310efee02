//! Preloading in the background.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use tensorheap::policy::dataset::{Eviction, PreloadState, Source};
use tensorheap::tensor::Tensor;
use tensorheap::{Error, Result};

use crate::support::*;

#[test]
fn it_runs_on_the_threads_asked_for_while_reads_go_on() {
    let gate = Gate::default();
    let cache = room_for(200).threads(50).build_fn(0..200, gate.loader(|id| id < 199));
    let preload = cache.preload();
    gate.await_arrivals(50);
    read(&cache, [199, 199]);
    assert!(preload.wait_timeout(Duration::ZERO).is_none());
    let progress = cache.preload().progress();
    assert!(matches!((progress.done, progress.total, progress.state), (0, 200, PreloadState::Running)));
    gate.open();
    let progress = preload.wait_timeout(Duration::MAX).unwrap();
    assert!(matches!((progress.done, progress.state), (200, PreloadState::Complete)));
    let stats = cache.stats();
    assert_eq!((stats.loads, stats.samples, stats.hits, stats.misses), (200, 200, 1, 1));
}

#[test]
fn it_stops_at_the_budget_and_evicts_nothing() {
    for eviction in [Eviction::Never, Eviction::LeastRecentlyUsed] {
        let cache = room_for(25).eviction(eviction).threads(4).build_fn(0..1000, load);
        assert!(matches!(cache.preload().wait().state, PreloadState::Full));
        let stats = cache.stats();
        assert_eq!((stats.samples, stats.peak_bytes, stats.evictions), (25, 25 * KIB, 0));
        assert!(stats.loads <= 25 + 4);
    }
}

#[test]
fn it_passes_an_oversized_sample_but_not_a_dataset_of_them() {
    let loader =
        |giants: fn(usize) -> bool| move |&id: &usize| Ok(vec![0u8; if giants(id) { 2 * KIB } else { 1 }]);
    let some = room_for(1).threads(1).build_fn(0..1000, loader(|id| id % 2 == 0));
    assert!(matches!(some.preload().wait().state, PreloadState::Complete));
    assert_eq!(some.stats().samples, 500);
    let all = room_for(1).threads(1).build_fn(0..1000, loader(|_| true));
    assert!(matches!(all.preload().wait().state, PreloadState::Full));
    assert!(all.stats().loads < 100);
}

#[test]
fn failed_loads_are_listed_and_the_rest_goes_on() {
    let cache = room_for(100).build_fn(0..100, |id| match id {
        3 => Err(Error::other("torn")),
        50 => panic!("worse"),
        _ => load(id),
    });
    let preload = cache.preload();
    let progress = preload.wait();
    assert!(matches!((progress.done, progress.failed, progress.state), (100, 2, PreloadState::Complete)));
    let mut errors: Vec<_> = preload.errors().iter().map(|(id, error)| format!("{id}: {error}")).collect();
    errors.sort();
    assert_eq!(errors, ["3: torn", "50: panicked: worse"]);
    assert_eq!(cache.stats().samples, 98);
}

/// Gives its ids in another order on each walk.
struct Restless {
    walks: Arc<AtomicUsize>,
    breaks_after: usize,
}

impl Source for Restless {
    type Id = usize;
    type Sample = Tensor<u32>;

    fn ids(&self) -> impl Iterator<Item = usize> + Send {
        let ids = shuffled(100, self.walks.fetch_add(1, SeqCst) as u64).into_iter().enumerate();
        ids.map(|(index, id)| if index == self.breaks_after { panic!("the listing broke") } else { id })
    }

    fn len(&self) -> usize {
        100
    }

    fn load(&self, id: &usize) -> Result<Tensor<u32>> {
        load(id)
    }
}

#[test]
fn ids_are_walked_once_and_stay_with_their_samples() {
    let walks = Arc::default();
    let cache = room_for(100).preload(true).build(Restless { walks: Arc::clone(&walks), breaks_after: 100 });
    cache.last_preload().unwrap().wait();
    read(&cache, 0..100);
    assert_eq!((walks.load(SeqCst), cache.stats().hits), (1, 100));
}

#[test]
fn a_panic_in_the_ids_is_reported() {
    let cache = Cache::new(Restless { walks: Arc::default(), breaks_after: 10 }, 100 * KIB);
    assert!(matches!(cache.preload().wait().state, PreloadState::Failed(Error::Panicked(_))));
    read(&cache, 0..100);
}

#[test]
fn a_cancelled_preload_finishes_its_loads_and_can_be_started_again() {
    let gate = Gate::default();
    let cache = room_for(100).threads(3).build_fn(0..100, gate.loader(|_| true));
    let first = cache.preload();
    gate.await_arrivals(3);
    first.cancel();
    let second = cache.preload();
    gate.open();
    let (first, second) = (first.wait(), second.wait());
    assert!(matches!((first.done, first.state), (3, PreloadState::Cancelled)));
    assert!(matches!((second.done, second.state), (100, PreloadState::Complete)));
    assert_eq!(cache.stats().loads, 100);
}

#[test]
fn dropping_the_cache_ends_its_threads() {
    thread_local! {
        static HELD: Mutex<Option<Arc<()>>> = const { Mutex::new(None) };
    }
    let (gate, token) = (Gate::default(), Arc::new(()));
    let (loader, held) = (gate.loader(|_| true), Arc::clone(&token));
    // Every load fails to be kept or to end the preload, and the ids never end.
    let cache = room_for(1).threads(4).build(Endless(move |id: &usize| {
        HELD.with(|slot| *slot.lock().unwrap() = Some(Arc::clone(&held)));
        loader(id).and(Err(Error::Cycle))
    }));
    let preload = cache.preload();
    gate.await_arrivals(4);
    gate.open();
    drop(cache);
    assert_eq!(Arc::strong_count(&token), 1, "the source or a thread is still there");
    assert!(matches!(preload.progress().state, PreloadState::Cancelled));
}

struct Endless<F>(F);

impl<F: Fn(&usize) -> Result<Tensor<u32>> + Send + Sync + 'static> Source for Endless<F> {
    type Id = usize;
    type Sample = Tensor<u32>;

    fn ids(&self) -> impl Iterator<Item = usize> + Send {
        0..
    }

    fn len(&self) -> usize {
        usize::MAX
    }

    fn load(&self, id: &usize) -> Result<Tensor<u32>> {
        self.0(id)
    }
}

#[test]
fn a_loader_may_drop_its_own_cache() {
    let (gate, owner) = (Gate::default(), Arc::new(Mutex::new(None::<Cache>)));
    let (loader, link) = (gate.loader(|_| true), Arc::clone(&owner));
    let cache = room_for(100).threads(4).build_fn(0..100, move |id| {
        let sample = loader(id);
        *link.lock().unwrap() = None;
        sample
    });
    let preload = cache.preload();
    *owner.lock().unwrap() = Some(cache);
    thread::spawn(move || gate.open());
    let progress = preload.wait();
    assert!(matches!((progress.failed, progress.state), (0, PreloadState::Cancelled)));
}

#[test]
fn a_loader_may_drop_its_own_cache_while_a_later_preload_waits_for_it() {
    let (gate, owner) = (Gate::default(), Arc::new(Mutex::new(None::<Cache>)));
    let (loader, link) = (gate.loader(|id| id == 0), Arc::clone(&owner));
    let cache = room_for(10).threads(2).build_fn(0..2, move |&id| {
        let sample = loader(&id);
        if id == 0 {
            *link.lock().unwrap() = None;
        }
        sample
    });
    let first = cache.preload();
    gate.await_arrivals(1);
    first.cancel();
    let second = cache.preload();
    // One of its workers is done with id 1, so the other has taken id 0.
    until(|| second.progress().done == 1);
    *owner.lock().unwrap() = Some(cache);
    gate.open();
    assert!(matches!(second.wait().state, PreloadState::Cancelled));
}

#[test]
fn nothing_is_preloaded_unasked_or_with_caching_off_or_from_no_ids() {
    let unasked = room_for(10).build_fn(0..10, load);
    assert!(unasked.last_preload().is_none());
    let uncached = room_for(10).cache(false).preload(true).build_fn(0..10, load);
    assert!(matches!(uncached.last_preload().unwrap().wait().state, PreloadState::Full));
    let empty = room_for(10).build_fn([], load);
    assert!(matches!(empty.preload().wait().state, PreloadState::Complete));
    assert_eq!([unasked, uncached, empty].map(|cache| cache.stats().loads), [0; 3]);
}
