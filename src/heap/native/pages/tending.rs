//! When warm memory goes back: over the cap at once, and when idle after a delay.

use super::books::Books;
use super::decay::{self, WORTH_WATCHING};
use super::{PageHeap, Span, State};
use crate::heap::Settings;
use crate::heap::native::keeper::{Call, Rest};
use crate::heap::native::local;
use crate::os::{self, Extent, FRAME, Os};

/// Idle memory in partly used frames stays while it is under one part in this many of the memory in
/// use, or under one frame: giving it back breaks up huge pages.
const FRAGMENT_SHARE: usize = 16;
const FRAGMENT_SHARE_IN_PAUSE: usize = 128;

/// By default the cache may hold one part in this many of the machine's or container's memory.
const DEFAULT_CAP_SHARE: usize = 2;

/// Beyond one part in this many of that memory, the cache is lent to the kernel. It stays warm unless another
/// process or allocator needs it, at the cost of a system call for each free.
const LENDING_SHARE: usize = 16;

impl<O: Os> Books<'_, O> {
    /// The warm bytes beyond what the settings allow.
    #[inline]
    fn excess(&self) -> usize {
        let default = || self.machine.map_or(usize::MAX, |machine| machine.memory / DEFAULT_CAP_SHARE);
        let cap = if self.settings.delay.is_zero() {
            0
        } else {
            self.settings.cache_cap_bytes.unwrap_or_else(default)
        };
        self.warm.bytes().saturating_sub(cap.min(self.headroom()))
    }

    #[inline]
    pub fn is_cache_a_risk(&self) -> bool {
        self.machine.is_some_and(|machine| self.warm.bytes() > machine.memory / LENDING_SHARE)
    }

    /// How many idle bytes are kept for the program's next burst, and when to ask again.
    fn spared(&mut self) -> (usize, Rest) {
        // A delay that was chosen is kept to.
        if self.settings.delay != Settings::DEFAULT.delay || !self.settings.background_thread {
            return (0, Rest::FOR_EVER);
        }
        let (now, warm, used) = (self.os.now(), self.warm.bytes(), self.used);
        let (bytes, until) = self.decay.spared(now, warm, used);
        (bytes, if bytes.min(warm) > 0 { Rest::until(until) } else { Rest::FOR_EVER })
    }
}

impl<O: Os> PageHeap<O> {
    /// Unlocks after an operation that may have left more warm memory, and sees that it will go back.
    #[inline]
    pub(super) fn unlock_and_tend(&self, books: Books<'_, O>) {
        let (excess, may_have_thread) = (books.excess(), books.settings.background_thread);
        let is_worth_watching = books.decay.is_worth_watching(books.warm.bytes());
        drop(books);
        if excess > 0 || is_worth_watching && !(may_have_thread && self.bell.ring(Call::IDLE)) {
            self.tend(excess);
        }
    }

    #[cold]
    fn tend(&self, excess: usize) {
        self.purge_at_least(excess);
        let books = self.books();
        let warm = books.warm.bytes();
        if !books.decay.is_worth_watching(warm) {
            return;
        }
        if !books.settings.background_thread {
            return self.purge_idle(books);
        }
        drop(books);
        if !self.bell.ring(Call::IDLE) {
            // Nobody would give it back if the program went idle now.
            self.purge_at_least(warm - FRAME);
        }
    }

    /// Lends the frames that became wholly free when `freed` was merged into the warm span `merged`.
    #[cold]
    pub(super) fn lend<'a>(&'a self, mut books: Books<'a, O>, merged: Span, freed: Extent) -> Books<'a, O> {
        let frames = merged.extent().inner(FRAME).overlap(freed.outer(FRAME));
        let Some(span) = books.take_out(merged, frames) else { return books };
        drop(books);
        // SAFETY: it is free memory in transit.
        unsafe { self.os.lend(frames) };
        let mut books = self.books();
        books.release(span, State::Warm);
        books
    }

    /// Starts the background thread if the heap has grown to need one. The caller must hold no lock, and not be on
    /// the way of a `free`: glibc calls that under a lock which `pthread_create` takes.
    pub fn hire_keeper(&self) {
        if self.bell.is_attended() || local::with(|local| local.must_not_spawn.get()) {
            return;
        }
        let mut books = self.books();
        if books.settings.background_thread
            && books.faulted.min(books.footprint()) >= WORTH_WATCHING
            && !os::may_be_vforked()
            && !os::is_in_loader()
            && self.bell.hire()
        {
            (books.is_keeper_dismissed, books.faulted) = (false, 0);
            drop(books);
            if !self.os.spawn(self.keeper) {
                self.bell.abandon();
                self.withdraw_unwatched();
            }
        }
    }

    pub fn is_keeper_wanted(&self) -> bool {
        let books = self.books();
        books.settings.background_thread && !books.is_keeper_dismissed
    }

    /// Has the background thread retire until the heap next grows, and gives back what it would have.
    pub fn dismiss_keeper(&self) {
        let mut books = self.books();
        (books.is_keeper_dismissed, books.faulted) = (true, 0);
        drop(books);
        self.empty_exchange();
        self.purge(usize::MAX, FRAME);
    }

    /// The background thread's last act, which fails if it has been called meanwhile.
    pub fn retire_keeper(&self) -> bool {
        let has_retired = self.bell.retire();
        if has_retired {
            self.withdraw_unwatched();
        }
        has_retired
    }

    /// Whether there is too little memory to be worth a thread.
    pub fn is_small(&self) -> bool {
        self.books().footprint() < WORTH_WATCHING
    }

    /// How often to look for idle memory.
    pub fn period(&self) -> std::time::Duration {
        decay::period(self.settings().delay)
    }

    /// The background thread's part: gives back what is due, and says when more will be.
    pub fn watch_warm_pages(&self) -> Rest {
        self.purge_idle(self.books());
        let mut books = self.books();
        let (_, rest) = books.spared();
        if let Some(end) =
            books.decay.period_end().filter(|_| books.decay.is_worth_watching(books.warm.bytes()))
        {
            return Rest::until(end).deaf_to(Call::IDLE);
        }
        books.decay.stop_watching();
        rest
    }

    /// Unlocks, and gives back what has been idle for the whole delay.
    fn purge_idle(&self, mut books: Books<'_, O>) {
        let (now, delay, warm) = (self.os.now(), books.settings.delay, books.warm.bytes());
        let handed_out = books.heat.now();
        books.decay.note_progress(now, handed_out);
        let Some(idle) = books.decay.advance(now, delay, warm) else { return };
        let due = idle.saturating_sub(books.spared().0);
        let is_pause = !books.decay.is_busy(now);
        let tolerated =
            (books.used / if is_pause { FRAGMENT_SHARE_IN_PAUSE } else { FRAGMENT_SHARE }).max(FRAME);
        drop(books);
        let mut purged = self.purge(due, FRAME);
        if due - purged > tolerated {
            purged += self.purge(due - purged, self.os.page_size());
        }
        let mut books = self.books();
        let warm = books.warm.bytes();
        books.decay.settle(idle, purged, warm, now.saturating_sub(delay), is_pause);
    }
}
