//! The pool, checkpointer, lazy value, aggregator and manager on device memory.

#![cfg(feature = "policy")]

use tensorheap::arena::{Budget, Budgeted};
use tensorheap::device::cuda::Stream;
use tensorheap::half::{bf16, f16};
use tensorheap::policy::{Aggregator, Checkpointer, Manager, Pool};
use tensorheap::tensor::{Element, Tensor};
use tensorheap::{Error, Result};

use crate::rig::{BIG, MIB, launch, on_device, with_pages};

#[track_caller]
fn assert_all(tensor: &Tensor<f32, Stream>, value: f32) -> Result<()> {
    assert_eq!(tensor.to_host()?, Tensor::full(tensor.shape(), value));
    Ok(())
}

#[test]
fn a_warm_pool_leaves_the_allocator_alone_and_zeroes_on_the_device() {
    on_device(|rig| {
        let [stream] = rig.streams();
        let pool = Pool::new_in(stream);
        pool.get::<i64>(&[32])?.fill(-1)?;
        let allocations = rig.cuda.stats().allocations;
        assert_all(&*pool.zeros::<f32>(&[8, 8])?, 0.0)?;
        assert_eq!((pool.stats().hits, rig.cuda.stats().allocations), (1, allocations));
        assert_eq!((pool.clear(), rig.cuda.stats().allocated_bytes), (256, 0));
        Ok(())
    });
}

#[test]
fn pooled_storage_is_reused_only_after_its_readers_on_other_streams() {
    on_device(|rig| {
        let [backward, optimiser] = rig.streams();
        let pool = Pool::new_in(backward);
        let mut sum = Tensor::<f32, _>::try_zeros_in(&[100], optimiser.clone())?;
        for step in 1..=4 {
            let mut gradient = pool.get::<f32>(&[100])?;
            gradient.fill(step as f32)?;
            let stall = rig.stall(&optimiser);
            sum.add(&gradient)?;
            stall.assert_lasts();
        }
        assert_eq!(pool.stats().hits, 3);
        assert_all(&sum, 10.0)
    });
}

#[test]
fn a_pool_does_not_hand_out_what_a_graph_uses() {
    with_pages(|rig| {
        let [stream] = rig.streams();
        let pool = Pool::new_in(stream.clone());
        drop(pool.get::<f32>(&[9])?);
        let (graph, ()) = stream.capture(|_| pool.get::<f32>(&[9])?.fill(1.0))?;
        let squatter = pool.zeros::<f32>(&[9])?;
        launch(&graph, &stream)?;
        assert_all(&squatter, 0.0)
    });
}

#[test]
fn an_empty_pool_serves_a_capture() {
    with_pages(|rig| {
        let [stream] = rig.streams();
        let pool = Pool::new_in(stream.clone());
        let one = Tensor::try_full_in(&[9], 1.0f32, stream.clone())?;
        let (graph, sum) = stream.capture(|_| {
            let mut sum = pool.zeros::<f32>(&[9])?;
            sum.add(&one).map(|()| sum)
        })?;
        launch(&graph, &stream)?;
        launch(&graph, &stream)?;
        assert_all(&sum, 1.0)?;
        assert!(!pool.put(sum));
        Ok(())
    });
}

#[test]
fn a_pool_gives_way_when_the_device_is_full() {
    on_device(|rig| {
        let [stream] = rig.streams();
        rig.cuda.set_limit(Some(BIG + 4 * MIB))?;
        let pool = Pool::new_in(stream);
        drop(pool.get::<u8>(&[BIG])?);
        let _held = pool.get::<u8>(&[BIG - MIB])?;
        assert_eq!(pool.stats().pooled_bytes, 0);
        assert!(matches!(pool.get::<u8>(&[BIG]), Err(Error::OutOfMemory(_))));
        Ok(())
    });
}

#[test]
fn a_checkpointer_recomputes_across_streams_while_their_work_is_queued() {
    on_device(|rig| {
        let streams = rig.streams::<2>();
        // Growing may wait for the device, so each stream gets memory first.
        drop((streams[0].alloc::<u8>(BIG)?, streams[1].alloc::<u8>(BIG)?));
        rig.cuda.reset_peak();
        let checkpoints = Checkpointer::with_budget(Budget::new(3 * 512));
        checkpoints.store("0", Tensor::try_full_in(&[128], 1.0f32, streams[0].clone())?, 1.0)?;
        let stall = rig.stall(&streams[1]);
        for layer in 1..10 {
            let stream = streams[layer % 2].clone();
            checkpoints.compute(&layer.to_string(), &[&(layer - 1).to_string()], 1.0, move |run| {
                let mut output = Tensor::<f32, _>::try_zeros_in(&[128], stream.clone())?;
                output.add_scaled(2.0, run.input::<f32>(0)?).map(|()| output)
            })?;
        }
        stall.assert_lasts();
        for layer in (0..10).rev() {
            assert_all(&checkpoints.get(&layer.to_string())?, 2f32.powi(layer))?;
        }
        assert!(checkpoints.stats().recomputations > 0);
        // A value is charged only once it has been made.
        assert!(rig.cuda.stats().peak_requested_bytes <= 4 * 512);
        Ok(())
    });
}

