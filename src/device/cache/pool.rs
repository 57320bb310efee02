//! A set of free spans that finds the best fit: the smallest, and the lowest on a tie.
//!
//! A bitmap leads to a bin of similar sizes, and each bin is a treap threaded through the spans.
//! Most bins hold a span or two, so most operations touch no other span; a crowded bin costs a
//! logarithm. The choice depends on the set alone and not on its history, which is what lets
//! repeating steps repeat their addresses.

use super::spans::{SpanId, Table};

/// Each power of two has `1 << BIN_BITS` bins. More make trees shallower and pools larger.
const BIN_BITS: u32 = 3;
const BINS: usize = (u64::BITS as usize) << BIN_BITS;

type Tree = Option<SpanId>;

pub struct Pool {
    /// Bit `w` is set if `occupied[w]` is not 0.
    summary: u64,
    /// A bit for each bin that is not empty.
    occupied: [u64; BINS / 64],
    bins: Box<[Tree; BINS]>,
}

#[inline]
fn bin_of(size: usize) -> usize {
    let size = size | 1 << BIN_BITS;
    let log = size.ilog2();
    (log << BIN_BITS) as usize | (size >> (log - BIN_BITS)) & ((1 << BIN_BITS) - 1)
}

impl Pool {
    pub fn new() -> Self {
        Self { summary: 0, occupied: [0; BINS / 64], bins: Box::new([None; BINS]) }
    }

    #[inline]
    pub fn insert(&mut self, table: &mut Table, id: SpanId) {
        let bin = bin_of(table[id].size);
        table[id].children = [None; 2];
        self.bins[bin] = Some(self.bins[bin].map_or(id, |root| insert(table, root, id)));
        self.occupied[bin / 64] |= 1 << (bin % 64);
        self.summary |= 1 << (bin / 64);
    }

    #[inline]
    pub fn remove(&mut self, table: &mut Table, id: SpanId) {
        let bin = bin_of(table[id].size);
        if self.bins[bin] != Some(id) || table[id].children != [None; 2] {
            self.bins[bin] = remove(table, self.bins[bin], id);
            return;
        }
        self.bins[bin] = None;
        self.occupied[bin / 64] &= !(1 << (bin % 64));
        if self.occupied[bin / 64] == 0 {
            self.summary &= !(1 << (bin / 64));
        }
    }

    #[inline]
    pub fn best_fit(&self, table: &Table, size: usize) -> Option<SpanId> {
        self.first_from(table, (size, 0))
    }

    /// The spans of at least `size` bytes, best fit first.
    pub fn fits<'a>(&'a self, table: &'a Table, size: usize) -> impl Iterator<Item = SpanId> + 'a {
        std::iter::successors(self.best_fit(table, size), |&id| {
            self.first_from(table, (table[id].size, table[id].address + 1))
        })
    }

    pub fn largest(&self, table: &Table) -> Option<SpanId> {
        let word = self.summary.checked_ilog2()? as usize;
        let root = self.bins[word * 64 + self.occupied[word].ilog2() as usize];
        std::iter::successors(root, |&id| table[id].children[1]).last()
    }

    #[inline]
    fn first_from(&self, table: &Table, least: (usize, u64)) -> Option<SpanId> {
        let bin = bin_of(least.0);
        first_from(table, self.bins[bin], least)
            .or_else(|| first_from(table, self.bins[self.next_bin(bin)?], least))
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

#[inline]
fn key(table: &Table, id: SpanId) -> (usize, u64) {
    (table[id].size, table[id].address)
}

/// Which child of `parent` leads to `id`.
#[inline]
fn side(table: &Table, parent: SpanId, id: SpanId) -> usize {
    usize::from(key(table, id) > key(table, parent))
}

/// A scrambled id stands in for a treap's random priority.
#[inline]
fn priority(id: SpanId) -> u32 {
    let mixed = (id.index() as u32).wrapping_mul(0x9e37_79b9);
    (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b)
}

#[inline]
fn first_from(table: &Table, mut tree: Tree, least: (usize, u64)) -> Option<SpanId> {
    let mut found = None;
    while let Some(id) = tree {
        let is_below = key(table, id) < least;
        found = if is_below { found } else { tree };
        tree = table[id].children[usize::from(is_below)];
    }
    found
}

/// Adds a leaf, rotates it up to its priority, and returns the new root.
fn insert(table: &mut Table, root: SpanId, id: SpanId) -> SpanId {
    let side = side(table, root, id);
    let child = table[root].children[side].map_or(id, |child| insert(table, child, id));
    if child == id && priority(id) > priority(root) {
        table[root].children[side] = table[id].children[1 - side].replace(root);
        id
    } else {
        table[root].children[side] = Some(child);
        root
    }
}

fn remove(table: &mut Table, tree: Tree, id: SpanId) -> Tree {
    let (mut parent, mut at) = (None, tree);
    while let Some(above) = at.filter(|&at| at != id) {
        let side = side(table, above, id);
        (parent, at) = (Some((above, side)), table[above].children[side]);
    }
    let [low, high] = table[id].children;
    let joined = join(table, low, high);
    let Some((parent, side)) = parent else { return joined };
    table[parent].children[side] = joined;
    tree
}

fn join(table: &mut Table, low: Tree, high: Tree) -> Tree {
    let (Some(left), Some(right)) = (low, high) else { return low.or(high) };
    if priority(left) > priority(right) {
        table[left].children[1] = join(table, table[left].children[1], high);
        low
    } else {
        table[right].children[0] = join(table, low, table[right].children[0]);
        high
    }
}
