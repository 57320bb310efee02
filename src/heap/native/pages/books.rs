//! The state under the pages' lock, and the splitting and merging that keep it true.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::decay::Decay;
use super::free_set::FreeSet;
use super::heat::Heat;
use super::probation::Terms;
use super::slack::Slack;
use super::span::Records;
use super::{Kind, PageMap, Span, SpanList, State};
use crate::heap::Settings;
use crate::os::{Addr, Extent, Guard, Machine, Os, PAGE};

/// The most records that one operation needs: a new reservation, a claim with its margins, and what is left on each side.
const RECORDS_PER_OPERATION: usize = 6;

/// Spans tile all that is mapped, and no two neighbours are both warm or both cold:
///
/// `mapped = used + warm + cold + in_transit`
pub struct Ledger {
    pub warm: FreeSet,
    pub cold: FreeSet,
    /// Listed so that the child of a `fork`, in which their holders do not exist, can take them back.
    pub in_transit: SpanList,
    pub used: usize,
    used_by_kind: [usize; Kind::COUNT],
    pub peak_used: usize,
    pub slack: Slack,
    /// Rises when a thread has had to wait for the lock, and falls when one has not.
    pub contention: u32,
    pub exchange_emptied: Duration,
    /// The cold bytes taken into use since a background thread was last started, or this process was.
    pub faulted: usize,
    pub is_keeper_dismissed: bool,
    pub mapped: usize,
    /// The end of the last reservation, where the next one should go.
    pub frontier: Option<Addr>,
    /// Read from the environment at the first use.
    pub settings: Settings,
    pub configured: bool,
    /// Known once the heap is big.
    pub machine: Option<Machine>,
    pub decay: Decay,
    pub heat: Heat,
    records: Records,
}

impl Ledger {
    pub const fn new() -> Self {
        Self {
            warm: FreeSet::new(),
            cold: FreeSet::new(),
            in_transit: SpanList::new(),
            used: 0,
            used_by_kind: [0; Kind::COUNT],
            peak_used: 0,
            slack: Slack::new(),
            contention: 0,
            exchange_emptied: Duration::ZERO,
            faulted: 0,
            is_keeper_dismissed: false,
            mapped: 0,
            frontier: None,
            settings: Settings::DEFAULT,
            configured: false,
            machine: None,
            decay: Decay::new(),
            heat: Heat::new(),
            records: Records::new(),
        }
    }

    /// How many more bytes the hard limit lets into use.
    pub fn headroom(&self) -> usize {
        self.settings.limit_bytes.map_or(usize::MAX, |limit| limit.saturating_sub(self.used))
    }

    pub fn note_peak(&mut self) {
        self.peak_used = self.peak_used.max(self.used);
        self.slack.high_water = self.slack.high_water.max(self.used);
    }

    pub fn used_by(&self, kind: Kind) -> usize {
        self.used_by_kind[kind.index()]
    }

    /// The bytes that may be resident.
    pub fn footprint(&self) -> usize {
        self.used + self.warm.bytes()
    }

    pub fn terms(&self) -> Terms {
        Terms {
            huge_pages: self.settings.huge_pages && self.machine.is_some_and(|machine| machine.huge_frames),
            background_thread: self.settings.background_thread,
            footprint: self.footprint(),
        }
    }
}

/// The locked ledger, with what its operations need. Nothing slow happens while one exists.
pub struct Books<'a, O> {
    pub ledger: Guard<'a, Ledger>,
    pub map: &'a PageMap,
    pub os: &'a O,
}

impl<O> Deref for Books<'_, O> {
    type Target = Ledger;

    fn deref(&self) -> &Ledger {
        &self.ledger
    }
}

impl<O> DerefMut for Books<'_, O> {
    fn deref_mut(&mut self) -> &mut Ledger {
        &mut self.ledger
    }
}

