//! Which calls reach the driver, and in which context.

use cudarc::driver::{DevicePtr, result};
use standin_cuda::Spec;
use tensorheap::device::cuda::Cuda;
use tensorheap::tensor::Tensor;
use tensorheap::{Error, Result};

use crate::rig::{
    BIG, MIB, assert_marked, assert_nothing_is_left, both_kinds, launch, mark, marked, plug, sample,
};

#[test]
fn a_cache_hit_and_a_free_make_no_driver_call() -> Result<()> {
    for gpu in both_kinds().map(plug) {
        let stream = Cuda::new(gpu.ordinal())?.new_stream()?;
        let step =
            || [300, MIB, BIG].into_iter().map(|bytes| stream.alloc::<u8>(bytes)).collect::<Result<Vec<_>>>();
        step()?;
        let before = gpu.report().now;
        (0..10).try_for_each(|_| step().map(drop))?;
        assert_eq!(gpu.report().now, before);
    }
    Ok(())
}

#[test]
fn independent_streams_still_overlap() -> Result<()> {
    let gpu = plug(Spec::default());
    let cuda = Cuda::new(gpu.ordinal())?;
    let (slow, fast) = (cuda.new_stream()?, cuda.new_stream()?);
    drop((marked(&slow, BIG, 0)?, marked(&fast, BIG, 0)?));
    let slow_work = slow.cudarc().record_event(None)?;
    for step in 1..10 {
        drop(marked(&slow, BIG, step)?);
        assert_marked(&fast, &marked(&fast, BIG, step)?, step)?;
    }
    assert!(!slow_work.try_is_complete()?);
    Ok(())
}

#[test]
fn memory_of_finished_work_is_taken_first() -> Result<()> {
    for finished in 0..2 {
        let gpu = plug(Spec::default());
        let cuda = Cuda::new(gpu.ordinal())?;
        let (streams, asking) = ([cuda.new_stream()?, cuda.new_stream()?], cuda.new_stream()?);
        drop((marked(&streams[0], BIG, 1)?, marked(&streams[1], BIG, 1)?));
        let busy_work = streams[1 - finished].cudarc().record_event(None)?;
        streams[finished].synchronize()?;
        assert_marked(&asking, &marked(&asking, BIG, 2)?, 2)?;
        assert_eq!(cuda.stats().reserved_bytes, 2 * BIG);
        assert!(!busy_work.try_is_complete()?, "the busy stream was waited for");
    }
    Ok(())
}

#[test]
fn use_across_known_streams_never_blocks_the_host() -> Result<()> {
    let gpu = plug(Spec::default());
    let cuda = Cuda::new(gpu.ordinal())?;
    let (a, b) = (cuda.new_stream()?, cuda.adopt_stream(cuda.context().new_stream()?)?);
    let before = gpu.report().host_waits;
    let mut buffer = marked(&a, 1024, 1)?;
    for stream in [b.cudarc(), &cuda.context().default_stream(), &cuda.context().per_thread_stream()] {
        stream.memset_zeros(&mut buffer)?;
    }
    assert_eq!(gpu.report().host_waits, before);
    assert_marked(&a, &buffer, 0)
}

#[test]
fn nothing_is_unmapped_under_queued_work_with_another_device_current() -> Result<()> {
    for gpu in both_kinds().map(plug) {
        let other_gpu = plug(Spec::default());
        let (cuda, other) = (Cuda::new(gpu.ordinal())?, Cuda::new(other_gpu.ordinal())?);
        let (a, b) = (cuda.new_stream()?, cuda.new_stream()?);
        let buffer = marked(&a, BIG, 1)?;
        let seen_by_b = sample(&b, &buffer)?;

        other.context().bind_to_thread()?;
        drop(buffer);
        cuda.empty_cache()?;
        drop(a.alloc_zeros::<u8>(2 * BIG)?);
        assert_eq!(result::ctx::get_current()?, Some(other.context().cu_ctx()));

        assert_marked(&b, &seen_by_b, 1)?;
        drop(a.alloc_zeros::<u8>(BIG)?);
        other.context().bind_to_thread()?;
        drop((seen_by_b, a, b, cuda));
        assert_nothing_is_left(&gpu);
    }
    Ok(())
}

#[test]
fn another_devices_streams_and_tensors_are_refused() -> Result<()> {
    let gpus = both_kinds().map(plug);
    let (here, there) =
        (Cuda::new(gpus[0].ordinal())?.new_stream()?, Cuda::new(gpus[1].ordinal())?.new_stream()?);
    let is_refused = |outcome: Result<()>| matches!(outcome, Err(Error::InvalidArgument(_)));
    assert!(is_refused(here.cuda().adopt_stream(there.cudarc().clone()).map(drop)));
    assert!(is_refused(here.alloc::<u8>(9)?.arg(&there).map(drop)));
    let (graph, ()) = here.capture(|capture| {
        assert!(is_refused(capture.fork(&there)));
        Ok(())
    })?;
    assert!(is_refused(launch(&graph, &there)));
    let [mut ours, theirs] = [here, there].map(|stream| Tensor::<f32, _>::zeros_in(&[2], stream));
    assert!(matches!(ours.add(&theirs), Err(Error::WrongDevice(_))));
    Ok(())
}

#[test]
fn a_copy_between_devices_comes_after_the_write_and_before_the_next_owner() -> Result<()> {
    let gpus = both_kinds().map(plug);
    let (here, there) = (Cuda::new(gpus[0].ordinal())?, Cuda::new(gpus[1].ordinal())?.new_stream()?);
    let (home, writer) = (here.new_stream()?, here.new_stream()?);
    let (mut source, mut target) = (home.alloc(1024)?, there.alloc(1024)?);
    mark(writer.cudarc(), &mut source, 1)?;
    there.cudarc().memcpy_dtod(&source, &mut target)?;
    mark(home.cudarc(), &mut source, 2)?;
    assert_marked(&there, &target, 1)?;

    // Another device's stream may also be named to the buffer.
    drop(source.device_ptr(there.cudarc()));
    assert_eq!(gpus[0].report().queued, 0);
    Ok(())
}

#[test]
fn a_full_device_is_out_of_memory_and_other_page_sizes_work() -> Result<()> {
    for granularity in [None, Some(64 << 10), Some(2 * MIB), Some(16 * MIB)] {
        let gpu = plug(Spec { capacity_bytes: 3 * BIG, granularity, ..Spec::default() });
        let stream = Cuda::new(gpu.ordinal())?.new_stream()?;
        let theirs = stream.cudarc().alloc_zeros::<u8>(BIG)?;
        drop(marked(&stream, BIG, 1)?);
        assert!(matches!(stream.alloc::<u8>(2 * BIG + 1), Err(Error::OutOfMemory(_))));
        assert_marked(&stream, &marked(&stream, 2 * BIG, 2)?, 2)?;
        drop(theirs);
    }
    Ok(())
}

#[test]
fn pinning_empties_the_cache_before_it_fails() -> Result<()> {
    let gpu = plug(Spec { capacity_bytes: 4 * MIB, ..Spec::default() });
    let cuda = Cuda::new(gpu.ordinal())?;
    drop(cuda.alloc_pinned::<u8>(2 * MIB)?);
    let _live = cuda.alloc_pinned::<u8>(3 * MIB)?;
    let Err(Error::OutOfMemory(report)) = cuda.alloc_pinned::<u8>(2 * MIB) else { panic!("it fitted") };
    assert_eq!((report.requested, report.live), (2 * MIB, Some(3 * MIB)));
    Ok(())
}