#[test]
fn an_aggregator_gives_the_hosts_bits() {
    fn add<T: Element>(
        (host, device): (&mut Aggregator, &mut Aggregator<f32, Stream>),
        stream: &Stream,
        weight: f64,
    ) -> Result<()> {
        let gradient = Tensor::from_fn(&[7, 9], |index| (index as f32 * 0.37).sin()).cast::<T>()?;
        host.add_weighted(&gradient.transpose(0, 1)?, weight)?;
        device.add_weighted(&gradient.to_device(stream.clone())?.transpose(0, 1)?, weight)
    }
    with_pages(|rig| {
        let [backward, optimiser] = rig.streams();
        for unit in [1.0, 1e-11] {
            let (mut host, mut device) = (Aggregator::new(), Aggregator::new_in(optimiser.clone()));
            add::<f32>((&mut host, &mut device), &backward, 0.3 * unit)?;
            add::<f16>((&mut host, &mut device), &backward, 1.7 * unit)?;
            add::<bf16>((&mut host, &mut device), &optimiser, 5.0 * unit)?;
            let mut merged = Aggregator::<f32, _>::new_in(backward.clone());
            merged.merge(&device)?;
            assert_eq!(merged.mean()?.unwrap().to_host()?, host.mean()?.unwrap());
        }
        Ok(())
    });
}

#[test]
fn an_aggregator_finds_infinities_on_the_device() {
    with_pages(|rig| {
        let [stream] = rig.streams();
        let mut aggregator = Aggregator::<f32, _>::new_in(stream.clone());
        for last in [f32::MAX, f32::NAN, f32::NEG_INFINITY, -1e-45] {
            let gradient = Tensor::from_fn(&[300], |index| if index == 299 { last } else { 1.0 });
            aggregator.add(&gradient.to_device(stream.clone())?)?;
            assert_eq!(aggregator.is_finite()?, last.is_finite());
            aggregator.reset();
        }
        let integers = Tensor::try_full_in(&[3], 1i32, stream)?;
        assert!(matches!(aggregator.add(&integers), Err(Error::Unavailable(_))));
        assert!(aggregator.sum().is_none());
        Ok(())
    });
}

#[test]
fn a_manager_keeps_the_device_under_its_limit() {
    const LIMIT: usize = 5 * 512;
    on_device(|rig| {
        let [stream] = rig.streams();
        let manager = Manager::new_in(LIMIT, stream);
        let (checkpoints, pool) = (manager.checkpoints(), manager.pool().clone());
        let full = move |value: f32| {
            let mut tensor = pool.get::<f32>(&[128])?;
            tensor.fill(value).map(|()| tensor.keep())
        };
        let make = full.clone();
        let bias = manager.lazy(0.1, move || make(100.0))?;
        assert_all(&bias.get()?, 100.0)?;
        checkpoints.store("0", full(0.0)?, 1.0)?;
        for layer in 1..9 {
            let full = full.clone();
            checkpoints.compute(&layer.to_string(), &[&(layer - 1).to_string()], 1.0, move |run| {
                let mut output = full(1.0)?;
                output.add(run.input::<f32>(0)?).map(|()| output)
            })?;
        }
        assert!(!bias.is_computed());

        let mut aggregator = manager.aggregator::<f32>();
        for layer in (0..9).rev() {
            aggregator.add(&checkpoints.get::<f32>(&layer.to_string())?)?;
        }
        aggregator.add(&bias.get()?)?;
        assert_all(&aggregator.mean()?.unwrap(), 13.6)?;
        assert!(manager.stats().checkpoints.recomputations > 0);
        assert_eq!((manager.stats().peak_bytes, rig.cuda.stats().peak_requested_bytes), (LIMIT, LIMIT));
        assert!(matches!(manager.pool().get::<u8>(&[LIMIT]), Err(Error::OutOfMemory(_))));
        Ok(())
    });
}

#[test]
fn a_pool_keeps_only_storage_of_its_own_stream() {
    on_device(|rig| {
        let [ours, theirs] = rig.streams();
        let pool = Pool::new_in(ours.clone());
        assert!(!pool.put(Tensor::<u8, _>::try_zeros_in(&[8], theirs)?));
        assert!(pool.put(Tensor::<u8, _>::try_zeros_in(&[8], ours)?));
        Ok(())
    });
}

#[test]
fn strided_copies_stage_within_the_tensors_budgets() {
    fn copies<M: tensorheap::tensor::DeviceMemory>(tensor: Tensor<f32, M>) -> [bool; 2] {
        let mut turned = tensor.transpose(0, 1).unwrap();
        drop(tensor);
        [turned.copy_from_host(&Tensor::zeros(&[32, 32]).view()).is_ok(), turned.to_host().is_ok()]
    }
    on_device(|rig| {
        let [stream] = rig.streams();
        for limit in [4096, 8192] {
            let memory = Budgeted::new(stream.clone(), Budget::new(limit));
            assert_eq!(copies(Tensor::try_zeros_in(&[32, 32], memory)?), [limit > 4096; 2]);
            assert_eq!(
                copies(Manager::new_in(limit, stream.clone()).pool().zeros(&[32, 32])?.keep()),
                [limit > 4096; 2]
            );
            assert_eq!(rig.cuda.stats().peak_requested_bytes, limit);
        }
        Ok(())
    });
}
