//! A dataset cache with background preloading, which never outgrows its budget.
//!
//! Say how to load one sample, with a [`Source`] or a closure. A [`DatasetCache`] keeps as many as
//! fit, [preloads](DatasetCache::preload) them in the background, and
//! [prefetches](DatasetCache::prefetch) the rest in the order of each epoch.
//!
//! ```
//! use tensorheap::policy::dataset::DatasetOptions;
//! use tensorheap::tensor::Tensor;
//!
//! let options = DatasetOptions::new().name("train").max_bytes(64 << 20).preload(true);
//! let cache = options.build_fn(0..1000, |&id: &u32| {
//!     let image = Tensor::<f32>::try_zeros(&[3, 32, 32])?;
//!     Ok((image, id % 10))
//! });
//! for (id, sample) in cache.prefetch((0..1000).rev()) {
//!     let (image, label) = &*sample?;
//!     assert_eq!((image.len(), *label), (3072, id % 10));
//! }
//! assert_eq!(cache.stats().loads, 1000);
//! # Ok::<(), tensorheap::Error>(())
//! ```

mod cache;
mod observer;
mod options;
mod prefetch;
mod preload;
mod sample;
mod shared;
mod source;
mod stats;
mod store;
#[cfg(feature = "tensorboard")]
mod tensorboard;

pub use cache::DatasetCache;
pub use observer::{Metric, Observer};
pub use options::{DatasetOptions, Eviction};
pub use prefetch::Prefetch;
pub use preload::{Preload, PreloadState, Progress};
pub use sample::{Sample, Scale};
pub use source::{Id, Source};
pub use stats::DatasetStats;
#[cfg(feature = "tensorboard")]
pub use tensorboard::TensorBoard;
