//! Telling what a file is from its first bytes.

use super::content::{Content, read_up_to};
use super::invalid;
use crate::Result;

/// What a Windows editor puts before text.
pub(super) const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
pub(super) const TORCH_SAVE: &str =
    "this is a `torch.save` archive: load it with PyTorch, and save it with `safetensors.torch.save_file`";

/// Enough for every signature, and for the blank lines that may come before JSON.
const START_BYTES: u64 = 64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Safetensors,
    Npy,
    Zip,
    Json,
}

impl Format {
    /// Fails for a file that cannot be read, saying what it is.
    pub(super) fn of(content: &Content) -> Result<Self> {
        let start = read_up_to(content.reader(0), START_BYTES)?;
        let text = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&start).trim_ascii_start();
        let refusal = match &start[..] {
            // It has no signature but its header's length, whose low bytes can spell any of those below.
            [_, _, _, _, 0, 0, 0, 0, b'{' | b' ' | b'\t' | b'\r' | b'\n', ..] => {
                return Ok(Self::Safetensors);
            }
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => return Ok(Self::Npy),
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => return Ok(Self::Zip),
            [0x80, 2, 0x8a, 0x0a, 0x6c, 0xfc, ..] => TORCH_SAVE,
            [b'G', b'G', b'U', b'F', ..] => "this is a GGUF file: use the model's safetensors",
            [0x89, b'H', b'D', b'F', ..] => "this is an HDF5 file: read it with h5py, and save it as .npz",
            [0x1f, 0x8b, ..] => "this is a gzip file: decompress it first",
            [0x28, 0xb5, 0x2f, 0xfd, ..] => "this is a zstd file: decompress it first",
            [0xfd, b'7', b'z', b'X', b'Z', ..] => "this is an xz file: decompress it first",
            [b'B', b'Z', b'h', ..] => "this is a bzip2 file: decompress it first",
            [0x80, 2..=5, ..] => "this is a Python pickle: load it with Python, and save it as safetensors",
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "this is UTF-16 text: save an index as UTF-8",
            _ if start.len() <= 8 => &format!("the file is truncated: it has only {} bytes", start.len()),
            _ if text.starts_with(b"{") => return Ok(Self::Json),
            _ if text.starts_with(b"version ") => {
                "this is a Git LFS pointer, not the file: run `git lfs pull`"
            }
            _ if text.starts_with(b"<") => "this is HTML or XML, such as a failed download leaves",
            _ => &format!(
                "not safetensors, an index of shards, .npy or .npz: it begins with \"{}\"",
                start[..start.len().min(16)].escape_ascii()
            ),
        };
        Err(invalid(refusal))
    }
}
