//! Moving pages: serving a large request from scattered free memory, through a [view](super::views).

use std::ops::Range;

use super::spans::{Class, SpanId, State};
use super::streams::Fence;
use super::views::{Loan, View, ViewId};
use super::{Cache, Request};
use crate::Result;
use crate::device::Driver;

/// Beyond this many views without blocks, the stalest are unmapped. More lets longer steps settle,
/// and makes a miss search longer.
const MAX_IDLE_VIEWS: usize = 512;
/// Likewise once views map this many times the pages that exist. Mappings cost the driver memory.
const MAX_MAPPINGS_PER_PAGE: usize = 16;
/// A view reserves this many times its first size, so that later requests can extend it and map only
/// what its free end lacks...
const VIEW_HEADROOM: usize = 64;
/// ...but no more than this many pages beyond it, or views could use up the process's addresses.
const MAX_HEADROOM_PAGES: usize = 1 << 15;
/// Free spans below this fraction of a page are not worth a mapping, or the search.
const LEAST_FRAGMENT: usize = 4;
/// A search looks at this many of the largest free spans, and at more only while the request needs
/// their pages. So it costs no more when there are very many.
const MAX_PIECES: usize = 256;

/// Bytes of a free span.
#[derive(Clone)]
struct Piece {
    span: SpanId,
    home: Range<u64>,
}

fn len(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize
}

/// The parts of the `free` pieces that lie in `homes`.
fn overlap(free: &[Piece], homes: Range<u64>) -> impl Iterator<Item = Piece> {
    let first = free.partition_point(|piece| piece.home.end <= homes.start);
    let pieces = free[first..].iter().take_while(move |piece| piece.home.start < homes.end);
    pieces.map(move |piece| Piece {
        span: piece.span,
        home: piece.home.start.max(homes.start)..piece.home.end.min(homes.end),
    })
}

/// The first `size` free bytes in a row in a view, or else its last free run.
fn find_run(view: &View, free: &[Piece], size: usize) -> Range<u64> {
    let mut run = 0..0;
    for extent in view.extents() {
        for Piece { home, .. } in overlap(free, extent.home..extent.home + extent.size) {
            let address = extent.address + (home.start - extent.home);
            if address != run.end {
                run.start = address;
            }
            run.end = address + (home.end - home.start);
            if extent.period < size as u64 {
                run.start = run.start.max(run.end - extent.period);
            }
            if len(&run) >= size {
                return run.start..run.start + size as u64;
            }
        }
    }
    run
}

/// What lies behind a free run of a view, by home address.
fn pieces_behind(view: &View, free: &[Piece], run: &Range<u64>) -> Vec<Piece> {
    let homes = view.extents().iter().filter_map(|extent| {
        let (start, end) = (extent.address.max(run.start), (extent.address + extent.size).min(run.end));
        (start < end).then(|| extent.home + (start - extent.address)..extent.home + (end - extent.address))
    });
    let mut pieces: Vec<_> = homes.flat_map(|homes| overlap(free, homes)).collect();
    pieces.sort_unstable_by_key(|piece| piece.home.start);
    pieces
}

impl<D: Driver> Cache<D> {
    /// Serves a request from pages that some view already has side by side.
    pub(super) fn take_from_view(&mut self, request: Request, page: usize) -> Option<SpanId> {
        let mut roomy = self.views.all.iter().filter(|(_, view)| view.room(page) >= request.size).peekable();
        roomy.peek()?;
        let free = self.free_pieces(request, page);
        if free.iter().map(|piece| len(&piece.home)).sum::<usize>() < request.size {
            return None;
        }
        let mut runs = roomy.map(|(&id, view)| (id, find_run(view, &free, request.size)));
        let (view, run) = runs.find(|(_, run)| len(run) == request.size)?;
        Some(self.lend(view, &free, run, request))
    }

    /// Whether the stream's idle pages add up to the request.
    pub(super) fn has_idle_pages(&self, request: Request) -> bool {
        self.page.is_some_and(|page| self.missing(request, page) == 0)
    }

    /// Serves a request with the stream's idle pages, creating only those that are missing.
    pub(super) fn build_from_pages(&mut self, request: Request, page: usize) -> Result<SpanId> {
        loop {
            let missing = self.missing(request, page).min(self.shortfall(request, page));
            if missing == 0 {
                break;
            }
            self.add_pages(request, missing, page)?;
            if let Some(id) = self.take_own(request) {
                return Ok(id);
            }
        }
        self.evict_views(page)?;
        let free = self.free_pieces(request, page);
        let (view, homes) = match self.plan_extension(&free, request.size, page) {
            Some(plan) => plan,
            None => {
                let head = head_of(&free, page);
                let rest = request.size.saturating_sub(head.as_ref().map_or(0, len));
                let mut homes: Vec<_> = head.iter().map(|head| head.end - page as u64).collect();
                homes.extend(self.idle_pages(&free, page).take(rest.div_ceil(page)));
                let bytes = homes.len() * page;
                let wanted = (homes.len() * VIEW_HEADROOM).min(homes.len() + MAX_HEADROOM_PAGES);
                let addresses = self.reserve_addresses(bytes, wanted.saturating_mul(page))?;
                (self.views.add(addresses, self.stats.allocations), homes)
            }
        };
        let pages: Vec<_> = homes.iter().map(|home| self.homes.pages[home]).collect();
        self.ledger.map(&self.driver, self.views.get(view).end(page), &pages, page)?;
        self.views.get(view).extend(&homes, page);
        self.slack.note_move(self.situation(request));
        self.stats.moved_bytes += (homes.len() * page) as u64;

        let run = find_run(self.views.get(view), &free, request.size);
        assert_eq!(len(&run), request.size, "the view was made to fit");
        Ok(self.lend(view, &free, run, request))
    }

