use std::thread;

use tensorheap::allocator_api2::alloc::Global;
use tensorheap::half::{bf16, f16};
use tensorheap::policy::Aggregator;
use tensorheap::tensor::{Element, Tensor};
use tensorheap::{Error, Result};

use crate::counting::allocator_calls;

fn of<T: Element>(values: impl IntoIterator<Item = T>) -> Aggregator {
    let mut aggregator = Aggregator::new();
    values.into_iter().for_each(|value| aggregator.add(&Tensor::full(&[3], value)).unwrap());
    aggregator
}

fn mean(aggregator: &Aggregator) -> Option<f32> {
    aggregator.mean().unwrap().and_then(|mean| mean.get(&[2]))
}

#[test]
fn the_mean_of_0_to_9_is_4_5_however_often_it_is_taken() {
    let aggregator = of((0..=9).map(|value| value as f32));
    assert_eq!([mean(&aggregator), mean(&aggregator)], [Some(4.5); 2]);
    assert_eq!(aggregator.sum(), Some(&Tensor::full(&[3], 45.0)));
}

#[test]
fn the_mean_of_ones_is_exactly_one() {
    (1..200).for_each(|count| assert_eq!(mean(&of(vec![1.0f32; count])), Some(1.0)));
}

#[test]
fn it_is_empty_at_first_and_after_a_reset() -> Result<()> {
    let mut aggregator = of([f32::NAN]);
    aggregator.reset();
    assert!(aggregator.sum().is_none() && aggregator.mean()?.is_none() && aggregator.is_finite()?);
    assert_eq!(aggregator.stats(), Aggregator::<f32>::new().stats());
    aggregator.add(&Tensor::full(&[5], 2.0f32))?;
    assert_eq!(mean(&aggregator), Some(2.0));
    Ok(())
}

#[test]
fn a_wrong_shape_or_weight_is_refused_and_changes_nothing() -> Result<()> {
    let mut aggregator = of([1.0f32]);
    let before = aggregator.stats();
    for (shape, weight) in [(&[4][..], 1.0), (&[1, 3], 1.0), (&[1], 0.0)] {
        assert!(matches!(
            aggregator.add_weighted(&Tensor::<f32>::zeros(shape), weight),
            Err(Error::Shape(_))
        ));
    }
    for weight in [-1.0, f64::NAN, f64::INFINITY, 1e300] {
        let refused = aggregator.add_weighted(&Tensor::<f32>::zeros(&[3]), weight);
        assert!(matches!(refused, Err(Error::InvalidArgument(_))));
    }
    assert_eq!(aggregator.stats(), before);
    aggregator.add(&Tensor::full(&[3], 2.0f32))?;
    assert_eq!(mean(&aggregator), Some(1.5));
    Ok(())
}

#[test]
fn unequal_micro_batches_are_weighted() -> Result<()> {
    let mut aggregator = Aggregator::new();
    // The mean of an empty micro-batch is 0 / 0.
    aggregator.add_weighted(&Tensor::full(&[3], f32::NAN), 0.0)?;
    assert_eq!(mean(&aggregator), None);
    aggregator.add_weighted(&Tensor::full(&[3], 1.0f32), 1.0)?;
    aggregator.add_weighted(&Tensor::full(&[3], 3.0f32), 3.0)?;
    assert_eq!((mean(&aggregator), aggregator.stats().count), (Some(2.5), 3));
    Ok(())
}

#[test]
fn half_precision_is_summed_in_the_accumulators_type() {
    assert_eq!(mean(&of([bf16::ONE; 1_000])), Some(1.0));
    assert_eq!(mean(&of([f16::ONE; 4_096])), Some(1.0));
    assert_eq!(mean(&of([f16::from_f32(60_000.0); 2])), Some(60_000.0));
}

#[test]
fn an_f64_accumulator_keeps_what_f32_would_lose() -> Result<()> {
    let mut aggregator = Aggregator::<f64>::new();
    [1e9f32, 1.0, -1e9].iter().try_for_each(|&value| aggregator.add(&Tensor::full(&[], value)))?;
    assert_eq!(aggregator.sum(), Some(&Tensor::full(&[], 1.0)));
    Ok(())
}

#[test]
fn a_strided_gradient_is_added_in_logical_order() -> Result<()> {
    let mut aggregator = Aggregator::<f32>::new();
    aggregator.add(&Tensor::from_fn(&[2, 2], |index| index as f32).transpose(0, 1)?)?;
    assert_eq!(aggregator.sum(), Some(&Tensor::from_slice(&[2, 2], &[0.0, 2.0, 1.0, 3.0])));
    Ok(())
}

#[test]
fn a_kept_sum_does_not_change_with_later_gradients() -> Result<()> {
    let mut aggregator = of([1.0f32]);
    let kept = aggregator.sum().unwrap().clone();
    aggregator.add(&kept)?;
    assert_eq!((kept.sum(), aggregator.sum().unwrap().sum()), (3.0, 6.0));
    Ok(())
}

#[test]
fn threads_reduce_by_merging() -> Result<()> {
    let parts = [0..0, 0..3, 3..10].map(|part| thread::spawn(|| of(part.map(|value| value as f32))));
    let mut whole = Aggregator::new();
    parts.into_iter().try_for_each(|part| whole.merge(&part.join().unwrap()))?;
    assert_eq!((mean(&whole), whole.stats().count), (Some(4.5), 10));
    Ok(())
}

#[test]
fn a_non_finite_value_is_noticed_whatever_follows() -> Result<()> {
    assert!(of([f32::MAX, -f32::MAX]).is_finite()?);
    for values in [[f32::NAN, 1.0], [f32::INFINITY, f32::NEG_INFINITY], [f32::MAX, f32::MAX]] {
        let mut merged = of([1.0f32]);
        merged.merge(&of(values))?;
        assert!(!merged.is_finite()?);
    }
    assert!(!of([f16::INFINITY]).is_finite()?);
    Ok(())
}

#[test]
fn memory_does_not_grow_with_the_count() -> Result<()> {
    let (mut aggregator, gradient) = (Aggregator::<f32, _>::new_in(Global), Tensor::<f32>::zeros(&[100]));
    aggregator.add(&gradient)?;
    assert_eq!(allocator_calls(|| (0..1_000).for_each(|_| aggregator.add(&gradient).unwrap())), 0);
    assert_eq!(aggregator.stats().accumulator_bytes, 400);
    Ok(())
}

#[test]
fn the_mean_of_one_gradient_is_that_gradient_at_any_weight_that_is_accepted() -> Result<()> {
    fn accepted<A: tensorheap::policy::Accumulator>(weight: f64) -> Result<bool> {
        let (mut aggregator, gradient) =
            (Aggregator::<A>::new(), Tensor::from_slice(&[3], &[1e-25f32, -2.0, 1e25]));
        if aggregator.add_weighted(&gradient, weight).is_err() {
            return Ok(aggregator.sum().is_some());
        }
        let mean = aggregator.mean()?.unwrap().cast::<f32>()?;
        assert!(
            mean.iter().zip(gradient.iter()).all(|(a, b)| (a / b - 1.0).abs() < 3e-7),
            "at weight {weight}"
        );
        Ok(true)
    }
    for power in -320..308 {
        let weight = 3.0 * format!("1e{power}").parse::<f64>().unwrap();
        assert_eq!(
            [accepted::<f32>(weight)?, accepted::<f64>(weight)?],
            [(-12..12).contains(&power), (-100..100).contains(&power)]
        );
    }
    of([1.0f32]).add_weighted(&Tensor::full(&[3], 1.0f32), 1e-50)
}
