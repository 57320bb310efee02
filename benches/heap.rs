//! The heap's fast paths, beside the system allocator's. `benches/peers` measures whole processes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use tensorheap::TensorHeap;

const BATCH: usize = 1000;

fn bytes(size: usize) -> Layout {
    Layout::from_size_align(size, 8).unwrap()
}

/// The layout is hidden from the compiler, so that finding its class is measured too.
fn allocate_and_free(heap: &impl GlobalAlloc, layout: Layout) {
    // SAFETY: the layout is not empty, and the block is freed once, with it.
    unsafe { heap.dealloc(granted(heap.alloc(black_box(layout))), black_box(layout)) };
}

fn allocate_zeroed_and_free(heap: &impl GlobalAlloc, layout: Layout) {
    // SAFETY: as above.
    unsafe { heap.dealloc(granted(heap.alloc_zeroed(black_box(layout))), black_box(layout)) };
}

/// Frees in the order of allocation.
fn allocate_batch_and_free(heap: &impl GlobalAlloc, layout: Layout) {
    // SAFETY: the layout is not empty, and each block is freed once, with it.
    unsafe {
        let blocks: [_; BATCH] = std::array::from_fn(|_| granted(heap.alloc(black_box(layout))));
        blocks.iter().for_each(|&block| heap.dealloc(block, black_box(layout)));
    }
}

/// Doubles a block from 16 bytes up to `layout`, as a growing `Vec` does.
fn double_up_to(heap: &impl GlobalAlloc, layout: Layout) {
    let mut size = black_box(16);
    // SAFETY: each call gets the block that the last returned, with its layout.
    unsafe {
        let mut block = granted(heap.alloc(bytes(size)));
        while size < layout.size() {
            block = granted(heap.realloc(block, bytes(size), 2 * size));
            size *= 2;
        }
        heap.dealloc(block, bytes(size));
    }
}

fn granted(block: *mut u8) -> *mut u8 {
    assert!(!block.is_null());
    black_box(block)
}

/// A macro, so that each allocator gets its own inlined copy of `$work`.
macro_rules! compare {
    ($criterion:expr, $work:ident, $elements:expr, $layouts:expr) => {
        let mut group = $criterion.benchmark_group(stringify!($work));
        group.throughput(Throughput::Elements($elements as u64));
        for layout in $layouts {
            let name = format!("{}@{}", layout.size(), layout.align());
            group.bench_function(BenchmarkId::new("tensorheap", &name), |b| {
                b.iter(|| $work(&TensorHeap, layout))
            });
            group.bench_function(BenchmarkId::new("system", &name), |b| b.iter(|| $work(&System, layout)));
        }
        group.finish();
    };
}

fn fast_paths(criterion: &mut Criterion) {
    let aligned =
        [(256, 64), (4096, 4096)].map(|(size, align)| Layout::from_size_align(size, align).unwrap());
    let plain = [16, 1024, 64 << 10, 1 << 20, 64 << 20].map(bytes);
    compare!(criterion, allocate_and_free, 1, plain.into_iter().chain(aligned));
    compare!(criterion, allocate_zeroed_and_free, 1, [bytes(256)]);
    compare!(criterion, allocate_batch_and_free, BATCH, [64, 1024].map(bytes));
    compare!(criterion, double_up_to, 1, [bytes(4096)]);
    criterion.bench_function("stats", |b| b.iter(tensorheap::stats));
}

criterion_group!(benches, fast_paths);
criterion_main!(benches);
