//! The tensor, and its operations on any memory.

use super::{AnyTensor, Block, DType, DefaultMemory, Element, Geometry, Memory, Number, Storage};
use crate::{Error, Result};
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

/// An n-dimensional array of `T` in the memory `M`.
///
/// Clones and views share the storage, and writing never changes what another owner sees: it is refused
/// until the others are gone, or [`unshare`](Self::unshare) has made a copy. To write through a view, borrow
/// one with [`view_mut`](Self::view_mut).
///
/// Shape and memory information come from [`AnyTensor`], to which this dereferences.
///
/// ```
/// use tensorheap::tensor::Tensor;
///
/// let mut weights = Tensor::from_fn(&[2, 3], |index| index as f32);
/// let gradient = Tensor::full(&[3, 2], 10.0f32);
/// weights.add_scaled(-0.1, &gradient.transpose(0, 1)?)?;
/// assert_eq!(weights.as_slice()?, [-1.0, 0.0, 1.0, 2.0, 3.0, 4.0]);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone)]
#[repr(transparent)]
pub struct Tensor<T: Element, M: Memory = DefaultMemory> {
    pub(super) any: AnyTensor<M>,
    element: PhantomData<T>,
}

impl<T: Element, M: Memory> Tensor<T, M> {
    /// # Safety
    /// It holds elements of type `T`.
    #[inline]
    pub(super) unsafe fn from_any(any: AnyTensor<M>) -> Self {
        Self { any, element: PhantomData }
    }

    /// # Safety
    /// Every element that `geometry` reaches is in the storage, aligned, and a valid `T` before it is read.
    #[inline]
    pub(crate) unsafe fn from_parts(storage: Storage<M>, geometry: Geometry) -> Self {
        Self { any: AnyTensor { storage, geometry, dtype: T::DTYPE }, element: PhantomData }
    }

    /// A contiguous tensor in new storage.
    ///
    /// # Safety
    /// Unless it is `zeroed`, every element is written before anything is done with it but dropping it.
    #[inline(always)]
    pub(crate) unsafe fn allocate(shape: &[usize], zeroed: bool, memory: M) -> Result<Self> {
        let bytes = super::checked_len(shape)? * size_of::<T>();
        // SAFETY: the caller's contract. Zero bits are a value of every element type.
        unsafe {
            Ok(Self::from_parts(Storage::allocate(bytes, zeroed, memory, &[])?, Geometry::row_major(shape)))
        }
    }

    /// A contiguous tensor at the start of storage from [`Storage::zeroed`] or [`AnyTensor::into_storage`],
    /// with no allocation. Unless `zeroed` it holds stale but valid values; bools are always zeroed.
    #[inline]
    pub(crate) fn from_storage(storage: Storage<M>, shape: &[usize], zeroed: bool) -> Result<Self> {
        let geometry = Geometry::contiguous(shape)?;
        assert!(storage.is_unique() && storage.block().is_native());
        assert!(geometry.len() * size_of::<T>() <= storage.bytes());
        // SAFETY: a native block is aligned and initialised, and any bits are a value of any type but bool.
        let mut tensor = unsafe { Self::from_parts(storage, geometry) };
        if zeroed || T::DTYPE == DType::Bool {
            tensor.fill(T::default())?;
        }
        Ok(tensor)
    }

    /// Sets every element to `value`.
    ///
    /// # Errors
    /// As for all writes: [`Error::SharedStorage`] if the tensor is shared or a broadcast, or the device's
    /// error.
    #[inline]
    pub fn fill(&mut self, value: T) -> Result<()> {
        self.any.require_writable()?;
        // SAFETY: just checked.
        unsafe { M::Block::fill(self.operand(), value) }
    }

    /// Copies `source` in, converting its elements as by [`Element::cast`] if their type differs.
    ///
    /// # Errors
    /// As for [`Self::fill`]; also [`Error::Shape`] or [`Error::WrongDevice`] if those differ.
    #[inline]
    pub fn copy_from<U: Element, N: Memory<Block = M::Block>>(
        &mut self,
        source: &Tensor<U, N>,
    ) -> Result<()> {
        self.require_writable_from(source)?;
        // SAFETY: just checked.
        unsafe { M::Block::convert::<T, U>(self.operand(), source.operand()) }
    }

    #[inline]
    fn require_writable_from<N: Memory>(&mut self, source: &AnyTensor<N>) -> Result<()> {
        self.geometry.require_same_shape(&source.geometry)?;
        let (here, there) = (self.device(), source.device());
        if here != there {
            return Err(Error::WrongDevice(format!("expected a tensor on {here}, found one on {there}")));
        }
        self.any.require_writable()
    }
}

