//! Copies between the host and the device that do not block the host.

use super::context::{Event, call, visit};
use super::{Pinned, Stream, TransferSource, TransferTarget};
use crate::Result;

impl Stream {
    /// Queues a copy from the host to the device, and returns at once.
    ///
    /// # Errors
    ///
    /// [`Shape`](crate::Error::Shape) if the lengths differ, [`InvalidArgument`](crate::Error::InvalidArgument)
    /// during a capture, or the driver's error. `from` is then dropped.
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
    /// let (mut batch, mut input) = (stream.cuda().alloc_pinned::<u8>(3)?, stream.alloc::<u8>(3)?);
    /// batch.copy_from_slice(b"abc")?;
    /// stream.upload(batch, &mut input)?; // Nobody gets the pinned bytes before the copy is done.
    /// assert_eq!(stream.cudarc().clone_dtoh(&input)?, b"abc");
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn upload<T>(&self, from: Pinned<T>, to: &mut impl TransferTarget<T>) -> Result<Transfer<T>> {
        self.transfer(from, to.len(), |host, bytes| {
            let (device, _guard) = to.device_ptr_mut(self.cudarc());
            // SAFETY: both sides have `bytes` bytes, and are kept until the copy is done.
            unsafe { call!(self.context(), cuMemcpyHtoDAsync_v2(device, host.cast(), bytes, self.handle())) }
        })
    }

    /// Queues a copy from the device to the host, and returns at once.
    ///
    /// # Errors
    ///
    /// As [`upload`](Self::upload).
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
    /// let loss = stream.alloc_zeros::<f32>(1)?;
    /// let transfer = stream.download(&loss, stream.cuda().alloc_pinned(1)?)?;
    /// assert_eq!(transfer.wait()?.to_vec(), [0.0]);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn download<T>(&self, from: &impl TransferSource<T>, to: Pinned<T>) -> Result<Transfer<T>> {
        self.transfer(to, from.len(), |host, bytes| {
            let (device, _guard) = from.device_ptr(self.cudarc());
            // SAFETY: both sides have `bytes` bytes, and are kept until the copy is done.
            unsafe { call!(self.context(), cuMemcpyDtoHAsync_v2(host.cast(), device, bytes, self.handle())) }
        })
    }

    fn transfer<T>(
        &self,
        mut host: Pinned<T>,
        device_len: usize,
        queue_copy: impl FnOnce(*mut T, usize) -> Result<()>,
    ) -> Result<Transfer<T>> {
        host.require_len(device_len)?;
        self.refuse_capture("a transfer")?;
        let bytes = host.len() * size_of::<T>();
        if bytes == 0 {
            return Ok(Transfer(host));
        }
        // cudarc's own pointers make their context current.
        let _visit = visit()?;
        let mut done = Event::new(self.context())?;
        queue_copy(host.start(), bytes)?;
        if done.record(self.cudarc()).is_ok() {
            host.block.busy_until = Some(done);
        } else {
            self.finish()?;
        }
        Ok(Transfer(host))
    }
}

/// A queued copy, which owns its pinned buffer until it is done.
///
/// Dropping it does not wait: the buffer returns to the cache, and is handed out again only after the copy.
///
/// ```
/// # if !standin_cuda::load() { return Ok(()); }
/// # let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
/// let (mut batch, mut input) = (stream.cuda().alloc_pinned::<f32>(100)?, stream.alloc(100)?);
/// for step in 0..3 {
///     batch.fill_with(|_| step as f32);
///     batch = stream.upload(batch, &mut input)?.wait()?;
/// }
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Debug)]
pub struct Transfer<T>(Pinned<T>);

impl<T> Transfer<T> {
    /// Whether the copy has finished.
    ///
    /// # Errors
    ///
    /// If the copy, or the driver, fails.
    pub fn is_done(&self) -> Result<bool> {
        self.0.block.is_idle()
    }

    /// Blocks until the copy has finished, and gives the pinned buffer back.
    ///
    /// # Errors
    ///
    /// If the copy, or the driver, fails.
    pub fn wait(mut self) -> Result<Pinned<T>> {
        self.0.block.wait()?;
        Ok(self.0)
    }
}
