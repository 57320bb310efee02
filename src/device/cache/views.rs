//! Second mappings of pages, kept for as long as they may be of use.
//!
//! A view is a range of addresses in which scattered pages lie side by side. It owns no memory: a
//! block in a view borrows its bytes from the free spans at their homes, and returns them there.
//! So nothing is unmapped when pages move, and a step that needs the same pages again finds them
//! mapped.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::ledger::{Ledger, Litter};
use super::spans::SpanId;
use super::streams::Fence;
use crate::device::Driver;

/// Views are searched in the order of their making, so a new one never changes an old choice.
pub type ViewId = u64;

/// Pages that are neighbours both in a view and at home.
#[derive(Clone, Copy)]
pub struct Extent {
    pub address: u64,
    pub home: u64,
    pub size: u64,
    /// How far below in the view these pages appear already, or `u64::MAX`. No block may reach both.
    pub period: u64,
}

/// A view only ever grows at its end, and may come to hold a page more than once.
pub struct View {
    pub addresses: Range<u64>,
    /// The home of each page from the first address on, or `None` where it was unmapped.
    slots: Vec<Option<u64>>,
    /// The slots again, in runs.
    extents: Vec<Extent>,
    /// The size of the blocks that lie in it, pending ones too.
    pub block_bytes: usize,
    /// For each stream, the work on blocks that lay in it.
    pub fences: Vec<Fence>,
    /// The number of allocations before its latest use.
    pub last_use: u64,
}

impl View {
    pub fn extents(&self) -> &[Extent] {
        &self.extents
    }

    #[cfg(feature = "_fuzz")]
    pub fn homes(&self) -> impl Iterator<Item = u64> {
        self.slots.iter().flatten().copied()
    }

    /// Where its next page would go.
    pub fn end(&self, page: usize) -> u64 {
        self.addresses.start + (self.slots.len() * page) as u64
    }

    /// No more than this can be free in it.
    pub fn room(&self, page: usize) -> usize {
        self.slots.len() * page - self.block_bytes
    }

    pub fn extend(&mut self, homes: &[u64], page: usize) {
        self.slots.extend(homes.iter().copied().map(Some));
        self.index(page);
    }

    pub fn note_free(&mut self, size: usize, fence: Fence) {
        self.block_bytes -= size;
        match self.fences.iter_mut().find(|known| known.stream == fence.stream) {
            Some(known) => *known = fence.max(*known),
            None => self.fences.push(fence),
        }
    }

    fn discard_mappings<D: Driver>(
        &mut self,
        ledger: &mut Ledger<D>,
        page: usize,
        keep: impl Fn(u64) -> bool,
    ) {
        for (slot, address) in self.slots.iter_mut().zip(self.addresses.clone().step_by(page)) {
            if slot.take_if(|home| !keep(*home)).is_some() {
                ledger.discard(Litter::Mapping { address });
            }
        }
        self.index(page);
    }

    fn index(&mut self, page: usize) {
        self.extents.clear();
        let mut seen = HashMap::new();
        for (slot, address) in self.slots.iter().zip(self.addresses.clone().step_by(page)) {
            let Some(home) = *slot else { continue };
            let period = seen.insert(home, address).map_or(u64::MAX, |earlier| address - earlier);
            match self.extents.last_mut() {
                Some(last)
                    if (last.address + last.size, last.home + last.size, last.period)
                        == (address, home, period) =>
                {
                    last.size += page as u64;
                }
                _ => self.extents.push(Extent { address, home, size: page as u64, period }),
            }
        }
    }
}

/// What a stitched block is made of.
pub struct Loan {
    pub view: ViewId,
    pub pieces: Vec<SpanId>,
}

#[derive(Default)]
pub struct Views {
    pub all: BTreeMap<ViewId, View>,
    /// By stitched block.
    pub loans: BTreeMap<SpanId, Loan>,
    made: ViewId,
}

impl Views {
    pub fn add(&mut self, addresses: Range<u64>, now: u64) -> ViewId {
        self.made += 1;
        let view = View {
            addresses,
            slots: Vec::new(),
            extents: Vec::new(),
            block_bytes: 0,
            fences: Vec::new(),
            last_use: now,
        };
        self.all.insert(self.made, view);
        self.made
    }

    pub fn get(&mut self, id: ViewId) -> &mut View {
        self.all.get_mut(&id).expect("a view outlives its blocks")
    }

    pub fn mapped_pages(&self) -> usize {
        self.all.values().map(|view| view.slots.len()).sum()
    }

    /// Discards a view that holds no block, and whose work has finished.
    pub fn discard<D: Driver>(&mut self, id: ViewId, ledger: &mut Ledger<D>, page: usize) {
        let Some(mut view) = self.all.remove(&id) else { return };
        view.discard_mappings(ledger, page, |_| false);
        let Range { start, end } = view.addresses;
        ledger.discard(Litter::Addresses { address: start, bytes: (end - start) as usize });
    }

    /// Discards the views that hold no block, and in the others each page that no longer `exists`.
    /// The work on them must have finished.
    pub fn discard_unused<D: Driver>(
        &mut self,
        ledger: &mut Ledger<D>,
        page: usize,
        exists: impl Fn(u64) -> bool,
    ) {
        for id in self.all.keys().copied().collect::<Vec<_>>() {
            match self.get(id) {
                view if view.block_bytes > 0 => view.discard_mappings(ledger, page, &exists),
                _ => self.discard(id, ledger, page),
            }
        }
    }
}
