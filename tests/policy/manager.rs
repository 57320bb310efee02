use std::sync::{Arc, Barrier, OnceLock};
use std::thread;
use std::time::Duration;

use tensorheap::arena::{Budget, Budgeted, Reclaim};
use tensorheap::policy::dataset::{DatasetOptions, Sample, Scale};
use tensorheap::policy::{Checkpointer, Manager, Pool, PoolOptions};
use tensorheap::tensor::{DefaultMemory, Tensor};
use tensorheap::{Error, Result, TensorHeap};

use crate::bytes;
use crate::waiting::ends;

#[test]
fn the_limit_is_enforced_and_the_error_says_who_holds_what() -> Result<()> {
    let manager = Manager::new(100);
    manager.checkpoints().store("x", bytes(10), 1.0)?;
    manager.checkpoints().pin("x")?;
    let lazy = manager.lazy(1.0, || Ok(bytes(20)))?;
    let mut aggregator = manager.aggregator::<f32>();
    aggregator.add(&bytes(7))?;
    let _in_use = (lazy.get()?, manager.pool().get::<u8>(&[40])?);

    let stats = manager.stats();
    let parts =
        [stats.checkpoints.resident_bytes, stats.lazy_bytes, stats.aggregator_bytes, stats.other_bytes];
    assert_eq!((parts, stats.live_bytes), ([10, 20, 28, 40], 98));
    assert_eq!(
        manager.pool().get::<u8>(&[3]).unwrap_err().to_string(),
        "out of memory: 3 bytes requested, 98 live, 100 allowed; the pool holds 0; the checkpointer holds 10; \
         the lazy cache holds 20; gradient aggregation holds 28; the rest of the program holds 40"
    );
    assert!(aggregator.mean().is_err() && manager.aggregator::<f32>().add(&bytes(1)).is_err());
    assert!(manager.pool().get::<u8>(&[2]).is_ok());
    Ok(())
}

#[test]
fn what_is_cheapest_to_restore_goes_first() -> Result<()> {
    let manager = Manager::new(50);
    let (checkpoints, pool) = (manager.checkpoints(), manager.pool());
    let cheap = manager.lazy(2.0, || Ok(bytes(10)))?;
    checkpoints.compute("dear", &[], 30.0, |_| Ok(bytes(10)))?;
    checkpoints.compute("free", &[], 0.0, |_| Ok(bytes(10)))?;
    let dearest = manager.lazy(400.0, || Ok(bytes(10)))?;
    drop((cheap.get()?, dearest.get()?, pool.get::<u8>(&[10])?));

    let mut held = Vec::new();
    for gone in 1..=5 {
        held.push(manager.budget().charge(10)?);
        let left = [
            pool.stats().pooled_bytes > 0,
            checkpoints.is_resident("free"),
            cheap.is_computed(),
            checkpoints.is_resident("dear"),
            dearest.is_computed(),
        ];
        assert_eq!(left, std::array::from_fn(|place| place >= gone));
    }
    Ok(())
}

#[test]
fn a_dataset_cache_fills_the_free_room_and_gives_way_by_its_cost() -> Result<()> {
    let manager = Manager::new(100);
    let (checkpoints, pool) = (manager.checkpoints(), manager.pool());
    checkpoints.compute("cheap", &[], 10.0, |_| Ok(bytes(10)))?;
    checkpoints.compute("dear", &[], 1000.0, |_| Ok(bytes(10)))?;
    // One worker loads in order, so that it is certain which samples find room.
    let options =
        DatasetOptions::new().name("images").budget(manager.budget().clone()).cost_per_byte(5.0).threads(1);
    let cache = options.build_fn(0..20, |&id: &u8| Tensor::try_full(&[10], id));
    cache.preload().wait();
    let left = || (checkpoints.is_resident("cheap"), cache.stats().samples, checkpoints.is_resident("dear"));
    assert_eq!((left(), manager.stats().other_bytes), ((true, 8, true), 80));

    let activations = pool.get::<u8>(&[30])?;
    assert_eq!(left(), (false, 6, true));
    let in_use = cache.get(&0)?;
    let Err(Error::OutOfMemory(report)) = pool.get::<u8>(&[61]) else { panic!("it cannot fit") };
    assert!(report.holders.contains(&("images".to_owned(), 10)), "{report}");

    drop((activations.keep(), in_use));
    (0..20).for_each(|id| assert_eq!(cache.get(&id).unwrap().sum(), 10 * u64::from(id)));
    assert_eq!((cache.stats().samples, manager.stats().peak_bytes), (10, 100));
    Ok(())
}

