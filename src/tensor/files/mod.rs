//! Tensors in files: safetensors, sharded models, `.npy` and `.npz`.
//!
//! [`Safetensors`] opens them all, by their content. A header is checked against the file's length before
//! anything is allocated for it. A save is on the disk when it returns, and one that fails or is killed leaves
//! a whole file: the old one, unless the new one had just taken its place.
//!
//! ```
//! use tensorheap::tensor::{Tensor, files};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("bias.npy");
//! let bias = Tensor::full(&[4], 0.5f32);
//! files::save_npy(&path, &bias)?;
//! assert_eq!(files::read_npy(&path)?.downcast::<f32>()?, bias);
//! # Ok::<(), tensorheap::Error>(())
//! ```

mod content;
mod draft;
mod elements;
mod format;
mod listing;
mod npy;
mod npy_header;
mod npz;
mod opened;
mod safetensors;
mod shards;

pub use self::safetensors::save_safetensors;
pub use npy::{read_npy, read_npy_in, save_npy};
pub use opened::Safetensors;

fn invalid(cause: impl Into<String>) -> crate::Error {
    crate::Error::format(None, cause)
}

/// The error for a file that holds more or less data than its header describes.
fn wrong_length(described: u64, present: u64) -> crate::Error {
    let fault = if present < described { "truncated" } else { "longer than its header says" };
    invalid(format!("the file is {fault}: it has {present} bytes of data, not {described}"))
}
