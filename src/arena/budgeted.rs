//! The adaptor that puts a memory under a budget.

use super::ledger::ALL_LEVELS;
use super::{Budget, inquiry};
use allocator_api2::alloc::{AllocError, Allocator, Layout};
use std::ptr::NonNull;

/// An allocator, or a device's memory, whose blocks are charged to a [`Budget`].
///
/// It counts the bytes asked for, and returns exactly that length.
///
/// ```
/// use tensorheap::TensorHeap;
/// use tensorheap::allocator_api2::vec::Vec;
/// use tensorheap::arena::{Budget, Budgeted};
///
/// let mut bytes = Vec::<u8, _>::new_in(Budgeted::new(TensorHeap, Budget::new(1000)));
/// assert!(bytes.try_reserve_exact(1000).is_ok());
/// assert!(bytes.try_reserve_exact(1001).is_err());
/// ```
#[derive(Clone, Debug)]
pub struct Budgeted<M> {
    inner: M,
    budget: Budget,
}

impl<M> Budgeted<M> {
    /// Puts `inner` under `budget`.
    ///
    /// ```
    /// # use tensorheap::{TensorHeap, allocator_api2::boxed::Box, arena::{Budget, Budgeted}};
    /// assert!(Box::try_new_in(0u64, Budgeted::new(TensorHeap, Budget::new(7))).is_err());
    /// ```
    pub fn new(inner: M, budget: Budget) -> Self {
        Self { inner, budget }
    }

    /// The budget.
    ///
    /// ```
    /// # use tensorheap::{TensorHeap, arena::{Budget, Budgeted}};
    /// assert_eq!(Budgeted::new(TensorHeap, Budget::new(7)).budget().free_bytes(), 7);
    /// ```
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// The memory underneath.
    ///
    /// ```
    /// # use tensorheap::{TensorHeap, arena::{Budget, Budgeted}};
    /// let _: &TensorHeap = Budgeted::new(TensorHeap, Budget::new(7)).inner();
    /// ```
    pub fn inner(&self) -> &M {
        &self.inner
    }

    /// Charges `added` bytes for a block of `size`, and keeps the charge only if `allocate` succeeds.
    #[inline]
    fn charged(
        &self,
        added: usize,
        size: usize,
        allocate: impl FnOnce() -> Result<NonNull<[u8]>, AllocError>,
    ) -> Result<NonNull<[u8]>, AllocError> {
        struct Refund<'a>(&'a Budget, usize);
        impl Drop for Refund<'_> {
            fn drop(&mut self) {
                self.0.release(self.1, ALL_LEVELS);
            }
        }

        if !inquiry::answer(&self.budget) {
            return Err(AllocError);
        }
        self.budget.acquire(added, ALL_LEVELS).map_err(|_| AllocError)?;
        let refund = Refund(&self.budget, added);
        let block = allocate()?;
        std::mem::forget(refund);
        Ok(exactly(block, size))
    }
}

/// Hides surplus length, or the block could be freed with a larger size than was charged.
fn exactly(block: NonNull<[u8]>, size: usize) -> NonNull<[u8]> {
    NonNull::slice_from_raw_parts(block.cast(), size)
}

// SAFETY: every block is the inner allocator's, with the same layout and a length no greater.
unsafe impl<A: Allocator> Allocator for Budgeted<A> {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        self.charged(layout.size(), layout.size(), || self.inner.allocate(layout))
    }

    #[inline]
    fn allocate_zeroed(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        self.charged(layout.size(), layout.size(), || self.inner.allocate_zeroed(layout))
    }

    #[inline]
    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { self.inner.deallocate(block, layout) };
        self.budget.release(layout.size(), ALL_LEVELS);
    }

    unsafe fn grow(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Result<NonNull<[u8]>, AllocError> {
        if self.budget.is_too_small_for(new.size()) {
            return Err(AllocError);
        }
        // SAFETY: the caller's contract.
        self.charged(new.size() - old.size(), new.size(), || unsafe { self.inner.grow(block, old, new) })
    }

    unsafe fn grow_zeroed(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // The inner allocator's own may keep the content of surplus length, which the caller never saw.
        // SAFETY: the caller's contract, and the grown block is as long as the new layout.
        unsafe {
            let grown = self.grow(block, old, new)?;
            grown.cast::<u8>().add(old.size()).write_bytes(0, new.size() - old.size());
            Ok(grown)
        }
    }

    unsafe fn shrink(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the caller's contract.
        let block = unsafe { self.inner.shrink(block, old, new) }?;
        self.budget.release(old.size() - new.size(), ALL_LEVELS);
        Ok(exactly(block, new.size()))
    }
}