impl<O: Os> Books<'_, O> {
    /// Must succeed before an operation that makes more spans than it ends.
    pub fn prepare(&mut self) -> Option<()> {
        self.ledger.records.reserve(self.os, RECORDS_PER_OPERATION)
    }

    /// The free span that starts at `addr`.
    pub fn free_from(&self, addr: Addr) -> Option<Span> {
        self.map.get(addr).filter(|span| span.is_free() && span.extent().start == addr)
    }

    /// The free span that ends at `addr`.
    pub fn free_until(&self, addr: Addr) -> Option<Span> {
        self.map.get(addr - PAGE).filter(|span| span.is_free() && span.extent().end == addr)
    }

    /// Makes a free span of pages that are in none.
    pub fn enter(&mut self, extent: Extent, state: State) -> Span {
        let now = self.heat.now();
        let span = self.records.take(state, now);
        self.describe(span, extent);
        match state {
            State::Warm => self.warm.insert(span),
            State::Cold => self.cold.insert(span),
            _ => self.in_transit.push_front(span),
        }
        span
    }

    /// Makes a span in use of pages that are in none.
    pub fn enter_used(&mut self, extent: Extent, state: State, kind: Kind) -> Span {
        let written = self.heat.write(extent.len());
        let span = self.records.take(state, written);
        self.records.set_kind(span, kind);
        self.describe(span, extent);
        self.count(span, usize::wrapping_add);
        span
    }

    /// Ends a span, and leaves its pages in none.
    pub fn strike(&mut self, span: Span) -> Extent {
        match span.state() {
            State::Warm => self.warm.remove(span),
            State::Cold => self.cold.remove(span),
            State::InTransit => self.in_transit.remove(span),
            _ => self.count(span, usize::wrapping_sub),
        }
        self.records.recycle(span);
        span.extent()
    }

    /// Makes pages that are in no span warm or cold, as one span with their like on either side.
    pub fn enter_free(&mut self, mut extent: Extent, state: State) -> Span {
        if let Some(before) = self.free_until(extent.start).filter(|span| span.state() == state) {
            extent.start = self.strike(before).start;
        }
        if let Some(after) = self.free_from(extent.end).filter(|span| span.state() == state) {
            extent.end = self.strike(after).end;
        }
        self.enter(extent, state)
    }

    /// Frees a span that the caller holds. It needs no new record, so it cannot fail.
    pub fn release(&mut self, span: Span, state: State) -> Span {
        let extent = self.strike(span);
        self.enter_free(extent, state)
    }

    /// Ends a span whose pages are no longer ours.
    pub fn forget(&mut self, span: Span) {
        let extent = self.strike(span);
        self.mapped -= extent.len();
        if self.frontier == Some(extent.end) {
            self.frontier = Some(extent.start);
        }
    }

    /// Leaves `extent` in no span. Free spans from `first` on must cover it; `on_cold` sees its cold parts.
    pub fn carve(&mut self, first: Span, extent: Extent, mut on_cold: impl FnMut(Extent)) {
        let mut next = Some(first);
        while let Some(span) = next {
            let state = span.state();
            let whole = self.strike(span);
            next = if whole.end < extent.end { self.free_from(whole.end) } else { None };
            for rest in whole.around(extent).into_iter().filter(|rest| !rest.is_empty()) {
                self.enter(rest, state);
            }
            if state == State::Cold {
                on_cold(whole.overlap(extent));
            }
        }
        let warm = self.warm.bytes();
        self.decay.observe(warm);
        self.heat.take(extent);
    }

    /// Changes the pages of a span in use. Those it gains must be in no span; those it loses are then in none.
    pub fn resize(&mut self, span: Span, extent: Extent, kind: Kind) {
        self.count(span, usize::wrapping_sub);
        self.records.set_kind(span, kind);
        self.describe(span, extent);
        self.count(span, usize::wrapping_add);
    }

    /// Cuts a span in use down to `keep`, and frees the rest as warm. Without records it stays whole.
    pub fn cut_down(&mut self, span: Span, keep: Extent) -> bool {
        let whole = span.extent();
        if whole == keep || self.prepare().is_none() {
            return whole == keep;
        }
        self.resize(span, keep, span.kind());
        for rest in whole.around(keep).into_iter().filter(|rest| !rest.is_empty()) {
            self.enter_free(rest, State::Warm);
        }
        true
    }

    /// Frees pages that are in no span, except for `lost`, which is no longer ours.
    pub fn write_off(&mut self, extent: Extent, lost: Extent) {
        self.mapped -= extent.len();
        if self.prepare().is_some() {
            for rest in extent.around(lost).into_iter().filter(|rest| !rest.is_empty()) {
                self.mapped += rest.len();
                self.enter_free(rest, State::Warm);
            }
        }
    }

    fn count(&mut self, span: Span, change: fn(usize, usize) -> usize) {
        self.used = change(self.used, span.len());
        self.used_by_kind[span.kind().index()] = change(self.used_by(span.kind()), span.len());
    }

    fn describe(&mut self, span: Span, extent: Extent) {
        self.records.set_extent(span, extent);
        self.map.set(extent.start, span);
        self.map.set(extent.end - PAGE, span);
    }
}
