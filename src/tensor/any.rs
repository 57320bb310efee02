//! A tensor whose element type is known only at run time, and all that does not depend on that type.

use super::element::with_element;
use super::memory::{Block, Operand};
use super::{DType, DefaultMemory, Device, Element, Geometry, Memory, Storage, Tensor};
use crate::arena::Budget;
use crate::{Error, Result};
use std::fmt;

/// A tensor of any [`DType`]: what files give, and what mixed collections hold.
///
/// A [`Tensor`] dereferences to this, so everything here works on it too. Cloning shares the storage.
///
/// ```
/// use tensorheap::tensor::{AnyTensor, DType, Tensor};
///
/// let sample: [AnyTensor; 2] = [Tensor::<f32>::zeros(&[3, 8, 8]).into(), Tensor::full(&[], 7i64).into()];
/// assert_eq!(sample[0].dtype(), DType::F32);
/// assert_eq!(sample[1].downcast_ref::<i64>()?.as_slice()?, [7]);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone)]
pub struct AnyTensor<M: Memory = DefaultMemory> {
    // Every element that the geometry reaches is in the storage, aligned, and a valid `dtype`.
    pub(super) storage: Storage<M>,
    pub(super) geometry: Geometry,
    pub(super) dtype: DType,
}

impl<M: Memory> AnyTensor<M> {
    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The memory that the storage came from.
    #[inline]
    pub fn memory(&self) -> &M {
        self.storage.memory()
    }

    /// Where the storage is.
    #[inline]
    pub fn device(&self) -> Device {
        self.memory().device()
    }

    /// The size of the whole storage, which a view keeps alive however little of it it shows.
    #[inline]
    pub fn storage_bytes(&self) -> usize {
        self.storage.bytes()
    }

    /// Whether the storage has no other owner, and is not a mapped file.
    #[inline]
    pub fn is_unique(&self) -> bool {
        self.storage.is_unique()
    }

    /// Whether the two are views of the same, non-empty storage.
    pub fn shares_storage_with(&self, other: &Self) -> bool {
        let identity = |tensor: &Self| (tensor.device(), tensor.storage.address(), tensor.storage_bytes());
        self.storage_bytes() > 0 && identity(self) == identity(other)
    }

    /// Has `budget` count the storage until its last owner frees it. No budget counts it twice, whichever
    /// views are charged, and whether or not its memory is [`Budgeted`](crate::arena::Budgeted).
    ///
    /// # Errors
    /// [`Error::OutOfMemory`] if the budget cannot make room.
    ///
    /// ```
    /// # use tensorheap::{arena::Budget, tensor::Tensor};
    /// let (budget, tensor) = (Budget::new(100), Tensor::<f32>::zeros(&[4, 5]));
    /// tensor.charge_to(&budget)?;
    /// tensor.transpose(0, 1)?.charge_to(&budget)?;
    /// assert_eq!(budget.stats().live_bytes, 80);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn charge_to(&self, budget: &Budget) -> Result<()> {
        self.storage.account().cover(budget)
    }

    /// Whether `budget` counts the storage.
    pub fn is_charged_to(&self, budget: &Budget) -> bool {
        self.storage_bytes() == 0 || self.storage.account().counts_in(budget)
    }

    /// This tensor with its element type, without copying.
    ///
    /// # Errors
    /// [`Error::WrongDType`] if it holds another type. To keep it then, use [`Self::downcast_ref`].
    #[inline]
    pub fn downcast<T: Element>(self) -> Result<Tensor<T, M>> {
        self.require_dtype::<T>()?;
        // SAFETY: just checked.
        Ok(unsafe { Tensor::from_any(self) })
    }

    /// As [`Self::downcast`], borrowed.
    #[inline]
    pub fn downcast_ref<T: Element>(&self) -> Result<&Tensor<T, M>> {
        self.require_dtype::<T>()?;
        // SAFETY: a `Tensor` is a transparent `AnyTensor` of its type.
        Ok(unsafe { &*std::ptr::from_ref(self).cast() })
    }

    #[inline]
    fn require_dtype<T: Element>(&self) -> Result<()> {
        if self.dtype == T::DTYPE {
            return Ok(());
        }
        Err(Error::WrongDType(format!("expected {} elements, found {}", T::DTYPE, self.dtype)))
    }

    #[inline]
    pub(crate) fn storage(&self) -> &Storage<M> {
        &self.storage
    }

    #[inline]
    pub(crate) fn operand(&self) -> Operand<'_, M::Block> {
        Operand { block: self.storage.block(), geometry: &self.geometry }
    }

    /// The elements, if writing to them changes nothing that anyone else can see.
    #[inline]
    pub(crate) fn require_writable(&mut self) -> Result<()> {
        match (self.storage.is_unique(), self.geometry.is_broadcast()) {
            (true, false) => Ok(()),
            (unique, _) => Err(not_writable(if unique { "is a broadcast" } else { "shares its storage" })),
        }
    }

    /// The storage, for [`Tensor::from_storage`], if it has no other user and all of it is initialised.
    #[inline]
    pub(crate) fn into_storage(self) -> Result<Storage<M>, Self> {
        let block = self.storage.block();
        if self.storage.is_unique() && block.is_native() && !block.is_kept_by_graph() {
            Ok(self.storage)
        } else {
            Err(self)
        }
    }
}

#[cold]
fn not_writable(reason: &str) -> Error {
    Error::SharedStorage(format!("cannot write to a tensor that {reason}; call `unshare` first"))
}

impl<M: Memory + Clone> AnyTensor<M> {
    /// A contiguous copy with elements of type `U`, converted as by [`Element::cast`].
    ///
    /// # Errors
    /// [`Error::WrongDType`] from complex or packed elements, [`Error::OutOfMemory`], or the device's error.
    pub fn cast<U: Element>(&self) -> Result<Tensor<U, M>> {
        with_element!(self.dtype, T => self.downcast_ref::<T>()?.cast(), _ => Err(self.cannot_cast()))
    }

    /// A contiguous copy in storage of its own.
    ///
    /// # Errors
    /// For a view that splits the bytes of packed elements; [`Error::OutOfMemory`], or the device's error.
    pub fn to_contiguous(&self) -> Result<Self> {
        with_element!(self.dtype, T => self.downcast_ref::<T>()?.to_contiguous().map(Self::from),
            _ => self.copy_words())
    }

    #[inline]
    pub(super) fn with_geometry(&self, geometry: Geometry) -> Self {
        Self { storage: self.storage.clone(), geometry, dtype: self.dtype }
    }
}

impl<M: Memory> fmt::Debug for AnyTensor<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} of {:?} on {})", self.dtype, self.geometry, self.device())
    }
}
