//! The allocator's state and policy, with no lock of its own.
//!
//! | the parts of a [`Cache`], each of which uses only those above it | job |
//! |---|---|
//! | `supply` | the limit, and undoing calls |
//! | `streams`, `users` | what has finished, and who must wait for whom |
//! | `free_set`, `spans` | finding, splitting and merging free memory |
//! | `segments` | memory from plain allocations |
//! | `homes`, `views`, `pages` | memory from virtual memory calls, and moving it |
//! | `slack` | when to grow although memory is idle |
//!
//! | its methods | job |
//! |---|---|
//! | this file | a cache hit, a free, and giving memory back |
//! | `miss` | everything else that a request may need, cheapest first |
//! | `sharing` | blocks on several streams and in graphs |
//! | `inspect` | statistics, snapshots and the checker |

mod free_set;
mod homes;
mod inspect;
mod miss;
mod pages;
mod segments;
mod sharing;
mod slack;
mod spans;
mod streams;
mod supply;
mod users;
mod views;

use std::collections::{BTreeMap, VecDeque};

use free_set::GRAIN;
use pages::Pages;
use slack::Slack;
use spans::{Class, Request, SpanId, Spans, State};
use streams::{Epoch, Fence, Streams};
pub(super) use streams::{GraphId, StreamId};
use supply::Supply;

use super::snapshot::History;
use super::{Access, DeviceOptions, DeviceStats, Driver};
use crate::Result;

/// Requests up to this share pages with each other only. More strands free memory among them; less
/// lets them break up the large runs.
const SMALL_LIMIT: usize = 256 << 10;
/// No device comes near this, and sums of such sizes cannot overflow.
const MAX_REQUEST: usize = usize::MAX >> if usize::BITS < 64 { 1 } else { 8 };

/// Where a block is.
#[derive(Clone, Copy)]
pub struct Place {
    pub span: SpanId,
    pub address: u64,
}

/// A dropped block, and the work that its next owner must come after.
struct Pending {
    span: SpanId,
    fences: Vec<Fence>,
}

/// Each reserved byte is litter, or lies in exactly one span that is not a stitched block. Only the
/// holder of the allocator's lock touches any of it.
pub struct Cache<D: Driver> {
    spans: Spans,
    streams: Streams<D>,
    /// `None` if memory comes in segments.
    pages: Option<Pages<D::Handle>>,
    /// The oldest first, by the stream that came to them last. So a slow stream holds up only its own.
    pending: Vec<VecDeque<Pending>>,
    /// The blocks that each graph keeps, and what it does with them.
    graphs: BTreeMap<GraphId, BTreeMap<SpanId, Access>>,
    slack: Slack,
    /// The figures that no other field keeps. `active_bytes` is only the pending ones.
    stats: DeviceStats,
    /// Last, so that the driver outlives the events and streams.
    supply: Supply<D>,
}

impl<D: Driver> Cache<D> {
    pub fn new(driver: D, options: DeviceOptions) -> Self {
        let is_usable = |page: &usize| page.is_power_of_two() && *page > GRAIN && !options.plain_segments;
        Self {
            spans: Spans::default(),
            streams: Streams::new(),
            pages: driver.page_bytes().filter(is_usable).map(Pages::new),
            pending: Vec::new(),
            graphs: BTreeMap::new(),
            slack: Slack::default(),
            stats: DeviceStats::default(),
            supply: Supply::new(
                driver,
                options.limit_bytes,
                History::new(options.history_entries, options.ordinal),
            ),
        }
    }

    pub fn add_stream(&mut self, handle: D::Stream) -> StreamId {
        let id = self.streams.add(&self.supply.driver, handle);
        self.spans.add_stream(id);
        self.pending.resize_with(self.pending.len().max(id.index() + 1), VecDeque::new);
        id
    }

    pub fn retire_stream(&mut self, id: StreamId) -> Option<D::Stream> {
        self.streams.retire(&self.supply.driver, id)
    }

    /// `bytes` is not 0.
    #[inline]
    pub fn allocate(&mut self, stream: StreamId, bytes: usize) -> Result<Place> {
        if bytes > MAX_REQUEST {
            return Err(self.out_of_memory(stream, bytes));
        }
        let size = bytes.next_multiple_of(GRAIN);
        let small_limit =
            self.pages.as_ref().map_or(segments::SMALL_LIMIT, |it| SMALL_LIMIT.min(it.homes.page / 2));
        let request =
            Request { stream, class: if size <= small_limit { Class::Small } else { Class::Large }, size };
        let capture = self.streams[stream].capture;
        let span = match if capture.is_none() { self.take_fit(request) } else { None } {
            Some(id) => id,
            None => self.miss(request, bytes)?,
        };
        self.count_allocation(span, bytes);
        if let Some(graph) = capture {
            self.keep(graph, span, Access::Write);
            self.spans[span].share().private_to = capture;
        }
        Ok(Place { span, address: self.spans[span].address })
    }

    /// One holder of a block lets go.
    #[inline]
    pub fn free(&mut self, id: SpanId) {
        if self.spans[id].users.is_some() {
            return self.free_shared(id);
        }
        self.count_free(id);
        self.recycle(id, self.streams.now(self.spans[id].stream));
    }

    #[inline]
    fn take_fit(&mut self, request: Request) -> Option<SpanId> {
        let id = self.spans.free(request.stream, request.class).best_fit(request.size)?;
        (!self.would_pin(id, request)).then(|| self.spans.carve_low(id, request.size))
    }

