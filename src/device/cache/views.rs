//! Second mappings of handles, kept for as long as they may be of use.
//!
//! A view is a range of addresses in which scattered handles lie side by side. It owns no memory: a
//! block in a view borrows its bytes from the free spans at their homes, and returns them there.
//! So nothing is unmapped when memory moves, and a step that needs the same handles again finds them
//! mapped, by looking up their list.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::ops::Range;

use super::homes::Homes;
use super::streams::{Fence, Streams};
use super::supply::{Litter, Supply, len};
use crate::Result;
use crate::device::Driver;

/// Beyond this many views without blocks, the stalest are unmapped. More lets longer steps settle.
const MAX_IDLE_VIEWS: usize = 512;
/// Likewise once views map this many times the memory that exists. Mappings cost the driver memory.
const MAX_TIMES_MAPPED: usize = 16;
/// Each new view may cost this many stale ones their mappings.
const EVICTIONS: usize = 4;
/// A view reserves this many times its first size, so that a growing tensor mostly maps only its growth.
const HEADROOM: usize = 4;

/// A view's first address.
pub type ViewId = u64;

pub struct Mapping {
    pub home: u64,
    pub addresses: Range<u64>,
}

struct View {
    addresses: Range<u64>,
    /// One for each handle, by address.
    mappings: Vec<Mapping>,
    /// The blocks that lie in it, pending ones too.
    blocks: usize,
    /// For each stream, the work on blocks that lay in it.
    fences: Vec<Fence>,
    /// When it was last left without blocks.
    idle_since: u64,
}

impl View {
    fn homes(&self) -> Vec<u64> {
        self.mappings.iter().map(|mapping| mapping.home).collect()
    }

    fn unused(&self) -> Range<u64> {
        self.mappings.last().map_or(self.addresses.start, |last| last.addresses.end)..self.addresses.end
    }
}

#[derive(Default)]
pub struct Views {
    all: BTreeMap<ViewId, View>,
    /// By the homes of their handles, in order. A view that has lost a handle is not here.
    by_homes: BTreeMap<Vec<u64>, ViewId>,
    /// Those without blocks, the stalest first.
    idle: BTreeSet<(u64, ViewId)>,
    mapped_bytes: usize,
    clock: u64,
}

impl Views {
    /// A view that starts with these handles.
    pub fn find(&self, homes: &[u64]) -> Option<ViewId> {
        let (theirs, &id) = self.by_homes.range::<[u64], _>((Included(homes), Unbounded)).next()?;
        theirs.starts_with(homes).then_some(id)
    }

    /// The views without blocks, the latest first.
    pub fn latest(&self) -> impl Iterator<Item = (ViewId, &[Mapping])> {
        self.idle.iter().rev().map(|(_, id)| (*id, &self.all[id].mappings[..]))
    }

    /// Maps these handles side by side, in a new view or behind a view that has the first ones. Gives the
    /// bytes that it mapped.
    pub fn map<D: Driver>(
        &mut self,
        supply: &mut Supply<D>,
        all: &Homes<D::Handle>,
        homes: &[u64],
    ) -> Result<usize> {
        let handles: Vec<_> = homes.iter().map(|home| all.handles[home]).collect();
        let bytes_from = |first: usize| handles[first..].iter().map(|handle| handle.bytes).sum::<usize>();
        let shorter = self.by_homes.range::<[u64], _>((Unbounded, Excluded(homes))).next_back();
        let (id, known) = match shorter {
            Some((theirs, id))
                if homes.starts_with(theirs) && bytes_from(theirs.len()) <= len(&self.all[id].unused()) =>
            {
                (*id, theirs.len())
            }
            _ => {
                let wanted = bytes_from(0).saturating_mul(HEADROOM);
                (self.add(supply.reserve_addresses(bytes_from(0), wanted, all.page)?), 0)
            }
        };
        let view = self.all.get_mut(&id).expect("it was just found or added");
        supply.map(view.unused().start, &handles[known..])?;
        for (&home, handle) in homes.iter().zip(&handles).skip(known) {
            let start = view.unused().start;
            view.mappings.push(Mapping { home, addresses: start..start + handle.bytes as u64 });
        }
        self.by_homes.remove(&homes[..known]);
        self.by_homes.insert(homes.to_vec(), id);
        self.mapped_bytes += bytes_from(known);
        Ok(bytes_from(known))
    }

