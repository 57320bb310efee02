//! Readying warm pages for their next block.
//!
//! A tensor is written all over, and is best served by pages that are resident. A sparse table is hardly touched,
//! and is best served by none. And what the books call warm may never have been touched at all.

use super::probation::{ALLOWANCE, Kind, Standing};
use super::{PageHeap, Span, State};
use crate::os::{Extent, FRAME, Os, sanitizer};

/// The blocks of a kind may hold this much before they are denied resident pages. Purging for one that is soon
/// freed again would only cost the next tensor its warm pages.
const HARMLESS: usize = ALLOWANCE;

/// Of a table's frames, one in this many is asked whether it is dense when the table is freed.
const GLANCE: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Treatment {
    Keep,
    Clear,
    /// Purge what is mostly absent: it is quicker than clearing, and a whole frame can then be huge.
    Empty,
    /// Give back what the block would leave unused.
    Discard,
}

impl<O: Os> PageHeap<O> {
    /// Whether blocks of this kind are expected to leave most of their pages unused.
    #[inline]
    pub(super) fn is_distrusted(&self, kind: Kind) -> bool {
        kind == Kind::SLOW_GROWTH || self.probation.is_wary(kind)
    }

    /// Whether this is a sparse table by all that we know, which is best kept apart from the warm pages.
    #[inline]
    pub(super) fn is_table(&self, kind: Kind, len: usize) -> bool {
        kind.is_zeroed() && len >= 2 * FRAME && self.probation.is_wary(kind)
    }

    /// Gives back the pages of a table, unless it turns out to be dense, and says which state it is in then.
    ///
    /// # Safety
    ///
    /// The caller owns the span, and nothing uses its pages any more.
    #[cold]
    pub(super) unsafe fn clear_away(&self, table: Span) -> State {
        let extent = table.extent();
        let is_dense =
            extent.inner(FRAME).cut(FRAME).step_by(GLANCE).any(|frame| self.acquit_if_dense(frame));
        // SAFETY: the caller's contract.
        let is_purged =
            !is_dense && extent.inner(self.os.page_size()) == extent && unsafe { self.give_back(extent) };
        if is_purged { State::Cold } else { State::Warm }
    }

    /// Readies `warm`, a part of `span`, whose kind holds `kind_bytes` in all. A zeroed kind's then reads as zero.
    ///
    /// # Safety
    ///
    /// The caller holds the span, and has no use for the contents of that part.
    #[inline]
    pub(super) unsafe fn reuse(&self, span: Span, warm: Extent, kind_bytes: usize) {
        let (kind, counts) = (span.kind(), &self.probation.counts);
        let may_be_denied = kind.is_zeroed() || kind == Kind::SLOW_GROWTH;
        // SAFETY: the same contract.
        unsafe {
            if may_be_denied
                || warm.len() >= FRAME && counts.thin_bytes() + counts.bytes(Standing::Broken) > 0
            {
                self.treat_by_frames(warm, kind, may_be_denied && kind_bytes > HARMLESS);
            }
            if !may_be_denied && warm == span.extent() && Self::is_probe_due(warm.len(), kind_bytes) {
                self.probe(span, kind_bytes);
            }
        }
    }

    /// # Safety
    ///
    /// The caller holds `warm`, and has no use for its contents.
    unsafe fn treat_by_frames(&self, warm: Extent, kind: Kind, may_be_denied: bool) {
        let mut parts =
            warm.cut(FRAME).map(|part| (part, self.treatment(part, kind, may_be_denied))).peekable();
        while let Some((mut run, treatment)) = parts.next() {
            while let Some((next, _)) = parts.next_if(|&(_, next)| next == treatment) {
                run.end = next.end;
            }
            // SAFETY: a part of `warm`.
            unsafe { self.treat(run, kind, treatment) };
        }
    }

    fn treatment(&self, part: Extent, kind: Kind, may_be_denied: bool) -> Treatment {
        let standing = self.frames().at(part.start).standing;
        let is_small_frame = standing.is_small() && part.len() == FRAME;
        let is_dense = || match standing {
            Standing::Settled | Standing::Cleared => true,
            // It can be one page again.
            Standing::Broken if is_small_frame => false,
            _ if is_small_frame => self.acquit_if_dense(part),
            _ => standing != Standing::Split && self.is_resident(part),
        };
        if may_be_denied && self.is_distrusted(kind) {
            Treatment::Discard
        } else if (kind.is_zeroed() || is_small_frame && !self.probation.is_wary(kind)) && !is_dense() {
            Treatment::Empty
        } else if kind.is_zeroed() {
            Treatment::Clear
        } else {
            Treatment::Keep
        }
    }

    /// # Safety
    ///
    /// The caller holds `run`, and has no use for its contents.
    unsafe fn treat(&self, run: Extent, kind: Kind, treatment: Treatment) {
        let pages = run.inner(self.os.page_size());
        // SAFETY: the caller's contract.
        let is_purged = !pages.is_empty()
            && unsafe {
                match treatment {
                    Treatment::Keep | Treatment::Clear => false,
                    Treatment::Empty => self.os.purge(pages),
                    Treatment::Discard => self.give_back(pages),
                }
            };
        if is_purged && !run.inner(FRAME).is_empty() {
            self.admit(run.inner(FRAME), kind);
        }
        if treatment != Treatment::Keep && self.probation.is_wary(kind) {
            self.call_for_audits();
        }
        if !kind.is_zeroed() {
            return;
        }
        if treatment == Treatment::Clear {
            self.note_clearing(run, kind);
        }
        for rest in run.around(if is_purged { pages } else { Extent::EMPTY }) {
            sanitizer::allow(rest);
            // SAFETY: the caller's contract.
            unsafe { rest.start.as_ptr::<u8>().write_bytes(0, rest.len()) };
        }
    }
}
