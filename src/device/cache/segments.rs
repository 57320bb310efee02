//! Memory from plain allocations, for devices that cannot map pages.
//!
//! A segment goes back only when all of it is free. So a block is never cut from a span many times
//! its size, where it could pin a huge segment.

use super::ledger::Litter;
use super::miss::unless_exhausted;
use super::spans::{Class, SpanId, State};
use super::{Cache, Request};
use crate::Result;
use crate::device::Driver;

/// Requests up to this share small segments. It is higher than with pages, since they would pin large ones.
pub const SMALL_LIMIT: usize = 1 << 20;
/// Segments are multiples of this, which is what the driver rounds to anyway.
const SEGMENT_GRAIN: usize = 2 << 20;
/// A large block may be cut from a span of up to this many times its size. More shares segments
/// better, and lets smaller blocks pin them.
const MAX_SPLIT: usize = 16;
/// Large requests up to half of this share segments of this size, which saves driver calls.
const SHARED_SEGMENT: usize = MAX_SPLIT * SMALL_LIMIT;

pub fn size_for(request: Request) -> usize {
    match request.class {
        Class::Large if request.size <= SHARED_SEGMENT / 2 => SHARED_SEGMENT,
        _ => request.size.next_multiple_of(SEGMENT_GRAIN),
    }
}

impl<D: Driver> Cache<D> {
    /// Whether a request should keep out of a free span that it fits.
    #[inline]
    pub(super) fn would_pin(&self, id: SpanId, request: Request) -> bool {
        self.page.is_none() && request.class == Class::Large && self.spans[id].size / MAX_SPLIT > request.size
    }

    /// Serves a request from a new segment: of the usual size, or else of just the request's.
    pub(super) fn add_segment(&mut self, request: Request) -> Result<SpanId> {
        let usual = size_for(request);
        let (address, size) = match unless_exhausted(self.ledger.allocate_segment(&self.driver, usual))? {
            Some(address) => (address, usual),
            None => (self.ledger.allocate_segment(&self.driver, request.size)?, request.size),
        };
        self.history.note("segment_alloc", address, size, request.stream.index());
        let id = self.spans.add(address, size, request.stream, request.class);
        let id = self.spans.release(id, self.spans[id].fence());
        Ok(self.spans.carve_low(id, request.size))
    }

    /// Discards the segments that are wholly free. No work may be left on free spans.
    pub(super) fn discard_segments(&mut self) {
        for id in self.spans.ids().collect::<Vec<_>>() {
            let span = &self.spans[id];
            if span.state == State::Free && span.below.is_none() && span.above.is_none() {
                self.history.note("segment_free", span.address, span.size, span.stream.index());
                self.ledger.discard(Litter::Segment { address: span.address, bytes: span.size });
                self.spans.take(id);
                self.spans.remove(id);
            }
        }
    }
}
