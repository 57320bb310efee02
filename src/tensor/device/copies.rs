//! Copies between the host and a device, and handing a device tensor to cudarc.

use allocator_api2::alloc::Allocator;
use bytemuck::Pod;

use super::DeviceMemory;
use crate::Result;
use crate::device::Access;
use crate::device::cuda::{Slice, SliceMut, Stream, call};
use crate::tensor::{DType, DefaultMemory, Element, Geometry, Storage, Tensor, View, ViewMut};

impl<T: Element> View<'_, T> {
    /// A contiguous copy on a device. It waits until the copy is done.
    ///
    /// # Errors
    ///
    /// If memory is exhausted, the stream is being captured, or the driver fails.
    ///
    /// ```
    /// # use tensorheap::tensor::View;
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
    /// assert_eq!(View::from_slice(&[2, 2], &[1, 2, 3, 4])?.to_device(stream)?.shape(), [2, 2]);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn to_device<M: DeviceMemory>(&self, memory: M) -> Result<Tensor<T, M>> {
        // SAFETY: the copy is written whole, or dropped.
        let mut copy = unsafe { Tensor::allocate(self.shape(), false, memory) }?;
        copy.copy_from_host(self)?;
        Ok(copy)
    }
}

impl<T: Element, A: Allocator> Tensor<T, A> {
    /// As [`View::to_device`].
    ///
    /// ```
    /// # use tensorheap::tensor::{Device, Tensor};
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
    /// assert_eq!(Tensor::full(&[3], 1.5f32).to_device(stream)?.device(), Device::Cuda(0));
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn to_device<M: DeviceMemory>(&self, memory: M) -> Result<Tensor<T, M>> {
        self.view().to_device(memory)
    }
}

impl<T: Element, M: DeviceMemory> Tensor<T, M> {
    /// The stream that this tensor was allocated on, and that its operations are queued on.
    pub fn stream(&self) -> &Stream {
        self.storage.block().0.home()
    }

    /// A contiguous copy on the host. It waits for the work that writes this tensor.
    ///
    /// # Errors
    ///
    /// As [`View::to_device`].
    pub fn to_host(&self) -> Result<Tensor<T>> {
        self.to_host_in(DefaultMemory::default())
    }

    /// As [`to_host`](Self::to_host), in this memory.
    pub fn to_host_in<A: Allocator>(&self, memory: A) -> Result<Tensor<T, A>> {
        // SAFETY: the copy has room for these elements. It is zeroed, since a capture that another thread
        // begins on this stream could swallow the download.
        unsafe {
            let copy = Tensor::allocate(self.shape(), true, memory)?;
            let start = copy.storage.block().start.as_ptr();
            self.download(start)?;
            if T::DTYPE == DType::Bool {
                // A graph that was never launched leaves stale bytes.
                std::slice::from_raw_parts_mut(start, self.len())
                    .iter_mut()
                    .for_each(|byte| *byte = u8::from(*byte != 0));
            }
            Ok(copy)
        }
    }

    /// Overwrites elements on the host with these. It waits for the work that writes this tensor.
    ///
    /// # Errors
    ///
    /// As [`View::to_device`], and if the shapes differ.
    pub fn copy_to_host(&self, target: &mut ViewMut<'_, T>) -> Result<()> {
        target.geometry.require_same_shape(&self.geometry)?;
        if !target.is_contiguous() || T::DTYPE == DType::Bool {
            return target.copy_from(&self.to_host()?.view());
        }
        // SAFETY: the slice has as many elements, and any bits are a value of any type but bool.
        unsafe { self.download(target.reborrow().into_slice()?.as_mut_ptr().cast()) }
    }

