//! Making a window's cold frames warm, by moving idle pages into them instead of faulting new ones.

use super::books::Books;
use super::placement::{MAX_COLD_PARTS, Window};
use super::{PageHeap, Span, State};
use crate::os::{Extent, FRAME, Os};

/// A heap that has never held more than this takes no huge pages: they would cost it more memory than
/// they save time.
const SMALL_HEAP: usize = 8 << 20;

/// The parts of a new span that read as zero, in address order. Some may be empty.
pub type Zeros = [Extent; MAX_COLD_PARTS];

pub const NO_ZEROS: Zeros = [Extent::EMPTY; MAX_COLD_PARTS];

/// Pages taken out of the free spans, whose cold parts are still to be seen to.
pub struct Claim {
    /// The window and the rest of the huge pages that it touches, held so that nobody uses them meanwhile.
    pub extent: Extent,
    pub cold: Zeros,
    /// What to tell the kernel about the cold frames.
    advice: Option<bool>,
}

impl<O: Os> Books<'_, O> {
    /// Leaves the window's pages in no span. The caller makes one of them before it unlocks.
    pub fn claim(&mut self, window: Window) -> Claim {
        if self.machine.is_none() && self.used + self.warm.bytes() + window.extent.len() > SMALL_HEAP {
            self.machine = Some(self.os.machine());
        }
        let huge = self.settings.huge_pages && self.machine.is_some_and(|machine| machine.huge_frames);
        self.has_huge_frames |= huge;
        let extent = if huge { self.widen_to_cold_frames(window) } else { window.extent };
        let mut cold = NO_ZEROS;
        let mut slots = cold.iter_mut();
        self.carve(window.first, extent, |part| _ = slots.next().map(|slot| *slot = part));
        Claim { extent, cold, advice: self.has_huge_frames.then_some(huge) }
    }
}

impl<O: Os> PageHeap<O> {
    /// Moves idle frames into the cold ones of a claim, except for those in `spared`, which lies before
    /// all others. What stays cold stays in `claim.cold`.
    ///
    /// The error is a part of the claim that is no longer ours.
    pub(super) fn fill(&self, claim: &mut Claim, spared: Extent) -> Result<(), Extent> {
        for part in &mut claim.cold {
            let frames = part.inner(FRAME);
            if frames.is_empty() {
                continue;
            }
            let mut unfilled = Extent::between(frames.start.max(spared.end), frames.end);
            while !unfilled.is_empty() {
                let moved = self.move_idle_frames(unfilled)?;
                if moved == 0 {
                    break;
                }
                unfilled.start = unfilled.start + moved;
                part.start = unfilled.start;
            }
            // Last, because moved frames bring their own advice with them.
            if let Some(huge) = claim.advice {
                self.os.advise_huge(frames, huge);
            }
        }
        Ok(())
    }

    /// Moves one run of idle frames to the start of `to`, and says how long it was.
    fn move_idle_frames(&self, to: Extent) -> Result<usize, Extent> {
        let Some(donor) = self.take_donor(to.len()) else { return Ok(0) };
        // SAFETY: the donor is free memory in transit, and the caller holds `to`, which is cold.
        let moved = unsafe { self.os.move_frames(donor.extent(), to.start) };
        let state = if moved.len == donor.len() { State::Cold } else { State::Warm };
        self.books().release(donor, state);
        moved.lost.map_or(Ok(moved.len), Err)
    }

    fn take_donor(&self, most: usize) -> Option<Span> {
        let mut books = self.books();
        if books.warm.bytes() < FRAME || !self.os.can_move() {
            return None;
        }
        books.take_idle(State::Warm, most, FRAME)
    }
}
