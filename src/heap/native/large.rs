//! Large blocks: each has a span to itself.

use std::alloc::Layout;

use super::misuse::CHECKED;
use super::pages::{PAGE, PageHeap, Request, Span, State};
use super::zeroing::{self, SPARSE_MIN, Sparseness};
use super::{Contents, misuse};
use crate::os::{ADDRESS_LIMIT, Addr, Extent, FRAME, Os, Refusal, sanitizer};

/// No size or alignment beyond this can be mapped, and none up to it overflows when pages are added.
const MAX_SIZE: usize = ADDRESS_LIMIT / 4;

/// Blocks start at a multiple of this in their first page. Equal-sized tensors would otherwise have equal
/// offsets, and a loop over several would crowd into the same cache sets.
const STAGGER: usize = 512;

/// From this size on, moving a growing block's frames is quicker than copying them.
const REMAP_MIN: usize = 2 * FRAME;

pub struct LargeBlocks<'a, O> {
    pub pages: &'a PageHeap<O>,
    pub sparseness: &'a Sparseness,
}

impl<O: Os> LargeBlocks<'_, O> {
    pub fn allocate(&self, layout: Layout, contents: Contents) -> Result<Addr, Refusal> {
        let (size, align) = (layout.size(), layout.align());
        let len = span_len(layout).ok_or(Refusal::TooLarge)?;
        let zeroed = contents == Contents::Zeros;
        if zeroed
            && size >= SPARSE_MIN
            && align <= PAGE
            && self.sparseness.bet_on_sparse()
            && let Some(span) = self.pages.allocate_separate(len)
        {
            span.zeroed.set(true);
            self.pages.purge_at_least(self.sparseness.take_waste());
            return Ok(hand_out(span, Extent::new(span.extent().start, size)));
        }
        let (span, zeros) = self.pages.allocate(Request::new(len, align), State::Large)?;
        span.zeroed.set(zeroed);
        let start = span.extent().start;
        let block = Extent::new((start + start.0 / PAGE * STAGGER % PAGE).align_down(align), size);
        hand_out(span, block);
        if zeroed {
            // SAFETY: the block lies in the new span.
            unsafe { zeroing::clear(block, &zeros) };
        }
        Ok(block.start)
    }

    /// # Safety
    ///
    /// The caller owns the block, and has no more use for it.
    pub unsafe fn free(&self, block: Extent) {
        let span = self.span_of(block);
        if span.zeroed.get() && block.len() >= SPARSE_MIN {
            // SAFETY: the caller's contract.
            unsafe { self.sparseness.learn(&self.pages.os, span, block) };
        }
        sanitizer::forbid(block);
        // SAFETY: the caller's contract; the block is all that is in the span.
        unsafe { self.pages.free(span) };
    }

    /// Gives a block another large layout without copying it, if that can be done.
    ///
    /// # Safety
    ///
    /// The caller owns the block. On success it owns the one returned instead.
    pub unsafe fn resize(&self, block: Extent, layout: Layout) -> Option<Addr> {
        let span = self.span_of(block);
        if span.state() == State::Separate || block.start.offset_in(layout.align()) != 0 {
            return None;
        }
        let offset = block.start.offset_in(PAGE);
        let len =
            span_len(layout)?.max((offset + sanitizer::with_red_zone(layout.size())).next_multiple_of(PAGE));
        // Before any of it is freed, when it may at once be another thread's.
        let tail = Extent::between(block.start + layout.size(), block.end);
        sanitizer::forbid(tail);
        let span = if self.pages.resize_in_place(span, len) {
            span
        } else if block.len() >= REMAP_MIN {
            // SAFETY: the caller's contract.
            unsafe { self.pages.remap(span, block, len, layout.align()) }?
        } else {
            return None;
        };
        span.zeroed.set(false);
        Some(hand_out(span, Extent::new(span.extent().start + offset, layout.size())))
    }

    /// Ends the process if `block` is seen not to be a live large block.
    pub fn span_of(&self, block: Extent) -> Span {
        let is_large = |span: &Span| matches!(span.state(), State::Large | State::Separate);
        let found = self.pages.map.get(block.start);
        match found.filter(|span| is_large(span) && span.extent().start == block.start.align_down(PAGE)) {
            Some(span) if CHECKED && span.block.get().start != block.start => misuse::foreign_pointer(),
            Some(span) if CHECKED && span.block.get() != block => misuse::wrong_size(),
            Some(span) if span.extent().covers(block) => span,
            _ => misuse::not_as_described(found, block.start),
        }
    }
}

/// Makes `block` the one part of `span` that is the program's.
fn hand_out(span: Span, block: Extent) -> Addr {
    if CHECKED {
        span.block.set(block);
    }
    sanitizer::forbid(span.extent());
    sanitizer::allow(block);
    block.start
}

/// Room for the block at any stagger, so that equal requests fit each other's spans.
fn span_len(layout: Layout) -> Option<usize> {
    let slack = PAGE.saturating_sub(layout.align().max(STAGGER));
    let is_sane = layout.size() <= MAX_SIZE && layout.align() <= MAX_SIZE;
    is_sane.then(|| (sanitizer::with_red_zone(layout.size().max(1)) + slack).next_multiple_of(PAGE))
}
