//! Tensors beside ndarray and plain loops, all on the same heap and, for kernels, the same bytes.
//!
//! `cargo bench --features full --bench tensor`

use criterion::{Criterion, SamplingMode, criterion_group, criterion_main};
use ndarray::{Array2, ArrayD, ArrayView1, ArrayViewMut1, Ix2, IxDyn};
use std::hint::black_box;
use std::time::Duration;
use tensorheap::TensorHeap;
use tensorheap::half::{bf16, f16};
use tensorheap::tensor::{Element, Tensor};

#[global_allocator]
static HEAP: TensorHeap = TensorHeap;

/// In the first-level cache, in the second, and in none.
const SIZES: [(&str, usize); 3] = [("4KiB", 1 << 10), ("256KiB", 1 << 16), ("64MiB", 1 << 24)];

fn create(criterion: &mut Criterion) {
    // The value is shown to the optimiser by reference, so that moving it about is not what is timed.
    fn case<T>(criterion: &mut Criterion, name: &str, make: impl Fn([usize; 2]) -> T) {
        let timed = || _ = black_box(&make([black_box(4), black_box(4)]));
        criterion.bench_function(name, |bencher| bencher.iter(timed));
    }
    case(criterion, "create/zeros/tensorheap", |shape| Tensor::<f32>::zeros(&shape));
    case(criterion, "create/zeros/ndarray_dynamic", |shape| ArrayD::<f32>::zeros(IxDyn(&shape)));
    case(criterion, "create/zeros/ndarray_fixed", Array2::<f32>::zeros);
    case(criterion, "create/full/tensorheap", |shape| Tensor::full(&shape, 1.5f32));
    case(criterion, "create/full/ndarray_dynamic", |shape| ArrayD::from_elem(IxDyn(&shape), 1.5f32));
    case(criterion, "create/full/ndarray_fixed", |shape| Array2::from_elem(shape, 1.5f32));
}

/// Times one kernel three ways, at each size, from elements of `U` into `f32`.
fn kernel<U: Element>(
    criterion: &mut Criterion,
    name: &str,
    ours: impl Fn(&mut Tensor<f32>, &Tensor<U>),
    ndarray: impl Fn(&mut ArrayViewMut1<'_, f32>, &ArrayView1<'_, U>),
    plain: impl Fn(&mut [f32], &[U]),
) {
    for (size, len) in SIZES {
        let mut group = criterion.benchmark_group(format!("{name}/{size}"));
        group.sampling_mode(SamplingMode::Flat);
        let mut y = Tensor::full(&[len], 1.0f32);
        let x = Tensor::from_fn(&[len], |index| (index as u8).cast::<U>());
        group.bench_function("tensorheap", |bencher| bencher.iter(|| ours(black_box(&mut y), black_box(&x))));
        let (mut to, from) = (y.as_array_mut().unwrap(), x.as_array().unwrap());
        group.bench_function("ndarray", |bencher| {
            bencher.iter(|| ndarray(black_box(&mut to), black_box(&from)))
        });
        let (to, from) = (y.as_mut_slice().unwrap(), x.as_slice().unwrap());
        group.bench_function("loop", |bencher| bencher.iter(|| plain(black_box(to), black_box(from))));
    }
}

fn zipped<U: Element>(
    criterion: &mut Criterion,
    name: &str,
    ours: impl Fn(&mut Tensor<f32>, &Tensor<U>) -> tensorheap::Result<()>,
    op: impl Fn(&mut f32, &U),
) {
    kernel(
        criterion,
        name,
        |y, x| ours(y, x).unwrap(),
        |y, x| y.zip_mut_with(x, &op),
        |y, x| y.iter_mut().zip(x).for_each(|(y, x)| op(y, x)),
    );
}

fn kernels(c: &mut Criterion) {
    let a = black_box(-1.0f32);
    kernel::<f32>(c, "fill", |y, _| y.fill(a).unwrap(), |y, _| y.fill(a), |y, _| y.fill(a));
    kernel::<f32>(c, "copy", |y, x| y.copy_from(x).unwrap(), |y, x| y.assign(x), <[f32]>::copy_from_slice);
    kernel::<f32>(
        c,
        "scale",
        |y, _| y.scale(a).unwrap(),
        |y, _| *y *= a,
        |y, _| y.iter_mut().for_each(|y| *y *= a),
    );
    kernel::<f32>(
        c,
        "sum",
        |_, x| _ = black_box(x.sum()),
        |_, x| _ = black_box(x.sum()),
        |_, x| _ = black_box(x.iter().sum::<f32>()),
    );
    zipped::<u8>(c, "cast_u8", |y, x| y.copy_from(x), |y, &x| *y = x.into());
    zipped::<f32>(c, "add", |y, x| y.add(x), |y, x| *y += x);
    zipped::<f32>(c, "axpy", |y, x| y.add_scaled(a, x), move |y, x| *y += a * x);
    zipped::<f16>(c, "axpy_f16", |y, x| y.add_scaled(a, x), move |y, x| *y += a * x.to_f32());
    zipped::<bf16>(c, "axpy_bf16", |y, x| y.add_scaled(a, x), move |y, x| *y += a * x.to_f32());
}

fn transpose(criterion: &mut Criterion) {
    for [rows, columns] in [[4096, 4096], [3000, 5000], [300, 300], [1 << 20, 3], [3, 1 << 20]] {
        let mut group = criterion.benchmark_group(format!("transpose/{rows}x{columns}"));
        group.sampling_mode(SamplingMode::Flat);
        let turned = Tensor::from_fn(&[rows, columns], |index| index as f32).transpose(0, 1).unwrap();
        let array = turned.as_array::<Ix2>().unwrap();
        group.bench_function("tensorheap", |bencher| bencher.iter(|| turned.to_contiguous().unwrap()));
        group.bench_function("ndarray", |bencher| bencher.iter(|| array.as_standard_layout().into_owned()));
    }
}

fn brief() -> Criterion {
    let (warm_up, measure) = (Duration::from_millis(500), Duration::from_millis(400));
    Criterion::default().warm_up_time(warm_up).measurement_time(measure).sample_size(10).nresamples(2000)
}

criterion_group!(name = benches; config = brief(); targets = create, kernels, transpose);
criterion_main!(benches);
