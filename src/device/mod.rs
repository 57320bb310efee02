//! The caching allocator for device memory.
//!
//! [`CachingAllocator`] holds all the logic and talks to a device through the small [`Driver`]
//! trait. The `cuda` module, behind the feature of that name, runs it on a GPU;
//! [`SimulatedDriver`] only keeps books, so a job of any size can be tried on any machine.
//!
//! ```
//! use tensorheap::device::{Access, CachingAllocator, SimulatedDriver};
//!
//! let allocator = CachingAllocator::new(SimulatedDriver::new());
//! let (compute, copy) = (allocator.add_stream(0), allocator.add_stream(1));
//!
//! let block = compute.allocate(40 << 30)?;
//! block.record_use(&copy, Access::Read)?;
//! drop(block); // Nobody gets these bytes ahead of the work on either stream.
//!
//! allocator.empty_cache()?;
//! assert_eq!(allocator.stats().reserved_bytes, 0);
//! # Ok::<(), tensorheap::Error>(())
//! ```

mod allocator;
mod block;
mod cache;
mod capture;
#[cfg(feature = "cuda")]
pub mod cuda;
mod driver;
mod options;
mod simulated;
mod snapshot;
mod stats;

pub use allocator::{CachingAllocator, StreamHandle};
pub use block::{Access, Block};
pub use capture::{CaptureScope, GraphMemory};
pub use driver::Driver;
pub use options::DeviceOptions;
pub use simulated::{SimulatedDriver, SimulatedEvent, SimulatedOptions, SimulatedStats};
pub use snapshot::Snapshot;
pub use stats::DeviceStats;
