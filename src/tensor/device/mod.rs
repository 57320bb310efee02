//! Tensors on device memory.

mod backend;
mod budgeted;
mod copies;

pub use backend::DeviceMemory;
