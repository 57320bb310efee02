//! Counting bytes, so that storage counts once however many tensors or samples share it.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use smallvec::SmallVec;

/// One tensor storage. No other has its address while it lives, which the sample sees to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Block {
    pub(super) address: u64,
    pub(super) bytes: usize,
}

/// What one sample keeps alive.
#[derive(Debug)]
pub(super) struct Weight {
    /// Bytes that are the sample's alone.
    pub(super) own_bytes: usize,
    /// No two are the same. Room inline for an input and its label.
    blocks: SmallVec<[Block; 2]>,
}

impl Weight {
    pub(super) fn new(own_bytes: usize, mut blocks: SmallVec<[Block; 2]>) -> Self {
        blocks.sort_unstable();
        blocks.dedup();
        Self { own_bytes, blocks }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes_where(|_| true)
    }

    fn bytes_where(&self, counts: impl Fn(&Block) -> bool) -> usize {
        self.blocks
            .iter()
            .filter(|block| counts(block))
            .fold(self.own_bytes, |sum, block| sum.saturating_add(block.bytes))
    }
}

/// What several samples keep alive together: their own bytes, and each block in `sharers` once.
#[derive(Default)]
pub(super) struct Tally {
    bytes: usize,
    /// How many samples hold each block.
    sharers: HashMap<Block, usize>,
}

impl Tally {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// How much adding `weight` would add.
    pub(super) fn growth(&self, weight: &Weight) -> usize {
        weight.bytes_where(|block| !self.sharers.contains_key(block))
    }

    /// The caller has seen that the growth fits.
    pub(super) fn add(&mut self, weight: &Weight) {
        self.bytes += self.growth(weight);
        weight.blocks.iter().for_each(|block| *self.sharers.entry(*block).or_default() += 1);
    }

    pub(super) fn subtract(&mut self, weight: &Weight) {
        for block in &weight.blocks {
            match self.sharers.entry(*block) {
                Entry::Occupied(mut sharers) if *sharers.get() > 1 => *sharers.get_mut() -= 1,
                Entry::Occupied(last) => _ = last.remove(),
                Entry::Vacant(_) => unreachable!("only what was added is subtracted"),
            }
        }
        self.bytes -= self.growth(weight);
    }
}
