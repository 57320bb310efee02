//! The one allocator of each device, and the streams that it knows.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use cudarc::driver::{CudaContext, CudaStream};

use super::context::{Context, is_default};
use super::driver::CudaDriver;
use super::guest::RawStream;
use super::kernels::Kernels;
use super::library;
use super::pinned_cache::PinnedCache;
use super::stream::{KnownStream, Stream};
use crate::device::{CachingAllocator, DeviceOptions, DeviceStats, Snapshot};
use crate::sync::lock;
use crate::{Error, Result};

static OPEN: Mutex<BTreeMap<usize, Weak<Device>>> = Mutex::new(BTreeMap::new());

/// The caching allocator of one CUDA device. Clones share it, between threads too.
///
/// It lives, and keeps its cache, for as long as any clone, stream, buffer or tensor of it does.
///
/// ```
/// # use tensorheap::device::cuda::Cuda;
/// # if !standin_cuda::load() { return Ok(()); }
/// let cuda = Cuda::new(0)?;
/// let _buffer = cuda.default_stream().alloc::<f32>(1000)?;
/// assert_eq!(Cuda::new(0)?.stats().requested_bytes, 4000);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone)]
pub struct Cuda(pub(super) Arc<Device>);

pub(super) struct Device {
    pub default_stream: Arc<KnownStream>,
    /// By handle. Each keeps its stream alive, so no other stream can have the handle meanwhile.
    streams: Mutex<BTreeMap<usize, Weak<KnownStream>>>,
    allocator: CachingAllocator<CudaDriver>,
    /// After the allocator, whose drop waits for the work that may run them.
    kernels: OnceLock<Kernels>,
    pub pinned: PinnedCache,
    pub context: Context,
}

impl Cuda {
    /// The allocator of the device with this number, opened with the default options if it is not open.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if the machine has no driver for CUDA 11.8 or later, or no such device, and in the
    /// forked child of a process that has opened one.
    ///
    /// ```
    /// # use tensorheap::device::cuda::Cuda;
    /// match Cuda::new(0) {
    ///     Ok(cuda) => println!("running on {}", cuda.context().name()?),
    ///     Err(error) => println!("staying on the host: {error}"),
    /// }
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn new(ordinal: usize) -> Result<Self> {
        Self::open(ordinal, None)
    }

    /// Opens a device's allocator. [`DeviceOptions::ordinal`] is set for you.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new), and [`Error::InvalidArgument`] if the device is open already.
    ///
    /// ```
    /// # use tensorheap::device::{DeviceOptions, cuda::Cuda};
    /// # if !standin_cuda::load() { return Ok(()); }
    /// let options = DeviceOptions::new().limit_bytes(1 << 30);
    /// let cuda = Cuda::with_options(0, options)?;
    /// assert!(cuda.default_stream().alloc::<u8>(2 << 30).is_err());
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn with_options(ordinal: usize, options: DeviceOptions) -> Result<Self> {
        Self::open(ordinal, Some(options))
    }

    fn open(ordinal: usize, options: Option<DeviceOptions>) -> Result<Self> {
        library::load()?;
        let mut open = lock(&OPEN);
        if let Some(device) = open.get(&ordinal).and_then(Weak::upgrade) {
            drop(open);
            let taken =
                || Error::InvalidArgument(format!("CUDA device {ordinal} is open, with its own options"));
            return options.is_none().then_some(Self(device)).ok_or_else(taken);
        }
        let context = Context::open(ordinal)?;
        let options = options.unwrap_or_default().ordinal(ordinal);
        let allocator = CachingAllocator::with_options(CudaDriver::new(context.clone())?, options);
        let device = Arc::new(Device {
            default_stream: KnownStream::new(&allocator, RawStream::new(context.cudarc().default_stream())),
            streams: Mutex::default(),
            allocator,
            kernels: OnceLock::new(),
            pinned: PinnedCache::new(context.clone()),
            context,
        });
        open.insert(ordinal, Arc::downgrade(&device));
        Ok(Self(device))
    }

