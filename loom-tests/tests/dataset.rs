//! The dataset cache's single-flight protocol and its lock, under every interleaving.

use loom::cell::UnsafeCell;
use loom::thread;
use loom_tests::sync;
use sync::atomic::{AtomicUsize, Ordering::SeqCst};
use sync::{Arc, Mutex, lock};

#[path = "../../src/policy/dataset/flights.rs"]
mod flights;
#[path = "../../src/policy/dataset/lanes.rs"]
mod lanes;

use flights::Flights;
use lanes::Lanes;

/// A load gives the version of the file that it read, or fails.
type Outcome = Result<usize, &'static str>;

/// A cache of one id, put together as `Shared` puts the real one.
struct Cache {
    flights: Flights<u8, Outcome>,
    kept: Mutex<Option<usize>>,
    file_version: AtomicUsize,
    loads: AtomicUsize,
    failing_loads: usize,
}

impl Cache {
    fn new(failing_loads: usize) -> Arc<Self> {
        let (file_version, loads) = (AtomicUsize::new(0), AtomicUsize::new(0));
        Arc::new(Self { flights: Flights::new(), kept: Mutex::new(None), file_version, loads, failing_loads })
    }

    /// A read and a preload alike look first, and then share the load.
    fn get(&self, caller: usize) -> Outcome {
        let find = || lock(&self.kept).map(Ok);
        let load = |leader: &flights::Leader<'_, u8, Outcome>| {
            if self.loads.fetch_add(1, SeqCst) < self.failing_loads {
                return Err("unreadable");
            }
            let version = self.file_version.load(SeqCst);
            leader.if_current(|| *lock(&self.kept) = Some(version));
            Ok(version)
        };
        find().or_else(|| self.flights.share(&0, caller, find, load)).expect("nobody waits for itself")
    }

    fn spawn_get(this: &Arc<Self>, caller: usize) -> thread::JoinHandle<Outcome> {
        let cache = Arc::clone(this);
        thread::spawn(move || cache.get(caller))
    }
}

/// For three threads, which have too many interleavings to try them all.
fn model_with_three_preemptions(test: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(test);
}

#[test]
fn two_readers_and_the_preloader_load_once() {
    model_with_three_preemptions(|| {
        let cache = Cache::new(0);
        let others = [1, 2].map(|caller| Cache::spawn_get(&cache, caller));
        assert_eq!(cache.get(0), Ok(0));
        assert_eq!(others.map(|other| other.join().unwrap()), [Ok(0); 2]);
        assert_eq!(cache.loads.load(SeqCst), 1);
    });
}

#[test]
fn whoever_has_seen_a_failure_tries_anew() {
    loom::model(|| {
        let cache = Cache::new(1);
        let other = Cache::spawn_get(&cache, 1);
        let first = cache.get(0);
        assert_eq!(first.or_else(|_| cache.get(0)), Ok(0));
        let other = other.join().unwrap();
        assert!(first.is_err() || other.is_err(), "the failure reached nobody");
        assert_eq!(cache.loads.load(SeqCst), 2);
    });
}

#[test]
fn a_load_that_began_before_invalidation_is_neither_kept_nor_joined() {
    loom::model(|| {
        let cache = Cache::new(0);
        let other = Cache::spawn_get(&cache, 1);
        cache.file_version.store(1, SeqCst);
        cache.flights.forget(|_| true, || lock(&cache.kept).take());
        assert_eq!(cache.get(0), Ok(1));
        other.join().unwrap().unwrap();
        assert_eq!(*lock(&cache.kept), Some(1));
    });
}

/// Loads the first of `ids`, whose loader asks for the rest. False if that would have waited for itself.
fn load_nested(flights: &Flights<u8, bool>, caller: usize, ids: &[u8]) -> bool {
    let [id, rest @ ..] = ids else { return true };
    flights.share(id, caller, || None, |_| load_nested(flights, caller, rest)).unwrap_or(false)
}

#[test]
fn loaders_that_ask_for_each_other_do_not_deadlock() {
    loom::model(|| {
        let flights = Arc::new(Flights::new());
        let theirs = Arc::clone(&flights);
        let other = thread::spawn(move || load_nested(&theirs, 1, &[1, 0]));
        load_nested(&flights, 0, &[0, 1]);
        other.join().unwrap();
    });
}

#[test]
fn a_wait_that_has_ended_is_not_taken_for_a_cycle() {
    loom::model(|| {
        let flights = Arc::new(Flights::new());
        let theirs = Arc::clone(&flights);
        let other = thread::spawn(move || load_nested(&theirs, 1, &[1, 0]));
        assert!(load_nested(&flights, 0, &[0]) && load_nested(&flights, 0, &[1]));
        assert!(other.join().unwrap());
    });
}

/// A counter whose races loom reports.
#[derive(Default)]
struct Watched(UnsafeCell<usize>);

// SAFETY: loom checks each access, and panics before one that would race.
unsafe impl Sync for Watched {}

impl Watched {
    fn get(&self) -> usize {
        // SAFETY: as for `Sync`.
        self.0.with(|value| unsafe { *value })
    }

    fn increment(&self) {
        // SAFETY: as for `Sync`.
        self.0.with_mut(|value| unsafe { *value += 1 });
    }
}

#[test]
fn a_writer_excludes_every_reader_and_a_lane_holds_one_at_a_time() {
    for choices in [[0, 0], [0, 1]] {
        model_with_three_preemptions(move || {
            let lanes = Arc::new(Lanes::new(Watched::default(), 2, |_| Watched::default()));
            let readers = choices.map(|choice| {
                let lanes = Arc::clone(&lanes);
                thread::spawn(move || {
                    lanes.read(choice, || (), |value, reads| (reads.increment(), value.get()).1)
                })
            });
            lanes.write(|_| thread::yield_now(), |value| value.increment());
            readers.into_iter().for_each(|reader| assert!(reader.join().unwrap() <= 1));
            assert_eq!(lanes.notes().map(Watched::get).sum::<usize>(), 2);
        });
    }
}
