//! Typed device memory, in the forms that cudarc takes.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, SyncOnDrop};

use super::{Block, Stream};
use crate::device::Access;
use crate::{Error, Result};

/// Elements in device memory, which return to the cache on drop with no driver call.
///
/// It is a [`DevicePtr`] and a [`DevicePtrMut`], so cudarc's copies and cuBLAS take it as it is, on any
/// stream: each use waits for those that it could race with, and the next owner of the bytes waits for all.
///
/// ```
/// # if !standin_cuda::load() { return Ok(()); }
/// # let cuda = tensorheap::device::cuda::Cuda::new(0)?;
/// let (first, second) = (cuda.new_stream()?, cuda.new_stream()?);
/// let (from, mut to) = (first.alloc_zeros::<f32>(4)?, second.alloc::<f32>(4)?);
/// second.cudarc().memcpy_dtod(&from, &mut to)?;
/// drop(from); // Safe, though the copy is still queued.
/// assert_eq!(first.cudarc().clone_dtoh(&to)?, [0.0; 4]);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Debug)]
pub struct Buffer<T> {
    block: Block,
    len: usize,
    stream: Stream,
    elements: PhantomData<T>,
}

impl<T> Buffer<T> {
    pub(super) fn new(block: Block, len: usize, stream: Stream) -> Self {
        Self { block, len, stream, elements: PhantomData }
    }

    pub(crate) fn block(&self) -> &Block {
        &self.block
    }

    /// The stream that it was allocated on.
    pub(crate) fn home(&self) -> &Stream {
        &self.stream
    }

    fn whole(&self) -> Slice<'_, T> {
        Slice::new(&self.block, &self.stream, 0, self.len)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements. Such a buffer takes no memory.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device address, which never changes. Asking for it announces no use.
    pub fn address(&self) -> u64 {
        self.block.address()
    }

    /// Some of the elements, to read.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if the range is not inside the buffer.
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
    /// let buffer = stream.alloc_zeros::<u8>(100)?;
    /// assert_eq!(stream.cudarc().clone_dtoh(&buffer.slice(98..)?)?, [0, 0]);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice<'_, T>> {
        let start = match range.start_bound() {
            Bound::Included(&start) => Some(start),
            Bound::Excluded(&before) => before.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.checked_add(1),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => Some(self.len),
        };
        let Some((start, end)) = start.zip(end).filter(|&(start, end)| start <= end && end <= self.len)
        else {
            let (start, end, len) = (range.start_bound(), range.end_bound(), self.len);
            return Err(Error::InvalidArgument(format!("{start:?} to {end:?} is not within {len} elements")));
        };
        Ok(Slice::new(&self.block, &self.stream, start, end - start))
    }

    /// Some of the elements, to write.
    ///
    /// # Errors
    ///
    /// As [`slice`](Self::slice).
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
    /// let mut buffer = stream.alloc_zeros::<u8>(3)?;
    /// stream.cudarc().memcpy_htod(&[7], &mut buffer.slice_mut(1..2)?)?;
    /// assert_eq!(stream.cudarc().clone_dtoh(&buffer)?, [0, 7, 0]);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SliceMut<'_, T>> {
        self.slice(range).map(SliceMut)
    }

    /// The argument for a kernel on `stream` that reads this buffer.
    ///
    /// # Errors
    ///
    /// If the stream is another device's, or the driver fails.
    pub fn arg(&self, stream: &Stream) -> Result<KernelArg<'_>> {
        self.whole().announced(stream, Access::Read)
    }

    /// The argument for a kernel on `stream` that writes this buffer. [`KernelArg`] shows a launch.
    ///
    /// # Errors
    ///
    /// As [`arg`](Self::arg).
    pub fn arg_mut(&mut self, stream: &Stream) -> Result<KernelArg<'_>> {
        self.whole().announced(stream, Access::Write)
    }
}

/// Consecutive elements of a [`Buffer`] or tensor, for cudarc to read.
///
/// ```
/// # if !standin_cuda::load() { return Ok(()); }
/// # let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
/// let (from, mut to) = (stream.alloc_zeros::<u8>(8)?, stream.alloc::<u8>(4)?);
/// stream.cudarc().memcpy_dtod(&from.slice(4..)?, &mut to)?;
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Debug)]
pub struct Slice<'a, T> {
    block: &'a Block,
    stream: &'a Stream,
    address: u64,
    len: usize,
    elements: PhantomData<&'a [T]>,
}

