//! The host's element-wise kernels and its sum.
//!
//! They multiply and add separately, in an order that does not depend on the instruction set, so every CPU
//! gives the same bits.
//!
//! Each is unsafe for the same reasons: shapes must be equal, what is read must be initialised, and a
//! target's elements must be distinct and in use by nobody else.
#![allow(clippy::missing_safety_doc)]

use super::element::sealed::{Arithmetic, Convert};
use super::walk::{Strided, for_each_run, update, zip};
use super::{Element, Number};
use multiversion::multiversion;

/// Independent running sums: enough to hide the latency of an addition in the widest vectors.
const LANES: usize = 64;
/// Elements summed in narrow lanes before they join the wide total. More is faster, and loses more digits.
const SUM_BLOCK: usize = 128 * LANES;

#[inline]
pub(super) unsafe fn fill<T: Element>(target: Strided<'_, T>, value: T) {
    // SAFETY: the caller's contract.
    unsafe { update(target.uninit(), move |to| _ = to.write(value)) }
}

#[inline]
pub(super) unsafe fn convert<T: Element, U: Element>(target: Strided<'_, T>, source: Strided<'_, U>) {
    // SAFETY: the caller's contract. No two element types have the same `DTYPE`.
    unsafe {
        if const { T::DTYPE as u8 == U::DTYPE as u8 } {
            // Not through a cast, which need not keep the bits of a NaN.
            let source = Strided { base: source.base.cast::<T>(), geometry: source.geometry };
            zip(target.uninit(), source, |to, from| _ = to.write(from));
        } else {
            zip(target.uninit(), source, |to, from| _ = to.write(from.cast()));
        }
    }
}

#[inline]
pub(super) unsafe fn scale<T: Number>(target: Strided<'_, T>, factor: T) {
    // SAFETY: the caller's contract.
    unsafe { update(target, move |to| *to = to.times(factor)) }
}

pub(super) unsafe fn divide<T: Number>(target: Strided<'_, T>, divisor: f64) {
    // SAFETY: the caller's contract.
    unsafe { update(target, move |to| *to = (to.cast::<f64>() / divisor).cast()) }
}

pub(super) unsafe fn all_finite<T: Element>(source: Strided<'_, T>) -> bool {
    let mut finite = true;
    // SAFETY: the caller's contract, for a run of the source's elements.
    for_each_run(source, |start, len, stride| unsafe {
        finite &= match stride {
            1 => std::slice::from_raw_parts(start, len).iter().fold(true, |all, x| all & x.is_finite_value()),
            _ => (0..len as isize).all(|step| (*start.offset(step * stride)).is_finite_value()),
        }
    });
    finite
}

#[inline]
pub(super) unsafe fn add_scaled<T: Number, U: Element>(
    target: Strided<'_, T>,
    factor: T,
    source: Strided<'_, U>,
) {
    // SAFETY: the caller's contract.
    unsafe { zip(target, source, move |to, from| *to = to.plus(factor.times(from.cast()))) }
}

#[inline]
pub(super) unsafe fn sum<T: Element>(source: Strided<'_, T>) -> T::Sum {
    let mut total = T::Sum::default();
    // SAFETY: the caller's contract, for a run of the source's elements.
    for_each_run(source, |start, len, stride| unsafe {
        total = match stride {
            1 => total.plus(sum_row(std::slice::from_raw_parts(start, len))),
            _ => {
                (0..len as isize).fold(total, |total, step| total.plus((*start.offset(step * stride)).cast()))
            }
        }
    });
    total
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn sum_row<T: Element>(row: &[T]) -> T::Sum {
    let (whole, rest) = row.split_at(row.len() - row.len() % LANES);
    let mut total = T::Sum::default();
    for block in whole.chunks(SUM_BLOCK) {
        let mut lanes = [T::Lane::default(); LANES];
        for group in block.as_chunks::<LANES>().0 {
            for lane in 0..LANES {
                lanes[lane] = lanes[lane].plus(group[lane].cast());
            }
        }
        let mut wide = [T::Sum::default(); 8];
        for group in lanes.as_chunks::<8>().0 {
            for lane in 0..8 {
                wide[lane] = wide[lane].plus(group[lane].cast());
            }
        }
        total = match wide.into_iter().fold(T::Sum::default(), Arithmetic::plus) {
            sum if sum.is_finite_value() => total.plus(sum),
            // A narrow lane may have overflowed.
            _ => sum_one_by_one(total, block),
        };
    }
    sum_one_by_one(total, rest)
}

#[inline(always)]
fn sum_one_by_one<T: Element>(start: T::Sum, values: &[T]) -> T::Sum {
    values.iter().fold(start, |total, &value| total.plus(value.cast()))
}
