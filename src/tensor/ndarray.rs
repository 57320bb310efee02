//! Views to and from ndarray, without copying.

use super::geometry::shape_error;
use super::{Element, Geometry, Tensor, View, ViewMut, checked_len};
use crate::{Error, Result};
use allocator_api2::alloc::Allocator;
use ndarray::{ArrayBase, ArrayView, ArrayViewMut, Axis, Dimension, RawData, ShapeBuilder, StrideShape};
use std::ptr::NonNull;

impl<T: Element, A: Allocator> Tensor<T, A> {
    /// The elements as an ndarray view. `View::try_from` goes the other way.
    ///
    /// # Errors
    /// If `D` has another number of axes.
    ///
    /// ```
    /// let tensor = tensorheap::tensor::Tensor::from_slice(&[2, 2], &[1, 2, 3, 4]);
    /// let matrix = tensor.as_array::<ndarray::Ix2>()?;
    /// assert_eq!(matrix.dot(&matrix), ndarray::array![[7, 10], [15, 22]]);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn as_array<D: Dimension>(&self) -> Result<ArrayView<'_, T, D>> {
        self.view().try_into()
    }

    /// The elements as an ndarray view that writes through. `ViewMut::try_from` goes the other way.
    ///
    /// # Errors
    /// If `D` has another number of axes, or as for [`Self::view_mut`].
    ///
    /// ```
    /// let mut tensor = tensorheap::tensor::Tensor::zeros(&[2, 2]);
    /// tensor.as_array_mut::<ndarray::Ix2>()?.diag_mut().fill(1);
    /// assert_eq!(tensor.as_slice()?, [1, 0, 0, 1]);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn as_array_mut<D: Dimension>(&mut self) -> Result<ArrayViewMut<'_, T, D>> {
        self.view_mut()?.try_into()
    }
}

/// The same elements in ndarray's terms. It takes no negative strides, so those axes are inverted after.
fn to_array<T, D: Dimension, S: RawData<Elem = T>>(
    base: NonNull<T>,
    geometry: &Geometry,
    from_shape_ptr: impl FnOnce(StrideShape<D>, *mut T) -> ArrayBase<S, D>,
) -> Result<ArrayBase<S, D>> {
    let rank = geometry.shape().len();
    if let Some(wanted) = D::NDIM.filter(|&wanted| wanted != rank) {
        return Err(shape_error(format_args!("expected {wanted} axes, found shape {:?}", geometry.shape())));
    }
    let (mut shape, mut strides, mut lowest) = (D::zeros(rank), D::zeros(rank), geometry.offset());
    for (axis, (len, stride)) in geometry.axes().enumerate() {
        (shape[axis], strides[axis]) = (len, stride.unsigned_abs());
        lowest = lowest.wrapping_add_signed(stride.min(0) * (len as isize - 1));
    }
    // An empty array's own strides are 0, which it needs: ndarray moves its pointer along them.
    let layout = if geometry.len() == 0 { shape.into() } else { shape.strides(strides) };
    let mut array = from_shape_ptr(layout, base.as_ptr().wrapping_add(lowest));
    for (axis, _) in geometry.strides().iter().enumerate().filter(|(_, stride)| **stride < 0) {
        array.invert_axis(Axis(axis));
    }
    Ok(array)
}

/// The lowest address of an array whose first element is at `first`, and its geometry from there.
fn locate<T>(first: *mut T, shape: &[usize], strides: &[isize]) -> Result<(NonNull<T>, Geometry)> {
    let empty = checked_len(shape)? == 0;
    // ndarray lets an axis that is never stepped along have any stride.
    let axes =
        shape.iter().zip(strides).map(|(&len, &stride)| (len, if len > 1 && !empty { stride } else { 1 }));
    let below = axes.clone().map(|(len, stride)| stride.min(0).unsigned_abs() * len.saturating_sub(1)).sum();
    let base = NonNull::new(first.wrapping_sub(below)).expect("an element of an array is not at null");
    Ok((base, Geometry::from_axes(below, axes)))
}

/// Fails if `D` has another number of axes.
///
/// ```
/// let tensor = tensorheap::tensor::Tensor::from_slice(&[2, 2], &[1, 2, 3, 4]);
/// assert_eq!(ndarray::ArrayView1::try_from(tensor.view().select(1, 0)?)?, ndarray::array![1, 3]);
/// # Ok::<(), tensorheap::Error>(())
/// ```
impl<'a, T: Element, D: Dimension> TryFrom<View<'a, T>> for ArrayView<'a, T, D> {
    type Error = Error;

    fn try_from(view: View<'a, T>) -> Result<Self> {
        // SAFETY: the same elements, under the same borrow.
        to_array(view.base, &view.geometry, |layout, lowest| unsafe { Self::from_shape_ptr(layout, lowest) })
    }
}

/// Fails if `D` has another number of axes.
///
/// ```
/// let mut tensor = tensorheap::tensor::Tensor::zeros(&[2, 2]);
/// ndarray::ArrayViewMut1::try_from(tensor.view_mut()?.select(1, 0)?)?.fill(7);
/// assert_eq!(tensor.as_slice()?, [7, 0, 7, 0]);
/// # Ok::<(), tensorheap::Error>(())
/// ```
impl<'a, T: Element, D: Dimension> TryFrom<ViewMut<'a, T>> for ArrayViewMut<'a, T, D> {
    type Error = Error;

    fn try_from(view: ViewMut<'a, T>) -> Result<Self> {
        // SAFETY: the same distinct elements, under the same borrow.
        to_array(view.base, &view.geometry, |layout, lowest| unsafe { Self::from_shape_ptr(layout, lowest) })
    }
}

/// Fails above [`MAX_RANK`](super::MAX_RANK).
///
/// ```
/// let matrix = ndarray::array![[1, 2], [3, 4]];
/// assert_eq!(tensorheap::tensor::View::try_from(matrix.t())?.to_tensor()?.as_slice()?, [1, 3, 2, 4]);
/// # Ok::<(), tensorheap::Error>(())
/// ```
impl<'a, T: Element, D: Dimension> TryFrom<ArrayView<'a, T, D>> for View<'a, T> {
    type Error = Error;

    fn try_from(array: ArrayView<'a, T, D>) -> Result<Self> {
        let (base, geometry) = locate(array.as_ptr().cast_mut(), array.shape(), array.strides())?;
        // SAFETY: the same elements, under the same borrow.
        Ok(unsafe { Self::new(base, geometry) })
    }
}

/// Fails above [`MAX_RANK`](super::MAX_RANK).
///
/// ```
/// let mut matrix = ndarray::array![[1, 2], [3, 4]];
/// tensorheap::tensor::ViewMut::try_from(matrix.column_mut(0))?.scale(10);
/// assert_eq!(matrix, ndarray::array![[10, 2], [30, 4]]);
/// # Ok::<(), tensorheap::Error>(())
/// ```
impl<'a, T: Element, D: Dimension> TryFrom<ArrayViewMut<'a, T, D>> for ViewMut<'a, T> {
    type Error = Error;

    fn try_from(mut array: ArrayViewMut<'a, T, D>) -> Result<Self> {
        let (base, geometry) = locate(array.as_mut_ptr(), array.shape(), array.strides())?;
        // SAFETY: the same distinct elements, under the same borrow.
        Ok(unsafe { Self::new(base, geometry) })
    }
}
