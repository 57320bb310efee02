//! safetensors files.

use super::bytes::{self, HOST_IS_BIG_ENDIAN, invalid};
use crate::arena::SIMD_ALIGNMENT;
use crate::sync::{Arc, Mutex, lock};
use crate::tensor::host::HostBlock;
use crate::tensor::{AnyTensor, DType, DefaultMemory, Geometry, Storage};
use crate::{Error, Result};
use allocator_api2::alloc::{Allocator, Layout};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The header's length comes first, in this many bytes.
const PREFIX_BYTES: u64 = 8;
const METADATA_KEY: &str = "__metadata__";

const DTYPES: [(Dtype, DType); 13] = [
    (Dtype::BOOL, DType::Bool),
    (Dtype::U8, DType::U8),
    (Dtype::I8, DType::I8),
    (Dtype::U16, DType::U16),
    (Dtype::I16, DType::I16),
    (Dtype::U32, DType::U32),
    (Dtype::I32, DType::I32),
    (Dtype::U64, DType::U64),
    (Dtype::I64, DType::I64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
];

/// The hidden start of a doc example, which saves a file at `path`.
macro_rules! example {
    ($($line:literal),+) => {
        concat!(
            "\n```\n# use tensorheap::tensor::{DType, Tensor, files::*};\n# let folder = tempfile::tempdir()?;\n",
            "# let path = folder.path().join(\"model.safetensors\");\n",
            "save_safetensors(&path, [(\"bias\", Tensor::full(&[16], 0.5f32))], &[(\"format\", \"pt\")])?;\n",
            $($line, "\n",)+ "# Ok::<(), tensorheap::Error>(())\n```"
        )
    };
}

/// An open safetensors file. Opening reads and checks its header, and none of its data.
///
/// Errors name the file and the cause. A file may hold dtypes that no tensor can, such as 8-bit floats: only
/// asking for those tensors fails.
#[doc = example!(
    "let file = Safetensors::open(&path)?;",
    "assert_eq!(file.get(\"bias\")?.downcast::<f32>()?.sum(), 8.0);"
)]
pub struct Safetensors {
    path: Option<PathBuf>,
    source: Source,
    header: Metadata,
    /// In the order of their data.
    names: Vec<String>,
    data_start: u64,
}

enum Source {
    File(Mutex<File>),
    Memory(Arc<dyn AsRef<[u8]> + Send + Sync>),
    Mapped(Arc<dyn AsRef<[u8]> + Send + Sync>),
}

