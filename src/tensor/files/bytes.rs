//! What the formats share: raw elements in and out, and replacing a file.

use crate::tensor::element::with_element;
use crate::tensor::{AnyTensor, DType, Element, Geometry, Storage, View};
use crate::{Error, Result};
use allocator_api2::alloc::Allocator;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

/// The most that saving a strided tensor copies at a time. More makes fewer, larger writes.
const STAGING_BYTES: usize = 1 << 22;

pub(super) const HOST_IS_BIG_ENDIAN: bool = cfg!(target_endian = "big");

pub(super) fn invalid(cause: impl Into<String>) -> Error {
    Error::format(None, cause)
}

/// Opens a file whose length is known, so that its header can be held to it.
pub(super) fn open(path: &Path) -> Result<(File, u64)> {
    if !fs::metadata(path)?.is_file() {
        return Err(invalid("not a regular file"));
    }
    let file = File::open(path)?;
    let len = file.metadata()?.len();
    Ok((file, len))
}

/// Fails unless the file holds exactly the data that its header describes.
pub(super) fn require_data_len(described: u64, present: u64) -> Result<()> {
    if described == present {
        return Ok(());
    }
    let fault = if present < described { "truncated" } else { "longer than its header says" };
    Err(invalid(format!("the file is {fault}: it has {present} bytes of data, not {described}")))
}

/// Fails unless `bytes` are values of `dtype`.
pub(super) fn validate(dtype: DType, bytes: &[u8]) -> Result<()> {
    match (dtype == DType::Bool).then(|| bytes.iter().position(|&byte| byte > 1)).flatten() {
        Some(index) => Err(invalid(format!("bool {index} is the byte {}, not 0 or 1", bytes[index]))),
        None => Ok(()),
    }
}

/// Reads the elements of a contiguous `geometry`.
pub(super) fn read_elements<A: Allocator>(
    mut source: impl Read,
    dtype: DType,
    geometry: Geometry,
    big_endian: bool,
    memory: A,
) -> Result<AnyTensor<A>> {
    let storage = Storage::zeroed(geometry.len() * dtype.size_bytes(), memory, &[])?;
    // SAFETY: new, initialised storage that nobody else can reach.
    let bytes = unsafe { std::slice::from_raw_parts_mut(storage.block().start.as_ptr(), storage.bytes()) };
    source.read_exact(bytes).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => invalid("the file was truncated after it was opened"),
        _ => error.into(),
    })?;
    validate(dtype, bytes)?;
    if big_endian != HOST_IS_BIG_ENDIAN {
        bytes.chunks_exact_mut(dtype.size_bytes()).for_each(<[u8]>::reverse);
    }
    Ok(AnyTensor { storage, geometry, dtype })
}

/// Writes the elements in row-major order, little-endian.
pub(super) fn write_elements<A: Allocator>(out: &mut dyn Write, tensor: &AnyTensor<A>) -> Result<()> {
    with_element!(tensor.dtype(), T => write_view(out, &tensor.downcast_ref::<T>()?.view()))
}

fn write_view<T: Element>(out: &mut dyn Write, view: &View<'_, T>) -> Result<()> {
    if view.is_contiguous() {
        let bytes: &[u8] = bytemuck::cast_slice(view.as_slice()?);
        return Ok(match HOST_IS_BIG_ENDIAN {
            true => bytes
                .chunks(size_of::<T>())
                .flat_map(|one| one.iter().rev())
                .try_for_each(|&byte| out.write_all(&[byte])),
            false => out.write_all(bytes),
        }?);
    }
    let rows = view.shape()[0];
    match STAGING_BYTES / (view.len() / rows * size_of::<T>()) {
        0 => (0..rows).try_for_each(|row| write_view(out, &view.select(0, row)?)),
        staged => view.split(0, staged)?.try_for_each(|piece| write_view(out, &piece.to_tensor()?.view())),
    }
}

/// Puts what `write` writes in the place of `path`, whole or not at all.
pub(super) fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    static SAVES: AtomicU64 = AtomicU64::new(0);

    let write_to = |file: &File| {
        let mut out = BufWriter::new(file);
        write(&mut out)?;
        Ok(out.flush()?)
    };
    let old = fs::metadata(path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        // A pipe or a device must not be renamed over.
        return write_to(&File::create(path)?);
    }
    let target = if old.is_some() { fs::canonicalize(path)? } else { path.to_owned() };
    let (draft, file) = loop {
        let name =
            format!(".tensorheap-{}-{}.tmp", std::process::id(), SAVES.fetch_add(1, Ordering::Relaxed));
        let draft = target.with_file_name(name);
        match File::create_new(&draft) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            file => break (draft, file?),
        }
    };
    let finish = || {
        old.map_or(Ok(()), |old| file.set_permissions(old.permissions()))?;
        write_to(&file)?;
        drop(file);
        Ok(fs::rename(&draft, &target)?)
    };
    finish().inspect_err(|_| _ = fs::remove_file(&draft))
}
