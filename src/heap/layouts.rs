//! Stops a program that frees a block with another layout than it was allocated with. `free` takes no layout, so no
//! sanitizer can see that.

use std::alloc::Layout;

use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Otherwise nothing here is compiled in. Miri checks layouts too, but only for its own allocator.
pub const ARE_CHECKED: bool = cfg!(any(fuzzing, miri));

/// A block whose row is full goes unchecked. That begins at about a quarter of a million live blocks.
const ROWS: usize = if cfg!(miri) { 1 << 8 } else { 1 << 16 };
const ROW: usize = 16;

/// Each key is zero or the complement of an address, which no leak checker takes for a pointer.
static KEYS: [[AtomicUsize; ROW]; ROWS] = [const { [const { AtomicUsize::new(0) }; _] }; _];

/// The size and alignment at each key. Only the block's owner uses them.
static LAYOUTS: [[[AtomicUsize; 2]; ROW]; ROWS] =
    [const { [const { [const { AtomicUsize::new(0) }; _] }; _] }; _];

/// The block's key, and the places where it may be.
fn places(
    block: *mut u8,
) -> (usize, impl Iterator<Item = (&'static AtomicUsize, &'static [AtomicUsize; 2])>) {
    let row = ((block.addr() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as usize % ROWS;
    (!block.addr(), KEYS[row].iter().zip(&LAYOUTS[row]))
}

/// For a block that has just been allocated, or null. It returns the same.
#[inline(always)]
pub fn note(block: *mut u8, layout: Layout) -> *mut u8 {
    if ARE_CHECKED && !block.is_null() {
        // An earlier block at this address may have been given to C's `free`.
        take(block);
        let (key, mut places) = places(block);
        if let Some((_, [size, align])) =
            places.find(|(place, _)| place.compare_exchange(0, key, Acquire, Relaxed).is_ok())
        {
            size.store(layout.size(), Relaxed);
            align.store(layout.align(), Relaxed);
        }
    }
    block
}

/// For a block that is about to be freed.
#[inline(always)]
pub fn check(block: *mut u8, layout: Layout) {
    if ARE_CHECKED
        && let Some([size, align]) = take(block)
        && [size, align] != [layout.size(), layout.align()]
    {
        eprintln!(
            "tensorheap: wrong layout: {block:p} was allocated with size {size} and alignment {align}, \
             and is freed with size {} and alignment {}",
            layout.size(),
            layout.align()
        );
        std::process::abort();
    }
}

fn take(block: *mut u8) -> Option<[usize; 2]> {
    let (key, mut places) = places(block);
    let (place, layout) = places.find(|(place, _)| place.load(Relaxed) == key)?;
    let layout = layout.each_ref().map(|word| word.load(Relaxed));
    place.store(0, Release);
    Some(layout)
}
