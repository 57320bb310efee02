//! When frames are audited, and by which thread.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::ALLOWANCE;
use super::Standing::{Cleared, Offered, Split, Withdrawn};
use super::audit::{CLEARED_TICKS, Inspector, Occasion};
use super::evidence::{SAMPLES, is_full};
use super::frames::Frame;
use crate::heap::native::keeper::{Call, Rest};
use crate::heap::native::pages::PageHeap;
use crate::os::{Extent, FRAME, Os, PAGE};

/// The time between audits while offers exceed the allowance. A writer can waste a few more frames meanwhile.
pub const POLL: Duration = Duration::from_micros(500);

/// With no progress for this long, audits stop: blocks that are first filled later than that stay on small pages.
const LOOKOUT: Duration = Duration::from_secs(2);

/// An audit that is not urgent waits this many times as long as the last one took, and for one part in this many
/// of the time since there was progress.
pub const LEISURE: u32 = 16;

/// The time between audits of cleared frames.
pub const TICK: Duration = Duration::from_millis(250);

impl<O: Os> PageHeap<O> {
    fn inspector(&self) -> Inspector<'_, O> {
        let terms = self.books().terms();
        Inspector { notes: self.probation.notes.lock(), terms, pages: self }
    }

    /// The background thread's part: audits if that is due, and says when it next will be.
    pub fn watch_frames(&self) -> Rest {
        let probation = &self.probation;
        if self.os.now() >= probation.next_poll.get() {
            let is_tick = self.os.now() >= probation.notes.lock().next_tick;
            self.audit(if is_tick { Occasion::Tick } else { Occasion::Poll });
        }

        let (mut inspector, now, next_poll) = (self.inspector(), self.os.now(), probation.next_poll.get());
        if inspector.is_urgent() {
            return Rest::until(next_poll).deaf_to(Call::AUDIT | Call::CLEARED);
        }
        let (notes, quiet) = (&mut inspector.notes, now.saturating_sub(probation.last_progress.get()));
        let mut rest = Rest::FOR_EVER;
        if quiet < LOOKOUT && probation.counts.unproven_bytes() > ALLOWANCE / 2 {
            rest = Rest::until(next_poll.max(notes.next_thin).max(now + quiet / LEISURE));
        }
        if probation.cleared_lately.load(Relaxed) > 0 {
            notes.last_tick = now + TICK * u32::from(CLEARED_TICKS + 2);
        }
        if now < notes.last_tick && probation.counts.bytes(Cleared) > ALLOWANCE {
            rest = rest.or(Rest::until(notes.next_tick.max(next_poll)).deaf_to(Call::CLEARED));
        }
        rest
    }

    /// For between the steps of long work, which must not leave offers unwatched.
    pub fn poll_frames(&self) {
        if self.probation.counts.exposure() > ALLOWANCE && self.os.now() >= self.probation.next_poll.get() {
            self.inspector().audit(Occasion::Poll);
        }
    }

    /// For before new pages are claimed, as the background thread may be late or missing.
    pub fn audit_if_overdue(&self) {
        let probation = &self.probation;
        if probation.admitted_lately.load(Relaxed) >= ALLOWANCE / 2
            && self.os.now() >= probation.next_poll.get()
        {
            // One thread is enough.
            probation.admitted_lately.store(0, Relaxed);
            self.audit(Occasion::Poll);
        }
    }

    pub fn audit(&self, occasion: Occasion) {
        let kinds = self.inspector().audit(occasion);
        if kinds == 0 {
            return;
        }
        // With no lock: each takes most of a millisecond, and does no harm to a frame that has changed hands.
        for (place, frame) in self.frames().iter(self.map.bounds()) {
            if frame.standing == Withdrawn && kinds & frame.kind.bit() != 0 {
                self.os.shed_zeros(place);
                if self.os.is_private(place) == Some(false) {
                    let _locked = self.probation.notes.lock();
                    let split = |now: Frame| {
                        if now.standing == Withdrawn { Frame::new(Split, now.kind) } else { now }
                    };
                    self.frames().update(place, split);
                }
                self.poll_frames();
            }
        }
        self.inspector().audit(Occasion::Poll);
    }

    /// For when offers have lost their watcher.
    pub fn withdraw_unwatched(&self) {
        let mut inspector = self.inspector();
        if inspector.is_urgent() {
            inspector.withdraw(|frame| frame.standing == Offered);
        }
    }

    /// Whether nearly all of `part`, which lies in one frame, is resident.
    pub fn is_resident(&self, part: Extent) -> bool {
        let by_contents = || self.probation.notes.lock().lens.count_written(&self.os, part) == Some(SAMPLES);
        self.os.residency(part, &mut [0; FRAME / PAGE]).map_or_else(by_contents, is_full)
    }

    /// Settles a frame on small pages if it is dense, and says whether it was.
    pub fn acquit_if_dense(&self, place: Extent) -> bool {
        self.is_resident(place) && self.inspector().acquit(place) != 0
    }
}
