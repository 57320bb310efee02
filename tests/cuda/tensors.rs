//! Tensors on the device give the same bits as tensors on the host.

use tensorheap::arena::{Budget, Budgeted};
use tensorheap::device::cuda::Stream;
use tensorheap::half::{bf16, f16};
use tensorheap::tensor::{Device, Element, Float, MAX_RANK, Memory, Tensor};
use tensorheap::{Error, Result};

use crate::rig::{on_device, with_pages};

/// Any NaN equals any other; zeros must have the same sign.
#[track_caller]
fn assert_same<T: Element>(device: &Tensor<T, Stream>, host: &Tensor<T>) -> Result<()> {
    let device = device.to_host()?;
    assert_eq!(device.shape(), host.shape());
    for (index, (ours, theirs)) in device.iter().zip(host.iter()).enumerate() {
        let (a, b) = (ours.cast::<f64>(), theirs.cast::<f64>());
        let is_same = ours == theirs && a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
        assert!(is_same, "{ours:?} on the device and {theirs:?} on the host, at {index}");
    }
    Ok(())
}

/// Views of a tensor of shape [4, 6, 5]. All but the last can be written.
fn view<T: Element, M: Memory + Clone>(tensor: Tensor<T, M>, which: usize) -> Result<Tensor<T, M>> {
    match which {
        0 => Ok(tensor),
        1 => tensor.permute(&[2, 0, 1]),
        2 => tensor.slice(0, 1..3, 1),
        3 => tensor.slice(1, .., -2)?.slice(2, 1.., 3),
        4 => tensor.reshape(&[120])?.slice(0, 3.., -1),
        5 => tensor.select(0, 3)?.select(0, 2)?.select(0, 1),
        6 => tensor.slice(1, 2..2, 1),
        _ => tensor.select(1, 4)?.unsqueeze(1)?.broadcast(&[2, 4, 3, 5]),
    }
}
const VIEWS: usize = 8;

fn counting<T: Element>(shape: &[usize]) -> Tensor<T> {
    Tensor::from_fn(shape, |index| (index * 7 % 101) as u8).cast().unwrap()
}

fn copies_and_fills<T: Element>(stream: &Stream) -> Result<()> {
    for which in 0..VIEWS {
        let host = view(counting::<T>(&[4, 6, 5]), which)?;
        let mut device = view(counting::<T>(&[4, 6, 5]).to_device(stream.clone())?, which)?;
        assert_same(&device, &host)?;
        assert_same(&device.to_contiguous()?, &host)?;
        assert_same(&host.to_device(stream.clone())?, &host)?;
        if which == VIEWS - 1 {
            assert!(device.fill(T::default()).is_err() && device.copy_from_host(&host.view()).is_err());
            continue;
        }
        let mut target = view(Tensor::<T>::zeros(&[4, 6, 5]), which)?;
        device.copy_to_host(&mut target.view_mut()?)?;
        assert_eq!(target, host);
        for value in [(-3i8).cast(), T::default()] {
            device.fill(value)?;
            assert_same(&device, &Tensor::full(host.shape(), value))?;
        }
        device.copy_from_host(&host.view())?;
        assert_same(&device, &host)?;
    }
    assert_same(&Tensor::try_zeros_in(&[3, 3], stream.clone())?, &Tensor::<T>::zeros(&[3, 3]))
}

#[test]
fn views_copy_in_all_three_directions_for_every_width() {
    with_pages(|rig| {
        let [stream] = rig.streams();
        copies_and_fills::<bool>(&stream)?;
        copies_and_fills::<i8>(&stream)?;
        copies_and_fills::<f16>(&stream)?;
        copies_and_fills::<f32>(&stream)?;
        copies_and_fills::<i64>(&stream)
    });
}

fn arithmetic<T: Float>(stream: &Stream) -> Result<()> {
    for which in 0..VIEWS {
        let mut x = view(counting::<T>(&[4, 6, 5]), which)?;
        let mut on_device = view(counting::<T>(&[4, 6, 5]).to_device(stream.clone())?, which)?;
        let mut y = counting::<f32>(x.shape());
        let mut sum = y.to_device(stream.clone())?;
        y.add_scaled(0.1, &x)?;
        sum.add_scaled(0.1, &on_device)?;
        assert_same(&sum, &y)?;
        x.unshare()?.scale(0.3f32.cast())?;
        on_device.unshare()?.scale(0.3f32.cast())?;
        assert_same(&on_device, &x)?;
    }
    Ok(())
}

#[test]
fn adding_and_scaling_match_the_host() {
    with_pages(|rig| {
        let [stream] = rig.streams();
        arithmetic::<f32>(&stream)?;
        arithmetic::<f16>(&stream)?;
        arithmetic::<bf16>(&stream)
    });
}

fn casts<T: Element>(stream: &Stream, values: impl Iterator<Item = T>) -> Result<()> {
    let values: Vec<T> = values.collect();
    let host = Tensor::from_slice(&[values.len()], &values);
    let device = host.to_device(stream.clone())?;
    assert_same(&device.cast::<f32>()?, &host.cast()?)?;
    assert_same(&device.cast::<f16>()?, &host.cast()?)?;
    assert_same(&device.cast::<bf16>()?, &host.cast()?)
}

