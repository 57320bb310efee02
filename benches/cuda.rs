//! The allocator against `cuMemAlloc` and `cuMemAllocAsync`, the cost of moving pages, and the kernels' speed.
//!
//! ```sh
//! TENSORHEAP_GPU=real cargo bench --features cuda --bench cuda
//! ```
//!
//! Without the variable it makes one short pass on the stand-in driver, to show that it works.

use std::hint::black_box;
use std::time::Instant;

use cudarc::driver::{result, sys};
use tensorheap::Result;
use tensorheap::device::cuda::{Buffer, Cuda, Stream};
use tensorheap::half::bf16;
use tensorheap::tensor::Tensor;

const MIB: usize = 1 << 20;

/// How much work to do.
struct Effort {
    rounds: usize,
    allocations: usize,
    elements: usize,
}

fn main() -> Result<()> {
    let is_real = standin_cuda::is_real();
    if !is_real && !standin_cuda::load() {
        return Ok(());
    }
    let cuda = Cuda::new(0)?;
    // For the calls that go to the driver directly.
    cuda.context().bind_to_thread()?;
    let name = cuda.context().name()?;
    assert_eq!(name != standin_cuda::DEVICE_NAME, is_real, "the wrong driver answered, as {name:?}");
    let effort = if is_real {
        Effort { rounds: 9, allocations: 1000, elements: 64 << 20 }
    } else {
        println!("This is no GPU, so these times mean nothing. Set TENSORHEAP_GPU=real.");
        Effort { rounds: 1, allocations: 20, elements: 256 }
    };
    println!("{name}: medians of {} interleaved rounds, after one to warm up", effort.rounds);
    let stream = cuda.new_stream()?;
    allocations(&stream, &effort)?;
    page_moves(&stream, &effort)?;
    busy_moves(&stream, &effort)?;
    kernels(&stream, &effort)
}

/// The median of each figure that a round gives.
fn medians(effort: &Effort, mut round: impl FnMut() -> Result<Vec<f64>>) -> Result<Vec<f64>> {
    let figures = round()?.len();
    let rounds = (0..effort.rounds).map(|_| round()).collect::<Result<Vec<_>>>()?;
    let median = |index: usize| {
        let mut column: Vec<_> = rounds.iter().map(|round| round[index]).collect();
        column.sort_by(f64::total_cmp);
        column[column.len() / 2]
    };
    Ok((0..figures).map(median).collect())
}

/// The microseconds until `work` has returned and the stream has finished.
fn time<R>(stream: &Stream, work: impl FnOnce() -> Result<R>) -> Result<(f64, R)> {
    stream.synchronize()?;
    let start = Instant::now();
    let result = work()?;
    stream.synchronize()?;
    Ok((start.elapsed().as_secs_f64() * 1e6, result))
}

fn print_row(name: &str, figures: &[f64]) {
    println!("{name:<44}{}", figures.iter().map(|figure| format!("{figure:>17.3}")).collect::<String>());
}

/// Allocates each size in turn into one of `live` slots, and frees what was there.
struct Workload {
    name: &'static str,
    sizes: Vec<usize>,
    live: usize,
    /// Whether a little work is queued on each block, so that frees find the stream busy.
    is_used: bool,
}

impl Workload {
    /// The microseconds for each allocation and its free.
    fn run<B>(
        &self,
        stream: &Stream,
        allocate: impl Fn(usize) -> Result<(u64, B)>,
        free: impl Fn(B) -> Result<()>,
    ) -> Result<f64> {
        let mut slots: Vec<_> = (0..self.live).map(|_| None).collect();
        let (micros, ()) = time(stream, || {
            for (index, &bytes) in self.sizes.iter().enumerate() {
                let slot = &mut slots[index % self.live];
                slot.take().map_or(Ok(()), &free)?;
                let (address, block) = allocate(black_box(bytes))?;
                if self.is_used {
                    // SAFETY: every block has this many bytes, and is freed in the order of this stream.
                    unsafe { result::memset_d8_async(address, 0, 512, stream.cudarc().cu_stream()) }?;
                }
                *slot = Some(black_box(block));
            }
            slots.into_iter().flatten().try_for_each(&free)
        })?;
        Ok(micros / self.sizes.len() as f64)
    }
}

fn allocations(stream: &Stream, effort: &Effort) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let mixed: Vec<_> =
        (0..effort.allocations).map(|_| (9.0 + 18.0 * random.f64()).exp2() as usize).collect();
    let one_size = |name, bytes| Workload { name, sizes: vec![bytes; mixed.len()], live: 1, is_used: false };
    let workloads = [
        one_size("512 B", 512),
        one_size("1 MiB", MIB),
        one_size("64 MiB", 64 * MIB),
        Workload { name: "512 B to 128 MiB, 64 live", sizes: mixed.clone(), live: 64, is_used: false },
        Workload { name: "the same, with work on each", sizes: mixed.clone(), live: 64, is_used: true },
    ];

    let (raw, pool) = (stream.cudarc().cu_stream(), keeping_pool(stream.cuda()));
    let peer = if pool.is_some() { "cuMemAllocAsync" } else { "" };
    println!(
        "\n{:<44}{:>17}{:>17}{peer:>17}",
        "µs for an allocation and its free", "tensorheap", "cuMemAlloc"
    );
    let ours = |bytes| stream.alloc::<u8>(bytes).map(|buffer| (buffer.address(), buffer));
    let twice = |address| (address, address);
    for workload in workloads {
        // SAFETY: each block is freed once, by the call that matches its allocation, and after its work.
        let round = || unsafe {
            let free_plain = |address| {
                if workload.is_used {
                    stream.synchronize()?;
                }
                Ok(result::free_sync(address)?)
            };
            let mut figures = vec![
                workload.run(stream, ours, |_| Ok(()))?,
                workload.run(stream, |bytes| Ok(twice(result::malloc_sync(bytes)?)), free_plain)?,
            ];
            if pool.is_some() {
                let allocate = |bytes| Ok(twice(result::malloc_async(raw, bytes)?));
                figures
                    .push(workload.run(stream, allocate, |address| Ok(result::free_async(address, raw)?))?);
            }
            Ok(figures)
        };
        print_row(workload.name, &medians(effort, round)?);
    }
    if let Some(pool) = pool {
        // SAFETY: the pool is the device's own.
        unsafe { sys::cuMemPoolTrimTo(pool, 0) }.result()?;
    }
    stream.cuda().empty_cache()
}

