//! What a tensor takes in memory, and making that as good as it can be.

use super::create::fail;
use super::{AnyTensor, DType, Device, Element, Memory, Tensor};
use crate::arena::SIMD_ALIGNMENT;
use crate::{OutOfMemory, Result};

/// How a tensor lies in memory.
///
/// ```
/// let column = tensorheap::tensor::Tensor::<f32>::zeros(&[8, 8]).select(1, 1)?;
/// let info = column.memory_info();
/// assert_eq!((info.logical_bytes, info.storage_bytes, info.alignment_bytes), (32, 256, 4));
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[doc(alias = "TensorMemoryInfo")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// The type of the elements.
    pub dtype: DType,
    /// The number of elements.
    pub elements: usize,
    /// The size of one.
    pub element_bytes: usize,
    /// The size of all of them: more than the storage for a broadcast, less for a slice.
    pub logical_bytes: usize,
    /// The size of the storage that the tensor keeps alive.
    pub storage_bytes: usize,
    /// Whether the elements lie in row-major order with no gaps.
    pub contiguous: bool,
    /// The largest power of two that divides the first element's address.
    pub alignment_bytes: usize,
    /// Where the storage is.
    pub device: Device,
}

impl<M: Memory> AnyTensor<M> {
    /// How this tensor lies in memory.
    pub fn memory_info(&self) -> MemoryInfo {
        let element_bytes = self.dtype.size_bytes();
        let first = self.storage.address() + self.dtype.bytes_of(self.geometry.offset()) as u64;
        MemoryInfo {
            dtype: self.dtype,
            elements: self.len(),
            element_bytes,
            logical_bytes: self.dtype.bytes_of(self.len()),
            storage_bytes: self.storage_bytes(),
            contiguous: self.is_contiguous(),
            alignment_bytes: 1 << first.trailing_zeros().min(usize::BITS - 1),
            device: self.device(),
        }
    }

    /// Whether [`optimize`](Self::optimize) would copy: the tensor is not 64-byte aligned, is not contiguous,
    /// or keeps more storage alive than it shows.
    #[doc(alias = "can_optimize_memory")]
    pub fn can_optimize(&self) -> bool {
        let info = self.memory_info();
        !info.contiguous || info.alignment_bytes < SIMD_ALIGNMENT || info.storage_bytes != info.logical_bytes
    }
}

macro_rules! optimize {
    () => {
        /// The same values, 64-byte aligned, contiguous and compact: a clone if they already are, or a copy.
        ///
        /// # Panics
        /// If the memory is exhausted, or the view splits the bytes of packed elements.
        ///
        /// ```
        /// let tensor = tensorheap::tensor::Tensor::<f32>::zeros(&[8, 8]);
        /// assert!(tensor.optimize().shares_storage_with(&tensor));
        /// assert_eq!(tensor.select(1, 1)?.optimize().storage_bytes(), 32);
        /// # Ok::<(), tensorheap::Error>(())
        /// ```
        #[doc(alias("optimize_memory", "optimise"))]
        #[must_use = "the original is left as it is"]
        #[track_caller]
        pub fn optimize(&self) -> Self {
            match self.try_optimize(usize::MAX) {
                Ok(tensor) => tensor,
                Err(error) => fail(error),
            }
        }

        /// As [`Self::optimize`], but copies no more than `limit_bytes`.
        ///
        /// # Errors
        /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) if the copy is above the limit or does not fit;
        /// also for a view that splits the bytes of packed elements.
        #[doc(alias = "try_optimize_memory")]
        pub fn try_optimize(&self, limit_bytes: usize) -> Result<Self> {
            match self.memory_info().logical_bytes {
                _ if !self.can_optimize() => Ok(self.clone()),
                requested if requested > limit_bytes => {
                    Err(OutOfMemory { requested, limit: Some(limit_bytes), ..OutOfMemory::default() }.into())
                }
                _ => self.to_contiguous(),
            }
        }
    };
}

impl<M: Memory + Clone> AnyTensor<M> {
    optimize!();
}

impl<T: Element, M: Memory + Clone> Tensor<T, M> {
    optimize!();
}
