//! The adaptor that puts a memory under a budget.

use std::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator, Layout};

use super::Budget;
use super::budget::{Change, Manner};
use super::inquiry::{Caller, on_behalf_of, with_callers};
use crate::Result;

/// An allocator, or a device's memory, whose blocks are charged to a [`Budget`].
///
/// It counts the bytes asked for, and returns exactly that length. Where one stands on another, a budget that both are
/// within counts the block once, provided that the allocators between them keep no blocks of their own.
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
    pub fn new(inner: M, budget: Budget) -> Self {
        Self { inner, budget }
    }

    /// The budget.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// The memory underneath.
    pub fn inner(&self) -> &M {
        &self.inner
    }

    /// Has `resize` take a block from `old` bytes to `new`, where none means no block. Growth is charged before, and
    /// shrinking released after; if it fails, the budget is as it was. The outer error is the budget's refusal.
    #[inline]
    pub(crate) fn resize<T, E>(
        &self,
        [old, new]: [usize; 2],
        resize: impl FnOnce() -> Result<T, E>,
    ) -> Result<Result<T, E>> {
        with_callers(|callers| {
            let owed = |budget: &Budget, size: usize| {
                size - callers.clone().map(|caller| caller.paid(budget, size, old == 0)).max().unwrap_or(0)
            };
            let release =
                |from, to| self.budget.release(|budget| owed(budget, from).saturating_sub(owed(budget, to)));
            let mut refund = None;
            if new > old {
                let change = |budget: &Budget| Change { added: owed(budget, new), freed: owed(budget, old) };
                let charged =
                    self.budget.obtain(new - old, || self.budget.take(Manner::Needed, change, || ()));
                charged.inspect_err(|error| callers.clone().for_each(|caller| caller.explain(error)))?;
                refund = Some(OnDrop(|| release(new, old)));
            }
            Ok(on_behalf_of(Caller::Adaptor(&self.budget, [old, new]), resize).inspect(|_| {
                std::mem::forget(refund);
                if new < old {
                    release(old, new);
                } else if old == 0 {
                    callers.clone().for_each(|caller| caller.sign(&self.budget, new));
                }
            }))
        })
    }

    /// Has `free` free a block of `bytes`, and releases them.
    #[inline]
    pub(crate) fn free(&self, bytes: usize, free: impl FnOnce()) {
        _ = self.resize([bytes, 0], || {
            free();
            Ok::<_, AllocError>(())
        });
    }
}

struct OnDrop<F: Fn()>(F);

impl<F: Fn()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

type Block = Result<NonNull<[u8]>, AllocError>;

impl<A: Allocator> Budgeted<A> {
    #[inline]
    fn resized(&self, sizes: [usize; 2], resize: impl FnOnce() -> Block) -> Block {
        let block = self.resize(sizes, resize).map_err(|_| AllocError)??;
        // Surplus length is hidden, or the block could be freed with a larger size than was charged.
        Ok(NonNull::slice_from_raw_parts(block.cast(), sizes[1]))
    }

    #[inline]
    fn new_block(&self, layout: Layout, allocate: impl FnOnce() -> Block) -> Block {
        if !with_callers(|mut callers| callers.any(|caller| caller.answer_probe(&self.budget))) {
            return self.resized([0, layout.size()], allocate);
        }
        // There may be more to sign below.
        let unwanted = allocate()?;
        // SAFETY: just allocated with this layout.
        unsafe { self.inner.deallocate(unwanted.cast(), layout) };
        Err(AllocError)
    }
}

// SAFETY: every block is the inner allocator's, with the same layout and a length no greater.
unsafe impl<A: Allocator> Allocator for Budgeted<A> {
    #[inline]
    fn allocate(&self, layout: Layout) -> Block {
        self.new_block(layout, || self.inner.allocate(layout))
    }

    #[inline]
    fn allocate_zeroed(&self, layout: Layout) -> Block {
        self.new_block(layout, || self.inner.allocate_zeroed(layout))
    }

    #[inline]
    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's contract.
        self.free(layout.size(), || unsafe { self.inner.deallocate(block, layout) });
    }

    unsafe fn grow(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Block {
        // SAFETY: the caller's contract.
        self.resized([old.size(), new.size()], || unsafe { self.inner.grow(block, old, new) })
    }

    unsafe fn grow_zeroed(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Block {
        // The inner allocator's own may keep the content of surplus length, which the caller never saw.
        // SAFETY: the caller's contract, and the grown block is as long as the new layout.
        unsafe {
            let grown = self.grow(block, old, new)?;
            grown.cast::<u8>().add(old.size()).write_bytes(0, new.size() - old.size());
            Ok(grown)
        }
    }

    unsafe fn shrink(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Block {
        // SAFETY: the caller's contract.
        self.resized([old.size(), new.size()], || unsafe { self.inner.shrink(block, old, new) })
    }
}
