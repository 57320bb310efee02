//! Element types, and the conversions between them.

use super::halves;
use half::{bf16, f16};
use std::fmt;

/// The type of a tensor's elements, as a value.
///
/// Those after `F64` come from files, and have no [`Element`]. An [`AnyTensor`](super::AnyTensor) views,
/// copies and saves them bit for bit, and casts the 8-bit floats to any element.
///
/// ```
/// use tensorheap::tensor::{DType, Element};
///
/// assert_eq!(f32::DTYPE, DType::F32);
/// assert_eq!(DType::BF16.to_string(), "bf16");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DType {
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    BF16,
    F32,
    F64,
    /// PyTorch's `float8_e4m3fn`.
    F8E4M3,
    F8E5M2,
    F8E4M3Fnuz,
    F8E5M2Fnuz,
    /// A power of two: PyTorch's `float8_e8m0fnu`.
    F8E8M0,
    /// A complex number of two `f32`.
    C64,
    /// Packed, as are the 6-bit floats: only a contiguous view of whole bytes can be copied or saved.
    F4,
    F6E2M3,
    F6E3M2,
}

/// Evaluates `$body` with `$T` standing for the element type of `$dtype`. Arms for the dtypes that have none
/// come after it.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr, $($others:tt)+) => {
        $crate::tensor::element::with_element!(@ $dtype, $T, $body, [$($others)+];
            Bool bool, U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64, I64 i64,
            F16 half::f16, BF16 half::bf16, F32 f32, F64 f64; F8E4M3 F8E5M2 F8E4M3Fnuz F8E5M2Fnuz F8E8M0)
    };
    (@ $dtype:expr, $T:ident, $body:expr, [$($others:tt)+]; $($variant:ident $type:ty),*; $($float8:ident)*) => {
        match $dtype {
            $($crate::tensor::DType::$variant => {
                type $T = $type;
                $body
            })*
            $($crate::tensor::DType::$float8 => {
                type $T = $crate::tensor::float8::$float8;
                $body
            })*
            $($others)+
        }
    };
}
pub(crate) use with_element;

impl DType {
    /// The size of one element, rounded up to whole bytes.
    #[inline]
    pub const fn size_bytes(self) -> usize {
        self.size_bits().div_ceil(8)
    }

    /// The size of one element.
    #[inline]
    pub const fn size_bits(self) -> usize {
        self.name_and_bits().1
    }

    /// The size of `count` elements, which is no more than a tensor can have.
    #[inline]
    pub(super) const fn bytes_of(self, count: usize) -> usize {
        count / 8 * self.size_bits() + (count % 8 * self.size_bits()).div_ceil(8)
    }

    #[inline]
    const fn name_and_bits(self) -> (&'static str, usize) {
        with_element!(self, T => (T::NAME, size_of::<T>() * u8::BITS as usize),
            Self::C64 => ("c64", 64),
            Self::F4 => ("f4", 4),
            Self::F6E2M3 => ("f6_e2m3", 6),
            Self::F6E3M2 => ("f6_e3m2", 6),
        )
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name_and_bits().0)
    }
}

/// What a tensor can hold: `f32`, `f64`, `f16`, `bf16`, the integers of 8 to 64 bits, and `bool`. Sealed.
///
/// ```
/// use tensorheap::tensor::{Element, Tensor};
///
/// fn like<T: Element>(tensor: &Tensor<T>) -> Tensor<T> {
///     Tensor::zeros(tensor.shape())
/// }
/// assert_eq!(like(&Tensor::full(&[2], true)).as_slice()?, [false, false]);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub trait Element:
    Copy + Default + PartialEq + fmt::Debug + Send + Sync + bytemuck::NoUninit + sealed::Convert
{
    /// This type, as a value.
    const DTYPE: DType;

    /// What sums are taken in: `f64`, `i64` or `u64`. Integer sums wrap; that of bools counts the true ones.
    type Sum: Number;

    /// Converts as `as` does: floats round to nearest, once, and saturate into integers; integers wrap.
    /// Anything but zero is `true`.
    ///
    /// ```
    /// use tensorheap::tensor::Element;
    ///
    /// assert_eq!(300.7f32.cast::<u8>(), 255);
    /// ```
    #[inline(always)]
    fn cast<U: Element>(self) -> U {
        U::from_scalar(self.to_scalar())
    }
}

/// An element with arithmetic: all but `bool`. Integers wrap. Sealed.
///
/// ```
/// use tensorheap::tensor::{Number, Tensor};
///
/// fn double<T: Number>(tensor: &mut Tensor<T>) -> tensorheap::Result<()> {
///     tensor.scale(tensorheap::tensor::Element::cast(2u8))
/// }
/// double(&mut Tensor::full(&[2], 1i64))?;
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub trait Number: Element + sealed::Arithmetic {}

/// `f16`, `bf16`, `f32` or `f64`. Sealed.
///
/// ```
/// use tensorheap::tensor::{Float, Tensor};
///
/// fn mean<T: Float>(tensor: &Tensor<T>) -> f64 {
///     tensor.sum() / tensor.len() as f64
/// }
/// assert_eq!(mean(&Tensor::from_slice(&[2], &[1.0f32, 2.0])), 1.5);
/// ```
pub trait Float: Number + Element<Sum = f64> {}

