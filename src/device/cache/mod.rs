//! The allocator's state and policy, with no lock of its own.
//!
//! | file | job |
//! |---|---|
//! | this one | a cache hit and a free |
//! | `miss` | everything else that a request may need, cheapest first |
//! | `slack` | when to grow although memory is idle |
//! | `spans`, `pool` | splitting, merging and finding free memory |
//! | `streams` | what has finished, and waiting for what has not |
//! | `sharing` | blocks on several streams and in graphs |
//! | `pages`, `views`, `stitch` | memory from virtual memory calls, and moving it |
//! | `segments` | memory from plain allocations |
//! | `ledger` | the limit, and undoing calls |
//! | `release` | giving memory back |
//! | `inspect`, `check` | statistics, snapshots and the checker |

#[cfg(feature = "_fuzz")]
mod check;
mod inspect;
mod ledger;
mod miss;
mod pages;
mod pool;
mod release;
mod segments;
mod sharing;
mod slack;
mod spans;
mod stitch;
mod streams;
mod views;

use ledger::Ledger;
use pages::Homes;
pub(super) use sharing::GraphId;
use sharing::{Graphs, Pending};
use slack::Slack;
use spans::{Class, SpanId, Spans};
pub(super) use streams::StreamId;
use streams::{Fence, Streams};
use views::Views;

use super::snapshot::History;
use super::{Access, DeviceOptions, DeviceStats, Driver};
use crate::Result;

/// Sizes are rounded up to this, as in PyTorch. Less would break the alignment that kernels assume.
const GRAIN: usize = 512;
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

/// Each reserved byte is litter in the ledger, or lies in exactly one span that is free, pending,
/// lent, or a block that is not stitched. Only the holder of the allocator's lock touches any of it.
pub struct Cache<D: Driver> {
    spans: Spans,
    streams: Streams<D>,
    /// The page size, or `None` if memory comes in segments.
    page: Option<usize>,
    small_limit: usize,
    homes: Homes<D::Page>,
    views: Views,
    pending: Vec<Pending>,
    pending_bytes: usize,
    graphs: Graphs,
    slack: Slack,
    ledger: Ledger<D>,
    /// The figures that no other field keeps.
    stats: DeviceStats,
    history: History,
    ordinal: usize,
    /// Last, so that it outlives the events and streams.
    driver: D,
}

impl<D: Driver> Cache<D> {
    pub fn new(driver: D, options: DeviceOptions) -> Self {
        let is_usable = |page: &usize| page.is_power_of_two() && *page > GRAIN;
        let page = driver.page_bytes().filter(is_usable).filter(|_| !options.plain_segments);
        Self {
            spans: Spans::default(),
            streams: Streams::new(),
            page,
            small_limit: page.map_or(segments::SMALL_LIMIT, |page| SMALL_LIMIT.min(page / 2)),
            homes: Homes::new(),
            views: Views::default(),
            pending: Vec::new(),
            pending_bytes: 0,
            graphs: Graphs::default(),
            slack: Slack::default(),
            ledger: Ledger::new(&driver, options.limit_bytes),
            stats: DeviceStats::default(),
            history: History::new(options.history_entries),
            ordinal: options.ordinal,
            driver,
        }
    }

    pub fn add_stream(&mut self, handle: D::Stream) -> StreamId {
        let id = self.streams.add(&self.driver, handle);
        self.spans.add_stream(id);
        id
    }

    pub fn retire_stream(&mut self, id: StreamId) -> Option<D::Stream> {
        self.streams.retire(&self.driver, id)
    }

    /// `bytes` is not 0.
    #[inline]
    pub fn allocate(&mut self, stream: StreamId, bytes: usize) -> Result<Place> {
        if bytes > MAX_REQUEST {
            return Err(self.out_of_memory(stream, bytes));
        }
        let size = bytes.next_multiple_of(GRAIN);
        let class = if size <= self.small_limit { Class::Small } else { Class::Large };
        let request = Request { stream, class, size };
        let span = match self.take_fit(request) {
            Some(id) => id,
            None => self.miss(request, bytes)?,
        };
        self.spans[span].requested = bytes;
        let stats = &mut self.stats;
        stats.allocations += 1;
        stats.requested_bytes += bytes;
        stats.allocated_bytes += size;
        stats.peak_requested_bytes = stats.peak_requested_bytes.max(stats.requested_bytes);
        stats.peak_allocated_bytes = stats.peak_allocated_bytes.max(stats.allocated_bytes);
        if let Some(graph) = self.streams[stream].capture {
            self.keep(graph, span, Access::Write);
        }
        self.note_block("alloc", span);
        Ok(Place { span, address: self.spans[span].address })
    }

    /// One holder of a block lets go.
    #[inline]
    pub fn free(&mut self, id: SpanId) {
        if self.spans[id].sharing.is_some() {
            return self.free_shared(id);
        }
        self.count_free(id);
        self.recycle(id, self.streams.now(self.spans[id].stream));
    }

    #[inline]
    fn take_fit(&mut self, request: Request) -> Option<SpanId> {
        let id = self.spans.best_fit(request.stream, request.class, request.size)?;
        (!self.would_pin(id, request)).then(|| self.spans.carve_low(id, request.size))
    }

    #[inline]
    fn count_free(&mut self, id: SpanId) {
        self.stats.frees += 1;
        self.stats.requested_bytes -= self.spans[id].requested;
        self.stats.allocated_bytes -= self.spans[id].size;
        self.note_block("free_requested", id);
    }

    /// Puts a block's memory in the pools of `fence.stream`. The fence covers all work on it.
    #[inline]
    fn recycle(&mut self, id: SpanId, fence: Fence) {
        self.note_block("free_completed", id);
        if self.spans[id].is_stitched {
            self.unstitch(id, fence);
        } else {
            self.spans.release(id, fence);
        }
    }
}

/// A request, rounded up to the grain.
#[derive(Clone, Copy)]
struct Request {
    stream: StreamId,
    class: Class,
    size: usize,
}
