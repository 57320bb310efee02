//! Borrowed views of host elements.

use super::walk::Strided;
use super::{DefaultMemory, Element, Geometry, Number, Tensor, kernels, require_len};
use crate::Result;
use allocator_api2::alloc::Allocator;
use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;

/// How many elements `Debug` shows.
const SHOWN: usize = 16;

/// Host elements, borrowed for reading. It touches no reference count.
///
/// ```
/// let tensor = tensorheap::tensor::Tensor::from_slice(&[2, 2], &[1, 2, 3, 4]);
/// assert_eq!(tensor.view().select(1, 0)?.iter().collect::<Vec<_>>(), [1, 3]);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone)]
pub struct View<'a, T: Element> {
    pub(super) base: NonNull<T>,
    pub(super) geometry: Geometry,
    borrow: PhantomData<&'a [T]>,
}

/// Host elements, borrowed for writing: what is written here is written in the tensor.
///
/// ```
/// let mut tensor = tensorheap::tensor::Tensor::zeros(&[2, 2]);
/// tensor.view_mut()?.select(1, 0)?.fill(7);
/// assert_eq!(tensor.as_slice()?, [7, 0, 7, 0]);
/// # Ok::<(), tensorheap::Error>(())
/// ```
///
/// No other owner can appear while it lives:
///
/// ```compile_fail,E0502
/// let mut tensor = tensorheap::tensor::Tensor::zeros(&[2]);
/// let mut view = tensor.view_mut().unwrap();
/// let other = tensor.clone();
/// view.fill(7);
/// ```
pub struct ViewMut<'a, T: Element> {
    pub(super) base: NonNull<T>,
    /// Never a broadcast.
    pub(super) geometry: Geometry,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it is a `&[T]` with gaps, and elements are `Sync`.
unsafe impl<T: Element> Send for View<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Element> Sync for View<'_, T> {}
// SAFETY: it is a `&mut [T]` with gaps, and elements are `Send` and `Sync`.
unsafe impl<T: Element> Send for ViewMut<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Element> Sync for ViewMut<'_, T> {}

impl<'a, T: Element> View<'a, T> {
    /// # Safety
    /// The elements that `geometry` reaches from `base` are valid, and unchanged for `'a`.
    #[inline]
    pub(super) unsafe fn new(base: NonNull<T>, geometry: Geometry) -> Self {
        Self { base, geometry, borrow: PhantomData }
    }

    #[inline]
    pub(super) fn with_geometry(&self, geometry: Geometry) -> Self {
        Self { geometry, ..*self }
    }

    #[inline]
    pub(super) fn strided(&self) -> Strided<'_, T> {
        Strided { base: self.base, geometry: &self.geometry }
    }

    /// Sees `values` as `shape`, in row-major order. Fails if their number differs.
    pub fn from_slice(shape: &[usize], values: &'a [T]) -> Result<Self> {
        require_len(shape, values.len())?;
        // SAFETY: the geometry covers exactly the slice.
        Ok(unsafe { Self::new(NonNull::from(values).cast(), Geometry::row_major(shape)) })
    }

    /// The elements as a slice. Fails unless they are contiguous.
    #[inline]
    pub fn as_slice(&self) -> Result<&'a [T]> {
        // SAFETY: the elements are borrowed for `'a`.
        Ok(unsafe { self.strided().contiguous()?.as_ref() })
    }

    /// The element at `index`, if there is one.
    #[inline]
    pub fn get(&self, index: &[usize]) -> Option<T> {
        // SAFETY: the position is one of the view's.
        self.geometry.position(index).map(|position| unsafe { self.base.add(position).read() })
    }

    /// The elements in row-major order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = T> + use<'a, T> {
        let view = self.clone();
        self.geometry.positions().map(move |position| {
            // Takes the whole view, which unlike its pointer is `Send`.
            let view = &view;
            // SAFETY: the position is one of the view's.
            unsafe { view.base.add(position).read() }
        })
    }

    /// The sum of the elements, in a wide type: see [`Element::Sum`].
    #[inline]
    pub fn sum(&self) -> T::Sum {
        // SAFETY: the elements are valid.
        unsafe { kernels::sum(self.strided()) }
    }

    /// A contiguous copy in the default memory. Fails if that is exhausted.
    pub fn to_tensor(&self) -> Result<Tensor<T>> {
        self.to_tensor_in(DefaultMemory::default())
    }

    /// A contiguous copy in `memory`. Fails if that is exhausted.
    pub fn to_tensor_in<A: Allocator>(&self, memory: A) -> Result<Tensor<T, A>> {
        // SAFETY: the copy is new, has this shape, and is written whole.
        unsafe {
            let copy = Tensor::allocate(self.shape(), false, memory)?;
            kernels::convert::<T, T>(copy.strided(), self.strided());
            Ok(copy)
        }
    }
}

