//! What a tensor needs of the memory that it lives in.

use super::{Element, Geometry, Number};
use crate::arena::{Account, Aligned};
use crate::{Result, TensorHeap};
use std::alloc::Layout;
use std::fmt;
use std::ptr::NonNull;

/// Where tensors live unless told otherwise.
pub type DefaultMemory = Aligned<TensorHeap>;

/// The place that a memory belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The CPU's own memory.
    Host,
    /// The CUDA device of this ordinal.
    Cuda(usize),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// Memory that can hold a tensor: every allocator-api2 `Allocator`, and a device's memory. Sealed.
///
/// ```
/// use tensorheap::tensor::{Memory, Tensor};
///
/// fn ones<M: Memory>(memory: M) -> tensorheap::Result<Tensor<f32, M>> {
///     Tensor::try_full_in(&[2, 2], 1.0, memory)
/// }
/// assert_eq!(ones(&tensorheap::arena::Scratch::new())?.sum(), 4.0);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub trait Memory: Backend {}

impl<M: Backend> Memory for M {}

/// The private side of [`Memory`]: allocation.
///
/// # Safety
/// A block has the size asked for, is 64-byte aligned, and stays valid until it is released through this
/// memory or a clone of it.
pub unsafe trait Backend {
    type Block: Block;

    fn device(&self) -> Device;

    /// A block of `bytes`, which may be none.
    fn allocate_block(&self, bytes: usize, zeroed: bool) -> Result<Self::Block>;

    /// Called once, by the last owner, for blocks that dropping does not free.
    ///
    /// # Safety
    /// The block is this memory's, and is not used again.
    unsafe fn release_block(&self, _block: &Self::Block) {}

    /// Host memory for a header, where this memory has some that no budget counts. Its budgets sign the account instead.
    fn probe(&self, _layout: Layout, _account: &Account) -> Option<NonNull<u8>> {
        None
    }

    /// # Safety
    /// The header came from [`Self::probe`] with this layout.
    unsafe fn release_header(&self, _header: NonNull<u8>, _layout: Layout) {}

    /// Whether `other` is known to be this memory, given that both are under the same budgets.
    fn is_same(&self, other: &Self) -> bool;
}

/// The elements that an operation reads or writes. The geometry lies within the block.
#[derive(Debug)]
pub struct Operand<'a, B> {
    pub(crate) block: &'a B,
    pub(crate) geometry: &'a Geometry,
}

/// A handle to one allocation, and the kernels that work on it. Every tensor that shares the allocation holds a clone.
///
/// # Safety
/// An operation that returns `Ok` has written, or queued the writing of, every element of its target, and nothing
/// else. No operation reads its target unless it says so.
///
/// All operations ask the same of their callers: the operands are on one device, have one shape, and hold
/// elements of the types named; whatever is read is initialised; the target is not a broadcast, and nobody
/// else is using its block.
pub unsafe trait Block: Clone + Send + Sync {
    /// The size that was asked for.
    fn bytes(&self) -> usize;

    /// Where it starts, in its device's address space.
    fn address(&self) -> u64;

    /// Whether [`Backend::allocate_block`] made it, rather than a `Vec` or a file.
    fn is_native(&self) -> bool {
        true
    }

    /// Whether a graph will go on using it, so that a pool must not hand it out again.
    fn is_kept_by_graph(&self) -> bool {
        false
    }

    /// `target = value`.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn fill<T: Element>(target: Operand<'_, Self>, value: T) -> Result<()>;

    /// `target = source`, from `U` to `T`: a copy of the bits if they are the same type.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn convert<T: Element, U: Element>(
        target: Operand<'_, Self>,
        source: Operand<'_, Self>,
    ) -> Result<()>;

    /// `target *= factor`.
    ///
    /// # Safety
    /// See the trait. It reads the target.
    unsafe fn scale<T: Number>(target: Operand<'_, Self>, factor: T) -> Result<()>;

    /// `target /= divisor`, in double precision.
    ///
    /// # Safety
    /// See the trait. It reads the target.
    unsafe fn divide<T: Number>(target: Operand<'_, Self>, divisor: f64) -> Result<()>;

    /// Whether no element is infinite or NaN. On a device it waits for the elements.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn all_finite<T: Element>(source: Operand<'_, Self>) -> Result<bool>;

    /// `target += factor * source`, from `U` into `T`.
    ///
    /// # Safety
    /// See the trait. It reads the target.
    unsafe fn add_scaled<T: Number, U: Element>(
        target: Operand<'_, Self>,
        factor: T,
        source: Operand<'_, Self>,
    ) -> Result<()>;
}
