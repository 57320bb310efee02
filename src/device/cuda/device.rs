//! The one allocator of each device, and the streams that it knows.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use cudarc::driver::{CudaContext, CudaStream};

use super::context::{Context, failed};
use super::driver::CudaDriver;
use super::kernels::Kernels;
use super::pinned_cache::PinnedCache;
use super::stream::{Lane, Stream, is_default};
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
    pub default_lane: Arc<Lane>,
    /// By handle. A lane keeps its stream alive, so no other stream can have the handle meanwhile.
    lanes: Mutex<BTreeMap<usize, Weak<Lane>>>,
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
    /// [`Error::Unavailable`] if the machine has no CUDA driver, or no such device.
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
            default_lane: Lane::new(&allocator, context.0.default_stream()),
            lanes: Mutex::default(),
            allocator,
            kernels: OnceLock::new(),
            pinned: PinnedCache::new(context.clone()),
            context,
        });
        open.insert(ordinal, Arc::downgrade(&device));
        Ok(Self(device))
    }

    /// The device's primary context, for cudarc's own calls such as loading a module.
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let cuda = tensorheap::device::cuda::Cuda::new(0)?;
    /// assert_eq!(cuda.context().ordinal(), 0);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.0.context.0
    }

    /// The legacy default stream.
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let cuda = tensorheap::device::cuda::Cuda::new(0)?;
    /// assert_eq!(cuda.default_stream(), cuda.default_stream());
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn default_stream(&self) -> Stream {
        Stream::new(self.clone(), self.0.default_lane.clone())
    }

    /// A stream whose work overlaps with that of all others.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let cuda = tensorheap::device::cuda::Cuda::new(0)?;
    /// assert_ne!(cuda.new_stream()?, cuda.default_stream());
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn new_stream(&self) -> Result<Stream> {
        self.adopt_stream(self.context().new_stream().map_err(failed("cuStreamCreate"))?)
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
        if stream.context() != self.context() {
            return Err(Error::InvalidArgument("the stream belongs to another CUDA context".into()));
        }
        if is_default(&stream) {
            return Ok(self.default_stream());
        }
        let (mut lanes, handle) = (lock(&self.0.lanes), stream.cu_stream().addr());
        lanes.retain(|_, lane| lane.strong_count() > 0);
        let known = lanes.get(&handle).and_then(Weak::upgrade);
        let lane = known.unwrap_or_else(|| Lane::new(&self.0.allocator, stream));
        lanes.insert(handle, Arc::downgrade(&lane));
        Ok(Stream::new(self.clone(), lane))
    }

    /// The lane of a created stream, if it is known.
    pub(super) fn lane_of(&self, stream: &CudaStream) -> Option<Arc<Lane>> {
        let lane = lock(&self.0.lanes).get(&stream.cu_stream().addr())?.upgrade();
        lane.filter(|lane| *lane.raw == *stream)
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
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let cuda = tensorheap::device::cuda::Cuda::new(0)?;
    /// drop(cuda.default_stream().alloc_zeros::<f32>(1 << 20)?);
    /// cuda.empty_cache()?;
    /// assert_eq!(cuda.stats().reserved_bytes, 0);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn empty_cache(&self) -> Result<()> {
        self.0.allocator.empty_cache()?;
        self.0.pinned.empty()
    }

    /// Changes the most device memory to hold, and empties the cache if more is held. Live buffers stay.
    ///
    /// # Errors
    ///
    /// If the driver fails while the cache is emptied. The limit is then as it was.
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let cuda = tensorheap::device::cuda::Cuda::new(0)?;
    /// cuda.set_limit(64 << 20)?;
    /// assert!(cuda.default_stream().alloc::<u8>(65 << 20).is_err());
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    #[doc(alias = "set_per_process_memory_fraction")]
    pub fn set_limit(&self, limit_bytes: impl Into<Option<usize>>) -> Result<()> {
        self.0.allocator.set_limit(limit_bytes)
    }

    /// The figures of this moment, for device memory.
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let cuda = tensorheap::device::cuda::Cuda::new(0)?;
    /// assert_eq!(cuda.stats().allocated_bytes, 0);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn stats(&self) -> DeviceStats {
        self.0.allocator.stats()
    }

    /// Starts the peaks again from the present figures.
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let cuda = tensorheap::device::cuda::Cuda::new(0)?;
    /// drop(cuda.default_stream().alloc::<u8>(100)?);
    /// cuda.reset_peak();
    /// assert_eq!(cuda.stats().peak_requested_bytes, 0);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    #[doc(alias = "reset_peak_memory_stats")]
    pub fn reset_peak(&self) {
        self.0.allocator.reset_peak();
    }

    /// Every segment and block, and the latest actions, for PyTorch's memory viewer.
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let cuda = tensorheap::device::cuda::Cuda::new(0)?;
    /// assert!(!cuda.snapshot().to_pickle().is_empty());
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn snapshot(&self) -> Snapshot {
        self.0.allocator.snapshot()
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cuda").field(&self.context().ordinal()).finish()
    }
}
