//! The CUDA layer through the real cudarc: on the stand-in driver, or with `TENSORHEAP_GPU=real` on a GPU.

#![cfg(all(feature = "cuda", target_os = "linux"))]

mod standin;
