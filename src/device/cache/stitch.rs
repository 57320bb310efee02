//! Moving pages: serving a large request from scattered free memory, through a [view](super::views).

use std::collections::HashSet;
use std::ops::Range;

use super::spans::{Class, SpanId, State};
use super::streams::{Fence, StreamId};
use super::views::{Loan, View, ViewId};
use super::{Cache, Request};
use crate::Result;
use crate::device::Driver;

/// Beyond this many views without blocks, the stalest are unmapped. More lets longer steps settle,
/// and makes a miss search longer.
const MAX_IDLE_VIEWS: usize = 512;
/// Likewise once views map this many times the pages that exist. Mappings cost the driver memory.
const MAX_MAPPINGS_PER_PAGE: usize = 16;
/// A view reserves this many times its first size, so that a growing tensor maps only its growth.
const VIEW_HEADROOM: usize = 4;
/// Free spans below this fraction of a page are not worth a mapping, or the search.
const LEAST_FRAGMENT: usize = 4;

/// Bytes of a free span.
#[derive(Clone)]
struct Piece {
    span: SpanId,
    home: Range<u64>,
}

/// Free pieces that lie side by side in a view.
#[derive(Clone, Default)]
struct Run {
    addresses: Range<u64>,
    pieces: Vec<Piece>,
}

fn len(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize
}

/// Puts in `run` the first free run of `size` bytes in a view, or else its last free run.
fn find_run(view: &View, free: &[Piece], size: usize, run: &mut Run) -> bool {
    run.addresses = 0..0;
    run.pieces.clear();
    for extent in view.extents() {
        let end = extent.home + extent.size;
        let first = free.partition_point(|piece| piece.home.end <= extent.home);
        for piece in free[first..].iter().take_while(|piece| piece.home.start < end) {
            let home = piece.home.start.max(extent.home)..piece.home.end.min(end);
            let address = extent.address + (home.start - extent.home);
            if address != run.addresses.end {
                run.addresses.start = address;
                run.pieces.clear();
            }
            run.addresses.end = address + (home.end - home.start);
            run.pieces.push(Piece { span: piece.span, home });
            if len(&run.addresses) >= size {
                return true;
            }
        }
    }
    false
}

impl<D: Driver> Cache<D> {
    /// Serves a request from pages that some view already has side by side.
    pub(super) fn take_from_view(&mut self, request: Request, page: usize) -> Option<SpanId> {
        if self.views.all.is_empty() {
            return None;
        }
        let free = self.free_pieces(request.stream, page);
        let mut run = Run::default();
        let (&view, _) =
            self.views.all.iter().find(|(_, view)| find_run(view, &free, request.size, &mut run))?;
        Some(self.lend(view, run, request))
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
            self.add_pages(request.stream, missing, page)?;
            if let Some(id) = self.take_own(request) {
                return Ok(id);
            }
        }
        self.evict_views(page)?;
        let free = self.free_pieces(request.stream, page);
        let (view, homes) = match self.plan_extension(&free, request.size, page) {
            Some(plan) => plan,
            None => {
                let head = head_of(&free, page);
                let rest = request.size.saturating_sub(head.as_ref().map_or(0, len));
                let mut homes: Vec<_> = head.iter().map(|head| head.end - page as u64).collect();
                homes.extend(self.idle_pages(&free, page).take(rest.div_ceil(page)));
                let bytes = homes.len() * page;
                let addresses = self.reserve_addresses(bytes, bytes.saturating_mul(VIEW_HEADROOM))?;
                (self.views.add(addresses, self.stats.num_allocs), homes)
            }
        };
        let pages: Vec<_> = homes.iter().map(|home| self.homes.pages[home]).collect();
        self.ledger.map(&self.driver, self.views.get(view).end(page), &pages, page)?;
        self.views.get(view).extend(&homes, page);
        self.stats.moved_bytes += (homes.len() * page) as u64;

