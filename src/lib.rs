//! The memory system for tensor programs.

#![warn(missing_docs)]
#![cfg_attr(feature = "nightly", feature(allocator_api))]

mod error;
mod heap;
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod os;
mod sync;

#[cfg(feature = "arena")]
pub mod arena;
#[cfg(feature = "tensor")]
pub mod device;
#[cfg(feature = "policy")]
pub mod policy;
#[cfg(feature = "tensor")]
pub mod tensor;
#[cfg(feature = "trace")]
pub mod trace;

pub use allocator_api2;
#[cfg(feature = "cuda")]
pub use cudarc;
#[cfg(feature = "tensor")]
pub use half;

pub use error::{Error, OutOfMemory, Result};
#[cfg(fuzzing)]
#[doc(hidden)]
pub use heap::fuzz_heap;
pub use heap::{Settings, Stats, TensorHeap, configure, settings, stats, trim};
