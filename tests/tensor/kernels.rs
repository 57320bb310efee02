//! The kernels' values.

use crate::{for_each_element, pattern};
use tensorheap::half::{bf16, f16};
use tensorheap::tensor::{Element, Tensor};

fn cast<T: Element, U: Element>(values: &[T]) -> Vec<U> {
    Tensor::from_slice(&[values.len()], values).cast::<U>().unwrap().iter().collect()
}

/// Equal bits, or both NaN.
fn same(ours: f32, theirs: f32) -> bool {
    ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan()
}

#[test]
fn every_sixteen_bit_float_widens_as_half_does() {
    let (halves, brains): (Vec<_>, Vec<_>) =
        (0..=u16::MAX).map(|bits| (f16::from_bits(bits), bf16::from_bits(bits))).unzip();
    assert!(cast(&halves).into_iter().zip(&halves).all(|(ours, half)| same(ours, half.to_f32())));
    assert!(cast(&brains).into_iter().zip(&brains).all(|(ours, brain)| same(ours, brain.to_f32())));
}

#[test]
fn narrowing_rounds_as_half_does_at_and_around_every_tie() {
    let lows = [0, 1, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xefff, 0xf000];
    let singles: Vec<_> =
        (0..=0xffff).flat_map(|high| lows.map(|low| f32::from_bits(high << 16 | low))).collect();
    for ((half, brain), &single) in
        cast::<_, f16>(&singles).into_iter().zip(cast::<_, bf16>(&singles)).zip(&singles)
    {
        assert!(same(half.to_f32(), f16::from_f32(single).to_f32()), "{single:e}");
        assert!(same(brain.to_f32(), bf16::from_f32(single).to_f32()), "{single:e}");
    }
}

#[test]
fn a_double_is_rounded_once() {
    let (tie, nudge) = (1.0 + 0.5f64.powi(11), 0.5f64.powi(40));
    let halves = cast::<f64, f16>(&[tie - nudge, tie, tie + nudge, -1e300, 1e-300, f64::INFINITY]);
    let above = f16::ONE + f16::EPSILON;
    assert_eq!(halves, [f16::ONE, f16::ONE, above, f16::NEG_INFINITY, f16::ZERO, f16::INFINITY]);
    assert!(f64::NAN.cast::<bf16>().is_nan());
}

#[test]
fn casts_follow_as() {
    assert_eq!(cast::<f32, i8>(&[f32::NAN, 1e9, -1e9, -1.9]), [0, 127, -128, -1]);
    assert_eq!(cast::<i64, u8>(&[-1, 257]), [255, 1]);
    assert_eq!(cast::<u64, i64>(&[(1 << 53) + 1]), [(1 << 53) + 1]);
    assert_eq!(cast::<f32, bool>(&[0.0, -0.0, 0.1, f32::NAN]), [false, false, true, true]);
    assert_eq!(cast::<bool, f16>(&[false, true]), [f16::ZERO, f16::ONE]);
}

#[test]
fn a_copy_keeps_the_bits_of_a_nan() {
    assert_eq!(cast::<f16, f16>(&[f16::from_bits(0x7c01)])[0].to_bits(), 0x7c01);
}

#[test]
fn every_length_and_misalignment_accumulates_and_touches_nothing_else() {
    fn check<T: Element>() {
        let source = Tensor::from_fn(&[300], pattern::<T>);
        for (start, len) in [0, 1, 15, 16, 17, 63, 64, 65, 257].into_iter().enumerate() {
            let (mut total, part) = (Tensor::full(&[300], 1.0f32), start..start + len);
            let source = source.slice(0, part.clone(), 1).unwrap();
            total
                .view_mut()
                .unwrap()
                .slice(0, part.clone(), 1)
                .unwrap()
                .add_scaled(0.5, &source.view())
                .unwrap();
            let added = |index| if part.contains(&index) { pattern::<T>(index).cast::<f32>() } else { 0.0 };
            assert!(total.iter().eq((0..300).map(|index| 1.0 + 0.5 * added(index))));
            assert_eq!(source.sum().cast::<f32>(), (0..300).map(added).sum::<f32>());
        }
    }
    for_each_element!(check);
}

#[test]
fn a_transposed_copy_is_right_at_the_edges_of_tiles() {
    fn check<T: Element>() {
        for [rows, columns] in [[3, 600], [600, 3], [16, 17], [64, 64], [65, 129], [72, 40]] {
            let turned = Tensor::from_fn(&[2, rows, columns], pattern::<T>).transpose(1, 2).unwrap();
            assert!(turned.to_contiguous().unwrap().iter().eq(turned.iter()));
        }
    }
    for_each_element!(check; u8, f16, f32, i64);
}

#[test]
fn integers_wrap() {
    let mut bytes = Tensor::full(&[100], 200u8);
    bytes.add(&Tensor::full(&[100], 100u8)).unwrap();
    bytes.scale(6).unwrap();
    assert_eq!(bytes, Tensor::full(&[100], 8));
}

#[test]
fn sums_neither_stall_nor_overflow_in_their_lanes() {
    let many = |value: f32| Tensor::full(&[1 << 12], value).broadcast(&[1 << 8, 1 << 12]).unwrap();
    assert!((many(0.1).sum() / f64::from(0.1f32) / f64::from(1 << 20) - 1.0).abs() < 1e-5);
    assert_eq!(Tensor::full(&[20_000], u16::MAX).sum(), 20_000 * 65_535);
    assert_eq!(Tensor::full(&[20_000], i16::MIN).sum(), 20_000 * -32_768);
    assert_eq!(Tensor::full(&[20_000], f16::MAX).sum(), 20_000.0 * 65_504.0);
}

#[test]
fn a_sum_is_infinite_only_if_it_is_in_the_wide_type() {
    assert_eq!(Tensor::full(&[256], f32::MAX).sum(), 256.0 * f64::from(f32::MAX));
    assert_eq!(Tensor::from_fn(&[256], |index| if index < 128 { bf16::MAX } else { bf16::MIN }).sum(), 0.0);
    assert_eq!(Tensor::full(&[256], f32::INFINITY).sum(), f64::INFINITY);
}
