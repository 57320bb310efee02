//! Memory from virtual memory calls. Every page has a home: the address where it was first mapped,
//! and where spans describe it for as long as it lives. Homes grow at one frontier for each
//! class, so that a new page for small blocks does not cut off the free end of the large ones.

use std::collections::BTreeMap;
use std::ops::Range;

use super::ledger::Litter;
use super::miss::unless_exhausted;
use super::spans::{Class, SpanId, State};
use super::{Cache, Request};
use crate::Result;
use crate::device::Driver;

/// Addresses for homes are reserved this many pages at a time: 64 GiB with 2 MiB pages. Free spans
/// cannot merge across reservations, and addresses are plentiful.
const HOME_PAGES: usize = 1 << 15;

pub struct Homes<P> {
    /// By home address.
    pub pages: BTreeMap<u64, P>,
    regions: [Region; Class::ALL.len()],
}

/// Where one class's new pages go. Idle pages serve either class, wherever their homes are.
#[derive(Default)]
struct Region {
    reservations: Vec<Range<u64>>,
    /// The [`State::Frontier`] span, and where the unmapped addresses above it end.
    frontier: Option<(SpanId, u64)>,
}

impl<P> Homes<P> {
    pub fn new() -> Self {
        Self { pages: BTreeMap::new(), regions: Default::default() }
    }

    /// The longest run of reserved addresses with no page.
    fn widest_gap(&self, class: Class, page: usize) -> Option<Range<u64>> {
        let gaps = self.regions[class as usize].reservations.iter().flat_map(|reservation| {
            let mut start = reservation.start;
            let ends = self.pages.range(reservation.clone()).map(|(&home, _)| home).chain([reservation.end]);
            ends.map(move |end| std::mem::replace(&mut start, end + page as u64)..end)
        });
        gaps.max_by_key(|gap| gap.end - gap.start)
    }
}

impl<D: Driver> Cache<D> {
    /// The new memory that would serve a request in place, with the free span at the frontier.
    pub(super) fn shortfall(&self, request: Request, page: usize) -> usize {
        let frontier = self.homes.regions[request.class as usize].frontier;
        let last = frontier.and_then(|(frontier, _)| self.spans[frontier].below);
        let free = last.map(|id| &self.spans[id]).filter(|span| {
            (span.state, span.stream, span.class) == (State::Free, request.stream, request.class)
        });
        request.size.saturating_sub(free.map_or(0, |span| span.size)).next_multiple_of(page)
    }

    /// Puts `bytes` of new pages in the request's pool.
    pub(super) fn add_pages(&mut self, request: Request, bytes: usize, page: usize) -> Result<()> {
        let Request { stream, class, .. } = request;
        let pages = self.ledger.create_pages(&self.driver, bytes / page, page)?;
        let mapped = self.frontier_for(request, bytes, page).and_then(|frontier| {
            self.ledger.map(&self.driver, self.spans[frontier].address, &pages, page).map(|()| frontier)
        });
        let frontier = mapped.or_else(|error| self.ledger.undo_pages(&self.driver, &pages, page, error))?;

        let start = self.spans[frontier].address;
        self.homes.pages.extend((start..).step_by(page).zip(pages));
        self.history.note("segment_map", start, bytes, stream.index());
        let id = self.spans.add(start, bytes, stream, class);
        self.spans.link(self.spans[frontier].below, Some(id));
        self.spans.link(Some(id), Some(frontier));
        self.spans[frontier].address += bytes as u64;
        self.spans.release(id, self.spans[id].fence());
        Ok(())
    }

