//! The page heap: runs of pages for large blocks and slabs, kept warm and shared by all threads.
//!
//! One lock guards the books. No system call that takes time in proportion to the bytes runs under it:
//! the pages concerned are first taken out of the free spans, so that nobody else can reach them.

mod books;
#[cfg(any(test, fuzzing))]
mod check;
mod decay;
mod fill;
mod free_set;
mod heat;
mod page_map;
mod placement;
mod purge;
mod resize;
mod span;
mod span_list;

use books::{Books, Ledger};
use fill::NO_ZEROS;
pub use fill::Zeros;
pub use page_map::PageMap;
pub use placement::Request;
pub use span::{Span, State};
pub use span_list::SpanList;

use crate::heap::{Settings, Stats};
use crate::os::{Extent, Lock, Os, Refusal, sanitizer};

/// The unit in which spans are measured, whatever the kernel's page size.
pub const PAGE: usize = 4096;

pub struct PageHeap<O> {
    pub os: O,
    pub map: PageMap,
    ledger: Lock<Ledger>,
    /// Calls [`PageHeap::run_in_background`] on this heap.
    background_entry: fn(),
}

impl<O: Os> PageHeap<O> {
    pub const fn new(os: O, background_entry: fn()) -> Self {
        Self { os, map: PageMap::new(), ledger: Lock::new(Ledger::new()), background_entry }
    }

    /// A span for a slab or a large block, and those of its parts that read as zero.
    pub fn allocate(&self, request: Request, state: State) -> Result<(Span, Zeros), Refusal> {
        let mut books = self.books();
        books.admit(request.len)?;
        if let Some(window) = books.hottest_fit(request) {
            books.carve(window.first, window.extent, |_| {});
            let span = books.enter(window.extent, state);
            books.note_peak();
            return Ok((span, NO_ZEROS));
        }
        drop(books);
        self.allocate_cold(request, state, 0)
    }

    /// A span that is at least partly cold. The caller will move frames of its own into the first
    /// `incoming` bytes, so it is best if they hold none.
    fn allocate_cold(
        &self,
        request: Request,
        state: State,
        incoming: usize,
    ) -> Result<(Span, Zeros), Refusal> {
        loop {
            let mut books = self.books();
            books.admit(request.len)?;
            let find = |books: &Books<'_, O>| match incoming {
                0 => books.warmest_window(request),
                _ => books.best_fit(request, State::Cold),
            };
            let window = match find(&books) {
                Some(window) => window,
                None => {
                    books.reserve(request.len + request.align - PAGE)?;
                    find(&books).ok_or(Refusal::Exhausted)?
                }
            };
            let mut claim = books.claim(window);
            let span = books.enter(claim.extent, state);
            drop(books);

            let spared = Extent::new(claim.extent.start, window.extent.start - claim.extent.start + incoming);
            let filled = self.fill(&mut claim, if incoming == 0 { Extent::EMPTY } else { spared });
            let mut books = self.books();
            if let Err(lost) = filled {
                books.strike(span);
                books.write_off(claim.extent, lost);
                continue;
            }
            if !books.cut_down(span, window.extent) {
                books.release(span, State::Warm);
                return Err(Refusal::Exhausted);
            }
            if incoming == 0 {
                books.note_peak();
            }
            self.unlock_and_tend(books);
            return Ok((span, claim.cold));
        }
    }

    /// A span in a mapping of its own, on small pages, all of it zero.
    pub fn allocate_separate(&self, len: usize) -> Option<Span> {
        let len = len.next_multiple_of(self.os.page_size());
        let mut books = self.books();
        books.admit(len).ok()?;
        let extent = self.os.map(len)?;
        if self.map.cover(&self.os, extent).is_none() {
            // SAFETY: just mapped, and known to nobody.
            unsafe { self.os.unmap(extent) };
            return None;
        }
        books.mapped += len;
        let span = books.enter(extent, State::Separate);
        books.note_peak();
        self.unlock_and_tend(books);
        Some(span)
    }

    /// # Safety
    ///
    /// The caller owns the span, and nothing uses its pages any more.
    pub unsafe fn free(&self, span: Span) {
        let mut books = self.books();
        if span.state() == State::Large {
            books.heat.remember(span.extent(), span.written.get());
        }
        if span.state() != State::Separate {
            books.release(span, State::Warm);
            return self.unlock_and_tend(books);
        }
        let extent = books.strike(span);
        books.mapped -= extent.len();
        drop(books);
        sanitizer::allow(extent);
        // SAFETY: the caller's contract. If it cannot be unmapped, only its addresses are lost.
        unsafe { _ = self.os.unmap(extent) || self.os.purge(extent) };
    }

    /// The figures for whole spans: a slab counts as live.
    pub fn stats(&self) -> Stats {
        let books = self.books();
        Stats {
            live_bytes: books.used,
            cached_bytes: books.warm.bytes(),
            mapped_bytes: books.mapped,
            peak_bytes: books.peak_used.max(books.used),
        }
    }

    pub fn settings(&self) -> Settings {
        self.books().settings
    }

    pub fn configure(&self, settings: Settings) {
        let mut books = self.books();
        books.settings = settings;
        self.unlock_and_tend(books);
    }

    /// Takes the lock until [`PageHeap::after_fork`].
    pub fn before_fork(&self) {
        std::mem::forget(self.ledger.lock());
    }

    /// # Safety
    ///
    /// This thread called [`PageHeap::before_fork`].
    pub unsafe fn after_fork(&self, in_child: bool) {
        // SAFETY: the caller's contract.
        let mut books = Books { ledger: unsafe { self.ledger.resume() }, map: &self.map, os: &self.os };
        if in_child {
            books.decay.stop_watching();
            while let Some(span) = books.in_transit.first() {
                books.release(span, State::Warm);
            }
        }
    }

    #[inline]
    fn books(&self) -> Books<'_, O> {
        let mut ledger = self.ledger.lock();
        if !ledger.configured {
            ledger.settings = super::environment::settings(&self.os);
            ledger.configured = true;
        }
        Books { ledger, map: &self.map, os: &self.os }
    }
}

impl<O: Os> Books<'_, O> {
    /// Checks `len` more bytes against the hard limit, and prepares for taking them.
    fn admit(&mut self, len: usize) -> Result<(), Refusal> {
        if len > self.headroom() {
            let could_fit = self.settings.limit_bytes.is_some_and(|limit| len <= limit);
            return Err(if could_fit { Refusal::Exhausted } else { Refusal::TooLarge });
        }
        self.prepare().ok_or(Refusal::Exhausted)
    }
}
