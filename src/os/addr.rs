//! Addresses and ranges of them.

use std::ops::{Add, Sub};
use std::ptr;

/// An address in memory that the kernel mapped for us.
///
/// Addresses and the lengths added to them are below [`super::ADDRESS_LIMIT`], so sums cannot overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub(crate) struct Addr(pub usize);

impl Addr {
    #[inline]
    pub fn of<T>(pointer: *mut T) -> Self {
        Self(pointer.expose_provenance())
    }

    #[inline]
    pub fn as_ptr<T>(self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.0)
    }

    /// The distance from the last multiple of `align`, a power of two.
    pub fn offset_in(self, align: usize) -> usize {
        self.0 & (align - 1)
    }

    pub fn align_down(self, align: usize) -> Self {
        self - self.offset_in(align)
    }

    pub fn align_up(self, align: usize) -> Self {
        (self + (align - 1)).align_down(align)
    }
}

impl Add<usize> for Addr {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes)
    }
}

impl Sub<usize> for Addr {
    type Output = Self;

    fn sub(self, bytes: usize) -> Self {
        Self(self.0 - bytes)
    }
}

impl Sub for Addr {
    type Output = usize;

    fn sub(self, earlier: Self) -> usize {
        self.0 - earlier.0
    }
}

/// The addresses from `start` up to `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub start: Addr,
    pub end: Addr,
}

impl Extent {
    pub const EMPTY: Self = Self { start: Addr(0), end: Addr(0) };

    pub fn new(start: Addr, len: usize) -> Self {
        Self { start, end: start + len }
    }

    /// Empty if `end` is not after `start`.
    pub fn between(start: Addr, end: Addr) -> Self {
        Self { start, end: end.max(start) }
    }

    pub fn len(self) -> usize {
        self.end - self.start
    }

    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    pub fn covers(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    pub fn overlap(self, other: Self) -> Self {
        Self::between(self.start.max(other.start), self.end.min(other.end))
    }

    /// The whole aligned units inside.
    pub fn inner(self, unit: usize) -> Self {
        Self::between(self.start.align_up(unit), self.end.align_down(unit))
    }

    /// The aligned units that it touches.
    pub fn outer(self, unit: usize) -> Self {
        Self { start: self.start.align_down(unit), end: self.end.align_up(unit) }
    }

    /// Its pieces between multiples of `unit`.
    pub fn cut(self, unit: usize) -> impl Iterator<Item = Self> + Clone {
        let end = if self.is_empty() { Addr(0) } else { self.end };
        (self.start.align_down(unit).0..end.0)
            .step_by(unit)
            .map(move |at| self.overlap(Self::new(Addr(at), unit)))
    }

    /// What is left before and after `part`.
    pub fn around(self, part: Self) -> [Self; 2] {
        [
            Self::between(self.start, part.start.min(self.end)),
            Self::between(part.end.max(self.start), self.end),
        ]
    }
}
