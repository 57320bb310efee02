//! The 8-bit floats, as far as casting from them goes. Nobody outside the crate can name these types.

use super::element::sealed::{Convert, Scalar};
use super::{DType, Element};

/// The value of a sign, an exponent and `mantissa_bits`, if no pattern were set aside for infinity or NaN.
const fn finite(bits: u8, mantissa_bits: u32, bias: u32) -> f32 {
    let (exponent, fraction) = ((bits as u32 & 0x7f) >> mantissa_bits, bits as u32 % (1 << mantissa_bits));
    let (exponent, steps) =
        if exponent == 0 { (1, fraction) } else { (exponent, fraction | 1 << mantissa_bits) };
    let magnitude = steps as f32 * f32::from_bits((127 + exponent - bias - mantissa_bits) << 23);
    if bits < 0x80 { magnitude } else { -magnitude }
}

macro_rules! float8 {
    ($($type:ident $name:literal { $($bits:pat => $value:expr),* })*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        #[repr(transparent)]
        pub(crate) struct $type(u8);

        // SAFETY: it is one byte.
        unsafe impl bytemuck::NoUninit for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$type;
            type Sum = f64;
        }

        impl Convert for $type {
            const NAME: &'static str = $name;
            type Lane = f32;
            #[inline(always)]
            fn to_scalar(self) -> Scalar {
                static VALUES: [f32; 256] = {
                    let (mut values, mut index) = ([0.0; 256], 0);
                    while index < values.len() {
                        values[index] = match index as u8 { $($bits => $value),* };
                        index += 1;
                    }
                    values
                };
                Scalar::Single(VALUES[usize::from(self.0)])
            }
            fn from_scalar(_: Scalar) -> Self {
                unreachable!("a cast to {} would have to name the type", $name)
            }
        }
    )*};
}

float8! {
    F8E4M3 "f8_e4m3" { 0x7f | 0xff => f32::NAN, bits => finite(bits, 3, 7) }
    F8E5M2 "f8_e5m2" {
        0x7c => f32::INFINITY,
        0xfc => f32::NEG_INFINITY,
        0x7d..=0x7f | 0xfd.. => f32::NAN,
        bits => finite(bits, 2, 15)
    }
    F8E4M3Fnuz "f8_e4m3fnuz" { 0x80 => f32::NAN, bits => finite(bits, 3, 8) }
    F8E5M2Fnuz "f8_e5m2fnuz" { 0x80 => f32::NAN, bits => finite(bits, 2, 16) }
    F8E8M0 "f8_e8m0" { 0 => f32::MIN_POSITIVE / 2.0, 0xff => f32::NAN, bits => f32::from_bits((bits as u32) << 23) }
}
