//! Visiting strided elements in the order that memory likes, as rows that vectorise.

use super::geometry::INLINE_RANK;
use super::tile::{TILE, Window, gather};
use super::{Element, Geometry};
use multiversion::multiversion;
use smallvec::SmallVec;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::slice;

/// A shorter run is done in place, one element at a time: choosing and calling vector code would cost more.
const SHORT_RUN: usize = 16;
/// How much of a thin plane is done at a time. More makes longer runs, but they must stay in the cache.
const STRIP: usize = 512;

/// Host elements: those that `geometry` reaches from `base`.
pub(super) struct Strided<'a, T> {
    pub(super) base: NonNull<T>,
    pub(super) geometry: &'a Geometry,
}

impl<'a, T> Strided<'a, T> {
    #[inline]
    pub(super) fn uninit(self) -> Strided<'a, MaybeUninit<T>> {
        Strided { base: self.base.cast(), geometry: self.geometry }
    }

    /// The elements as one slice, if they are one.
    #[inline]
    pub(super) fn contiguous(&self) -> crate::Result<NonNull<[T]>> {
        let len = self.geometry.require_contiguous()?;
        // SAFETY: the offset is that of an element, or 0.
        Ok(NonNull::slice_from_raw_parts(unsafe { self.base.add(self.geometry.offset()) }, len))
    }

    #[inline]
    fn first(&self) -> *mut T {
        self.base.as_ptr().wrapping_add(self.geometry.offset())
    }
}

/// One loop over two operands: its length, and how far each moves in a step.
#[derive(Clone, Copy)]
struct Loop {
    len: usize,
    target: isize,
    source: isize,
}

const ONCE: Loop = Loop { len: 1, target: 1, source: 1 };

/// The fewest loops that pair the elements of two non-empty geometries, moving forwards through the target.
struct Nest {
    inner: Loop,
    /// Innermost first.
    outer: SmallVec<[Loop; INLINE_RANK]>,
    /// Where the loops start, from each operand's first element.
    start: (isize, isize),
}

impl Nest {
    fn new(target: &Geometry, source: &Geometry) -> Self {
        let mut start = (0, 0);
        let mut loops = SmallVec::<[Loop; INLINE_RANK]>::new();
        for ((len, target), &source) in target.axes().zip(source.strides()).filter(|((len, _), _)| *len > 1) {
            if target < 0 {
                let last = len as isize - 1;
                start = (start.0 + last * target, start.1 + last * source);
            }
            loops.push(Loop { len, target: target.abs(), source: if target < 0 { -source } else { source } });
        }
        // Only a sum can have a broadcast "target"; its repeats go outermost.
        loops.sort_unstable_by_key(|axis| (axis.target == 0, axis.target));
        loops.dedup_by(|outer, inner| {
            let span = inner.len as isize;
            let continues = outer.target == inner.target * span && outer.source == inner.source * span;
            inner.len *= if continues { outer.len } else { 1 };
            continues
        });
        let inner = if loops.is_empty() { ONCE } else { loops.remove(0) };
        Self { inner, outer: loops, start }
    }

    /// Takes out the loop along which the source is densest, if the inner loop jumps about in it.
    fn take_transposed(&mut self) -> Option<Loop> {
        let moving = self.outer.iter().enumerate().filter(|(_, axis)| axis.source != 0);
        let (index, densest) = moving.min_by_key(|(_, axis)| axis.source.abs())?;
        (densest.source.abs() < self.inner.source.abs()).then(|| self.outer.remove(index))
    }

    /// Calls `visit` with the two offsets at which each run of the inner loop starts.
    fn for_each_start(&self, visit: &mut dyn FnMut(isize, isize)) {
        fn descend(loops: &[Loop], at: (isize, isize), visit: &mut dyn FnMut(isize, isize)) {
            let Some((outer, rest)) = loops.split_last() else { return visit(at.0, at.1) };
            for step in 0..outer.len as isize {
                descend(rest, (at.0 + step * outer.target, at.1 + step * outer.source), visit);
            }
        }
        descend(&self.outer, self.start, visit);
    }
}

/// Calls `visit` with the start, length and stride of runs that cover `elements`, in no promised order.
#[inline]
pub(super) fn for_each_run<T>(elements: Strided<'_, T>, mut visit: impl FnMut(*mut T, usize, isize)) {
    let first = elements.first();
    if let Some(len) = elements.geometry.contiguous_len() {
        return visit(first, len, 1);
    }
    let nest = Nest::new(elements.geometry, elements.geometry);
    nest.for_each_start(&mut |at, _| visit(first.wrapping_offset(at), nest.inner.len, nest.inner.target));
}

/// Applies `op` to each element of `target`.
///
/// # Safety
/// The elements are valid, distinct, and not in use by anyone else.
#[inline]
pub(super) unsafe fn update<T>(target: Strided<'_, T>, op: impl Fn(&mut T) + Copy) {
    for_each_run(target, |start, len, stride| match stride {
        // SAFETY: a run of the target's elements.
        1 if len >= SHORT_RUN => update_row(unsafe { slice::from_raw_parts_mut(start, len) }, op),
        // SAFETY: as above.
        _ => (0..len as isize).for_each(|step| op(unsafe { &mut *start.offset(step * stride) })),
    });
}

