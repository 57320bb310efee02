//! The caching allocator on a CUDA device, through [`cudarc`].
//!
//! [`Cuda`] is a device's one allocator. Each [`Stream`] allocates [`Buffer`]s, which go straight into cudarc's
//! copies, kernel launches and cuBLAS, and is the memory of tensors on the device.
//!
//! ```
//! use tensorheap::device::cuda::Cuda;
//! # if !standin_cuda::load() { return Ok(()); }
//!
//! let cuda = Cuda::new(0)?;
//! let (compute, copy) = (cuda.new_stream()?, cuda.new_stream()?);
//!
//! let mut weights = compute.alloc::<f32>(3)?;
//! compute.cudarc().memcpy_htod(&[1.0, 2.0, 3.0], &mut weights)?;
//! // `copy` waits for that write, and whoever gets these bytes next waits for `copy`.
//! assert_eq!(copy.cudarc().clone_dtoh(&weights)?, [1.0, 2.0, 3.0]);
//! # Ok::<(), tensorheap::Error>(())
//! ```

mod buffer;
mod context;
mod device;
mod driver;
mod ends;
mod graph;
mod guest;
mod kernels;
mod library;
mod pinned;
mod pinned_cache;
mod stream;
mod transfer;

pub use buffer::{Buffer, KernelArg, Slice, SliceMut};
pub use device::Cuda;
pub use ends::{TransferSource, TransferTarget};
pub use graph::{Capture, Graph};
pub use pinned::Pinned;
pub use pinned_cache::PinnedStats;
pub use stream::Stream;
pub use transfer::Transfer;

pub(crate) use context::call;
pub(crate) use kernels::{Axis, Walk};

pub(crate) type Block = super::Block<driver::CudaDriver>;

/// The size of `len` elements.
fn bytes_of<T>(len: usize) -> crate::Result<usize> {
    let too_many = || crate::Error::Shape(format!("{len} elements of {} bytes overflow", size_of::<T>()));
    std::alloc::Layout::array::<T>(len).map(|layout| layout.size()).map_err(|_| too_many())
}
