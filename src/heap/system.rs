//! Where the heap is not native or has stepped aside, the system allocator with the heap's alignment.
//!
//! Asked for that alignment, the system would write every zero itself and copy at every `realloc`. So we ask for
//! a longer, unaligned *outer* block. The byte before ours says how far into that one it starts.
//! Padding would hide overruns and falsify sizes, so under a tool that is left to long blocks, or to none.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr;

use super::{Settings, Stats};
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::{Mutex, lock};

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);
static SETTINGS: Mutex<Settings> = Mutex::new(Settings::DEFAULT);

const ALIGN: usize = 64;
const SMALLEST_ALIGNED: usize = 256;

/// From this size on, zeros are worth getting unwritten, and padding is lost in a profile's rounding.
pub const LONG: usize = 1 << 20;

/// It may be changed before the first allocation only.
pub static SMALLEST_PADDED: AtomicUsize =
    AtomicUsize::new(if cfg!(any(miri, sanitized)) { usize::MAX } else { SMALLEST_ALIGNED });

fn is_padded(layout: Layout) -> bool {
    layout.size() >= SMALLEST_PADDED.load(Relaxed) && layout.align() <= ALIGN
}

/// What to ask the system for. It is never empty.
fn outer(layout: Layout) -> Option<Layout> {
    if is_padded(layout) {
        Layout::from_size_align(layout.size() + ALIGN, 1).ok()
    } else if layout.size() >= SMALLEST_ALIGNED {
        layout.align_to(ALIGN).ok()
    } else {
        (layout.size() > 0).then_some(layout)
    }
}

/// Where a block of `layout` goes in the outer block at `start`.
fn offset_in(start: *mut u8, layout: Layout) -> usize {
    if is_padded(layout) { ALIGN - start.addr() % ALIGN } else { 0 }
}

/// Marks the block's place in an outer block, and returns it. Null stays null.
///
/// # Safety
///
/// `start` is null, or the caller's block of `outer(layout)`.
unsafe fn place(start: *mut u8, layout: Layout) -> *mut u8 {
    let offset = offset_in(start, layout);
    if start.is_null() || offset == 0 {
        return start;
    }
    // SAFETY: the offset is within the padding.
    unsafe {
        start.add(offset - 1).write(offset as u8);
        start.add(offset)
    }
}

/// The outer block's layout, and how far into it `block` starts.
///
/// # Safety
///
/// `block` is live, and was allocated with `layout`.
unsafe fn surroundings(block: *mut u8, layout: Layout) -> (Layout, usize) {
    // SAFETY: its allocation found an outer layout, and `place` wrote the byte.
    unsafe {
        (outer(layout).unwrap_unchecked(), if is_padded(layout) { block.sub(1).read().into() } else { 0 })
    }
}

/// Counts `bytes` as live if the limit allows and `allocate` succeeds.
fn charge(bytes: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
    let add = |live: usize| live.checked_add(bytes).filter(|&live| bytes == 0 || live <= LIMIT.load(Relaxed));
    let Ok(before) = LIVE.fetch_update(Relaxed, Relaxed, add) else { return ptr::null_mut() };
    let block = allocate();
    if block.is_null() {
        LIVE.fetch_sub(bytes, Relaxed);
    } else if before + bytes > PEAK.load(Relaxed) {
        PEAK.fetch_max(before + bytes, Relaxed);
    }
    block
}

pub fn allocate(layout: Layout) -> *mut u8 {
    let Some(outer) = outer(layout) else { return ptr::null_mut() };
    // SAFETY: `outer` is not empty, and is the outer layout of `layout`.
    charge(layout.size(), || unsafe { place(System.alloc(outer), layout) })
}

pub fn allocate_zeroed(layout: Layout) -> *mut u8 {
    let Some(outer) = outer(layout) else { return ptr::null_mut() };
    // SAFETY: `outer` is not empty, and is the outer layout of `layout`.
    charge(layout.size(), || unsafe { place(zeros(outer), layout) })
}

/// `calloc` leaves long blocks untouched, and that of a sanitizer aligns them unasked.
///
/// # Safety
///
/// `outer` is not empty.
unsafe fn zeros(outer: Layout) -> *mut u8 {
    // SAFETY: the caller's contract. On Unix, `System` frees all blocks alike.
    unsafe {
        if cfg!(all(unix, not(miri))) && outer.size() >= LONG && outer.align() == ALIGN {
            let unaligned = Layout::from_size_align_unchecked(outer.size(), 1);
            let block = System.alloc_zeroed(unaligned);
            if block.addr().is_multiple_of(ALIGN) {
                return block;
            }
            System.dealloc(block, unaligned);
        }
        System.alloc_zeroed(outer)
    }
}

/// # Safety
///
/// The caller owns the block, which `layout` fits, and has no more use for it.
pub unsafe fn free(block: *mut u8, layout: Layout) {
    LIVE.fetch_sub(layout.size(), Relaxed);
    // SAFETY: the caller's contract; blocks have no surplus, so this is the layout that it was allocated with.
    unsafe {
        let (outer, offset) = surroundings(block, layout);
        System.dealloc(block.sub(offset), outer);
    }
}

/// # Safety
///
/// The caller owns the block, which `old` fits. Unless the result is null, it owns that instead.
pub unsafe fn reallocate(block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
    // SAFETY: the same contract.
    let moved = charge(new.size().saturating_sub(old.size()), || unsafe { resize(block, old, new) });
    if !moved.is_null() {
        LIVE.fetch_sub(old.size().saturating_sub(new.size()), Relaxed);
    }
    moved
}

/// # Safety
///
/// As [`reallocate`].
unsafe fn resize(block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
    let Some(to) = outer(new) else { return ptr::null_mut() };
    let kept = old.size().min(new.size());
    // SAFETY: the caller's contract. `realloc` is used only between outer blocks that are padded alike, so the
    // kept bytes are within the new one at both offsets.
    unsafe {
        let (from, offset) = surroundings(block, old);
        if from.align() == to.align() && is_padded(old) == is_padded(new) {
            let start = System.realloc(block.sub(offset), from, to.size());
            if !start.is_null() && offset_in(start, new) != offset {
                ptr::copy(start.add(offset), start.add(offset_in(start, new)), kept);
            }
            return place(start, new);
        }
        let moved = place(System.alloc(to), new);
        if !moved.is_null() {
            ptr::copy_nonoverlapping(block, moved, kept);
            System.dealloc(block.sub(offset), from);
        }
        moved
    }
}

#[cfg(not(native))]
pub fn usable_size(layout: Layout) -> usize {
    layout.size()
}

#[cfg(not(native))]
pub fn trim() {}

pub fn stats() -> Stats {
    let live_bytes = LIVE.load(Relaxed);
    Stats {
        live_bytes,
        cached_bytes: 0,
        mapped_bytes: live_bytes,
        peak_bytes: PEAK.load(Relaxed).max(live_bytes),
    }
}

pub fn reset_peak() {
    PEAK.store(LIVE.load(Relaxed), Relaxed);
}

pub fn settings() -> Settings {
    *lock(&SETTINGS)
}

pub fn configure(settings: Settings) {
    let mut current = lock(&SETTINGS);
    *current = settings;
    LIMIT.store(settings.limit_bytes.unwrap_or(usize::MAX), Relaxed);
}
