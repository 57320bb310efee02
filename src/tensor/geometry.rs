//! Where a tensor's elements lie in its storage.

use crate::{Error, Result};
use std::fmt;

/// The most axes that a tensor can have.
pub const MAX_RANK: usize = 32;

/// Up to this rank a shape needs no allocation. Each one more makes every tensor two words larger.
pub(super) const INLINE_RANK: usize = 5;

/// So many elements of the widest type still have a size that fits `isize`.
const MAX_ELEMENTS: usize = isize::MAX as usize / size_of::<f64>();

/// A shape, and the element at index `i` is at `offset + Σ i[axis] * strides[axis]`, counted in elements.
///
/// The product of the non-zero lengths is at most `MAX_ELEMENTS`. An empty geometry has offset 0 and
/// row-major strides. In a tensor, two indices meet at one element only along an axis of stride 0. Every
/// view of a geometry reaches only elements that it reaches.
#[derive(Clone)]
pub struct Geometry {
    axes: Axes,
    pub(super) offset: usize,
}

#[derive(Clone)]
enum Axes {
    Inline { rank: u8, shape: [usize; INLINE_RANK], strides: [isize; INLINE_RANK] },
    Boxed(Box<([usize; MAX_RANK], [isize; MAX_RANK])>, u8),
}

/// The number of elements in `shape`, if a tensor can have that shape.
#[inline(always)]
pub(crate) fn checked_len(shape: &[usize]) -> Result<usize> {
    let span = shape.iter().try_fold(1usize, |span, &len| span.checked_mul(len.max(1)));
    match span {
        Some(..=MAX_ELEMENTS) if shape.len() <= MAX_RANK => Ok(shape.iter().product()),
        _ => Err(impossible(shape)),
    }
}

#[cold]
fn impossible(shape: &[usize]) -> Error {
    Error::Shape(match shape.len() {
        rank @ ..=MAX_RANK => format!("shape {:?} overflows: it is too large to address", &shape[..rank]),
        rank => format!("shape {:?}.. has {rank} axes; the most is {MAX_RANK}", &shape[..MAX_RANK]),
    })
}

/// The loop has a fixed length so that the arrays stay in registers: a copy of what was just stored stalls.
#[inline(always)]
fn row_major_axes<const ROOM: usize>(shape: &[usize]) -> ([usize; ROOM], [isize; ROOM]) {
    let (mut lens, mut strides, mut stride) = ([0; ROOM], [0; ROOM], 1);
    for axis in (0..ROOM).rev() {
        if let Some(&len) = shape.get(axis) {
            (lens[axis], strides[axis]) = (len, stride);
            stride *= len.max(1) as isize;
        }
    }
    (lens, strides)
}

#[cold]
fn boxed_row_major(shape: &[usize]) -> Box<([usize; MAX_RANK], [isize; MAX_RANK])> {
    Box::new(row_major_axes(shape))
}

impl Geometry {
    /// Row-major, from the start of the storage.
    #[inline]
    pub(crate) fn contiguous(shape: &[usize]) -> Result<Self> {
        checked_len(shape)?;
        Ok(Self::row_major(shape))
    }

    /// As [`Self::contiguous`], for a shape that has been checked.
    #[inline(always)]
    pub(super) fn row_major(shape: &[usize]) -> Self {
        let rank = shape.len() as u8;
        if shape.len() > INLINE_RANK {
            return Self { axes: Axes::Boxed(boxed_row_major(shape), rank), offset: 0 };
        }
        let (shape, strides) = row_major_axes(shape);
        Self { axes: Axes::Inline { rank, shape, strides }, offset: 0 }
    }

    /// From a length and a stride for each axis, whose shape has been checked.
    pub(super) fn from_axes(offset: usize, axes: impl Iterator<Item = (usize, isize)> + Clone) -> Self {
        let mut geometry = Self { offset, ..Self::blank(axes.clone().count()) };
        let (shape, strides) = geometry.axes_mut();
        for (axis, (len, stride)) in axes.enumerate() {
            (shape[axis], strides[axis]) = (len, stride);
        }
        if geometry.len() == 0 { Self::row_major(geometry.shape()) } else { geometry }
    }

