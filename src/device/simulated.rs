//! A device that only keeps books.

use std::collections::HashMap;

use super::Driver;
use crate::sync::{self, Arc, Mutex, MutexGuard};
use crate::{OutOfMemory, Result};

/// Addresses stay below this, where JavaScript, and so PyTorch's viewer, counts exactly.
const ADDRESS_LIMIT: u64 = 1 << 53;
/// Queued work takes this many ticks to finish.
const LAG_TICKS: u64 = 1000;

/// What kind of device a [`SimulatedDriver`] is.
///
/// ```
/// use tensorheap::device::{Driver, SimulatedDriver, SimulatedOptions};
///
/// let options = SimulatedOptions::new().capacity_bytes(80 << 30);
/// assert!(SimulatedDriver::with_options(options).allocate_segment(81 << 30).is_err());
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SimulatedOptions {
    capacity_bytes: usize,
    page_bytes: Option<usize>,
}

impl Default for SimulatedOptions {
    fn default() -> Self {
        let capacity_bytes = usize::try_from(4u64 << 40).unwrap_or(usize::MAX);
        Self { capacity_bytes, page_bytes: Some(2 << 20) }
    }
}

impl SimulatedOptions {
    /// The defaults: 4 TiB in pages of 2 MiB.
    pub fn new() -> Self {
        Self::default()
    }

    /// The device's memory.
    pub fn capacity_bytes(self, capacity_bytes: usize) -> Self {
        Self { capacity_bytes, ..self }
    }

    /// Its page size, a power of two, or `None` for no virtual memory.
    pub fn page_bytes(self, bytes: impl Into<Option<usize>>) -> Self {
        Self { page_bytes: bytes.into(), ..self }
    }
}

/// A [`SimulatedDriver`]'s own count of what was asked of it.
///
/// ```
/// use tensorheap::device::{Driver, SimulatedDriver};
///
/// let driver = SimulatedDriver::new();
/// driver.free_segment(driver.allocate_segment(4096)?)?;
/// assert_eq!((driver.stats().driver_calls, driver.stats().peak_reserved_bytes), (2, 4096));
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SimulatedStats {
    /// Memory that has been created and not released.
    pub reserved_bytes: usize,
    /// The most that `reserved_bytes` has been.
    pub peak_reserved_bytes: usize,
    /// Calls for memory and its addresses.
    pub driver_calls: u64,
    /// Handles and segments that were created.
    pub creates: u64,
    /// Times that one was mapped. A segment is mapped as it is created.
    pub maps: u64,
    /// Times that one was unmapped.
    pub unmaps: u64,
    /// Handles and segments that were released.
    pub releases: u64,
    /// Calls that wait for the device.
    pub host_waits: u64,
}

/// A [`Driver`] with no memory behind its addresses. Clones are the same device.
///
/// Streams are numbers, and always busy: an event completes 1,000 [ticks](Self::tick) after it was
/// recorded, or when the host waits for it or for a later event of its stream.
///
/// ```
/// use tensorheap::device::{CachingAllocator, SimulatedDriver};
///
/// let driver = SimulatedDriver::new();
/// let block = CachingAllocator::new(driver.clone()).add_stream(0).allocate(80 << 30)?;
/// assert_eq!(driver.stats().reserved_bytes, 80 << 30);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SimulatedDriver {
    options: SimulatedOptions,
    books: Arc<Mutex<Books>>,
}

#[derive(Debug, Default)]
struct Books {
    stats: SimulatedStats,
    /// The size of each segment, by address.
    segments: HashMap<u64, usize>,
    used_addresses: u64,
    now: u64,
    records: u64,
    /// For each stream, the latest record that the host has waited for.
    awaited: HashMap<u64, u64>,
    /// The latest record before the host waited for the whole device.
    synchronized: u64,
}

/// A point in a stream of a [`SimulatedDriver`].
///
/// ```
/// # use tensorheap::device::{Driver, SimulatedDriver, SimulatedEvent};
/// let event: SimulatedEvent = SimulatedDriver::new().create_event()?;
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct SimulatedEvent {
    stream: u64,
    record: u64,
    due: u64,
}

impl SimulatedDriver {
    /// A device with the default options, on which nothing is allocated.
    pub fn new() -> Self {
        Self::with_options(SimulatedOptions::new())
    }

    /// A device on which nothing is allocated.
    pub fn with_options(options: SimulatedOptions) -> Self {
        Self { options, books: Arc::new(Mutex::new(Books::default())) }
    }

    /// Lets time pass on the device.
    ///
    /// ```
    /// # use tensorheap::device::{Driver, SimulatedDriver};
    /// let driver = SimulatedDriver::new();
    /// let mut event = driver.create_event()?;
    /// driver.record_event(&mut event, &0)?;
    /// assert!(!driver.is_complete(&event)?);
    /// driver.tick(1000);
    /// assert!(driver.is_complete(&event)?);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn tick(&self, ticks: u64) {
        let mut books = self.books();
        books.now = books.now.saturating_add(ticks);
    }

    /// The figures of this moment.
    pub fn stats(&self) -> SimulatedStats {
        self.books().stats
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        sync::lock(&self.books)
    }

    /// Counts a call for memory or addresses.
    fn call(&self) -> MutexGuard<'_, Books> {
        let mut books = self.books();
        books.stats.driver_calls += 1;
        books
    }
}

