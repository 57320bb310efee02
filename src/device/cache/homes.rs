//! Memory from virtual memory calls. Every handle has a home: the addresses where it was first mapped,
//! and where spans describe it for as long as it lives. Homes grow at one frontier.

use std::collections::BTreeMap;
use std::ops::Range;

use super::spans::{Class, Request, SpanId, Spans, State};
use super::supply::{Handle, Litter, Supply, len};
use crate::Result;
use crate::device::Driver;

/// The driver's time follows the number of handles. But larger ones overshoot a job's peak by more, and leave more
/// free memory beside live blocks, where it can neither move nor be given back. So a handle is the geometric
/// mean of the job and this...
const HANDLE_SCALE: usize = 64 << 10;
/// ...but no more than this fraction of a small job...
const HANDLES_PER_JOB: usize = 64;
/// ...and no more than this, which it reaches at about 6 GiB.
const MAX_HANDLE: usize = 20 << 20;
/// A block so large that it would need more handles than this gets larger ones...
const HANDLES_PER_BLOCK: usize = 128;
/// ...up to this.
const MAX_HUGE_HANDLE: usize = 64 << 20;
/// Under a limit, holes between live blocks turn into refusals. So no handle is more than this fraction of the
/// limit or the device, not even a huge block's, which small blocks inherit.
const HANDLES_PER_CEILING: usize = 1024;
/// Addresses are reserved this many pages at a time: 64 GiB with 2 MiB pages. Free spans cannot merge
/// across reservations, and addresses are mostly plentiful.
const RESERVATION_PAGES: usize = 1 << 15;

pub struct Homes<H> {
    pub page: usize,
    /// By home address.
    pub handles: BTreeMap<u64, Handle<H>>,
    reservations: Vec<Range<u64>>,
    /// The [`State::Frontier`] span, and where the unmapped addresses above it end.
    frontier: Option<(SpanId, u64)>,
}

impl<H: Copy> Homes<H> {
    pub fn new(page: usize) -> Self {
        Self { page, handles: BTreeMap::new(), reservations: Vec::new(), frontier: None }
    }

    /// The size of new handles for a request, once the job has grown by `growth`.
    pub fn handle_bytes<D: Driver>(&self, supply: &Supply<D>, growth: usize, request: Request) -> usize {
        let job_bytes = supply.reserved_bytes + growth;
        let for_job = (job_bytes / HANDLE_SCALE).isqrt() * HANDLE_SCALE;
        let for_job = for_job.min(job_bytes / HANDLES_PER_JOB).min(MAX_HANDLE);
        let for_block = (request.size / HANDLES_PER_BLOCK).min(MAX_HUGE_HANDLE);
        let most = supply.ceiling().map_or(usize::MAX, |ceiling| ceiling / HANDLES_PER_CEILING);
        (for_job.max(for_block).min(most) / self.page).max(1) * self.page
    }

    /// The home of the handle that has this address.
    pub fn around(&self, address: u64) -> Range<u64> {
        let (&home, handle) = self.handles.range(..=address).next_back().expect("spans lie in handles");
        home..home + handle.bytes as u64
    }

    /// Where the handles start that a range of homes touches.
    pub fn under(&self, homes: Range<u64>) -> impl Iterator<Item = u64> {
        self.handles.range(self.around(homes.start).start..homes.end).map(|(&home, _)| home)
    }

    /// The whole handles in a range of homes. It ends before it starts if the range is inside one handle.
    pub fn whole_handles(&self, homes: Range<u64>) -> Range<u64> {
        let first = self.around(homes.start);
        let last = if homes.end <= first.end { first.clone() } else { self.around(homes.end - 1) };
        let start = if first.start == homes.start { first.start } else { first.end };
        start..if last.end == homes.end { last.end } else { last.start }
    }

    /// The new memory that would serve a request in place. The free span at the frontier counts, if the rest
    /// finds addresses above it.
    pub fn shortfall(&self, spans: &Spans, request: Request) -> usize {
        let last = self.frontier.and_then(|(frontier, _)| spans[frontier].below).map(|id| &spans[id]);
        let free =
            last.filter(|it| (it.state, it.stream, it.class) == (State::Free, request.stream, Class::Large));
        let size = if request.class == Class::Small { self.page } else { request.size };
        let rest = size.saturating_sub(free.map_or(0, |span| span.size));
        if rest <= self.addresses_left(spans) { rest } else { size }.next_multiple_of(self.page)
    }

