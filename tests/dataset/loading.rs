//! Sharing loads, and loaders that fail.

use std::hash::{Hash, Hasher};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use tensorheap::Error;

use crate::support::*;

#[test]
fn concurrent_misses_and_the_preloader_load_once() {
    let gate = Gate::default();
    let cache = room_for(10).preload(true).build_fn(0..1, gate.loader(|id| id == 0));
    gate.await_arrivals(1);
    thread::scope(|scope| {
        let readers = [(); 8].map(|()| scope.spawn(|| cache.get(&0).unwrap()));
        until(|| cache.stats().misses == 8);
        read(&cache, [1]);
        gate.open();
        let samples = readers.map(|reader| reader.join().unwrap());
        assert!(samples.iter().all(|sample| Arc::ptr_eq(sample, &samples[0])));
    });
    assert_eq!(cache.stats().loads, 2);
}

#[test]
fn an_error_or_panic_reaches_all_who_asked_and_is_not_cached() {
    for panics in [false, true] {
        let (gate, broken) = (Gate::default(), Arc::new(AtomicBool::new(true)));
        let (loader, is_broken) = (gate.loader(|id| id == 0), Arc::clone(&broken));
        let cache = room_for(10).build_fn([], move |id| match loader(id) {
            _ if *id == 0 && is_broken.load(SeqCst) => {
                if panics {
                    panic!("torn file")
                } else {
                    Err(Error::other("torn file"))
                }
            }
            sample => sample,
        });
        thread::scope(|scope| {
            let readers = [(); 4].map(|()| scope.spawn(|| cache.get(&0).unwrap_err()));
            until(|| cache.stats().misses == 4);
            gate.open();
            for error in readers.map(|reader| reader.join().unwrap()) {
                assert!(error.to_string().ends_with("torn file"));
                assert_eq!(matches!(error, Error::Panicked(_)), panics);
            }
        });
        assert_eq!(cache.stats().failed_loads, cache.stats().loads);
        read(&cache, [1]);
        broken.store(false, SeqCst);
        read(&cache, [0]);
    }
}

#[test]
fn a_load_under_way_does_not_outlive_invalidation() {
    for forget in [|cache: &Cache| _ = cache.invalidate(&0), Cache::clear] {
        let (gate, version) = (Gate::default(), AtomicUsize::new(0));
        let loader = gate.loader(|version| version == 0);
        let cache = room_for(10).build_fn([], move |_| loader(&version.fetch_add(1, SeqCst)));
        thread::scope(|scope| {
            let early = scope.spawn(|| id_of(&cache.get(&0).unwrap()));
            gate.await_arrivals(1);
            forget(&cache);
            assert_eq!(id_of(&cache.get(&0).unwrap()), 1);
            gate.open();
            assert_eq!(early.join().unwrap(), 0);
        });
        assert_eq!((id_of(&cache.get(&0).unwrap()), cache.stats().samples), (1, 1));
    }
}

#[test]
fn a_loader_may_read_other_ids_but_not_its_own() {
    let own_cache = Arc::new(OnceLock::<Weak<Cache>>::new());
    let link = Arc::clone(&own_cache);
    let cache = Arc::new(room_for(10).build_fn([], move |&id: &usize| {
        if id > 0 {
            link.wait().upgrade().unwrap().get(&(id % 2))?;
        }
        load(&id)
    }));
    own_cache.set(Arc::downgrade(&cache)).unwrap();
    read(&cache, [2]);
    assert!(matches!(cache.get(&1), Err(Error::Cycle)));
    assert_eq!(kept(&cache), [0, 2]);
}

#[test]
fn loaders_on_several_threads_that_ask_for_each_other_get_an_error() {
    const RING: usize = 3;
    let (gate, own_cache) = (Gate::default(), Arc::new(OnceLock::<Weak<Cache>>::new()));
    let (loader, link) = (gate.loader(|_| true), Arc::clone(&own_cache));
    let cache = Arc::new(room_for(10).build_fn([], move |id: &usize| {
        let sample = loader(id);
        link.wait().upgrade().unwrap().get(&((id + 1) % RING)).and(sample)
    }));
    own_cache.set(Arc::downgrade(&cache)).unwrap();
    thread::scope(|scope| {
        for id in 0..RING {
            let cache = &cache;
            scope.spawn(move || assert!(matches!(cache.get(&id), Err(Error::Cycle))));
        }
        gate.await_arrivals(RING);
        gate.open();
    });
}

#[test]
fn an_id_whose_comparison_panics_leaves_the_cache_usable() {
    #[derive(Clone)]
    struct Touchy(bool);
    impl Hash for Touchy {
        fn hash<H: Hasher>(&self, _: &mut H) {}
    }
    impl PartialEq for Touchy {
        fn eq(&self, other: &Self) -> bool {
            assert!(!self.0 && !other.0, "touched");
            true
        }
    }
    impl Eq for Touchy {}

    let cache = room_for(10).build_fn([], |_: &Touchy| load(&0));
    cache.get(&Touchy(false)).unwrap();
    assert!(panic::catch_unwind(AssertUnwindSafe(|| cache.invalidate(&Touchy(true)))).is_err());
    cache.get(&Touchy(false)).unwrap();
    assert_eq!(cache.stats().hits, 1);
}

#[test]
fn load_times_cover_the_loader() {
    const NAP: Duration = Duration::from_millis(2);
    let cache = room_for(10).build_fn([], |id| (thread::sleep(NAP), load(id)).1);
    assert_eq!(cache.stats().mean_load_time(), Duration::ZERO);
    read(&cache, [0, 1, 2, 0]);
    let stats = cache.stats();
    assert!(stats.load_time >= 3 * NAP && stats.max_load_time < stats.load_time);
    assert!((NAP..=stats.max_load_time).contains(&stats.mean_load_time()));
}
