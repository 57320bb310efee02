//! What happens when no free span of the stream fits. The ways to get memory, cheapest first:
//!
//! 1. The stream's own memory, through mappings that exist. No driver call.
//! 2. Memory that other streams have finished with. Events are recorded and polled.
//! 3. New memory, while the cache is within a sliver of the most that was ever needed.
//! 4. The stream's idle handles, mapped side by side.
//! 5. Memory that other streams may still be using, behind a stream wait.
//! 6. New memory, for what is still missing.
//! 7. If that is refused: wait for the device, give back all that is idle, and ask once more.
//!
//! Up to the last, the work follows the number of streams and the size of the request, and nothing else.

use std::cmp::Reverse;

use super::pages::Found::{self, Block, Lacking, Movable};
use super::spans::{Class, Request, SpanId, State};
use super::streams::{Fence, StreamId};
use super::supply::unless_exhausted;
use super::{Cache, SMALL_LIMIT, segments};
use crate::Result;
use crate::device::Driver;

/// A search looks at this many spans or pending blocks in one place, and at more only for a large request.
const SEARCH: usize = 4;
/// Gathering stops after this many rounds. More saves memory, and costs time.
const ROUNDS: usize = 8;

/// Which memory of other streams a request may have.
#[derive(Clone, Copy, PartialEq)]
enum Take {
    /// What its stream comes after already.
    Finished,
    /// Any, behind a stream wait.
    Busy,
}

impl<D: Driver> Cache<D> {
    #[cold]
    pub(super) fn miss(&mut self, request: Request, bytes: usize) -> Result<SpanId> {
        let most = self.supply.ceiling().unwrap_or(usize::MAX).max(self.supply.reserved_bytes);
        if request.size <= most - self.stats.allocated_bytes {
            if let Some(id) = unless_exhausted(self.obtain(request))? {
                self.slack.note_served((request.size, self.stats.requested_bytes));
                return Ok(id);
            }
            self.stats.num_alloc_retries += 1;
            if let Some(id) = self.last_resort(request)? {
                return Ok(id);
            }
        }
        Err(self.out_of_memory(request.stream, bytes))
    }

    fn obtain(&mut self, request: Request) -> Result<SpanId> {
        let is_captured = self.streams[request.stream].capture.is_some();
        if is_captured && let Some(id) = self.take_scratch(request)? {
            return Ok(id);
        }
        let mut found = self.take_own(request, self.is_worth_moving(request));
        let others_have_some = !matches!(found, Block(_)) && self.poll_others(request)?;
        if others_have_some {
            found = self.borrow(request, found, Take::Finished)?;
        }
        if let Block(id) = found {
            return Ok(id);
        }
        // A captured stream cannot wait for others, and the host should not while it can grow.
        let would_wait = others_have_some && matches!(found, Lacking(_)) && !is_captured;
        let slack = self.slack.limit((request.size, self.stats.requested_bytes), would_wait);
        let room = slack.saturating_sub(self.supply.reserved_bytes).min(self.supply.room());
        let growth = match &self.pages {
            Some(pages) => pages.homes.shortfall(&self.spans, request),
            None => segments::size_for(request),
        };
        if growth <= room
            && let Some(id) = unless_exhausted(self.build(request, false, room))?
        {
            return Ok(id);
        }
        if would_wait && let Block(id) = self.borrow(request, found, Take::Busy)? {
            return Ok(id);
        }
        self.build(request, self.is_worth_moving(request), usize::MAX)
    }

    fn last_resort(&mut self, request: Request) -> Result<Option<SpanId>> {
        let Request { stream, size, .. } = request;
        self.empty()?;
        // All that is left lies beside live blocks, and has been merged.
        self.idle_spans().into_iter().for_each(|id| self.adopt(id, stream));
        // Growing in place needs more memory than moving, but no further addresses.
        for may_move in [request.class == Class::Large, false] {
            if let Some(id) = unless_exhausted(self.build(request, may_move, 0))? {
                return Ok(Some(id));
            }
        }
        let sets =
            Class::ALL.map(|class| [self.spans.scratch(stream, class), self.spans.free(stream, class)]);
        let fits = sets.into_iter().flatten().filter_map(|set| set.best_fit(size));
        let fit = fits.min_by_key(|&id| self.spans[id].size).map(|id| self.spans.carve_low(id, size));
        // A request that fails keeps nothing of what it has tried.
        if fit.is_some() { Ok(fit) } else { self.empty().map(|()| None) }
    }

