//! Turning a square of elements round in the first-level cache.

use super::Element;

/// The side of a tile. Larger uses more of each page that it touches, but a tile must stay in the cache.
pub(super) const TILE: usize = 64;

/// Where a tile's elements come from: the one at `[row][column]` is at `row * down + column * right`.
#[derive(Clone, Copy)]
pub(super) struct Window<T> {
    pub(super) first: *const T,
    pub(super) height: usize,
    pub(super) width: usize,
    pub(super) down: isize,
    pub(super) right: isize,
}

/// Copies `window`, whose columns are the denser direction, into the rows of `tile`.
///
/// # Safety
/// The window's elements are valid. Its sides are at most [`TILE`], and `tile` has
/// room for that many rows of that length.
pub(super) unsafe fn gather<T: Element>(tile: *mut T, window: Window<T>) {
    let Window { first, height, width, down, right } = window;
    // SAFETY: the caller's contract.
    let (rows_done, columns_done) = unsafe { gather_squares(tile, window) };
    for column in 0..width {
        for row in if column < columns_done { rows_done } else { 0 }..height {
            // SAFETY: inside both the window and the tile.
            unsafe {
                tile.add(row * TILE + column)
                    .write(*first.offset(row as isize * down + column as isize * right))
            };
        }
    }
}

/// As [`gather`], for as many rows and columns as make whole squares of vectors. Returns those two numbers.
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
#[inline]
unsafe fn gather_squares<T: Element>(tile: *mut T, window: Window<T>) -> (usize, usize) {
    use std::arch::x86_64::*;

    if window.down != 1 {
        return (0, 0);
    }
    let side = size_of::<__m128i>() / size_of::<T>();
    let (rows, columns) = (window.height / side * side, window.width / side * side);
    // SAFETY: SSE2 is there, elements have no padding, and each square is inside the window and the tile.
    unsafe {
        let interleave = |a, b| match size_of::<T>() {
            1 => (_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)),
            2 => (_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)),
            4 => (_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)),
            _ => (_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)),
        };
        for column in (0..columns).step_by(side) {
            for row in (0..rows).step_by(side) {
                let mut square = [_mm_setzero_si128(); 16];
                for (line, vector) in square[..side].iter_mut().enumerate() {
                    *vector = _mm_loadu_si128(
                        window.first.offset((column + line) as isize * window.right).add(row).cast(),
                    );
                }
                // Each round rotates the bits of an element's index by one, so these swap row and column.
                for _ in 0..side.ilog2() {
                    let before = square;
                    for line in 0..side / 2 {
                        (square[2 * line], square[2 * line + 1]) =
                            interleave(before[line], before[line + side / 2]);
                    }
                }
                for (line, &vector) in square[..side].iter().enumerate() {
                    _mm_storeu_si128(tile.add((row + line) * TILE + column).cast(), vector);
                }
            }
        }
    }
    (rows, columns)
}

#[cfg(not(all(target_arch = "x86_64", target_feature = "sse2")))]
unsafe fn gather_squares<T: Element>(_tile: *mut T, _window: Window<T>) -> (usize, usize) {
    (0, 0)
}
