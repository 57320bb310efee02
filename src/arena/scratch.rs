//! Per-step scratch memory.

use super::{Aligned, SIMD_ALIGNMENT};
use crate::poison::{self, poison, unpoison};
use allocator_api2::alloc::{AllocError, Allocator, Layout};
use bumpalo::Bump;
use std::ptr::NonNull;

/// The forbidden bytes after each block. They at most double its room.
const RED_ZONE: usize = if poison::IS_SEEN { SIMD_ALIGNMENT } else { 0 };

/// A bump arena for what lives one step: 64-byte aligned, and emptied all at once.
///
/// `&Scratch` is the allocator. After the first [`reset`](Self::reset), steps that are no larger make no
/// allocation. AddressSanitizer reports an overrun of a block, and a use after a reset.
///
/// ```
/// use tensorheap::allocator_api2::vec::Vec;
/// use tensorheap::arena::Scratch;
///
/// let mut scratch = Scratch::new();
/// for step in 0..3 {
///     let mut logits = Vec::new_in(&scratch);
///     logits.resize(1000, step as f32);
///     drop(logits);
///     scratch.reset();
/// }
/// ```
///
/// An arena belongs to one thread at a time, and so does what lives in it:
///
/// ```compile_fail,E0277
/// # use tensorheap::{arena::Scratch, tensor::Tensor};
/// let scratch = Scratch::new();
/// let logits = Tensor::<f32, _>::zeros_in(&[4], &scratch);
/// std::thread::scope(|scope| _ = scope.spawn(move || drop(logits)));
/// ```
#[derive(Debug, Default)]
pub struct Scratch(Bump);

/// A scratch arena's figures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScratchStats {
    /// Taken from the global allocator, in use or not.
    pub capacity_bytes: usize,
    /// What can still be handed out before the arena grows.
    pub free_bytes: usize,
}

impl Scratch {
    /// An empty arena, which grows as needed.
    pub fn new() -> Self {
        Self::default()
    }

    /// An arena with room for `bytes` from the start.
    ///
    /// # Panics
    /// Where [`Self::try_with_capacity`] fails.
    pub fn with_capacity(bytes: usize) -> Self {
        Self::try_with_capacity(bytes).unwrap_or_else(|error| panic!("{error}"))
    }

    /// An arena with room for `bytes` from the start.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory).
    pub fn try_with_capacity(bytes: usize) -> crate::Result<Self> {
        let report = crate::OutOfMemory { requested: bytes, ..Default::default() };
        let room = if poison::IS_SEEN { bytes.saturating_mul(2) } else { bytes };
        Bump::try_with_capacity(room).map(Self).map_err(|_| report.into())
    }

    /// Makes all of the arena free again, in constant time unless the step made it grow.
    ///
    /// ```
    /// # use tensorheap::{allocator_api2::boxed::Box, arena::Scratch};
    /// let mut scratch = Scratch::new();
    /// Box::leak(Box::new_in([0u8; 1000], &scratch));
    /// scratch.reset();
    /// assert!(scratch.stats().free_bytes >= 1000);
    /// ```
    ///
    /// Nothing can outlive a reset:
    ///
    /// ```compile_fail,E0502
    /// # use tensorheap::{arena::Scratch, tensor::Tensor};
    /// let mut scratch = Scratch::new();
    /// let logits = Tensor::<f32, _>::zeros_in(&[4], &scratch);
    /// scratch.reset();
    /// drop(logits);
    /// ```
    pub fn reset(&mut self) {
        let needed = self.0.allocated_bytes();
        self.mark_chunks(unpoison);
        self.0.reset();
        // bumpalo keeps only its last chunk. One chunk as large as all of them holds the whole step.
        if self.0.allocated_bytes() < needed {
            self.0 = Bump::new();
            self.0 = Bump::try_with_capacity(needed).unwrap_or_default();
        }
        self.mark_chunks(poison);
    }

    /// The figures now.
    pub fn stats(&self) -> ScratchStats {
        ScratchStats { capacity_bytes: self.0.allocated_bytes(), free_bytes: self.0.chunk_capacity() }
    }

