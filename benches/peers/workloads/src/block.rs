//! The least that a program does with a block, and the sizes that it asks for.

use fastrand::Rng;
use std::alloc::{self, Layout};
use std::hint::black_box;
use std::ops::RangeInclusive;
use std::ptr::NonNull;

/// A block from the global allocator whose first word and last byte have been written.
pub struct Block {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: a block owns its memory.
unsafe impl Send for Block {}

impl Block {
    #[inline]
    pub fn new(bytes: usize, tag: u64) -> Self {
        Self::aligned(bytes, align_of::<u64>(), tag)
    }

    #[inline]
    pub fn aligned(bytes: usize, align: usize, tag: u64) -> Self {
        Self::watched(bytes, align, tag, || ())
    }

    /// Calls `allocated` after the allocator has returned and before the block is first touched.
    #[inline]
    pub fn watched(bytes: usize, align: usize, tag: u64, allocated: impl FnOnce()) -> Self {
        assert!(bytes >= size_of::<u64>());
        let layout = Layout::from_size_align(bytes, align).expect("a workload's layouts are valid");
        // SAFETY: the size is not zero.
        let start = unsafe { alloc::alloc(layout) };
        // The compiler may remove an allocation whose address never escapes.
        let start = NonNull::new(black_box(start)).unwrap_or_else(|| alloc::handle_alloc_error(layout));
        allocated();
        // SAFETY: both writes are inside the block.
        unsafe {
            start.add(bytes - 1).write(1);
            start.cast().write_unaligned(tag);
        }
        Self { start, layout }
    }

    #[inline]
    pub fn tag(&self) -> u64 {
        // SAFETY: written when the block was made.
        unsafe { self.start.cast().read_unaligned() }
    }

    /// Reads the tag back, and frees the block.
    #[inline]
    pub fn free(self) -> u64 {
        self.tag()
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: allocated with this layout, and freed only here.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) }
    }
}

/// An empty vector with a byte written in each page of its capacity.
pub fn touched(bytes: usize) -> Vec<u8> {
    let mut block = Vec::with_capacity(bytes);
    block.spare_capacity_mut().iter_mut().step_by(4096).for_each(|byte| _ = byte.write(1));
    black_box(block)
}

/// The results of so many threads, each of which is told its number.
pub fn side_by_side<T: Send>(threads: usize, life: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let life = &life;
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..threads).map(|number| scope.spawn(move || life(number))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// A multiple of 8 in `range`, whose ends are powers of two, with every doubling of size equally likely.
/// Integers alone, as `powf` would load libm and add to the start-up figure.
pub fn log_uniform(rng: &mut Rng, range: RangeInclusive<usize>) -> usize {
    let low = 1 << rng.u32(range.start().ilog2()..range.end().ilog2());
    8 * rng.usize(low / 8..=low / 4)
}

/// Sizes drawn beforehand, so that a timed loop spends its time in the allocator.
pub struct Sizes(Box<[u32; Self::COUNT]>);

impl Sizes {
    /// Many more than a batch holds, few enough to leave most of the first-level cache free.
    const COUNT: usize = 4096;

    pub fn new(range: RangeInclusive<usize>) -> Self {
        let mut rng = Rng::with_seed(1);
        Self(Box::new(std::array::from_fn(|_| log_uniform(&mut rng, range.clone()) as u32)))
    }

    /// From 16 to 1,024 bytes.
    pub fn small() -> Self {
        Self::new(16..=1024)
    }

    #[inline]
    pub fn nth(&self, index: u64) -> usize {
        self.0[index as usize % Self::COUNT] as usize
    }
}
