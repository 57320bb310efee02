//! The header of a `.npy` file: a Python dictionary with three keys.

use super::elements::{Array, HOST_IS_BIG_ENDIAN};
use super::invalid;
use crate::tensor::{DType, Element};
use crate::{Error, Result};
use std::ffi::{c_long, c_ulong};

/// How numpy 1 and 2 spell each dtype. It writes the first way.
const SPELLINGS: [(DType, &[&str]); 17] = [
    (DType::Bool, &["b1", "?", "bool", "bool_", "bool8"]),
    (DType::U8, &["u1", "B", "uint8", "ubyte"]),
    (DType::I8, &["i1", "b", "int8", "byte"]),
    (DType::U16, &["u2", "H", "uint16", "ushort"]),
    (DType::I16, &["i2", "h", "int16", "short"]),
    (DType::U32, &["u4", "I", "uint32", "uintc"]),
    (DType::I32, &["i4", "i", "int32", "intc"]),
    (DType::U64, &["u8", "Q", "uint64", "ulonglong"]),
    (DType::I64, &["i8", "q", "int64", "longlong"]),
    (DType::F16, &["f2", "e", "float16", "half"]),
    (DType::F32, &["f4", "f", "float32", "single"]),
    (DType::F64, &["f8", "d", "float64", "double", "float", "float_"]),
    (DType::C64, &["c8", "F", "complex64", "csingle", "singlecomplex"]),
    // These are as wide as on the machine that reads them.
    (c_ulong::DTYPE, &["L", "ulong"]),
    (c_long::DTYPE, &["l", "long"]),
    (if usize::BITS == 64 { DType::U64 } else { DType::U32 }, &["N", "P", "uint", "uintp", "uint0"]),
    (if usize::BITS == 64 { DType::I64 } else { DType::I32 }, &["n", "p", "int", "int_", "intp", "int0"]),
];

/// The dictionary for little-endian, row-major data.
pub(super) fn format(dtype: DType, shape: &[usize]) -> Result<String> {
    let Some((_, [code, ..])) = SPELLINGS.iter().find(|(known, _)| *known == dtype) else {
        return Err(Error::InvalidArgument(format!(".npy has no {dtype}: cast it, or use safetensors")));
    };
    let order = if dtype.size_bytes() == 1 { '|' } else { '<' };
    let lens = shape.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    let comma = if shape.len() == 1 { "," } else { "" };
    Ok(format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({lens}{comma}), }}"))
}

pub(super) fn parse(text: &str) -> Result<Array> {
    let (mut descr, mut fortran_order, mut shape) = (None, None, None);
    let mut cursor = Cursor(text);
    cursor.sequence("{", "}", |cursor| {
        let key = cursor.string()?;
        cursor.expect(":")?;
        match key {
            "descr" if cursor.eat("[") => return Err(invalid("structured dtypes are not supported")),
            "descr" => descr = Some(cursor.string()?),
            "fortran_order" => fortran_order = Some(cursor.boolean()?),
            "shape" => shape = Some(cursor.tuple()?),
            _ => return Err(invalid(format!("the header has an unknown key {key:?}"))),
        }
        Ok(())
    })?;
    if !cursor.0.trim().is_empty() {
        return Err(cursor.unexpected("its end"));
    }
    let missing = |key| invalid(format!("the header lacks {key:?}"));
    let descr = descr.ok_or_else(|| missing("descr"))?;
    Ok(Array {
        dtype: dtype_of(descr)?,
        big_endian: descr.starts_with('>') || (HOST_IS_BIG_ENDIAN && !descr.starts_with('<')),
        fortran_order: fortran_order.ok_or_else(|| missing("fortran_order"))?,
        shape: shape.ok_or_else(|| missing("shape"))?,
    })
}

fn dtype_of(descr: &str) -> Result<DType> {
    let spelling = descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr);
    let advice = match SPELLINGS.iter().find(|(_, spellings)| spellings.contains(&spelling)) {
        Some(&(dtype, _)) => return Ok(dtype),
        None if spelling == "V2" => {
            "it is two bytes of no stated type, as numpy saves bf16. If so, take \
             `numpy.load(path).view(ml_dtypes.bfloat16)` and save it with `safetensors.numpy.save_file`"
        }
        None => "only bool, integers, floats of 16 to 64 bits, and complex64 are",
    };
    Err(invalid(format!("dtype {descr:?} is not supported: {advice}")))
}

/// The text that is still to be read.
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn eat(&mut self, token: &str) -> bool {
        self.0 = self.0.trim_start();
        self.0.strip_prefix(token).map(|rest| self.0 = rest).is_some()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.unexpected(&format!("`{token}`"))) }
    }

    fn unexpected(&self, wanted: &str) -> Error {
        let found: String = self.0.trim().chars().take(20).collect();
        invalid(format!("the header has {found:?} in place of {wanted}"))
    }

    /// Items between brackets, with commas between them and perhaps after the last.
    fn sequence(
        &mut self,
        open: &str,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.expect(open)?;
        while !self.eat(close) {
            item(self)?;
            if !self.eat(",") {
                return self.expect(close);
            }
        }
        Ok(())
    }

    fn string(&mut self) -> Result<&'a str> {
        // Python 2 wrote text as `u'descr'`.
        let opening = ["'", "\"", "u'", "u\""].into_iter().find(|opening| self.eat(opening));
        let (string, rest) = opening
            .and_then(|opening| self.0.split_once(opening.trim_start_matches('u')))
            .ok_or_else(|| self.unexpected("a string"))?;
        self.0 = rest;
        Ok(string)
    }

    fn boolean(&mut self) -> Result<bool> {
        if self.eat("True") {
            return Ok(true);
        }
        self.eat("False").then_some(false).ok_or_else(|| self.unexpected("True or False"))
    }

    fn tuple(&mut self) -> Result<Vec<usize>> {
        let mut lens = Vec::new();
        self.sequence("(", ")", |cursor| {
            let (digits, rest) = cursor.0.split_at(cursor.0.bytes().take_while(u8::is_ascii_digit).count());
            lens.push(digits.parse().map_err(|_| cursor.unexpected("the length of an axis"))?);
            // Python 2 wrote long integers as `3L`.
            cursor.0 = rest.strip_prefix('L').unwrap_or(rest);
            Ok(())
        })?;
        Ok(lens)
    }
}
