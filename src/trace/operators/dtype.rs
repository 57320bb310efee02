//! Element types, by the names that frameworks give them.

use crate::trace::input::Cause;
use crate::trace::text::Quoted;

/// Each type's size in bits, and its spellings with our own first. The commonest types come first.
/// `i4` and `f4` are left out, since numpy means four bytes by them.
const TYPES: &[(u8, &[&str])] = &[
    (32, &["f32", "float32", "float", "fp32", "single"]),
    (16, &["bf16", "bfloat16"]),
    (16, &["f16", "float16", "half", "fp16"]),
    (8, &["u8", "uint8", "byte"]),
    (64, &["i64", "int64", "long"]),
    (8, &["bool", "bool8", "bool_", "boolean", "b8"]),
    (32, &["i32", "int32", "int"]),
    (64, &["f64", "float64", "double", "fp64"]),
    (8, &["i8", "int8", "char"]),
    (16, &["i16", "int16", "short"]),
    (16, &["u16", "uint16"]),
    (32, &["u32", "uint32"]),
    (64, &["u64", "uint64"]),
    (32, &["c32", "complex32", "chalf"]),
    (64, &["c64", "complex64", "cfloat"]),
    (128, &["c128", "complex128", "cdouble"]),
    (8, &["f8", "float8", "fp8"]),
    (8, &["f8_e4m3", "f8e4m3", "f8_e4m3fn", "float8_e4m3", "float8_e4m3fn", "float8_e4m3fnuz"]),
    (8, &["f8_e5m2", "f8e5m2", "float8_e5m2", "float8_e5m2fnuz"]),
    (8, &["f8_e8m0", "float8_e8m0fnu"]),
    (8, &["f4x2", "float4_e2m1fn_x2"]),
    (8, &["qint8"]),
    (8, &["quint8"]),
    (32, &["qint32"]),
    (4, &["int4", "s4", "qint4"]),
    (4, &["uint4", "quint4", "quint4x2"]),
    (4, &["f4_e2m1", "f4e2m1", "fp4", "float4", "float4_e2m1", "float4_e2m1fn"]),
    (4, &["nf4"]),
    (2, &["int2"]),
    (2, &["uint2"]),
    (6, &["f6_e2m3", "float6_e2m3fn"]),
    (6, &["f6_e3m2", "float6_e3m2fn"]),
];

/// The modules that a spelling may start with, as in `torch.float32`.
const MODULES: &[&str] =
    &["torch", "numpy", "np", "jnp", "jax.numpy", "tf", "ml_dtypes", "dtypes", "thunder.dtypes"];

/// An index into [`TYPES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Dtype(u8);

impl Dtype {
    pub(super) const F32: Self = Self(0);
    pub(super) const BYTE: Self = Self(3);

    pub(super) fn parse(spelling: &str) -> Result<Self, Cause> {
        let known = |names: &[&str], name: &str| names.iter().any(|known| known.eq_ignore_ascii_case(name));
        let find = |name| TYPES.iter().position(|(_, names)| known(names, name));
        let spelling = spelling.trim();
        find(spelling)
            .or_else(|| find(spelling.rsplit_once('.').filter(|(module, _)| known(MODULES, module))?.1))
            .map(|index| Self(index as u8))
            .ok_or_else(|| {
                format!("{} is not a dtype such as f32, bfloat16 or torch.int64", Quoted(spelling))
            })
    }

    pub(super) fn name(self) -> &'static str {
        TYPES[usize::from(self.0)].1[0]
    }

    /// The size of so many elements. Those of less than a byte are packed.
    pub(super) fn bytes(self, elements: u64) -> Option<u64> {
        (u128::from(elements) * u128::from(TYPES[usize::from(self.0)].0)).div_ceil(8).try_into().ok()
    }
}