/// Arithmetic in place. Each fails as [`copy_from`](Self::copy_from) does, and converts as it does.
impl<T: Number, M: Memory> Tensor<T, M> {
    /// `self *= factor`.
    #[inline]
    pub fn scale(&mut self, factor: T) -> Result<()> {
        self.any.require_writable()?;
        // SAFETY: just checked.
        unsafe { M::Block::scale(self.operand(), factor) }
    }

    /// `self += source`.
    #[inline]
    pub fn add<U: Element, N: Memory<Block = M::Block>>(&mut self, source: &Tensor<U, N>) -> Result<()> {
        self.add_scaled(1u8.cast(), source)
    }

    /// `self += factor * source`, in one pass.
    ///
    /// ```
    /// # use tensorheap::{half::bf16, tensor::Tensor};
    /// let mut total = Tensor::full(&[2], 1.0f32);
    /// total.add_scaled(0.5, &Tensor::full(&[2], bf16::ONE))?;
    /// assert_eq!(total.as_slice()?, [1.5, 1.5]);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    #[doc(alias = "axpy")]
    #[inline]
    pub fn add_scaled<U: Element, N: Memory<Block = M::Block>>(
        &mut self,
        factor: T,
        source: &Tensor<U, N>,
    ) -> Result<()> {
        self.require_writable_from(source)?;
        // SAFETY: just checked.
        unsafe { M::Block::add_scaled::<T, U>(self.operand(), factor, source.operand()) }
    }

    /// `self /= divisor`, for floats.
    pub(crate) fn divide(&mut self, divisor: f64) -> Result<()> {
        self.any.require_writable()?;
        // SAFETY: just checked.
        unsafe { M::Block::divide::<T>(self.operand(), divisor) }
    }

    /// Whether no element is infinite or NaN.
    pub(crate) fn all_finite(&self) -> Result<bool> {
        // SAFETY: a tensor's elements are initialised, and nobody writes during this borrow.
        unsafe { M::Block::all_finite::<T>(self.operand()) }
    }
}

/// Copies, in the same memory. Each fails if that is exhausted, or with the device's error.
impl<T: Element, M: Memory + Clone> Tensor<T, M> {
    /// A contiguous copy with elements of type `U`, converted as by [`Element::cast`].
    pub fn cast<U: Element>(&self) -> Result<Tensor<U, M>> {
        // SAFETY: the copy is new, has this shape and device, and is written whole or dropped.
        unsafe {
            let copy = Tensor::allocate(self.shape(), false, self.memory().clone())?;
            M::Block::convert::<U, T>(copy.operand(), self.operand())?;
            Ok(copy)
        }
    }

    /// A contiguous copy in storage of its own. [`Self::optimize`] copies only where that helps.
    pub fn to_contiguous(&self) -> Result<Self> {
        self.cast()
    }

    /// Makes this tensor writable, by replacing it with a contiguous copy if it is shared or a broadcast.
    ///
    /// ```
    /// # use tensorheap::tensor::Tensor;
    /// let original = Tensor::full(&[2], 1u8);
    /// let mut other = original.clone();
    /// assert!(other.fill(2).is_err());
    /// other.unshare()?.fill(2)?;
    /// assert_eq!((original.sum(), other.sum()), (2, 4));
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn unshare(&mut self) -> Result<&mut Self> {
        if !self.is_unique() || self.geometry.is_broadcast() {
            *self = self.to_contiguous()?;
        }
        Ok(self)
    }

    #[inline]
    pub(super) fn with_geometry(&self, geometry: Geometry) -> Self {
        Self { any: self.any.with_geometry(geometry), element: PhantomData }
    }
}

impl<T: Element, M: Memory> Deref for Tensor<T, M> {
    type Target = AnyTensor<M>;

    #[inline]
    fn deref(&self) -> &AnyTensor<M> {
        &self.any
    }
}

impl<T: Element, M: Memory> AsRef<AnyTensor<M>> for Tensor<T, M> {
    fn as_ref(&self) -> &AnyTensor<M> {
        &self.any
    }
}

impl<M: Memory> AsRef<Self> for AnyTensor<M> {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl<T: Element, M: Memory> From<Tensor<T, M>> for AnyTensor<M> {
    #[inline]
    fn from(tensor: Tensor<T, M>) -> Self {
        tensor.any
    }
}

impl<T: Element, M: Memory> TryFrom<AnyTensor<M>> for Tensor<T, M> {
    type Error = Error;

    fn try_from(any: AnyTensor<M>) -> Result<Self> {
        any.downcast()
    }
}

impl<T: Element, M: Memory> fmt::Debug for Tensor<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.any.fmt(f)
    }
}
