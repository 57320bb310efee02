//! Giving free memory back to the kernel.

use std::time::Duration;

use super::books::Books;
use super::probation::Occasion;
use super::{PageHeap, Span, State};
use crate::heap::native::keeper::Call;
use crate::os::{Extent, FRAME, Os};

/// The most that one system call purges, so that the kernel's own locks are never held for long.
const PURGE_STEP: usize = 16 << 20;

/// How many free spans are searched for whole units before giving up.
const SEARCH: usize = 128;

/// How many of those that have some are compared: a better choice against time under the lock.
const CHOICE: usize = 48;

/// How many milliseconds to wait for other threads' purges and moves before going on without them.
const TRANSIT_PATIENCE: u32 = 200;

impl<O: Os> Books<'_, O> {
    /// Puts in transit up to `most` bytes in whole aligned units, from the end of a long free span: the memory that
    /// placement would come to last.
    pub fn take_idle(&mut self, state: State, most: usize, unit: usize) -> Option<Span> {
        let most = Some(most - most % unit).filter(|&most| most > 0)?;
        let set = if state == State::Warm { &self.warm } else { &self.cold };
        let long = set.longest_first().take_while(|span| span.len() >= unit).take(SEARCH);
        let candidates = long.filter(|span| !span.extent().inner(unit).is_empty()).take(CHOICE);
        let span = match unit {
            FRAME => candidates.max_by_key(|span| (self.is_loose(span.extent()), span.extent().start)),
            // A gap that has lain unused for long probably fits no request.
            _ => candidates.max_by_key(|span| span.len() as u128 * self.heat.age(span.since()) as u128),
        }?;
        let units = span.extent().inner(unit);
        self.take_out(span, Extent::between(units.end - most.min(units.len()), units.end))
    }

    /// Puts a part of a free span in transit.
    pub fn take_out(&mut self, span: Span, part: Extent) -> Option<Span> {
        (!part.is_empty()).then(|| self.prepare())??;
        self.carve(span, part, |_| {});
        Some(self.enter(part, State::InTransit))
    }
}

impl<O: Os> PageHeap<O> {
    /// Gives back all warm memory, what huge pages waste, and the address space at the growing end.
    pub fn trim(&self) {
        self.await_transit();
        self.purge_at_least(usize::MAX);
        self.audit(Occasion::Trim);
        let mut books = self.books();
        let Some(end) = books.frontier else { return };
        // Under `mlockall`, cold pages are resident too.
        let is_locked = self.os.is_locked(Extent::new(end - FRAME, FRAME));
        let last = books.free_until(end).filter(|span| span.state() == State::Cold);
        match last.and_then(|span| books.take_out(span, span.extent().inner(FRAME))) {
            Some(span) => _ = self.unmap(books, span),
            None => drop(books),
        }
        if is_locked {
            self.unmap_free_frames();
        }
        self.bell.ring(Call::CHANGE);
    }

    /// Gives back every free frame with its addresses, to make room under `RLIMIT_AS` or strict overcommit.
    pub fn unmap_free_frames(&self) {
        self.await_transit();
        // Frames that are partly warm and partly cold become whole.
        self.purge_at_least(usize::MAX);
        for state in [State::Warm, State::Cold] {
            while self.os.may_split_mapping() {
                let mut books = self.books();
                let Some(span) = books.take_idle(state, usize::MAX, FRAME) else { break };
                if !self.unmap(books, span) {
                    break;
                }
            }
        }
    }

    /// Waits until no other thread holds free memory, or for as long as is reasonable.
    pub fn await_transit(&self) {
        for _ in 0..TRANSIT_PATIENCE {
            if self.books().in_transit.first().is_none() {
                return;
            }
            self.os.sleep(Duration::from_millis(1));
        }
    }

    /// Unlocks, and unmaps a span in transit. If that fails it is free again.
    fn unmap(&self, mut books: Books<'_, O>, span: Span) -> bool {
        // First off the books: another thread may be given the addresses again, or fork, at any moment.
        let extent = span.extent();
        books.forget(span);
        drop(books);
        self.dismiss(extent);
        crate::os::sanitizer::allow(extent);
        // SAFETY: it was free, and now nobody can find it.
        let unmapped = unsafe { self.os.unmap(extent) };
        if !unmapped
            && let mut books = self.books()
            && books.prepare().is_some()
        {
            books.mapped += extent.len();
            books.enter_free(extent, State::Warm);
        }
        unmapped
    }

    /// Purges whole frames, and breaks some up only if those are not enough.
    pub fn purge_at_least(&self, bytes: usize) {
        let mut purged = 0;
        for unit in [FRAME, self.os.page_size()].into_iter().filter(|_| bytes > 0) {
            let wanted = bytes.saturating_sub(purged);
            purged += self.purge(wanted.checked_next_multiple_of(unit).unwrap_or(wanted), unit);
        }
    }

    /// Purges up to `most` warm bytes in whole units, and says how many it did.
    pub(super) fn purge(&self, most: usize, unit: usize) -> usize {
        // Locked pages cannot be purged. They are held back so that they do not hide the others.
        let mut refused = [None; 32];
        let mut slots = refused.iter_mut();
        let mut purged = 0;
        let mut books = self.books();
        // Threads that keep freeing must not keep us here.
        let most = most.min(books.warm.bytes());
        while slots.len() > 0
            && let Some(span) = books.take_idle(State::Warm, (most - purged).min(PURGE_STEP), unit)
        {
            drop(books);
            self.map.purge_inside(&self.os, span);
            // SAFETY: it is free memory in transit.
            let done = unsafe { self.give_back(span.extent()) };
            self.poll_frames();
            books = self.books();
            if done {
                purged += span.len();
                books.release(span, State::Cold);
            } else if let Some(slot) = slots.next() {
                *slot = Some(span);
            }
        }
        for span in refused.into_iter().flatten() {
            books.release(span, State::Warm);
        }
        purged
    }

    /// Purges pages so that the kernel can use them.
    ///
    /// # Safety
    ///
    /// As [`Os::purge`].
    pub unsafe fn give_back(&self, pages: Extent) -> bool {
        let whole = pages.inner(FRAME);
        let may_be_huge = |end: &Extent| !self.frames().at(end.start).standing.is_small();
        let ends = pages.around(whole).map(|end| Some(end).filter(|end| !end.is_empty()).filter(may_be_huge));
        // The kernel keeps all of a huge page until its last part goes, though RSS falls.
        ends.iter().flatten().for_each(|end| self.os.split(end.start));
        // SAFETY: the same contract.
        let is_purged = unsafe { self.os.purge(pages) };
        ends.iter().flatten().for_each(|end| self.mark_broken(end.outer(FRAME)));
        if is_purged {
            self.dismiss(whole);
        }
        is_purged
    }
}