/// The pool behind `cuMemAllocAsync`, if the device has one, at its fastest: by default it would give its memory
/// back at every wait.
fn keeping_pool(cuda: &Cuda) -> Option<sys::CUmemoryPool> {
    let (mut pool, mut keep_all) = (std::ptr::null_mut(), u64::MAX);
    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: `pool` is a place for the answer, and this attribute is a `u64`.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, cuda.context().cu_device()).result().ok()?;
        sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut keep_all).cast()).result().ok()?;
    }
    Some(pool)
}

/// Frees every other block of a row, and under a limit asks for one block as large as all the holes.
fn page_moves(stream: &Stream, effort: &Effort) -> Result<()> {
    const HOLES: usize = 8;
    let cuda = stream.cuda();
    let columns = ["new pages", "moved pages", "the same again", "giving back"];
    println!("\n{:<44}{}", "µs for each 2 MiB", columns.map(|name| format!("{name:>17}")).concat());
    for hole in [2 * MIB, 8 * MIB, 64 * MIB] {
        let bytes = HOLES * hole;
        let mut has_moved = true;
        let figures = medians(effort, || {
            let (grow, _) = time(stream, || stream.alloc::<u8>(bytes))?;
            cuda.empty_cache()?;

            let row = (0..2 * HOLES).map(|_| stream.alloc(hole)).collect::<Result<Vec<Buffer<u8>>>>()?;
            let kept: Vec<_> = row.into_iter().step_by(2).collect();
            let before = cuda.stats();
            cuda.set_limit(Some(before.reserved_bytes))?;
            let (first, _) = time(stream, || stream.alloc::<u8>(bytes))?;
            has_moved &= cuda.stats().moved_bytes > before.moved_bytes;
            let (again, _) = time(stream, || stream.alloc::<u8>(bytes))?;
            cuda.set_limit(None)?;

            drop(kept);
            let (release, ()) = time(stream, || cuda.empty_cache())?;
            Ok([grow, first, again, release / 2.0].map(|micros| micros / (bytes / (2 * MIB)) as f64).to_vec())
        })?;
        if !has_moved {
            println!("this device cannot move pages");
            break;
        }
        print_row(&format!("{HOLES} holes of {} MiB", hole / MIB), &figures);
    }
    Ok(())
}

/// Setting access may wait for the device. If it does, a move beside queued work takes as long as that work.
fn busy_moves(stream: &Stream, effort: &Effort) -> Result<()> {
    let cuda = stream.cuda();
    let mut busy = Tensor::<f32, _>::try_zeros_in(&[effort.elements], cuda.new_stream()?)?;
    let figures = medians(effort, || {
        let mut figures = Vec::new();
        for kernels in [0, effort.allocations / 10] {
            cuda.empty_cache()?;
            let row = (0..8).map(|_| stream.alloc(64 * MIB)).collect::<Result<Vec<Buffer<u8>>>>()?;
            let _kept: Vec<_> = row.into_iter().step_by(2).collect();
            (0..kernels).try_for_each(|_| busy.scale(0.5))?;
            figures.push(time(stream, || stream.alloc::<u8>(192 * MIB))?.0);
            let start = Instant::now();
            busy.stream().synchronize()?;
            figures.extend((kernels > 0).then(|| start.elapsed().as_secs_f64() * 1e6));
        }
        Ok(figures)
    })?;
    let columns = ["idle device", "busy device", "work left"];
    println!("\n{:<44}{}", "µs", columns.map(|name| format!("{name:>17}")).concat());
    print_row("moving 192 MiB", &figures);
    drop(busy);
    cuda.empty_cache()
}

fn kernels(stream: &Stream, effort: &Effort) -> Result<()> {
    let shape = [effort.elements];
    let mut y = Tensor::<f32, _>::try_zeros_in(&shape, stream.clone())?;
    let x = Tensor::try_full_in(&shape, 1.0f32, stream.clone())?;
    let narrow = Tensor::try_full_in(&shape, bf16::ONE, stream.clone())?;
    let names =
        ["the driver's copy of f32", "y += a * x from f32", "y += a * x from bf16", "y *= a", "f32 to bf16"];
    let figures = medians(effort, || {
        // Each with the bytes that it reads and writes for an element.
        let times = [
            (8, time(stream, || y.copy_from(&x))?),
            (12, time(stream, || y.add_scaled(0.5, &x))?),
            (10, time(stream, || y.add_scaled(0.5, &narrow))?),
            (8, time(stream, || y.scale(0.5))?),
            (6, time(stream, || y.cast::<bf16>().map(drop))?),
        ];
        Ok(times.map(|(bytes, (micros, ()))| (bytes * effort.elements) as f64 / micros / 1e3).to_vec())
    })?;
    println!("\n{:<44}{:>17}", format!("{} elements", effort.elements), "GB/s");
    names.iter().zip(figures).for_each(|(name, figure)| print_row(name, &[figure]));
    Ok(())
}
