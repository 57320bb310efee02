//! Per-step scratch memory.

use super::Aligned;
use allocator_api2::alloc::{AllocError, Allocator, Layout};
use bumpalo::Bump;
use std::ptr::NonNull;

/// A bump arena for what lives one step: 64-byte aligned, and emptied all at once.
///
/// `&Scratch` is the allocator. After the first [`reset`](Self::reset), steps that are no larger make no
/// allocation.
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
///
/// ```
/// assert_eq!(tensorheap::arena::Scratch::new().stats().capacity_bytes, 0);
/// ```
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
    ///
    /// ```
    /// let scratch = tensorheap::arena::Scratch::new();
    /// assert_eq!(*tensorheap::allocator_api2::boxed::Box::new_in(7, &scratch), 7);
    /// ```
    pub fn new() -> Self {
        Self::default()
    }

    /// An arena with room for `bytes` from the start.
    ///
    /// # Panics
    /// Where [`Self::try_with_capacity`] fails.
    ///
    /// ```
    /// assert!(tensorheap::arena::Scratch::with_capacity(4096).stats().free_bytes >= 4096);
    /// ```
    pub fn with_capacity(bytes: usize) -> Self {
        Self::try_with_capacity(bytes).unwrap_or_else(|error| panic!("{error}"))
    }

    /// An arena with room for `bytes` from the start.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory).
    ///
    /// ```
    /// assert!(tensorheap::arena::Scratch::try_with_capacity(4096)?.stats().free_bytes >= 4096);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn try_with_capacity(bytes: usize) -> crate::Result<Self> {
        let report = crate::OutOfMemory { requested: bytes, ..Default::default() };
        Bump::try_with_capacity(bytes).map(Self).map_err(|_| report.into())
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
        self.0.reset();
        // bumpalo keeps only its last chunk. One chunk as large as all of them holds the whole step.
        if self.0.allocated_bytes() < needed {
            self.0 = Bump::new();
            self.0 = Bump::try_with_capacity(needed).unwrap_or_default();
        }
    }

    /// The figures now.
    ///
    /// ```
    /// let scratch = tensorheap::arena::Scratch::new();
    /// let _block = tensorheap::allocator_api2::boxed::Box::new_in([0u8; 100], &scratch);
    /// assert!(scratch.stats().capacity_bytes - scratch.stats().free_bytes >= 100);
    /// ```
    pub fn stats(&self) -> ScratchStats {
        ScratchStats { capacity_bytes: self.0.allocated_bytes(), free_bytes: self.0.chunk_capacity() }
    }

    #[inline]
    fn aligned(&self) -> Aligned<&Bump> {
        Aligned::new(&self.0)
    }
}

// SAFETY: forwards to bumpalo, whose blocks last until a reset, which this borrow rules out.
unsafe impl Allocator for &Scratch {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        self.aligned().allocate(layout)
    }

    #[inline]
    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { self.aligned().deallocate(block, layout) }
    }

    #[inline]
    unsafe fn grow(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the caller's contract.
        unsafe { self.aligned().grow(block, old, new) }
    }

    #[inline]
    unsafe fn shrink(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the caller's contract.
        unsafe { self.aligned().shrink(block, old, new) }
    }
}