    /// Serves a request with what its capture has freed, so that a graph holds its peak and not its sum.
    fn take_scratch(&mut self, request: Request) -> Result<Option<SpanId>> {
        let scratch = self.spans.scratch(request.stream, request.class);
        if let Some(id) = scratch.best_fit(request.size) {
            return Ok(Some(self.spans.carve_low(id, request.size)));
        }
        if !self.is_worth_moving(request) || !self.has_scratch_to_move(request) {
            return Ok(None);
        }
        if self.poll_others(request)? {
            self.gather(request, request.size, Take::Finished)?;
        }
        self.build(request, true, usize::MAX).map(Some)
    }

    fn has_scratch_to_move(&self, request: Request) -> bool {
        let scratch = self.spans.scratch(request.stream, request.class);
        self.pages.as_ref().is_some_and(|pages| scratch.best_fit(pages.homes.page).is_some())
    }

    /// Serves a request from its stream's memory with no driver call, or says what that would take.
    fn take_own(&mut self, request: Request, may_move: bool) -> Found {
        let has_scratch = may_move && self.has_scratch_to_move(request);
        if !has_scratch
            && let Some(id) = self.take_fit(request).or_else(|| self.take_from_other_class(request))
        {
            return Block(id);
        }
        let pages = self.pages.as_mut().filter(|_| may_move);
        pages.map_or(Lacking(request.size), |pages| pages.stitch(&mut self.spans, request))
    }

    /// Small blocks take the large ones' memory a page's worth at a time, and it returns once it is all free.
    fn take_from_other_class(&mut self, request: Request) -> Option<SpanId> {
        let (stream, page) = (request.stream, self.pages.as_ref()?.homes.page);
        if request.class == Class::Small {
            let id = self.spans.carve_low(self.spans.free(stream, Class::Large).best_fit(page)?, page);
            self.spans[id].class = Class::Small;
            self.spans.release(id, self.spans[id].fence());
        } else {
            for _ in 0..reach(request) {
                let Some(id) = self.spans.free(stream, Class::Small).best_fit(page) else { break };
                self.spans.transfer(id, self.spans[id].fence(), Class::Large);
            }
        }
        self.take_fit(request)
    }

    /// A move costs the driver more than a new handle, which would serve several smaller requests.
    fn is_worth_moving(&self, request: Request) -> bool {
        request.class == Class::Large && request.size >= self.handle_bytes(request)
    }

    /// More than any request, without pages.
    fn handle_bytes(&self, request: Request) -> usize {
        self.pages.as_ref().map_or(usize::MAX, |it| it.homes.handle_bytes(&self.supply, 0, request))
    }

    /// Serves a request with its stream's memory and as little new memory as will do. That is rounded up to
    /// a handle as far as `room` allows.
    fn build(&mut self, request: Request, may_move: bool, room: usize) -> Result<SpanId> {
        loop {
            match (self.take_own(request, may_move), &mut self.pages) {
                (Block(id), _) => return Ok(id),
                (_, None) => segments::add(&mut self.spans, &mut self.supply, request)?,
                (Lacking(bytes), Some(pages)) => {
                    pages.homes.grow(&mut self.spans, &mut self.supply, request, bytes, room)?;
                }
                (Movable(homes), Some(pages)) => {
                    pages.views.evict(&mut self.supply, &mut self.streams)?;
                    self.stats.moved_bytes += pages.views.map(&mut self.supply, &pages.homes, &homes)? as u64;
                    self.slack.note_move((request.size, self.stats.requested_bytes));
                }
            }
        }
    }

    /// Asks about the work on what the request would take first from other streams. False if they have nothing.
    fn poll_others(&mut self, Request { stream, size, .. }: Request) -> Result<bool> {
        let sets =
            self.others(stream).flat_map(|other| Class::ALL.map(|class| self.spans.free(other, class)));
        let spans = sets.flat_map(|set| set.best_fit(size).or_else(|| set.largest(0).next()));
        let mut fences: Vec<_> = spans.map(|id| self.spans[id].fence()).collect();
        fences.extend(self.pending.iter().flat_map(|queue| queue.front()).flat_map(|oldest| &oldest.fences));
        // The latest of each stream stands for the others.
        fences.sort_unstable_by_key(|&fence| Reverse(fence));
        fences.dedup_by_key(|fence| fence.stream);
        for &fence in &fences {
            if !self.streams.is_after(stream, fence) {
                self.streams.poll(&self.supply.driver, fence)?;
            }
        }
        Ok(!fences.is_empty())
    }