#[test]
fn casts_round_as_the_host_does() {
    with_pages(|rig| {
        let [stream] = rig.streams();
        let halves = || (0..=u16::MAX).filter(|bits| matches!(bits % 16, 0 | 15));
        casts(&stream, halves().map(f16::from_bits))?;
        casts(&stream, halves().map(bf16::from_bits))?;
        // Every sign and exponent, on and around the ties of both formats.
        let fractions = [0, 0x1000, 0x3000, 0x8000, 0x1_8000, 0x40_0000, 0x7f_8000, 0x7f_f000];
        let ties = (0..512u32).flat_map(|top| fractions.map(|fraction| top << 23 | fraction));
        casts(&stream, ties.flat_map(|bits| [bits.wrapping_sub(1), bits, bits + 1]).map(f32::from_bits))
    });
}

/// More elements than the grid has threads, in a number that is no multiple of a block's.
#[test]
fn each_thread_takes_several_elements() {
    with_pages(|rig| {
        let [stream] = rig.streams();
        let rows = if rig.standin.is_some() { 83 } else { 50_021 };
        let (mut y, x) = (counting::<f32>(&[rows, 101]), counting::<bf16>(&[101, rows]));
        let mut sum = y.to_device(stream.clone())?;
        y.add_scaled(0.1, &x.transpose(0, 1)?)?;
        sum.add_scaled(0.1, &x.to_device(stream)?.transpose(0, 1)?)?;
        assert_same(&sum, &y)
    });
}

#[test]
fn the_highest_rank_is_walked() {
    with_pages(|rig| {
        let [stream] = rig.streams();
        let host = counting::<u16>(&[[2, 1, 1, 1]; MAX_RANK / 4].concat());
        let reversed: Vec<_> = (0..MAX_RANK).rev().collect();
        assert_same(&host.to_device(stream)?.permute(&reversed)?, &host.permute(&reversed)?)
    });
}

#[test]
fn a_source_on_another_stream_is_waited_for_and_outlives_its_drop() {
    on_device(|rig| {
        let [backward, optimiser] = rig.streams();
        let mut sum = Tensor::<f32, _>::try_zeros_in(&[100], optimiser.clone())?;
        for step in 1..=4 {
            let mut gradient = Tensor::try_zeros_in(&[100], backward.clone())?;
            let stall = rig.stall(if step % 2 == 0 { &backward } else { &optimiser });
            gradient.fill(bf16::from_f32(step as f32))?;
            sum.add(&gradient)?;
            stall.assert_lasts();
        }
        assert_same(&sum, &Tensor::full(&[100], 10.0))
    });
}

#[test]
fn misuse_is_refused_and_changes_nothing() {
    with_pages(|rig| {
        let [stream] = rig.streams();
        let mut tensor = Tensor::try_full_in(&[2, 3], 5i32, stream.clone())?;
        assert!(matches!(tensor.scale(2), Err(Error::Unavailable(why)) if why.contains("scale i32")));
        assert!(matches!(tensor.cast::<f32>(), Err(Error::Unavailable(_))));
        assert!(matches!(tensor.copy_from_host(&Tensor::zeros(&[3, 2]).view()), Err(Error::Shape(_))));
        assert!(matches!(tensor.copy_to_host(&mut Tensor::zeros(&[6]).view_mut()?), Err(Error::Shape(_))));
        let transposed = tensor.transpose(0, 1)?;
        assert!(transposed.as_device_slice().is_err() && tensor.as_device_slice_mut().is_err());
        assert!(tensor.fill(0).is_err() && tensor.copy_from_host(&Tensor::zeros(&[2, 3]).view()).is_err());
        assert_same(&tensor, &Tensor::full(&[2, 3], 5))
    });
}

#[test]
fn stale_bytes_never_become_invalid_bools() {
    with_pages(|rig| {
        let [stream] = rig.streams();
        drop(Tensor::try_full_in(&[64], 0xEEu8, stream.clone())?);
        let (_never_launched, flags) =
            stream.capture(|_| Tensor::<bool, _>::try_zeros_in(&[64], stream.clone()))?;
        assert_eq!(flags.to_host()?.cast::<u8>()?.sum(), 64);
        Ok(())
    });
}

#[test]
fn memory_information_describes_the_device() {
    with_pages(|rig| {
        let [stream] = rig.streams();
        let column = counting::<f32>(&[8, 8]).to_device(stream)?.select(1, 1)?;
        let info = column.memory_info();
        assert_eq!(info.device, Device::Cuda(rig.cuda.context().ordinal()));
        assert_eq!((info.logical_bytes, info.storage_bytes), (32, 256));
        assert!(column.can_optimize() && !column.optimize().can_optimize());
        assert_same(&column.optimize(), &counting::<f32>(&[8, 8]).select(1, 1)?)
    });
}

#[test]
fn a_budget_counts_device_storage_once() {
    with_pages(|rig| {
        let budget = Budget::new(1000);
        let memory = Budgeted::new(rig.cuda.new_stream()?, budget.clone());
        let tensor = counting::<f32>(&[10, 20]).to_device(memory.clone())?;
        let transposed = tensor.transpose(0, 1)?;
        assert_eq!(budget.stats().live_bytes, 800);
        assert!(matches!(Tensor::<u8, _>::try_zeros_in(&[201], memory.clone()), Err(Error::OutOfMemory(_))));
        assert_eq!(tensor.to_host()?, counting::<f32>(&[10, 20]));
        drop((tensor, transposed));
        assert_eq!((budget.stats().live_bytes, rig.cuda.stats().allocated_bytes), (0, 0));

        rig.cuda.set_limit(Some(0))?;
        assert!(Tensor::<u8, _>::try_zeros_in(&[1], memory).is_err());
        assert_eq!(budget.stats().live_bytes, 0);
        Ok(())
    });
}
