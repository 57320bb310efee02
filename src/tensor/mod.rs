//! One tensor type over host and device memory: a storage layer that frameworks and plain Rust can share.
//!
//! | type | owns | element type | memory |
//! |---|---|---|---|
//! | [`Tensor`] | a share of its storage | in the type | any [`Memory`] |
//! | [`AnyTensor`] | a share of its storage | known at run time | any [`Memory`] |
//! | [`View`], [`ViewMut`] | nothing: they borrow | in the type | the host's |
//!
//! ```
//! use tensorheap::tensor::Tensor;
//!
//! let images = Tensor::from_fn(&[8, 4, 4, 3], |index| index as u8);
//! let channels_first = images.permute(&[0, 3, 1, 2])?; // shares the storage
//! let mut batch = channels_first.cast::<f32>()?; // aligned and contiguous
//! batch.scale(1.0 / 255.0)?;
//! assert_eq!(batch.shape(), [8, 3, 4, 4]);
//! # Ok::<(), tensorheap::Error>(())
//! ```

mod access;
mod any;
mod borrowed;
mod create;
#[cfg(feature = "cuda")]
mod device;
pub(crate) mod element;
#[cfg(feature = "files")]
pub mod files;
mod float8;
mod geometry;
mod halves;
mod host;
mod info;
mod kernels;
mod memory;
#[cfg(feature = "ndarray")]
mod ndarray;
mod opaque;
mod parked;
mod reshaping;
mod storage;
mod tile;
mod typed;
mod vec;
mod views;
mod walk;

pub use any::AnyTensor;
pub use borrowed::{View, ViewMut};
pub use create::Writer;
pub use element::{DType, Element, Float, Number};
pub use geometry::MAX_RANK;
pub use info::MemoryInfo;
pub use memory::{DefaultMemory, Device, Memory};
pub use typed::Tensor;
pub use vec::Refused;

#[cfg(feature = "cuda")]
pub use device::DeviceMemory;

pub(crate) use create::require_len;
pub(crate) use geometry::{Geometry, checked_len};
pub(crate) use memory::{Backend, Block, Operand};
pub(crate) use parked::Parked;
pub(crate) use storage::{STORAGE_OVERHEAD, Storage};
