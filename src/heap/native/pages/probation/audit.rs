//! One audit: looking at the frames on probation, and acting on what is found.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Standing::{self, Cleared, Offered, Split, Thin, Withdrawn};
use super::evidence::{BATCH, Lens, SAMPLES};
use super::probe::Probe;
use super::watch::{LEISURE, POLL, TICK};
use super::{Frame, Kind, Terms};
use crate::heap::native::pages::PageHeap;
use crate::os::{Addr, Extent, FRAME, Guard, Os};

/// Offers that nobody has taken up for this long are withdrawn, so that the polling can slow down.
const PATIENCE: Duration = Duration::from_millis(30);

/// A cleared frame is waste once it has been blank at so many ticks in a row. Its block may be written soon, and
/// a split would slow that down.
pub const CLEARED_TICKS: u8 = 4;

/// How many thin frames are looked at in one audit, for which others may have to wait.
const THIN_PER_AUDIT: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// Cleared frames are left out.
    Poll,
    Tick,
    /// The heap is about to take new pages, so cleared frames get no more time.
    Growth,
    /// All waste goes, however little.
    Trim,
}

/// What one audit leaves for the next.
pub struct Notes {
    /// How many blank frames to take for ones that were filled with zeros.
    pardons: usize,
    pub next_tick: Duration,
    /// Until then, cleared frames are worth a tick.
    pub last_tick: Duration,
    pub next_thin: Duration,
    /// Where the next look at thin frames starts.
    thin_from: Addr,
    pub probe: Probe,
    pub lens: Lens,
}

impl Notes {
    pub const fn new() -> Self {
        let now = Duration::ZERO;
        Self {
            pardons: 0,
            next_tick: now,
            last_tick: now,
            next_thin: now,
            thin_from: Addr(0),
            probe: Probe::new(),
            lens: Lens::new(),
        }
    }
}

/// The bytes of each kind that are resident and were never written.
struct Waste([usize; Kind::COUNT]);

impl Waste {
    fn by_kind(&self) -> impl Iterator<Item = (u64, usize)> {
        (0..).map(|kind| Kind(kind).bit()).zip(self.0)
    }

    fn of(&self, kinds: u64) -> usize {
        self.by_kind().filter(|&(kind, _)| kinds & kind != 0).map(|(_, bytes)| bytes).sum()
    }

    fn kinds_over(&self, least: usize) -> u64 {
        self.by_kind().filter(|&(_, bytes)| bytes > least).map(|(kind, _)| kind).sum()
    }
}

/// The locked notes, with what an audit needs.
pub struct Inspector<'a, O> {
    pub notes: Guard<'a, Notes>,
    pub terms: Terms,
    pub pages: &'a PageHeap<O>,
}

