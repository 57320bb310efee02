//! NumPy's `.npz` archives: `.npy` files in a zip.

use super::content::{Content, read_up_to};
use super::elements::{self, Array, Source};
use super::format::TORCH_SAVE;
use super::listing::{Arrays, Place};
use super::{invalid, npy};
use crate::tensor::AnyTensor;
use crate::{Error, Result};
use allocator_api2::alloc::Allocator;
use std::io::{self, BufReader, ErrorKind, Read};
use std::sync::Arc;
use zip::ZipArchive;
use zip::read::{ZipArchiveMetadata, ZipReadOptions};
use zip::result::ZipError;

/// The most that deflate can make of a byte. An array of zeros comes close, so less would refuse real files.
const MAX_EXPANSION: u64 = 1032;

/// An array in an archive. It is never lent from a mapping, since its checksum would go unchecked.
pub(super) struct Member {
    directory: Arc<ZipArchiveMetadata>,
    index: usize,
    header_bytes: u64,
}

/// The members that are arrays.
pub(super) fn list(content: &Content) -> Result<Arrays> {
    let directory = ZipArchive::new(BufReader::new(content.reader(0))).map_err(refused)?.metadata();
    let (mut arrays, mut unclaimed) = (Arrays::new(), content.len);
    for index in 0..directory.len() {
        let entry = directory.entry(index).map_err(refused)?;
        let name = entry.name().map_err(refused)?;
        if name.ends_with("/data.pkl") {
            return Err(invalid(TORCH_SAVE));
        }
        // With this, the limit on each member is one on the whole archive.
        let rest = unclaimed.checked_sub(entry.compressed_size());
        unclaimed = rest.ok_or_else(|| invalid("the zip archive's members claim more bytes than it has"))?;
        if entry.size() > entry.compressed_size().saturating_mul(MAX_EXPANSION) {
            let claim = format!(
                "{name:?} claims to expand from {} to {} bytes",
                entry.compressed_size(),
                entry.size()
            );
            return Err(invalid(format!("{claim}; the limit is {MAX_EXPANSION} times")));
        }
        if let Some(stored) = look_into(content, &directory, index).transpose() {
            arrays.push((name.strip_suffix(".npy").unwrap_or(&name).to_owned(), stored));
        }
    }
    if arrays.is_empty() && !directory.is_empty() {
        return Err(invalid("this is a zip archive, but no .npz: none of its members is a .npy file"));
    }
    Ok(arrays)
}

/// Reads a member's header, unless it is some other file that was packed along.
fn look_into(
    content: &Content,
    directory: &Arc<ZipArchiveMetadata>,
    index: usize,
) -> Result<Option<(Array, Place)>> {
    let mut reader = content.reader(0);
    let mut file = expand(directory, index, &mut reader)?;
    let (len, name) = (file.size(), file.name_raw());
    let named_as_array = name.ends_with(b".npy") && !name.starts_with(b"__MACOSX/");
    let start = read_up_to(&mut file, npy::MAGIC.len() as u64).map_err(damaged)?;
    if start != npy::MAGIC && !named_as_array {
        return Ok(None);
    }
    let (array, header_bytes) = npy::read_header(start.chain(file), len).map_err(damaged)?;
    Ok(Some((array, Place::Member(Member { directory: directory.clone(), index, header_bytes }))))
}

impl Member {
    pub(super) fn read<A: Allocator>(
        &self,
        content: &Content,
        array: &Array,
        memory: A,
    ) -> Result<AnyTensor<A>> {
        let mut reader = content.reader(0);
        let mut file = expand(&self.directory, self.index, &mut reader)?;
        read_up_to(&mut file, self.header_bytes).map_err(damaged)?;
        let tensor = elements::read(Source::Stream(&mut file), array, memory).map_err(damaged)?;
        // The checksum is compared at the end.
        io::copy(&mut file, &mut io::sink()).map_err(damaged)?;
        Ok(tensor)
    }
}

fn expand<'a, R: Read + io::Seek>(
    directory: &'a ZipArchiveMetadata,
    index: usize,
    reader: &'a mut R,
) -> Result<zip::read::ZipFile<'a, R>> {
    directory.entry(index).and_then(|entry| entry.with_reader(reader, ZipReadOptions::new())).map_err(refused)
}

/// The zip crate reports much that is wrong with an archive as I/O errors. Only the system's really are.
fn damaged(error: impl Into<Error>) -> Error {
    match error.into() {
        Error::Io { source, .. } if source.raw_os_error().is_none() => match source.kind() {
            ErrorKind::Unsupported => {
                invalid(format!("{source}: an .npz is stored or deflated, with no password"))
            }
            _ => invalid(format!("the zip archive is truncated or damaged: {source}")),
        },
        error => error,
    }
}

fn refused(error: ZipError) -> Error {
    match error {
        ZipError::Io(error) => damaged(error),
        error => damaged(io::Error::from(error)),
    }
}