    /// How far the frontier can advance.
    fn addresses_left(&self, spans: &Spans) -> usize {
        self.frontier.map_or(0, |(id, end)| len(&(spans[id].address..end)))
    }

    /// Gives the request's stream the bytes that it is `lacking`, or its shortfall if that is less. As far as
    /// `room` allows, it gets a whole handle.
    pub fn grow<D: Driver<Handle = H>>(
        &mut self,
        spans: &mut Spans,
        supply: &mut Supply<D>,
        request: Request,
        lacking: usize,
        room: usize,
    ) -> Result<()> {
        let needed = lacking.min(self.shortfall(spans, request)).max(1).next_multiple_of(self.page);
        supply.make_room(needed)?;
        let each = self.handle_bytes(supply, needed, request);
        // Rounding up must not move the frontier away from the span that is to grow.
        let left = self.addresses_left(spans);
        let room = if needed <= left { room.min(left) } else { room };
        let bytes = needed.max(each.min(room).min(supply.room()) / self.page * self.page);
        let frontier = self.frontier_for(spans, supply, request, bytes)?;
        let start = spans[frontier].address;
        self.handles.extend((start..).step_by(each).zip(supply.create(start, bytes, each)?));
        supply.history.note_segment("segment_map", start, bytes);

        let id = spans.add(start, bytes, request.stream, Class::Large);
        spans.link(spans[frontier].below, Some(id));
        spans.link(Some(id), Some(frontier));
        spans[frontier].address += bytes as u64;
        spans.release(id, spans[id].fence());
        Ok(())
    }

    /// The frontier, moved to a gap or a new reservation if it has no room for `bytes`.
    fn frontier_for<D: Driver>(
        &mut self,
        spans: &mut Spans,
        supply: &mut Supply<D>,
        request: Request,
        bytes: usize,
    ) -> Result<SpanId> {
        if let Some((id, _)) = self.frontier.filter(|_| bytes <= self.addresses_left(spans)) {
            return Ok(id);
        }
        let room = match self.widest_gap().filter(|gap| len(gap) >= bytes) {
            Some(gap) => gap,
            None => {
                let wanted = RESERVATION_PAGES.saturating_mul(self.page);
                let reservation = supply.reserve_addresses(bytes, wanted, self.page)?;
                self.reservations.push(reservation.clone());
                reservation
            }
        };
        let id = spans.add(room.start, 0, request.stream, Class::Large);
        spans[id].state = State::Frontier;
        if let Some((old, _)) = self.frontier.replace((id, room.end)) {
            spans.remove(old);
        }
        Ok(id)
    }

    /// The longest run of reserved addresses with no handle.
    fn widest_gap(&self) -> Option<Range<u64>> {
        let gaps = self.reservations.iter().flat_map(|reservation| {
            let mut start = reservation.start;
            let homes = self.handles.range(reservation.clone()).map(|(&home, handle)| (home, handle.bytes));
            let homes = homes.chain([(reservation.end, 0)]);
            homes.map(move |(home, bytes)| std::mem::replace(&mut start, home + bytes as u64)..home)
        });
        gaps.max_by_key(len)
    }

    /// Forgets the whole handles in the `idle` spans, and the addresses that this leaves empty. The litter is
    /// to come after that of the handles' other mappings.
    pub fn discard<D: Driver>(
        &mut self,
        spans: &mut Spans,
        supply: &mut Supply<D>,
        idle: &[SpanId],
    ) -> Vec<Litter<H>> {
        let mut litter = Vec::new();
        for &id in idle {
            let whole = self.whole_handles(spans[id].address..spans[id].end());
            if whole.is_empty() {
                continue;
            }
            supply.history.note_segment("segment_unmap", whole.start, len(&whole));
            let id = spans.carve(id, whole.start, len(&whole));
            spans.remove(id);
            for (home, handle) in self.handles.extract_if(whole, |_, _| true) {
                litter.extend([Litter::Mapping(home..home + handle.bytes as u64), Litter::Handle(handle)]);
            }
        }
        if let Some((id, _)) = self.frontier.take_if(|(id, _)| spans[*id].below.is_none()) {
            spans.remove(id);
        }
        let is_empty = |addresses: &mut Range<u64>| self.handles.range(addresses.clone()).next().is_none();
        litter.extend(self.reservations.extract_if(.., is_empty).map(Litter::Addresses));
        litter
    }
}