#[test]
fn samples_loaded_into_the_pools_tensors_count_once_while_training_goes_on() -> Result<()> {
    let manager = Manager::new(200);
    let pool = manager.pool().clone();
    let cache =
        DatasetOptions::new().budget(manager.budget().clone()).threads(2).build_fn(0..50, move |&id: &u8| {
            let mut sample = pool.get::<u8>(&[10])?;
            sample.fill(id).map(|()| sample.keep())
        });
    for _epoch in 0..3 {
        for (id, sample) in cache.prefetch(0..50).window(4) {
            let (sample, pool) = (sample?, manager.pool().clone());
            manager.checkpoints().compute("x", &[], 1.0, move |_| Ok(pool.zeros::<u8>(&[40])?.keep()))?;
            assert_eq!(sample.sum(), 10 * u64::from(id));
        }
    }
    let stats = manager.stats();
    assert!(cache.stats().hits > 0 && stats.other_bytes == 10 * cache.stats().samples, "{stats:?}");
    Ok(())
}

#[test]
fn a_request_above_the_limit_takes_nothing_back() -> Result<()> {
    let manager = Manager::new(100);
    manager.checkpoints().store("x", bytes(10), 1.0)?;
    drop(manager.pool().get::<u8>(&[10])?);
    assert!(manager.pool().get::<u8>(&[101]).is_err());
    assert_eq!(manager.stats().live_bytes, 20);
    Ok(())
}

#[test]
fn a_recipe_that_panics_gives_its_memory_back() -> Result<()> {
    let manager = Manager::new(100);
    let pool = manager.pool().clone();
    let doomed = move || -> Result<Tensor<u8>> {
        let _scratch = pool.get::<u8>(&[90])?;
        panic!("halfway")
    };
    assert!(matches!(manager.lazy(1.0, doomed.clone())?.get(), Err(Error::Panicked(_))));
    assert!(matches!(
        manager.checkpoints().compute("x", &[], 1.0, move |_| doomed()),
        Err(Error::Panicked(_))
    ));
    assert!(manager.pool().get::<u8>(&[100]).is_ok());
    Ok(())
}

#[test]
fn dropping_the_manager_frees_everything() -> Result<()> {
    let manager = Manager::new(100);
    let (budget, pool) = (manager.budget().clone(), manager.pool().clone());
    manager.checkpoints().compute("x", &[], 1.0, move |_| Ok(pool.get::<u8>(&[10])?.keep()))?;
    let survivor = manager.pool().get::<u8>(&[20])?;
    drop(manager);
    assert_eq!(budget.stats().live_bytes, 20);
    drop(survivor);
    assert_eq!(budget.stats().live_bytes, 0);
    Ok(())
}

#[test]
fn threads_get_right_values_and_never_a_needless_refusal() -> Result<()> {
    const THREADS: u64 = 4;
    const LINKS: u64 = 60;
    // Each thread needs three values at a time, and the first link stays.
    let manager = Manager::new(64 * (3 * THREADS as usize + 4));
    let checkpoints = manager.checkpoints();
    checkpoints.store("0", Tensor::<u64>::zeros(&[8]), 1.0)?;
    for link in 1..=LINKS {
        let pool = manager.pool().clone();
        checkpoints.compute(&link.to_string(), &[&(link - 1).to_string()], 1.0, move |run| {
            let mut next = pool.get::<u64>(&[8])?;
            next.fill(1)?;
            next.add(run.input::<u64>(0)?).map(|()| next.keep())
        })?;
    }
    let lazy = manager.lazy(1.0, || Tensor::try_full(&[8], 7u64))?;
    thread::scope(|scope| {
        for seed in 0..THREADS {
            let (manager, lazy, mut rng) = (&manager, &lazy, fastrand::Rng::with_seed(seed));
            scope.spawn(move || {
                for _ in 0..500 {
                    let link = rng.u64(..=LINKS);
                    assert_eq!(checkpoints.get::<u64>(&link.to_string()).unwrap().sum(), 8 * link);
                    assert_eq!(lazy.get().unwrap().sum(), 56);
                    assert_eq!(manager.pool().zeros::<u8>(&[rng.usize(..128)]).unwrap().sum(), 0);
                }
            });
        }
    });
    assert!(manager.stats().checkpoints.recomputations > 0 && manager.stats().other_bytes == 0);
    Ok(())
}

