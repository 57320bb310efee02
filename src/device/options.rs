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
    pub fn new() -> Self {
        Self::default()
    }

    /// The most memory to hold from the driver. By default, as much as it gives.
    pub fn limit_bytes(self, bytes: impl Into<Option<usize>>) -> Self {
        Self { limit_bytes: bytes.into(), ..self }
    }

    /// Whether to use plain segments even if the device can map pages, as memory that other devices or
    /// processes open by address may need. By default not.
    pub fn plain_segments(self, plain_segments: bool) -> Self {
        Self { plain_segments, ..self }
    }

    /// How many of the latest actions a [`Snapshot`](super::Snapshot) shows on its timeline. By default, none.
    pub fn history_entries(self, history_entries: usize) -> Self {
        Self { history_entries, ..self }
    }

    /// The device's number in a [`Snapshot`](super::Snapshot). By default 0.
    pub fn ordinal(self, ordinal: usize) -> Self {
        Self { ordinal, ..self }
    }
}
