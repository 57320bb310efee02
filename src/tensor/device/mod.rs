//! Tensors on device memory.
