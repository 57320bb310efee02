//! Free spans that threads pass to each other without a lock. `loom-tests/` checks this file.
//!
//! When a thread loses its core while it holds the pages' lock, all others soon wait for it. With many more threads
//! than cores, the only cure is to need the lock seldom.

use crate::os::{Addr, PAGE};
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Spans of as many pages as this, and up to `1 << OCTAVES` times as many, are exchanged.
const SHORTEST: usize = 32;
const OCTAVES: usize = 9;

/// Each doubling of length is cut into so many rows.
const STEPS: usize = 8;

/// A request looks in its own row and so many more: hits against spans that are longer than their blocks need.
const REACH: usize = 2;

/// The places in a row: one cache line.
const ROW: usize = 8;

/// A place holds nothing, or a span's first page and its number of pages in one word.
pub struct Exchange<const ROWS: usize = { OCTAVES * STEPS }> {
    pub rows: [[AtomicUsize; ROW]; ROWS],
    /// What the places hold or are about to.
    pub bytes: AtomicUsize,
}

/// The low bits of a place, for the number of pages.
const COUNTS: usize = SHORTEST << OCTAVES;

fn row_of(pages: usize) -> Option<usize> {
    let octave = (pages / SHORTEST).checked_ilog2().filter(|_| pages < COUNTS)? as usize;
    Some(octave * STEPS + (pages * STEPS / (SHORTEST << octave) - STEPS))
}

impl<const ROWS: usize> Exchange<ROWS> {
    /// False if there is no place for it, or the exchange would then hold more than `most` bytes.
    pub fn put(&self, start: Addr, len: usize, most: usize) -> bool {
        let Some(row) = row_of(len / PAGE) else { return false };
        let word = start.0 / PAGE * COUNTS + len / PAGE;
        let fill = |place: &AtomicUsize| {
            place.load(Relaxed) == 0 && place.compare_exchange(0, word, Release, Relaxed).is_ok()
        };
        let is_put = self.bytes.fetch_add(len, Relaxed) + len <= most && self.rows[row].iter().any(fill);
        if !is_put {
            self.bytes.fetch_sub(len, Relaxed);
        }
        is_put
    }

    /// The start of a span that is a little longer than `len`, or as long.
    #[inline]
    pub fn take(&self, len: usize) -> Option<Addr> {
        let row = row_of(len / PAGE).filter(|_| self.bytes.load(Relaxed) > 0)?;
        self.rows[row..].iter().take(1 + REACH).flatten().find_map(|place| self.take_from(place, len))
    }

    pub fn drain(&self) -> impl Iterator<Item = Addr> {
        self.rows.iter().flatten().filter_map(|place| self.take_from(place, PAGE))
    }

    fn take_from(&self, place: &AtomicUsize, least: usize) -> Option<Addr> {
        let word =
            place.fetch_update(Acquire, Relaxed, |word| (word % COUNTS * PAGE >= least).then_some(0)).ok()?;
        self.bytes.fetch_sub(word % COUNTS * PAGE, Relaxed);
        Some(Addr(word / COUNTS * PAGE))
    }
}
