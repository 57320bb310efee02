//! Where a request goes: to the hottest place in a warm span that fits it, or else to the free window with
//! the fewest cold bytes.
//!
//! Either way it goes next to a span in use. Each cluster of those has a partly used frame at both ends, whose free
//! pages cannot move, so the fewer clusters there are the less is stranded.

use std::cmp::Reverse;
use std::iter::{once, successors};

use super::books::Books;
use super::{Kind, Span, State};
use crate::heap::native::Contents;
use crate::os::{Addr, Extent, FRAME, Os, PAGE, Refusal};

/// How many warm spans, from the tightest up, are searched for hot pages: hotter places against time under
/// the lock.
const HOT_CANDIDATES: usize = 8;

/// How many of the longest warm spans are tried as the core of a window: fewer cold bytes against time
/// under the lock.
const ANCHORS: usize = 16;

/// How many free spans on each side of its core a window may take in.
const REACH: usize = 7;

/// Cold spans alternate with warm ones, so a window has at most this many.
pub const MAX_COLD_PARTS: usize = REACH + 1;

/// The least address space reserved at a time, in bytes and as one part in so many of what is in use: fewer system
/// calls against room under `RLIMIT_AS`.
const RESERVATION: (usize, usize) = (16 << 20, 16);

/// A span that is asked for. Its measures are multiples of [`PAGE`].
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub len: usize,
    pub align: usize,
    /// The distance of its start from a multiple of `align`.
    pub phase: usize,
    pub kind: Kind,
    /// How many of its first bytes the heap itself is about to write.
    pub copied: usize,
}

impl Request {
    pub fn new(len: usize, align: usize, contents: Contents) -> Self {
        let copied =
            if let Contents::SlowGrowth { from } = contents { from.next_multiple_of(PAGE) } else { 0 };
        Self { len, align: align.max(PAGE), phase: 0, kind: Kind::of(contents, len), copied }
    }

    /// The lowest place for it in `room`.
    pub fn place(self, room: Extent) -> Option<Extent> {
        let start = room.start + (self.phase.wrapping_sub(room.start.0) & (self.align - 1));
        Some(Extent::new(start, self.len)).filter(|place| place.end <= room.end)
    }
}

/// Free pages, in the span `first` and those that follow it.
#[derive(Clone, Copy)]
pub struct Window {
    pub first: Span,
    pub extent: Extent,
}