    #[inline]
    fn would_pin(&self, id: SpanId, request: Request) -> bool {
        self.pages.is_none() && segments::would_pin(self.spans[id].size, request)
    }

    #[inline]
    fn count_allocation(&mut self, id: SpanId, requested: usize) {
        self.spans[id].requested = requested;
        let stats = &mut self.stats;
        stats.allocations += 1;
        stats.requested_bytes += requested;
        stats.allocated_bytes += self.spans[id].size;
        stats.peak_requested_bytes = stats.peak_requested_bytes.max(stats.requested_bytes);
        stats.peak_allocated_bytes = stats.peak_allocated_bytes.max(stats.allocated_bytes);
        self.note_block("alloc", id);
    }

    #[inline]
    fn count_free(&mut self, id: SpanId) {
        self.stats.frees += 1;
        self.stats.requested_bytes -= self.spans[id].requested;
        self.stats.allocated_bytes -= self.spans[id].size;
        self.note_block("free_requested", id);
    }

    /// Gives a block's memory to `fence.stream`. The fence covers all work on it.
    #[inline]
    fn recycle(&mut self, id: SpanId, fence: Fence) {
        self.note_block("free_completed", id);
        if self.spans[id].is_stitched {
            return self.unstitch(id, fence);
        }
        let id = self.spans.release(id, fence);
        if self.streams.are_several() {
            self.absorb_finished(id);
        }
    }

    #[cold]
    fn unstitch(&mut self, id: SpanId, fence: Fence) {
        let pages = self.pages.as_mut().expect("only pages are stitched");
        let loan = pages.loans.remove(&id).expect("a stitched block has a loan");
        pages.views.leave(loan.view, fence);
        for piece in loan.pieces {
            self.spans.release(piece, fence);
        }
        self.spans.remove(id);
    }

    /// Merges a free span with the neighbours that other streams have finished with.
    #[inline]
    fn absorb_finished(&mut self, id: SpanId) {
        let span = &self.spans[id];
        let (stream, class) = (span.stream, span.class);
        for other in [span.above, span.below].into_iter().flatten() {
            let span = &self.spans[other];
            if span.state == State::Free && span.class == class && self.streams.has_finished(span.fence()) {
                self.spans.transfer(other, Fence { stream, epoch: Epoch::IDLE }, class);
            }
        }
    }

    /// Gives a pending block to `stream`, which comes after all its fences.
    fn adopt_pending(&mut self, Pending { span, fences }: Pending, stream: StreamId) {
        self.spans[span].state = State::Taken;
        self.stats.active_bytes -= self.spans[span].size;
        self.recycle(span, self.streams.translate(&fences, stream));
    }

    pub fn set_limit(&mut self, limit_bytes: Option<usize>) -> Result<()> {
        if limit_bytes.is_some_and(|limit| self.supply.reserved_bytes > limit) {
            self.empty()?;
        }
        self.supply.limit_bytes = limit_bytes;
        Ok(())
    }

    /// Waits for the work on all cached memory, and gives back what holds no block. The memory of a stream
    /// that someone else is capturing stays.
    pub fn empty(&mut self) -> Result<()> {
        let free = self.spans.ids().map(|id| &self.spans[id]).filter(|span| span.state == State::Free);
        let mut fences: Vec<_> = free.map(|span| span.fence()).collect();
        fences.extend(self.pending.iter().flatten().flat_map(|pending| &pending.fences));
        fences.extend(self.pages.iter().flat_map(|pages| pages.views.fences()));
        // The latest of each stream comes first, and settles the others.
        fences.sort_unstable();
        fences.dedup();
        fences.iter().rev().try_for_each(|&fence| self.streams.wait(&self.supply.driver, fence).map(drop))?;

        for queue in 0..self.pending.len() {
            for pending in std::mem::take(&mut self.pending[queue]) {
                if pending.fences.iter().all(|&fence| self.streams.has_finished(fence)) {
                    let stream = self.spans[pending.span].stream;
                    self.adopt_pending(pending, stream);
                } else {
                    self.pending[queue].push_back(pending);
                }
            }
        }
        for mut id in self.idle_spans() {
            while self.is_idle(id)
                && let Some(above) = self.spans[id].above.filter(|&above| self.is_idle(above))
            {
                id = self.spans.transfer(above, self.spans[id].fence(), self.spans[id].class);
            }
        }
        let idle = self.idle_spans();
        match &mut self.pages {
            Some(Pages { homes, views, .. }) => {
                let litter = homes.discard(&mut self.spans, &mut self.supply, &idle);
                views.discard(&mut self.supply, &self.streams, homes);
                self.supply.litter.extend(litter);
            }
            None => segments::discard(&mut self.spans, &mut self.supply, &idle),
        }
        self.slack = Slack::default();
        self.supply.sweep()
    }

    /// Whether a span is free, with no work left on it.
    fn is_idle(&self, id: SpanId) -> bool {
        self.spans[id].state == State::Free && self.streams.has_finished(self.spans[id].fence())
    }

    fn idle_spans(&self) -> Vec<SpanId> {
        self.spans.ids().filter(|&id| self.is_idle(id)).collect()
    }
}

impl<D: Driver> Drop for Cache<D> {
    fn drop(&mut self) {
        // Nobody is left to hear of an error. After a second one the memory stays with the driver,
        // which is better than unmapping it under work that may still run.
        let _ = self.empty().or_else(|_| self.empty());
    }
}