#[test]
fn a_refused_request_destroys_no_checkpoint() -> Result<()> {
    let manager = Manager::new(100);
    let _weights = manager.pool().zeros::<u8>(&[50])?;
    manager.checkpoints().store("input", manager.pool().zeros::<u8>(&[40])?, 1.0)?;
    assert!(manager.pool().zeros::<u8>(&[60]).is_err());
    manager.checkpoints().get::<u8>("input").map(drop)
}

#[test]
fn a_stored_value_and_a_neighbours_samples_make_room_together() -> Result<()> {
    let whole = tensorheap::arena::Budget::new(100);
    let manager = Manager::with_options_in(whole.child(60), Default::default(), DefaultMemory::default());
    let cache = DatasetOptions::new().budget(whole.clone()).build_fn([], |&(): &()| Ok(bytes(60)));
    manager.checkpoints().store("x", bytes(40), 1.0)?;
    drop(cache.get(&())?);
    assert_eq!(whole.free_bytes(), 0);
    manager.budget().charge(60).map(drop)
}

#[test]
fn a_cheap_stored_value_goes_before_a_dear_one_once_that_is_enough() -> Result<()> {
    let manager = Manager::new(30);
    let [cheap, dear] = [5.0, 9.0].map(|cost| manager.lazy(cost, || Ok(bytes(10))).unwrap());
    manager.checkpoints().store("x", bytes(10), 1.0)?;
    drop((cheap.get()?, dear.get()?));
    let _needed = manager.budget().charge(20)?;
    assert_eq!(
        [manager.checkpoints().contains("x"), cheap.is_computed(), dear.is_computed()],
        [false, false, true]
    );
    Ok(())
}

#[test]
fn storage_that_only_policies_share_counts_once_and_is_given_back() -> Result<()> {
    let manager = Manager::new(100);
    let table = std::sync::Arc::new(manager.lazy(1.0, || Ok(bytes(100)))?);
    let [a, b, c] = [(); 3].map(|()| table.clone());
    let row = manager.lazy(1.0, move || a.get()?.slice(0, ..1, 1))?;
    let cache = DatasetOptions::new().budget(manager.budget().clone()).build_fn([], move |&(): &()| b.get());
    manager.checkpoints().compute("recomputed", &[], 1.0, move |_| c.get())?;
    manager.checkpoints().store("stored", row.get()?, 1.0)?;
    cache.get(&())?;
    assert_eq!((manager.stats().live_bytes, manager.stats().lazy_bytes), (100, 100));
    manager.budget().charge(100).map(drop)
}

#[test]
fn everything_is_had_while_caches_preload_and_other_threads_free() -> Result<()> {
    let manager = Manager::new(64 << 10);
    let options = DatasetOptions::new().budget(manager.budget().child(60 << 10)).threads(2);
    let caches =
        [(); 2].map(|()| options.clone().build_fn(0..100, |_: &u32| Ok((bytes(1000), vec![0u8; 24]))));
    for _ in 0..300 {
        drop([manager.pool().get::<u8>(&[100])?, manager.pool().get::<u8>(&[100])?]);
        manager.checkpoints().store("x", bytes(100), 1.0)?;
        let preloads = caches.each_ref().map(|cache| cache.preload());
        while caches[0].stats().samples < 2 && preloads[0].wait_timeout(std::time::Duration::ZERO).is_none() {
        }
        thread::scope(|scope| {
            scope.spawn(|| (caches[1].clear(), manager.pool().clear(), manager.checkpoints().clear()));
            manager.budget().charge(64 << 10).map(drop)
        })?;
        preloads.iter().for_each(|preload| _ = preload.wait());
    }
    Ok(())
}

/// It holds nothing, and uses a policy to name its cost. It gets that later, so that it can register first.
struct Estimator<P>(OnceLock<P>, fn(&P) -> Option<f64>);

impl<P: Send + Sync> Reclaim for Estimator<P> {
    fn name(&self) -> &str {
        "estimator"
    }
    fn held_bytes(&self) -> usize {
        0
    }
    fn restore_cost(&self) -> Option<f64> {
        self.0.get().and_then(self.1)
    }
    fn reclaim(&self, _: usize) -> usize {
        0
    }
}

