//! A new user's program, which `.ci/heavy/package` builds outside the checkout.

use tensorheap::TensorHeap;
use tensorheap::policy::Manager;
use tensorheap::policy::dataset::DatasetOptions;
use tensorheap::tensor::Tensor;

#[global_allocator]
static HEAP: TensorHeap = TensorHeap;

fn main() -> tensorheap::Result<()> {
    let plain = vec![1u8; 4 << 20];
    assert!(tensorheap::stats().live_bytes >= plain.len());

    let mut placed = tensorheap::allocator_api2::vec::Vec::new_in(TensorHeap);
    placed.extend(0..1000u32);
    assert_eq!((placed[999], placed.as_ptr().addr() % 64), (999, 0));

    let mut matrix = Tensor::<f32>::try_zeros(&[2, 3])?;
    matrix.fill(0.5)?;
    assert_eq!(matrix.transpose(0, 1)?.get(&[2, 1]), Some(0.5));

    // Room for one of these tensors, so the second evicts the first.
    let manager = Manager::new(6000);
    let pool = manager.pool().clone();
    manager.checkpoints().compute("ones", &[], 1.0, move |_| {
        let mut ones = pool.get::<f32>(&[1024])?;
        ones.fill(1.0)?;
        Ok(ones.keep())
    })?;
    drop(manager.pool().zeros::<f32>(&[1024])?);
    assert_eq!(manager.checkpoints().get::<f32>("ones")?.sum(), 1024.0);
    assert_eq!(manager.stats().peak_bytes, 4096);

    let samples = DatasetOptions::new().build_fn(0..10, |&len: &usize| Tensor::<u8>::try_zeros(&[len]));
    assert_eq!((samples.get(&7)?.len(), samples.get(&7)?.len(), samples.stats().loads), (7, 7, 1));
    Ok(())
}
