//! A CUDA stream is a memory, and so is one under a budget.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::Arc;

use super::block::DeviceBlock;
use crate::Result;
use crate::arena::{Account, Budgeted};
use crate::device::cuda::Stream;
use crate::tensor::{Backend, Block, Device, Memory};

/// The memory of a tensor on a device: a [`Stream`], or one under a [`Budgeted`](crate::arena::Budgeted).
///
/// An operation is queued on the stream of the tensor that it writes, after the work on other streams that
/// it could race with. Zeros, fills, views and copies work for every element type. Casts and scaling work on
/// `f32`, `f16` and `bf16`, and additions from those into `f32`; for other types they are errors.
///
/// ```
/// use tensorheap::arena::{Budget, Budgeted};
/// use tensorheap::half::bf16;
/// use tensorheap::tensor::Tensor;
/// # if !standin_cuda::load() { return Ok(()); }
///
/// let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
/// let mut sum = Tensor::<f32, _>::try_zeros_in(&[2, 3], Budgeted::new(stream.clone(), Budget::new(1 << 20)))?;
/// sum.add_scaled(0.5, &Tensor::try_full_in(&[2, 3], bf16::ONE, stream)?)?;
/// assert_eq!(sum.to_host()?.as_slice()?, [0.5; 6]);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub trait DeviceMemory: Memory<Block = DeviceBlock> + Clone {}

impl<M: Memory<Block = DeviceBlock> + Clone> DeviceMemory for M {}

// SAFETY: blocks are buffers, which are aligned to 256 bytes and freed by dropping.
unsafe impl Backend for Stream {
    type Block = DeviceBlock;

    fn device(&self) -> Device {
        Device::Cuda(self.cuda().context().ordinal())
    }

    fn allocate_block(&self, bytes: usize, zeroed: bool) -> Result<DeviceBlock> {
        Ok(DeviceBlock(Arc::new(if zeroed { self.alloc_zeros(bytes) } else { self.alloc(bytes) }?)))
    }

    fn is_same(&self, other: &Self) -> bool {
        self == other
    }
}

// SAFETY: the blocks are the stream's.
unsafe impl Backend for Budgeted<Stream> {
    type Block = DeviceBlock;

    fn device(&self) -> Device {
        Backend::device(self.inner())
    }

    fn allocate_block(&self, bytes: usize, zeroed: bool) -> Result<DeviceBlock> {
        self.resize([0, bytes], || self.inner().allocate_block(bytes, zeroed))?
    }

    unsafe fn release_block(&self, block: &DeviceBlock) {
        self.free(block.bytes(), || ());
    }

    fn probe(&self, _: Layout, account: &Account) -> Option<NonNull<u8>> {
        account.sign(self.budget());
        None
    }

    fn is_same(&self, other: &Self) -> bool {
        self.inner() == other.inner()
    }
}
