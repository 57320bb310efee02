//! How an allocator is set up.

/// Sets up a [`CachingAllocator`](super::CachingAllocator).
///
/// ```
/// use tensorheap::device::{CachingAllocator, DeviceOptions, SimulatedDriver};
///
/// let options = DeviceOptions::new().limit_bytes(1 << 30).history_entries(1000);
/// let allocator = CachingAllocator::with_options(SimulatedDriver::new(), options);
/// assert_eq!(allocator.stats().limit_bytes, Some(1 << 30));
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceOptions {
    pub(super) limit_bytes: Option<usize>,
    pub(super) plain_segments: bool,
    pub(super) history_entries: usize,
    pub(super) ordinal: usize,
}

impl DeviceOptions {
    /// The defaults: no limit, mapped pages where the device has them, and no history.
    ///
    /// ```
    /// # use tensorheap::device::*;
    /// let allocator = CachingAllocator::with_options(SimulatedDriver::new(), DeviceOptions::new());
    /// assert_eq!(allocator.stats().limit_bytes, None);
    /// ```
    pub fn new() -> Self {
        Self::default()
    }

    /// The most memory to hold from the driver. By default, as much as it gives.
    ///
    /// ```
    /// # use tensorheap::device::*;
    /// let options = DeviceOptions::new().limit_bytes(1 << 30);
    /// let allocator = CachingAllocator::with_options(SimulatedDriver::new(), options);
    /// assert!(allocator.add_stream(0).allocate(2 << 30).is_err());
    /// ```
    pub fn limit_bytes(self, bytes: impl Into<Option<usize>>) -> Self {
        Self { limit_bytes: bytes.into(), ..self }
    }

    /// Whether to use plain segments even if the device can map pages, as memory that other devices or
    /// processes open by address may need. By default not.
    ///
    /// ```
    /// # use tensorheap::device::*;
    /// let options = DeviceOptions::new().plain_segments(true);
    /// let allocator = CachingAllocator::with_options(SimulatedDriver::new(), options);
    /// let _block = allocator.add_stream(0).allocate(1 << 30)?;
    /// assert_eq!(allocator.stats().driver_calls, 1);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn plain_segments(self, plain_segments: bool) -> Self {
        Self { plain_segments, ..self }
    }

    /// How many of the latest actions a [`Snapshot`](super::Snapshot) shows on its timeline. By default, none.
    ///
    /// ```
    /// # use tensorheap::device::*;
    /// let options = DeviceOptions::new().history_entries(100_000);
    /// let allocator = CachingAllocator::with_options(SimulatedDriver::new(), options);
    /// ```
    pub fn history_entries(self, history_entries: usize) -> Self {
        Self { history_entries, ..self }
    }

    /// The device's number in a [`Snapshot`](super::Snapshot). By default 0.
    ///
    /// ```
    /// # use tensorheap::device::*;
    /// let options = DeviceOptions::new().ordinal(1);
    /// let allocator = CachingAllocator::with_options(SimulatedDriver::new(), options);
    /// ```
    pub fn ordinal(self, ordinal: usize) -> Self {
        Self { ordinal, ..self }
    }
}
