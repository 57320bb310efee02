//! Graphs keep their memory, and the allocator keeps out of their way.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tensorheap::device::cuda::Capture;
use tensorheap::tensor::Tensor;
use tensorheap::{Error, Result};

use crate::rig::{BIG, MIB, assert_marked, launch, mark, marked, on_device, sample};

#[test]
fn replay_finds_its_addresses_intact_after_frees_during_and_after_the_capture() {
    on_device(|rig| {
        let [stream, other] = rig.streams();
        let (input, bystander) = (marked(&stream, BIG, 1)?, marked(&stream, BIG, 2)?);
        let seen_by_other = sample(&other, &bystander)?;
        let (graph, (output, scratch)) = stream.capture(|_| {
            drop(bystander);
            let scratch = sample(&stream, &sample(&stream, &input)?)?;
            drop(input);
            // Meanwhile another stream wants the memory that was freed, and then all is asked back.
            drop(marked(&other, BIG, 3)?);
            rig.cuda.empty_cache()?;
            Ok((sample(&stream, &scratch)?, scratch))
        })?;
        drop(scratch);
        rig.cuda.empty_cache()?;

        let squatters = [marked(&stream, BIG, 4)?, marked(&stream, 512, 4)?, marked(&other, 512, 4)?];
        for on in [&stream, &other] {
            launch(&graph, on)?;
            assert_marked(&stream, &output, 1)?;
        }
        squatters.iter().try_for_each(|buffer| assert_marked(&other, buffer, 4))?;
        assert_marked(&other, &seen_by_other, 2)
    });
}

#[test]
fn a_dropped_graph_keeps_its_memory_until_its_launch_has_run() {
    on_device(|rig| {
        let [stream, other] = rig.streams();
        rig.cuda.set_limit(Some(BIG + 4 * MIB))?;
        let input = marked(&stream, BIG, 1)?;
        let (graph, output) = stream.capture(|_| sample(&stream, &input))?;
        drop(input);
        assert!(matches!(stream.alloc::<u8>(BIG), Err(Error::OutOfMemory(_))));
        let stall = rig.stall(&other);
        launch(&graph, &other)?;
        drop(graph);
        stall.assert_lasts();
        assert_marked(&stream, &marked(&stream, BIG, 2)?, 2)?;
        assert_marked(&other, &output, 1)
    });
}

#[test]
fn a_launch_waits_for_new_input_from_another_stream() {
    on_device(|rig| {
        let [stream, loader] = rig.streams();
        let mut input = stream.alloc(1024)?;
        let (graph, output) = stream.capture(|_| sample(&stream, &input))?;
        for step in 0..3 {
            let stall = rig.stall(&loader);
            mark(loader.cudarc(), &mut input, step)?;
            launch(&graph, &stream)?;
            stall.assert_lasts();
            assert_marked(&stream, &output, step)?;
        }
        Ok(())
    });
}

#[test]
fn forked_streams_are_captured_too() {
    on_device(|rig| {
        let [main, side] = rig.streams();
        let input = marked(&main, 1024, 1)?;
        let (graph, output) = main.capture(|capture| {
            capture.fork(&side)?;
            assert!(capture.fork(&side).is_err());
            sample(&side, &input)
        })?;
        drop(input);
        let _squatter = marked(&main, 1024, 2)?;
        launch(&graph, &main)?;
        assert_marked(&side, &output, 1)
    });
}

#[test]
fn tensor_operations_are_captured_and_not_run() {
    on_device(|rig| {
        let [stream] = rig.streams();
        let mut sum = Tensor::<f32, _>::try_zeros_in(&[5], stream.clone())?;
        let (graph, ()) = stream.capture(|_| sum.add(&Tensor::try_full_in(&[5], 2.0f32, stream.clone())?))?;
        assert_eq!(sum.to_host()?.as_slice()?, [0.0; 5]);
        (0..3).try_for_each(|_| launch(&graph, &stream))?;
        assert_eq!(sum.to_host()?.as_slice()?, [6.0; 5]);
        Ok(())
    });
}

#[test]
fn an_error_or_a_panic_abandons_the_capture() {
    on_device(|rig| {
        let [stream] = rig.streams();
        let copy_to_host = |_: &mut _| Tensor::<f32, _>::try_zeros_in(&[5], stream.clone())?.to_host();
        assert!(matches!(stream.capture(copy_to_host), Err(Error::InvalidArgument(_))));
        let upload = |_: &mut _| stream.upload(rig.cuda.alloc_pinned::<u8>(9)?, &mut stream.alloc(9)?);
        assert!(matches!(stream.capture(upload), Err(Error::InvalidArgument(_))));
        assert!(stream.capture(|_| stream.capture(|_| Ok(()))).is_err());
        assert!(rig.cuda.default_stream().capture(|_| Ok(())).is_err());
        let (graph, ()) = stream.capture(|_| Ok(()))?;
        assert!(matches!(stream.capture(|_| launch(&graph, &stream)), Err(Error::InvalidArgument(_))));
        let panics = || stream.capture::<()>(|_| panic!("with {:?}", stream.alloc_zeros::<u8>(9)));
        assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());

        assert_eq!(rig.cuda.stats().allocated_bytes, 0);
        assert_marked(&stream, &marked(&stream, 1024, 1)?, 1)
    });
}

#[test]
fn a_panic_frees_forked_streams_too() {
    on_device(|rig| {
        let [main, side] = rig.streams();
        let input = marked(&main, 1024, 1)?;
        let body = |capture: &mut Capture| -> Result<()> {
            capture.fork(&side)?;
            panic!("with {:?}", sample(&side, &input))
        };
        assert!(catch_unwind(AssertUnwindSafe(|| main.capture(body))).is_err());
        assert_eq!(rig.cuda.stats().requested_bytes, 1024);
        assert_marked(&main, &sample(&side, &input)?, 1)
    });
}

#[test]
fn a_graph_reuses_what_it_frees_and_still_computes_the_same() {
    on_device(|rig| {
        let [stream] = rig.streams();
        let input = Tensor::try_full_in(&[256], 1.0f32, stream.clone())?;
        let (graph, output) = stream.capture(|_| {
            (0..20).try_fold(input.clone(), |x, _| {
                let mut y = Tensor::try_full_in(&[256], 1.0f32, stream.clone())?;
                y.add_scaled(2.0, &x).map(|()| y)
            })
        })?;
        assert!(rig.cuda.stats().allocated_bytes <= 4 * 1024, "{:?}", rig.cuda.stats());
        for _ in 0..2 {
            launch(&graph, &stream)?;
            assert_eq!(output.to_host()?.as_slice()?, [((1 << 21) - 1) as f32; 256]);
        }
        Ok(())
    });
}
