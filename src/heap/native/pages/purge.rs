//! Giving memory back to the kernel: over the cap at once, and when idle after a delay.

use std::time::Duration;

use super::books::Books;
use super::{PageHeap, Span, State};
use crate::os::{Extent, FRAME, Os};

/// The most that one system call purges, so that the kernel's own locks are never held for long.
const PURGE_STEP: usize = 64 << 20;

/// How many free spans are searched for whole units before giving up.
const SEARCH: usize = 128;

/// Idle memory in partly used frames stays while it is under one part in this many of the memory in
/// use, or under one frame: giving it back breaks up huge pages.
const FRAGMENT_SHARE: usize = 8;

/// By default the cache may hold one part in this many of the machine's or container's memory.
const DEFAULT_CAP_SHARE: usize = 2;

/// The background thread sleeps no longer than this, so that it notices new settings.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);

/// How many milliseconds to wait for other threads' purges and moves before going on without them.
const TRANSIT_PATIENCE: u32 = 200;

impl<O: Os> Books<'_, O> {
    /// Puts in transit up to `most` bytes in whole aligned units, from the end of a long free span: the
    /// memory that best fit would come to last.
    pub fn take_idle(&mut self, state: State, most: usize, unit: usize) -> Option<Span> {
        let most = most - most % unit;
        let set = if state == State::Warm { &self.warm } else { &self.cold };
        let mut candidates = set.longest_first().take_while(|span| span.len() >= unit).take(SEARCH);
        let span = candidates.find(|span| most > 0 && !span.extent().inner(unit).is_empty())?;
        drop(candidates);
        self.prepare()?;
        let units = span.extent().inner(unit);
        let extent = Extent::between(units.end - most.min(units.len()), units.end);
        self.carve(span, extent, |_| {});
        Some(self.enter(extent, State::InTransit))
    }

    /// The warm bytes beyond what the settings allow.
    fn excess(&self) -> usize {
        let default = || self.machine.map_or(usize::MAX, |machine| machine.memory / DEFAULT_CAP_SHARE);
        let cap = if self.settings.delay.is_zero() {
            0
        } else {
            self.settings.cache_cap_bytes.unwrap_or_else(default)
        };
        self.warm.bytes().saturating_sub(cap.min(self.headroom()))
    }
}

impl<O: Os> PageHeap<O> {
    /// Unlocks after an operation that may have left more warm memory, and sees that it will go back.
    #[inline]
    pub(super) fn unlock_and_tend<'a>(&'a self, books: Books<'a, O>) {
        let unwatched = !books.decay.thread_running && books.decay.is_worth_watching(books.warm.bytes());
        if unwatched || books.excess() > 0 {
            self.tend(books);
        }
    }

    #[cold]
    fn tend<'a>(&'a self, mut books: Books<'a, O>) {
        let excess = books.excess();
        if excess > 0 {
            drop(books);
            self.purge_at_least(excess);
            books = self.books();
        }
        if books.decay.thread_running || !books.decay.is_worth_watching(books.warm.bytes()) {
            return;
        }
        if !books.settings.background_thread {
            return self.purge_idle(books);
        }
        books.decay.thread_running = true;
        drop(books);
        if !self.os.spawn(self.background_entry) {
            // Nobody would give it back if the program went idle now.
            self.books().decay.stop_watching();
            self.purge(usize::MAX, FRAME);
        }
    }

    /// The background thread's whole life.
    pub fn run_in_background(&self) {
        while let Some(pause) = self.background_step() {
            self.os.sleep(pause);
        }
    }

    /// Gives back what is due, and says how long to sleep, or that the thread is done.
    pub fn background_step(&self) -> Option<Duration> {
        self.purge_idle(self.books());
        let mut books = self.books();
        if books.settings.background_thread && books.decay.is_worth_watching(books.warm.bytes()) {
            return Some(books.decay.time_left(self.os.now()).min(LONGEST_SLEEP));
        }
        books.decay.stop_watching();
        None
    }

    /// Gives back all warm memory, and the address space at the growing end.
    pub fn trim(&self) {
        self.purge_at_least(usize::MAX);
        let mut books = self.books();
        let end =
            books.frontier.and_then(|end| books.free_until(end)).filter(|span| span.state() == State::Cold);
        if let Some(span) = end
            && let frames = span.extent().inner(FRAME)
            && !frames.is_empty()
            && books.prepare().is_some()
        {
            books.carve(span, frames, |_| {});
            let span = books.enter(frames, State::InTransit);
            self.unmap(books, span);
        }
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

    /// Unlocks, and gives back what has been idle for the whole delay.
    fn purge_idle(&self, mut books: Books<'_, O>) {
        let (delay, warm) = (books.settings.delay, books.warm.bytes());
        let Some(idle) = books.decay.advance(self.os.now(), delay, warm) else { return };
        let tolerated = (books.used / FRAGMENT_SHARE).max(FRAME);
        drop(books);
        let mut purged = self.purge(idle, FRAME);
        if idle - purged > tolerated {
            purged += self.purge(idle - purged, self.os.page_size());
        }
        let mut books = self.books();
        let warm = books.warm.bytes();
        books.decay.settle(idle, purged, warm);
    }

    /// Purges whole frames, and breaks some up only if those are not enough.
    pub fn purge_at_least(&self, bytes: usize) {
        let mut purged = 0;
        for unit in [FRAME, self.os.page_size()] {
            let wanted = bytes.saturating_sub(purged);
            purged += self.purge(wanted.checked_next_multiple_of(unit).unwrap_or(wanted), unit);
        }
    }

    /// Purges up to `most` warm bytes in whole units, and says how many it did.
    fn purge(&self, most: usize, unit: usize) -> usize {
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
            let breaks_huge_pages = books.has_huge_frames && unit < FRAME;
            drop(books);
            if breaks_huge_pages {
                // Or the kernel would soon fill the frames up again.
                self.os.advise_huge(span.extent().outer(FRAME), false);
            }
            self.map.purge_inside(&self.os, span);
            // SAFETY: it is free memory in transit.
            let done = unsafe { self.os.purge(span.extent()) };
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
}
