//! What happens when no free span of the stream fits. The ways to get memory, cheapest first:
//!
//! 1. The stream's own memory, through mappings that exist. No driver call.
//! 2. Memory that other streams have finished with. Events are recorded and polled.
//! 3. New memory, while the cache is within a sliver of the most that was ever needed.
//! 4. The stream's idle pages, mapped side by side.
//! 5. Memory that other streams may still be using, behind a stream wait.
//! 6. New memory, for what is still missing.
//! 7. If that is refused: wait for the device, give back all that is idle, and ask once more.

use super::sharing::Pending;
use super::slack::Situation;
use super::spans::{Class, SpanId, State};
use super::streams::{Epoch, Fence, StreamId};
use super::{Cache, Request};
use crate::device::Driver;
use crate::{Error, Result};

impl<D: Driver> Cache<D> {
    #[cold]
    pub(super) fn miss(&mut self, request: Request, bytes: usize) -> Result<SpanId> {
        if let Some(id) = self.take_own(request) {
            return Ok(id);
        }
        let situation = self.situation(request);
        let needed = self.stats.allocated_bytes.saturating_add(request.size);
        if self.ledger.ceiling().is_none_or(|limit| needed <= limit) {
            if let Some(id) = unless_exhausted(self.obtain(request))? {
                self.slack.note_served(situation);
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
        if let Some(id) = self.take_finished(request)? {
            return Ok(id);
        }
        if self.reclaim_small_pages(request)
            && let Some(id) = self.take_own(request)
        {
            return Ok(id);
        }
        let situation = self.situation(request);
        if let Some(id) = self.grow_within(request, self.slack.before_moving(situation))? {
            return Ok(id);
        }
        // A captured stream cannot wait for others, and the host should not while it can grow.
        if self.streams[request.stream].capture.is_none() {
            let fences = self.unfinished(request);
            if !fences.is_empty() && !self.has_idle_pages(request) {
                if let Some(id) = self.grow_within(request, self.slack.before_waiting(situation))? {
                    return Ok(id);
                }
                if let Some(id) = self.take_unfinished(request, &fences)? {
                    return Ok(id);
                }
            }
        }
        self.build(request)
    }

    fn last_resort(&mut self, request: Request) -> Result<Option<SpanId>> {
        let Request { stream, size, .. } = request;
        self.empty()?;
        // All that is left is idle, and lies beside live blocks.
        for other in self.others(stream) {
            for id in self.spans.free_on(other, 0).collect::<Vec<_>>() {
                self.spans.transfer(id, Fence { stream, epoch: Epoch::IDLE }, self.spans[id].class);
            }
        }
        if let Some(id) = self.take_own(request) {
            return Ok(Some(id));
        }
        Ok(unless_exhausted(self.build(request))?.or_else(|| {
            let fits = Class::ALL.into_iter().filter_map(|class| self.spans.best_fit(stream, class, size));
            let id = fits.min_by_key(|&id| self.spans[id].size)?;
            Some(self.spans.carve_low(id, size))
        }))
    }

    /// Serves a request from its stream's pools, with no driver call.
    pub(super) fn take_own(&mut self, request: Request) -> Option<SpanId> {
        self.take_fit(request).or_else(|| match request.class {
            Class::Small => self.take_small_page(request, self.page?),
            Class::Large => self.take_from_view(request, self.page?),
        })
    }

    /// Serves a request with its stream's idle pages and as little new memory as will do.
    fn build(&mut self, request: Request) -> Result<SpanId> {
        match self.page {
            Some(page) => self.build_from_pages(request, page),
            None => self.add_segment(request),
        }
    }

    /// Serves a request by growing and moving nothing, if no more than `limit` is then reserved.
    fn grow_within(&mut self, request: Request, limit: usize) -> Result<Option<SpanId>> {
        let growth = match self.page {
            Some(page) => self.shortfall(request, page),
            None => super::segments::size_for(request),
        };
        if growth > limit.saturating_sub(self.ledger.reserved_bytes) {
            return Ok(None);
        }
        let Some(page) = self.page else { return unless_exhausted(self.add_segment(request)) };
        let grown = unless_exhausted(self.add_pages(request, growth, page))?;
        Ok(grown.and_then(|()| self.take_own(request)))
    }

    /// Takes one finished span that fits, which leaves other streams the rest of their caches.
    /// Failing that, it gathers all that is finished and of use.
    fn take_finished(&mut self, request: Request) -> Result<Option<SpanId>> {
        let fences = self.unfinished(request);
        for same_stream in fences.chunk_by(|a, b| a.stream == b.stream) {
            self.streams.mark(&self.driver, same_stream[same_stream.len() - 1])?;
            self.streams.poll(&self.driver, same_stream[0].stream)?;
        }
        if let Some(id) = self.foreign_fit(request, |fence| self.streams.has_finished(fence)) {
            return Ok(Some(self.take_foreign(id, request)));
        }
        Ok(if self.gather(request, &[]) { self.take_own(request) } else { None })
    }

    /// Waits for one span that fits, or else for one stream after another until there is enough.
    fn take_unfinished(&mut self, request: Request, fences: &[Fence]) -> Result<Option<SpanId>> {
        if let Some(id) = self.foreign_fit(request, |_| true) {
            self.streams.order(&self.driver, request.stream, self.spans[id].fence())?;
            return Ok(Some(self.take_foreign(id, request)));
        }
        let mut awaited = Vec::new();
        // Oldest first: that work is the nearest to finishing.
        let mut fences = fences.to_vec();
        fences.sort_by_key(|&fence| std::cmp::Reverse(self.streams.age(fence)));
        for fence in fences {
            self.streams.order(&self.driver, request.stream, fence)?;
            awaited.push(fence);
            if self.gather(request, &awaited) {
                self.reclaim_small_pages(request);
                let found = self.take_own(request);
                if found.is_some() || self.has_idle_pages(request) {
                    return Ok(found);
                }
            }
        }
        Ok(None)
    }

    /// Takes the low end of another stream's span, whose work the request's stream comes after.
    fn take_foreign(&mut self, id: SpanId, request: Request) -> SpanId {
        let id = self.spans.carve_low(id, request.size);
        self.spans[id].stream = request.stream;
        id
    }

    /// The best fit in other streams' pools, among spans whose fence is acceptable.
    fn foreign_fit(&self, request: Request, accept: impl Fn(Fence) -> bool) -> Option<SpanId> {
        let best_on = |other| {
            self.spans.fits(other, request.class, request.size).find(|&id| accept(self.spans[id].fence()))
        };
        let best = self.others(request.stream).filter_map(best_on).min_by_key(|&id| self.spans[id].size);
        best.filter(|&id| !self.would_pin(id, request))
    }

    /// Moves to the request's stream the useful memory whose work has finished, or is among what
    /// that stream has `awaited`. Says whether there was any.
    fn gather(&mut self, request: Request, awaited: &[Fence]) -> bool {
        let stream = request.stream;
        // The fence that stands for `fences` on the new stream, if it comes after them all.
        let translate = |cache: &Self, fences: &[Fence]| {
            let mut open = fences.iter().filter(|&&fence| !cache.streams.has_finished(fence)).peekable();
            if open.peek().is_none() {
                return Some(Fence { stream, epoch: Epoch::IDLE });
            }
            let is_behind = |fence: &Fence| {
                let covers = |waited: &Fence| waited.stream == fence.stream && waited.epoch >= fence.epoch;
                fence.stream == stream || awaited.iter().any(covers)
            };
            open.all(is_behind).then(|| cache.streams.now(stream))
        };
        let mut gathered = false;
        for id in self.foreign_spans(request).collect::<Vec<_>>() {
            if let Some(fence) = translate(self, &[self.spans[id].fence()]) {
                self.spans.transfer(id, fence, self.spans[id].class);
                gathered = true;
            }
        }
        for pending in std::mem::take(&mut self.pending) {
            match translate(self, &pending.fences) {
                Some(fence) => {
                    self.recycle_pending(pending.span, fence);
                    gathered = true;
                }
                None => self.pending.push(pending),
            }
        }
        gathered
    }

    /// The work of other streams that stands between a request and memory of use to it, sorted,
    /// with one fence for each event.
    fn unfinished(&self, request: Request) -> Vec<Fence> {
        let useful = |pending: &&Pending| self.is_useful(pending.span, request);
        let pending = self.pending.iter().filter(useful).flat_map(|pending| pending.fences.iter().copied());
        let mut fences: Vec<_> =
            (self.foreign_spans(request).map(|id| self.spans[id].fence()).chain(pending))
                .filter(|&fence| fence.stream != request.stream && !self.streams.has_finished(fence))
                .map(|fence| self.streams.widen(fence))
                .collect();
        fences.sort_unstable();
        fences.dedup();
        fences
    }

    /// Whether a span could serve the request, alone or with others.
    fn is_useful(&self, id: SpanId, request: Request) -> bool {
        self.least_useful(self.spans[id].class, request).is_some_and(|least| self.spans[id].size >= least)
    }

    /// Any span of the request's class may merge into a fit. Of other classes, only whole pages help.
    fn least_useful(&self, class: Class, request: Request) -> Option<usize> {
        if class == request.class { Some(0) } else { self.page }
    }

    fn foreign_spans(&self, request: Request) -> impl Iterator<Item = SpanId> {
        let classes = move || {
            Class::ALL.into_iter().filter_map(move |class| Some((class, self.least_useful(class, request)?)))
        };
        let on = move |other| classes().flat_map(move |(class, least)| self.spans.fits(other, class, least));
        self.others(request.stream).flat_map(on)
    }

    pub(super) fn situation(&self, request: Request) -> Situation {
        (request.size, self.stats.allocated_bytes)
    }

    fn others(&self, stream: StreamId) -> impl Iterator<Item = StreamId> + use<D> {
        self.streams.ids().filter(move |&other| other != stream)
    }

    pub(super) fn recycle_pending(&mut self, id: SpanId, fence: Fence) {
        self.spans[id].state = State::Taken;
        self.pending_bytes -= self.spans[id].size;
        self.recycle(id, fence);
    }
}

/// Turns running out of memory into `None`.
pub fn unless_exhausted<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::OutOfMemory(_)) => Ok(None),
        other => other.map(Some),
    }
}
