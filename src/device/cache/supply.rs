//! The driver's memory calls: held to the limit, counted, and undone when they fail half-way.

use std::collections::VecDeque;
use std::ops::Range;

use crate::device::Driver;
use crate::device::snapshot::History;
use crate::{Error, OutOfMemory, Result};

/// One physical allocation, which is mapped and released whole.
#[derive(Clone, Copy)]
pub struct Handle<H> {
    pub raw: H,
    pub bytes: usize,
}

/// Something that the cache has forgotten and the driver still holds.
pub enum Litter<H> {
    Mapping(Range<u64>),
    Handle(Handle<H>),
    Addresses(Range<u64>),
    Segment(Range<u64>),
}

impl<H> Litter<H> {
    pub fn reserved_bytes(&self) -> usize {
        match self {
            Self::Handle(handle) => handle.bytes,
            Self::Segment(addresses) => len(addresses),
            Self::Mapping(_) | Self::Addresses(_) => 0,
        }
    }
}

/// Giving back is in two steps: the cache changes its records and adds to the litter, which cannot fail,
/// and then [sweeps](Self::sweep). So a failing driver never leaves records half changed, and nothing is
/// lost: the next sweep goes on where this one stopped.
pub struct Supply<D: Driver> {
    pub driver: D,
    pub litter: VecDeque<Litter<D::Handle>>,
    pub history: History,
    pub limit_bytes: Option<usize>,
    capacity: Option<usize>,
    /// Includes the litter.
    pub reserved_bytes: usize,
    pub peak_reserved_bytes: usize,
    pub calls: u64,
}

pub fn len(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize
}

/// Turns running out of memory into `None`.
pub fn unless_exhausted<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::OutOfMemory(_)) => Ok(None),
        other => other.map(Some),
    }
}

impl<D: Driver> Supply<D> {
    pub fn new(driver: D, limit_bytes: Option<usize>, history: History) -> Self {
        Self {
            capacity: driver.capacity_bytes(),
            driver,
            litter: VecDeque::new(),
            history,
            limit_bytes,
            reserved_bytes: 0,
            peak_reserved_bytes: 0,
            calls: 0,
        }
    }

    /// The most that can be reserved, if known.
    pub fn ceiling(&self) -> Option<usize> {
        self.limit_bytes.into_iter().chain(self.capacity).min()
    }

    /// How much more can be reserved, as far as is known.
    pub fn room(&self) -> usize {
        self.ceiling().unwrap_or(usize::MAX).saturating_sub(self.reserved_bytes)
    }

    pub fn allocate_segment(&mut self, bytes: usize) -> Result<u64> {
        self.make_room(bytes)?;
        let address = self.call().allocate_segment(bytes)?;
        self.charge(bytes);
        Ok(address)
    }

    /// Reserves `wanted` bytes of addresses. Some systems have few, so a refusal halves that, down to `needed`.
    pub fn reserve_addresses(&mut self, needed: usize, mut wanted: usize, page: usize) -> Result<Range<u64>> {
        loop {
            let bytes = wanted.max(needed) / page * page;
            match self.call().reserve_addresses(bytes) {
                Err(_) if bytes > needed => wanted = bytes / 2,
                start => return start.map(|start| start..start + bytes as u64),
            }
        }
    }

    /// Creates `bytes` in handles of `each`, the last one smaller, and maps them from `start` on. Or does nothing.
    /// The caller has [made room](Self::make_room).
    pub fn create(&mut self, start: u64, bytes: usize, each: usize) -> Result<Vec<Handle<D::Handle>>> {
        let mut handles = Vec::new();
        let created = (0..bytes).step_by(each).try_for_each(|offset| {
            let bytes = each.min(bytes - offset);
            handles.push(Handle { raw: self.call().create_handle(bytes)?, bytes });
            self.charge(bytes);
            Ok(())
        });
        match created.and_then(|()| self.map(start, &handles)) {
            Ok(()) => Ok(handles),
            Err(error) => self.undo(handles.into_iter().map(Litter::Handle), error),
        }
    }

    /// Makes `handles` usable from `start` on, or maps none.
    pub fn map(&mut self, start: u64, handles: &[Handle<D::Handle>]) -> Result<()> {
        // A mapping that is still to be swept may lie at these addresses.
        self.sweep()?;
        let (mut mappings, mut end) = (Vec::new(), start);
        let mapped = handles.iter().try_for_each(|&Handle { raw, bytes }| {
            self.call().map(end, raw, bytes)?;
            mappings.push(Litter::Mapping(end..end + bytes as u64));
            end += bytes as u64;
            Ok(())
        });
        let opened = mapped.and_then(|()| self.call().set_access(start, len(&(start..end))));
        opened.or_else(|error| self.undo(mappings, error))
    }

    /// Gives the litter to the driver, in order.
    pub fn sweep(&mut self) -> Result<()> {
        while let Some(litter) = self.litter.front() {
            self.calls += 1;
            match litter {
                Litter::Mapping(addresses) => self.driver.unmap(addresses.start, len(addresses)),
                Litter::Handle(handle) => self.driver.release_handle(handle.raw),
                Litter::Addresses(addresses) => self.driver.free_addresses(addresses.start, len(addresses)),
                Litter::Segment(addresses) => self.driver.free_segment(addresses.start),
            }?;
            self.reserved_bytes -= litter.reserved_bytes();
            self.litter.pop_front();
        }
        Ok(())
    }

    /// Fails unless `bytes` more are within the ceiling.
    pub fn make_room(&mut self, bytes: usize) -> Result<()> {
        self.sweep()?;
        if bytes <= self.room() { Ok(()) } else { Err(OutOfMemory::default().into()) }
    }

    fn call(&mut self) -> &D {
        self.calls += 1;
        &self.driver
    }

    fn undo<T>(&mut self, litter: impl IntoIterator<Item = Litter<D::Handle>>, error: Error) -> Result<T> {
        self.litter.extend(litter);
        // The first error is the one to report.
        let _ = self.sweep();
        Err(error)
    }

    fn charge(&mut self, bytes: usize) {
        self.reserved_bytes += bytes;
        self.peak_reserved_bytes = self.peak_reserved_bytes.max(self.reserved_bytes);
    }
}