impl<'a, T: Element> ViewMut<'a, T> {
    /// # Safety
    /// The elements that `geometry` reaches from `base` are valid, distinct, and nobody else's for `'a`.
    #[inline]
    pub(super) unsafe fn new(base: NonNull<T>, geometry: Geometry) -> Self {
        Self { base, geometry, borrow: PhantomData }
    }

    /// Only for callers that consume `self`, and give the views that they make disjoint elements.
    #[inline]
    pub(super) fn with_geometry(&self, geometry: Geometry) -> Self {
        Self { base: self.base, geometry, borrow: PhantomData }
    }

    #[inline]
    fn strided(&self) -> Strided<'_, T> {
        Strided { base: self.base, geometry: &self.geometry }
    }

    /// Sees `values` as `shape`, in row-major order. Fails if their number differs.
    pub fn from_slice(shape: &[usize], values: &'a mut [T]) -> Result<Self> {
        require_len(shape, values.len())?;
        // SAFETY: the geometry covers exactly the slice.
        Ok(unsafe { Self::new(NonNull::from(values).cast(), Geometry::row_major(shape)) })
    }

    /// These elements, for reading.
    #[inline]
    pub fn view(&self) -> View<'_, T> {
        // SAFETY: nothing is written while `self` is borrowed.
        unsafe { View::new(self.base, self.geometry.clone()) }
    }

    /// These elements for a shorter time, so that this view outlasts a call that consumes one.
    #[inline]
    pub fn reborrow(&mut self) -> ViewMut<'_, T> {
        // SAFETY: `self` is unusable while it is borrowed.
        unsafe { ViewMut::new(self.base, self.geometry.clone()) }
    }

    /// The elements as a slice. Fails unless they are contiguous.
    #[inline]
    pub fn into_slice(self) -> Result<&'a mut [T]> {
        // SAFETY: the elements are this view's alone for `'a`, and it is consumed.
        Ok(unsafe { self.strided().contiguous()?.as_mut() })
    }

    /// The element at `index`, if there is one.
    #[inline]
    pub fn get_mut(&mut self, index: &[usize]) -> Option<&mut T> {
        // SAFETY: the position is one of the view's.
        self.geometry.position(index).map(|position| unsafe { self.base.add(position).as_mut() })
    }

    /// Sets every element to `value`.
    #[inline]
    pub fn fill(&mut self, value: T) {
        // SAFETY: the elements are this view's alone.
        unsafe { kernels::fill(self.strided(), value) }
    }

    /// Copies `source` in, converting as by [`Element::cast`]. Fails if the shapes differ.
    #[inline]
    pub fn copy_from<U: Element>(&mut self, source: &View<'_, U>) -> Result<()> {
        self.geometry.require_same_shape(&source.geometry)?;
        // SAFETY: the shapes are equal, and the elements are this view's alone.
        unsafe { kernels::convert(self.strided(), source.strided()) };
        Ok(())
    }
}

impl<T: Number> ViewMut<'_, T> {
    /// `self *= factor`.
    #[inline]
    pub fn scale(&mut self, factor: T) {
        // SAFETY: the elements are this view's alone.
        unsafe { kernels::scale(self.strided(), factor) }
    }

    /// `self += source`. Fails if the shapes differ.
    #[inline]
    pub fn add<U: Element>(&mut self, source: &View<'_, U>) -> Result<()> {
        self.add_scaled(1u8.cast(), source)
    }

    /// `self += factor * source`, in one pass. Fails if the shapes differ.
    ///
    /// ```
    /// # use tensorheap::tensor::{Tensor, View};
    /// let mut tensor = Tensor::full(&[2], 1.0f32);
    /// tensor.view_mut()?.add_scaled(0.5, &View::from_slice(&[2], &[2u8, 4])?)?;
    /// assert_eq!(tensor.as_slice()?, [2.0, 3.0]);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    #[inline]
    pub fn add_scaled<U: Element>(&mut self, factor: T, source: &View<'_, U>) -> Result<()> {
        self.geometry.require_same_shape(&source.geometry)?;
        // SAFETY: the shapes are equal, and the elements are this view's alone.
        unsafe { kernels::add_scaled(self.strided(), factor, source.strided()) };
        Ok(())
    }
}

/// Equal shapes and equal elements, however they are laid out.
impl<T: Element> PartialEq<View<'_, T>> for View<'_, T> {
    fn eq(&self, other: &View<'_, T>) -> bool {
        self.shape() == other.shape()
            && match self.is_contiguous() && other.is_contiguous() {
                true => self.as_slice().ok() == other.as_slice().ok(),
                false => self.iter().eq(other.iter()),
            }
    }
}

impl<T: Element> fmt::Debug for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?} ", T::DTYPE, self.shape())?;
        let mut list = f.debug_list();
        list.entries(self.iter().take(SHOWN));
        if self.len() > SHOWN { list.finish_non_exhaustive() } else { list.finish() }
    }
}

impl<T: Element> fmt::Debug for ViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}