impl Safetensors {
    /// Opens a file, whose tensors are then copied out as they are asked for.
    ///
    /// # Errors
    /// If the header is malformed, above 100 MB, or disagrees with the file's length; I/O errors.
    #[doc = example!("assert!(!Safetensors::open(&path)?.get(\"bias\")?.can_optimize());")]
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::at(path.as_ref(), |file, len| {
            let header = read_header(&file, len)?;
            Ok(Self::new(Source::File(Mutex::new(file)), header))
        })
    }

    /// Maps a file. Its tensors then point into the mapping, keep it alive, and are read-only.
    ///
    /// They are rarely 64-byte aligned: see [`AnyTensor::optimize`]. One that is not even aligned for its
    /// elements is copied.
    ///
    /// # Safety
    /// Nobody may change or truncate the file while this, or any tensor from it, lives. Saving over it with
    /// [`save_safetensors`] is fine: that makes a new file.
    ///
    /// # Errors
    /// As for [`Self::open`].
    #[doc = example!(
        "// SAFETY: nothing else knows of this file.",
        "let bias = unsafe { Safetensors::map(&path) }?.get(\"bias\")?;",
        "assert_eq!(bias.downcast::<f32>()?.get(&[0]), Some(0.5));"
    )]
    pub unsafe fn map(path: impl AsRef<Path>) -> Result<Self> {
        // SAFETY: the caller's contract.
        Self::at(path.as_ref(), |file, len| {
            Ok(Self::new(
                Source::Mapped(Arc::new(unsafe { memmap2::Mmap::map(&file) }?)),
                read_header(&file, len)?,
            ))
        })
    }

    /// As [`Self::map`], over the content of a file that is already in memory.
    #[doc = example!("assert_eq!(Safetensors::from_bytes(std::fs::read(&path)?)?.names().len(), 1);")]
    pub fn from_bytes(content: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        let bytes = content.as_ref();
        let header = read_header(bytes, bytes.len() as u64)?;
        Ok(Self::new(Source::Memory(Arc::new(content)), header))
    }

    fn at(path: &Path, open: impl FnOnce(File, u64) -> Result<Self>) -> Result<Self> {
        let opened = bytes::open(path).and_then(|(file, len)| open(file, len));
        Ok(Self { path: Some(path.to_owned()), ..opened.map_err(|error| error.in_file(path))? })
    }

    fn new(source: Source, (header, data_start): (Metadata, u64)) -> Self {
        let mut names = header.offset_keys();
        // Empty tensors share an offset, and would otherwise come in hash order.
        names.sort_by_cached_key(|name| (header.info(name).map(|info| info.data_offsets), name.clone()));
        Self { path: None, source, header, names, data_start }
    }

    /// The tensors' names, in the order of their data.
    #[doc = example!("assert!(Safetensors::open(&path)?.names().eq([\"bias\"]));")]
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    /// The file's free-form metadata, by key.
    #[doc = example!("assert_eq!(Safetensors::open(&path)?.metadata()[\"format\"], \"pt\");")]
    pub fn metadata(&self) -> BTreeMap<&str, &str> {
        self.header.metadata().iter().flatten().map(|(key, value)| (&**key, &**value)).collect()
    }

    /// A tensor's shape, from the header. Fails with [`Error::NotFound`].
    #[doc = example!("assert_eq!(Safetensors::open(&path)?.shape(\"bias\")?, [16]);")]
    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.info(name)?.shape)
    }

    /// A tensor's dtype, from the header. Fails with [`Error::NotFound`], or if no tensor can hold it.
    #[doc = example!("assert_eq!(Safetensors::open(&path)?.dtype(\"bias\")?, DType::F32);")]
    pub fn dtype(&self, name: &str) -> Result<DType> {
        let theirs = self.info(name)?.dtype;
        let ours = DTYPES.iter().find(|pair| pair.0 == theirs).map(|pair| pair.1);
        ours.ok_or_else(|| self.blame(name, invalid(format!("dtype {theirs} is not supported"))))
    }

    /// A tensor: with no copy from a mapped file, and otherwise read into aligned storage.
    ///
    /// # Errors
    /// As for [`Self::dtype`]; also for a bool that is neither 0 nor 1, I/O errors, and exhausted memory.
    #[doc = example!("assert!(Safetensors::open(&path)?.get(\"weight\").is_err());")]
    pub fn get(&self, name: &str) -> Result<AnyTensor> {
        let memory = DefaultMemory::default();
        let Source::Mapped(content) = &self.source else { return self.get_in(name, memory) };
        let (dtype, geometry, start) = self.locate(name)?;
        let data = (**content).as_ref().get(start as usize..);
        let data = data.and_then(|data| data.get(..geometry.len() * dtype.size_bytes())).unwrap_or_default();
        if data.is_empty() || HOST_IS_BIG_ENDIAN || !data.as_ptr().addr().is_multiple_of(dtype.size_bytes()) {
            return self.get_in(name, memory);
        }
        bytes::validate(dtype, data).map_err(|error| self.blame(name, error))?;
        let block = HostBlock { start: NonNull::from(data).cast(), layout: Layout::for_value(data) };
        // SAFETY: the bytes are borrowed from the content, which is never moved or borrowed mutably again.
        let storage = unsafe { Storage::lent(block, memory, content.clone()) };
        Ok(AnyTensor { storage, geometry, dtype })
    }

    /// As [`Self::get`], but always a copy, in `memory`.
    #[doc = example!(
        "let scratch = tensorheap::arena::Scratch::new();",
        "assert!(Safetensors::open(&path)?.get_in(\"bias\", &scratch)?.is_unique());"
    )]
    pub fn get_in<A: Allocator>(&self, name: &str, memory: A) -> Result<AnyTensor<A>> {
        let (dtype, geometry, start) = self.locate(name)?;
        let read = match &self.source {
            Source::File(file) => bytes::read_elements(At(file, start), dtype, geometry, false, memory),
            Source::Memory(content) | Source::Mapped(content) => {
                let data = (**content).as_ref().get(start as usize..).unwrap_or_default();
                bytes::read_elements(data, dtype, geometry, false, memory)
            }
        };
        read.map_err(|error| self.blame(name, error))
    }

    fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.header.info(name).ok_or_else(|| Error::NotFound(name.to_owned()))
    }

    /// A tensor's dtype, its geometry, and where in the file it starts.
    fn locate(&self, name: &str) -> Result<(DType, Geometry, u64)> {
        let info = self.info(name)?;
        let geometry = Geometry::contiguous(&info.shape)
            .map_err(|error| self.blame(name, invalid(error.to_string())))?;
        Ok((self.dtype(name)?, geometry, self.data_start + info.data_offsets.0 as u64))
    }

    /// Adds the tensor's name and the file's to an error.
    fn blame(&self, name: &str, mut error: Error) -> Error {
        if let Error::Format { cause, .. } = &mut error {
            *cause = format!("tensor {name:?}: {cause}");
        }
        self.path.iter().fold(error, Error::in_file)
    }
}

