//! What the allocator needs from a device.

use crate::Result;

/// The memory and event calls of one device, modelled on CUDA's driver API.
///
/// A driver reports exhausted memory as [`Error::OutOfMemory`](crate::Error::OutOfMemory), whose
/// figures it may leave at their defaults. A call that fails must have changed nothing; the
/// allocator tries a failed release again later.
///
/// Calls come from any thread, one at a time, under the allocator's lock, also while some stream
/// is being captured into a graph. The allocator never asks for zero bytes, never frees, unmaps or
/// releases memory that queued work may use, and never names a stream that it has let go of or is
/// capturing.
///
/// ```
/// use tensorheap::device::{Driver, SimulatedDriver};
///
/// let driver = SimulatedDriver::new();
/// let bytes = driver.page_bytes().expect("it has virtual memory");
/// let (address, handle) = (driver.reserve_addresses(bytes)?, driver.create_handle(bytes)?);
/// driver.map(address, handle, bytes)?;
/// driver.set_access(address, bytes)?;
/// assert_eq!(driver.stats().reserved_bytes, bytes);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub trait Driver: Send + Sync {
    /// A queue of work. The allocator holds it for as long as its [`StreamHandle`](super::StreamHandle) lives, and
    /// longer only if it refuses its last event.
    type Stream: Send;
    /// A mark in a stream. It is recorded again and again, and destroyed by dropping it.
    type Event: Send;
    /// One physical allocation.
    type Handle: Copy + Send;

    /// The size of a page, a power of two, or `None` if the device has no virtual memory calls.
    /// With pages the allocator asks for no segments, and without them for nothing else.
    fn page_bytes(&self) -> Option<usize>;

    /// All the memory of the device (`cuDeviceTotalMem`), if known. It lets a hopeless request fail
    /// at once instead of after filling the device.
    fn capacity_bytes(&self) -> Option<usize> {
        None
    }

    /// Allocates plain memory, aligned to at least 256 bytes (`cuMemAlloc`).
    fn allocate_segment(&self, bytes: usize) -> Result<u64>;
    /// Frees what [`allocate_segment`](Self::allocate_segment) returned (`cuMemFree`).
    fn free_segment(&self, address: u64) -> Result<()>;

    /// Reserves a whole number of pages of addresses, page-aligned (`cuMemAddressReserve`).
    fn reserve_addresses(&self, bytes: usize) -> Result<u64>;
    /// Frees a whole reservation in which nothing is mapped (`cuMemAddressFree`).
    fn free_addresses(&self, address: u64, bytes: usize) -> Result<()>;
    /// Creates a whole number of pages of physical memory (`cuMemCreate`).
    fn create_handle(&self, bytes: usize) -> Result<Self::Handle>;
    /// Releases a handle that is mapped nowhere (`cuMemRelease`).
    fn release_handle(&self, handle: Self::Handle) -> Result<()>;
    /// Maps all `bytes` of a handle, which may be mapped at other addresses too (`cuMemMap`).
    fn map(&self, address: u64, handle: Self::Handle, bytes: usize) -> Result<()>;
    /// Lets the device read and write a run of handles that were just mapped (`cuMemSetAccess`).
    fn set_access(&self, address: u64, bytes: usize) -> Result<()>;
    /// Undoes one [`map`](Self::map) (`cuMemUnmap`).
    fn unmap(&self, address: u64, bytes: usize) -> Result<()>;

    /// Whether all the work queued on `stream` is known to have finished (`cuStreamQuery`). Its waits for
    /// other streams need not count as work.
    fn is_idle(&self, stream: &Self::Stream) -> Result<bool>;
    /// Creates an event (`cuEventCreate`).
    fn create_event(&self) -> Result<Self::Event>;
    /// Makes `event` stand for all the work queued on `stream` so far (`cuEventRecord`). False, with nothing
    /// done, while a capture that the allocator does not know of forbids the use of the stream.
    fn record_event(&self, event: &mut Self::Event, stream: &Self::Stream) -> Result<bool>;
    /// Whether the event's work has finished (`cuEventQuery`).
    fn is_complete(&self, event: &Self::Event) -> Result<bool>;
    /// Makes later work on `stream` wait for the event's work (`cuStreamWaitEvent`). False as for
    /// [`record_event`](Self::record_event).
    fn stream_wait(&self, stream: &Self::Stream, event: &Self::Event) -> Result<bool>;
    /// Blocks until the event's work has finished (`cuEventSynchronize`).
    fn host_wait(&self, event: &Self::Event) -> Result<()>;
    /// Blocks until all work has finished, that of dropped streams too (`cuCtxSynchronize`).
    /// Only needed after the last event of a dropped stream could not be recorded.
    fn synchronize(&self) -> Result<()>;
}
