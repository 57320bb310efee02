//! Free spans, indexed by length.

use std::iter::successors;

use super::{Span, SpanList};
use crate::os::{ADDRESS_LIMIT, PAGE};

/// Each doubling of length is cut into `1 << PRECISION` bins.
const PRECISION: u32 = 4;
const BINS: usize = bin_of(ADDRESS_LIMIT) + 1;
const WORDS: usize = BINS.div_ceil(64);

/// How many spans of a bin are compared: a closer fit against time under the lock.
const CANDIDATES_PER_BIN: usize = 8;

const fn bin_of(len: usize) -> usize {
    let pages = len / PAGE;
    let shift = (pages | 1 << PRECISION).ilog2() - PRECISION;
    ((shift as usize) << PRECISION) + (pages >> shift)
}

/// Bins of spans, the last freed first, and a bit for each bin that holds any.
pub struct FreeSet {
    bins: [SpanList; BINS],
    occupied: [u64; WORDS],
    bytes: usize,
}

impl FreeSet {
    pub const fn new() -> Self {
        Self { bins: [const { SpanList::new() }; BINS], occupied: [0; WORDS], bytes: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn insert(&mut self, span: Span) {
        let bin = bin_of(span.len());
        self.bins[bin].push_front(span);
        self.occupied[bin / 64] |= 1 << (bin % 64);
        self.bytes += span.len();
    }

    pub fn remove(&mut self, span: Span) {
        let bin = bin_of(span.len());
        self.bins[bin].remove(span);
        if self.bins[bin].first().is_none() {
            self.occupied[bin / 64] &= !(1 << (bin % 64));
        }
        self.bytes -= span.len();
    }

    /// Nearly the shortest span that `fits`, which none under `len` bytes does.
    pub fn best_fit(&self, len: usize, fits: impl Fn(Span) -> bool) -> Option<Span> {
        self.bins_from(len).find_map(|bin| {
            let candidates = bin.iter().take(CANDIDATES_PER_BIN);
            candidates.filter(|&span| fits(span)).min_by_key(|span| span.len())
        })
    }

    /// All spans, from the bin of those of `len` bytes up.
    pub fn shortest_first(&self, len: usize) -> impl Iterator<Item = Span> {
        self.bins_from(len).flat_map(SpanList::iter)
    }

    /// All spans, from the bin of the longest down.
    pub fn longest_first(&self) -> impl Iterator<Item = Span> {
        successors(self.occupied_below(BINS), |&bin| self.occupied_below(bin))
            .flat_map(|bin| self.bins[bin].iter())
    }

    fn bins_from(&self, len: usize) -> impl Iterator<Item = &SpanList> {
        successors(self.occupied_from(bin_of(len)), |bin| self.occupied_from(bin + 1))
            .map(|bin| &self.bins[bin])
    }

    fn occupied_from(&self, bin: usize) -> Option<usize> {
        let mut word = bin / 64;
        let mut bits = self.occupied.get(word)? & (u64::MAX << (bin % 64));
        while bits == 0 {
            word += 1;
            bits = *self.occupied.get(word)?;
        }
        Some(word * 64 + bits.trailing_zeros() as usize)
    }

    fn occupied_below(&self, bin: usize) -> Option<usize> {
        let mut word = bin / 64;
        let mut bits = self.occupied[word] & !(u64::MAX << (bin % 64));
        while bits == 0 {
            word = word.checked_sub(1)?;
            bits = self.occupied[word];
        }
        Some(word * 64 + bits.ilog2() as usize)
    }
}
