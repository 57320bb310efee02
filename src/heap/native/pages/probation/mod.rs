//! Which frames deserve huge pages.
//!
//! A huge page is far quicker to fill than 512 small ones, and costs 2 MiB for one written byte. No request says
//! which use it is for. So new frames are *offered* huge pages, and audited until they prove dense. When those of
//! one [`Kind`] waste too much, the heap turns *wary* of it: their offers are withdrawn, their huge pages split,
//! and its new blocks get small pages, until some of those fill up.
//!
//! Nothing here changes or directly reads the contents of a page, so a wrong guess costs only time or memory.

mod audit;
mod evidence;
mod frames;
mod probe;
mod watch;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use audit::Notes;
pub use audit::Occasion;
use frames::{Counts, Frames};
pub use frames::{Frame, Kind, Standing};

use super::PageHeap;
use crate::heap::native::keeper::Call;
use crate::os::{Addr, Extent, FRAME, Guard, Lock, Moved, Os};

/// What frames that have not proven dense may waste before the heap turns wary: first fills at full speed against
/// memory. At twice this, there are no more offers of any kind.
pub const ALLOWANCE: usize = 20 << 20;

/// The allowance grows by one part in this many of the memory that has proven dense.
const ALLOWANCE_SHARE: usize = 32;

/// A frame's standing must agree with the kernel's advice for it. An audit changes both under the lock of its
/// notes, and leaves settled frames alone. So their holder needs no lock, if it gives the advice first.
///
/// The other fields are hints.
pub struct Probation {
    pub counts: Counts,
    /// Sets of kinds.
    wary: AtomicU64,
    once_dense: AtomicU64,
    /// Whether all kinds together waste twice the allowance, so that none gets an offer.
    is_exhausted: AtomicBool,
    has_offered: AtomicBool,
    /// The bytes admitted since the last audit.
    admitted_lately: AtomicUsize,
    /// The bytes cleared since cleared frames were last audited.
    pub cleared_lately: AtomicUsize,
    /// When a frame was last handed out or seen to be written.
    last_progress: Time,
    next_poll: Time,
    pub notes: Lock<Notes>,
}

/// What the pages' books say.
#[derive(Clone, Copy)]
pub struct Terms {
    pub huge_pages: bool,
    pub background_thread: bool,
    /// The bytes that are in use or warm.
    pub footprint: usize,
}

struct Time(AtomicU64);

impl Time {
    fn get(&self) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed))
    }

    fn set(&self, time: Duration) {
        self.0.store(time.as_nanos() as u64, Relaxed);
    }
}

impl Probation {
    pub const fn new() -> Self {
        Self {
            counts: Counts::new(),
            wary: AtomicU64::new(0),
            once_dense: AtomicU64::new(0),
            is_exhausted: AtomicBool::new(false),
            has_offered: AtomicBool::new(false),
            admitted_lately: AtomicUsize::new(0),
            cleared_lately: AtomicUsize::new(0),
            last_progress: Time(AtomicU64::new(0)),
            next_poll: Time(AtomicU64::new(0)),
            notes: Lock::new(Notes::new()),
        }
    }

    #[inline]
    pub fn is_wary(&self, kind: Kind) -> bool {
        self.wary.load(Relaxed) & kind.bit() != 0
    }

    fn may_be_table(&self, kind: Kind) -> bool {
        kind.is_zeroed() && self.once_dense.load(Relaxed) & kind.bit() == 0
    }

    fn turn_wary(&self, kind: Kind) {
        self.wary.fetch_or(kind.bit(), Relaxed);
    }

    fn allowance(&self, terms: Terms) -> usize {
        ALLOWANCE + terms.footprint.saturating_sub(self.counts.unproven_bytes()) / ALLOWANCE_SHARE
    }

    fn may_offer(&self, terms: Terms) -> bool {
        terms.huge_pages && !self.is_exhausted.load(Relaxed)
    }
}

