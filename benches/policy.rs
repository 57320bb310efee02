//! The aggregator and the pool beside what a program would do without them, on the same heap, and the cost
//! of eviction as the number of values grows.
//!
//! `cargo bench --bench policy`

use std::hint::black_box;

use criterion::{Criterion, SamplingMode, criterion_group, criterion_main};
use ndarray::Array1;
use tensorheap::TensorHeap;
use tensorheap::policy::{Aggregator, Checkpointer, Manager, Pool};
use tensorheap::tensor::Tensor;

#[global_allocator]
static HEAP: TensorHeap = TensorHeap;

/// The mean of eight gradients of 16 MiB. Each contender only borrows them.
fn aggregator(criterion: &mut Criterion) {
    const LEN: usize = 4 << 20;
    let tensors: Vec<_> = (0..8u8).map(|value| Tensor::full(&[LEN], f32::from(value))).collect();
    let arrays: Vec<_> = tensors.iter().map(|tensor| ndarray::aview1(tensor.as_slice().unwrap())).collect();
    let count = arrays.len() as f32;

    let mut group = criterion.benchmark_group("aggregator");
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    group.bench_function("tensorheap", |bencher| {
        bencher.iter(|| {
            let mut aggregator = Aggregator::<f32>::new();
            tensors.iter().for_each(|gradient| aggregator.add(gradient).unwrap());
            aggregator.mean().unwrap()
        })
    });
    group.bench_function("ndarray_buffered", |bencher| {
        bencher.iter(|| {
            let buffer: Vec<Array1<f32>> = arrays.iter().map(|gradient| gradient.to_owned()).collect();
            &buffer.into_iter().reduce(|sum, gradient| &sum + &gradient).unwrap() / count
        })
    });
    group.bench_function("ndarray_in_place", |bencher| {
        bencher.iter(|| {
            let mut sum = Array1::zeros(LEN);
            arrays.iter().for_each(|gradient| sum += gradient);
            &sum / count
        })
    });
}

/// One more value into a full checkpointer, which evicts another. Costs span three orders of magnitude.
fn eviction(criterion: &mut Criterion) {
    const VALUE_BYTES: usize = 64;
    for resident in [100, 10_000, 100_000] {
        let (checkpoints, mut rng) = (Checkpointer::new(resident * VALUE_BYTES), fastrand::Rng::with_seed(0));
        let mut count = 0usize;
        let mut extend = || {
            // Chains of 16, so that there are neighbours to weigh; a ring of names, so that the graph is bounded.
            let [name, before] = [count, count.wrapping_sub(1)].map(|at| (at % (2 * resident)).to_string());
            let inputs = if count.is_multiple_of(16) { &[][..] } else { &[&*before] };
            count += 1;
            let cost = 1000f64.powf(rng.f64());
            checkpoints.compute(&name, inputs, cost, |_| Tensor::<u8>::try_zeros(&[VALUE_BYTES])).unwrap()
        };
        let mut is_full = false;
        criterion.bench_function(&format!("eviction/{resident}"), |bencher| {
            if !std::mem::replace(&mut is_full, true) {
                (0..2 * resident).for_each(|_| drop(extend()));
            }
            bencher.iter(&mut extend)
        });
    }
}

/// Getting a tensor and dropping it.
fn pool(criterion: &mut Criterion) {
    let (pool, manager) = (Pool::new(), Manager::new(1 << 30));
    for (size, len) in [("4KiB", 1 << 10), ("1MiB", 1 << 18)] {
        let mut group = criterion.benchmark_group(format!("pool/{size}"));
        let mut case = |name: &str, run: &dyn Fn(&[usize])| {
            group.bench_function(name, |bencher| bencher.iter(|| run(black_box(&[len]))));
        };
        case("get", &|shape| _ = black_box(&pool.get::<f32>(shape)));
        case("get_managed", &|shape| _ = black_box(&manager.pool().get::<f32>(shape)));
        case("zeros", &|shape| _ = black_box(&pool.zeros::<f32>(shape)));
        case("heap_zeros", &|shape| _ = black_box(&Tensor::<f32>::zeros(shape)));
    }
}

criterion_group!(benches, aggregator, eviction, pool);
criterion_main!(benches);