impl Books {
    fn create(&mut self, bytes: usize, capacity_bytes: usize) -> Result<()> {
        if bytes > capacity_bytes - self.stats.reserved_bytes {
            return Err(OutOfMemory { requested: bytes, ..OutOfMemory::default() }.into());
        }
        self.stats.creates += 1;
        self.stats.reserved_bytes += bytes;
        self.stats.peak_reserved_bytes = self.stats.peak_reserved_bytes.max(self.stats.reserved_bytes);
        Ok(())
    }

    fn release(&mut self, bytes: usize) {
        self.stats.releases += 1;
        self.stats.reserved_bytes = self.stats.reserved_bytes.saturating_sub(bytes);
    }

    fn reserve(&mut self, bytes: usize, page_bytes: Option<usize>) -> Result<u64> {
        // A gap before each range keeps 0 unused, and neighbours apart.
        let address = (self.used_addresses + 1).next_multiple_of(page_bytes.unwrap_or(0).max(512) as u64);
        let end = address.checked_add(bytes as u64).filter(|&end| end <= ADDRESS_LIMIT);
        self.used_addresses =
            end.ok_or_else(|| OutOfMemory { requested: bytes, ..OutOfMemory::default() })?;
        Ok(address)
    }
}

impl Default for SimulatedDriver {
    fn default() -> Self {
        Self::new()
    }
}

impl Driver for SimulatedDriver {
    type Stream = u64;
    type Event = SimulatedEvent;
    /// Its size.
    type Handle = usize;

    fn page_bytes(&self) -> Option<usize> {
        self.options.page_bytes
    }

    fn capacity_bytes(&self) -> Option<usize> {
        Some(self.options.capacity_bytes)
    }

    fn allocate_segment(&self, bytes: usize) -> Result<u64> {
        let mut books = self.call();
        let address = books.reserve(bytes, self.options.page_bytes)?;
        books.create(bytes, self.options.capacity_bytes)?;
        books.stats.maps += 1;
        books.segments.insert(address, bytes);
        Ok(address)
    }

    fn free_segment(&self, address: u64) -> Result<()> {
        let mut books = self.call();
        let bytes = books.segments.remove(&address);
        books.stats.unmaps += 1;
        books.release(bytes.unwrap_or(0));
        Ok(())
    }

    fn reserve_addresses(&self, bytes: usize) -> Result<u64> {
        self.call().reserve(bytes, self.options.page_bytes)
    }

    fn free_addresses(&self, _address: u64, _bytes: usize) -> Result<()> {
        drop(self.call());
        Ok(())
    }

    fn create_handle(&self, bytes: usize) -> Result<usize> {
        self.call().create(bytes, self.options.capacity_bytes).map(|()| bytes)
    }

    fn release_handle(&self, bytes: usize) -> Result<()> {
        self.call().release(bytes);
        Ok(())
    }

    fn map(&self, _address: u64, _handle: usize, _bytes: usize) -> Result<()> {
        self.call().stats.maps += 1;
        Ok(())
    }

    fn set_access(&self, _address: u64, _bytes: usize) -> Result<()> {
        drop(self.call());
        Ok(())
    }

    fn unmap(&self, _address: u64, _bytes: usize) -> Result<()> {
        self.call().stats.unmaps += 1;
        Ok(())
    }

    fn is_idle(&self, _stream: &u64) -> Result<bool> {
        Ok(false)
    }

    fn create_event(&self) -> Result<SimulatedEvent> {
        Ok(SimulatedEvent::default())
    }

    fn record_event(&self, event: &mut SimulatedEvent, &stream: &u64) -> Result<bool> {
        let mut books = self.books();
        books.records += 1;
        let due = books.now.saturating_add(LAG_TICKS);
        *event = SimulatedEvent { stream, record: books.records, due };
        Ok(true)
    }

    fn is_complete(&self, event: &SimulatedEvent) -> Result<bool> {
        let books = self.books();
        let awaited = books.awaited.get(&event.stream).copied().unwrap_or(0);
        Ok(event.due <= books.now || event.record <= awaited.max(books.synchronized))
    }

    fn stream_wait(&self, _stream: &u64, _event: &SimulatedEvent) -> Result<bool> {
        // All streams lag alike, so later work is due after the event anyway.
        Ok(true)
    }

    fn host_wait(&self, event: &SimulatedEvent) -> Result<()> {
        let mut books = self.books();
        books.stats.host_waits += 1;
        let awaited = books.awaited.entry(event.stream).or_default();
        *awaited = event.record.max(*awaited);
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        let mut books = self.books();
        books.stats.host_waits += 1;
        books.synchronized = books.records;
        Ok(())
    }
}