    fn add(&mut self, addresses: Range<u64>) -> ViewId {
        let id = addresses.start;
        self.all.insert(
            id,
            View { addresses, mappings: Vec::new(), blocks: 0, fences: Vec::new(), idle_since: 0 },
        );
        self.idle.insert((0, id));
        id
    }

    /// A block now lies in the view.
    pub fn enter(&mut self, id: ViewId) {
        let view = self.all.get_mut(&id).expect("it was just found");
        view.blocks += 1;
        self.idle.remove(&(view.idle_since, id));
    }

    /// A block no longer does. The fence covers all work on it.
    pub fn leave(&mut self, id: ViewId, fence: Fence) {
        let view = self.all.get_mut(&id).expect("a view outlives its blocks");
        match view.fences.iter_mut().find(|known| known.stream == fence.stream) {
            Some(known) => *known = fence.max(*known),
            None => view.fences.push(fence),
        }
        view.blocks -= 1;
        if view.blocks == 0 {
            self.clock += 1;
            view.idle_since = self.clock;
            self.idle.insert((self.clock, id));
        }
    }

    pub fn fences(&self) -> impl Iterator<Item = Fence> {
        self.all.values().flat_map(|view| view.fences.iter().copied())
    }

    /// Unmaps the stalest views beyond the limits. One whose work has not finished is left for a later call.
    pub fn evict<D: Driver>(&mut self, supply: &mut Supply<D>, streams: &mut Streams<D>) -> Result<()> {
        for (_, id) in self.idle.iter().copied().take(EVICTIONS).collect::<Vec<_>>() {
            if self.idle.len() <= MAX_IDLE_VIEWS
                && self.mapped_bytes / MAX_TIMES_MAPPED <= supply.reserved_bytes
            {
                break;
            }
            self.all[&id].fences.iter().try_for_each(|&fence| streams.poll(&supply.driver, fence))?;
            self.trim(id, supply, streams, |_| true);
        }
        supply.sweep()
    }

    /// Discards every view that is idle, and in the others each handle that has lost its home.
    pub fn discard<D: Driver>(
        &mut self,
        supply: &mut Supply<D>,
        streams: &Streams<D>,
        all: &Homes<D::Handle>,
    ) {
        for id in self.all.keys().copied().collect::<Vec<_>>() {
            self.trim(id, supply, streams, |home| all.handles.contains_key(&home));
        }
    }

    /// Discards a view if it has neither blocks nor work, and else the handles in it that are not to `stay`.
    fn trim<D: Driver>(
        &mut self,
        id: ViewId,
        supply: &mut Supply<D>,
        streams: &Streams<D>,
        stay: impl Fn(u64) -> bool,
    ) {
        let view = self.all.get_mut(&id).expect("it was just found");
        let is_done = view.blocks == 0 && view.fences.iter().all(|&fence| streams.has_finished(fence));
        let homes = view.homes();
        for Mapping { addresses, .. } in view.mappings.extract_if(.., |it| is_done || !stay(it.home)) {
            self.mapped_bytes -= len(&addresses);
            supply.litter.push_back(Litter::Mapping(addresses));
        }
        if view.mappings.len() < homes.len() && self.by_homes.get(&homes) == Some(&id) {
            self.by_homes.remove(&homes);
        }
        if is_done {
            supply.litter.push_back(Litter::Addresses(view.addresses.clone()));
            self.idle.remove(&(view.idle_since, id));
            self.all.remove(&id);
        }
    }

    /// Panics unless the records agree with each other, with the homes, and with the views of the `blocks`.
    #[cfg(feature = "_fuzz")]
    pub fn check<H>(&self, all: &Homes<H>, blocks: &[ViewId]) {
        for (id, view) in &self.all {
            assert_eq!(view.blocks, blocks.iter().filter(|&it| it == id).count());
            assert_eq!(view.blocks == 0, self.idle.contains(&(view.idle_since, *id)));
            assert!(view.mappings.iter().all(|it| all.handles[&it.home].bytes == len(&it.addresses)));
        }
        assert!(self.by_homes.iter().all(|(homes, id)| self.all[id].homes() == *homes));
    }
}
