//! Watching and steering the heap.

use std::time::Duration;

use super::backend;

/// The heap's figures, from [`stats`].
///
/// They are read off the slow paths' books, so the fast paths count nothing. Blocks count as rounded up
/// to their size class or to pages. The free blocks in *other* threads' caches, at most 4 MiB a thread,
/// count as live. The heap's own records, about 0.4% of small blocks, are in none of the figures. While
/// other threads allocate, they are no snapshot: the slabs and the pages are read a moment apart.
///
/// ```
/// let stats = tensorheap::stats();
/// assert!(stats.live_bytes + stats.cached_bytes <= stats.mapped_bytes);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// In blocks that the program holds.
    pub live_bytes: usize,
    /// Free, but kept for reuse instead of being given back.
    pub cached_bytes: usize,
    /// The address space reserved for blocks. What is neither live nor cached takes no memory.
    pub mapped_bytes: usize,
    /// The most that was live at once since [`reset_peak`], counting the slabs of small blocks whole.
    pub peak_bytes: usize,
}

/// How the heap trades memory for speed. Get them with [`settings`], change them with the methods of the
/// fields' names, and put them in force with [`configure`].
///
/// Each starts from an environment variable, read at the heap's first use. A bad value gets one line on
/// standard error, and the default. Sizes are written as `1048576`, `512MiB` or `1.5G`, and switches as
/// `0` or `1`.
///
/// ```
/// let default = tensorheap::Settings::default();
/// assert!(default.huge_pages && default.limit_bytes.is_none());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "settings take effect through `configure`"]
pub struct Settings {
    /// Free pages beyond this go back at once. `None`, the default, is half of the machine's memory or of
    /// the container's limit. `TENSORHEAP_CACHE_CAP`.
    pub cache_cap_bytes: Option<usize>,
    /// Free pages go back when they have not been needed for this long: one second by default. With the default, a
    /// program that keeps coming back for them within 15 seconds has them kept for it.
    /// `TENSORHEAP_DELAY_MS`.
    pub delay: Duration,
    /// Whether a heap that has passed 8 MiB asks for huge pages where blocks are written densely, as by default.
    /// `TENSORHEAP_HUGE_PAGES`.
    pub huge_pages: bool,
    /// Whether a heap that has passed 16 MiB may start a thread, as by default, to give idle memory back and to watch
    /// huge pages. Without it, memory goes back only when pages are freed, and huge pages come more slowly. Turning
    /// it off waits until the thread has gone. `TENSORHEAP_BACKGROUND_THREAD`.
    pub background_thread: bool,
    /// Allocation fails rather than take the pages in use beyond this, and free pages are kept only within
    /// it. No limit by default. `TENSORHEAP_LIMIT`.
    pub limit_bytes: Option<usize>,
}

impl Settings {
    pub(super) const DEFAULT: Self = Self {
        cache_cap_bytes: None,
        delay: Duration::from_secs(1),
        huge_pages: true,
        background_thread: true,
        limit_bytes: None,
    };

    /// Sets [`cache_cap_bytes`](field@Self::cache_cap_bytes).
    pub fn cache_cap_bytes(self, bytes: impl Into<Option<usize>>) -> Self {
        Self { cache_cap_bytes: bytes.into(), ..self }
    }

    /// Sets [`delay`](field@Self::delay).
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Sets [`huge_pages`](field@Self::huge_pages).
    pub fn huge_pages(self, huge_pages: bool) -> Self {
        Self { huge_pages, ..self }
    }

    /// Sets [`background_thread`](field@Self::background_thread).
    pub fn background_thread(self, background_thread: bool) -> Self {
        Self { background_thread, ..self }
    }

    /// Sets [`limit_bytes`](field@Self::limit_bytes).
    pub fn limit_bytes(self, bytes: impl Into<Option<usize>>) -> Self {
        Self { limit_bytes: bytes.into(), ..self }
    }
}

impl Default for Settings {
    /// The defaults, whatever the environment says.
    fn default() -> Self {
        Self::DEFAULT
    }
}

/// The heap's figures now. It takes about a microsecond.
///
/// ```
/// use tensorheap::{TensorHeap, allocator_api2::vec::Vec};
///
/// let tensor = Vec::<f32, _>::with_capacity_in(1 << 20, TensorHeap);
/// assert!(tensorheap::stats().live_bytes >= 4 * tensor.capacity());
/// ```
#[must_use]
pub fn stats() -> Stats {
    backend::stats()
}

/// Lowers [`Stats::peak_bytes`] to what is live now, to find the peak of one phase.
///
/// ```
/// use tensorheap::{TensorHeap, allocator_api2::vec::Vec};
///
/// drop(Vec::<u8, _>::with_capacity_in(64 << 20, TensorHeap));
/// tensorheap::reset_peak();
/// assert!(tensorheap::stats().peak_bytes < 1 << 20);
/// ```
pub fn reset_peak() {
    backend::reset_peak();
}

/// Gives all free pages back to the kernel now, after emptying every thread's cache.
///
/// ```
/// use tensorheap::{TensorHeap, allocator_api2::vec};
///
/// drop(vec![in TensorHeap; 1u8; 4 << 20]);
/// tensorheap::trim();
/// assert!(tensorheap::stats().cached_bytes < 1 << 20);
/// ```
pub fn trim() {
    backend::trim();
}

/// The settings in force.
pub fn settings() -> Settings {
    backend::settings()
}

/// Puts new settings in force, for all threads, at any time.
///
/// ```
/// use tensorheap::{TensorHeap, allocator_api2::vec::Vec};
///
/// tensorheap::configure(tensorheap::settings().limit_bytes(64 << 20));
/// assert!(Vec::<u8, _>::new_in(TensorHeap).try_reserve(100 << 20).is_err());
/// ```
pub fn configure(settings: Settings) {
    backend::configure(settings);
}