pub(crate) mod sealed {
    /// Any element's value, exactly. It only exists until inlining.
    #[derive(Clone, Copy, Debug)]
    pub enum Scalar {
        Unsigned(u64),
        Signed(i64),
        Single(f32),
        Double(f64),
    }

    pub trait Convert: Copy {
        const NAME: &'static str;
        /// What one vector lane of a sum counts in.
        type Lane: super::Number;
        fn to_scalar(self) -> Scalar;
        fn from_scalar(value: Scalar) -> Self;
        #[inline(always)]
        fn is_finite_value(self) -> bool {
            true
        }
    }

    pub trait Arithmetic: Copy {
        fn plus(self, other: Self) -> Self;
        fn times(self, other: Self) -> Self;
    }
}
use sealed::{Arithmetic, Convert, Scalar};

macro_rules! primitive {
    ($($type:ident: $dtype:ident, $scalar:ident, $lane:ty, $sum:ty, $plus:path, $times:path $(, $finite:path)?;)*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
            type Sum = $sum;
        }
        impl Number for $type {}
        impl Convert for $type {
            const NAME: &'static str = stringify!($type);
            type Lane = $lane;
            #[inline(always)]
            fn to_scalar(self) -> Scalar {
                Scalar::$scalar(self.into())
            }
            #[inline(always)]
            fn from_scalar(value: Scalar) -> Self {
                match value {
                    Scalar::Unsigned(value) => value as Self,
                    Scalar::Signed(value) => value as Self,
                    Scalar::Single(value) => value as Self,
                    Scalar::Double(value) => value as Self,
                }
            }
            $(#[inline(always)]
            fn is_finite_value(self) -> bool {
                $finite(self)
            })?
        }
        impl Arithmetic for $type {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
        }
    )*};
}

primitive! {
    u8: U8, Unsigned, u32, u64, Self::wrapping_add, Self::wrapping_mul;
    u16: U16, Unsigned, u32, u64, Self::wrapping_add, Self::wrapping_mul;
    u32: U32, Unsigned, u64, u64, Self::wrapping_add, Self::wrapping_mul;
    u64: U64, Unsigned, u64, u64, Self::wrapping_add, Self::wrapping_mul;
    i8: I8, Signed, i32, i64, Self::wrapping_add, Self::wrapping_mul;
    i16: I16, Signed, i32, i64, Self::wrapping_add, Self::wrapping_mul;
    i32: I32, Signed, i64, i64, Self::wrapping_add, Self::wrapping_mul;
    i64: I64, Signed, i64, i64, Self::wrapping_add, Self::wrapping_mul;
    f32: F32, Single, f32, f64, std::ops::Add::add, std::ops::Mul::mul, Self::is_finite;
    f64: F64, Double, f64, f64, std::ops::Add::add, std::ops::Mul::mul, Self::is_finite;
}

macro_rules! half_float {
    ($($type:ident: $dtype:ident, $widen:ident, $narrow:ident;)*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
            type Sum = f64;
        }
        impl Number for $type {}
        impl Convert for $type {
            const NAME: &'static str = stringify!($type);
            type Lane = f32;
            #[inline(always)]
            fn to_scalar(self) -> Scalar {
                Scalar::Single(halves::$widen(self))
            }
            #[inline(always)]
            fn from_scalar(value: Scalar) -> Self {
                halves::$narrow(match value {
                    Scalar::Single(value) => value,
                    Scalar::Double(value) => halves::round_to_odd(value),
                    Scalar::Unsigned(value) => halves::round_integer_to_odd(value),
                    Scalar::Signed(value) => halves::round_integer_to_odd(value.unsigned_abs()).copysign(value as f32),
                })
            }
            #[inline(always)]
            fn is_finite_value(self) -> bool {
                self.is_finite()
            }
        }
        impl Arithmetic for $type {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                (self.cast::<f32>() + other.cast::<f32>()).cast()
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                (self.cast::<f32>() * other.cast::<f32>()).cast()
            }
        }
    )*};
}

half_float! {
    f16: F16, widen_f16, narrow_to_f16;
    bf16: BF16, widen_bf16, narrow_to_bf16;
}

impl Float for f16 {}
impl Float for bf16 {}
impl Float for f32 {}
impl Float for f64 {}

impl Element for bool {
    const DTYPE: DType = DType::Bool;
    type Sum = u64;
}

impl Convert for bool {
    const NAME: &'static str = "bool";
    type Lane = u32;
    #[inline(always)]
    fn to_scalar(self) -> Scalar {
        Scalar::Unsigned(self.into())
    }
    #[inline(always)]
    fn from_scalar(value: Scalar) -> Self {
        match value {
            Scalar::Unsigned(value) => value != 0,
            Scalar::Signed(value) => value != 0,
            Scalar::Single(value) => value != 0.0,
            Scalar::Double(value) => value != 0.0,
        }
    }
}
