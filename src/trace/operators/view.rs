//! Shapes and strides of the builder's tensors, following PyTorch's rules for what copies.

use std::cmp::Reverse;

/// A shape and its strides, in elements. Products saturate: the trace refuses such sizes anyway.
#[derive(Clone, Debug, Default)]
pub(super) struct View {
    pub shape: Vec<u64>,
    pub strides: Vec<u64>,
}

impl View {
    pub(super) fn contiguous(shape: &[u64]) -> Self {
        Self::packed(shape, (0..shape.len()).rev())
    }

    /// No gaps, with the dimensions in this order from the fastest to the slowest.
    fn packed(shape: &[u64], order: impl Iterator<Item = usize>) -> Self {
        let mut strides = vec![0; shape.len()];
        let mut stride = 1u64;
        for dim in order {
            strides[dim] = stride;
            stride = stride.saturating_mul(shape[dim].max(1));
        }
        Self { shape: shape.to_vec(), strides }
    }

    /// The layout of an elementwise result: no gaps, and the dimensions in the same order in memory.
    pub(super) fn repacked(&self) -> Self {
        let mut order: Vec<usize> = (0..self.shape.len()).collect();
        if self.dims().all(|(_, stride)| stride != 0) {
            order.sort_by_key(|&dim| Reverse(self.strides[dim]));
        }
        Self::packed(&self.shape, order.into_iter().rev())
    }

    pub(super) fn elements(&self) -> u64 {
        self.shape.iter().fold(1, |count, &extent| count.saturating_mul(extent))
    }

    /// The extent and stride of each dimension whose stride matters, fastest first.
    fn dims(&self) -> impl Iterator<Item = (u64, u64)> {
        self.shape.iter().copied().zip(self.strides.iter().copied()).rev().filter(|&(extent, _)| extent != 1)
    }

    pub(super) fn is_contiguous(&self) -> bool {
        self.elements() == 0 || self.dims().eq(Self::contiguous(&self.shape).dims())
    }

    /// The same elements in another shape with as many, unless that needs a copy.
    pub(super) fn reshaped(&self, shape: &[u64]) -> Option<Self> {
        let mut result = Self::contiguous(shape);
        if self.elements() == 0 {
            return Some(result);
        }
        let mut old = self.dims();
        // What is left of the current run of evenly spaced elements, and their spacing.
        let (mut left, mut stride) = (1u64, 1u64);
        for (dim, &extent) in shape.iter().enumerate().rev() {
            while !left.is_multiple_of(extent) {
                let (next_extent, next_stride) = old.next()?;
                if left == 1 {
                    stride = next_stride;
                } else if next_stride != stride.saturating_mul(left) {
                    return None;
                }
                left = left.saturating_mul(next_extent);
            }
            result.strides[dim] = stride;
            (left, stride) = (left / extent, stride.saturating_mul(extent));
        }
        Some(result)
    }

    pub(super) fn permuted(&self, order: &[usize]) -> Option<Self> {
        let rank = self.shape.len();
        let pick = |values: &[u64]| order.iter().map(|&dim| values[dim]).collect();
        (order.len() == rank && (0..rank).all(|dim| order.contains(&dim)))
            .then(|| Self { shape: pick(&self.shape), strides: pick(&self.strides) })
    }

    pub(super) fn expanded(&self, shape: &[u64]) -> Option<Self> {
        let mut strides = vec![0; shape.len().checked_sub(self.shape.len())?];
        for (dim, &extent) in shape[strides.len()..].iter().enumerate() {
            strides.push(match self.shape[dim] {
                own if own == extent => self.strides[dim],
                1 => 0,
                _ => return None,
            });
        }
        Some(Self { shape: shape.to_vec(), strides })
    }

    /// Every `step`th of `span` elements along a dimension.
    pub(super) fn sliced(&self, dim: usize, span: u64, step: u64) -> Self {
        let mut view = self.clone();
        view.shape[dim] = span.div_ceil(step);
        view.strides[dim] = view.strides[dim].saturating_mul(step);
        view
    }
}

/// The shape that these broadcast to, if they agree.
pub(super) fn broadcast<'a>(shapes: impl Iterator<Item = &'a [u64]>) -> Option<Vec<u64>> {
    let mut reversed = Vec::new();
    for shape in shapes {
        reversed.resize(reversed.len().max(shape.len()), 1);
        for (result, &extent) in reversed.iter_mut().zip(shape.iter().rev()) {
            if *result == 1 {
                *result = extent;
            } else if extent != 1 && extent != *result {
                return None;
            }
        }
    }
    reversed.reverse();
    Some(reversed)
}
