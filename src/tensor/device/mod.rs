//! Tensors on device memory.

mod backend;
mod copies;

pub use backend::DeviceMemory;
