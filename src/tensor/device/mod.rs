//! Tensors on device memory.

mod block;
mod copies;
mod memory;

pub use memory::DeviceMemory;
