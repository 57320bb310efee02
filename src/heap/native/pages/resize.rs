//! Growing and shrinking a large block's span without copying it.

use std::ptr;

use super::{Kind, PageHeap, Request, Span, State};
use crate::heap::native::Contents;
use crate::os::{Extent, FRAME, Os, sanitizer};

/// A block grows slowly if, since it was made, this much has been handed out and so many times its length.
const SLOW: (usize, usize) = (16 << 20, 8);

impl<O: Os> PageHeap<O> {
    /// What to ask for when the block in `span` grows.
    pub fn growth_of(&self, span: Span) -> Contents {
        let is_slow = self.books().heat.age(span.since()) > SLOW.0.max(span.len().saturating_mul(SLOW.1));
        if is_slow { Contents::SlowGrowth { from: span.len() } } else { Contents::Any }
    }

    /// Gives a span `len` bytes without moving its start, if the pages after it are free.
    pub fn resize_in_place(&self, span: Span, len: usize, growth: Contents) -> bool {
        let old = span.extent();
        let new = Extent::new(old.start, len);
        self.audit_if_overdue();
        let mut books = self.books();
        if len <= old.len() {
            books.cut_down(span, new);
            self.unlock_and_tend(books);
            return true;
        }
        let extra = len - old.len();
        if extra > books.headroom() || books.prepare().is_none() {
            return false;
        }
        let free_end = books.free_from(old.end).map_or(old.end, |next| next.extent().end);
        if books.frontier == Some(free_end) && free_end < new.end {
            _ = books.reserve(new.end - free_end);
        }
        let Some(window) = books.window_at(old.end, extra) else { return false };
        let mut claim = books.claim(window);
        books.resize(span, new, Kind::of(growth, len));
        drop(books);

        let filled = self.fill(&mut claim, span, 0, 0);
        let mut books = self.books();
        if let Err(lost) = filled {
            books.resize(span, old, span.kind());
            books.abandon(&claim, lost);
        }
        books.note_peak();
        self.unlock_and_tend(books);
        filled.is_ok()
    }

    /// Replaces a span by a longer one elsewhere, moving the frames behind `contents` instead of copying
    /// them. They keep their offset in the span, and their alignment up to `align`.
    ///
    /// # Safety
    ///
    /// The caller owns the span, which covers `contents`. On success it no longer does.
    pub unsafe fn remap(
        &self,
        span: Span,
        contents: Extent,
        len: usize,
        align: usize,
        growth: Contents,
    ) -> Option<Span> {
        let (old, frames) = (span.extent(), contents.inner(FRAME));
        if frames.is_empty() || !self.os.can_move() {
            return None;
        }
        let align = align.max(FRAME);
        let request = Request { phase: old.start.offset_in(align), ..Request::new(len, align, growth) };
        let new = self.allocate_cold(request, State::Large, frames.end - old.start).ok()?;
        let translate = |addr| new.extent().start + (addr - old.start);

        // SAFETY: the caller owns the source, and we the destination, which is in the same phase.
        let outcome = unsafe { self.move_frames(frames, translate(frames.start)) };
        let moved = Extent::new(frames.start, outcome.len);
        sanitizer::allow(Extent::new(translate(contents.start), contents.len()));
        if let Some(lost) = outcome.lost {
            // SAFETY: what moved lies before what was lost, and its source is still mapped.
            unsafe {
                ptr::copy_nonoverlapping::<u8>(
                    translate(moved.start).as_ptr(),
                    moved.start.as_ptr(),
                    moved.len(),
                )
            };
            let mut books = self.books();
            let extent = books.strike(new);
            books.write_off(extent, lost);
            self.unlock_and_tend(books);
            return None;
        }
        for rest in contents.around(moved) {
            // SAFETY: both spans are ours, and the new one is the longer.
            unsafe {
                ptr::copy_nonoverlapping::<u8>(
                    rest.start.as_ptr(),
                    translate(rest.start).as_ptr(),
                    rest.len(),
                )
            };
        }
        sanitizer::forbid(contents);

        let mut books = self.books();
        let is_hollow = !moved.is_empty() && books.cut_down(span, moved);
        books.release(span, if is_hollow { State::Cold } else { State::Warm });
        books.note_peak();
        self.unlock_and_tend(books);
        // What was copied in place of frames has taken new pages, and left as many free.
        self.make_room(frames.end - old.start.align_down(FRAME) - moved.len(), 0, 0, new);
        Some(new)
    }
}