    /// The start and length of the room that is left in the current chunk.
    #[inline]
    fn vacancy(&self) -> (*const u8, usize) {
        // SAFETY: nothing is allocated meanwhile, and the chunk is not read.
        let used = unsafe { self.0.iter_allocated_chunks_raw() }.next();
        let len = self.0.chunk_capacity();
        // bumpalo fills a chunk downwards.
        used.map_or((std::ptr::null(), 0), |(used, _)| (used.wrapping_sub(len), len))
    }

    /// Poisons or unpoisons all that may be poisoned. A chunk must go back to its allocator clean.
    #[inline]
    fn mark_chunks(&self, mark: fn(*const u8, usize)) {
        if poison::IS_SEEN {
            let (start, len) = self.vacancy();
            mark(start, len);
            // SAFETY: as in `vacancy`.
            unsafe { self.0.iter_allocated_chunks_raw() }.for_each(|(start, len)| mark(start, len));
        }
    }

    /// Has `take` get a block from bumpalo, with a red zone if there is anyone to see it.
    #[inline]
    fn hand_out(&self, layout: Layout, take: impl FnOnce(Aligned<&Bump>, Layout) -> Allocated) -> Allocated {
        if !poison::IS_SEEN {
            return take(Aligned::new(&self.0), layout);
        }
        let ((start, len), capacity) = (self.vacancy(), self.0.allocated_bytes());
        let block = take(Aligned::new(&self.0), with_red_zone(layout)?)?.cast::<u8>();
        if self.0.allocated_bytes() != capacity {
            // `mark_chunks` will not find it again.
            unpoison(start, len);
        }
        poison(block.as_ptr(), with_red_zone(layout)?.size());
        unpoison(block.as_ptr(), layout.size());
        Ok(NonNull::slice_from_raw_parts(block, layout.size()))
    }

    /// Has `resize` replace a block, given the old and new layouts as bumpalo knows them.
    #[inline]
    fn replace(
        &self,
        block: NonNull<u8>,
        [old, new]: [Layout; 2],
        resize: impl FnOnce(Aligned<&Bump>, Layout, Layout) -> Allocated,
    ) -> Allocated {
        let (start, whole) = (block.as_ptr(), with_red_zone(old)?);
        let resized = self.hand_out(new, |bump, new| {
            // bumpalo copies the red zone too, perhaps into the top of the vacancy.
            let (vacancy, len) = self.vacancy();
            // It rounds both the size and the address.
            let padding = new.align().max(old.align()).max(SIMD_ALIGNMENT).saturating_mul(2);
            let reach = len.min(new.size().saturating_add(padding));
            let touched = [(start.cast_const(), whole.size()), (vacancy.wrapping_add(len - reach), reach)];
            touched.iter().for_each(|&(start, len)| unpoison(start, len));
            let resized = resize(bump, whole, new);
            touched.iter().for_each(|&(start, len)| poison(start, len));
            resized
        });
        resized.inspect_err(|_| unpoison(start, old.size()))
    }
}

type Allocated = Result<NonNull<[u8]>, AllocError>;

#[inline]
fn with_red_zone(layout: Layout) -> Result<Layout, AllocError> {
    if RED_ZONE == 0 || layout.size() == 0 {
        return Ok(layout);
    }
    Layout::from_size_align(layout.size() + RED_ZONE, layout.align()).map_err(|_| AllocError)
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.mark_chunks(unpoison);
    }
}

// SAFETY: forwards to bumpalo, whose blocks last until a reset, which this borrow rules out. Every layout gets its red
// zone in the same way, and a block that has one has no surplus.
unsafe impl Allocator for &Scratch {
    #[inline]
    fn allocate(&self, layout: Layout) -> Allocated {
        self.hand_out(layout, |bump, layout| bump.allocate(layout))
    }

    #[inline]
    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        poison(block.as_ptr(), layout.size());
        // SAFETY: the caller's contract; there was room for the red zone when the block was made.
        unsafe { Aligned::new(&self.0).deallocate(block, with_red_zone(layout).unwrap_unchecked()) }
    }

    #[inline]
    unsafe fn grow(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Allocated {
        // SAFETY: the caller's contract.
        self.replace(block, [old, new], |bump, old, new| unsafe { bump.grow(block, old, new) })
    }

    #[inline]
    unsafe fn shrink(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Allocated {
        // SAFETY: the caller's contract.
        self.replace(block, [old, new], |bump, old, new| unsafe { bump.shrink(block, old, new) })
    }
}
