//! Element types, by the names that frameworks give them.

use crate::trace::input::Cause;
use crate::trace::text::Quoted;

/// Each type's size in bytes, and its spellings with our own first. The commonest types come first.
const TYPES: &[(u8, &[&str])] = &[
    (4, &["f32", "float32", "float", "fp32", "single"]),
    (2, &["bf16", "bfloat16"]),
    (2, &["f16", "float16", "half", "fp16"]),
    (1, &["u8", "uint8", "byte"]),
    (8, &["i64", "int64", "long"]),
    (1, &["bool", "bool8", "bool_", "boolean", "b8"]),
    (4, &["i32", "int32", "int"]),
    (8, &["f64", "float64", "double", "fp64"]),
    (1, &["i8", "int8", "char"]),
    (2, &["i16", "int16", "short"]),
    (2, &["u16", "uint16"]),
    (4, &["u32", "uint32"]),
    (8, &["u64", "uint64"]),
    (4, &["c32", "complex32", "chalf"]),
    (8, &["c64", "complex64", "cfloat"]),
    (16, &["c128", "complex128", "cdouble"]),
    (1, &["f8", "float8", "fp8"]),
    (1, &["f8_e4m3", "f8e4m3", "f8_e4m3fn", "float8_e4m3", "float8_e4m3fn", "float8_e4m3fnuz"]),
    (1, &["f8_e5m2", "f8e5m2", "float8_e5m2", "float8_e5m2fnuz"]),
    (1, &["f8_e8m0", "float8_e8m0fnu"]),
    (1, &["f4x2", "float4_e2m1fn_x2"]),
    (1, &["qint8"]),
    (1, &["quint8"]),
    (4, &["qint32"]),
];

/// The modules that a spelling may start with, as in `torch.float32`.
const MODULES: &[&str] = &["torch", "numpy", "np", "jnp", "jax.numpy", "tf", "dtypes", "thunder.dtypes"];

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

    pub(super) fn bytes(self) -> u64 {
        TYPES[usize::from(self.0)].0.into()
    }
}
