//! The driver's memory calls: held to the limit, counted, and undone when they fail half-way.

use std::collections::VecDeque;

use crate::device::Driver;
use crate::{Error, OutOfMemory, Result};

/// Something that the cache has forgotten and the driver still holds.
pub enum Litter<P> {
    Mapping { address: u64 },
    Page { page: P, bytes: usize },
    Addresses { address: u64, bytes: usize },
    Segment { address: u64, bytes: usize },
}

/// Giving back is in two steps: the cache changes its records and [discards](Self::discard), which
/// cannot fail, and then [sweeps](Self::sweep). So a failing driver never leaves records half
/// changed, and nothing is lost: the next sweep goes on where this one stopped.
pub struct Ledger<D: Driver> {
    litter: VecDeque<Litter<D::Page>>,
    pub limit_bytes: Option<usize>,
    capacity: Option<usize>,
    /// Includes the litter.
    pub reserved_bytes: usize,
    pub peak_reserved_bytes: usize,
    pub calls: u64,
}

pub fn exhausted() -> Error {
    OutOfMemory::default().into()
}

impl<D: Driver> Ledger<D> {
    pub fn new(driver: &D, limit_bytes: Option<usize>) -> Self {
        let capacity = driver.capacity_bytes();
        Self {
            litter: VecDeque::new(),
            limit_bytes,
            capacity,
            reserved_bytes: 0,
            peak_reserved_bytes: 0,
            calls: 0,
        }
    }

    /// The most that can be reserved, if known.
    pub fn ceiling(&self) -> Option<usize> {
        self.limit_bytes.into_iter().chain(self.capacity).min()
    }

    pub fn allocate_segment(&mut self, driver: &D, bytes: usize) -> Result<u64> {
        self.make_room(driver, bytes)?;
        self.calls += 1;
        let address = driver.allocate_segment(bytes)?;
        self.charge(bytes);
        Ok(address)
    }

    /// Creates `count` pages, or none.
    pub fn create_pages(&mut self, driver: &D, count: usize, bytes: usize) -> Result<Vec<D::Page>> {
        self.make_room(driver, count * bytes)?;
        let mut pages = Vec::new();
        for _ in 0..count {
            self.calls += 1;
            match driver.create_page() {
                Ok(page) => pages.push(page),
                Err(error) => return self.undo_pages(driver, &pages, bytes, error),
            }
            self.charge(bytes);
        }
        Ok(pages)
    }

    /// Makes `pages` usable from `start` on, or maps none.
    pub fn map(&mut self, driver: &D, start: u64, pages: &[D::Page], bytes: usize) -> Result<()> {
        // A mapping that is still to be swept may lie at these addresses.
        self.sweep(driver)?;
        let address_of = |index: usize| start + (index * bytes) as u64;
        let mut mapped = 0;
        let result = pages.iter().try_for_each(|&page| {
            self.calls += 1;
            driver.map(address_of(mapped), page).map(|()| mapped += 1)
        });
        result.and_then(|()| driver.set_access(start, pages.len() * bytes)).or_else(|error| {
            let mappings = (0..mapped).map(|index| Litter::Mapping { address: address_of(index) });
            self.undo(driver, mappings, error)
        })
    }

    /// Releases pages that came to nothing because of `error`, and returns that.
    pub fn undo_pages<T>(&mut self, driver: &D, pages: &[D::Page], bytes: usize, error: Error) -> Result<T> {
        self.undo(driver, pages.iter().map(|&page| Litter::Page { page, bytes }), error)
    }

    pub fn discard(&mut self, litter: Litter<D::Page>) {
        self.litter.push_back(litter);
    }

    /// Gives the litter to the driver, in order.
    pub fn sweep(&mut self, driver: &D) -> Result<()> {
        while let Some(litter) = self.litter.front() {
            self.calls += u64::from(!matches!(litter, Litter::Addresses { .. }));
            self.reserved_bytes -= match *litter {
                Litter::Mapping { address } => driver.unmap(address).map(|()| 0),
                Litter::Page { page, bytes } => driver.release_page(page).map(|()| bytes),
                Litter::Addresses { address, bytes } => driver.free_addresses(address, bytes).map(|()| 0),
                Litter::Segment { address, bytes } => driver.free_segment(address).map(|()| bytes),
            }?;
            self.litter.pop_front();
        }
        Ok(())
    }

    #[cfg(feature = "_fuzz")]
    pub fn litter_bytes(&self) -> usize {
        let bytes = |litter: &Litter<D::Page>| match *litter {
            Litter::Page { bytes, .. } | Litter::Segment { bytes, .. } => bytes,
            Litter::Mapping { .. } | Litter::Addresses { .. } => 0,
        };
        self.litter.iter().map(bytes).sum()
    }

    fn undo<T>(
        &mut self,
        driver: &D,
        litter: impl Iterator<Item = Litter<D::Page>>,
        error: Error,
    ) -> Result<T> {
        self.litter.extend(litter);
        // The first error is the one to report.
        let _ = self.sweep(driver);
        Err(error)
    }

    fn make_room(&mut self, driver: &D, bytes: usize) -> Result<()> {
        self.sweep(driver)?;
        let room = self.ceiling().unwrap_or(usize::MAX).saturating_sub(self.reserved_bytes);
        if bytes <= room { Ok(()) } else { Err(exhausted()) }
    }

    fn charge(&mut self, bytes: usize) {
        self.reserved_bytes += bytes;
        self.peak_reserved_bytes = self.peak_reserved_bytes.max(self.reserved_bytes);
    }
}
