//! The allocator's figures.

/// What a [`CachingAllocator`](super::CachingAllocator) holds and has done. A name that PyTorch's
/// `memory_stats` has too means the same here.
///
/// `requested <= allocated <= active <= reserved`, and `reserved = allocated + cached`.
///
/// ```
/// use tensorheap::device::{CachingAllocator, SimulatedDriver};
///
/// let allocator = CachingAllocator::new(SimulatedDriver::new());
/// let block = allocator.add_stream(0).allocate(1000)?;
/// let stats = allocator.stats();
/// assert_eq!((stats.requested_bytes, stats.allocated_bytes), (1000, 1024));
/// assert_eq!(stats.reserved_bytes, stats.allocated_bytes + stats.cached_bytes);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceStats {
    /// What the live blocks were asked to hold. A block that a graph keeps is live.
    pub requested_bytes: usize,
    /// The live blocks, each rounded up to 512 bytes.
    pub allocated_bytes: usize,
    /// Allocated, or dropped and not yet ordered after all the streams that used it.
    pub active_bytes: usize,
    /// Held from the driver.
    pub reserved_bytes: usize,
    /// Reserved but not allocated.
    pub cached_bytes: usize,
    /// The largest free block. Moving pages can serve more.
    pub largest_free_bytes: usize,
    /// The most that `requested_bytes` has been.
    pub peak_requested_bytes: usize,
    /// The most that `allocated_bytes` has been.
    pub peak_allocated_bytes: usize,
    /// The most that `reserved_bytes` has been.
    pub peak_reserved_bytes: usize,
    /// The most that may be reserved.
    pub limit_bytes: Option<usize>,
    /// Blocks handed out, not counting empty ones.
    pub allocations: u64,
    /// Blocks taken back.
    pub frees: u64,
    /// Requests that were tried again after the limit or the driver had refused.
    pub num_alloc_retries: u64,
    /// Requests that failed for lack of memory.
    pub num_ooms: u64,
    /// Driver calls for memory and its addresses: to reserve, create, map, set access, unmap or release.
    pub driver_calls: u64,
    /// All its other driver calls: for events, and to ask about or wait for streams.
    pub event_calls: u64,
    /// Times that the host waited for the device.
    pub host_waits: u64,
    /// Times that one stream was made to wait for another.
    pub stream_waits: u64,
    /// Memory that was mapped at a further address, to serve a block from scattered pages.
    pub moved_bytes: u64,
}
