//! Finding out whether blocks use the warm pages that they are given, which hold stale data all over.
//!
//! While a kind's blocks pile up, now and then one has its first and its middle page marked before it is handed out.
//! If its thread has since gone on to others, and has overwritten only the first, it is spare room. Nothing can
//! take pages from a live block, so the warm ones go back before more blocks get them.

use super::audit::Notes;
use super::{Kind, Standing};
use crate::heap::native::pages::{PageHeap, Span};
use crate::os::{Addr, FRAME, Os, PAGE, sanitizer};

/// A block is probed each time that its kind has grown by this much: time against the pages that spare room keeps.
const STEP: usize = 8 << 20;

/// How many steps are let pass after a block was found to be used, or while its thread does not come back.
const PAUSE: u8 = 7;

const MARK: u8 = 0xa5;

pub struct Probe {
    marked: Option<Marked>,
    pause: u8,
    /// The kind of the last probed block, if that was spare room. It takes two in a row.
    suspect: Option<Kind>,
    /// What each kind held when it last cost the heap its warm pages. One that comes and goes does so only while it
    /// reaches new heights.
    heights: [usize; Kind::COUNT],
}

#[derive(Clone, Copy)]
struct Marked {
    pages: [Addr; 2],
    kind: Kind,
    thread: usize,
}

impl Probe {
    pub const fn new() -> Self {
        Self { marked: None, pause: 0, suspect: None, heights: [0; _] }
    }
}

impl<O: Os> PageHeap<O> {
    /// Whether a new span of `len` bytes has brought its kind, which had some already, a step further.
    #[inline]
    pub fn is_probe_due(len: usize, kind_bytes: usize) -> bool {
        len >= 4 * PAGE && kind_bytes > len && kind_bytes % STEP < len
    }

    /// Judges the last marked block, and marks this one.
    ///
    /// # Safety
    ///
    /// The caller holds the span, which is warm, and has no use for its contents.
    #[cold]
    pub unsafe fn probe(&self, span: Span, kind_bytes: usize) {
        let Some(mut notes) = self.probation.notes.try_lock() else { return };
        let Notes { probe, lens, .. } = &mut *notes;
        let (kind, thread) = (span.kind(), self.os.thread());
        if let Some(marked) = probe.marked.take_if(|marked| (marked.thread, marked.kind) == (thread, kind)) {
            let is_spare = lens.are_filled_with(&self.os, marked.pages, MARK) == Some([false, true]);
            let is_guilty = is_spare && probe.suspect == Some(kind);
            (probe.suspect, probe.pause) = if is_spare { (Some(kind), 0) } else { (None, PAUSE) };
            if is_guilty && kind_bytes > probe.heights[kind.index()] {
                probe.heights[kind.index()] = kind_bytes;
                drop(notes);
                self.probation.turn_wary(kind);
                self.purge(usize::MAX, FRAME);
                return;
            }
        }
        if probe.pause > 0 {
            probe.pause -= 1;
            return;
        }
        let pages = [0, span.len() / 2].map(|offset| (span.extent().start + offset).align_down(PAGE));
        // The others are audited.
        if pages.iter().all(|&page| self.frames().at(page).standing == Standing::Settled) {
            sanitizer::allow(span.extent());
            // SAFETY: the caller's contract.
            pages.into_iter().for_each(|page| unsafe { page.as_ptr::<u8>().write_bytes(MARK, PAGE) });
            (probe.marked, probe.pause) = (Some(Marked { pages, kind, thread }), PAUSE);
        }
    }
}
