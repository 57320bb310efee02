//! The part of a slab's record that says which of its blocks are free.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

/// The sums over one pool's slabs. It lies under the pool's lock, so each change to a slab asks for it.
pub struct Tally {
    pub free_blocks: usize,
    /// Of the free blocks' bytes, those that have gone back to the kernel.
    pub purged_bytes: usize,
}

#[derive(Debug)]
pub struct Vacancies {
    /// The slab's class and shard. They are set before its first block is handed out.
    pool: [AtomicU8; 2],
    /// The number of bits that are set.
    count: AtomicU16,
    purged_bytes: AtomicU32,
    bits: [AtomicU64; Self::MOST / 64],
}

impl Vacancies {
    /// The most blocks that a slab can have.
    pub const MOST: usize = 512;

    /// Makes it a slab of the pool, with `blocks` free blocks.
    pub fn open(&self, tally: &mut Tally, pool: [u8; 2], blocks: usize) {
        self.pool.iter().zip(pool).for_each(|(field, value)| field.store(value, Relaxed));
        self.count.store(blocks as u16, Relaxed);
        for (index, word) in self.bits.iter().enumerate() {
            word.store(
                u64::MAX.unbounded_shr(64 - blocks.saturating_sub(index * 64).min(64) as u32),
                Relaxed,
            );
        }
        tally.free_blocks += blocks;
    }

    /// Takes a slab out of its pool's sums.
    pub fn close(&self, tally: &mut Tally) {
        self.set_purged_bytes(tally, 0);
        tally.free_blocks -= self.count();
    }

    #[inline]
    pub fn pool(&self) -> [u8; 2] {
        [self.pool[0].load(Relaxed), self.pool[1].load(Relaxed)]
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.count.load(Relaxed).into()
    }

    #[inline]
    pub fn is_free(&self, block: usize) -> bool {
        self.bits[block / 64].load(Relaxed) >> (block % 64) & 1 != 0
    }

    pub fn purged_bytes(&self) -> usize {
        self.purged_bytes.load(Relaxed) as usize
    }

    #[inline]
    pub fn set_purged_bytes(&self, tally: &mut Tally, bytes: usize) {
        tally.purged_bytes = tally.purged_bytes - self.purged_bytes() + bytes;
        self.purged_bytes.store(bytes as u32, Relaxed);
    }

    /// Frees a block that is taken, and says how many are free now.
    #[inline]
    pub fn put(&self, tally: &mut Tally, block: usize) -> usize {
        let (word, count) = (&self.bits[block / 64], self.count() + 1);
        word.store(word.load(Relaxed) | 1 << (block % 64), Relaxed);
        self.count.store(count as u16, Relaxed);
        tally.free_blocks += 1;
        count
    }

    /// Takes the lowest free block for each of `takers`, while there are any.
    #[inline]
    pub fn take<T>(
        &self,
        tally: &mut Tally,
        takers: &mut impl ExactSizeIterator<Item = T>,
        give: impl Fn(T, usize),
    ) {
        let count = takers.len().min(self.count());
        for (index, word) in self.bits.iter().enumerate() {
            let mut bits = word.load(Relaxed);
            while bits != 0
                && let Some(taker) = takers.next()
            {
                give(taker, index * 64 + bits.trailing_zeros() as usize);
                bits &= bits - 1;
            }
            word.store(bits, Relaxed);
            if takers.len() == 0 {
                break;
            }
        }
        self.count.store((self.count() - count) as u16, Relaxed);
        tally.free_blocks -= count;
        self.set_purged_bytes(tally, 0);
    }
}