impl<O: Os> Inspector<'_, O> {
    fn allowance(&self) -> usize {
        self.pages.probation.allowance(self.terms)
    }

    /// Whether a writer could waste more than the allowance.
    pub fn is_urgent(&self) -> bool {
        let counts = &self.pages.probation.counts;
        counts.bytes(Offered) > 0 && counts.exposure() > self.allowance()
    }

    /// Says which kinds' withdrawn frames to split.
    pub fn audit(&mut self, occasion: Occasion) -> u64 {
        let (probation, os) = (&self.pages.probation, &self.pages.os);
        let start = os.now();
        probation.admitted_lately.store(0, Relaxed);
        if occasion != Occasion::Poll {
            probation.cleared_lately.store(0, Relaxed);
            self.notes.next_tick = start + TICK;
        }
        let mut dense = if start >= self.notes.next_thin { self.review_thin() } else { 0 };
        let reviewed = os.now();
        let waste = self.review_huge(occasion, &mut dense);

        let allowance = self.allowance();
        let is_exhausted = waste.of(u64::MAX) > 2 * allowance;
        probation.is_exhausted.store(is_exhausted, Relaxed);
        probation.once_dense.fetch_or(dense, Relaxed);
        let trusted = !probation.wary.fetch_and(!dense, Relaxed) | dense;
        let guilty = if waste.of(trusted) > allowance { waste.kinds_over(FRAME) } else { 0 };
        // Where zeroed blocks are sparse, the longer ones mostly are too.
        let suspects = guilty | (guilty & Kind::ZEROED).wrapping_neg() & !dense;
        let wary = probation.wary.fetch_or(suspects, Relaxed) | suspects;

        let is_quiet = start.saturating_sub(probation.last_progress.get()) >= PATIENCE;
        // A frame that was filled with zeros looks like waste, so splitting waits until there is a need.
        let to_split = waste.kinds_over(0)
            & match occasion {
                Occasion::Trim => u64::MAX,
                _ if is_exhausted || is_quiet => wary,
                _ => wary & Kind::ZEROED | guilty & dense,
            };
        let is_over = is_quiet && probation.counts.exposure() > allowance / 2;
        let refused = if is_over || !probation.may_offer(self.terms) { u64::MAX } else { wary | to_split };
        if refused != 0 {
            self.withdraw(|frame| match frame.standing {
                Offered => refused & frame.kind.bit() != 0,
                Cleared => occasion != Occasion::Poll && to_split & frame.kind.bit() != 0 && frame.age > 0,
                _ => false,
            });
        }
        self.offer_again(dense & !refused);
        if is_quiet {
            self.notes.pardons = 0;
        }
        let end = os.now();
        probation
            .next_poll
            .set(end + if self.is_urgent() { POLL } else { POLL.max((end - reviewed) * LEISURE) });
        to_split
    }

    /// Settles the thin frames that have filled up, and returns their kinds.
    fn review_thin(&mut self) -> u64 {
        let (pages, start, all) = (self.pages, self.pages.os.now(), self.pages.map.bounds());
        let rest = Extent::between(self.notes.thin_from.max(all.start), all.end);
        let runs = pages.frames().runs(rest, |frame| matches!(frame.standing, Thin | Split));
        let mut batches = runs.flat_map(|run| run.cut(BATCH * FRAME));
        let (mut work, mut dense) = (0, 0);
        while work < THIN_PER_AUDIT
            && let Some(batch) = batches.next()
        {
            work += batch.len() / FRAME;
            for (place, _) in self.notes.lens.fullness(&pages.os, batch).filter(|&(_, is_full)| is_full) {
                dense |= self.acquit(place);
                work += usize::from(SAMPLES);
            }
        }
        self.notes.thin_from = batches.next().map_or(Addr(0), |batch| batch.start);
        self.notes.next_thin = start + (pages.os.now() - start) * LEISURE;
        dense
    }

    /// Settles a frame on small pages that is said to be resident, and returns its kind as a set.
    pub fn acquit(&mut self, place: Extent) -> u64 {
        let Frame { standing, kind, .. } = self.pages.frames().at(place.start);
        match self.notes.lens.count_written(&self.pages.os, place) {
            _ if !standing.is_small() => return 0,
            written if standing == Split && written != Some(SAMPLES) => return 0,
            Some(written) if written < SAMPLES && self.may_be_only_read(place, kind) => return 0,
            // The program fills blocks with zeros, so its blank huge pages are probably dense too.
            Some(0) | None => self.notes.pardons = 2 * self.allowance() / FRAME,
            _ => {}
        }
        self.settle(place, standing);
        self.pages.probation.wary.fetch_and(!kind.bit(), Relaxed);
        kind.bit()
    }

    /// Settles the resident frames that are dense, and adds their kinds to `dense`.
    fn review_huge(&mut self, occasion: Occasion, dense: &mut u64) -> Waste {
        let (pages, mut waste) = (self.pages, Waste([0; _]));
        let is_examined = |frame: Frame| {
            matches!(frame.standing, Offered | Withdrawn)
                || frame.standing == Cleared && occasion != Occasion::Poll
        };
        for batch in
            pages.frames().runs(pages.map.bounds(), is_examined).flat_map(|run| run.cut(BATCH * FRAME))
        {
            for (place, is_full) in self.notes.lens.fullness(&pages.os, batch) {
                let frame = pages.frames().at(place.start);
                if is_full {
                    match self.waste_in(place, frame, occasion) {
                        Some(bytes) => waste.0[frame.kind.index()] += bytes,
                        None => *dense |= frame.kind.bit(),
                    }
                } else if frame.standing != Offered {
                    pages.make_small(place, Frame::new(Thin, frame.kind));
                }
            }
        }
        waste
    }

    /// What a resident frame is known to waste. None if it is dense, and now settled.
    fn waste_in(&mut self, place: Extent, frame: Frame, occasion: Occasion) -> Option<usize> {
        let written = self.notes.lens.count_written(&self.pages.os, place).unwrap_or(0);
        let is_pardoned = written == 0
            && self.notes.pardons > 0
            && frame.standing != Cleared
            && !self.may_be_only_read(place, frame.kind);
        if is_pardoned || written == SAMPLES {
            self.notes.pardons -= usize::from(is_pardoned);
            self.settle(place, frame.standing);
            return None;
        }
        // One that has changed since the last look is still being written.
        let is_final =
            occasion == Occasion::Trim || occasion == Occasion::Growth && frame.standing == Cleared;
        let age = if written == frame.written || is_final { frame.age.saturating_add(1) } else { 0 };
        self.pages.frames().update(place, |frame| Frame { written, age, ..frame });
        let is_known = is_final || age >= if frame.standing == Cleared { CLEARED_TICKS } else { 1 };
        Some(if is_known { FRAME / usize::from(SAMPLES) * usize::from(SAMPLES - written) } else { 0 })
    }

    /// Zeroed pages that were only read count as resident, and take no memory.
    fn may_be_only_read(&self, place: Extent, kind: Kind) -> bool {
        kind.is_zeroed() && self.pages.os.is_private(place) != Some(true)
    }

    fn settle(&mut self, place: Extent, standing: Standing) {
        if standing != Cleared {
            self.pages.probation.last_progress.set(self.pages.os.now());
        }
        // Then its mapping can merge with those around it, and the kernel will make it one page in time.
        if !matches!(standing, Offered | Cleared) && self.terms.huge_pages {
            self.pages.offer(place);
        }
        self.pages.frames().set(place, Frame::SETTLED);
    }

    pub fn withdraw(&mut self, is_wanted: impl Fn(Frame) -> bool) {
        let (frames, os) = (self.pages.frames(), &self.pages.os);
        for run in frames.runs(self.pages.map.bounds(), is_wanted) {
            // First, since a writer may take up an offer at any moment until then.
            os.advise_huge(run, false);
            frames.update(run, |frame| Frame { standing: Withdrawn, ..frame });
            for batch in run.cut(BATCH * FRAME) {
                for (place, _) in self.notes.lens.fullness(os, batch).filter(|&(_, is_full)| !is_full) {
                    frames.update(place, |frame| Frame::new(Thin, frame.kind));
                }
            }
        }
    }

    /// Offers huge pages to the thin frames of kinds that have just been seen to be dense.
    fn offer_again(&mut self, kinds: u64) {
        let pages = self.pages;
        if kinds != 0
            && pages.probation.counts.bytes(Thin) > 0
            && self.terms.background_thread
            && pages.call_for_audits()
        {
            let is_deserving = |frame: Frame| frame.standing == Thin && kinds & frame.kind.bit() != 0;
            for run in pages.frames().runs(pages.map.bounds(), is_deserving).filter(|&run| pages.offer(run)) {
                pages.frames().update(run, |frame| Frame::new(Offered, frame.kind));
            }
        }
    }
}
