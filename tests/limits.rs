//! What a policy really holds, by the heap's count. A file of its own, since that is the whole process's.

#![cfg(feature = "policy")]

use std::collections::BTreeMap;
use std::sync::Mutex;

use tensorheap::arena::Budget;
use tensorheap::policy::dataset::{DatasetCache, DatasetOptions, Eviction, Id, Sample};
use tensorheap::policy::{Checkpointer, Manager, Pool, PoolOptions};
use tensorheap::tensor::Tensor;
use tensorheap::{Error, Result, TensorHeap};

#[global_allocator]
static HEAP: TensorHeap = TensorHeap;

const MIB: usize = 1 << 20;
const LIMIT: usize = 8 * MIB;

/// Checks that what `fill` returns holds a good part of the limit, and no more than it and the free bookkeeping, which
/// is one MiB before the heap rounds it up.
#[track_caller]
fn assert_within_limit<T>(fill: impl FnOnce() -> Result<T>) {
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock();
    let live = || tensorheap::stats().live_bytes;
    let (before, _policy) = (live(), fill().unwrap());
    let held = live().saturating_sub(before);
    assert!((LIMIT / 3..LIMIT + 2 * MIB).contains(&held), "{held} bytes are held, beside {before}");
}

fn cache_of<K: Id, V: Sample>(
    ids: impl Iterator<Item = K>,
    load: fn(&K) -> Result<V>,
) -> Result<DatasetCache<K, V>> {
    let cache = DatasetCache::from_fn([], LIMIT, load);
    ids.into_iter().try_for_each(|id| cache.get(&id).map(drop)).map(|()| cache)
}

fn bytes(count: usize) -> Result<Tensor<u8>> {
    Tensor::try_zeros(&[count])
}

#[test]
fn a_million_tiny_samples() {
    assert_within_limit(|| cache_of(0..1_000_000u32, |&id| Ok(id)));
}

#[test]
fn a_few_huge_samples_and_views_of_them() {
    assert_within_limit(|| cache_of(0..9, |_| bytes(3 * MIB)));
    assert_within_limit(|| cache_of(0..9, |_| bytes(3 * MIB)?.slice(0, ..1, 1)));
}

#[test]
fn inline_bytes_beside_a_pointer() {
    assert_within_limit(|| cache_of(0..10_000, |id| Ok(([0u8; 4096], id.to_string()))));
    assert_within_limit(|| cache_of(0..30_000, |id| Ok(([0u8; 500], id.to_string()))));
}

#[test]
fn tiny_tensors_alone_and_in_collections() {
    assert_within_limit(|| cache_of(0..30_000, |_| bytes(1)));
    assert_within_limit(|| cache_of(0..1000, |_| (0..100).map(|_| bytes(1)).collect::<Result<Vec<_>>>()));
    assert_within_limit(|| cache_of(0..10_000, |_| Ok(BTreeMap::from([("label", bytes(1)?)]))));
}

#[test]
fn long_ids() {
    assert_within_limit(|| cache_of((0..5000).map(|id| format!("{id:>4000}")), |_| Ok(0u8)));
}

#[test]
#[cfg(feature = "ndarray")]
fn arrays_that_were_sliced_in_place() {
    assert_within_limit(|| {
        cache_of(0..30, |_| Ok(ndarray::Array1::<u8>::zeros(MIB).slice_move(ndarray::s![..1])))
    });
}

#[test]
#[cfg(feature = "files")]
fn small_tensors_of_large_buffers() {
    assert_within_limit(|| {
        cache_of(0..200, |_| {
            let header = r#"{"label":{"dtype":"U8","shape":[65536],"data_offsets":[0,65536]},
                "image":{"dtype":"U8","shape":[1048576],"data_offsets":[65536,1114112]}}"#;
            let content =
                [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; 1114112]].concat();
            tensorheap::tensor::files::Safetensors::from_bytes(content)?.get("label")
        })
    });
}

#[test]
fn a_shared_budget_counts_the_entries_and_gets_them_back() {
    assert_within_limit(|| {
        let budget = Budget::new(LIMIT);
        let options = DatasetOptions::new().budget(budget.clone()).eviction(Eviction::LeastRecentlyUsed);
        let cache = options.build_fn([], |&id: &u32| Ok(id));
        (0..60_000).try_for_each(|id| cache.get(&id).map(drop))?;
        let mut weights = budget.charge(LIMIT)?;
        weights.resize(LIMIT - 1)?;
        Ok((cache, bytes(weights.bytes())?))
    });
}

#[test]
fn tiny_checkpoints_with_ever_new_names() {
    assert_within_limit(|| {
        let checkpoints = Checkpointer::new(LIMIT);
        (0..40_000).try_for_each(|name| checkpoints.store(&name.to_string(), bytes(1)?, 1.0))?;
        let (lost, kept) = (0..40_000)
            .map(|name| checkpoints.get::<u8>(&name.to_string()))
            .partition::<Vec<_>, _>(Result::is_err);
        assert!(kept.len() > 5000 && lost.iter().all(|error| matches!(error, Err(Error::Evicted(_)))));
        Ok(checkpoints)
    });
}

#[test]
fn tiny_idle_tensors() {
    let filled = |pool: Pool| {
        (0..100_000).try_for_each(|_| bytes(1).map(|tensor| _ = pool.put(tensor))).map(|()| pool)
    };
    assert_within_limit(|| filled(Pool::with_options(PoolOptions::new().max_bytes(LIMIT))));
    assert_within_limit(|| filled(Manager::new(LIMIT).pool().clone()));
}
