//! To and from vectors, without copying.

use super::host::HostBlock;
use super::{Element, Geometry, Storage, Tensor, require_len};
use crate::{Error, OutOfMemory};
use allocator_api2::alloc::{Allocator, Global, Layout};
use allocator_api2::vec::Vec;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

/// A conversion's error, with the value that it did not convert. `?` turns it into an [`Error`].
///
/// ```
/// let refused = tensorheap::tensor::Tensor::from_std_vec(&[2, 2], vec![1, 2, 3]).unwrap_err();
/// assert_eq!(refused.error.to_string(), "shape [2, 2] needs 4 elements, found 3");
/// assert_eq!(refused.value, [1, 2, 3]);
/// ```
#[non_exhaustive]
pub struct Refused<V> {
    /// The value, as it was.
    pub value: V,
    /// Why it was not converted.
    pub error: Error,
}

impl<V> From<Refused<V>> for Error {
    fn from(refused: Refused<V>) -> Self {
        refused.error
    }
}

impl<V> fmt::Debug for Refused<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<V> fmt::Display for Refused<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<V> std::error::Error for Refused<V> {}

// The error is large because it hands the value back, and is no larger than the success.
#[allow(clippy::result_large_err)]
impl<T: Element, A: Allocator> Tensor<T, A> {
    /// Takes over a vector's block and its allocator, without copying. The alignment stays what it was.
    ///
    /// # Errors
    /// If the shape does not have the vector's length.
    ///
    /// ```
    /// use tensorheap::{allocator_api2::vec::Vec, tensor::{DefaultMemory, Tensor}};
    ///
    /// let mut values = Vec::new_in(DefaultMemory::default());
    /// values.extend([1, 2, 3, 4]);
    /// let tensor: Tensor<i32> = Tensor::from_vec(&[2, 2], values)?;
    /// assert_eq!(tensor.get(&[1, 0]), Some(3));
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn from_vec(shape: &[usize], values: Vec<T, A>) -> Result<Self, Refused<Vec<T, A>>> {
        if let Err(error) = require_len(shape, values.len()) {
            return Err(Refused { value: values, error });
        }
        let (start, _, capacity, memory) = values.into_raw_parts_with_alloc();
        // SAFETY: the parts of a vector, whose length is the shape's.
        Ok(unsafe { Self::from_vec_parts(shape, start, capacity, memory) })
    }

    /// # Safety
    /// These are the parts of a vector that is given up, and `shape` has its length.
    unsafe fn from_vec_parts(shape: &[usize], start: *mut T, capacity: usize, memory: A) -> Self {
        // SAFETY: a vector's pointer is never null, and it was allocated with this layout or not at all.
        unsafe {
            let layout = Layout::from_size_align_unchecked(capacity * size_of::<T>(), align_of::<T>());
            let block = HostBlock { start: NonNull::new_unchecked(start).cast(), layout };
            Self::from_parts(Storage::from_block(block, memory), Geometry::row_major(shape))
        }
    }

    /// The elements as a vector with the same allocator. Charges made with
    /// [`charge_to`](super::AnyTensor::charge_to) end.
    ///
    /// Nothing is copied in the default memory, in scratch, under [`Aligned`](crate::arena::Aligned), or if
    /// the storage came from a vector. A vector frees its block at the alignment of `T`, so any other
    /// allocator is asked to lower the block's alignment, and may move it.
    ///
    /// # Errors
    /// Unless the tensor is unique, contiguous, and at the start of its storage.
    ///
    /// ```
    /// let tensor = tensorheap::tensor::Tensor::full(&[2, 2], 1u8);
    /// let address = tensor.as_slice()?.as_ptr();
    /// assert_eq!(tensor.into_vec()?.as_ptr(), address);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn into_vec(self) -> Result<Vec<T, A>, Refused<Self>> {
        if !(self.is_unique() && self.is_contiguous() && self.geometry.offset() == 0) {
            let needs = "a vector needs a contiguous tensor at the start of storage that is not shared";
            let kind = if self.is_unique() { Error::Shape } else { Error::SharedStorage };
            return Err(Refused { error: kind(format!("{needs}: {self:?}")), value: self });
        }
        let (len, HostBlock { mut start, layout }) = (self.len(), *self.storage.block());
        let capacity = layout.size() / size_of::<T>();
        if capacity == 0 {
            let (block, memory) = self.any.storage.into_parts();
            // SAFETY: the block is this memory's, and was given up.
            unsafe { super::Backend::release_block(&memory, &block) };
            return Ok(Vec::new_in(memory));
        }
        let wanted = Layout::array::<T>(capacity).expect("no larger than the block");
        if wanted != layout {
            // SAFETY: the block's own layout, and one no larger. On success the old pointer is not used again.
            match unsafe { self.memory().shrink(start, layout, wanted) } {
                Ok(moved) => start = moved.cast(),
                Err(_) => {
                    let report = OutOfMemory { requested: wanted.size(), ..OutOfMemory::default() };
                    return Err(Refused { value: self, error: report.into() });
                }
            }
        }
        let (_, memory) = self.any.storage.into_parts();
        // SAFETY: the block is this allocator's with a vector's layout, and starts with `len` elements.
        Ok(unsafe { Vec::from_raw_parts_in(start.cast().as_ptr(), len, capacity, memory) })
    }
}

#[allow(clippy::result_large_err, reason = "as above")]
impl<T: Element> Tensor<T, Global> {
    /// Takes over the block of std's vector, without copying. The alignment stays what it was.
    ///
    /// # Errors
    /// If the shape does not have the vector's length.
    pub fn from_std_vec(
        shape: &[usize],
        values: std::vec::Vec<T>,
    ) -> Result<Self, Refused<std::vec::Vec<T>>> {
        if let Err(error) = require_len(shape, values.len()) {
            return Err(Refused { value: values, error });
        }
        let mut values = ManuallyDrop::new(values);
        // SAFETY: the parts of a vector, whose length is the shape's; `Global` is std's allocator.
        Ok(unsafe { Self::from_vec_parts(shape, values.as_mut_ptr(), values.capacity(), Global) })
    }
}
