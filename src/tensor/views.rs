//! Shape queries and views, the same for owned and borrowed tensors.

use super::{AnyTensor, Element, Memory, Tensor, View, ViewMut};
use crate::Result;
use std::ops::RangeBounds;

/// A doc example in which `x` is `[[0, 1, 2], [3, 4, 5]]`, as the type that `$access` turns a tensor into.
macro_rules! example {
    ($access:literal, $($line:literal),+) => {
        concat!(
            "\n```\n# use tensorheap::tensor::*;\n# #[allow(unused_mut)]\n",
            "let mut tensor = Tensor::from_slice(&[2, 3], &[0, 1, 2, 3, 4, 5]);\nlet x = ", $access, ";\n",
            $($line, "\n",)+ "# Ok::<(), tensorheap::Error>(())\n```"
        )
    };
}

macro_rules! shape_queries {
    ($access:literal) => {
        /// The length of each axis. A scalar has none.
        #[doc = example!($access, "assert_eq!(x.shape(), [2, 3]);")]
        #[inline]
        pub fn shape(&self) -> &[usize] {
            self.geometry.shape()
        }

        /// How many elements apart the neighbours along each axis lie: 0 in a broadcast, negative if reversed.
        #[doc = example!($access, "assert_eq!(x.strides(), [3, 1]);")]
        #[inline]
        pub fn strides(&self) -> &[isize] {
            self.geometry.strides()
        }

        /// The number of axes.
        #[doc = example!($access, "assert_eq!(x.rank(), 2);")]
        #[inline]
        pub fn rank(&self) -> usize {
            self.shape().len()
        }

        /// The number of elements.
        #[doc = example!($access, "assert_eq!(x.len(), 6);")]
        #[doc(alias = "numel")]
        #[inline]
        pub fn len(&self) -> usize {
            self.geometry.len()
        }

        /// Whether some axis has length 0.
        #[doc = example!($access, "assert!(x.slice(0, ..0, 1)?.is_empty());")]
        #[inline]
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }

        /// Whether the elements lie in row-major order with no gaps.
        #[doc = example!($access, "assert!(!x.transpose(0, 1)?.is_contiguous());")]
        #[inline]
        pub fn is_contiguous(&self) -> bool {
            self.geometry.is_contiguous()
        }
    };
}

/// With `&` the views stand beside their original; without, they take its place.
macro_rules! views {
    ($access:literal $(, $by:tt)?) => {
        /// The same elements, in row-major order, under another shape. Fails where that would need a copy.
        #[doc = example!($access, "assert_eq!(x.reshape(&[3, 1, 2])?.shape(), [3, 1, 2]);")]
        pub fn reshape($($by)? self, shape: &[usize]) -> Result<Self> {
            Ok(self.with_geometry(self.geometry.reshape(shape)?))
        }

        /// With two axes swapped.
        #[doc = example!($access, "assert_eq!(x.transpose(0, 1)?.shape(), [3, 2]);")]
        pub fn transpose($($by)? self, first: usize, second: usize) -> Result<Self> {
            Ok(self.with_geometry(self.geometry.transpose(first, second)?))
        }

        /// With the axes in a new order: axis `i` of the view is axis `order[i]` of this.
        #[doc = example!($access, "assert_eq!(x.unsqueeze(0)?.permute(&[2, 0, 1])?.shape(), [3, 1, 2]);")]
        pub fn permute($($by)? self, order: &[usize]) -> Result<Self> {
            Ok(self.with_geometry(self.geometry.permute(order)?))
        }

        /// Every `step`th index of `range` along `axis`. A negative step starts from the range's end.
        #[doc = example!($access, "assert_eq!(x.slice(1, 0..3, -2)?.strides(), [3, -2]);")]
        #[doc(alias("narrow", "flip"))]
        pub fn slice($($by)? self, axis: usize, range: impl RangeBounds<usize>, step: isize) -> Result<Self> {
            Ok(self.with_geometry(self.geometry.slice(axis, range, step)?))
        }

        /// What lies at `index` along `axis`, without that axis.
        #[doc = example!($access, "assert_eq!(x.select(0, 1)?.shape(), [3]);")]
        pub fn select($($by)? self, axis: usize, index: usize) -> Result<Self> {
            Ok(self.with_geometry(self.geometry.select(axis, index)?))
        }

        /// What lies before `index` along `axis`, and the rest.
        #[doc = example!($access, "let (left, right) = x.split_at(1, 1)?;",
            "assert_eq!((left.len(), right.len()), (2, 4));")]
        pub fn split_at($($by)? self, axis: usize, index: usize) -> Result<(Self, Self)> {
            let (before, rest) = (self.geometry.slice(axis, ..index, 1)?, self.geometry.slice(axis, index.., 1)?);
            Ok((self.with_geometry(before), self.with_geometry(rest)))
        }

        /// Pieces of `size` along `axis`. The last may be shorter.
        #[doc = example!($access, "let widths: Vec<_> = x.split(1, 2)?.map(|piece| piece.shape()[1]).collect();",
            "assert_eq!(widths, [2, 1]);")]
        #[doc(alias = "chunk")]
        pub fn split($($by)? self, axis: usize, size: usize) -> Result<impl ExactSizeIterator<Item = Self>> {
            Ok(self.geometry.split(axis, size)?.map(move |piece| self.with_geometry(piece)))
        }

        /// Without `axis`, which must have length 1.
        #[doc = example!($access, "assert_eq!(x.slice(0, ..1, 1)?.squeeze(0)?.shape(), [3]);")]
        pub fn squeeze($($by)? self, axis: usize) -> Result<Self> {
            Ok(self.with_geometry(self.geometry.squeeze(axis)?))
        }

        /// With a new axis of length 1 at `axis`.
        #[doc = example!($access, "assert_eq!(x.unsqueeze(1)?.shape(), [2, 1, 3]);")]
        pub fn unsqueeze($($by)? self, axis: usize) -> Result<Self> {
            Ok(self.with_geometry(self.geometry.unsqueeze(axis)?))
        }

        $(
        /// Repeated along new leading axes and axes of length 1, as in NumPy. It cannot be written to.
        #[doc = example!($access, "assert_eq!(x.broadcast(&[4, 2, 3])?.strides(), [0, 3, 1]);")]
        #[doc(alias = "expand")]
        pub fn broadcast($by self, shape: &[usize]) -> Result<Self> {
            Ok(self.with_geometry(self.geometry.broadcast(shape)?))
        }
        )?
    };
}

impl<M: Memory> AnyTensor<M> {
    shape_queries!("&tensor");
}

/// Views that share the storage. Each fails with [`Error::Shape`](crate::Error::Shape), showing the shapes.
impl<M: Memory + Clone> AnyTensor<M> {
    views!("AnyTensor::from(tensor)", &);
}

/// Views that share the storage. Each fails with [`Error::Shape`](crate::Error::Shape), showing the shapes.
impl<T: Element, M: Memory + Clone> Tensor<T, M> {
    views!("&tensor", &);
}

/// The shape, and further views. Each view fails with [`Error::Shape`](crate::Error::Shape).
impl<T: Element> View<'_, T> {
    shape_queries!("tensor.view()");
    views!("tensor.view()", &);
}

/// The shape, and further views, which consume this one: [`reborrow`](Self::reborrow) to keep it. Each view
/// fails with [`Error::Shape`](crate::Error::Shape).
impl<T: Element> ViewMut<'_, T> {
    shape_queries!("tensor.view_mut()?");
    views!("tensor.view_mut()?");
}
