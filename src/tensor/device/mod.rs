//! Tensors on device memory.

#![cfg(feature = "cuda")]

mod backend;
mod copies;

pub use backend::DeviceMemory;
