//! Streams, and announcing to the allocator what is queued on them.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::Pod;
use cudarc::driver::{CudaStream, SyncOnDrop, sys};

use super::context::{Context, PER_THREAD, WeakContext, call, is_default, outlast};
use super::driver::CudaDriver;
use super::guest::RawStream;
use super::{Block, Buffer, Cuda, bytes_of};
use crate::device::{Access, CachingAllocator, StreamHandle};
use crate::{Error, Result};

thread_local! {
    /// cudarc's copy between devices tells its source the source's own stream, and then runs on the target's.
    /// The only sign is that another context is current. This is the device of such a source, so that the
    /// target, which is announced next, can have the host wait.
    static PEER_SOURCE: Cell<Option<usize>> = const { Cell::new(None) };
    static OWN_STREAMS: RefCell<Vec<OwnStream>> = const { RefCell::new(Vec::new()) };
}

/// A per-thread stream that has used our memory. Nothing says that the legacy stream still comes after it once its
/// thread has ended, so the thread waits for it as it ends.
struct OwnStream(WeakContext);

impl OwnStream {
    /// False if the thread is ending already.
    fn note(context: &Context) -> bool {
        let note = |streams: &RefCell<Vec<Self>>| {
            let mut streams = streams.borrow_mut();
            if !streams.iter().any(|stream| stream.0.is(context)) {
                streams.retain(|stream| stream.0.upgrade().is_some());
                streams.push(Self(context.downgrade()));
            }
        };
        OWN_STREAMS.try_with(note).is_ok()
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        if let Some(context) = self.0.upgrade() {
            let stream = std::ptr::without_provenance_mut(PER_THREAD);
            // SAFETY: every thread has this stream.
            let _ = outlast(|| unsafe { call!(context, cuStreamSynchronize(stream)) });
        }
    }
}

fn foreign_capture() -> Error {
    Error::InvalidArgument("a stream is being captured outside `Stream::capture` and `Capture::fork`".into())
}

/// One stream as the allocator and as cudarc know it.
pub(super) struct KnownStream {
    pub core: StreamHandle<CudaDriver>,
    pub raw: RawStream,
    /// Whether the allocator takes it to be in a capture.
    pub in_scope: AtomicBool,
}

impl KnownStream {
    pub fn new(allocator: &CachingAllocator<CudaDriver>, raw: RawStream) -> Arc<Self> {
        Arc::new(Self { core: allocator.add_stream(raw.clone()), raw, in_scope: AtomicBool::new(false) })
    }

    /// Refuses work unless the driver and the allocator agree on whether it will be captured. A graph begun
    /// through cudarc would outlive its memory, and work that runs while it is taken for captured is unordered.
    pub fn check_capture(&self, context: &Context) -> Result<()> {
        match (context.is_capturing(&self.raw)?, self.in_scope.load(Ordering::Acquire)) {
            (true, false) => Err(foreign_capture()),
            (false, true) => Err(Error::InvalidArgument("the stream has dropped out of its capture".into())),
            _ => Ok(()),
        }
    }

    fn announce(&self, context: &Context, block: &Block, access: Access) -> Result<()> {
        self.check_capture(context)?;
        block.record_use(&self.core, access)
    }
}

/// A stream of a [`Cuda`] device: a queue of work, and the memory of the buffers and tensors made on it.
/// Clones are the same stream.
///
/// ```
/// # if !standin_cuda::load() { return Ok(()); }
/// let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
/// let zeros = stream.alloc_zeros::<u32>(2)?;
/// assert_eq!(stream.cudarc().clone_dtoh(&zeros)?, [0, 0]);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream(Arc<StreamInner>);

/// Behind one count, since every buffer holds a clone.
struct StreamInner {
    known: Arc<KnownStream>,
    cuda: Cuda,
}

impl Stream {
    pub(super) fn new(cuda: Cuda, known: Arc<KnownStream>) -> Self {
        Self(Arc::new(StreamInner { known, cuda }))
    }

