//! Chooses every block's offset beforehand, knowing the future, so that reuse finds warm caches.

use crate::script::Step;
use harness::MIB;
use std::collections::{BTreeMap, BTreeSet};

/// A block is short-lived if less than this is written after it and before it is freed: about a last-level
/// cache. Such blocks get a region of their own, which long-lived ones cannot break up.
const SHORT_LIFE_BYTES: usize = 32 * MIB;

pub struct Plan {
    /// By block.
    pub offsets: Vec<usize>,
    /// Where the last block ends.
    pub bytes: usize,
}

impl Plan {
    /// Of every offset: a cache line.
    pub const ALIGN: usize = 64;

    pub fn new(steps: &[Step], sizes: &[usize]) -> Self {
        let mut plan = Self { offsets: vec![0; sizes.len()], bytes: 0 };
        let is_short_lived = short_lived(steps, sizes);
        for short in [true, false] {
            let mut region = Region { end: plan.bytes, ..Region::default() };
            for &step in steps {
                let (Step::Make(id, _) | Step::Free(id)) = step;
                let (id, bytes) = (id as usize, sizes[id as usize].next_multiple_of(Self::ALIGN));
                match step {
                    _ if is_short_lived[id] != short => {}
                    Step::Make(..) => plan.offsets[id] = region.take(bytes),
                    Step::Free(_) => region.release(plan.offsets[id], bytes),
                }
                plan.bytes = plan.bytes.max(region.end);
            }
        }
        plan
    }
}

fn short_lived(steps: &[Step], sizes: &[usize]) -> Vec<bool> {
    let (mut written, mut born) = (0, vec![0; sizes.len()]);
    let mut is_short_lived = vec![false; sizes.len()];
    for &step in steps {
        match step {
            Step::Make(id, _) => {
                written += sizes[id as usize];
                born[id as usize] = written;
            }
            Step::Free(id) => is_short_lived[id as usize] = written - born[id as usize] < SHORT_LIFE_BYTES,
        }
    }
    is_short_lived
}

/// Best fit with coalescing. Everything from `end` on is free.
#[derive(Default)]
struct Region {
    holes: BTreeMap<usize, usize>,
    holes_by_size: BTreeSet<(usize, usize)>,
    end: usize,
}

impl Region {
    fn take(&mut self, bytes: usize) -> usize {
        let Some(&(hole_bytes, offset)) = self.holes_by_size.range((bytes, 0)..).next() else {
            self.end += bytes;
            return self.end - bytes;
        };
        self.remove_hole(offset);
        if hole_bytes > bytes {
            self.release(offset + bytes, hole_bytes - bytes);
        }
        offset
    }

    fn release(&mut self, mut offset: usize, bytes: usize) {
        let end = offset + bytes + self.remove_hole(offset + bytes);
        if let Some((&before, &before_bytes)) = self.holes.range(..offset).next_back()
            && before + before_bytes == offset
        {
            offset -= self.remove_hole(before);
        }
        if end == self.end {
            self.end = offset;
        } else {
            self.holes.insert(offset, end - offset);
            self.holes_by_size.insert((end - offset, offset));
        }
    }

    /// The size of the hole that started at `offset`, or zero.
    fn remove_hole(&mut self, offset: usize) -> usize {
        let bytes = self.holes.remove(&offset).unwrap_or(0);
        self.holes_by_size.remove(&(bytes, offset));
        bytes
    }
}
