//! Moving elements without knowing their values, as words: unsigned integers of [`DType::size_bytes`].

use super::{AnyTensor, DType, Geometry, Memory};
use crate::{Error, Result};

impl<M: Memory> AnyTensor<M> {
    /// Where the words lie that hold the elements, in the same order.
    pub(super) fn words(&self) -> Result<Geometry> {
        let (dtype, offset, len) = (self.dtype, self.geometry.offset(), self.len());
        let fills_bytes = |count: usize| (count % 8 * dtype.size_bits()).is_multiple_of(8);
        if fills_bytes(1) {
            Ok(self.geometry.clone())
        } else if self.is_contiguous() && fills_bytes(offset) && fills_bytes(len) {
            Ok(Geometry::from_axes(dtype.bytes_of(offset), std::iter::once((dtype.bytes_of(len), 1))))
        } else {
            Err(Error::InvalidArgument(format!(
                "{self:?} is packed, and this view is not a run of whole bytes"
            )))
        }
    }

    pub(super) fn cannot_cast(&self) -> Error {
        Error::WrongDType(format!("{} elements can be copied and saved, but not cast", self.dtype))
    }
}

impl<M: Memory + Clone> AnyTensor<M> {
    /// A contiguous copy, for a dtype that has no element type.
    pub(super) fn copy_words(&self) -> Result<Self> {
        let word = if self.dtype == DType::C64 { DType::U64 } else { DType::U8 };
        let copy = Self { dtype: word, ..self.with_geometry(self.words()?) }.to_contiguous()?;
        Ok(Self { dtype: self.dtype, geometry: Geometry::row_major(self.shape()), ..copy })
    }
}
