//! Reaching the elements of a tensor on the host.

use super::walk::Strided;
use super::{Element, Tensor, View, ViewMut, kernels};
use crate::Result;
use allocator_api2::alloc::Allocator;

/// On the host only.
impl<T: Element, A: Allocator> Tensor<T, A> {
    #[inline]
    pub(super) fn strided(&self) -> Strided<'_, T> {
        Strided { base: self.storage.block().start.cast(), geometry: &self.geometry }
    }

    /// The elements, borrowed for reading.
    #[inline]
    pub fn view(&self) -> View<'_, T> {
        // SAFETY: only a unique owner writes, and through `&mut`, which this borrow rules out.
        unsafe { View::new(self.strided().base, self.geometry.clone()) }
    }

    /// The elements, borrowed for writing.
    ///
    /// # Errors
    /// If the tensor is shared or a broadcast: see [`Self::unshare`].
    ///
    /// ```
    /// let mut tensor = tensorheap::tensor::Tensor::zeros(&[2, 2]);
    /// tensor.view_mut()?.select(0, 1)?.fill(1);
    /// assert_eq!(tensor.as_slice()?, [0, 0, 1, 1]);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    #[inline]
    pub fn view_mut(&mut self) -> Result<ViewMut<'_, T>> {
        self.any.require_writable()?;
        // SAFETY: just checked, and no clone can be made during the borrow.
        Ok(unsafe { ViewMut::new(self.strided().base, self.geometry.clone()) })
    }

    /// The elements as a slice.
    ///
    /// # Errors
    /// Unless they are contiguous.
    #[inline]
    pub fn as_slice(&self) -> Result<&[T]> {
        // SAFETY: as for `view`.
        Ok(unsafe { self.strided().contiguous()?.as_ref() })
    }

    /// The elements as a mutable slice.
    ///
    /// # Errors
    /// Unless they are contiguous and not shared.
    #[inline]
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.any.require_writable()?;
        // SAFETY: as for `view_mut`.
        Ok(unsafe { self.strided().contiguous()?.as_mut() })
    }

    /// The element at `index`, if there is one.
    #[inline]
    pub fn get(&self, index: &[usize]) -> Option<T> {
        // SAFETY: the position is one of the tensor's, and as for `view`.
        self.geometry.position(index).map(|position| unsafe { self.strided().base.add(position).read() })
    }

    /// The elements in row-major order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = T> {
        self.view().iter()
    }

    /// The sum of the elements, in a wide type: see [`Element::Sum`].
    #[inline]
    pub fn sum(&self) -> T::Sum {
        // SAFETY: as for `view`.
        unsafe { kernels::sum(self.strided()) }
    }
}

/// Equal shapes and equal elements, however and wherever they are stored.
impl<T: Element, A: Allocator, B: Allocator> PartialEq<Tensor<T, B>> for Tensor<T, A> {
    fn eq(&self, other: &Tensor<T, B>) -> bool {
        self.view() == other.view()
    }
}
