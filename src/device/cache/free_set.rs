//! A set of free spans that finds the best fit: the smallest, and the lowest on a tie.
//!
//! A bitmap leads to a bin of similar sizes. A bin keeps its newest span beside a tree of the others,
//! and the newest is usually the next to leave, so most operations change no tree. The choice depends
//! on the set alone and not on its history, which is what lets repeating steps repeat their addresses.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

/// Sizes are rounded up to this, as in PyTorch. Less would break the alignment that kernels assume.
pub const GRAIN: usize = 512;
/// Each power of two has `1 << BIN_BITS` bins. More make trees shallower and sets larger.
const BIN_BITS: u32 = 5;
const MAX_BINS: usize = (u64::BITS as usize) << BIN_BITS;

/// A span's place in the table of spans, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SpanId(pub NonZeroU32);

/// A span's size and address, as one number that sorts by size first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(u128);

impl Key {
    #[inline]
    pub fn new(size: usize, address: u64) -> Self {
        Self((size as u128) << u64::BITS | u128::from(address))
    }

    #[inline]
    fn bin(self) -> usize {
        let grains = (self.0 >> u64::BITS) as usize / GRAIN;
        let shift = (grains | 1 << BIN_BITS).ilog2() - BIN_BITS;
        ((shift as usize) << BIN_BITS) + (grains >> shift)
    }
}

type Entry = (Key, SpanId);

#[derive(Default)]
struct Bin {
    newest: Option<Entry>,
    others: BTreeMap<Key, SpanId>,
}

impl Bin {
    #[inline]
    fn first_from(&self, least: Key) -> Option<Entry> {
        let newest = self.newest.filter(|&(key, _)| key >= least);
        if self.others.is_empty() {
            return newest;
        }
        // The first needs no search, and in a bin of one size it always fits.
        let first = self.others.first_key_value().filter(|&(&key, _)| key >= least);
        match first.or_else(|| self.others.range(least..).next()) {
            Some((&key, &id)) if newest.is_none_or(|(newest, _)| key < newest) => Some((key, id)),
            _ => newest,
        }
    }

    fn descending(&self) -> impl Iterator<Item = Entry> {
        let mut newest = self.newest;
        let mut others = self.others.iter().rev().map(|(&key, &id)| (key, id)).peekable();
        std::iter::from_fn(move || others.next_if(|&other| Some(other) > newest).or_else(|| newest.take()))
    }
}

#[derive(Default)]
pub struct FreeSet {
    /// Bit `w` is set if `occupied[w]` is not 0.
    summary: u64,
    /// A bit for each bin that is not empty.
    occupied: [u64; MAX_BINS / 64],
    /// Up to the largest size so far.
    bins: Vec<Bin>,
}

impl FreeSet {
    #[inline]
    pub fn insert(&mut self, key: Key, id: SpanId) {
        let index = key.bin();
        if index >= self.bins.len() {
            self.bins.resize_with(index + 1, Bin::default);
        }
        let bin = &mut self.bins[index];
        if let Some((key, id)) = bin.newest.replace((key, id)) {
            bin.others.insert(key, id);
        }
        self.occupied[index / 64] |= 1 << (index % 64);
        self.summary |= 1 << (index / 64);
    }

    #[inline]
    pub fn remove(&mut self, key: Key) {
        let index = key.bin();
        let bin = &mut self.bins[index];
        if bin.newest.take_if(|(newest, _)| *newest == key).is_none() {
            bin.others.remove(&key);
        }
        if bin.newest.is_none() && bin.others.is_empty() {
            self.occupied[index / 64] &= !(1 << (index % 64));
            if self.occupied[index / 64] == 0 {
                self.summary &= !(1 << (index / 64));
            }
        }
    }

    #[inline]
    pub fn best_fit(&self, size: usize) -> Option<SpanId> {
        self.first_from(Key::new(size, 0)).map(|(_, id)| id)
    }

    /// The spans of at least `size` bytes, best fit first.
    pub fn fits(&self, size: usize) -> impl Iterator<Item = SpanId> {
        let mut least = Key::new(size, 0);
        std::iter::from_fn(move || {
            let (Key(key), id) = self.first_from(least)?;
            least = Key(key + 1);
            Some(id)
        })
    }

    /// The spans of at least `size` bytes, largest first.
    pub fn largest(&self, size: usize) -> impl Iterator<Item = SpanId> {
        let descending = |bits: u64| {
            let next = move |&bit: &u32| (bits & !(u64::MAX << bit)).checked_ilog2();
            std::iter::successors(bits.checked_ilog2(), next).map(|bit| bit as usize)
        };
        let bins_of = move |word: usize| descending(self.occupied[word]).map(move |bit| word * 64 + bit);
        let entries = descending(self.summary).flat_map(bins_of).flat_map(|bin| self.bins[bin].descending());
        entries.take_while(move |&(key, _)| key >= Key::new(size, 0)).map(|(_, id)| id)
    }

    #[inline]
    fn first_from(&self, least: Key) -> Option<Entry> {
        let index = least.bin();
        self.bins.get(index)?.first_from(least).or_else(|| self.bins[self.next_bin(index)?].first_from(least))
    }

    /// The first bin after `bin` that is not empty.
    #[inline]
    fn next_bin(&self, bin: usize) -> Option<usize> {
        let first_after = |bits: u64, bit: usize| {
            let later = bits & (!1 << bit);
            (later != 0).then(|| later.trailing_zeros() as usize)
        };
        if let Some(bit) = first_after(self.occupied[bin / 64], bin % 64) {
            return Some(bin / 64 * 64 + bit);
        }
        let word = first_after(self.summary, bin / 64)?;
        Some(word * 64 + self.occupied[word].trailing_zeros() as usize)
    }
}
