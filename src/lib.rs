//! The memory system for tensor programs.
//!
//! Two lines put a program on an allocator that keeps pages warm, moves them to where they are needed, and
//! gives them back when they are not:
//!
//! ```standalone_crate
//! #[global_allocator]
//! static HEAP: tensorheap::TensorHeap = tensorheap::TensorHeap;
//! # fn main() {}
//! ```
//!
//! [`stats`], [`trim`] and [`configure`] watch and steer it. The rest stands on it, each part behind a feature:
//!
//! | module | has | feature |
//! |---|---|---|
//! | `arena` | allocators for alignment, a byte budget and per-step scratch | `arena` |
//! | `tensor` | one tensor type for host and device memory | `tensor`; `files`, `ndarray` |
//! | `device` | a stream-ordered caching allocator | `device`; `cuda` |
//! | `policy` | a pool, a checkpointer, lazy values, an aggregator and a dataset cache | `policy`, the default |
//! | `trace` | recording and replaying allocations, and estimating a step's memory | `trace` |
//! | `testing` | exact counts and failing allocations, for tests and fuzz targets | `testing` |
//!
//! # Names
//!
//! | form | means |
//! |---|---|
//! | `try_…` | returns an [`Error`] where the plain form panics. A call with no such twin returns its errors. |
//! | `…_in` | takes the memory, last, where the plain form uses the default one |
//! | `…Options`, [`Settings`] | start from `new()` or [`settings()`], and change by chained calls |
//! | `stats()` | the figures now, in a struct that may gain fields |
//! | `limit_bytes` | a request beyond it fails with [`Error::OutOfMemory`] |
//! | `max_bytes` | bounds what is kept for reuse, and never makes a request fail |
//!
//! What this documentation does not show is not part of the API, such as the methods behind the sealed traits.
//!
//! The manual is in the `docs` folder of the package.

#![warn(missing_docs)]
// A layer does not know which of those above it are built. With all of them, nothing may be unused.
#![cfg_attr(not(all(feature = "full", target_os = "linux")), allow(dead_code, unused_imports))]
#![cfg_attr(feature = "nightly", feature(allocator_api))]

mod error;
mod heap;
#[cfg(any(feature = "testing", feature = "trace"))]
mod observer;
#[cfg(native)]
mod os;
#[cfg(any(feature = "arena", native))]
mod poison;
#[cfg(any(feature = "policy", feature = "trace"))]
mod remat;
#[cfg(any(feature = "trace", native))]
mod size;
mod sync;

#[cfg(feature = "arena")]
pub mod arena;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod command;
#[cfg(feature = "device")]
pub mod device;
#[cfg(feature = "policy")]
pub mod policy;
#[cfg(all(feature = "profile", native))]
#[doc(hidden)]
pub mod profile;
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
#[cfg(all(feature = "_fuzz", native))]
#[doc(hidden)]
pub use heap::fuzz_heap;
#[cfg(native)]
#[doc(hidden)]
pub use heap::sizeless;
#[cfg(feature = "testing")]
pub use heap::testing;
pub use heap::{Settings, Stats, TensorHeap, configure, reset_peak, settings, stats, trim};

/// Runs the manual's examples as tests.
#[cfg(all(doctest, feature = "full"))]
mod manual {
    macro_rules! pages {
        ($($name:ident: $path:literal,)*) => {$(
            #[doc = include_str!($path)]
            mod $name {}
        )*};
    }

    pages! {
        readme: "../README.md",
        budgets: "../docs/budgets.md",
        cuda: "../docs/cuda.md",
        datasets: "../docs/datasets.md",
        debugging: "../docs/debugging.md",
        device_allocator: "../docs/device-allocator.md",
        estimating: "../docs/estimating.md",
        files: "../docs/files.md",
        getting_started: "../docs/getting-started.md",
        replay: "../docs/replay.md",
        tensors: "../docs/tensors.md",
        trace_formats: "../docs/trace-formats.md",
        tuning: "../docs/tuning.md",
    }
}
