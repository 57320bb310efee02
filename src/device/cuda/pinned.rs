//! Typed page-locked host memory.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::Cuda;
use super::pinned_cache::HostBlock;
use crate::{Error, Result};

/// Elements in page-locked host memory, which return to the cache on drop.
///
/// Copy it with [`Stream::upload`](super::Stream::upload) and [`Stream::download`](super::Stream::download).
/// It lends no slice to safe code: cudarc's copies take every slice for pageable, and would return while the
/// device still used this one.
///
/// ```
/// # if !standin_cuda::load() { return Ok(()); }
/// # let cuda = tensorheap::device::cuda::Cuda::new(0)?;
/// let mut batch = cuda.alloc_pinned::<f32>(3)?;
/// batch.copy_from_slice(&[1.0, 2.0, 3.0])?;
/// assert_eq!(batch.iter().sum::<f32>(), 6.0);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub struct Pinned<T> {
    /// Busy only while a [`Transfer`](super::Transfer) has the buffer, and that never dereferences it.
    pub(super) block: HostBlock,
    len: usize,
    cuda: Cuda,
    elements: PhantomData<T>,
}

impl<T> Pinned<T> {
    pub(super) fn new(block: HostBlock, len: usize, cuda: Cuda) -> Self {
        Self { block, len, cuda, elements: PhantomData }
    }

    pub(super) fn start(&self) -> *mut T {
        self.block.start.as_ptr().cast()
    }

    pub(super) fn require_len(&self, len: usize) -> Result<()> {
        if len != self.len {
            return Err(Error::Shape(format!("the pinned buffer has {} elements, not {len}", self.len)));
        }
        Ok(())
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl<T: Pod> Pinned<T> {
    /// The elements in place, say for a reader to fill.
    ///
    /// # Safety
    ///
    /// If the slice is given to a copy of cudarc's, that copy must finish before the slice is used again or
    /// the borrow ends.
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let cuda = tensorheap::device::cuda::Cuda::new(0)?;
    /// use std::io::Read;
    /// let mut batch = cuda.alloc_pinned::<u8>(3)?;
    /// // SAFETY: this reader queues no copy.
    /// b"abc".as_slice().read_exact(unsafe { batch.as_mut_slice() }).unwrap();
    /// assert_eq!(batch.to_vec(), b"abc");
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub unsafe fn as_mut_slice(&mut self) -> &mut [T] {
        // SAFETY: as in `elements`, and the borrow is unique.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }

    fn elements(&self) -> &[T] {
        // SAFETY: the block is ours, idle, initialised, aligned and large enough, and `T` is `Pod`.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }

    /// Overwrites all the elements.
    ///
    /// # Errors
    ///
    /// [`Error::Shape`] if the lengths differ.
    pub fn copy_from_slice(&mut self, values: &[T]) -> Result<()> {
        self.require_len(values.len())?;
        // SAFETY: the slice goes nowhere else.
        unsafe { self.as_mut_slice() }.copy_from_slice(values);
        Ok(())
    }

    /// Sets each element to `value(index)`.
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let cuda = tensorheap::device::cuda::Cuda::new(0)?;
    /// let mut batch = cuda.alloc_pinned::<usize>(3)?;
    /// batch.fill_with(|index| 2 * index);
    /// assert_eq!(batch.to_vec(), [0, 2, 4]);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn fill_with(&mut self, mut value: impl FnMut(usize) -> T) {
        // SAFETY: the slice goes nowhere else.
        unsafe { self.as_mut_slice() }.iter_mut().enumerate().for_each(|(index, slot)| *slot = value(index));
    }

    /// The values, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = T> + DoubleEndedIterator {
        self.elements().iter().copied()
    }

    /// A copy in ordinary memory.
    pub fn to_vec(&self) -> Vec<T> {
        self.elements().to_vec()
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        let busy_until = self.block.busy_until.take();
        self.cuda.0.pinned.put(HostBlock { busy_until, ..self.block });
    }
}

impl<T> fmt::Debug for Pinned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pinned").field("len", &self.len).finish_non_exhaustive()
    }
}
