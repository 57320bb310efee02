use std::ptr::NonNull;
use std::sync::{Arc, LazyLock, Mutex};
use std::thread;

use tensorheap::allocator_api2::alloc::{AllocError, Allocator, Global, Layout};
use tensorheap::allocator_api2::vec;
use tensorheap::arena::{Budget, Budgeted};
use tensorheap::policy::{Pool, PoolOptions};
use tensorheap::tensor::Tensor;
use tensorheap::{Error, Result, TensorHeap};

use crate::bytes;
use crate::counting::allocator_calls;

#[test]
fn a_zeroed_request_is_zero_after_reuse() -> Result<()> {
    let pool = Pool::new();
    pool.get::<f32>(&[100])?.fill(7.0)?;
    assert_eq!(*pool.zeros::<f32>(&[100])?, Tensor::zeros(&[100]));
    assert_eq!(pool.stats().hits, 1);
    Ok(())
}

#[test]
fn stale_bytes_never_become_invalid_bools() -> Result<()> {
    let pool = Pool::new();
    pool.get::<u8>(&[64])?.fill(0xAB)?;
    assert_eq!(pool.get::<bool>(&[64])?.cast::<u8>()?, bytes(64));
    Ok(())
}

#[test]
fn one_miss_and_one_hit_is_a_half() -> Result<()> {
    let pool = Pool::new();
    drop(pool.get::<f32>(&[2, 3])?);
    drop(pool.get::<f32>(&[2, 3])?);
    drop(pool.get::<u8>(&[5])?);
    let sizes = pool.stats_by_size();
    assert_eq!((sizes[&24].hit_ratio(), sizes[&24].pooled_bytes, sizes[&5].hit_ratio()), (0.5, 24, 0.0));
    let total = pool.stats();
    assert_eq!((total.operations(), total.returns, total.pooled_tensors, total.pooled_bytes), (3, 3, 2, 29));
    Ok(())
}

#[test]
fn reuse_goes_by_size_and_warmest_first() -> Result<()> {
    let pool = Pool::new();
    let (cold, warm) = (pool.get::<f32>(&[4, 4])?, pool.get::<u8>(&[64])?);
    let addresses = [warm.as_slice()?.as_ptr().addr(), cold.as_slice()?.as_ptr().addr()];
    drop((cold, warm));
    let (first, second) = (pool.get::<f64>(&[2, 2, 2])?, pool.get::<i16>(&[32])?);
    assert_eq!([first.as_slice()?.as_ptr().addr(), second.as_slice()?.as_ptr().addr()], addresses);
    Ok(())
}

#[test]
fn storage_under_a_live_view_is_not_reused() -> Result<()> {
    let pool = Pool::new();
    let mut tensor = pool.get::<f32>(&[2, 2])?;
    tensor.fill(7.0)?;
    let view = tensor.transpose(0, 1)?;
    drop(tensor);
    assert!(!pool.zeros::<f32>(&[2, 2])?.shares_storage_with(&view));
    assert_eq!(view.sum(), 28.0);
    // The last owner can return it, and nothing of the view is left on the next user's tensor.
    assert!(pool.put(view));
    assert!(pool.get::<f32>(&[2, 2])?.is_contiguous());
    Ok(())
}

#[test]
fn returning_two_handles_pools_one_storage() -> Result<()> {
    let pool = Pool::new();
    let tensor = pool.get::<f32>(&[4])?.keep();
    assert!(!pool.put(tensor.clone()) && pool.put(tensor));
    assert!(!pool.get::<f32>(&[4])?.shares_storage_with(&*pool.get::<f32>(&[4])?));
    Ok(())
}

#[test]
fn ten_thousand_shapes_stay_under_the_byte_cap() -> Result<()> {
    let pool = Pool::with_options(PoolOptions::new().max_bytes(100_000));
    for len in 1..=10_000 {
        drop(pool.get::<u8>(&[len])?);
        assert!(pool.stats().pooled_bytes <= 100_000);
    }
    let sizes = pool.stats_by_size();
    assert!(sizes.len() < 5_000, "statistics grow without bound");
    let kept = sizes.iter().filter(|(_, size)| size.pooled_tensors > 0).map(|(&bytes, _)| bytes);
    assert!(kept.eq(9_991..=10_000));
    Ok(())
}

