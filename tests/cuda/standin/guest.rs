//! Sharing a process and a device with other libraries.

use std::thread;

use cudarc::driver::sys::CUstreamCaptureMode::{
    CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_RELAXED,
};
use cudarc::driver::{CudaContext, result, sys};
use standin_cuda::{Spec, VERSION_VARIABLE};
use tensorheap::device::cuda::Cuda;
use tensorheap::tensor::Tensor;
use tensorheap::{Error, Result};

use crate::rig::{
    BIG, assert_marked, assert_nothing_is_left, both_kinds, is_own_process, mark, marked, plug,
};

const ANY_GRAPH_FLAGS: sys::CUgraphInstantiate_flags =
    sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;

#[test]
fn a_capture_begun_behind_our_back_gets_none_of_our_memory() -> Result<()> {
    let gpu = plug(Spec::default());
    let stream = Cuda::new(gpu.ordinal())?.new_stream()?;
    let mut buffer = marked(&stream, 1024, 1)?;
    stream.cudarc().begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED)?;
    assert!(buffer.arg(&stream).is_err() && stream.alloc_zeros::<u8>(9).is_err());
    assert!(stream.capture(|_| Ok(())).is_err());
    assert_eq!(gpu.take_violation(), None);
    // cudarc's own calls get a null pointer, and we void the capture, by the wait that it forbids.
    assert!(stream.cudarc().memset_zeros(&mut buffer).is_err());
    assert!(gpu.take_violation().is_some_and(|violation| violation.contains("capturing")));
    assert!(stream.cuda().context().check_err().is_err());
    // SAFETY: the stream is alive.
    assert!(unsafe { result::stream::end_capture(stream.cudarc().cu_stream()) }.is_err());
    assert_marked(&stream, &buffer, 1)
}

#[test]
fn growing_does_not_void_another_librarys_capture() -> Result<()> {
    for gpu in both_kinds().map(plug) {
        let cuda = Cuda::new(gpu.ordinal())?;
        let (ours, theirs) = (cuda.new_stream()?, cuda.context().new_stream()?);
        theirs.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        drop((ours.alloc::<u8>(BIG)?, cuda.alloc_pinned::<u8>(9)?));
        cuda.empty_cache()?;
        assert_eq!(gpu.take_violation(), None);
        // The thread is back in its own mode.
        assert!(theirs.alloc_zeros::<u8>(1).is_err() && gpu.take_violation().is_some());
        assert!(theirs.end_capture(ANY_GRAPH_FLAGS)?.is_some());
    }
    Ok(())
}

#[test]
fn a_capture_ended_behind_our_back_runs_no_more_work() -> Result<()> {
    let gpu = plug(Spec::default());
    let stream = Cuda::new(gpu.ordinal())?.new_stream()?;
    let outcome = stream.capture(|_| {
        stream.cudarc().end_capture(ANY_GRAPH_FLAGS)?;
        assert!(matches!(stream.alloc_zeros::<u8>(9), Err(Error::InvalidArgument(_))));
        Ok(())
    });
    assert!(matches!(outcome, Err(Error::InvalidArgument(_))));
    assert_marked(&stream, &marked(&stream, 1024, 1)?, 1)
}

#[test]
fn opening_and_making_streams_neither_wait_nor_void_a_capture() -> Result<()> {
    let gpu = plug(Spec::default());
    let theirs = CudaContext::new(gpu.ordinal())?.new_stream()?;
    theirs.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let (waits, cuda) = (gpu.report().host_waits, Cuda::new(gpu.ordinal())?);
    (0..3).try_for_each(|_| cuda.new_stream().map(drop))?;
    assert_eq!(gpu.report().host_waits, waits);
    assert!(theirs.end_capture(ANY_GRAPH_FLAGS)?.is_some());
    Ok(())
}

#[test]
fn a_capture_of_one_of_our_streams_fails_no_other_and_survives() -> Result<()> {
    // While the per-thread stream is captured, the legacy stream may not be used either.
    for (spec, is_legacy) in both_kinds().into_iter().flat_map(|spec| [(spec, false), (spec, true)]) {
        let gpu = plug(spec);
        let cuda = Cuda::new(gpu.ordinal())?;
        let (ours, blocked) =
            (cuda.new_stream()?, if is_legacy { cuda.default_stream() } else { cuda.new_stream()? });
        let captured = if is_legacy { cuda.context().per_thread_stream() } else { blocked.cudarc().clone() };
        let (stuck, mut copy) = (marked(&blocked, 1024, 1)?, ours.alloc::<u8>(1024)?);
        drop(marked(&blocked, BIG, 1)?);

        captured.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        assert_eq!(Tensor::try_full_in(&[2], 2u8, ours.clone())?.to_host()?.as_slice()?, [2; 2]);
        drop((ours.alloc_zeros::<u8>(BIG)?, cuda.new_stream()?.alloc_zeros::<u8>(BIG)?));
        cuda.empty_cache()?;
        // Nothing can tell whether its write has finished.
        assert!(ours.cudarc().memcpy_dtod(&stuck, &mut copy).is_err());
        assert!(captured.end_capture(ANY_GRAPH_FLAGS)?.is_some());
        assert_marked(&ours, &stuck, 1)?;
    }
    Ok(())
}