    #[inline]
    fn blank(rank: usize) -> Self {
        let axes = if rank <= INLINE_RANK {
            Axes::Inline { rank: rank as u8, shape: [0; _], strides: [0; _] }
        } else {
            Axes::Boxed(Box::new(([0; _], [0; _])), rank as u8)
        };
        Self { axes, offset: 0 }
    }

    #[inline]
    fn axes_mut(&mut self) -> (&mut [usize], &mut [isize]) {
        match &mut self.axes {
            Axes::Inline { shape, strides, .. } => (shape, strides),
            Axes::Boxed(both, _) => (&mut both.0, &mut both.1),
        }
    }

    #[inline]
    pub(crate) fn shape(&self) -> &[usize] {
        match &self.axes {
            Axes::Inline { rank, shape, .. } => &shape[..usize::from(*rank)],
            Axes::Boxed(both, rank) => &both.0[..usize::from(*rank)],
        }
    }

    #[inline]
    pub(crate) fn strides(&self) -> &[isize] {
        match &self.axes {
            Axes::Inline { rank, strides, .. } => &strides[..usize::from(*rank)],
            Axes::Boxed(both, rank) => &both.1[..usize::from(*rank)],
        }
    }

    /// Where the first element is.
    #[inline]
    pub(crate) fn offset(&self) -> usize {
        self.offset
    }

    /// Each axis's length and stride.
    #[inline]
    pub(crate) fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + ExactSizeIterator + Clone {
        self.shape().iter().copied().zip(self.strides().iter().copied())
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// The number of elements, if they lie in row-major order with no gaps.
    #[inline]
    pub(crate) fn contiguous_len(&self) -> Option<usize> {
        self.axes().rev().try_fold(1, |span: usize, (len, stride)| {
            (len == 1 || span == 0 || stride == span as isize).then_some(span * len)
        })
    }

    #[inline]
    pub(crate) fn is_contiguous(&self) -> bool {
        self.contiguous_len().is_some()
    }

    /// Whether several indices name one element.
    #[inline]
    pub(crate) fn is_broadcast(&self) -> bool {
        self.axes().any(|(len, stride)| stride == 0 && len > 1)
    }

    /// Where the element at `index` is, if there is one.
    #[inline]
    pub(super) fn position(&self, index: &[usize]) -> Option<usize> {
        if index.len() != self.shape().len() {
            return None;
        }
        self.axes().zip(index).try_fold(self.offset, |position, ((len, stride), &at)| {
            (at < len).then(|| position.wrapping_add_signed(at as isize * stride))
        })
    }

    /// Every element's position, in row-major order.
    pub(crate) fn positions(&self) -> impl ExactSizeIterator<Item = usize> + use<> {
        let (geometry, mut index, mut next) = (self.clone(), [0; MAX_RANK], self.offset);
        (0..self.len()).map(move |_| {
            let position = next;
            for (at, (len, stride)) in index.iter_mut().zip(geometry.axes().rev()) {
                *at += 1;
                if *at < len {
                    next = next.wrapping_add_signed(stride);
                    break;
                }
                *at = 0;
                next = next.wrapping_add_signed(-stride * (len as isize - 1));
            }
            position
        })
    }

    #[inline]
    pub(crate) fn require_same_shape(&self, source: &Self) -> Result<()> {
        if self.shape().iter().eq(source.shape()) {
            return Ok(());
        }
        Err(shape_error(format_args!("expected shape {:?}, found {:?}", self.shape(), source.shape())))
    }

    /// The number of elements, for a caller that needs them as one slice.
    #[inline]
    pub(crate) fn require_contiguous(&self) -> Result<usize> {
        self.contiguous_len()
            .ok_or_else(|| shape_error(format_args!("{self:?} is not contiguous; make a contiguous copy")))
    }
}

#[cold]
pub(super) fn shape_error(cause: fmt::Arguments<'_>) -> Error {
    Error::Shape(cause.to_string())
}

impl fmt::Debug for Geometry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shape {:?} with strides {:?}", self.shape(), self.strides())
    }
}
