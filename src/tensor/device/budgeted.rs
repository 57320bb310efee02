//! A stream under a budget is a memory too. One implementation for every memory would overlap with that for
//! allocators.

use super::backend::{DeviceBlock, Elements};
use crate::Result;
use crate::arena::{Budget, Budgeted};
use crate::device::cuda::Stream;
use crate::tensor::{Backend, Block, Device, Element, Number};

// SAFETY: every call goes to the memory underneath, under the same contract.
unsafe impl Backend for Budgeted<Stream> {
    type Block = DeviceBlock;

    fn device(&self) -> Device {
        Backend::device(self.inner())
    }

    fn allocate_block(&self, bytes: usize, zeroed: bool) -> Result<DeviceBlock> {
        let charge = self.budget().charge(bytes)?;
        let block = self.inner().allocate_block(bytes, zeroed)?;
        charge.keep();
        Ok(block)
    }

    unsafe fn release_block(&self, block: &DeviceBlock) {
        // SAFETY: the caller's contract.
        unsafe { self.inner().release_block(block) };
        self.budget().refund(block.bytes());
    }

    fn budgets(&self) -> Vec<Budget> {
        vec![self.budget().clone()]
    }

    unsafe fn fill<T: Element>(&self, target: Elements<'_>, value: T) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { Backend::fill(self.inner(), target, value) }
    }

    unsafe fn convert<T: Element, U: Element>(
        &self,
        target: Elements<'_>,
        source: Elements<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { Backend::convert::<T, U>(self.inner(), target, source) }
    }

    unsafe fn scale<T: Number>(&self, target: Elements<'_>, factor: T) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { Backend::scale(self.inner(), target, factor) }
    }

    unsafe fn divide<T: Number>(&self, target: Elements<'_>, by: f64) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { Backend::divide::<T>(self.inner(), target, by) }
    }

    unsafe fn all_finite<T: Element>(&self, source: Elements<'_>) -> Result<bool> {
        // SAFETY: the caller's contract.
        unsafe { Backend::all_finite::<T>(self.inner(), source) }
    }

    unsafe fn add_scaled<T: Number, U: Element>(
        &self,
        target: Elements<'_>,
        factor: T,
        source: Elements<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { Backend::add_scaled::<T, U>(self.inner(), target, factor, source) }
    }
}