impl<'a, T> Slice<'a, T> {
    pub(crate) fn new(block: &'a Block, stream: &'a Stream, start: usize, len: usize) -> Self {
        let address = block.address() + (start * size_of::<T>()) as u64;
        Self { block, stream, address, len, elements: PhantomData }
    }

    /// As [`Buffer::arg`].
    pub fn arg(&self, stream: &Stream) -> Result<KernelArg<'a>> {
        self.announced(stream, Access::Read)
    }

    fn announced(&self, stream: &Stream, access: Access) -> Result<KernelArg<'a>> {
        stream.announce(self.block, access)?;
        Ok(KernelArg { address: self.address, borrow: PhantomData })
    }

    /// cudarc has no way to hear of a failure. So it gets a null pointer, which the driver's copies refuse,
    /// and the stream a wait, which voids a capture of it.
    fn pointer<'s>(&self, stream: &'s CudaStream, access: Access) -> (u64, SyncOnDrop<'s>) {
        match self.stream.announce_on(stream, self.block, access) {
            Some(guard) => (self.address, guard),
            None => (0, SyncOnDrop::Sync(Some(stream))),
        }
    }
}

/// Consecutive elements of a [`Buffer`] or tensor, for cudarc to write.
///
/// ```
/// # if !standin_cuda::load() { return Ok(()); }
/// # let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
/// let mut buffer = stream.alloc::<u8>(8)?;
/// stream.cudarc().memset_zeros(&mut buffer.slice_mut(..4)?)?;
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Debug)]
pub struct SliceMut<'a, T>(pub(crate) Slice<'a, T>);

impl<'a, T> SliceMut<'a, T> {
    /// As [`Buffer::arg_mut`].
    pub fn arg_mut(self, stream: &Stream) -> Result<KernelArg<'a>> {
        self.0.announced(stream, Access::Write)
    }
}

/// cudarc's traits, for a type that gives a [`Slice`] of itself.
macro_rules! device_pointer {
    ($type:ty, |$this:ident| $slice:expr $(, $mutable:ident)?) => {
        impl<T> DeviceSlice<T> for $type {
            fn len(&$this) -> usize {
                $slice.len
            }

            fn stream(&$this) -> &Arc<CudaStream> {
                $slice.stream.cudarc()
            }
        }

        impl<T> DevicePtr<T> for $type {
            fn device_ptr<'s>(&'s $this, stream: &'s CudaStream) -> (u64, SyncOnDrop<'s>) {
                $slice.pointer(stream, Access::Read)
            }
        }

        $(impl<T> $mutable<T> for $type {
            fn device_ptr_mut<'s>(&'s mut $this, stream: &'s CudaStream) -> (u64, SyncOnDrop<'s>) {
                $slice.pointer(stream, Access::Write)
            }
        })?
    };
}

device_pointer!(Buffer<T>, |self| self.whole(), DevicePtrMut);
device_pointer!(Slice<'_, T>, |self| self);
device_pointer!(SliceMut<'_, T>, |self| self.0, DevicePtrMut);

/// A pointer argument of a kernel. cudarc does not tell arguments their stream, so this is made from both.
///
/// The use is recorded when it is made. Launch on that stream and no other, and make a new one for each launch.
///
/// ```
/// use tensorheap::cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
/// use tensorheap::device::cuda::{Buffer, Stream};
///
/// fn relu(stream: &Stream, kernel: &CudaFunction, y: &mut Buffer<f32>) -> tensorheap::Result<()> {
///     let len = u32::try_from(y.len()).map_err(tensorheap::Error::other)?;
///     let y = y.arg_mut(stream)?;
///     let mut launch = stream.cudarc().launch_builder(kernel);
///     // SAFETY: the kernel is `void relu(float* y, unsigned len)`.
///     unsafe { launch.arg(&y).arg(&len).launch(LaunchConfig::for_num_elems(len)) }?;
///     Ok(())
/// }
/// ```
#[derive(Debug)]
#[repr(transparent)]
pub struct KernelArg<'a> {
    address: u64,
    borrow: PhantomData<&'a Block>,
}

// SAFETY: it is laid out as a device pointer.
unsafe impl DeviceRepr for KernelArg<'_> {}