    /// The frontier, moved to a gap or a new reservation if it has no room for `bytes`.
    fn frontier_for(&mut self, request: Request, bytes: usize, page: usize) -> Result<SpanId> {
        let Request { stream, class, .. } = request;
        let has_room = |room: &Range<u64>| room.end - room.start >= bytes as u64;
        if let Some((id, end)) = self.homes.regions[class as usize].frontier
            && has_room(&(self.spans[id].address..end))
        {
            return Ok(id);
        }
        let room = match self.homes.widest_gap(class, page).filter(has_room) {
            Some(gap) => gap,
            None => {
                let reservation = self.reserve_addresses(bytes, HOME_PAGES.saturating_mul(page))?;
                self.homes.regions[class as usize].reservations.push(reservation.clone());
                reservation
            }
        };
        let id = self.spans.add(room.start, 0, stream, class);
        self.spans[id].state = State::Frontier;
        if let Some((old, _)) = self.homes.regions[class as usize].frontier.replace((id, room.end)) {
            self.spans.remove(old);
        }
        Ok(id)
    }

    /// Reserves `wanted` bytes of addresses if the driver has them, and at least `needed`.
    pub(super) fn reserve_addresses(&self, needed: usize, wanted: usize) -> Result<Range<u64>> {
        let reserve = |bytes| self.driver.reserve_addresses(bytes).map(|start| start..start + bytes as u64);
        unless_exhausted(reserve(wanted.max(needed)))?.map_or_else(|| reserve(needed), Ok)
    }

    /// Serves a small request from a page that it takes out of the stream's large pool.
    pub(super) fn take_small_page(&mut self, request: Request, page: usize) -> Option<SpanId> {
        let mut spans = self.spans.fits(request.stream, Class::Large, page);
        let id = spans.find(|&id| !self.spans.pages_in(id, page).is_empty())?;
        drop(spans);
        let id = self.spans.carve(id, self.spans.pages_in(id, page).start, page);
        self.spans[id].class = Class::Small;
        let id = self.spans.release(id, self.spans[id].fence());
        Some(self.spans.carve_low(id, request.size))
    }

    /// Returns the stream's wholly free small pages to its large pool, and says whether it had any.
    pub(super) fn reclaim_small_pages(&mut self, request: Request) -> bool {
        let Some(page) = self.page else { return false };
        let mut reclaimed = false;
        for id in self.spans.fits(request.stream, Class::Small, page).collect::<Vec<_>>() {
            if let Some(id) = self.take_pages_in(id, page) {
                self.spans[id].class = Class::Large;
                self.spans.release(id, self.spans[id].fence());
                reclaimed = true;
            }
        }
        reclaimed
    }

    fn take_pages_in(&mut self, id: SpanId, page: usize) -> Option<SpanId> {
        let Range { start, end } = self.spans.pages_in(id, page);
        (start < end).then(|| self.spans.carve(id, start, (end - start) as usize))
    }

    /// Discards the pages that are wholly free, with their mappings in views, and the addresses that
    /// this leaves empty. No work may be left on free spans.
    pub(super) fn discard_pages(&mut self, page: usize) {
        let free: Vec<_> = self.spans.ids().filter(|&id| self.spans[id].state == State::Free).collect();
        let mut idle = Vec::new();
        for id in free {
            let Some(id) = self.take_pages_in(id, page) else { continue };
            let span = &self.spans[id];
            self.history.note("segment_unmap", span.address, span.size, span.stream.index());
            let homes = (span.address..span.end()).step_by(page);
            idle.extend(homes.filter_map(|home| self.homes.pages.remove_entry(&home)));
            self.spans.remove(id);
        }
        self.views.discard_unused(&mut self.ledger, page, |home| self.homes.pages.contains_key(&home));
        for (address, handle) in idle {
            self.ledger.discard(Litter::Mapping { address });
            self.ledger.discard(Litter::Page { page: handle, bytes: page });
        }
        let Homes { pages, regions } = &mut self.homes;
        for Region { reservations, frontier } in regions {
            if let Some((id, _)) = frontier.take_if(|(id, _)| self.spans[*id].below.is_none()) {
                self.spans.remove(id);
            }
            let is_empty = |addresses: &mut Range<u64>| pages.range(addresses.clone()).next().is_none();
            for Range { start, end } in reservations.extract_if(.., is_empty) {
                self.ledger.discard(Litter::Addresses { address: start, bytes: (end - start) as usize });
            }
        }
    }
}
