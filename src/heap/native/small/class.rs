//! Size classes.
//!
//! A block's class follows from its `Layout` alone, so freeing looks nothing up. Each doubling of size is
//! cut into equal steps, each a power of two. Hence a size that is a multiple of an alignment lands in a
//! class that is one too, and since slabs start on a page, its blocks are aligned with no more ado.

use std::alloc::Layout;

use crate::heap::native::pages::Vacancies;
use crate::os::PAGE;

/// The largest size that has a class. Above it, rounding would waste more than a thread cache saves.
pub const MAX_SIZE: usize = 128 << 10;

/// Every class is a multiple of this.
const GRAIN: usize = 8;

/// The bytes that a slab aims for: fewer trips to the page heap against memory pinned by one survivor.
const SLAB_BYTES: usize = 64 << 10;

/// The same, for while threads are waiting for each other there.
const LONG_SLAB_BYTES: usize = 512 << 10;

const SLAB_BLOCKS: usize = Vacancies::MOST;

/// Threads also cache large blocks of so many doublings of size, each with a class of spans. Those keep their own
/// lengths, up to the class's size.
const SPAN_CLASSES: usize = 3;

pub const WITH_SPANS: usize = COUNT + SPAN_CLASSES;

const fn next_size(size: usize) -> usize {
    let octave = 1 << size.ilog2();
    size + match size {
        ..32 => GRAIN,
        32..128 => 16,
        // From 256 bytes on, every step is a multiple of 64.
        128..4096 => octave / 4,
        // Tensors come in these sizes, and their rounding shows in the peak.
        _ => octave / 8,
    }
}

pub const COUNT: usize = {
    let (mut size, mut count) = (GRAIN, 1);
    while size < MAX_SIZE {
        (size, count) = (next_size(size), count + 1);
    }
    count
};

#[derive(Clone, Copy)]
struct Geometry {
    size: u32,
    blocks: u32,
    /// 2^32 / size, rounded up: exact for dividing the offset of any block in a slab.
    reciprocal: u32,
}

static GEOMETRY: [Geometry; WITH_SPANS] = {
    let mut table = [Geometry { size: 0, blocks: 0, reciprocal: 0 }; WITH_SPANS];
    let (mut size, mut class) = (GRAIN, 0);
    while class < COUNT {
        // The fewest blocks that fill whole pages.
        let group = PAGE.div_ceil(1 << size.trailing_zeros());
        let wanted = if SLAB_BYTES / size < SLAB_BLOCKS { SLAB_BYTES / size } else { SLAB_BLOCKS };
        let blocks = if wanted < group { group } else { wanted - wanted % group };
        let reciprocal = (1usize << 32).div_ceil(size) as u32;
        table[class] = Geometry { size: size as u32, blocks: blocks as u32, reciprocal };
        (size, class) = (next_size(size), class + 1);
    }
    while class < WITH_SPANS {
        table[class].size = ((MAX_SIZE << (class + 1 - COUNT)) + PAGE) as u32;
        class += 1;
    }
    table
};

/// The class for each grain in which a block can end. One table for all sizes spares the fast paths a branch
/// that mixed sizes would mispredict, and the common sizes still share a few cache lines.
static CLASSES: [Class; MAX_SIZE / GRAIN] = {
    let mut table = [Class(0); MAX_SIZE / GRAIN];
    let (mut grain, mut class) = (0, 0);
    while grain < table.len() {
        if GEOMETRY[class].size as usize <= grain * GRAIN {
            class += 1;
        }
        table[grain] = Class(class as u8);
        grain += 1;
    }
    table
};

/// Always below [`WITH_SPANS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class(u8);

impl Class {
    /// None for a large block, and for an empty one.
    #[inline(always)]
    pub fn of(layout: Layout) -> Option<Self> {
        // The offset of the last byte, once the size is rounded up to the alignment.
        let last = layout.size().wrapping_sub(1) | (layout.align() - 1);
        (last < MAX_SIZE && layout.align() <= PAGE).then(|| CLASSES[last / GRAIN])
    }

    /// The class in which a thread can cache a span of `len` bytes.
    #[inline]
    pub fn of_span(len: usize) -> Option<Self> {
        let octave = (len.checked_sub(PAGE + 1)? / MAX_SIZE).checked_ilog2()? as usize;
        (octave < SPAN_CLASSES).then(|| Self((COUNT + octave) as u8))
    }

    /// How the page map marks its slabs: never as zero.
    pub fn tag(self) -> usize {
        self.index() + 1
    }

    #[inline(always)]
    pub fn from_tag(tag: usize) -> Option<Self> {
        Some(tag.wrapping_sub(1)).filter(|&index| index < COUNT).map(|index| Self(index as u8))
    }

    #[inline]
    pub fn is_span(self) -> bool {
        self.index() >= COUNT
    }

    pub fn with_spans() -> impl Iterator<Item = Self> {
        (0..WITH_SPANS as u8).map(Self)
    }

    /// Those that have slabs.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..COUNT as u8).map(Self)
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        let index = usize::from(self.0);
        // SAFETY: every way to make a class gives an index of `GEOMETRY`.
        unsafe { std::hint::assert_unchecked(index < WITH_SPANS) };
        index
    }

    #[inline]
    pub fn size(self) -> usize {
        GEOMETRY[self.index()].size as usize
    }

    #[inline]
    fn blocks_per_slab(self) -> usize {
        GEOMETRY[self.index()].blocks as usize
    }

    pub fn slab_bytes(self) -> usize {
        self.size() * self.blocks_per_slab()
    }

    pub fn long_slab_bytes(self) -> usize {
        self.slab_bytes() * (LONG_SLAB_BYTES / self.slab_bytes()).min(SLAB_BLOCKS / self.blocks_per_slab())
    }

    /// The number of the block at `offset` in a slab.
    #[inline]
    pub fn block_at(self, offset: usize) -> usize {
        offset.wrapping_mul(GEOMETRY[self.index()].reciprocal as usize) >> 32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn class(size: usize, align: usize) -> Option<Class> {
        Class::of(Layout::from_size_align(size, align).unwrap())
    }

    #[test]
    fn every_size_gets_the_smallest_class_that_holds_and_aligns_it() {
        for align in (0..=12).map(|shift| 1 << shift) {
            for size in 1..=MAX_SIZE {
                let found = class(size, align).unwrap();
                assert!(found.size() >= size && found.size().is_multiple_of(align), "{size} at {align}");
                assert!(size < 256 || found.size().is_multiple_of(64), "{size}");
                assert!(found.0 == 0 || Class(found.0 - 1).size() < size.next_multiple_of(align));
                assert_eq!(class(found.size(), align), Some(found), "surplus length");
                assert!(size % align != 0 || class(size, 1) == Some(found), "sloppy layout");
            }
        }
        assert_eq!([class(MAX_SIZE + 1, 1), class(1, 2 * PAGE), class(0, 1)], [None; 3]);
    }

    #[test]
    fn slabs_are_whole_pages_and_find_their_blocks() {
        for class in Class::all() {
            for len in [class.slab_bytes(), class.long_slab_bytes()] {
                let blocks = len / class.size();
                assert!(
                    len.is_multiple_of(PAGE)
                        && len == blocks * class.size()
                        && (1..=SLAB_BLOCKS).contains(&blocks)
                );
                assert!((0..=blocks).all(|block| class.block_at(block * class.size()) == block));
            }
        }
    }
}
