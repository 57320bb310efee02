//! Every allocator is a memory.

use super::memory::{Backend, Block, Operand};
use super::walk::Strided;
use super::{Device, Element, Number, kernels};
use crate::arena::{Account, SIMD_ALIGNMENT, is_only_budgets};
use crate::{Error, OutOfMemory, Result};
use allocator_api2::alloc::{Allocator, Layout};
use std::num::NonZero;
use std::ptr::NonNull;

/// Host memory, with the layout that it must be freed with. One of no bytes was never allocated.
#[derive(Clone, Copy, Debug)]
pub struct HostBlock {
    pub(crate) start: NonNull<u8>,
    pub(crate) layout: Layout,
}

// SAFETY: only an address. The storage that holds it decides who may use the memory.
unsafe impl Send for HostBlock {}
// SAFETY: as above.
unsafe impl Sync for HostBlock {}

// SAFETY: the kernels write all of their target and nothing else.
unsafe impl Block for HostBlock {
    #[inline]
    fn bytes(&self) -> usize {
        self.layout.size()
    }

    #[inline]
    fn address(&self) -> u64 {
        self.start.addr().get() as u64
    }

    #[inline]
    fn is_native(&self) -> bool {
        self.layout.align() == SIMD_ALIGNMENT
    }

    #[inline]
    unsafe fn fill<T: Element>(target: Operand<'_, Self>, value: T) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { kernels::fill(target.strided(), value) };
        Ok(())
    }

    #[inline]
    unsafe fn convert<T: Element, U: Element>(
        target: Operand<'_, Self>,
        source: Operand<'_, Self>,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { kernels::convert::<T, U>(target.strided(), source.strided()) };
        Ok(())
    }

    #[inline]
    unsafe fn scale<T: Number>(target: Operand<'_, Self>, factor: T) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { kernels::scale(target.strided(), factor) };
        Ok(())
    }

    unsafe fn divide<T: Number>(target: Operand<'_, Self>, divisor: f64) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { kernels::divide::<T>(target.strided(), divisor) };
        Ok(())
    }

    unsafe fn all_finite<T: Element>(source: Operand<'_, Self>) -> Result<bool> {
        // SAFETY: the caller's contract.
        Ok(unsafe { kernels::all_finite::<T>(source.strided()) })
    }

    #[inline]
    unsafe fn add_scaled<T: Number, U: Element>(
        target: Operand<'_, Self>,
        factor: T,
        source: Operand<'_, Self>,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { kernels::add_scaled::<T, U>(target.strided(), factor, source.strided()) };
        Ok(())
    }
}

impl<'a> Operand<'a, HostBlock> {
    #[inline]
    fn strided<T>(self) -> Strided<'a, T> {
        Strided { base: self.block.start.cast(), geometry: self.geometry }
    }
}

#[cold]
fn refusal(requested: usize) -> Error {
    OutOfMemory { requested, ..OutOfMemory::default() }.into()
}

// SAFETY: blocks are the allocator's, asked for at 64 bytes, and a clone of an `Allocator` is the same
// allocator.
unsafe impl<A: Allocator> Backend for A {
    type Block = HostBlock;

    #[inline]
    fn device(&self) -> Device {
        Device::Host
    }

    #[inline(always)]
    fn allocate_block(&self, bytes: usize, zeroed: bool) -> Result<HostBlock> {
        let layout = Layout::from_size_align(bytes, SIMD_ALIGNMENT).map_err(|_| refusal(bytes))?;
        if bytes == 0 {
            let start = NonNull::without_provenance(const { NonZero::new(SIMD_ALIGNMENT).unwrap() });
            return Ok(HostBlock { start, layout });
        }
        let block = if zeroed { self.allocate_zeroed(layout) } else { self.allocate(layout) };
        Ok(HostBlock { start: block.map_err(|_| refusal(bytes))?.cast(), layout })
    }

    #[inline]
    unsafe fn release_block(&self, block: &HostBlock) {
        if block.layout.size() != 0 {
            // SAFETY: the block is this allocator's, and carries its layout.
            unsafe { self.deallocate(block.start, block.layout) }
        }
    }

    fn probe(&self, layout: Layout, account: &Account) -> Option<NonNull<u8>> {
        account.probe(self, layout)
    }

    unsafe fn release_header(&self, header: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { self.deallocate(header, layout) }
    }

    /// Allocators cannot be compared, but one with no state beside its budgets is the same wherever it is made.
    fn is_same(&self, _: &Self) -> bool {
        is_only_budgets(self)
    }
}