impl<O: Os> Books<'_, O> {
    /// A window in one free span in `state`, the tightest there is.
    pub fn best_fit(&self, request: Request, state: State) -> Option<Window> {
        let set = if state == State::Warm { &self.warm } else { &self.cold };
        let first = set.best_fit(request.len, |span| request.place(span.extent()).is_some())?;
        Some(Window { first, extent: request.place(first.extent())? })
    }

    /// A window in one warm span: an end of the best fit, unless that of another is hotter.
    #[inline]
    pub fn hottest_fit(&self, request: Request) -> Option<Window> {
        let tightest = self.best_fit(request, State::Warm)?;
        let ends = |first: Span| {
            let room = first.extent();
            let low = self.is_wall_before(room.start).then_some(room);
            let high = self.is_wall_at(room.end).then(|| Extent::between(room.end - request.len, room.end));
            [low, high]
                .into_iter()
                .flatten()
                .filter_map(move |room| Some(Window { first, extent: request.place(room)? }))
        };
        // Shorter requests fill up the partly used frames, which nothing else can use or move.
        if request.len < FRAME {
            return ends(tightest.first).next().or(Some(tightest));
        }
        let roomy = self
            .warm
            .shortest_first(request.len)
            .take(HOT_CANDIDATES)
            .filter(|span| span.len() >= request.len);
        once(tightest.first)
            .chain(roomy)
            .flat_map(ends)
            .min_by_key(|window| Reverse(self.heat.of(window.extent)))
    }

    /// Only if frames `will_move` into it is a window beside a span in use worth more cold bytes.
    pub fn warmest_window(&self, request: Request, will_move: bool) -> Option<Window> {
        let around_warm =
            self.warm.longest_first().take(ANCHORS).flat_map(|core| self.windows_around(core, request));
        let all_cold = self.best_fit(request, State::Cold);
        let cost = |&window: &Window| (will_move && self.is_loose(window.extent), self.cold_bytes(window));
        all_cold.into_iter().chain(around_warm).min_by_key(cost)
    }

    /// Whether there are free pages on both sides of it, or could be.
    pub fn is_loose(&self, extent: Extent) -> bool {
        !self.is_wall_before(extent.start) && !self.is_wall_at(extent.end)
    }

    /// `addr` is in a free span.
    #[inline]
    fn is_wall_before(&self, addr: Addr) -> bool {
        self.free_from(addr).is_some() && self.free_until(addr).is_none()
    }

    /// `addr` is in a free span, or at its end.
    #[inline]
    fn is_wall_at(&self, addr: Addr) -> bool {
        self.free_until(addr).is_some() && self.free_from(addr).is_none() && self.frontier != Some(addr)
    }

    /// The window of `len` bytes that starts at `start`, if all of it is free.
    pub fn window_at(&self, start: Addr, len: usize) -> Option<Window> {
        let (first, extent) = (self.free_from(start)?, Extent::new(start, len));
        let reaches = self.onwards(first).take(REACH).any(|span| span.extent().end >= extent.end);
        reaches.then_some(Window { first, extent })
    }

    /// Widens a window to the edges of any cold frames in which it starts or ends: a huge page will make
    /// all of such a frame resident.
    pub fn widen_to_cold_frames(&self, window: Window) -> Extent {
        let frames = window.extent.outer(FRAME);
        let is_cold = |start| {
            let frame = Extent::new(start, FRAME);
            self.spans_in(window).any(|span| span.state() == State::Cold && span.extent().covers(frame))
        };
        Extent {
            start: if is_cold(frames.start) { frames.start } else { window.extent.start },
            end: if is_cold(frames.end - FRAME) { frames.end } else { window.extent.end },
        }
    }

    /// Reserves cold address space for `len` bytes, after the last if it can.
    pub fn reserve(&mut self, len: usize) -> Result<Extent, Refusal> {
        let least = len.next_multiple_of(FRAME);
        let usual = RESERVATION.0.max(self.used / RESERVATION.1).next_multiple_of(FRAME);
        let reserve = |len| self.os.reserve(len, self.frontier);
        let extent = match reserve(least.max(usual)) {
            Err(_) if least < usual => reserve(least),
            outcome => outcome,
        }?;
        if self.map.cover(self.os, extent).is_none() {
            // SAFETY: just reserved, and known to nobody.
            unsafe { self.os.unmap(extent) };
            return Err(Refusal::Exhausted);
        }
        self.mapped += extent.len();
        self.frontier = Some(extent.end);
        self.enter_free(extent, State::Cold);
        Ok(extent)
    }

    /// The windows at each end of `core`, and of the free pages around it.
    fn windows_around(&self, core: Span, request: Request) -> impl Iterator<Item = Window> {
        let backwards =
            move || successors(Some(core), |span| self.free_until(span.extent().start)).take(REACH + 1);
        let start = backwards().last().unwrap_or(core).extent().start;
        let end = self.onwards(core).take(REACH + 1).last().unwrap_or(core).extent().end;
        let starts = (end - start >= request.len).then(|| {
            let leftmost = Addr(core.extent().end.0.saturating_sub(request.len));
            [start, end, core.extent().start, leftmost].map(|wish| wish.clamp(start, end - request.len))
        });
        starts.into_iter().flatten().filter_map(move |start| {
            let extent = request.place(Extent::between(start, end))?;
            let holds_start = |span: &Span| span.extent().covers(Extent::new(extent.start, PAGE));
            Some(Window {
                first: backwards().chain(self.onwards(core).take(REACH + 1)).find(holds_start)?,
                extent,
            })
        })
    }

    fn cold_bytes(&self, window: Window) -> usize {
        let cold = self.spans_in(window).filter(|span| span.state() == State::Cold);
        cold.map(|span| span.extent().overlap(window.extent).len()).sum()
    }

    fn spans_in(&self, window: Window) -> impl Iterator<Item = Span> {
        self.onwards(window.first).take_while(move |span| span.extent().start < window.extent.end)
    }

    /// `first`, and the free spans that follow it without a gap.
    fn onwards(&self, first: Span) -> impl Iterator<Item = Span> {
        successors(Some(first), |span| self.free_from(span.extent().end))
    }
}