    /// Overwrites these elements with some on the host. It waits until the copy is done.
    ///
    /// # Errors
    ///
    /// As [`View::to_device`], and if the shapes differ or this tensor is shared or a broadcast.
    pub fn copy_from_host(&mut self, source: &View<'_, T>) -> Result<()> {
        self.geometry.require_same_shape(&source.geometry)?;
        self.any.require_writable()?;
        if self.is_empty() {
            return Ok(());
        }
        if !source.is_contiguous() {
            return self.copy_from_host(&source.to_tensor()?.view());
        }
        let stream = self.stream();
        stream.refuse_capture("a copy from the host")?;
        if !self.is_contiguous() {
            // SAFETY: it is written whole, or dropped.
            let mut packed = unsafe { self.staging() }?;
            packed.copy_from_host(source)?;
            return self.copy_from(&packed);
        }
        let (from, to) = (source.as_slice()?, self.operand().announce::<T>(stream, Access::Write)?);
        // SAFETY: both sides are runs of one length. The slice may be pinned, and then is read only later:
        // so it stays borrowed until the stream has finished.
        let queued = unsafe {
            call!(
                stream.context(),
                cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), size_of_val(from), stream.handle())
            )
        };
        queued.and(stream.finish())
    }

    /// A contiguous tensor of this shape, under the same budgets.
    ///
    /// # Safety
    /// It is written whole before anything is done with it but dropping it.
    unsafe fn staging(&self) -> Result<Self> {
        let (bytes, budgets) = (self.len() * size_of::<T>(), self.storage.account().adopters());
        // SAFETY: the caller's contract, and the storage holds the shape's elements.
        unsafe {
            let storage = Storage::allocate(bytes, false, self.memory().clone(), &budgets)?;
            Ok(Self::from_parts(storage, Geometry::row_major(self.shape())))
        }
    }

    /// Writes the elements to the host, in row-major order.
    ///
    /// # Safety
    /// There is room for them at `to`, and any bytes may be written there.
    unsafe fn download(&self, to: *mut u8) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let stream = self.stream();
        stream.refuse_capture("a copy to the host")?;
        if !self.is_contiguous() {
            // SAFETY: the packed copy is written whole, or dropped. The rest is the caller's.
            unsafe {
                let mut packed = self.staging()?;
                packed.copy_from(self)?;
                return packed.download(to);
            }
        }
        let (from, bytes) =
            (self.operand().announce::<T>(stream, Access::Read)?, self.len() * size_of::<T>());
        // SAFETY: both sides are runs of `bytes`, and we return only once the stream has finished.
        let queued =
            unsafe { call!(stream.context(), cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, stream.handle())) };
        queued.and(stream.finish())
    }
}

impl<T: Element + Pod, M: DeviceMemory> Tensor<T, M> {
    /// The elements, for cuBLAS, a kernel or an asynchronous copy to read.
    ///
    /// # Errors
    ///
    /// If the tensor is not contiguous.
    ///
    /// ```
    /// # use tensorheap::tensor::Tensor;
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
    /// let ones = Tensor::try_full_in(&[2], 1.0f32, stream.clone())?;
    /// let transfer = stream.download(&ones.as_device_slice()?, stream.cuda().alloc_pinned(2)?)?;
    /// assert_eq!(transfer.wait()?.to_vec(), [1.0, 1.0]);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn as_device_slice(&self) -> Result<Slice<'_, T>> {
        let len = self.geometry.require_contiguous()?;
        Ok(Slice::new(self.storage.block().0.block(), self.stream(), self.geometry.offset(), len))
    }

    /// The elements, for cuBLAS, a kernel or an asynchronous copy to write.
    ///
    /// # Errors
    ///
    /// If the tensor is shared, or not contiguous.
    ///
    /// ```
    /// # use tensorheap::tensor::Tensor;
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
    /// let mut input = Tensor::<f32, _>::try_zeros_in(&[2], stream.clone())?;
    /// stream.cudarc().memcpy_htod(&[1.0, 2.0], &mut input.as_device_slice_mut()?)?;
    /// assert_eq!(input.to_host()?.sum(), 3.0);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn as_device_slice_mut(&mut self) -> Result<SliceMut<'_, T>> {
        self.any.require_writable()?;
        self.as_device_slice().map(SliceMut)
    }
}
