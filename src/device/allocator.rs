//! The allocator and its streams: handles to one [`Cache`] behind one lock.

use std::fmt;

use super::cache::{Cache, StreamId};
use super::{Block, DeviceOptions, DeviceStats, Driver, Snapshot};
use crate::sync::{self, Arc, Mutex, MutexGuard};
use crate::{Error, Result};

/// A stream-ordered cache of one device's memory. Clones share it, between threads too.
///
/// Memory goes back to the driver when the last clone, stream and block has been dropped.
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
    cache: Arc<Mutex<Cache<D>>>,
}

impl<D: Driver> CachingAllocator<D> {
    /// An empty cache with the default options.
    ///
    /// ```
    /// # use tensorheap::device::{CachingAllocator, SimulatedDriver};
    /// let allocator = CachingAllocator::new(SimulatedDriver::new());
    /// assert_eq!(allocator.stats().reserved_bytes, 0);
    /// ```
    pub fn new(driver: D) -> Self {
        Self::with_options(driver, DeviceOptions::new())
    }

    /// An empty cache.
    ///
    /// ```
    /// # use tensorheap::device::{CachingAllocator, DeviceOptions, SimulatedDriver};
    /// let options = DeviceOptions::new().plain_segments(true);
    /// let allocator = CachingAllocator::with_options(SimulatedDriver::new(), options);
    /// ```
    pub fn with_options(driver: D, options: DeviceOptions) -> Self {
        Self { cache: Arc::new(Mutex::new(Cache::new(driver, options))) }
    }

    /// Introduces one of the driver's streams. It must stay valid until the result is dropped.
    ///
    /// ```
    /// # use tensorheap::device::{CachingAllocator, SimulatedDriver};
    /// # let allocator = CachingAllocator::new(SimulatedDriver::new());
    /// let stream = allocator.add_stream(7);
    /// assert!(stream.allocate(1).is_ok());
    /// ```
    pub fn add_stream(&self, stream: D::Stream) -> Stream<D> {
        let id = self.lock().add_stream(stream);
        Stream { allocator: self.clone(), id }
    }

    /// Waits for the work on freed blocks, and gives the driver every page or segment that holds
    /// no live block.
    ///
    /// # Errors
    ///
    /// If the driver fails. The next call takes up what is left.
    ///
    /// ```
    /// # use tensorheap::device::{CachingAllocator, SimulatedDriver};
    /// # let allocator = CachingAllocator::new(SimulatedDriver::new());
    /// drop(allocator.add_stream(0).allocate(1 << 30)?);
    /// allocator.empty_cache()?;
    /// assert_eq!(allocator.stats().reserved_bytes, 0);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn empty_cache(&self) -> Result<()> {
        self.lock().empty()
    }

    /// Changes the limit, and empties the cache if more than that is reserved. Live blocks stay.
    ///
    /// # Errors
    ///
    /// If the driver fails while the cache is emptied. The limit is then as it was.
    ///
    /// ```
    /// # use tensorheap::device::{CachingAllocator, SimulatedDriver};
    /// # let allocator = CachingAllocator::new(SimulatedDriver::new());
    /// allocator.set_limit(1 << 30)?;
    /// assert!(allocator.add_stream(0).allocate(2 << 30).is_err());
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    #[doc(alias = "set_per_process_memory_fraction")]
    pub fn set_limit(&self, limit_bytes: impl Into<Option<usize>>) -> Result<()> {
        self.lock().set_limit(limit_bytes.into())
    }

    /// The figures of this moment.
    ///
    /// ```
    /// # use tensorheap::device::{CachingAllocator, SimulatedDriver};
    /// # let allocator = CachingAllocator::new(SimulatedDriver::new());
    /// let block = allocator.add_stream(0).allocate(1000)?;
    /// assert_eq!(allocator.stats().requested_bytes, 1000);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn stats(&self) -> DeviceStats {
        self.lock().stats()
    }

    /// Starts the peaks again from the present figures.
    ///
    /// ```
    /// # use tensorheap::device::{CachingAllocator, SimulatedDriver};
    /// # let allocator = CachingAllocator::new(SimulatedDriver::new());
    /// drop(allocator.add_stream(0).allocate(1000)?);
    /// allocator.reset_peak();
    /// assert_eq!(allocator.stats().peak_requested_bytes, 0);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    #[doc(alias = "reset_peak_memory_stats")]
    pub fn reset_peak(&self) {
        self.lock().reset_peaks();
    }

    /// Every segment and block, and the latest actions, for PyTorch's memory viewer.
    ///
    /// ```
    /// # use tensorheap::device::{CachingAllocator, SimulatedDriver};
    /// # let allocator = CachingAllocator::new(SimulatedDriver::new());
    /// assert!(!allocator.snapshot().to_pickle().is_empty());
    /// ```
    pub fn snapshot(&self) -> Snapshot {
        self.lock().snapshot()
    }

    /// Walks all the allocator's records, and panics if they disagree.
    #[cfg(feature = "_fuzz")]
    #[doc(hidden)]
    pub fn check(&self) {
        self.lock().check();
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, Cache<D>> {
        sync::lock(&self.cache)
    }

    /// The id of `stream`, unless it belongs to another allocator.
    pub(super) fn id_of(&self, stream: &Stream<D>) -> Result<StreamId> {
        if Arc::ptr_eq(&self.cache, &stream.allocator.cache) {
            Ok(stream.id)
        } else {
            Err(Error::InvalidArgument("the stream belongs to another device allocator".into()))
        }
    }
}

impl<D: Driver> Clone for CachingAllocator<D> {
    fn clone(&self) -> Self {
        Self { cache: Arc::clone(&self.cache) }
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
pub struct Stream<D: Driver> {
    pub(super) allocator: CachingAllocator<D>,
    pub(super) id: StreamId,
}

impl<D: Driver> Stream<D> {
    /// A block for work that is queued on this stream from now on. Its content is stale.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if it does not fit after every cached byte was put to use or given
    /// back, or the driver's error. The allocator stays usable.
    ///
    /// ```
    /// # use tensorheap::device::{CachingAllocator, SimulatedDriver};
    /// # let stream = CachingAllocator::new(SimulatedDriver::new()).add_stream(0);
    /// assert_eq!(stream.allocate(1000)?.address() % 256, 0);
    /// assert!(stream.allocate(usize::MAX).is_err());
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    #[inline]
    pub fn allocate(&self, bytes: usize) -> Result<Block<D>> {
        let place = match bytes {
            0 => None,
            _ => Some(self.allocator.lock().allocate(self.id, bytes)?),
        };
        Ok(Block::new(self.allocator.clone(), place, bytes))
    }

    /// The allocator that this stream belongs to.
    ///
    /// ```
    /// # use tensorheap::device::{CachingAllocator, SimulatedDriver};
    /// # let stream = CachingAllocator::new(SimulatedDriver::new()).add_stream(0);
    /// assert_eq!(stream.allocator().stats().allocations, 0);
    /// ```
    pub fn allocator(&self) -> &CachingAllocator<D> {
        &self.allocator
    }
}

impl<D: Driver> Drop for Stream<D> {
    fn drop(&mut self) {
        // Destroying the driver's stream may block, so it happens after the lock is released.
        let stream = self.allocator.lock().retire_stream(self.id);
        drop(stream);
    }
}

impl<D: Driver> fmt::Debug for Stream<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("id", &self.id).finish_non_exhaustive()
    }
}
