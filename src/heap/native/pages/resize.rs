//! Growing and shrinking a large block's span without copying it.

use std::ptr;

use super::{PageHeap, Request, Span, State};
use crate::os::{Extent, FRAME, Os, sanitizer};

impl<O: Os> PageHeap<O> {
    /// Gives a span `len` bytes without moving its start, if the pages after it are free.
    pub fn resize_in_place(&self, span: Span, len: usize) -> bool {
        let old = span.extent();
        let new = Extent::new(old.start, len);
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
        books.resize(span, Extent::between(old.start, claim.extent.end));
        drop(books);

        let filled = self.fill(&mut claim, Extent::EMPTY);
        let mut books = self.books();
        match filled {
            Ok(()) => _ = books.cut_down(span, new),
            Err(lost) => {
                books.resize(span, old);
                books.write_off(claim.extent, lost);
            }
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
    pub unsafe fn remap(&self, span: Span, contents: Extent, len: usize, align: usize) -> Option<Span> {
        let (old, frames) = (span.extent(), contents.inner(FRAME));
        if frames.is_empty() || !self.os.can_move() {
            return None;
        }
        let align = align.max(FRAME);
        let request = Request { len, align, phase: old.start.offset_in(align) };
        let (new, _) = self.allocate_cold(request, State::Large, frames.end - old.start).ok()?;
        let translate = |addr| new.extent().start + (addr - old.start);

        // SAFETY: the caller owns the source, and we the destination, which is in the same phase.
        let outcome = unsafe { self.os.move_frames(frames, translate(frames.start)) };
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
        Some(new)
    }
}