#[test]
fn the_thread_keeps_its_current_device() -> Result<()> {
    let gpus = both_kinds().map(plug);
    let theirs = CudaContext::new(gpus[1].ordinal())?;
    for current in [Some(theirs.cu_ctx()), None] {
        // SAFETY: the context is alive, or there is none.
        unsafe { result::ctx::set_current(current.unwrap_or(std::ptr::null_mut())) }?;
        let check = |step| assert_eq!(result::ctx::get_current(), Ok(current), "after {step}");
        let cuda = Cuda::new(gpus[0].ordinal())?;
        check("opening");
        let stream = cuda.new_stream()?;
        check("making a stream");
        let mut tensor = Tensor::full(&[9], 1.0f32).to_device(stream.clone())?;
        drop((stream.capture(|_| tensor.scale(2.0))?, tensor.to_host()?));
        stream.upload(cuda.alloc_pinned::<u8>(9)?, &mut stream.alloc(9)?)?.wait()?;
        check("work");
        drop((cuda.new_stream()?, stream, cuda));
        check("dropping a stream");
        drop(tensor);
        check("dropping the last tensor");
        assert_nothing_is_left(&gpus[0]);
    }
    Ok(())
}

#[test]
fn a_thread_waits_for_its_own_stream_as_it_ends() -> Result<()> {
    let gpu = plug(Spec::default());
    let cuda = Cuda::new(gpu.ordinal())?;
    let mut buffer = cuda.default_stream().alloc(1024)?;
    let work = || {
        mark(&cuda.context().per_thread_stream(), &mut buffer, 1)?;
        assert!(gpu.report().queued > 0);
        Ok::<_, Error>(())
    };
    thread::scope(|scope| scope.spawn(work).join().unwrap())?;
    assert_eq!(gpu.report().queued, 0);
    Ok(())
}

#[test]
fn network_cards_can_register_our_memory_where_the_device_allows_it() -> Result<()> {
    for has_rdma in [true, false] {
        let gpu = plug(Spec { has_rdma, ..Spec::default() });
        Cuda::new(gpu.ordinal())?.default_stream().alloc::<u8>(1)?;
        assert_eq!(gpu.report().rdma_handles, u64::from(has_rdma));
    }
    Ok(())
}

#[test]
fn an_old_driver_is_refused_at_opening() {
    if is_own_process(&[(VERSION_VARIABLE, "11070".as_ref())]) {
        let gpu = plug(Spec::default());
        let error = Cuda::new(gpu.ordinal()).unwrap_err();
        assert!(matches!(&error, Error::Unavailable(why) if why.contains("11.7, but 11.8")), "{error}");
    }
}

#[test]
fn a_forked_child_gets_errors_and_never_calls_the_driver() -> Result<()> {
    if !is_own_process(&[]) {
        return Ok(());
    }
    let gpu = plug(Spec::default());
    let cuda = Cuda::new(gpu.ordinal())?;
    let (stream, pinned) = (cuda.new_stream()?, cuda.alloc_pinned::<u8>(9)?);
    let tensor = Tensor::try_full_in(&[9], 1.0f32, stream.clone())?;
    drop((pinned, stream.alloc::<u8>(9)?));
    let before = gpu.report().now;
    // SAFETY: no other thread of this process is at work, and the child ends in `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let outcomes = [
            Cuda::new(gpu.ordinal()).map(drop),
            stream.alloc::<u8>(9).map(drop),
            cuda.alloc_pinned::<u8>(9).map(drop),
            cuda.new_stream().map(drop),
            cuda.empty_cache(),
            tensor.to_host().map(drop),
        ];
        drop((tensor, stream, cuda));
        let are_refused = outcomes.iter().all(|outcome| matches!(outcome, Err(Error::Unavailable(_))));
        // SAFETY: it has no precondition.
        unsafe { libc::_exit(i32::from(!are_refused) + 2 * i32::from(gpu.report().now != before)) }
    }
    let mut status = -1;
    // SAFETY: `status` is a place for the answer.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    assert_eq!(tensor.to_host()?.as_slice()?, [1.0; 9]);
    Ok(())
}
