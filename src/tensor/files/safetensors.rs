//! safetensors files.

use super::content::{Content, read_up_to};
use super::elements::{self, Array};
use super::listing::{Arrays, Place};
use super::{draft, invalid, wrong_length};
use crate::arena::SIMD_ALIGNMENT;
use crate::tensor::{AnyTensor, DType};
use crate::{Error, Result};
use allocator_api2::alloc::Allocator;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

/// The format's own limit.
pub(super) const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The header's length comes first, in this many bytes.
const PREFIX_BYTES: u64 = 8;
const METADATA_KEY: &str = "__metadata__";

const DTYPES: [(Dtype, DType); 22] = [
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
    (Dtype::F8_E4M3, DType::F8E4M3),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::F8_E4M3FNUZ, DType::F8E4M3Fnuz),
    (Dtype::F8_E5M2FNUZ, DType::F8E5M2Fnuz),
    (Dtype::F8_E8M0, DType::F8E8M0),
    (Dtype::C64, DType::C64),
    (Dtype::F4, DType::F4),
    (Dtype::F6_E2M3, DType::F6E2M3),
    (Dtype::F6_E3M2, DType::F6E3M2),
];

/// The tensors and the metadata. The safetensors crate's own parser is slower, and names no entry that it refuses.
pub(super) fn list(content: &Content) -> Result<(Arrays, BTreeMap<String, String>)> {
    let json = read_header(content)?;
    let data_start = PREFIX_BYTES + json.len() as u64;
    let mut entries: BTreeMap<String, &RawValue> =
        serde_json::from_slice(&json).map_err(|error| invalid(format!("bad header: {error}")))?;
    let metadata = entries.remove(METADATA_KEY).map_or(Ok(BTreeMap::new()), parse_metadata)?;
    let mut tensors = Vec::with_capacity(entries.len());
    for (name, entry) in entries {
        let info: TensorInfo = serde_json::from_str(entry.get())
            .map_err(|error| invalid(format!("tensor {name:?}: {error}")))?;
        tensors.push((name, info));
    }
    tensors.sort_by_key(|(_, info)| info.data_offsets);

    let (mut arrays, mut covered) = (Arrays::with_capacity(tensors.len()), 0);
    for (name, info) in tensors {
        covered = end_of(&info, covered).map_err(|cause| invalid(format!("tensor {name:?}: {cause}")))?;
        let place = Place::At(data_start.saturating_add(info.data_offsets.0 as u64));
        let stored = match DTYPES.iter().find(|pair| pair.0 == info.dtype) {
            Some(&(_, dtype)) => {
                Ok((Array { dtype, shape: info.shape, big_endian: false, fortran_order: false }, place))
            }
            None => Err(invalid(format!("dtype {} is not supported", info.dtype))),
        };
        arrays.push((name, stored));
    }
    match (covered as u64, content.len - data_start) {
        (described, present) if described != present => Err(wrong_length(described, present)),
        _ => Ok((arrays, metadata)),
    }
}

fn read_header(content: &Content) -> Result<Vec<u8>> {
    let (mut source, mut prefix) = (content.reader(0), [0; PREFIX_BYTES as usize]);
    source.read_exact(&mut prefix)?;
    match (u64::from_le_bytes(prefix), content.len - PREFIX_BYTES) {
        (len, _) if len > MAX_HEADER_BYTES => {
            Err(invalid(format!("the header claims {len} bytes; the limit is {MAX_HEADER_BYTES}")))
        }
        (len, rest) if len > rest => {
            Err(invalid(format!("the file is truncated: its header claims {len} bytes, and {rest} remain")))
        }
        (len, _) => Ok(read_up_to(source, len)?),
    }
}

fn parse_metadata(entry: &RawValue) -> Result<BTreeMap<String, String>> {
    let values: Option<Map<_, _>> =
        serde_json::from_str(entry.get()).map_err(|error| invalid(format!("bad metadata: {error}")))?;
    let text = |(key, value)| match value {
        Value::String(text) => Ok((key, text)),
        _ => Err(invalid(format!("the metadata {key:?} is {:.40}, but must be a string", value.to_string()))),
    };
    values.into_iter().flatten().map(text).collect()
}

/// Where a tensor ends, if it has the size of its shape and starts where the one before it ended.
fn end_of(info: &TensorInfo, previous_end: usize) -> Result<usize, String> {
    let TensorInfo { dtype, shape, data_offsets: (start, end) } = info;
    let len = shape.iter().try_fold(1usize, |len, &axis| len.checked_mul(axis));
    match len.map(|len| len as u128 * dtype.bitsize() as u128) {
        None => Err(format!("shape {shape:?} overflows")),
        _ if *start != previous_end => {
            Err(format!("it starts at {start}, but the data before it ends at {previous_end}"))
        }
        Some(bits) if 8 * *start as u128 + bits == 8 * *end as u128 => Ok(*end),
        _ => Err(format!("shape {shape:?} of {dtype} does not fill the bytes {start}..{end}")),
    }
}

/// Saves named tensors of any layout, with free-form `metadata`, as a safetensors file.
///
/// The same input gives the same bytes. Tensors whose size is a multiple of 64 bytes are placed so that they
/// are aligned when the file is mapped.
///
/// # Errors
/// If a name is given twice or is `__metadata__`, or the header would exceed 100 MB; I/O errors.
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
    let saved = draft::replace(path.as_ref(), |out| {
        out.write_all(&(header.len() as u64).to_le_bytes())?;
        out.write_all(&header)?;
        tensors.iter().try_for_each(|(_, tensor)| elements::write(out, tensor))
    });
    saved.map_err(|error| error.in_file(path.as_ref()))
}

fn format_header<A: Allocator>(
    tensors: &[(&str, &AnyTensor<A>)],
    metadata: &[(&str, &str)],
) -> Result<Vec<u8>> {
    let refuse = |cause: &str| Error::InvalidArgument(format!("cannot save as safetensors: {cause}"));
    let mut entries = Map::new();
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
    let mut header = Value::Object(entries).to_string().into_bytes();
    let prefix = PREFIX_BYTES as usize;
    header.resize((prefix + header.len()).next_multiple_of(SIMD_ALIGNMENT) - prefix, b' ');
    if header.len() as u64 > MAX_HEADER_BYTES { Err(refuse("the header exceeds 100 MB")) } else { Ok(header) }
}