    /// A buffer of `len` elements whose values are stale. A cache hit makes no driver call and never waits.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if it does not fit after every cached byte was put
    /// to use or given back, or the driver's error. The allocator stays usable.
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
    /// assert_eq!(stream.alloc::<f32>(1000)?.len(), 1000);
    /// assert!(stream.alloc::<f32>(usize::MAX).is_err());
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    #[inline]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        const { assert!(align_of::<T>() <= 256, "device memory is aligned to 256 bytes") };
        Ok(Buffer::new(self.known().core.allocate(bytes_of::<T>(len)?)?, len, self.clone()))
    }

    /// A buffer of `len` zeros.
    ///
    /// # Errors
    ///
    /// As [`alloc`](Self::alloc).
    pub fn alloc_zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let buffer = self.alloc(len)?;
        let block = buffer.block();
        if !block.is_empty() {
            self.announce(block, Access::Write)?;
            // SAFETY: just announced.
            unsafe { self.zero(block.address(), block.len()) }?;
        }
        Ok(buffer)
    }

    /// Blocks until the work queued so far has finished.
    ///
    /// # Errors
    ///
    /// If that work, or the driver, fails.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(self.context(), cuStreamSynchronize(self.handle())) }
    }

    /// As [`synchronize`](Self::synchronize), but even an error means that nothing queued so far can touch host
    /// memory any more. This thread must not be capturing the stream.
    pub(crate) fn finish(&self) -> Result<()> {
        outlast(|| self.synchronize())
    }

    /// The same stream for cudarc's copies and launches, and for cuBLAS.
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
    /// let mut buffer = stream.alloc::<u8>(3)?;
    /// stream.cudarc().memcpy_htod(b"abc", &mut buffer)?;
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn cudarc(&self) -> &Arc<CudaStream> {
        &self.known().raw
    }

    /// The allocator that this stream belongs to.
    pub fn cuda(&self) -> &Cuda {
        &self.0.cuda
    }

    pub(super) fn known(&self) -> &KnownStream {
        &self.0.known
    }

    pub(crate) fn context(&self) -> &Context {
        &self.0.cuda.0.context
    }

    pub(crate) fn handle(&self) -> sys::CUstream {
        self.cudarc().cu_stream()
    }

    /// # Safety
    /// These are a block's bytes, and writing them has been announced.
    pub(crate) unsafe fn zero(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { call!(self.context(), cuMemsetD8Async(address, 0, bytes, self.handle())) }
    }

    /// Announces work that is about to be queued on this stream.
    pub(crate) fn announce(&self, block: &Block, access: Access) -> Result<()> {
        self.known().announce(self.context(), block, access)
    }

    /// Announces work that cudarc is about to queue on any stream at all. The guard drops after that.
    /// `None` if the work could race, and so must not reach the block.
    pub(super) fn announce_on<'a>(
        &self,
        stream: &'a CudaStream,
        block: &Block,
        access: Access,
    ) -> Option<SyncOnDrop<'a>> {
        let is_tracked = match self.track(stream, block, access) {
            Ok(is_tracked) => is_tracked,
            // Someone else's capture is in the way, which a wait for the context would void.
            Err(Error::InvalidArgument(_)) => return None,
            Err(_) => self.context().synchronize().map(|()| false).ok()?,
        };
        let device = self.cuda().context().ordinal();
        let may_be_source = access == Access::Read && !self.context().is_current();
        let source = PEER_SOURCE.replace(may_be_source.then_some(device));
        let is_peer_target = access == Access::Write && source.is_some_and(|source| source != device);
        Some(SyncOnDrop::Sync((!is_tracked || is_peer_target).then_some(stream)))
    }

    /// Orders `stream` after the work that it could race with. True if the allocator can follow it from there.
    fn track(&self, stream: &CudaStream, block: &Block, access: Access) -> Result<bool> {
        let (cuda, context) = (self.cuda(), self.context());
        if *stream == **self.cudarc() {
            return self.announce(block, access).map(|()| true);
        }
        if let Some(known) = cuda.find_stream(stream) {
            return known.announce(context, block, access).map(|()| true);
        }
        // We hold only a borrow, so nothing can be recorded on the stream later. The default stream stands in.
        let default = &cuda.0.default_stream;
        default.announce(context, block, access)?;
        if *stream != **default.raw {
            if stream.context() == cuda.context() && context.is_capturing(stream)? {
                return Err(foreign_capture());
            }
            context.order(stream, &default.raw)?;
        }
        let is_followed = is_default(stream) && stream.context() == cuda.context();
        Ok(is_followed && (stream.cu_stream().addr() != PER_THREAD || OwnStream::note(context)))
    }

    /// For work that a graph must not repeat, such as any that uses memory of the host.
    pub(crate) fn refuse_capture(&self, work: &str) -> Result<()> {
        if self.context().is_capturing(self.cudarc())? {
            return Err(Error::InvalidArgument(format!("{work} cannot be captured")));
        }
        Ok(())
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.known, &other.0.known)
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(self.cuda()).field(&self.handle()).finish()
    }
}