    /// Takes one span of another stream that fits, which leaves that stream the rest of its cache. Failing
    /// that, it gathers what is of use until the stream's own memory will do.
    fn borrow(&mut self, request: Request, mut found: Found, take: Take) -> Result<Found> {
        let Request { stream, class, size } = request;
        let best_on = |other| {
            self.spans.free(other, class).fits(size).take(SEARCH).find(|&id| self.may_take(id, stream, take))
        };
        let best = self.others(stream).filter_map(best_on).min_by_key(|&id| self.spans[id].size);
        if let Some(id) = best.filter(|&id| !self.would_pin(id, request))
            && self.come_after(stream, self.spans[id].fence(), take)?
        {
            let id = self.spans.carve_low(id, size);
            self.spans[id].stream = stream;
            return Ok(Block(id));
        }
        for _ in 0..ROUNDS {
            if !self.gather(request, if let Lacking(bytes) = found { bytes } else { size }, take)? {
                break;
            }
            found = self.take_own(request, self.is_worth_moving(request));
            let Lacking(_) = found else { break };
        }
        Ok(found)
    }

    /// Moves about `wanted` bytes to the request's stream: the oldest pending blocks, then the largest free
    /// spans that could be part of a fit, with their neighbours. Says whether there were any.
    fn gather(&mut self, request: Request, wanted: usize, take: Take) -> Result<bool> {
        let (stream, mut gathered) = (request.stream, 0);
        for queue in 0..self.pending.len() {
            for _ in 0..reach(request).min(self.pending[queue].len()) {
                if take == Take::Busy && gathered >= wanted {
                    break;
                }
                if self.come_after_oldest(queue, stream, take)? {
                    let pending = self.pending[queue].pop_front().expect("it has an oldest");
                    gathered += self.spans[pending.span].size.max(1);
                    self.adopt_pending(pending, stream);
                } else if take == Take::Busy {
                    // Someone else's capture is in the way, and should not hold up the blocks behind.
                    self.pending[queue].rotate_left(1);
                } else {
                    break;
                }
            }
        }
        for id in if gathered < wanted { self.useful_spans(request, take) } else { Vec::new() } {
            for id in [Some(id), self.spans[id].above, self.spans[id].below].into_iter().flatten() {
                let span = &self.spans[id];
                if span.state == State::Free
                    && span.stream != stream
                    && self.come_after(stream, span.fence(), take)?
                {
                    gathered += self.spans[id].size;
                    self.adopt(id, stream);
                }
            }
            if gathered >= wanted {
                break;
            }
        }
        Ok(gathered > 0)
    }

    /// The largest spans of other streams that could be moved, merge into a fit, or change their class.
    fn useful_spans(&self, request: Request, take: Take) -> Vec<SpanId> {
        let (page, handle) = (self.pages.as_ref().map(|pages| pages.homes.page), self.handle_bytes(request));
        let mut spans = Vec::new();
        for class in Class::ALL {
            let least = if class == request.class { Some(request.size.min(handle) / 4) } else { page };
            let Some(least) = least else { continue };
            for other in self.others(request.stream) {
                spans.extend(
                    self.spans.free(other, class).largest(least).take(SEARCH + request.size / handle),
                );
            }
        }
        spans.retain(|&id| self.may_take(id, request.stream, take));
        spans.sort_by_key(|&id| Reverse(self.spans[id].size));
        spans
    }

    fn may_take(&self, id: SpanId, stream: StreamId, take: Take) -> bool {
        take == Take::Busy || self.streams.is_after(stream, self.spans[id].fence())
    }

    /// Whether later work on `stream` comes after the fence, or could be made to.
    fn come_after(&mut self, stream: StreamId, fence: Fence, take: Take) -> Result<bool> {
        match take {
            Take::Finished => Ok(self.streams.is_after(stream, fence)),
            Take::Busy => self.streams.order(&self.supply.driver, stream, fence),
        }
    }

    /// Likewise for all the work on a queue's oldest block.
    fn come_after_oldest(&mut self, queue: usize, stream: StreamId, take: Take) -> Result<bool> {
        for index in 0..self.pending[queue][0].fences.len() {
            if !self.come_after(stream, self.pending[queue][0].fences[index], take)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Gives a free span to `stream`, which comes after its fence.
    fn adopt(&mut self, id: SpanId, stream: StreamId) {
        self.spans.transfer(
            id,
            self.streams.translate(&[self.spans[id].fence()], stream),
            self.spans[id].class,
        );
    }

    fn others(&self, stream: StreamId) -> impl Iterator<Item = StreamId> + use<D> {
        self.streams.ids().filter(move |&other| other != stream)
    }
}

/// How many pieces of memory a request may look at in one place.
fn reach(request: Request) -> usize {
    SEARCH + request.size / SMALL_LIMIT
}
