//! Spans: the records that describe every page of the heap. They live apart from the pages, so no
//! overrun or use after free can reach them, and free pages need not stay resident for their sake.

use std::cell::Cell;
use std::ops::Deref;
use std::ptr::NonNull;

use super::SpanList;
use super::heat::Moment;
use crate::os::{Extent, Os};

/// Records are mapped this many bytes at a time: fewer system calls against idle addresses.
const CHUNK: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum State {
    /// The record describes nothing.
    Spare = 0,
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
    /// One large block in a mapping of its own.
    Separate,
}

/// A run of whole pages in one state.
///
/// `extent` and `state` change only under the pages' lock, and for a span in use only at its owner's
/// request, so the owner may read them without it. All else belongs to whoever holds the span: the pages'
/// lock if it is free, its pool's lock if it is a slab, and the block's owner otherwise. A slab's `class`
/// and `shard` are set before its first block is handed out, and may be read by any block's owner.
#[repr(C, align(64))]
pub struct Record {
    pub(super) extent: Cell<Extent>,
    pub(super) links: Cell<Option<[Span; 2]>>,
    /// When a span in use was handed out.
    pub(super) written: Cell<Moment>,
    pub(super) state: Cell<State>,
    /// Whether a large block was asked for zeroed.
    pub zeroed: Cell<bool>,
    pub class: Cell<u8>,
    pub shard: Cell<u8>,
    /// The number of bits set in `free_bits`.
    pub free_blocks: Cell<u32>,
    /// One bit for each block of a slab, set if it is free.
    pub free_bits: [Cell<u64>; 8],
    /// Exactly where a large block lies, with the feature `checked`.
    pub block: Cell<Extent>,
}

const _: () = assert!(size_of::<Record>() == 128);

/// A handle to a record. Records are never unmapped, so a stale handle reads some other span or a spare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span(pub(super) NonNull<Record>);

// SAFETY: `Record` says which lock or owner guards each field, and handles cross threads only with them.
unsafe impl Send for Span {}

impl Deref for Span {
    type Target = Record;

    #[inline]
    fn deref(&self) -> &Record {
        // SAFETY: handles come from `Records`, which maps zeroed memory for good; zeros are a valid record.
        unsafe { self.0.as_ref() }
    }
}

impl Record {
    #[inline]
    pub fn extent(&self) -> Extent {
        self.extent.get()
    }

    #[inline]
    pub fn state(&self) -> State {
        self.state.get()
    }

    pub fn len(&self) -> usize {
        self.extent().len()
    }

    pub fn is_free(&self) -> bool {
        matches!(self.state(), State::Warm | State::Cold)
    }
}

/// The supply of records.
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
            let record = NonNull::new(self.fresh.start.as_ptr())?;
            self.fresh.start = self.fresh.start + size_of::<Record>();
            self.recycle(Span(record));
        }
        Some(())
    }

    /// A record that was reserved or recycled.
    pub fn take(&mut self) -> Span {
        let Some(span) = self.spare.pop() else { crate::os::fatal("internal error: no record was reserved") };
        self.spare_count -= 1;
        span
    }

    pub fn recycle(&mut self, span: Span) {
        span.state.set(State::Spare);
        self.spare.push_front(span);
        self.spare_count += 1;
    }
}
