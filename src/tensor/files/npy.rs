//! NumPy's `.npy` files.

use super::bytes::{self, invalid};
use super::npy_header::{self, Header};
use crate::Result;
use crate::arena::SIMD_ALIGNMENT;
use crate::tensor::element::with_element;
use crate::tensor::{AnyTensor, DefaultMemory, Geometry};
use allocator_api2::alloc::Allocator;
use std::io::Read;
use std::path::Path;

const MAGIC: &[u8] = b"\x93NUMPY";
/// All that version 1 can hold. Only structured dtypes, which are not supported, need more.
const MAX_HEADER_BYTES: u64 = u16::MAX as u64;

/// Reads a `.npy` file into a contiguous, aligned tensor.
///
/// It takes versions 1 to 3, either byte order, and C or Fortran order.
///
/// # Errors
/// [`Error::Format`](crate::Error::Format) names the file and the cause: a wrong length, a header above
/// 65,535 bytes, a dtype that no tensor holds. Also I/O errors, and exhausted memory.
///
/// ```
/// # use tensorheap::tensor::{Tensor, files};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("image.npy");
/// # files::save_npy(&path, &Tensor::full(&[2, 2], 255u8))?;
/// let image = files::read_npy(&path)?.cast::<f32>()?;
/// assert_eq!(image.get(&[1, 1]), Some(255.0));
/// # Ok::<(), tensorheap::Error>(())
/// ```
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
    bytes::open(path)
        .and_then(|(file, len)| read(file.take(len), memory))
        .map_err(|error| error.in_file(path))
}

/// As [`read_npy`], from the content of a file.
///
/// ```
/// let file = b"\x93NUMPY\x01\x00\x37\x00{'descr': '>u2', 'fortran_order': False, 'shape': (1,)}\x01\x00";
/// assert_eq!(tensorheap::tensor::files::npy_from_bytes(file)?.downcast::<u16>()?.as_slice()?, [256]);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub fn npy_from_bytes(content: &[u8]) -> Result<AnyTensor> {
    read(content.take(content.len() as u64), DefaultMemory::default())
}

/// The limit of `source` is what remains of the file.
fn read<A: Allocator>(mut source: std::io::Take<impl Read>, memory: A) -> Result<AnyTensor<A>> {
    let Header { dtype, big_endian, fortran_order, shape } = read_header(&mut source)?;
    let geometry = Geometry::contiguous(&shape).map_err(|error| invalid(error.to_string()))?;
    bytes::require_data_len((geometry.len() * dtype.size_bytes()) as u64, source.limit())?;
    if !fortran_order {
        return bytes::read_elements(source, dtype, geometry, big_endian, memory);
    }
    let reversed = Geometry::row_major(&shape.iter().rev().copied().collect::<Vec<_>>());
    let mut staged = bytes::read_elements(source, dtype, reversed, big_endian, DefaultMemory::default())?;
    staged.geometry = Geometry::from_axes(0, staged.geometry.axes().rev());
    with_element!(dtype, T => staged.downcast_ref::<T>()?.view().to_tensor_in(memory).map(AnyTensor::from))
}

fn read_header(source: &mut impl Read) -> Result<Header> {
    let mut next = |len: u64| {
        let mut bytes = Vec::with_capacity(len as usize);
        source.take(len).read_to_end(&mut bytes).map(|_| bytes)
    };
    let truncated = || invalid("the file is truncated inside its header");
    let start = next(MAGIC.len() as u64 + 2)?;
    let len_bytes = match start.strip_prefix(MAGIC) {
        Some([1, 0]) => 2,
        Some([2 | 3, 0]) => 4,
        Some([major, minor]) => {
            return Err(invalid(format!(".npy version {major}.{minor} is not supported")));
        }
        None if start.starts_with(b"PK") => {
            return Err(invalid("this is a zip archive, such as .npz: unzip it"));
        }
        None if !MAGIC.starts_with(&start) => {
            return Err(invalid("not a .npy file: it lacks the magic string"));
        }
        _ => return Err(truncated()),
    };
    let field = next(len_bytes)?;
    let len = field.iter().rev().fold(0, |len, &byte| len << 8 | u64::from(byte));
    if len > MAX_HEADER_BYTES {
        return Err(invalid(format!("the header claims {len} bytes; the limit is {MAX_HEADER_BYTES}")));
    }
    let text = next(len)?;
    if (field.len() + text.len()) as u64 != len_bytes + len {
        return Err(truncated());
    }
    npy_header::parse(&String::from_utf8_lossy(&text))
}

/// Saves a tensor of any layout as a `.npy` file: little-endian, in C order.
///
/// # Errors
/// For `bf16`, which the format lacks, and I/O errors.
///
/// ```
/// # use tensorheap::tensor::{Tensor, files};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("turned.npy");
/// let turned = Tensor::<f32>::zeros(&[2, 3]).transpose(0, 1)?;
/// files::save_npy(&path, &turned)?;
/// assert_eq!(files::read_npy(&path)?.shape(), [3, 2]);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub fn save_npy<A: Allocator>(path: impl AsRef<Path>, tensor: &AnyTensor<A>) -> Result<()> {
    let dictionary = npy_header::format(tensor.dtype(), tensor.shape())?;
    let before = MAGIC.len() + 4;
    let len = (before + dictionary.len() + 1).next_multiple_of(SIMD_ALIGNMENT) - before;
    let saved = bytes::replace(path.as_ref(), |out| {
        out.write_all(&[MAGIC, &[1, 0], &(len as u16).to_le_bytes()].concat())?;
        writeln!(out, "{dictionary:0$}", len - 1)?;
        bytes::write_elements(out, tensor)
    });
    saved.map_err(|error| error.in_file(path.as_ref()))
}
