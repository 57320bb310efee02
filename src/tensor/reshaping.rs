//! The arithmetic of views: from one geometry, another over the same storage.

use super::geometry::{Geometry, MAX_RANK, checked_len, shape_error};
use crate::{Error, Result};
use std::ops::{Bound, RangeBounds};

impl Geometry {
    fn axis(&self, axis: usize) -> Result<(usize, isize)> {
        self.axes().nth(axis).ok_or_else(|| self.no_axis(axis))
    }

    fn no_axis(&self, axis: usize) -> Error {
        shape_error(format_args!("shape {:?} has no axis {axis}", self.shape()))
    }

    /// With `removed` axes from `axis` on replaced by `added`, and the first element `moved`.
    fn spliced(&self, axis: usize, removed: usize, added: Option<(usize, isize)>, moved: isize) -> Self {
        let axes = self.axes().take(axis).chain(added).chain(self.axes().skip(axis + removed));
        Self::from_axes(self.offset.wrapping_add_signed(moved), axes)
    }

    pub(super) fn reshape(&self, shape: &[usize]) -> Result<Self> {
        if checked_len(shape)? != self.len() {
            return Err(shape_error(format_args!("cannot reshape {:?} to {shape:?}", self.shape())));
        }
        if self.len() == 0 {
            return Ok(Self::row_major(shape));
        }
        // From the innermost axis out, cut each new axis from a run of evenly spaced elements, and extend
        // the run with the next old axis only if that continues it.
        let needs_copy =
            || shape_error(format_args!("reshaping {self:?} to {shape:?} needs a contiguous copy"));
        let mut old = self.axes().rev().filter(|&(len, _)| len > 1);
        let mut strides = [0; MAX_RANK];
        let (mut run, mut stride) = (1, 1);
        for (axis, &len) in shape.iter().enumerate().rev() {
            while run % len != 0 {
                let (old_len, old_stride) = old.next().ok_or_else(needs_copy)?;
                if run == 1 {
                    stride = old_stride;
                } else if old_stride != stride * run as isize {
                    return Err(needs_copy());
                }
                run *= old_len;
            }
            strides[axis] = stride;
            run /= len;
            stride *= len as isize;
        }
        Ok(Self::from_axes(self.offset, shape.iter().copied().zip(strides)))
    }

    pub(super) fn transpose(&self, first: usize, second: usize) -> Result<Self> {
        let (one, other) = (self.axis(first)?, self.axis(second)?);
        let axes = self.axes().enumerate().map(|(axis, same)| match axis {
            _ if axis == first => other,
            _ if axis == second => one,
            _ => same,
        });
        Ok(Self::from_axes(self.offset, axes))
    }

    pub(super) fn permute(&self, order: &[usize]) -> Result<Self> {
        let (shape, strides) = (self.shape(), self.strides());
        if order.len() != shape.len() || !(0..shape.len()).all(|axis| order.contains(&axis)) {
            return Err(shape_error(format_args!("{order:?} is not an order of the axes of {shape:?}")));
        }
        Ok(Self::from_axes(self.offset, order.iter().map(|&axis| (shape[axis], strides[axis]))))
    }

    pub(super) fn slice(&self, axis: usize, range: impl RangeBounds<usize>, step: isize) -> Result<Self> {
        let (len, stride) = self.axis(axis)?;
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => len,
        };
        if start > end || end > len || step == 0 {
            let shape = self.shape();
            return Err(shape_error(format_args!(
                "cannot take {start}..{end} in steps of {step} from axis {axis} of shape {shape:?}"
            )));
        }
        let count = (end - start).div_ceil(step.unsigned_abs());
        let first = if step > 0 { start } else { end.saturating_sub(1) };
        // A step that is never taken can be large enough to overflow.
        let stepped = if count > 1 { stride * step } else { stride };
        Ok(self.spliced(axis, 1, Some((count, stepped)), first as isize * stride))
    }

    pub(super) fn select(&self, axis: usize, index: usize) -> Result<Self> {
        self.slice(axis, index..=index, 1)?.squeeze(axis)
    }

    /// Disjoint pieces of `size` along `axis`; the last may be shorter.
    pub(super) fn split(
        &self,
        axis: usize,
        size: usize,
    ) -> Result<impl ExactSizeIterator<Item = Self> + use<>> {
        let (len, stride) = self.axis(axis)?;
        if size == 0 {
            return Err(shape_error(format_args!("cannot split shape {:?} into pieces of 0", self.shape())));
        }
        let whole = self.clone();
        Ok((0..len).step_by(size).map(move |start| {
            whole.spliced(axis, 1, Some((size.min(len - start), stride)), start as isize * stride)
        }))
    }

    pub(super) fn squeeze(&self, axis: usize) -> Result<Self> {
        match self.axis(axis)? {
            (1, _) => Ok(self.spliced(axis, 1, None, 0)),
            _ => Err(shape_error(format_args!("axis {axis} of shape {:?} is not of length 1", self.shape()))),
        }
    }

    pub(super) fn unsqueeze(&self, axis: usize) -> Result<Self> {
        match self.shape().len() {
            rank if axis > rank => Err(self.no_axis(axis)),
            MAX_RANK => Err(shape_error(format_args!("shape {:?} has no room for an axis", self.shape()))),
            _ => Ok(self.spliced(axis, 0, Some((1, 1)), 0)),
        }
    }

    pub(super) fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        checked_len(shape)?;
        let suits = |(&from, &to): (&usize, &usize)| from == to || from == 1;
        if shape.len() < self.shape().len() || !self.shape().iter().rev().zip(shape.iter().rev()).all(suits) {
            return Err(shape_error(format_args!("cannot broadcast {:?} to {shape:?}", self.shape())));
        }
        let old = std::iter::repeat_n((1, 0), shape.len() - self.shape().len()).chain(self.axes());
        let axes = old.zip(shape).map(|((from, stride), &to)| (to, if from == to { stride } else { 0 }));
        Ok(Self::from_axes(self.offset, axes))
    }
}
