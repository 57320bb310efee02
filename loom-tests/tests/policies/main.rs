//! The real storage, budget, manager and dataset cache, under every interleaving with a few preemptions.

// The sources have parts for the crate's own features, and more than these tests call.
#![allow(dead_code, unused_imports, unexpected_cfgs, missing_debug_implementations)]

#[path = "../../../src/arena/mod.rs"]
mod arena;
#[path = "../../../src/error.rs"]
mod error;
#[path = "../../../src/poison.rs"]
mod poison;
#[path = "../../../src/policy/mod.rs"]
mod policy;
#[path = "../../../src/remat/mod.rs"]
mod remat;
mod sync;
#[path = "../../../src/tensor/mod.rs"]
mod tensor;

use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use allocator_api2::alloc::{AllocError, Allocator, Global as TensorHeap, Layout};
use arena::Budget;
use error::{Error, OutOfMemory, Result};
use policy::dataset::{DatasetCache, DatasetOptions};
use policy::{Lazy, Manager};
use sync::atomic::{AtomicUsize, Ordering::SeqCst};
use tensor::Tensor;

fn model(preemptions: usize, body: fn()) {
    let mut builder = loom::model::Builder::new();
    (builder.preemption_bound, builder.max_branches) = (Some(preemptions), 10_000);
    builder.check(move || sync::fork::spawn("main", body).unwrap().join().unwrap());
}

/// Runs both at once, on one thing.
fn race<S: Send + Sync + 'static, T: Send + 'static, U>(
    shared: &Arc<S>,
    other: fn(&S) -> T,
    this: fn(&S) -> U,
) -> (T, U) {
    let theirs = shared.clone();
    let other = sync::fork::spawn("other", move || other(&theirs)).unwrap();
    let this = this(shared);
    (other.join().unwrap(), this)
}

fn bytes(count: usize) -> Result<Tensor<u8>> {
    Tensor::try_zeros(&[count])
}

fn options() -> DatasetOptions {
    static OPTIONS: OnceLock<DatasetOptions> = OnceLock::new();
    OPTIONS.get_or_init(|| DatasetOptions::new().threads(1)).clone()
}

/// Stands for a block's bytes: loom fails a test that writes or frees them while another thread may be reading.
#[derive(Clone, Default)]
struct Watched(Arc<loom::cell::UnsafeCell<()>>);

// SAFETY: loom checks each access.
unsafe impl Send for Watched {}
// SAFETY: as above.
unsafe impl Sync for Watched {}

// SAFETY: it forwards.
unsafe impl Allocator for Watched {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        TensorHeap.allocate(layout)
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        if layout.size() == 1 {
            self.0.with_mut(|_| ());
        }
        // SAFETY: the caller's contract.
        unsafe { TensorHeap.deallocate(block, layout) }
    }
}

#[test]
fn storage_is_written_or_freed_only_after_its_other_owners_have_read() {
    model(3, || {
        let mut tensor = Tensor::<u8, _>::zeros_in(&[1], Watched::default());
        let other = tensor.clone();
        let reader = sync::fork::spawn("reader", move || other.memory().0.with(|_| ())).unwrap();
        match tensor.fill(1) {
            Ok(()) => tensor.memory().0.with_mut(|_| ()),
            Err(_) => tensor.memory().0.with(|_| ()),
        }
        drop(tensor);
        reader.join().unwrap();
    });
}

#[test]
fn racing_first_clones_and_adoptions_leave_one_count_and_one_charge() {
    model(2, || {
        let shared = Arc::new((bytes(10).unwrap(), Budget::new(10)));
        let adopt =
            |(tensor, whole): &(Tensor<u8>, Budget)| tensor.clone().charge_to(&whole.child(10)).unwrap();
        race(&shared, adopt, adopt);
        let budget = shared.1.clone();
        assert!(shared.0.is_unique() && budget.free_bytes() == 0);
        drop(shared);
        assert_eq!(budget.free_bytes(), 10);
    });
}

#[test]
fn of_two_siblings_that_fit_only_alone_exactly_one_gets_in() {
    model(2, || {
        let (whole, charge) = (Arc::new(Budget::new(10)), |whole: &Budget| whole.child(10).charge(6));
        let (first, second) = race(&whole, charge, charge);
        assert!(first.is_ok() != second.is_ok() && whole.stats().peak_bytes == 6);
    });
}

/// A manager with a byte each of idle storage, lazy value, recomputable and stored checkpoint.
fn full_manager() -> Arc<(Manager, Lazy<u8>)> {
    let manager = Manager::new(4);
    let lazy = manager.lazy(2.0, || bytes(1)).unwrap();
    drop((
        manager.pool().get::<u8>(&[1]),
        lazy.get(),
        manager.checkpoints().compute("computed", &[], 3.0, |_| bytes(1)),
    ));
    manager.checkpoints().store("stored", bytes(1).unwrap(), 1.0).unwrap();
    Arc::new((manager, lazy))
}

#[test]
fn two_requests_that_fit_together_both_get_in() {
    model(2, || {
        let charge = |(manager, _): &(Manager, _)| manager.budget().charge(2).unwrap();
        drop(race(&full_manager(), charge, charge));
    });
}

#[test]
fn the_room_that_a_request_frees_is_kept_for_it() {
    model(2, || {
        let (_, snatched) = race(
            &full_manager(),
            |(manager, _)| manager.budget().charge(4).unwrap(),
            |(manager, _)| manager.budget().charge_if_free(1),
        );
        assert!(snatched.is_none());
    });
}

