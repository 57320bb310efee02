//! The caching allocator for device memory.

#[cfg(feature = "cuda")]
pub mod cuda;
