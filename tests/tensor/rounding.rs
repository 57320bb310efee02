//! A cast rounds once. A value beside a tie shows it: rounded twice, it lands on the tie first.

use tensorheap::half::{bf16, f16};
use tensorheap::tensor::{Element, Tensor};

/// Holds the casts of `value` from each integer type that has it, and of its negative, to `nearest`.
fn check_integer<T: Element>(value: u128, nearest: f64) {
    fn from<U: Element + TryFrom<i128>, T: Element>(value: i128, nearest: f64) {
        if let Ok(value) = U::try_from(value) {
            assert_eq!(value.cast::<T>().cast::<f64>(), nearest, "{value:?} to {}", T::DTYPE);
        }
    }
    for (value, nearest) in [(value as i128, nearest), (-(value as i128), -nearest)] {
        for check in [from::<u32, T>, from::<i32, T>, from::<u64, T>, from::<i64, T>] {
            check(value, nearest);
        }
    }
}

#[test]
fn an_integer_beside_a_tie_rounds_to_the_nearer_float() {
    fn check<T: Element>(digits: u32, integer_bits: u32) {
        for step in (1..=integer_bits - digits).map(|shift| 1u128 << shift) {
            for mantissa in [1 << (digits - 1), (1 << (digits - 1)) + 1, (1 << digits) - 1] {
                let (below, above) = (mantissa * step, (mantissa + 1) * step);
                let tie = below + step / 2;
                check_integer::<T>(tie, if mantissa % 2 == 0 { below } else { above } as f64);
                for nudge in (0..step.ilog2()).map(|bit| 1 << bit) {
                    check_integer::<T>(tie - nudge, below as f64);
                    check_integer::<T>(tie + nudge, above as f64);
                }
            }
        }
    }
    check::<bf16>(bf16::MANTISSA_DIGITS, 64);
    check::<f16>(f16::MANTISSA_DIGITS, 15);
    check::<f32>(f32::MANTISSA_DIGITS, 64);
    check_integer::<f16>(65_519, 65_504.0);
    check_integer::<f16>(65_520, f64::INFINITY);
}

#[test]
fn a_tensor_of_wide_integers_rounds_once() {
    let rounded = Tensor::full(&[100], (1i64 << 60) + (1 << 52) + 1).cast::<bf16>().unwrap();
    assert!(rounded.iter().all(|value| value.cast::<i64>() == (1 << 60) + (1 << 53)));
}

#[test]
fn a_double_beside_any_tie_rounds_to_the_nearer_float() {
    fn check<T: Element>(from_bits: fn(u16) -> T, largest: u16) {
        for bits in 0..largest {
            let (below, above) = (from_bits(bits), from_bits(bits + 1));
            let tie = below.cast::<f64>().midpoint(above.cast());
            let rounded = [tie.next_down(), tie, tie.next_up()].map(Element::cast::<T>);
            assert_eq!(rounded, [below, from_bits(bits.next_multiple_of(2)), above]);
        }
    }
    check(f16::from_bits, f16::MAX.to_bits());
    check(bf16::from_bits, bf16::MAX.to_bits());
}
