//! The host heap. `docs/architecture.md` tells how it works.

mod allocator;
mod control;
mod layouts;
#[cfg(native)]
mod native;
mod system;
#[cfg(feature = "testing")]
pub mod testing;

#[cfg(native)]
use native as backend;
#[cfg(all(feature = "_fuzz", native))]
pub use native::model::run as fuzz_heap;
#[cfg(all(feature = "_sampler", native))]
pub(crate) use native::sampler;
#[cfg(native)]
pub use native::sizeless;
#[cfg(not(native))]
use system as backend;

pub use control::{Settings, Stats, configure, reset_peak, settings, stats, trim};

/// The allocator. Every value of it is the same heap.
///
/// One line makes it the program's allocator:
///
/// ```standalone_crate
/// #[global_allocator]
/// static HEAP: tensorheap::TensorHeap = tensorheap::TensorHeap;
///
/// fn main() {
///     let tensor = vec![0.0f32; 64];
///     assert_eq!(tensor.as_ptr().addr() % 64, 0);
/// }
/// ```
///
/// Whether or not it is, collections can use it through [`allocator_api2`]:
///
/// ```
/// use tensorheap::TensorHeap;
/// use tensorheap::allocator_api2::{boxed::Box, vec::Vec};
///
/// let mut lengths = Vec::new_in(TensorHeap);
/// lengths.push(Box::new_in(128, TensorHeap));
/// assert_eq!(*lengths[0], 128);
/// ```
///
/// Every block of 256 bytes or more is 64-byte aligned. When memory runs out, it drops its caches and then
/// returns null or an error; it never aborts for that.
///
/// It is native on 64-bit Linux. Elsewhere it is the system allocator with that alignment, [`stats`] and
/// [a limit](Settings::limit_bytes()); the other settings and the environment have no effect there.
/// It steps aside in the same way under sanitizers, valgrind, heaptrack and Miri, so that they see every block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct TensorHeap;