    /// The device's primary context, for cudarc's own calls such as loading a module.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.0.context.cudarc()
    }

    /// The legacy default stream.
    pub fn default_stream(&self) -> Stream {
        Stream::new(self.clone(), self.0.default_stream.clone())
    }

    /// A stream whose work overlaps with that of all others.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn new_stream(&self) -> Result<Stream> {
        self.adopt_stream(self.0.context.new_stream()?)
    }

    /// Makes a stream from elsewhere known, for as long as the result or a buffer of it lives.
    ///
    /// Buffers are safe on an unknown stream too, but the host then waits for each use to finish.
    ///
    /// The per-thread default stream needs no adopting, and gives the [default stream](Self::default_stream):
    /// its handle means another stream on each thread, but all of those take turns with that one.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if the stream is not of the device's primary context.
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let cuda = tensorheap::device::cuda::Cuda::new(0)?;
    /// let theirs = tensorheap::cudarc::driver::CudaContext::new(0)?.new_stream()?;
    /// let stream = cuda.adopt_stream(theirs.clone())?;
    /// assert_eq!(stream.cudarc(), &theirs);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn adopt_stream(&self, stream: Arc<CudaStream>) -> Result<Stream> {
        let stream = RawStream::new(stream);
        library::check_process()?;
        if stream.context() != self.context() {
            return Err(Error::InvalidArgument("the stream belongs to another CUDA context".into()));
        }
        if is_default(&stream) {
            return Ok(self.default_stream());
        }
        let (mut streams, handle) = (lock(&self.0.streams), stream.cu_stream().addr());
        streams.retain(|_, known| known.strong_count() > 0);
        let known = streams.get(&handle).and_then(Weak::upgrade);
        let known = known.unwrap_or_else(|| KnownStream::new(&self.0.allocator, stream));
        streams.insert(handle, Arc::downgrade(&known));
        Ok(Stream::new(self.clone(), known))
    }

    /// A created stream, if it is known.
    pub(super) fn find_stream(&self, stream: &CudaStream) -> Option<Arc<KnownStream>> {
        library::check_process().ok()?;
        let known = lock(&self.0.streams).get(&stream.cu_stream().addr())?.upgrade();
        known.filter(|known| **known.raw == *stream)
    }

    /// Loaded at first use, since the driver compiles them.
    pub(super) fn kernels(&self) -> Result<&Kernels> {
        if let Some(kernels) = self.0.kernels.get() {
            return Ok(kernels);
        }
        let loaded = Kernels::load(&self.0.context)?;
        Ok(self.0.kernels.get_or_init(|| loaded))
    }

    /// Waits for the work on dropped buffers, and gives the driver all cached memory, pinned memory too.
    ///
    /// # Errors
    ///
    /// If the driver fails. The next call takes up what is left.
    pub fn empty_cache(&self) -> Result<()> {
        self.0.allocator.empty_cache()?;
        self.0.pinned.empty()
    }

    /// Changes the most device memory to hold, and empties the cache if more is held. Live buffers stay.
    ///
    /// # Errors
    ///
    /// If the driver fails while the cache is emptied. The limit is then as it was.
    #[doc(alias = "set_per_process_memory_fraction")]
    pub fn set_limit(&self, limit_bytes: impl Into<Option<usize>>) -> Result<()> {
        self.0.allocator.set_limit(limit_bytes)
    }

    /// The figures of this moment, for device memory.
    pub fn stats(&self) -> DeviceStats {
        self.0.allocator.stats()
    }

    /// Starts the peaks again from the present figures.
    #[doc(alias = "reset_peak_memory_stats")]
    pub fn reset_peak(&self) {
        self.0.allocator.reset_peak();
    }

    /// Every segment and block, and the latest actions, for PyTorch's memory viewer.
    pub fn snapshot(&self) -> Snapshot {
        self.0.allocator.snapshot()
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cuda").field(&self.context().ordinal()).finish()
    }
}
