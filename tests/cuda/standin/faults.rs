//! The driver fails.

use standin_cuda::{DEINITIALIZED, ILLEGAL_ADDRESS, OUT_OF_MEMORY, Spec};
use tensorheap::device::cuda::Cuda;
use tensorheap::tensor::Tensor;
use tensorheap::{Error, Result};

use crate::rig::{MIB, assert_marked, assert_nothing_is_left, both_kinds, launch, marked, plug, sample};

const UNKNOWN: u32 = 999;

/// A little of everything: growth, use across streams, page moves, a dying stream, transfers and a graph.
fn job(cuda: &Cuda) -> Result<()> {
    let (a, b) = (cuda.new_stream()?, cuda.new_stream()?);
    let (first, kept, third) = (marked(&a, 4 * MIB, 1)?, marked(&a, 4 * MIB, 2)?, marked(&a, 4 * MIB, 3)?);
    let seen_by_b = sample(&b, &first)?;
    drop((first, third));
    let joined = marked(&b, 8 * MIB, 4)?;
    let transfer = b.download(&seen_by_b, cuda.alloc_pinned(seen_by_b.len())?)?;
    assert_marked(&a, &joined, 4)?;
    drop((joined, seen_by_b, b));

    let side = cuda.new_stream()?;
    let mut sum = Tensor::full(&[3], 1.0f32).to_device(a.clone())?;
    let (graph, ()) = a.capture(|capture| {
        sum.scale(2.0)?;
        capture.fork(&side)?;
        side.alloc_zeros::<u8>(9).map(drop)
    })?;
    launch(&graph, &a)?;
    assert_eq!(sum.to_host()?.as_slice()?, [2.0; 3]);
    assert!(transfer.wait()?.iter().all(|byte| byte == 1));
    assert_marked(&a, &kept, 2)?;
    cuda.empty_cache()
}

#[test]
fn any_one_call_may_fail_and_nothing_leaks() {
    for spec in both_kinds() {
        for code in [OUT_OF_MEMORY, UNKNOWN] {
            let failed: Vec<_> = (0..).map_while(|calls| job_with_fault(spec, calls, code)).collect();
            let growth = if spec.granularity.is_some() { "cuMemSetAccess" } else { "cuMemAlloc_v2" };
            assert!(failed.contains(&growth) && failed.contains(&"cuEventRecord"), "{failed:?}");
        }
    }
}

/// The call that failed, or `None` if the job makes fewer.
fn job_with_fault(spec: Spec, calls: u64, code: u32) -> Option<&'static str> {
    let gpu = plug(spec);
    let cuda = Cuda::new(gpu.ordinal()).unwrap();
    // So tight that pages must move.
    cuda.set_limit(spec.granularity.and(Some(16 * MIB))).unwrap();
    gpu.fail_after(calls, code);
    let outcome = job(&cuda);
    let Some(call) = gpu.heal() else { return outcome.map(|()| None).unwrap() };
    println!("call {calls}, {call}, failed with {code}: {outcome:?}");
    assert!(matches!(outcome, Ok(()) | Err(Error::Driver { .. } | Error::OutOfMemory(_))));

    // cudarc keeps the failures of its drops for its next call.
    let _ = cuda.context().check_err();
    job(&cuda).unwrap();
    cuda.empty_cache().unwrap();
    assert_eq!((gpu.report().held_bytes, gpu.report().pinned_bytes), (0, 0));
    drop(cuda);
    // An object that the driver refuses to destroy stays with the driver.
    if !call.contains("Destroy") && call != "cuModuleUnload" {
        assert_nothing_is_left(&gpu);
    }
    Some(call)
}

#[test]
fn a_sticky_error_at_any_call_is_reported_and_nothing_hangs() {
    for spec in both_kinds() {
        for calls in 0.. {
            let gpu = plug(spec);
            let cuda = Cuda::new(gpu.ordinal()).unwrap();
            gpu.fail_after(calls, ILLEGAL_ADDRESS);
            let outcome = job(&cuda);
            if gpu.heal().is_none() {
                break;
            }
            let outcome = outcome.and_then(|()| job(&cuda));
            assert!(
                matches!(outcome, Err(Error::Driver { code: ILLEGAL_ADDRESS, .. })),
                "{calls}: {outcome:?}"
            );
        }
    }
}

#[test]
fn after_a_failed_fork_the_stream_runs_no_work_until_the_capture_ends() -> Result<()> {
    for calls in 0.. {
        let gpu = plug(Spec::default());
        let cuda = Cuda::new(gpu.ordinal())?;
        let (main, side) = (cuda.new_stream()?, cuda.new_stream()?);
        let mut buffer = marked(&main, 1024, 1)?;
        let (_, failed_call) = main.capture(|capture| {
            gpu.fail_after(calls, UNKNOWN);
            let forked = capture.fork(&side);
            let failed_call = gpu.heal();
            // Work that is let through must be captured, or come after the marks.
            if buffer.arg_mut(&side).is_ok() {
                side.cudarc().memset_zeros(&mut buffer)?;
            } else {
                assert!(forked.is_err());
            }
            Ok(failed_call)
        })?;
        assert_marked(&side, &marked(&side, 1024, 2)?, 2)?;
        if failed_call.is_none() {
            break;
        }
    }
    Ok(())
}

#[test]
fn opening_may_fail_at_any_call_and_then_works() {
    for calls in 0.. {
        let gpu = plug(Spec::default());
        gpu.fail_after(calls, UNKNOWN);
        let outcome = Cuda::new(gpu.ordinal());
        if gpu.heal().is_none() {
            break;
        }
        assert!(matches!(outcome, Err(Error::Driver { code: UNKNOWN, .. })));
        job(&Cuda::new(gpu.ordinal()).unwrap()).unwrap();
    }
}

#[test]
fn teardown_after_the_driver_has_shut_down_does_not_panic() -> Result<()> {
    for gpu in both_kinds().map(plug) {
        let cuda = Cuda::new(gpu.ordinal())?;
        let (a, b) = (cuda.new_stream()?, cuda.new_stream()?);
        let mut tensor = Tensor::try_full_in(&[9], 1.0f32, a.clone())?;
        let (graph, ()) = a.capture(|_| tensor.scale(2.0))?;
        let shared = sample(&b, &marked(&a, 8 * MIB, 1)?)?;
        let transfer = a.download(&shared, cuda.alloc_pinned(shared.len())?)?;

        gpu.deinitialize();
        assert!(matches!(a.alloc::<u8>(1 << 30), Err(Error::Driver { code: DEINITIALIZED, .. })));
        assert!(tensor.to_host().is_err() && launch(&graph, &b).is_err());
        drop((transfer, shared, graph, tensor, a, b));
        cuda.empty_cache()?;
        assert_eq!((cuda.stats().reserved_bytes, cuda.pinned_stats().reserved_bytes), (0, 0));
    }
    Ok(())
}