/// Applies `op` to each element of `target` and its partner in `source`.
///
/// # Safety
/// The shapes are equal and the elements valid. The target's are distinct, and not in use by anyone else.
#[inline]
pub(super) unsafe fn zip<T, U: Element>(
    target: Strided<'_, T>,
    source: Strided<'_, U>,
    op: impl Fn(&mut T, U) + Copy,
) {
    // SAFETY: the caller's contract.
    unsafe {
        match target.geometry.contiguous_len() {
            Some(len) if source.geometry.is_contiguous() => {
                zip_run(target.first(), source.first(), Loop { len, ..ONCE }, op)
            }
            _ => zip_strided(target, source, op),
        }
    }
}

/// # Safety
/// As for [`zip`], and the operands are not empty.
unsafe fn zip_strided<T, U: Element>(
    target: Strided<'_, T>,
    source: Strided<'_, U>,
    op: impl Fn(&mut T, U) + Copy,
) {
    let mut nest = Nest::new(target.geometry, source.geometry);
    let across = nest.take_transposed();
    // SAFETY: the nest's loops reach exactly the operands' elements.
    nest.for_each_start(&mut |to, from| unsafe {
        let (to, from) = (target.first().offset(to), source.first().offset(from));
        match across {
            Some(across) if across.len < SHORT_RUN => zip_strips(to, from, nest.inner, across, op),
            Some(across) if nest.inner.len < SHORT_RUN => zip_strips(to, from, across, nest.inner, op),
            Some(across) => zip_tiles(to, from, nest.inner, across, op),
            None => zip_run(to, from, nest.inner, op),
        };
    });
}

/// # Safety
/// As for [`zip`], of the elements that `run` reaches.
#[inline]
unsafe fn zip_run<T, U: Element>(to: *mut T, from: *const U, run: Loop, op: impl Fn(&mut T, U) + Copy) {
    // SAFETY: the caller's contract.
    unsafe {
        if (run.target, run.source) == (1, 1) && run.len >= SHORT_RUN {
            return zip_row(slice::from_raw_parts_mut(to, run.len), slice::from_raw_parts(from, run.len), op);
        }
        for step in 0..run.len as isize {
            op(&mut *to.offset(step * run.target), *from.offset(step * run.source));
        }
    }
}

/// A plane that is too thin for tiles, such as an image's pixels by its channels.
///
/// # Safety
/// As for [`zip`], of the elements that the two loops reach.
unsafe fn zip_strips<T, U: Element>(
    to: *mut T,
    from: *const U,
    long: Loop,
    short: Loop,
    op: impl Fn(&mut T, U) + Copy,
) {
    for start in (0..long.len).step_by(STRIP) {
        let (run, start) = (Loop { len: STRIP.min(long.len - start), ..long }, start as isize);
        for line in 0..short.len as isize {
            // SAFETY: the run stays inside both loops.
            unsafe {
                let to = to.offset(start * long.target + line * short.target);
                zip_run(to, from.offset(start * long.source + line * short.source), run, op)
            };
        }
    }
}

/// A plane whose target is dense `along` one loop, and whose source is dense `across` it.
///
/// Each tile of the source is first copied to the stack. Walking it in place would keep a line open for each
/// row, and at a power-of-two stride those all fall into one cache set.
///
/// # Safety
/// As for [`zip`], of the elements that the two loops reach.
unsafe fn zip_tiles<T, U: Element>(
    to: *mut T,
    from: *const U,
    along: Loop,
    across: Loop,
    op: impl Fn(&mut T, U) + Copy,
) {
    let mut buffer = [[MaybeUninit::<U>::uninit(); TILE]; TILE];
    let tile = buffer.as_mut_ptr().cast::<U>();
    for top in (0..across.len).step_by(TILE) {
        for left in (0..along.len).step_by(TILE) {
            let (height, width) = (TILE.min(across.len - top), TILE.min(along.len - left));
            let (top, left) = (top as isize, left as isize);
            // SAFETY: rows and columns stay inside both loops and the tile, and each place in the tile is
            // written before it is read.
            unsafe {
                let first = from.offset(top * across.source + left * along.source);
                gather(tile, Window { first, height, width, down: across.source, right: along.source });
                for row in 0..height {
                    let to = to.offset((top + row as isize) * across.target + left * along.target);
                    zip_run(to, tile.add(row * TILE), Loop { len: width, source: 1, ..along }, op);
                }
            }
        }
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub(super) fn update_row<T, F: Fn(&mut T)>(row: &mut [T], op: F) {
    for element in row {
        op(element);
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn zip_row<T, U: Element, F: Fn(&mut T, U)>(target: &mut [T], source: &[U], op: F) {
    for (to, &from) in target.iter_mut().zip(source) {
        op(to, from);
    }
}
