//! The blocks that a [`Budgeted`](super::Budgeted) did not charge in full, because one above it had.
//!
//! A cache between the two frees such a block at any time, on behalf of any caller or none. So only a record can tell what
//! to release.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::Budget;
use crate::sync::Lock;
use crate::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A block's address and size, and the type of the allocator that it came from, which tells stacked adaptors apart.
pub(super) type Key = (usize, usize, &'static str);

/// For each block, the innermost budget that it was not charged to. Nor was it to those around that one.
#[derive(Default)]
pub(super) struct Waivers {
    /// Spares the lock where no adaptors are stacked. Whoever frees a block has seen it allocated, so it may be relaxed.
    len: AtomicUsize,
    blocks: Lock<BTreeMap<Key, SmallVec<[Budget; 1]>>>,
}

impl Waivers {
    pub(super) fn put(&self, key: Key, waived: Budget) {
        let mut blocks = self.blocks.lock();
        blocks.entry(key).or_default().push(waived);
        self.len.store(blocks.len(), Relaxed);
    }

    #[inline]
    pub(super) fn take(&self, key: Key) -> Option<Budget> {
        let mut blocks = (self.len.load(Relaxed) > 0).then(|| self.blocks.lock())?;
        let waived = blocks.get_mut(&key)?.pop();
        if blocks[&key].is_empty() {
            blocks.remove(&key);
            self.len.store(blocks.len(), Relaxed);
        }
        waived
    }
}
