//! The page heap: runs of pages for large blocks and slabs, kept warm and shared by all threads.
//!
//! One lock guards the books, and another the probation's notes. No system call that takes time in proportion to
//! the bytes runs under the first: the pages concerned are taken out of the free spans, where nobody else can reach them.

mod books;
#[cfg(any(test, feature = "_fuzz"))]
mod check;
mod crowding;
mod decay;
mod exchange;
mod fill;
mod free_set;
mod heat;
mod page_map;
mod placement;
mod probation;
mod purge;
mod resize;
mod reuse;
mod slack;
mod span;
mod span_list;
mod tending;
mod vacancies;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use books::{Books, Ledger};
use exchange::Exchange;
pub use page_map::PageMap;
pub use placement::Request;
use probation::{Kind, Probation};
pub use span::{Span, State};
pub use span_list::SpanList;
pub use vacancies::{Tally, Vacancies};

use super::keeper::Call;
use crate::heap::{Settings, Stats};
use crate::os::{Bell, Extent, FRAME, Guard, Lock, Os, PAGE, Refusal};

pub struct PageHeap<O> {
    pub os: O,
    pub map: PageMap,
    ledger: Lock<Ledger>,
    probation: Probation,
    /// Calls the background thread.
    pub bell: Bell,
    /// Set whenever new pages are taken, for whoever wants to know.
    pub has_grown: AtomicBool,
    exchange: Exchange,
    /// The most that the exchange may hold now.
    exchange_room: AtomicUsize,
    /// The background thread's whole life.
    keeper: fn(),
}

impl<O: Os> PageHeap<O> {
    pub const fn new(os: O, keeper: fn()) -> Self {
        Self {
            os,
            map: PageMap::new(),
            ledger: Lock::new(Ledger::new()),
            probation: Probation::new(),
            bell: Bell(AtomicU32::new(0)),
            has_grown: AtomicBool::new(false),
            exchange: Exchange {
                rows: [const { [const { AtomicUsize::new(0) }; _] }; _],
                bytes: AtomicUsize::new(0),
            },
            exchange_room: AtomicUsize::new(0),
            keeper,
        }
    }

    /// A span for a slab or a large block.
    pub fn allocate(&self, request: Request, state: State) -> Result<Span, Refusal> {
        if self.is_table(request.kind, request.len) {
            return self.allocate_cold(request, state, 0);
        }
        let mut books = self.contested_books();
        books.admit(request.len)?;
        let Some(window) = books.hottest_fit(request) else {
            drop(books);
            return self.allocate_cold(request, state, 0);
        };
        books.carve(window.first, window.extent, |_| {});
        let span = books.enter_used(window.extent, state, request.kind);
        books.note_peak();
        let kind_bytes = books.used_by(request.kind);
        drop(books);
        // SAFETY: the span is new.
        unsafe {
            self.reuse(
                span,
                Extent::between(window.extent.start + request.copied, window.extent.end),
                kind_bytes,
            )
        };
        self.attribute(window.extent, request.kind);
        Ok(span)
    }

    /// A span that is at least partly cold. The caller will move frames of its own into the first
    /// `incoming` bytes, so it is best if they hold none.
    fn allocate_cold(&self, request: Request, state: State, incoming: usize) -> Result<Span, Refusal> {
        self.audit_if_overdue();
        let wants_cold = incoming > 0 || self.is_table(request.kind, request.len);
        let will_move = !self.is_distrusted(request.kind) && self.os.can_move();
        loop {
            let mut books = self.books();
            books.admit(request.len)?;
            let find = |books: &Books<'_, O>| match wants_cold {
                false => books.warmest_window(request, will_move && books.warm.bytes() >= request.len),
                true => books.best_fit(request, State::Cold),
            };
            let window = match find(&books) {
                Some(window) => window,
                None => {
                    let frames = books.reserve(request.len + request.align - PAGE)?;
                    self.make_ready(frames, books.terms(), request.kind);
                    find(&books).ok_or(Refusal::Exhausted)?
                }
            };
            let mut claim = books.claim(window);
            let span = books.enter_used(claim.window, state, request.kind);
            drop(books);

            let filled = self.fill(&mut claim, span, incoming, request.copied);
            let mut books = self.books();
            if let Err(lost) = filled {
                books.strike(span);
                books.abandon(&claim, lost);
                continue;
            }
            if incoming == 0 {
                books.note_peak();
            }
            self.unlock_and_tend(books);
            return Ok(span);
        }
    }

    /// # Safety
    ///
    /// The caller owns the span, and nothing uses its pages any more.
    #[inline]
    pub unsafe fn free(&self, span: Span) {
        if !self.try_exchange(span) {
            // SAFETY: the same contract.
            unsafe { self.release(span) };
        }
    }

    /// # Safety
    ///
    /// As [`PageHeap::free`].
    unsafe fn release(&self, span: Span) {
        let state = if self.is_table(span.kind(), span.len()) {
            // SAFETY: the same contract.
            unsafe { self.clear_away(span) }
        } else {
            State::Warm
        };
        let (extent, mut books) = (span.extent(), self.contested_books());
        if span.state() == State::Large && state == State::Warm {
            books.heat.remember(extent, span.since());
        }
        let merged = books.release(span, state);
        if state == State::Warm && books.is_cache_a_risk() {
            books = self.lend(books, merged, extent);
        }
        self.unlock_and_tend(books);
    }

    /// The figures for whole spans: a slab counts as live.
    pub fn stats(&self) -> Stats {
        let books = self.books();
        let exchanged = self.exchange.bytes.load(Relaxed).min(books.used);
        Stats {
            live_bytes: books.used - exchanged,
            cached_bytes: books.warm.bytes() + exchanged,
            mapped_bytes: books.mapped,
            peak_bytes: books.peak_used.max(books.used),
        }
    }

    pub fn reset_peak(&self) {
        let mut books = self.books();
        books.peak_used = books.used;
    }

    pub fn settings(&self) -> Settings {
        self.books().settings
    }

    pub fn configure(&self, settings: Settings) {
        let mut books = self.books();
        books.settings = settings;
        self.unlock_and_tend(books);
        self.bell.ring(Call::CHANGE);
    }

    /// Takes the locks until [`PageHeap::after_fork`]. Nothing else holds both.
    pub fn before_fork(&self) {
        std::mem::forget((self.probation.notes.lock(), self.ledger.lock()));
    }

    /// # Safety
    ///
    /// This thread called [`PageHeap::before_fork`].
    pub unsafe fn after_fork(&self) {
        // SAFETY: the caller's contract.
        unsafe { drop((self.ledger.resume(), self.probation.notes.resume())) };
    }

    /// For the child of a `fork`, in which the other threads do not exist.
    pub fn forget_other_threads(&self) {
        self.bell.abandon();
        self.empty_exchange();
        self.exchange.bytes.store(0, Relaxed);
        let mut books = self.books();
        books.decay = decay::Decay::new();
        books.faulted = 0;
        while let Some(span) = books.in_transit.first() {
            books.release(span, State::Warm);
        }
        drop(books);
        // The inherited cache is no use, since a write would copy it. And nobody would end its offers.
        self.purge(usize::MAX, FRAME);
        self.withdraw_unwatched();
    }

    #[inline]
    fn books(&self) -> Books<'_, O> {
        self.open(self.ledger.lock())
    }

    #[inline]
    fn open<'a>(&'a self, mut ledger: Guard<'a, Ledger>) -> Books<'a, O> {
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
