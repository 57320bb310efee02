//! Blocks of every tier, made by one thread and resized or freed by another.

use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::AcqRel;

use fastrand::Rng;

use crate::block::{Block, layout};

/// It has no lock: it stays usable in the child of a `fork`, it orders threads no more than it must, and
/// ThreadSanitizer, which cannot see into std's locks, understands it.
pub struct Shelf([AtomicPtr<Block>; 512]);

impl Shelf {
    pub const fn new() -> Self {
        Self([const { AtomicPtr::new(ptr::null_mut()) }; _])
    }

    /// Makes `count` blocks. Each takes the place of an older one, which is freed, perhaps after resizing.
    pub fn churn(&self, rng: &mut Rng, count: usize, size: fn(&mut Rng) -> usize) {
        for _ in 0..count {
            let layout = layout(size(rng), 1 << if rng.u8(..) < 16 { rng.u32(..15) } else { 3 });
            let block = if rng.bool() { Block::zeroed(layout) } else { Block::try_new(layout).unwrap() };
            let old = self.exchange(rng.usize(..self.0.len()), Box::into_raw(Box::new(block)));
            if let Some(mut old) = old.filter(|_| rng.u8(..) < 48) {
                assert!(old.resize(rng.usize(1..=2 * old.len())));
            }
        }
    }

    pub fn clear(&self) {
        (0..self.0.len()).for_each(|slot| drop(self.exchange(slot, ptr::null_mut())));
    }

    fn exchange(&self, slot: usize, new: *mut Block) -> Option<Box<Block>> {
        let old = self.0[slot].swap(new, AcqRel);
        // SAFETY: slots hold null or a box, and the swap made this one ours alone.
        (!old.is_null()).then(|| unsafe { Box::from_raw(old) })
    }
}

/// Mostly small, and now and then long enough to have its pages moved.
pub fn mixed_size(rng: &mut Rng) -> usize {
    let most = match rng.u8(..) {
        0..2 => 12 << 20,
        2..10 => 512 << 10,
        10..64 => 16 << 10,
        _ => 256,
    };
    rng.usize(1..=most)
}
