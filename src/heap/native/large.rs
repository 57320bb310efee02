//! Large blocks: each has a span to itself.

use std::alloc::Layout;
use std::sync::atomic::Ordering::Relaxed;

use super::misuse::CHECKED;
use super::pages::{Request, Span, State};
use super::small::{Class, Owner, SmallBlocks};
use super::{Contents, misuse};
use crate::os::{ADDRESS_LIMIT, Addr, Extent, FRAME, Os, PAGE, Refusal, sanitizer};

/// No size or alignment beyond this can be mapped, and none up to it overflows when pages are added.
const MAX_SIZE: usize = ADDRESS_LIMIT / 4;

/// Blocks start at a multiple of this in their first page. Equal-sized tensors would otherwise have equal
/// offsets, and a loop over several would crowd into the same cache sets.
const STAGGER: usize = 512;

/// From this size on, moving a growing block's frames is quicker than copying them.
const REMAP_MIN: usize = 2 * FRAME;

/// By how much the cached spans that a thread has handed out may exceed their blocks' needs, in all.
const SURPLUS: usize = 1 << 20;

/// Blocks that another thread frees never give their surplus back. So each span from the page heap makes up for
/// one part in this many of its length.
const SURPLUS_SHARE: usize = 64;

pub struct LargeBlocks<'a, O> {
    pub small: SmallBlocks<'a, O>,
    pub cache: Option<Owner>,
}

impl<O: Os> LargeBlocks<'_, O> {
    #[inline]
    pub fn allocate(&self, layout: Layout, contents: Contents) -> Result<Addr, Refusal> {
        let (size, align) = (layout.size(), layout.align());
        let len = span_len(layout).ok_or(Refusal::TooLarge)?;
        let (pages, may_be_stale) = (self.small.pages, contents != Contents::Zeros && align <= PAGE);
        let cached =
            may_be_stale.then(|| self.cached_span(len).or_else(|| pages.take_exchanged(len))).flatten();
        let span =
            cached.map_or_else(|| pages.allocate(Request::new(len, align, contents), State::Large), Ok)?;
        if let Some([last, earlier]) =
            self.cache.as_deref().map(|cache| &cache.recent).filter(|_| may_be_stale)
        {
            earlier.store(last.load(Relaxed), Relaxed);
            last.store(span.extent().start.0, Relaxed);
        }
        let start = span.extent().start;
        Ok(hand_out(span, Extent::new((start + start.0 / PAGE * STAGGER % PAGE).align_down(align), size)))
    }

    /// # Safety
    ///
    /// The caller owns the block, and has no more use for it.
    #[inline]
    pub unsafe fn free(&self, block: Extent) {
        let span = self.span_of(block);
        sanitizer::forbid(block);
        let is_recent =
            |owner: &Owner| owner.recent.iter().any(|start| start.load(Relaxed) == span.extent().start.0);
        if let Some(owner) = self.cache {
            owner
                .surplus
                .store(owner.surplus.load(Relaxed).saturating_sub(span.len() - block.len()), Relaxed);
        }
        // Only scratch is kept. Other blocks would break up the free pages, for few hits.
        let Some(class) =
            Class::of_span(span.len()).filter(|_| self.cache.is_some_and(|owner| is_recent(&owner)))
        else {
            // SAFETY: the caller's contract; the block is all that is in the span.
            return unsafe { self.small.pages.free(span) };
        };
        span.is_cached.store(true, Relaxed);
        // SAFETY: as above.
        unsafe { self.small.free(self.cache, class, span.extent().start) };
    }

    /// The span of its class that this thread freed last, if that will do. If not, it makes way for one that will.
    #[inline]
    fn cached_span(&self, len: usize) -> Option<Span> {
        let (owner, class) = (self.cache?, Class::of_span(len)?);
        let surplus = owner.surplus.load(Relaxed);
        owner.surplus.store(surplus.saturating_sub(len / SURPLUS_SHARE), Relaxed);
        let span = self.small.pages.map.get(self.small.allocate(self.cache, class)?)?;
        span.is_cached.store(false, Relaxed);
        if let Some(more) = span.len().checked_sub(len).filter(|more| surplus + more <= SURPLUS) {
            owner.surplus.store(surplus + more, Relaxed);
            return Some(span);
        }
        // SAFETY: it was free in our cache.
        unsafe { self.small.pages.free(span) };
        None
    }

    /// Gives a block another large layout without copying it, if that can be done.
    ///
    /// # Safety
    ///
    /// The caller owns the block. On success it owns the one returned instead.
    pub unsafe fn resize(&self, block: Extent, layout: Layout, growth: Contents) -> Option<Addr> {
        let span = self.span_of(block);
        if block.start.offset_in(layout.align()) != 0 {
            return None;
        }
        let offset = block.start.offset_in(PAGE);
        let len =
            span_len(layout)?.max((offset + sanitizer::with_red_zone(layout.size())).next_multiple_of(PAGE));
        // Before any of it is freed, when it may at once be another thread's.
        let tail = Extent::between(block.start + layout.size(), block.end);
        sanitizer::forbid(tail);
        let span = if self.small.pages.resize_in_place(span, len, growth) {
            span
        } else if block.len() >= REMAP_MIN {
            // SAFETY: the caller's contract.
            unsafe { self.small.pages.remap(span, block, len, layout.align(), growth) }?
        } else {
            return None;
        };
        Some(hand_out(span, Extent::new(span.extent().start + offset, layout.size())))
    }

    /// The size that was asked for. It ends the process if no live large block is seen to start there.
    pub fn size_of(&self, start: Addr) -> usize {
        let size = self.small.pages.map.get(start).map_or(0, |span| span.placing.load(Relaxed) / PAGE);
        self.span_of(Extent::new(start, size));
        size
    }

    /// Ends the process if `block` is seen not to be a live large block.
    #[inline]
    pub fn span_of(&self, block: Extent) -> Span {
        let found = self.small.pages.map.get(block.start);
        let starts_there =
            |span: &Span| span.state() == State::Large && span.extent().start == block.start.align_down(PAGE);
        match found.filter(starts_there) {
            Some(span) if span.is_cached.load(Relaxed) => misuse::double_free(),
            Some(span) if span.placing.load(Relaxed) % PAGE != placing(block) % PAGE => {
                misuse::foreign_pointer()
            }
            Some(span) if CHECKED && span.placing.load(Relaxed) != placing(block) => misuse::wrong_size(),
            Some(span) if span.extent().covers(block) => span,
            _ => misuse::not_as_described(found, block.start),
        }
    }
}

/// A block's length and its offset in its first page, as one word.
fn placing(block: Extent) -> usize {
    block.len().wrapping_mul(PAGE) + block.start.offset_in(PAGE)
}

/// Makes `block` the one part of `span` that is the program's.
#[inline]
fn hand_out(span: Span, block: Extent) -> Addr {
    span.placing.store(placing(block), Relaxed);
    sanitizer::forbid(span.extent());
    sanitizer::allow(block);
    block.start
}

/// Room for the block at any stagger, so that equal requests fit each other's spans.
#[inline]
fn span_len(layout: Layout) -> Option<usize> {
    let slack = PAGE.saturating_sub(layout.align().max(STAGGER));
    let is_sane = layout.size() <= MAX_SIZE && layout.align() <= MAX_SIZE;
    is_sane.then(|| (sanitizer::with_red_zone(layout.size().max(1)) + slack).next_multiple_of(PAGE))
}