/// Reads on from a position in a shared file, holding its lock only for each read.
struct At<'a>(&'a Mutex<File>, u64);

impl Read for At<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let mut file = lock(self.0);
        file.seek(SeekFrom::Start(self.1))?;
        file.read(buffer).inspect(|&count| self.1 += count as u64)
    }
}

/// The checked header of a file of `file_len`, and where its data starts.
fn read_header(mut source: impl Read, file_len: u64) -> Result<(Metadata, u64)> {
    let Some(rest) = file_len.checked_sub(PREFIX_BYTES) else {
        return Err(invalid(format!("the file is truncated: {file_len} bytes cannot hold a header")));
    };
    let mut prefix = [0; PREFIX_BYTES as usize];
    source.read_exact(&mut prefix)?;
    let len = u64::from_le_bytes(prefix);
    if &prefix == b"version " {
        return Err(invalid("this is a Git LFS pointer, not the file: run `git lfs pull`"));
    } else if len > MAX_HEADER_BYTES {
        return Err(invalid(format!(
            "not a safetensors file: its header claims {len} bytes, above the limit of {MAX_HEADER_BYTES}"
        )));
    } else if len > rest {
        return Err(invalid(format!(
            "the file is truncated: its header claims {len} bytes, and {rest} remain"
        )));
    }
    let mut json = vec![0; len as usize];
    source.read_exact(&mut json)?;
    // This also checks that the tensors' sizes match their shapes, and that they tile the data.
    let header: Metadata =
        serde_json::from_slice(&json).map_err(|error| invalid(format!("bad header: {error}")))?;
    bytes::require_data_len(header.data_len() as u64, rest - len)?;
    Ok((header, PREFIX_BYTES + len))
}

impl fmt::Debug for Safetensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Safetensors")
            .field("path", &self.path)
            .field("names", &self.names)
            .finish_non_exhaustive()
    }
}

/// Saves named tensors of any layout, with free-form `metadata`, as a safetensors file.
///
/// The same input gives the same bytes. Tensors whose size is a multiple of 64 bytes are placed so that they
/// are aligned when the file is mapped.
///
/// # Errors
/// If a name is given twice or is `__metadata__`, or the header would exceed 100 MB; I/O errors.
#[doc = example!("assert_eq!(Safetensors::open(&path)?.names().len(), 1);")]
pub fn save_safetensors<A: Allocator>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<AnyTensor<A>>)>,
    metadata: &[(&str, &str)],
) -> Result<()> {
    let given: Vec<_> = tensors.into_iter().collect();
    let mut tensors: Vec<_> = given.iter().map(|(name, tensor)| (name.as_ref(), tensor.as_ref())).collect();
    // The format allows no padding, so the sizes with the most factors of two go first.
    tensors.sort_by_key(|&(name, tensor)| {
        (std::cmp::Reverse((tensor.memory_info().logical_bytes | SIMD_ALIGNMENT).trailing_zeros()), name)
    });
    let header = format_header(&tensors, metadata)?;
    let saved = bytes::replace(path.as_ref(), |out| {
        out.write_all(&(header.len() as u64).to_le_bytes())?;
        out.write_all(&header)?;
        tensors.iter().try_for_each(|(_, tensor)| bytes::write_elements(out, tensor))
    });
    saved.map_err(|error| error.in_file(path.as_ref()))
}

fn format_header<A: Allocator>(
    tensors: &[(&str, &AnyTensor<A>)],
    metadata: &[(&str, &str)],
) -> Result<Vec<u8>> {
    let refuse = |cause: &str| Error::InvalidArgument(format!("cannot save as safetensors: {cause}"));
    let mut entries = serde_json::Map::new();
    if !metadata.is_empty() {
        entries.insert(METADATA_KEY.to_owned(), metadata.iter().copied().collect());
    }
    let mut end = 0usize;
    for &(name, tensor) in tensors {
        let start = end;
        end = start
            .checked_add(tensor.memory_info().logical_bytes)
            .ok_or_else(|| refuse("the sizes overflow"))?;
        let dtype = DTYPES.iter().find(|pair| pair.1 == tensor.dtype()).map(|pair| pair.0);
        let entry =
            serde_json::json!({ "dtype": dtype, "shape": tensor.shape(), "data_offsets": [start, end] });
        if name == METADATA_KEY || entries.insert(name.to_owned(), entry).is_some() {
            return Err(refuse(&format!("the name {name:?} is taken")));
        }
    }
    let mut header = serde_json::Value::Object(entries).to_string().into_bytes();
    let prefix = PREFIX_BYTES as usize;
    header.resize((prefix + header.len()).next_multiple_of(SIMD_ALIGNMENT) - prefix, b' ');
    if header.len() as u64 > MAX_HEADER_BYTES { Err(refuse("the header exceeds 100 MB")) } else { Ok(header) }
}