#[test]
fn trimming_by_half_keeps_half_the_contents() -> Result<()> {
    let pool = Pool::with_options(PoolOptions::new().max_per_size(50));
    drop((0..20).map(|_| pool.get::<f32>(&[8])).collect::<Result<Vec<_>>>()?);
    for share in [-0.1, 1.1, f64::NAN] {
        assert!(matches!(pool.trim(share), Err(Error::InvalidArgument(_))));
    }
    assert_eq!((pool.trim(1.0)?, pool.trim(0.5)?, pool.stats().pooled_tensors), (0, 320, 10));
    assert_eq!((pool.clear(), pool.stats().pooled_tensors), (320, 0));
    Ok(())
}

#[test]
fn limits_on_count_and_size_hold() -> Result<()> {
    let pool = Pool::with_options(PoolOptions::new().max_per_size(2).max_tensor_bytes(100));
    for len in [100, 100, 100, 101, 7, 0] {
        pool.put(bytes(len));
    }
    assert_eq!((pool.stats().pooled_tensors, pool.stats().pooled_bytes), (3, 207));
    assert!(!Pool::with_options(PoolOptions::new().max_per_size(0)).put(bytes(1)));
    Ok(())
}

#[test]
fn scalars_and_empty_tensors_work_and_overflow_is_an_error() -> Result<()> {
    let pool = Pool::new();
    assert_eq!((pool.zeros::<f32>(&[])?.len(), pool.zeros::<f32>(&[3, 0])?.len()), (1, 0));
    assert!(matches!(pool.get::<f64>(&[usize::MAX / 4]), Err(Error::Shape(_))));
    Ok(())
}

#[test]
fn a_warm_pool_calls_no_allocator() {
    for options in [PoolOptions::new(), PoolOptions::new().budget(Budget::new(1 << 20))] {
        let pool = Pool::with_options_in(options, Global);
        let step = || {
            let tensors = [[8, 8], [4, 16], [3, 5]].map(|shape| pool.zeros::<f32>(&shape).unwrap());
            drop(tensors[0].transpose(0, 1));
        };
        assert!(allocator_calls(step) > 0);
        // Two tensors of one size change places, and each gets its reference count once.
        step();
        assert_eq!(allocator_calls(|| (0..100).for_each(|_| step())), 0);
    }
}

#[test]
fn storage_from_elsewhere_is_charged_or_refused() -> Result<()> {
    let budget = Budget::new(100);
    let pool = Pool::with_options(PoolOptions::new().budget(budget.clone()));
    assert!(pool.put(bytes(60)) && !pool.put(bytes(60)));
    let mut swapped = pool.get::<u8>(&[1])?;
    *swapped = bytes(50);
    drop(swapped);
    assert_eq!((pool.stats().pooled_bytes, budget.stats().live_bytes), (60, 60));
    Ok(())
}

#[test]
fn a_budgeted_memory_takes_idle_storage_back() -> Result<()> {
    let memory = Budgeted::new(TensorHeap, Budget::new(100));
    let pool = Pool::new_in(memory.clone());
    drop(pool.get::<u8>(&[80])?);
    Tensor::<u8, _>::try_zeros_in(&[80], memory)?;
    assert_eq!(pool.stats().pooled_bytes, 0);
    Ok(())
}

#[test]
fn threads_never_share_a_tensor() {
    let pool = Pool::with_options(PoolOptions::new().max_per_size(3));
    thread::scope(|scope| {
        for mark in 1..=4u32 {
            let pool = &pool;
            scope.spawn(move || {
                for _ in 0..500 {
                    let mut tensor = pool.zeros::<u32>(&[16]).unwrap();
                    assert_eq!(tensor.sum(), 0);
                    tensor.fill(mark).unwrap();
                    thread::yield_now();
                    assert_eq!(tensor.sum(), 16 * u64::from(mark));
                }
            });
        }
    });
    assert_eq!(pool.stats().operations(), 2_000);
}

