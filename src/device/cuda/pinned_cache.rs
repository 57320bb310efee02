//! A cache of page-locked host memory, which is slow to get and the only kind that copies can overlap with.

use std::collections::{BTreeMap, VecDeque};
use std::ptr::{self, NonNull};

use bytemuck::Pod;
use cudarc::driver::sys;

use super::context::{Context, Event, call, or_exhausted, or_shut_down};
use super::{Cuda, Pinned, bytes_of, library};
use crate::sync::Lock;
use crate::{Error, OutOfMemory, Result};

/// The driver locks whole pages, so smaller blocks would save nothing.
const SMALLEST_BYTES: usize = 4096;
/// More classes waste less of each block (here under a quarter), and reuse blocks less often.
const CLASSES_PER_DOUBLING: usize = 4;
/// A request waits for a copy rather than pin more, once two or more dropped buffers of its size have queued
/// copies and hold this much. More lets the host run further ahead of the device.
const MAX_BUSY_BYTES: usize = 256 << 20;
/// A request asks about this many queued copies. More finds a buffer behind a slower stream's, and takes longer.
const SEARCH: usize = 8;

fn size_class(bytes: usize) -> usize {
    let bytes = bytes.max(SMALLEST_BYTES);
    bytes.next_multiple_of((1 << bytes.ilog2()) / CLASSES_PER_DOUBLING)
}

/// Initialised, page-locked bytes. Dropping it leaks them.
#[derive(Debug)]
pub(super) struct HostBlock {
    pub start: NonNull<u8>,
    pub bytes: usize,
    /// The copy that may still be using it.
    pub busy_until: Option<Event>,
}

// SAFETY: it owns its bytes, as a `Box` does.
unsafe impl Send for HostBlock {}
// SAFETY: likewise.
unsafe impl Sync for HostBlock {}

impl HostBlock {
    pub fn is_idle(&self) -> Result<bool> {
        self.busy_until.as_ref().map_or(Ok(true), Event::is_complete)
    }

    pub fn wait(&mut self) -> Result<()> {
        self.busy_until.as_ref().map_or(Ok(()), Event::wait)?;
        self.busy_until = None;
        Ok(())
    }
}

/// The figures of a device's pinned host memory.
///
/// ```
/// # if !standin_cuda::load() { return Ok(()); }
/// # let cuda = tensorheap::device::cuda::Cuda::new(0)?;
/// drop(cuda.alloc_pinned::<u8>(1 << 20)?);
/// assert_eq!(cuda.pinned_stats().cached_bytes, 1 << 20);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PinnedStats {
    /// Held from the driver.
    pub reserved_bytes: usize,
    /// The part of that whose buffers were dropped.
    pub cached_bytes: usize,
}

#[derive(Default)]
struct Shelves {
    /// By size: those with no copy, and then the longest dropped first.
    free: BTreeMap<usize, VecDeque<HostBlock>>,
    stats: PinnedStats,
}

impl Shelves {
    fn take(&mut self, bytes: usize, index: usize) -> Option<HostBlock> {
        let block = self.free.get_mut(&bytes)?.remove(index)?;
        self.stats.cached_bytes -= bytes;
        Some(block)
    }

    /// An idle block, or else a busy one if it is time to wait.
    fn choose(&mut self, bytes: usize) -> Result<Option<HostBlock>> {
        let Some(shelf) = self.free.get(&bytes) else { return Ok(None) };
        for (index, block) in shelf.iter().enumerate().take(SEARCH) {
            if block.is_idle()? {
                return Ok(self.take(bytes, index));
            }
        }
        let is_far_ahead = shelf.len() >= 2 && shelf.len() * bytes >= MAX_BUSY_BYTES;
        Ok(if is_far_ahead { self.take(bytes, 0) } else { None })
    }

    fn take_any(&mut self) -> Option<HostBlock> {
        self.free.retain(|_, shelf| !shelf.is_empty());
        self.take(*self.free.first_key_value()?.0, 0)
    }
}

/// The lock is never held while waiting, pinning or unpinning.
pub(super) struct PinnedCache {
    shelves: Lock<Shelves>,
    context: Context,
}

impl PinnedCache {
    pub fn new(context: Context) -> Self {
        Self { shelves: Lock::default(), context }
    }

    fn get(&self, requested: usize) -> Result<HostBlock> {
        library::check_process()?;
        let bytes = size_class(requested);
        let Some(mut block) = self.shelves.lock().choose(bytes)? else {
            return self.pin(bytes).or_else(|error| match error {
                Error::OutOfMemory(_) => self.empty().and_then(|()| self.pin(bytes)),
                error => Err(error),
            });
        };
        match block.wait() {
            Ok(()) => Ok(block),
            Err(error) => {
                self.put(block);
                Err(error)
            }
        }
    }

    fn pin(&self, bytes: usize) -> Result<HostBlock> {
        let mut start = ptr::null_mut();
        // SAFETY: `start` is a place for the answer.
        or_exhausted(unsafe {
            call!(self.context, cuMemHostAlloc(&mut start, bytes, sys::CU_MEMHOSTALLOC_PORTABLE))
        })?;
        let start = NonNull::new(start.cast::<u8>()).ok_or_else(OutOfMemory::default)?;
        // SAFETY: these are the bytes just allocated.
        unsafe { start.write_bytes(0, bytes) };
        self.shelves.lock().stats.reserved_bytes += bytes;
        Ok(HostBlock { start, bytes, busy_until: None })
    }

    pub fn put(&self, block: HostBlock) {
        let mut shelves = self.shelves.lock();
        shelves.stats.cached_bytes += block.bytes;
        let shelf = shelves.free.entry(block.bytes).or_default();
        if block.busy_until.is_some() { shelf.push_back(block) } else { shelf.push_front(block) }
    }

    pub fn empty(&self) -> Result<()> {
        loop {
            let Some(mut block) = self.shelves.lock().take_any() else { return Ok(()) };
            let start = block.start.as_ptr().cast();
            // SAFETY: no buffer has the block, and its last copy has finished.
            let unpin = |()| or_shut_down(unsafe { call!(self.context, cuMemFreeHost(start)) });
            if let Err(error) = block.wait().and_then(unpin) {
                self.put(block);
                return Err(error);
            }
            self.shelves.lock().stats.reserved_bytes -= block.bytes;
        }
    }
}

impl Drop for PinnedCache {
    fn drop(&mut self) {
        let _ = self.empty();
    }
}

impl Cuda {
    /// A page-locked host buffer of `len` elements, for [`Stream::upload`](super::Stream::upload) and
    /// [`Stream::download`](super::Stream::download). Its values are stale.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if the driver can pin no more even with the cache emptied, or the driver's error.
    pub fn alloc_pinned<T: Pod>(&self, len: usize) -> Result<Pinned<T>> {
        const { assert!(align_of::<T>() <= 256, "pinned memory is aligned to 256 bytes") };
        let requested = bytes_of::<T>(len)?;
        let block = self.0.pinned.get(requested).map_err(|error| match error {
            Error::OutOfMemory(_) => {
                let PinnedStats { reserved_bytes, cached_bytes } = self.pinned_stats();
                let (live, cached) = (Some(reserved_bytes - cached_bytes), Some(cached_bytes));
                OutOfMemory { requested, live, cached, ..OutOfMemory::default() }.into()
            }
            error => error,
        })?;
        Ok(Pinned::new(block, len, self.clone()))
    }

    /// The figures of this moment, for pinned host memory.
    pub fn pinned_stats(&self) -> PinnedStats {
        self.0.pinned.shelves.lock().stats
    }
}
