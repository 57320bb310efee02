//! An owned piece of device memory.

use std::fmt;

use super::cache::Place;
use super::{CachingAllocator, Driver, StreamHandle};
use crate::Result;

/// What queued work does with a block.
///
/// ```
/// use tensorheap::device::Access;
///
/// assert_eq!(Access::Read.max(Access::Write), Access::Write);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Access {
    /// It only reads, so it may overlap with reads on other streams.
    Read,
    /// It writes, and may read.
    Write,
}

/// Device memory that returns to the cache when it is dropped, on any thread, with no driver call.
///
/// ```
/// use tensorheap::device::{CachingAllocator, SimulatedDriver};
///
/// let allocator = CachingAllocator::new(SimulatedDriver::new());
/// let block = allocator.add_stream(0).allocate(1 << 20)?;
/// std::thread::spawn(|| drop(block)).join().unwrap();
/// assert_eq!(allocator.stats().allocated_bytes, 0);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub struct Block<D: Driver> {
    allocator: CachingAllocator<D>,
    /// `None` for zero bytes.
    place: Option<Place>,
    len: usize,
}

impl<D: Driver> Block<D> {
    pub(super) fn new(allocator: CachingAllocator<D>, place: Option<Place>, len: usize) -> Self {
        Self { allocator, place, len }
    }

    /// The device address: a multiple of 256, and 0 for an empty block. It never changes.
    pub fn address(&self) -> u64 {
        self.place.map_or(0, |place| place.address)
    }

    /// The bytes that were asked for.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether zero bytes were asked for. Such a block takes no memory.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Announces work on this block. Call it before each piece of work is queued.
    ///
    /// `stream` is made to wait for the work on other streams that it could race with: the last
    /// write, all work from before the block was allocated and, for a write, all reads. Once the
    /// block is dropped, its next owner comes after `stream`'s work. While a block stays on the
    /// stream that allocated it, this makes no driver call.
    ///
    /// If `stream` is being captured, the graph keeps the block, and the waiting is done at each
    /// launch.
    ///
    /// # Errors
    ///
    /// If the stream belongs to another allocator, if it has to wait for a stream that someone else is
    /// capturing, or if the driver fails. The work must then not be queued.
    ///
    /// ```
    /// # use tensorheap::device::{Access, CachingAllocator, SimulatedDriver};
    /// # let allocator = CachingAllocator::new(SimulatedDriver::new());
    /// let block = allocator.add_stream(0).allocate(4096)?;
    /// block.record_use(&allocator.add_stream(1), Access::Read)?;
    /// assert_eq!(allocator.stats().stream_waits, 1);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn record_use(&self, stream: &StreamHandle<D>, access: Access) -> Result<()> {
        let stream = self.allocator.id_of(stream)?;
        self.place.map_or(Ok(()), |at| self.allocator.lock()?.record_use(at.span, stream, access))
    }

    /// Whether a graph, or a capture in progress, will keep the memory after the block is dropped.
    pub(crate) fn is_kept_by_graph(&self) -> bool {
        self.place.is_some_and(|at| self.allocator.lock().is_ok_and(|cache| cache.is_kept_by_graph(at.span)))
    }
}

impl<D: Driver> Drop for Block<D> {
    #[inline]
    fn drop(&mut self) {
        if let Some(place) = self.place {
            self.allocator.update(|cache| cache.free(place.span));
        }
    }
}

impl<D: Driver> fmt::Debug for Block<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} bytes at {:#x})", self.len, self.address())
    }
}
