//! The adaptor that raises an allocator's alignment.

use allocator_api2::alloc::{AllocError, Allocator, Layout};
use std::ptr::NonNull;

/// A cache line, and the widest vector register: no vector load from such an address is split.
pub const SIMD_ALIGNMENT: usize = 64;

/// An allocator whose every block is aligned to at least `ALIGN` bytes, however it grows or shrinks.
///
/// ```
/// use tensorheap::allocator_api2::{alloc::Global, vec::Vec};
/// use tensorheap::arena::Aligned;
///
/// let mut bytes = Vec::new_in(Aligned::new(Global));
/// for byte in 0..=255u8 {
///     bytes.push(byte);
///     assert_eq!(bytes.as_ptr().addr() % 64, 0);
/// }
/// ```
#[doc(alias = "SimdAllocator")]
#[derive(Clone, Copy, Debug, Default)]
pub struct Aligned<A, const ALIGN: usize = SIMD_ALIGNMENT>(A);

impl<A> Aligned<A> {
    /// Raises the alignment of `inner` to [`SIMD_ALIGNMENT`].
    pub const fn new(inner: A) -> Self {
        Self(inner)
    }

    /// Raises the alignment of `inner` to `ALIGN`. Anything but a power of two does not compile.
    ///
    /// ```
    /// # use tensorheap::{TensorHeap, allocator_api2::boxed::Box, arena::Aligned};
    /// let byte = Box::new_in(1u8, Aligned::to::<4096>(TensorHeap));
    /// assert_eq!((&raw const *byte).addr() % 4096, 0);
    /// ```
    pub const fn to<const ALIGN: usize>(inner: A) -> Aligned<A, ALIGN> {
        Aligned(inner)
    }
}

impl<A, const ALIGN: usize> Aligned<A, ALIGN> {
    /// The allocator underneath.
    pub const fn inner(&self) -> &A {
        &self.0
    }

    #[inline]
    fn raise(layout: Layout) -> Result<Layout, AllocError> {
        const { assert!(ALIGN.is_power_of_two(), "an alignment is a power of two") };
        layout.align_to(ALIGN).map_err(|_| AllocError)
    }
}

// SAFETY: every call goes to the inner allocator with its layouts raised in the same way, so a layout
// that fits a block here fits it there. `grow_zeroed` is not forwarded: it may keep the content of surplus
// length, which `shrink` hides.
unsafe impl<A: Allocator, const ALIGN: usize> Allocator for Aligned<A, ALIGN> {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        self.0.allocate(Self::raise(layout)?)
    }

    #[inline]
    fn allocate_zeroed(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        self.0.allocate_zeroed(Self::raise(layout)?)
    }

    #[inline]
    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the block exists with this size at the raised alignment, so that is a valid layout; the
        // rest is the caller's contract.
        unsafe {
            let raised = Layout::from_size_align_unchecked(layout.size(), layout.align().max(ALIGN));
            self.0.deallocate(block, raised);
        }
    }

    #[inline]
    unsafe fn grow(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the caller's contract.
        unsafe { self.0.grow(block, Self::raise(old)?, Self::raise(new)?) }
    }

    #[inline]
    unsafe fn shrink(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        let (old, new) = (Self::raise(old)?, Self::raise(new)?);
        if old == new {
            // This is how a tensor's storage becomes a `Vec` with no copy.
            return Ok(NonNull::slice_from_raw_parts(block, new.size()));
        }
        // SAFETY: the caller's contract.
        unsafe { self.0.shrink(block, old, new) }
    }
}