#[test]
fn memory_that_another_thread_is_freeing_is_waited_for() {
    model(1, || {
        let free = |(manager, lazy): &(Manager, Lazy<u8>)| {
            _ = (manager.pool().clear(), lazy.clear(), manager.checkpoints().clear())
        };
        race(&full_manager(), |(manager, _)| drop(manager.budget().charge(4).unwrap()), free);
    });
}

#[test]
fn storage_that_a_pool_is_taking_in_does_not_get_a_request_refused() {
    model(2, || {
        let put = |manager: &Manager| manager.pool().put(bytes(1).unwrap());
        race(&Arc::new(Manager::new(1)), put, |manager| drop(manager.budget().charge(1).unwrap()));
    });
}

#[test]
fn a_stored_value_is_lost_only_to_a_request_that_succeeds() {
    model(2, || {
        let manager = Arc::new(Manager::new(2));
        ["a", "b"].iter().for_each(|name| manager.checkpoints().store(name, bytes(1).unwrap(), 1.0).unwrap());
        let (read, charge) = race(
            &manager,
            |manager| manager.checkpoints().get::<u8>("b"),
            |manager| manager.budget().charge(2),
        );
        assert!(read.is_ok() != charge.is_ok() && manager.checkpoints().contains("a") == read.is_ok());
    });
}

#[test]
fn a_replacement_leaves_the_old_value_or_the_new() {
    model(2, || {
        let manager = Arc::new(Manager::new(4));
        manager.checkpoints().store("x", bytes(2).unwrap(), 1.0).unwrap();
        manager.checkpoints().pin("x").unwrap();
        let store = |manager: &Manager| manager.checkpoints().store("x", bytes(3)?, 1.0);
        let (stored, charge) = race(&manager, store, |manager| manager.budget().charge(2));
        assert!(stored.is_ok() != charge.is_ok());
        assert_eq!(manager.checkpoints().get::<u8>("x").unwrap().len(), if stored.is_ok() { 3 } else { 2 });
    });
}

#[test]
fn a_preloading_cache_gives_everything_back() {
    model(2, || {
        let budget = Budget::new(2);
        let cache = options().budget(budget.clone()).build_fn(0..2, |_: &u8| bytes(1));
        cache.preload();
        drop(budget.charge(2).unwrap());
    });
}

/// Its loader counts its calls, and gives the count before.
fn counting_cache() -> Arc<DatasetCache<u8, usize>> {
    let loads = AtomicUsize::new(0);
    Arc::new(options().build_fn([0], move |_| Ok(loads.fetch_add(1, SeqCst))))
}

#[test]
fn a_reader_and_a_prefetch_load_once() {
    model(2, || {
        let (cache, read) = (counting_cache(), |cache: &DatasetCache<_, _>| cache.get(&0).unwrap());
        let samples = race(&cache, read, |cache| cache.prefetch([0]).next().unwrap().1.unwrap());
        assert_eq!((*samples.0, *samples.1, cache.stats().loads), (0, 0, 1));
    });
}

#[test]
fn a_load_that_began_before_invalidation_is_neither_kept_nor_joined() {
    model(3, || {
        let version = Arc::new(AtomicUsize::new(0));
        let file = version.clone();
        let shared = Arc::new((options().build_fn([], move |_: &u8| Ok(file.load(SeqCst))), version));
        race(
            &shared,
            |(cache, _)| drop(cache.get(&0).unwrap()),
            |(cache, version)| {
                version.store(1, SeqCst);
                cache.invalidate(&0);
                assert_eq!(*cache.get(&0).unwrap(), 1);
            },
        );
        assert_eq!(shared.0.peek(&0).as_deref(), Some(&1));
    });
}

#[test]
fn whoever_finds_a_flight_over_sees_its_work() {
    model(3, || {
        let (leader, outcome) = (sync::Leader::pending(), Watched::default());
        let (flight, theirs) = (leader.flight(), outcome.clone());
        let work = move |theirs: Watched| {
            let _leader = leader.begin();
            theirs.0.with_mut(|_| ());
        };
        let worker = sync::fork::spawn("worker", move || work(theirs)).unwrap();
        flight.wait().unwrap();
        outcome.0.with(|_| ());
        worker.join().unwrap();
    });
}

type Pair = OnceLock<(Lazy<u8>, DatasetCache<u8, ()>)>;

/// A lazy value that needs a sample, whose load needs the value if it `is_ring`.
fn pair(is_ring: bool) -> Arc<Pair> {
    Arc::new_cyclic(|pair: &std::sync::Weak<Pair>| {
        let [a, b] = [pair.clone(), pair.clone()];
        let lazy = Lazy::new(move || a.upgrade().unwrap().wait().1.get(&0).and_then(|_| bytes(1)));
        let load = move |_: &u8| if is_ring { b.upgrade().unwrap().wait().0.get().map(drop) } else { Ok(()) };
        OnceLock::from((lazy, options().build_fn([], load)))
    })
}

#[test]
fn a_ring_of_waits_gives_errors() {
    model(2, || {
        let outcomes = race(&pair(true), |pair| pair.wait().0.get(), |pair| pair.wait().1.get(&0));
        assert!(matches!(outcomes, (Err(Error::Cycle), Err(Error::Cycle))));
    });
}

#[test]
fn a_wait_that_has_ended_is_not_taken_for_a_ring() {
    model(3, || {
        let both = |pair: &Pair| pair.wait().1.get(&0).and_then(|_| pair.wait().0.get()).unwrap();
        race(&pair(false), |pair| pair.wait().0.get().unwrap(), both);
    });
}
