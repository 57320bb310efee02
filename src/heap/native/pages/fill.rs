//! Taking cold pages into use without growing the heap more than its blocks need: idle frames are moved into them,
//! and idle pages that cannot move are given back in their place.

use std::sync::atomic::Ordering::Relaxed;

use super::books::Books;
use super::placement::{MAX_COLD_PARTS, Window};
use super::probation::{ALLOWANCE, Frame, Occasion, Standing};
use super::{PageHeap, Span, State};
use crate::os::{Extent, FRAME, Os};

/// A heap that has never held more than this takes no huge pages: they would cost it more memory than
/// they save time.
const SMALL_HEAP: usize = 8 << 20;

/// Pages taken out of the free spans, whose cold parts are still to be seen to.
pub struct Claim {
    pub window: Extent,
    /// The rest of the cold frames in which the window starts and ends, in transit so that nobody uses them meanwhile.
    margins: [Option<Span>; 2],
    /// With the margins.
    extent: Extent,
    /// In address order. Some may be empty.
    cold: [Extent; MAX_COLD_PARTS],
}

impl<O: Os> Books<'_, O> {
    /// Leaves the window's pages in no span. The caller puts them in one before it unlocks.
    pub fn claim(&mut self, window: Window) -> Claim {
        self.slack.high_water = self.slack.high_water.min(self.footprint());
        if self.machine.is_none() && self.footprint() + window.extent.len() > SMALL_HEAP {
            self.machine = Some(self.os.machine());
        }
        let extent = if self.machine.is_some() { self.widen_to_cold_frames(window) } else { window.extent };
        let mut cold = [Extent::EMPTY; MAX_COLD_PARTS];
        let mut slots = cold.iter_mut();
        self.carve(window.first, extent, |part| _ = slots.next().map(|slot| *slot = part));
        let margins = extent
            .around(window.extent)
            .map(|margin| (!margin.is_empty()).then(|| self.enter(margin, State::InTransit)));
        Claim { window: window.extent, margins, extent, cold }
    }

    /// Frees what is left of a claim whose window is in no span again, and of which `lost` is no longer ours.
    pub fn abandon(&mut self, claim: &Claim, lost: Extent) {
        claim.margins.into_iter().flatten().for_each(|margin| _ = self.strike(margin));
        self.write_off(claim.extent, lost);
    }
}

impl<O: Os> PageHeap<O> {
    /// Readies a claim's window, which is now in `span`. The caller will move frames of its own into the first
    /// `incoming` bytes, and sees to the first `copied` in any case.
    ///
    /// The error is a part of the claim that is no longer ours, which the caller must abandon.
    pub(super) fn fill(
        &self,
        claim: &mut Claim,
        span: Span,
        incoming: usize,
        copied: usize,
    ) -> Result<(), Extent> {
        let (kind, window, cold) = (span.kind(), claim.window, claim.cold);
        let wanted = Extent::between(
            if incoming == 0 { claim.extent.start } else { window.start + incoming },
            claim.extent.end,
        );
        let mut fresh = claim.cold.iter().map(|part| part.overlap(wanted).len()).sum();
        if !self.is_distrusted(kind) {
            for part in &mut claim.cold {
                fresh -= self
                    .move_idle_frames(part, wanted)
                    .inspect_err(|_| self.dismiss(claim.extent.inner(FRAME)))?;
            }
        }
        let is_broken = |part: &Extent| self.frames().at(part.start) == Frame::BROKEN;
        let ends = cold.into_iter().flat_map(|part| part.around(part.inner(FRAME)));
        let refaulted = ends.filter(is_broken).map(Extent::len).sum();
        let (is_big, kind_bytes) = self.make_room(fresh, refaulted, claim.extent.len() - window.len(), span);

        let mut rest = Extent::between(window.start + incoming.max(copied), window.end);
        for (part, whole) in claim.cold.into_iter().zip(cold) {
            // Frames were moved in between these two. The first is left for the caller's, which may not come.
            let passed = Extent::between(whole.start, part.start.min(wanted.start));
            for empty in [passed, part].map(|pages| pages.inner(FRAME)) {
                if is_big && !empty.is_empty() {
                    self.admit(empty, kind);
                }
            }
            if part.is_empty() {
                continue;
            }
            let [warm, after] = rest.around(part);
            // SAFETY: a part of the window, which the caller has just claimed.
            unsafe { self.reuse(span, warm, kind_bytes) };
            rest = after;
        }
        // SAFETY: as above.
        unsafe { self.reuse(span, rest, kind_bytes) };

        self.attribute(window, kind);
        for margin in claim.margins.into_iter().flatten() {
            let stays_cold = self.frames().at(margin.extent().start).standing == Standing::Thin
                && claim.cold.iter().any(|part| part.covers(margin.extent()));
            self.books().release(margin, if stays_cold { State::Cold } else { State::Warm });
        }
        Ok(())
    }

    /// Moves idle frames into those of `cold` that are `wanted`, and says how many bytes. What follows them is
    /// left in `cold`.
    fn move_idle_frames(&self, cold: &mut Extent, wanted: Extent) -> Result<usize, Extent> {
        let frames = cold.overlap(wanted).inner(FRAME);
        let mut to = frames;
        while let Some(donor) = self.take_donor(to.len()) {
            // SAFETY: the donor is free memory in transit, and the caller holds `to`, which is cold.
            let moved = unsafe { self.move_frames(donor.extent(), to.start) };
            let state = if moved.len == donor.len() { State::Cold } else { State::Warm };
            self.books().release(donor, state);
            if let Some(lost) = moved.lost {
                return Err(lost);
            }
            if moved.len == 0 {
                break;
            }
            to.start = to.start + moved.len;
            cold.start = to.start;
        }
        Ok(to.start - frames.start)
    }

    fn take_donor(&self, most: usize) -> Option<Span> {
        (most > 0 && self.os.can_move()).then(|| self.books().take_idle(State::Warm, most, FRAME))?
    }

    /// Prepares for `fresh` bytes to be faulted in for `span`, of which some are `refaulted` and the `margins` will be
    /// free. Says whether the heap is big, and what the span's kind holds.
    pub(super) fn make_room(
        &self,
        fresh: usize,
        refaulted: usize,
        margins: usize,
        span: Span,
    ) -> (bool, usize) {
        let mut books = self.books();
        let now = books.heat.now();
        books.slack.note_refaults(refaulted, now);
        let ceiling =
            books.slack.ceiling(books.used, self.probation.counts.thin_bytes(), books.is_contended());
        // Few of a table's pages will be faulted.
        let spared = if self.is_table(span.kind(), span.len()) { ALLOWANCE } else { 0 };
        let surplus = (books.footprint() + margins).saturating_sub(ceiling + spared);
        let facts = (books.machine.is_some(), books.used_by(span.kind()));
        if fresh == 0 {
            return facts;
        }
        books.faulted = books.faulted.saturating_add(fresh);
        books.decay.note_faults(fresh, || self.os.now());
        drop(books);
        self.has_grown.store(true, Relaxed);
        // Not for a slab: its thread holds its cache's lock, and starting a thread may call the heap.
        if span.state() == State::Large {
            self.hire_keeper();
        }
        self.purge_at_least(surplus.min(fresh).next_multiple_of(FRAME));
        if self.probation.cleared_lately.load(Relaxed) > ALLOWANCE {
            self.audit(Occasion::Growth);
        }
        facts
    }
}