        let mut run = Run::default();
        assert!(find_run(self.views.get(view), &free, request.size, &mut run), "the view was made to fit");
        Ok(self.lend(view, run, request))
    }

    /// Returns a stitched block's pieces to their homes.
    #[cold]
    pub(super) fn unstitch(&mut self, id: SpanId, fence: Fence) {
        let loan = self.views.loans.remove(&id).expect("a stitched block has a loan");
        self.views.get(loan.view).note_free(fence);
        for piece in loan.pieces {
            self.spans.release(piece, fence);
        }
        self.spans.remove(id);
    }

    /// Makes a block of the start of a run.
    fn lend(&mut self, view: ViewId, mut run: Run, request: Request) -> SpanId {
        if let Some(last) = run.pieces.last_mut() {
            last.home.end -= (len(&run.addresses) - request.size) as u64;
        }
        // From the top down, because the lower rest of a carved span keeps its id.
        run.pieces.sort_unstable_by_key(|piece| std::cmp::Reverse(piece.home.start));
        let carve = |piece: &Piece| {
            let id = self.spans.carve(piece.span, piece.home.start, len(&piece.home));
            self.spans[id].state = State::Lent;
            id
        };
        let pieces = run.pieces.iter().map(carve).collect();
        let id = self.spans.add(run.addresses.start, request.size, request.stream, request.class);
        self.spans[id].is_stitched = true;
        self.views.loans.insert(id, Loan { view, pieces });
        let view = self.views.get(view);
        view.blocks += 1;
        view.last_use = self.stats.num_allocs;
        id
    }

    /// A stream's large free spans, by address.
    fn free_pieces(&self, stream: StreamId, page: usize) -> Vec<Piece> {
        let piece = |span| Piece { span, home: self.spans[span].address..self.spans[span].end() };
        let mut free: Vec<_> =
            self.spans.fits(stream, Class::LARGE, page / LEAST_FRAGMENT).map(piece).collect();
        free.sort_unstable_by_key(|piece| piece.home.start);
        free
    }

    /// The bytes of new pages without which a new view cannot hold the request.
    fn missing(&self, request: Request, page: usize) -> usize {
        let free = self.free_pieces(request.stream, page);
        let idle: usize = free.iter().map(|piece| len(&self.spans.pages_in(piece.span, page))).sum();
        let head = head_of(&free, page).filter(|_| request.class == Class::LARGE);
        request.size.saturating_sub(idle + head.as_ref().map_or(0, len)).next_multiple_of(page)
    }

    /// The homes of wholly free pages, in the order in which they are best moved: from the shortest
    /// runs first, so that long runs stay whole for requests in place.
    fn idle_pages(&self, free: &[Piece], page: usize) -> impl Iterator<Item = u64> + use<D> {
        let mut runs: Vec<_> = free.iter().map(|piece| self.spans.pages_in(piece.span, page)).collect();
        runs.sort_by_key(len);
        runs.into_iter().flat_map(move |run| run.step_by(page))
    }

    /// The view that ends in the longest free run and can be extended to `size` bytes, and the
    /// pages to extend it with.
    fn plan_extension(&self, free: &[Piece], size: usize, page: usize) -> Option<(ViewId, Vec<u64>)> {
        let mut run = Run::default();
        let candidates = self.views.all.iter().filter_map(|(&id, view)| {
            find_run(view, free, size, &mut run);
            let rest = size.saturating_sub(len(&run.addresses)).next_multiple_of(page);
            let room = view.end(page)..view.addresses.end;
            (run.addresses.end == room.start && (1..=len(&room)).contains(&rest)).then_some((rest, id))
        });
        let (rest, id) = candidates.min()?;
        let present: HashSet<_> = self.views.all[&id].homes().collect();
        let absent = self.idle_pages(free, page).filter(|home| !present.contains(home));
        let homes: Vec<_> = absent.take(rest / page).collect();
        (homes.len() == rest / page).then_some((id, homes))
    }

    /// Unmaps the stalest views beyond the limits. One whose work has not finished is left for a
    /// later call, so the host never waits.
    fn evict_views(&mut self, page: usize) -> Result<()> {
        let idle = self.views.all.iter().filter(|(_, view)| view.blocks == 0);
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