    /// Returns a stitched block's pieces to their homes.
    #[cold]
    pub(super) fn unstitch(&mut self, id: SpanId, fence: Fence) {
        let loan = self.views.loans.remove(&id).expect("a stitched block has a loan");
        self.views.get(loan.view).note_free(self.spans[id].size, fence);
        for piece in loan.pieces {
            self.spans.release(piece, fence);
        }
        self.spans.remove(id);
    }

    /// Makes a block of a free run.
    fn lend(&mut self, view: ViewId, free: &[Piece], run: Range<u64>, request: Request) -> SpanId {
        let carve = |piece: &Piece| {
            let id = self.spans.carve(piece.span, piece.home.start, len(&piece.home));
            self.spans[id].state = State::Lent;
            id
        };
        // From the top down, because the lower rest of a carved span keeps its id.
        let pieces = pieces_behind(&self.views.all[&view], free, &run).iter().rev().map(carve).collect();
        let id = self.spans.add(run.start, request.size, request.stream, request.class);
        self.spans[id].is_stitched = true;
        self.views.loans.insert(id, Loan { view, pieces });
        let view = self.views.get(view);
        view.block_bytes += request.size;
        view.last_use = self.stats.allocations;
        id
    }

    /// The free spans that a view may draw on for a request, by address.
    fn free_pieces(&self, request: Request, page: usize) -> Vec<Piece> {
        let (mut free, mut idle) = (Vec::new(), 0);
        for span in self.spans.largest(request.stream, Class::Large, page / LEAST_FRAGMENT) {
            if free.len() >= MAX_PIECES && (idle >= request.size || self.spans[span].size < page) {
                break;
            }
            idle += len(&self.spans.pages_in(span, page));
            free.push(Piece { span, home: self.spans[span].address..self.spans[span].end() });
        }
        free.sort_unstable_by_key(|piece| piece.home.start);
        free
    }

    /// The bytes of new pages without which a new view cannot hold the request.
    fn missing(&self, request: Request, page: usize) -> usize {
        let free = self.free_pieces(request, page);
        let idle: usize = free.iter().map(|piece| len(&self.spans.pages_in(piece.span, page))).sum();
        let head = head_of(&free, page).filter(|_| request.class == Class::Large);
        request.size.saturating_sub(idle + head.as_ref().map_or(0, len)).next_multiple_of(page)
    }

    /// The homes of the wholly free pages. In address order, they make the same runs each time.
    fn idle_pages(&self, free: &[Piece], page: usize) -> impl Iterator<Item = u64> {
        free.iter().flat_map(move |piece| self.spans.pages_in(piece.span, page).step_by(page))
    }

    /// The view that ends in the longest free run and can be extended to `size` bytes, and the
    /// pages to extend it with.
    fn plan_extension(&self, free: &[Piece], size: usize, page: usize) -> Option<(ViewId, Vec<u64>)> {
        let candidates = self.views.all.iter().filter_map(|(&id, view)| {
            let run = find_run(view, free, size);
            let rest = size.saturating_sub(len(&run)).next_multiple_of(page);
            let room = view.end(page)..view.addresses.end;
            (run.end == room.start && (1..=len(&room)).contains(&rest)).then_some((rest, id, run))
        });
        let (rest, id, run) = candidates.min_by_key(|&(rest, ..)| rest)?;
        let in_run = pieces_behind(&self.views.all[&id], free, &run);
        let is_absent = |&home: &u64| overlap(&in_run, home..home + page as u64).next().is_none();
        let absent = self.idle_pages(free, page).filter(is_absent);
        let homes: Vec<_> = absent.take(rest / page).collect();
        (homes.len() == rest / page).then_some((id, homes))
    }

    /// Unmaps the stalest views beyond the limits. One whose work has not finished is left for a
    /// later call, so the host never waits.
    fn evict_views(&mut self, page: usize) -> Result<()> {
        let idle = self.views.all.iter().filter(|(_, view)| view.block_bytes == 0);
        let mut idle: Vec<_> = idle.map(|(&id, view)| (view.last_use, id)).collect();
        idle.sort_unstable();
        let mut mapped = self.views.mapped_pages();
        for (rank, &(_, id)) in idle.iter().enumerate() {
            if idle.len() - rank <= MAX_IDLE_VIEWS && mapped <= self.homes.pages.len() * MAX_MAPPINGS_PER_PAGE
            {
                break;
            }
            let view = self.views.get(id);
            mapped -= len(&(view.addresses.start..view.end(page))) / page;
            for &fence in &view.fences {
                self.streams.mark(&self.driver, fence)?;
                self.streams.poll(&self.driver, fence.stream)?;
            }
            if view.fences.iter().all(|&fence| self.streams.has_finished(fence)) {
                self.views.discard(id, &mut self.ledger, page);
            }
        }
        self.ledger.sweep(&self.driver)
    }
}

/// The longest free end of a page that is partly in use. It can start a view, which keeps the
/// remainders of stitched blocks from piling up.
fn head_of(free: &[Piece], page: usize) -> Option<Range<u64>> {
    let heads = free.iter().filter_map(|piece| {
        let head = piece.home.start..piece.home.start.next_multiple_of(page as u64);
        (!head.is_empty() && head.end <= piece.home.end).then_some(head)
    });
    heads.max_by_key(len)
}
