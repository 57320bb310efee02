//! The allocator and its streams: handles to one [`Cache`] behind one lock.

use std::fmt;

use super::cache::{Cache, StreamId};
use super::{Block, DeviceOptions, DeviceStats, Driver, Snapshot};
use crate::sync::{self, Arc, Mutex, MutexGuard};
use crate::{Error, Result};

/// A stream-ordered cache of one device's memory. Clones share it, between threads too.
///
/// Memory goes back to the driver when the last clone, stream and block has been dropped. It belongs to the
/// process that made it: in a forked child, calls fail with [`Error::Unavailable`] and the figures are 0.
///
/// ```
/// use tensorheap::device::{CachingAllocator, SimulatedDriver};
///
/// let allocator = CachingAllocator::new(SimulatedDriver::new());
/// let stream = allocator.add_stream(0);
/// let address = stream.allocate(4096)?.address();
/// assert_eq!(stream.allocate(4096)?.address(), address);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub struct CachingAllocator<D: Driver> {
    inner: Arc<Inner<D>>,
}

struct Inner<D: Driver> {
    /// Looked at first, since a forked child may find the lock taken for good.
    process: usize,
    cache: Mutex<Cache<D>>,
}

#[cold]
pub(super) fn forked() -> Error {
    Error::Unavailable("a forked child cannot use its parent's device: start a new program instead".into())
}

impl<D: Driver> CachingAllocator<D> {
    /// An empty cache with the default options.
    pub fn new(driver: D) -> Self {
        Self::with_options(driver, DeviceOptions::new())
    }

    /// An empty cache.
    pub fn with_options(driver: D, options: DeviceOptions) -> Self {
        let cache = Mutex::new(Cache::new(driver, options));
        Self { inner: Arc::new(Inner { process: sync::process(), cache }) }
    }

    /// Introduces one of the driver's streams. It must stay valid until the result is dropped.
    pub fn add_stream(&self, stream: D::Stream) -> StreamHandle<D> {
        let id = self.lock().map(|mut cache| cache.add_stream(stream)).unwrap_or_default();
        StreamHandle { allocator: self.clone(), id }
    }

    /// Waits for the work on freed blocks, and gives the driver every handle or segment that holds
    /// no live block.
    ///
    /// # Errors
    ///
    /// If the driver fails. The next call takes up what is left.
    pub fn empty_cache(&self) -> Result<()> {
        self.lock()?.empty()
    }

    /// Changes the limit, and empties the cache if more than that is reserved. Live blocks stay.
    ///
    /// A low limit makes new handles smaller, so that holes between blocks can be put to use. Cached ones keep their
    /// size until [`empty_cache`](Self::empty_cache).
    ///
    /// # Errors
    ///
    /// If the driver fails while the cache is emptied. The limit is then as it was.
    #[doc(alias = "set_per_process_memory_fraction")]
    pub fn set_limit(&self, limit_bytes: impl Into<Option<usize>>) -> Result<()> {
        self.lock()?.set_limit(limit_bytes.into())
    }

    /// The figures of this moment.
    pub fn stats(&self) -> DeviceStats {
        self.lock().map(|cache| cache.stats()).unwrap_or_default()
    }

    /// Starts the peaks again from the present figures.
    #[doc(alias = "reset_peak_memory_stats")]
    pub fn reset_peak(&self) {
        self.update(Cache::reset_peaks);
    }

    /// Every segment and block, and the latest actions, for PyTorch's memory viewer.
    pub fn snapshot(&self) -> Snapshot {
        self.lock().map_or_else(|_| Snapshot::empty(), |cache| cache.snapshot())
    }

    /// Walks all the allocator's records, and panics if they disagree.
    #[cfg(feature = "_fuzz")]
    #[doc(hidden)]
    pub fn check(&self) {
        self.update(|cache| cache.check());
    }

    #[inline]
    pub(super) fn lock(&self) -> Result<MutexGuard<'_, Cache<D>>> {
        if self.inner.process == sync::process() { Ok(sync::lock(&self.inner.cache)) } else { Err(forked()) }
    }

    /// For what cannot fail, and so does nothing in a forked child.
    #[inline]
    pub(super) fn update(&self, change: impl FnOnce(&mut Cache<D>)) {
        if let Ok(mut cache) = self.lock() {
            change(&mut cache);
        }
    }

    /// The id of `stream`, unless it belongs to another allocator.
    pub(super) fn id_of(&self, stream: &StreamHandle<D>) -> Result<StreamId> {
        if Arc::ptr_eq(&self.inner, &stream.allocator.inner) {
            Ok(stream.id)
        } else {
            Err(Error::InvalidArgument("the stream belongs to another device allocator".into()))
        }
    }
}

impl<D: Driver> Clone for CachingAllocator<D> {
    fn clone(&self) -> Self {
        Self { inner: Arc::clone(&self.inner) }
    }
}

impl<D: Driver> fmt::Debug for CachingAllocator<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CachingAllocator").field(&self.stats()).finish()
    }
}

/// A stream that the allocator knows. Blocks are allocated on it, and may outlive it.
///
/// Dropping it records one last event, after which the driver's stream is never named again.
///
/// ```
/// use tensorheap::device::{CachingAllocator, SimulatedDriver};
///
/// let stream = CachingAllocator::new(SimulatedDriver::new()).add_stream(0);
/// let block = stream.allocate(100)?;
/// drop(stream);
/// assert_eq!(block.len(), 100);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub struct StreamHandle<D: Driver> {
    pub(super) allocator: CachingAllocator<D>,
    pub(super) id: StreamId,
}

impl<D: Driver> StreamHandle<D> {
    /// A block for work that is queued on this stream from now on. Its content is stale.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if it does not fit after every cached byte was put to use or given
    /// back, or the driver's error. The allocator stays usable.
    #[inline]
    pub fn allocate(&self, bytes: usize) -> Result<Block<D>> {
        let place = match bytes {
            0 => None,
            _ => Some(self.allocator.lock()?.allocate(self.id, bytes)?),
        };
        Ok(Block::new(self.allocator.clone(), place, bytes))
    }

    /// The allocator that this stream belongs to.
    pub fn allocator(&self) -> &CachingAllocator<D> {
        &self.allocator
    }
}

impl<D: Driver> Drop for StreamHandle<D> {
    fn drop(&mut self) {
        // Destroying the driver's stream may block, so it happens after the lock is released.
        let stream = self.allocator.lock().map(|mut cache| cache.retire_stream(self.id));
        drop(stream);
    }
}

impl<D: Driver> fmt::Debug for StreamHandle<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamHandle").field("id", &self.id).finish_non_exhaustive()
    }
}