impl<O: Os> PageHeap<O> {
    #[inline]
    pub(super) fn frames(&self) -> Frames<'_> {
        Frames { map: &self.map, counts: &self.probation.counts }
    }

    /// Keeps audits away from frames that the caller is about to change.
    fn shield(&self, extents: &[Extent]) -> Option<Guard<'_, Notes>> {
        let mut frames = extents.iter().flat_map(|&extent| self.frames().iter(extent));
        frames
            .any(|(_, frame)| !matches!(frame.standing, Standing::Settled | Standing::Ready))
            .then(|| self.probation.notes.lock())
    }

    /// Has the background thread audit from now on, and says whether it will.
    pub(super) fn call_for_audits(&self) -> bool {
        self.probation.last_progress.set(self.os.now());
        self.bell.ring(Call::AUDIT)
    }

    /// Decides on the pages of empty frames that a block is about to use.
    pub(super) fn admit(&self, frames: Extent, kind: Kind) {
        let (probation, mut terms) = (&self.probation, self.books().terms());
        // They are in use already, and would pass for proven.
        terms.footprint = terms.footprint.saturating_sub(frames.len());
        let shield = self.shield(&[frames]);
        let is_trusted = probation.may_offer(terms) && !probation.is_wary(kind);
        let credit_up_to = |most: usize| most.saturating_sub(probation.counts.exposure()) / FRAME * FRAME;
        let credit = credit_up_to(probation.allowance(terms));
        let is_watched = terms.background_thread && self.bell.is_attended();
        let most = match (is_watched, probation.may_be_table(kind)) {
            // No more than may be wasted in full.
            (false, _) => credit,
            // Just enough for a verdict, since its writer could waste much before a late audit.
            (true, true) => credit_up_to(probation.allowance(terms) + ALLOWANCE / 2),
            (true, false) => usize::MAX,
        };
        let mut offered = Extent::new(frames.start, frames.len().min(most));
        let is_ready = self.frames().iter(offered).all(|(_, frame)| frame.standing == Standing::Ready);
        if !is_trusted || !(is_ready || self.offer(offered)) {
            offered.end = offered.start;
        }
        self.frames().set(offered, Frame::new(Standing::Offered, kind));
        self.make_small(frames.around(offered)[1], Frame::new(Standing::Thin, kind));
        probation.admitted_lately.fetch_add(frames.len(), Relaxed);
        if is_trusted && frames.len() <= credit {
            probation.last_progress.set(self.os.now());
        } else if !self.call_for_audits() && is_watched {
            // It has retired meanwhile.
            drop(shield);
            self.withdraw_unwatched();
        }
    }

    /// Advises all of a new reservation at once, since each call waits for other threads' page faults.
    pub(super) fn make_ready(&self, frames: Extent, terms: Terms, kind: Kind) {
        if self.probation.may_offer(terms) && !self.probation.is_wary(kind) && self.offer(frames) {
            self.frames().set(frames, Frame::new(Standing::Ready, kind));
        }
    }

    fn offer(&self, frames: Extent) -> bool {
        self.probation.has_offered.store(true, Relaxed);
        self.os.advise_huge(frames, true)
    }

    /// For frames that hold no huge page.
    fn make_small(&self, frames: Extent, frame: Frame) {
        if self.probation.has_offered.load(Relaxed) && !frames.is_empty() {
            self.os.advise_huge(frames, false);
        }
        self.frames().set(frames, frame);
    }

    /// For a frame of which a part has been given back, and which the kernel must not fill up again.
    pub(super) fn mark_broken(&self, place: Extent) {
        let _shield = self.shield(&[place]);
        self.make_small(place, Frame::BROKEN);
    }

    /// For resident frames that are about to be zeroed for a block.
    pub(super) fn note_clearing(&self, extent: Extent, kind: Kind) {
        self.frames().update(extent, |frame| match frame.standing {
            Standing::Cleared => Frame { kind, ..frame },
            // Or each table would get new credit.
            Standing::Offered | Standing::Withdrawn if self.probation.may_be_table(kind) => {
                Frame { kind, ..frame }
            }
            standing if standing.is_small() => frame,
            _ => Frame::new(Standing::Cleared, kind),
        });
        self.probation.cleared_lately.fetch_add(extent.len(), Relaxed);
        if self.probation.counts.bytes(Standing::Cleared) > ALLOWANCE {
            self.bell.ring(Call::CLEARED);
        }
    }

    /// If the thin frames of a new span fill up, that is to speak for its kind, or for none where others share them.
    #[inline]
    pub(super) fn attribute(&self, extent: Extent, kind: Kind) {
        let is_wary = kind.is_zeroed() && self.probation.is_wary(kind);
        if !is_wary && self.probation.counts.bytes(Standing::Thin) == 0 {
            return;
        }
        for part in extent.cut(FRAME) {
            let kind = if part.len() == FRAME || extent.len() < 2 * FRAME { kind } else { Kind::NONE };
            self.frames().update(part, |frame| match frame.standing {
                Standing::Thin => Frame { kind, ..frame },
                Standing::Broken if is_wary => Frame::new(Standing::Thin, kind),
                _ => frame,
            });
        }
    }

    /// For frames that are empty, or about to be unmapped.
    pub(super) fn dismiss(&self, frames: Extent) {
        let _shield = self.shield(&[frames]);
        self.frames().set(frames, Frame::SETTLED);
    }

    /// Moves frames as [`Os::move_frames`] does. Their advice goes with them, and so must their standing.
    ///
    /// # Safety
    ///
    /// As that.
    pub(super) unsafe fn move_frames(&self, from: Extent, to: Addr) -> Moved {
        let (_shield, frames) = (self.shield(&[from, Extent::new(to, from.len())]), self.frames());
        // SAFETY: the same contract.
        let moved = unsafe { self.os.move_frames(from, to) };
        for (place, frame) in frames.iter(Extent::new(from.start, moved.len)) {
            frames.set(Extent::new(to + (place.start - from.start), FRAME), frame);
            frames.set(place, Frame::SETTLED);
        }
        frames.set(moved.lost.unwrap_or(Extent::EMPTY), Frame::SETTLED);
        moved
    }
}