#[test]
fn a_request_ends_though_a_reclaimer_refills_the_pool_to_name_its_cost() {
    assert!(ends(|| {
        let cost = |pool: &Pool| pool.zeros::<u8>(&[8]).ok().map(|_scratch| 1.0);
        let (budget, estimator) = (Budget::new(100), Arc::new(Estimator(OnceLock::new(), cost)));
        budget.register(&estimator);
        estimator.0.get_or_init(|| Pool::with_options(PoolOptions::new().budget(budget.clone())));
        let _held = budget.charge(60);
        budget.charge(50).is_err()
    }));
}

#[test]
fn a_request_ends_though_a_reclaimer_restores_shared_storage_to_name_its_cost() -> Result<()> {
    ends(|| {
        let budget = Budget::new(100);
        let cost = |checkpoints: &Checkpointer| checkpoints.get::<u8>("view").ok().and(None);
        let estimator = Arc::new(Estimator(OnceLock::new(), cost));
        budget.register(&estimator);
        let manager = Manager::with_options_in(budget.clone(), PoolOptions::new(), DefaultMemory::default());
        let table = manager.lazy(1e9, || Ok(bytes(40)))?;
        // Evicting it frees nothing, and restoring it charges nothing.
        estimator
            .0
            .get_or_init(|| manager.checkpoints().clone())
            .compute("view", &[], 1.0, move |_| table.get())?;
        let _held = budget.charge(60)?;
        assert!(budget.charge(50).is_err());
        Ok(())
    })
}

#[test]
fn many_values_on_one_storage_all_make_way() -> Result<()> {
    let manager = Manager::new(100);
    let table = Arc::new(manager.lazy(1.0, || Ok(bytes(100)))?);
    let mut views = Vec::new();
    for table in vec![table; 20] {
        views.push(manager.lazy(1.0, move || table.get())?);
    }
    views.iter().try_for_each(|view| view.get().map(drop))?;
    manager.budget().charge(100).map(drop)
}

#[test]
fn nothing_is_lost_to_a_request_that_the_pools_memory_refuses() -> Result<()> {
    let whole = Budget::new(100);
    let (checkpoints, part) = (Checkpointer::with_budget(whole.clone()), whole.child(50));
    checkpoints.store("x", bytes(70), 1.0)?;
    let pool =
        Pool::with_options_in(PoolOptions::new().budget(whole), Budgeted::new(TensorHeap, part.clone()));
    let _held = part.charge(20)?;
    assert!(pool.get::<u8>(&[60]).is_err() && pool.get::<u8>(&[40]).is_err() && checkpoints.contains("x"));
    let _fits = pool.get::<u8>(&[30])?;
    assert_eq!(part.stats().live_bytes, 50);
    Ok(())
}

#[test]
fn nothing_is_lost_for_room_that_another_thread_is_freeing() -> Result<()> {
    struct SlowToDrop(Arc<Barrier>);
    impl Sample for SlowToDrop {
        fn weigh(&self, scale: &mut Scale) {
            scale.add_bytes(50);
        }
    }
    impl Drop for SlowToDrop {
        fn drop(&mut self) {
            self.0.wait();
            thread::sleep(Duration::from_millis(200));
        }
    }
    let (manager, dropping) = (Manager::new(100), Arc::new(Barrier::new(2)));
    let (options, theirs) = (DatasetOptions::new().budget(manager.budget().clone()), dropping.clone());
    let cache = options.build_fn([], move |_: &u8| Ok(SlowToDrop(theirs.clone())));
    manager.checkpoints().store("x", bytes(50), 1.0)?;
    cache.get(&0)?;
    thread::scope(|scope| {
        scope.spawn(|| cache.clear());
        dropping.wait();
        manager.budget().charge(50).map(drop)
    })?;
    assert!(manager.checkpoints().contains("x"));
    Ok(())
}

#[test]
fn a_sample_that_is_not_kept_takes_no_room() -> Result<()> {
    let manager = Manager::new(100);
    let options = DatasetOptions::new().budget(manager.budget().clone());
    let cache = options.build_fn([], |_: &u8| Ok((bytes(30), bytes(30))));
    let (_weights, _served) = (manager.budget().charge(60)?, cache.get(&0)?);
    assert_eq!((cache.stats().samples, manager.stats().live_bytes), (0, 60));
    manager.budget().charge(40).map(drop)
}
