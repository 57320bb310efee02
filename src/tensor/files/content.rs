//! A file's bytes, on a disk or in memory, for any number of threads to read at once.

use super::invalid;
use crate::sync::Arc;
use crate::{Error, Result};
use memmap2::Mmap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};

pub(super) struct Content {
    pub(super) path: Option<PathBuf>,
    /// As it was on opening: every header is held to this.
    pub(super) len: u64,
    pub(super) bytes: Bytes,
}

pub(super) enum Bytes {
    /// Only ever read at a position: threads and forked children share its cursor.
    File(File),
    Mapped(Arc<Mmap>),
    Memory(Box<dyn AsRef<[u8]> + Send + Sync>),
}

impl Content {
    pub(super) fn open(path: &Path) -> Result<Self> {
        Self::at(path, |file| Ok(Bytes::File(file)))
    }

    /// # Safety
    /// Nobody changes the file while the mapping lives.
    pub(super) unsafe fn map(path: &Path) -> Result<Self> {
        // SAFETY: the caller's contract.
        Self::at(path, |file| Ok(Bytes::Mapped(Arc::new(unsafe { Mmap::map(&file) }?))))
    }

    fn at(path: &Path, bytes: impl FnOnce(File) -> Result<Bytes>) -> Result<Self> {
        // Asked first, because opening a pipe would wait.
        if !fs::metadata(path)?.is_file() {
            return Err(invalid("not a regular file"));
        }
        let file = File::open(path)?;
        Ok(Self { path: Some(path.to_owned()), len: file.metadata()?.len(), bytes: bytes(file)? })
    }

    pub(super) fn in_memory(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self { path: None, len: bytes.as_ref().len() as u64, bytes: Bytes::Memory(Box::new(bytes)) }
    }

    /// Adds the file's name to an error.
    pub(super) fn blame(&self, error: Error) -> Error {
        self.path.iter().fold(error, Error::in_file)
    }

    /// The `len` bytes at `position`, if they are in memory.
    pub(super) fn slice(&self, position: u64, len: usize) -> Option<&[u8]> {
        let bytes = match &self.bytes {
            Bytes::File(_) => return None,
            Bytes::Mapped(mapping) => mapping,
            Bytes::Memory(bytes) => (**bytes).as_ref(),
        };
        bytes.get(usize::try_from(position).ok()?..)?.get(..len)
    }

    /// Writes all of `buffer`, which need not be zeroed first: that would be a second pass over a tensor.
    pub(super) fn fill(&self, mut position: u64, mut buffer: &mut [MaybeUninit<u8>]) -> io::Result<()> {
        let Bytes::File(file) = &self.bytes else {
            buffer.write_copy_of_slice(self.slice(position, buffer.len()).ok_or(ErrorKind::UnexpectedEof)?);
            return Ok(());
        };
        while !buffer.is_empty() {
            let count = read_at(file, position, buffer)?;
            if count == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            (position, buffer) = (position + count as u64, &mut buffer[count..]);
        }
        Ok(())
    }

    pub(super) fn reader(&self, position: u64) -> Reader<'_> {
        Reader { content: self, position }
    }
}

#[cfg(unix)]
fn read_at(file: &File, position: u64, buffer: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
    use rustix::io::{pread, retry_on_intr};
    Ok(retry_on_intr(|| pread(file, &mut *buffer, position).map(|(read, _)| read.len()))?)
}

#[cfg(windows)]
fn read_at(file: &File, position: u64, buffer: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
    std::os::windows::fs::FileExt::seek_read(file, zeroed(buffer), position)
}

pub(super) fn zeroed(buffer: &mut [MaybeUninit<u8>]) -> &mut [u8] {
    buffer.fill(MaybeUninit::new(0));
    // SAFETY: just written.
    unsafe { buffer.assume_init_mut() }
}

/// The next `len` bytes, or as many as there are.
pub(super) fn read_up_to(source: impl Read, len: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len as usize)?;
    source.take(len).read_to_end(&mut bytes).map(|_| bytes)
}

/// A position of one's own in shared content.
pub(super) struct Reader<'a> {
    content: &'a Content,
    position: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.content.len.saturating_sub(self.position).min(buffer.len() as u64) as usize;
        // SAFETY: `fill` writes only initialised bytes.
        let buffer = unsafe { &mut *(&raw mut buffer[..count] as *mut [MaybeUninit<u8>]) };
        self.content.fill(self.position.min(self.content.len), buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Reader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
            SeekFrom::End(distance) => self.content.len.checked_add_signed(distance),
        };
        self.position = position.ok_or(ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
