//! The header of a `.npy` file: a Python dictionary with three keys.

use super::bytes::{HOST_IS_BIG_ENDIAN, invalid};
use crate::tensor::DType;
use crate::{Error, Result};

const CODES: [(&str, DType); 12] = [
    ("b1", DType::Bool),
    ("u1", DType::U8),
    ("i1", DType::I8),
    ("u2", DType::U16),
    ("i2", DType::I16),
    ("u4", DType::U32),
    ("i4", DType::I32),
    ("u8", DType::U64),
    ("i8", DType::I64),
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
];

pub(super) struct Header {
    pub(super) dtype: DType,
    pub(super) big_endian: bool,
    pub(super) fortran_order: bool,
    pub(super) shape: Vec<usize>,
}

/// The dictionary for little-endian, row-major data.
pub(super) fn format(dtype: DType, shape: &[usize]) -> Result<String> {
    let Some((code, _)) = CODES.iter().find(|(_, known)| *known == dtype) else {
        return Err(Error::InvalidArgument(format!(".npy has no {dtype}: cast it, or use safetensors")));
    };
    let order = if dtype.size_bytes() == 1 { '|' } else { '<' };
    let lens = shape.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    let comma = if shape.len() == 1 { "," } else { "" };
    Ok(format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({lens}{comma}), }}"))
}

pub(super) fn parse(text: &str) -> Result<Header> {
    let (mut descr, mut fortran_order, mut shape) = (None, None, None);
    let mut cursor = Cursor(text);
    cursor.sequence("{", "}", |cursor| {
        let key = cursor.string()?;
        cursor.expect(":")?;
        let repeated = match key {
            "descr" if cursor.eat("[") => return Err(invalid("structured dtypes are not supported")),
            "descr" => descr.replace(cursor.string()?).is_some(),
            "fortran_order" => fortran_order.replace(cursor.boolean()?).is_some(),
            "shape" => shape.replace(cursor.tuple()?).is_some(),
            _ => return Err(invalid(format!("the header has an unknown key {key:?}"))),
        };
        if repeated { Err(invalid(format!("the header gives {key:?} twice"))) } else { Ok(()) }
    })?;
    if !cursor.0.trim().is_empty() {
        return Err(cursor.unexpected("its end"));
    }
    let missing = |key| invalid(format!("the header lacks {key:?}"));
    let descr = descr.ok_or_else(|| missing("descr"))?;
    let code = descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr);
    let Some(&(_, dtype)) = CODES.iter().find(|(known, _)| *known == code) else {
        return Err(invalid(format!("dtype {descr:?} is not supported: only bool, integers and floats are")));
    };
    Ok(Header {
        dtype,
        big_endian: descr.starts_with('>') || (HOST_IS_BIG_ENDIAN && !descr.starts_with('<')),
        fortran_order: fortran_order.ok_or_else(|| missing("fortran_order"))?,
        shape: shape.ok_or_else(|| missing("shape"))?,
    })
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
        let quote = ["'", "\""].into_iter().find(|quote| self.eat(quote));
        let (string, rest) =
            quote.and_then(|quote| self.0.split_once(quote)).ok_or_else(|| self.unexpected("a string"))?;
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
