//! Half-precision conversions by plain arithmetic, independent of the library that the host uses.

const INFINITY: u16 = 0x7c00;
const NAN: u16 = 0x7fff;
const SIGN: u16 = 0x8000;

pub(super) fn widen(bits: u16) -> f32 {
    let (exponent, fraction) = (i32::from(bits >> 10 & 31), f32::from(bits & 1023));
    let magnitude = match exponent {
        0 => fraction * power_of_two(-24),
        31 if fraction == 0.0 => f32::INFINITY,
        31 => f32::NAN,
        _ => (1024.0 + fraction) * power_of_two(exponent - 25),
    };
    if bits & SIGN == 0 { magnitude } else { -magnitude }
}

pub(super) fn narrow(value: f32) -> u16 {
    if value.is_nan() {
        return NAN;
    }
    let exponent = ((value.abs().to_bits() >> 23) as i32 - 127).clamp(-14, 16);
    let steps = (value.abs() * power_of_two(10 - exponent)).round_ties_even().min(2048.0) as u16;
    // The leading bit of `steps`, and any carry out of it, count into the exponent.
    let magnitude = (((exponent + 14) as u16) << 10) + steps;
    magnitude.min(INFINITY) | if value.is_sign_negative() { SIGN } else { 0 }
}

fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}
