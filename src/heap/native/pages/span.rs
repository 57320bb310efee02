//! Spans: the records that describe every page of the heap. They live apart from the pages, so no
//! overrun or use after free can reach them, and free pages need not stay resident for their sake.

use std::ops::Deref;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

use super::heat::Moment;
use super::span_list::Links;
use super::{Kind, SpanList, Vacancies};
use crate::os::{Addr, Extent, Os};

/// Records are mapped this many bytes at a time: fewer system calls against idle addresses.
const CHUNK: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The record describes nothing.
    Spare,
    /// Free, probably resident, holding anything.
    Warm,
    /// Free, not resident, and reading as zero.
    Cold,
    /// Free, but held by a thread that is purging or moving it outside the lock.
    InTransit,
    /// Cut into small blocks.
    Slab,
    /// One large block.
    Large,
}

/// A run of whole pages in one state.
///
/// Any thread may read any field, since each is atomic. To write one takes what guards it: the [`Records`], which
/// are under the pages' lock; the list that it is in; or the tally of a slab's pool. A span in use changes
/// only at its owner's request, so what the owner reads is true without a lock.
#[derive(Debug)]
#[repr(C, align(128))]
pub struct Record {
    start: AtomicUsize,
    end: AtomicUsize,
    pub(super) links: Links,
    /// When it was made.
    since: AtomicUsize,
    state: AtomicU8,
    /// Of a span in use.
    kind: AtomicU8,
    /// Whether a large block is free in a thread's cache. Its holder writes it.
    pub is_cached: AtomicBool,
    pub vacancies: Vacancies,
    /// Exactly where a large block lies. Its holder writes it.
    pub placing: AtomicUsize,
}

const _: () = assert!(size_of::<Record>() == 128);

/// A handle to a record. Records are never unmapped, so a stale handle reads some other span or a spare.
#[derive(Clone, Copy, Debug)]
pub struct Span(&'static Record);

impl Span {
    /// # Safety
    ///
    /// `pointer` is null or from [`Span::as_ptr`].
    #[inline]
    pub(super) unsafe fn from_ptr(pointer: *mut Record) -> Option<Self> {
        // SAFETY: the caller's contract.
        unsafe { pointer.as_ref() }.map(Self)
    }

    #[inline]
    pub(super) fn as_ptr(self) -> *mut Record {
        ptr::from_ref(self.0).cast_mut()
    }
}

impl PartialEq for Span {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl Deref for Span {
    type Target = Record;

    #[inline]
    fn deref(&self) -> &Record {
        self.0
    }
}

impl Record {
    #[inline]
    pub fn extent(&self) -> Extent {
        Extent { start: Addr(self.start.load(Relaxed)), end: Addr(self.end.load(Relaxed)) }
    }

    #[inline]
    pub fn state(&self) -> State {
        match self.state.load(Relaxed) {
            1 => State::Warm,
            2 => State::Cold,
            3 => State::InTransit,
            4 => State::Slab,
            5 => State::Large,
            _ => State::Spare,
        }
    }

    #[inline]
    pub(super) fn kind(&self) -> Kind {
        Kind(self.kind.load(Relaxed))
    }

    /// Whether it was asked for zeroed.
    #[inline]
    pub fn is_zeroed(&self) -> bool {
        self.kind().is_zeroed()
    }

    pub(super) fn since(&self) -> Moment {
        Moment(self.since.load(Relaxed))
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.extent().len()
    }

    #[inline]
    pub fn is_free(&self) -> bool {
        matches!(self.state(), State::Warm | State::Cold)
    }
}

/// The supply of records, and the right to change what they describe.
pub struct Records {
    spare: SpanList,
    spare_count: usize,
    /// The part of the last chunk that has not been touched yet.
    fresh: Extent,
}

impl Records {
    pub const fn new() -> Self {
        Self { spare: SpanList::new(), spare_count: 0, fresh: Extent::EMPTY }
    }

    /// Makes sure of `count` spare records, so that an operation cannot fail half-way.
    pub fn reserve(&mut self, os: &impl Os, count: usize) -> Option<()> {
        while self.spare_count < count {
            if self.fresh.len() < size_of::<Record>() {
                self.fresh = os.map(CHUNK.max(os.page_size()))?;
            }
            // SAFETY: it is mapped for good, and zeros are a valid record.
            let record = unsafe { &*self.fresh.start.as_ptr() };
            self.fresh.start = self.fresh.start + size_of::<Record>();
            self.recycle(Span(record));
        }
        Some(())
    }

    /// A record that was reserved or recycled.
    #[inline]
    pub fn take(&mut self, state: State, now: Moment) -> Span {
        let Some(span) = self.spare.pop() else { crate::os::fatal("internal error: no record was reserved") };
        self.spare_count -= 1;
        span.state.store(state as u8, Relaxed);
        span.since.store(now.0, Relaxed);
        span
    }

    #[inline]
    pub fn set_kind(&mut self, span: Span, kind: Kind) {
        span.kind.store(kind.0, Relaxed);
    }

    #[inline]
    pub fn set_extent(&mut self, span: Span, extent: Extent) {
        span.start.store(extent.start.0, Relaxed);
        span.end.store(extent.end.0, Relaxed);
    }

    #[inline]
    pub fn recycle(&mut self, span: Span) {
        span.state.store(State::Spare as u8, Relaxed);
        self.spare.push_front(span);
        self.spare_count += 1;
    }
}
