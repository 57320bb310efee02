//! Memory from plain allocations, for devices that cannot map pages.
//!
//! A segment goes back only when all of it is free. So a block is never cut from a span many times
//! its size, where it could pin a huge segment.

use super::spans::{Class, Request, SpanId, Spans};
use super::supply::{Litter, Supply, unless_exhausted};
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

/// Whether a request should keep out of a free span of this size.
#[inline]
pub fn would_pin(span_size: usize, request: Request) -> bool {
    request.class == Class::Large && span_size / MAX_SPLIT > request.size
}

/// Gives the request's stream a new segment: of the usual size, or else of just the request's.
pub fn add<D: Driver>(spans: &mut Spans, supply: &mut Supply<D>, request: Request) -> Result<()> {
    let usual = size_for(request);
    let (address, size) = match unless_exhausted(supply.allocate_segment(usual))? {
        Some(address) => (address, usual),
        None => (supply.allocate_segment(request.size)?, request.size),
    };
    supply.history.note_segment("segment_alloc", address, size);
    let id = spans.add(address, size, request.stream, request.class);
    spans.release(id, spans[id].fence());
    Ok(())
}

/// Discards those of the `idle` spans that are whole segments.
pub fn discard<D: Driver>(spans: &mut Spans, supply: &mut Supply<D>, idle: &[SpanId]) {
    for &id in idle {
        let span = &spans[id];
        if span.below.is_none() && span.above.is_none() {
            supply.history.note_segment("segment_free", span.address, span.size);
            supply.litter.push_back(Litter::Segment(span.address..span.end()));
            spans.take(id);
            spans.remove(id);
        }
    }
}
