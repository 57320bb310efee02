//! Conversions between `f32` and the 16-bit floats, written without branches so that loops over them
//! vectorise. `half`'s own test the CPU or branch for each value; the tests hold these equal to them.

use half::{bf16, f16};

const SIGN: u32 = 1 << 31;
/// How many more mantissa bits `f32` has than `f16`.
const EXTRA_BITS: u32 = 13;
/// The difference between the two exponent biases, in place.
const REBIAS: u32 = (127 - 15) << 23;
/// The smallest normal `f16`, 2^-14, as the bits of an `f32`.
const SMALLEST_NORMAL: u32 = REBIAS + (1 << 23);

#[inline(always)]
pub(super) fn widen_f16(value: f16) -> f32 {
    let bits = u32::from(value.to_bits());
    let magnitude = (bits & 0x7fff) << EXTRA_BITS;
    let normal = magnitude + if bits & 0x7c00 == 0x7c00 { 2 * REBIAS } else { REBIAS };
    // Give a subnormal the leading one that it lacks, and let the FPU take it off again.
    let subnormal = f32::from_bits(magnitude + SMALLEST_NORMAL) - f32::from_bits(SMALLEST_NORMAL);
    f32::from_bits((if bits & 0x7c00 == 0 { subnormal.to_bits() } else { normal }) | (bits << 16) & SIGN)
}

#[inline(always)]
pub(super) fn narrow_to_f16(value: f32) -> f16 {
    let magnitude = value.abs();
    let normal = round_off(magnitude.to_bits().wrapping_sub(REBIAS), EXTRA_BITS).min(0x7c00);
    // The last place of 0.5 is that of a subnormal `f16`, so the addition does the rounding.
    let subnormal = (magnitude + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let number = if magnitude.to_bits() < SMALLEST_NORMAL { subnormal } else { normal };
    let bits = if value.is_nan() { 0x7e00 } else { number };
    f16::from_bits((bits | (value.to_bits() & SIGN) >> 16) as u16)
}

#[inline(always)]
pub(super) fn widen_bf16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

#[inline(always)]
pub(super) fn narrow_to_bf16(value: f32) -> bf16 {
    let bits = value.to_bits();
    bf16::from_bits(if value.is_nan() { bits >> 16 | 0x40 } else { round_off(bits, 16) } as u16)
}

/// Drops the low `count` bits, rounding to nearest, ties to even.
#[inline(always)]
fn round_off(bits: u32, count: u32) -> u32 {
    bits.wrapping_add((1 << (count - 1)) - 1 + (bits >> count & 1)) >> count
}

/// Narrows so that a second rounding, to 16 bits, gives what a single one would have.
#[inline(always)]
pub(super) fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    let (rounded, exact) = (f64::from(nearest).abs(), value.abs());
    let toward_zero = nearest.to_bits() - u32::from(rounded > exact);
    f32::from_bits(toward_zero | u32::from(rounded != exact))
}

/// As [`round_to_odd`], for an integer, which may have more bits than even an `f64`.
#[inline(always)]
pub(super) fn round_integer_to_odd(value: u64) -> f32 {
    const LOST: u64 = u64::MAX >> f64::MANTISSA_DIGITS;
    // If any of the bits that may not fit is set, the carry sets the one above them.
    let odd = (value | ((value & LOST) + LOST)) & !LOST;
    round_to_odd((if value >> f64::MANTISSA_DIGITS == 0 { value } else { odd }) as f64)
}
