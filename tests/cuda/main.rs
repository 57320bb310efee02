//! The CUDA layer through the real cudarc, on the stand-in driver. On a GPU, where `standin::` cannot run:
//!
//! ```sh
//! TENSORHEAP_GPU=real cargo test --release --features cuda --test cuda --bench cuda --no-fail-fast -- --skip standin::
//! ```

#![cfg(all(feature = "cuda", target_os = "linux"))]

mod capture;
mod hazards;
mod interop;
mod pinned;
mod policies;
mod rig;
mod standin;
mod tensors;