#[test]
fn only_storage_of_its_own_budgets_is_kept() -> Result<()> {
    let (ours, theirs) = (Budget::new(1000), Budget::new(1000));
    let under =
        |budget: &Budget| Tensor::<u8, _>::try_zeros_in(&[1000], Budgeted::new(TensorHeap, budget.clone()));
    let pool = Pool::new_in(Budgeted::new(TensorHeap, ours.clone()));
    assert!(!pool.put(under(&theirs)?) && !pool.put(under(&ours.child(1000))?) && pool.put(under(&ours)?));
    let tensor = pool.zeros::<u8>(&[1000])?;
    tensor.charge_to(&theirs)?;
    drop(tensor);
    assert_eq!(
        (pool.stats().pooled_bytes, ours.stats().live_bytes, theirs.stats().live_bytes),
        (1000, 1000, 0)
    );
    Ok(())
}

#[test]
fn only_storage_of_its_own_allocator_is_kept() -> Result<()> {
    static HEAPS: [TensorHeap; 2] = [TensorHeap; 2];
    let pool = Pool::new_in(&HEAPS[0]);
    assert!(
        !pool.put(Tensor::<u8, _>::try_zeros_in(&[8], &HEAPS[1])?) && pool.put(pool.get::<u8>(&[8])?.keep())
    );
    Ok(())
}

#[test]
fn a_budget_around_both_the_pool_and_its_memory_counts_once() -> Result<()> {
    let whole = Budget::new(100);
    let parts = [whole.child(100), whole.child(100)];
    let pool = Pool::with_options_in(
        PoolOptions::new().budget(parts[0].clone()),
        Budgeted::new(TensorHeap, parts[1].clone()),
    );
    let live = || [&whole, &parts[0], &parts[1]].map(|budget| budget.stats().live_bytes);
    let tensor = pool.get::<u8>(&[100])?.keep();
    assert_eq!(live(), [100; 3]);
    drop(tensor);
    let _full = parts[1].charge(1)?;
    assert!(pool.get::<u8>(&[100]).is_err() && live() == [1, 0, 1]);
    Ok(())
}

#[test]
fn allocators_behind_references_are_not_taken_for_their_budget() -> Result<()> {
    static HEAPS: [TensorHeap; 2] = [TensorHeap; 2];
    static MEMORIES: LazyLock<[Budgeted<&TensorHeap>; 2]> = LazyLock::new(|| {
        let budget = Budget::unlimited();
        HEAPS.each_ref().map(|heap| Budgeted::new(heap, budget.clone()))
    });
    assert!(!Pool::new_in(&MEMORIES[0]).put(Tensor::<u8, _>::try_zeros_in(&[8], &MEMORIES[1])?));
    Ok(())
}

/// Keeps a record beside its latest block, in the same memory.
#[derive(Clone)]
struct Recording(Budgeted<Global>, Arc<Mutex<vec::Vec<u8, Budgeted<Global>>>>);

// SAFETY: it forwards.
unsafe impl Allocator for Recording {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let mut record = self.1.lock().unwrap();
        *record = vec::Vec::new_in(self.0.clone());
        record.try_reserve_exact(32).map_err(|_| AllocError)?;
        self.0.allocate(layout)
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { self.0.deallocate(block, layout) }
    }
}

#[test]
fn what_its_allocator_takes_and_frees_on_the_side_counts_in_full() -> Result<()> {
    let budget = Budget::new(1000);
    let memory = Budgeted::new(Global, budget.clone());
    let memory = Recording(memory.clone(), Arc::new(Mutex::new(vec::Vec::new_in(memory))));
    let pool = Pool::with_options_in(PoolOptions::new().budget(budget.clone()), memory);
    let tensors = [pool.get::<u8>(&[10])?, pool.get::<u8>(&[20])?];
    assert_eq!(budget.stats().live_bytes, 10 + 20 + 32);
    drop((tensors, pool));
    assert_eq!(budget.stats().live_bytes, 0);
    Ok(())
}
