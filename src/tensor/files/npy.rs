//! NumPy's `.npy` files.

use super::content::{Content, read_up_to};
use super::elements::{self, Array, Source};
use super::format::Format;
use super::listing::{Arrays, Place};
use super::{draft, invalid, npy_header, npz, wrong_length};
use crate::Result;
use crate::arena::SIMD_ALIGNMENT;
use crate::tensor::{AnyTensor, DefaultMemory};
use allocator_api2::alloc::Allocator;
use std::io::Read;
use std::path::Path;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
/// All that version 1 can hold. Only structured dtypes, which are not supported, need more.
const MAX_HEADER_BYTES: u64 = u16::MAX as u64;

/// Reads the first array of a `.npy` file into a contiguous, aligned tensor.
///
/// It takes versions 1 to 3, either byte order, and C or Fortran order.
///
/// # Errors
/// [`Error::Format`](crate::Error::Format) names the file and the cause: another format, too little data, a
/// header above 65,535 bytes, a dtype that no tensor holds. Also I/O errors, and exhausted memory.
pub fn read_npy(path: impl AsRef<Path>) -> Result<AnyTensor> {
    read_npy_in(path, DefaultMemory::default())
}

/// As [`read_npy`], into `memory`.
///
/// ```
/// # use tensorheap::{TensorHeap, arena::{Budget, Budgeted}, tensor::{Tensor, files}};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("image.npy");
/// files::save_npy(&path, &Tensor::<u8>::zeros(&[100]))?;
/// assert!(files::read_npy_in(&path, Budgeted::new(TensorHeap, Budget::new(99))).is_err());
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub fn read_npy_in<A: Allocator>(path: impl AsRef<Path>, memory: A) -> Result<AnyTensor<A>> {
    let path = path.as_ref();
    Content::open(path).and_then(|content| read(&content, memory)).map_err(|error| error.in_file(path))
}

fn read<A: Allocator>(content: &Content, memory: A) -> Result<AnyTensor<A>> {
    let other = match Format::of(content)? {
        Format::Npy => {
            let (array, start) = read_header(content.reader(0), content.len)?;
            return elements::read(Source::At(content, start), &array, memory);
        }
        Format::Safetensors => "safetensors",
        Format::Zip => npz::list(content).map(|_| "an .npz archive")?,
        Format::Json => "JSON, such as an index of shards",
    };
    Err(invalid(format!("not a .npy file but {other}: open it with `Safetensors::open`")))
}

/// The first array, and those that were appended to it. Anything else after them is ignored, as by numpy.
pub(super) fn list(content: &Content, name: &str) -> Result<Arrays> {
    let (mut arrays, mut position) = (Arrays::new(), 0);
    while read_up_to(content.reader(position), MAGIC.len() as u64)? == MAGIC {
        let name = if arrays.is_empty() { name.to_owned() } else { format!("{name}.{}", arrays.len()) };
        match read_header(content.reader(position), content.len - position) {
            Ok((array, header_bytes)) => {
                let start = position + header_bytes;
                position = start + array.bytes()? as u64;
                arrays.push((name, Ok((array, Place::At(start)))));
            }
            Err(error) if arrays.is_empty() => return Err(error),
            Err(error) => {
                arrays.push((name, Err(error)));
                break;
            }
        }
    }
    Ok(arrays)
}

/// The array at the start of `source` and the size of its header, if it fits into `source_len` bytes.
pub(super) fn read_header(source: impl Read, source_len: u64) -> Result<(Array, u64)> {
    let mut source = source.take(source_len);
    let mut next = |len: u64| match read_up_to(&mut source, len)? {
        bytes if bytes.len() as u64 == len => Ok(bytes),
        _ => Err(invalid("the file is truncated inside its header")),
    };
    let field = match next(MAGIC.len() as u64 + 2)?.strip_prefix(MAGIC) {
        Some([1, 0]) => next(2)?,
        Some([2 | 3, 0]) => next(4)?,
        Some([major, minor]) => {
            return Err(invalid(format!(".npy version {major}.{minor} is not supported")));
        }
        _ => return Err(invalid("not a .npy file: it lacks the magic string")),
    };
    let len = field.iter().rev().fold(0, |len, &byte| len << 8 | u64::from(byte));
    if len > MAX_HEADER_BYTES {
        return Err(invalid(format!("the header claims {len} bytes; the limit is {MAX_HEADER_BYTES}")));
    }
    let array = npy_header::parse(&String::from_utf8_lossy(&next(len)?))?;
    match (array.bytes()? as u64, source.limit()) {
        (described, present) if described > present => Err(wrong_length(described, present)),
        (_, present) => Ok((array, source_len - present)),
    }
}

/// Saves a tensor of any layout as a `.npy` file: little-endian, in C order.
///
/// # Errors
/// For `bf16` and the narrower floats, which the format lacks, and I/O errors.
pub fn save_npy<A: Allocator>(path: impl AsRef<Path>, tensor: &AnyTensor<A>) -> Result<()> {
    let dictionary = npy_header::format(tensor.dtype(), tensor.shape())?;
    let before = MAGIC.len() + 4;
    let len = (before + dictionary.len() + 1).next_multiple_of(SIMD_ALIGNMENT) - before;
    let saved = draft::replace(path.as_ref(), |out| {
        out.write_all(&[MAGIC, &[1, 0], &(len as u16).to_le_bytes()].concat())?;
        writeln!(out, "{dictionary:0$}", len - 1)?;
        elements::write(out, tensor)
    });
    saved.map_err(|error| error.in_file(path.as_ref()))
}
