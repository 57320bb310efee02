//! Tensors in safetensors and `.npy` files.
//!
//! A header is checked against the file's length before anything is allocated for it. Saving writes beside
//! the target and renames, so a failed save leaves the old file, and a mapping of it stays valid.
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

mod bytes;
mod npy;
mod npy_header;
mod safetensors;

pub use self::safetensors::{Safetensors, save_safetensors};
pub use npy::{npy_from_bytes, read_npy, read_npy_in, save_npy};
