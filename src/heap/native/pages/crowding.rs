//! What changes while threads are waiting for each other at the pages' lock.

use std::sync::atomic::Ordering::Relaxed;

use super::books::{Books, Ledger};
use super::{PageHeap, Span, State};
use crate::heap::native::keeper::{Call, Rest};
use crate::os::Os;

/// The lock is contended while more than one use in this many has to wait, once a few have.
const WAIT_WEIGHT: u32 = 256;
const CONTENDED: u32 = 4 * WAIT_WEIGHT;
const MOST_CONTENDED: u32 = 16 * CONTENDED;

/// The exchange holds at most so many bytes, and one part in so many of those in use: hits against memory.
const EXCHANGE: (usize, usize) = (32 << 20, 16);

impl Ledger {
    pub fn is_contended(&self) -> bool {
        self.contention >= CONTENDED
    }
}

impl<O: Os> PageHeap<O> {
    /// The books, for the calls that the program makes often.
    #[inline]
    pub(super) fn contested_books(&self) -> Books<'_, O> {
        let at_once = self.ledger.try_lock();
        let has_waited = at_once.is_none();
        let mut books = self.open(at_once.unwrap_or_else(|| self.ledger.lock()));
        if has_waited || books.contention > 0 {
            self.note_contention(&mut books, has_waited);
        }
        books
    }

    #[cold]
    pub(super) fn note_contention(&self, books: &mut Books<'_, O>, has_waited: bool) {
        books.contention = if has_waited {
            (books.contention + WAIT_WEIGHT).min(MOST_CONTENDED)
        } else {
            books.contention - 1
        };
        // The settings that bound the cache count only what is warm.
        let settings = books.settings;
        let may_hold =
            settings.limit_bytes.is_none() && settings.cache_cap_bytes.is_none() && !settings.delay.is_zero();
        let room = if books.is_contended() && may_hold { EXCHANGE.0 + books.used / EXCHANGE.1 } else { 0 };
        // Every free reads it, so it is written seldom.
        if self.exchange_room.load(Relaxed).abs_diff(room) > room / 8 {
            self.exchange_room.store(room, Relaxed);
        }
    }

    /// Whether it is worth some memory to need the lock less often.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.exchange_room.load(Relaxed) > 0
    }

    /// Leaves the span of a large block for another thread to take, if that is worth it.
    #[inline]
    pub(super) fn try_exchange(&self, span: Span) -> bool {
        // Only the background thread would empty it.
        if !self.is_crowded() || span.state() != State::Large || span.is_zeroed() || !self.bell.is_attended()
        {
            return false;
        }
        span.is_cached.store(true, Relaxed);
        if !self.exchange.put(span.extent().start, span.len(), self.exchange_room.load(Relaxed)) {
            span.is_cached.store(false, Relaxed);
            return false;
        }
        if !self.bell.ring(Call::EXCHANGE) {
            self.empty_exchange();
        }
        true
    }

    /// A span from the exchange, of `len` bytes or a little more.
    #[inline]
    pub fn take_exchanged(&self, len: usize) -> Option<Span> {
        self.map.get(self.exchange.take(len)?).inspect(|span| span.is_cached.store(false, Relaxed))
    }

    pub fn empty_exchange(&self) {
        for span in self.exchange.drain().filter_map(|start| self.map.get(start)) {
            span.is_cached.store(false, Relaxed);
            // SAFETY: it was freed, and we have taken it from the exchange.
            unsafe { self.release(span) };
        }
    }

    /// The background thread's part: empties the exchange once in each period, and forgets old contention.
    pub fn watch_exchange(&self) -> Rest {
        if !self.is_crowded() && self.exchange.bytes.load(Relaxed) == 0 {
            return Rest::FOR_EVER;
        }
        let (now, period, mut books) = (self.os.now(), self.period(), self.books());
        let due = books.exchange_emptied.saturating_add(period);
        if now < due {
            return Rest::until(due).deaf_to(Call::EXCHANGE);
        }
        books.exchange_emptied = now;
        books.contention = books.contention / 4 + 1;
        self.note_contention(&mut books, false);
        drop(books);
        self.empty_exchange();
        Rest::until(now.saturating_add(period)).deaf_to(Call::EXCHANGE)
    }
}
