//! Where the heap is not native, the system allocator with the heap's alignment.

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

fn aligned(layout: Layout) -> Option<Layout> {
    if layout.size() >= 256 { layout.align_to(64).ok() } else { Some(layout) }
}

/// Counts `bytes` as live if the limit allows and `allocate` succeeds.
fn charge(bytes: usize, allocate: impl FnOnce() -> Option<*mut u8>) -> *mut u8 {
    let add = |live: usize| live.checked_add(bytes).filter(|&live| bytes == 0 || live <= LIMIT.load(Relaxed));
    let Ok(before) = LIVE.fetch_update(Relaxed, Relaxed, add) else { return ptr::null_mut() };
    let block = allocate().unwrap_or(ptr::null_mut());
    if block.is_null() {
        LIVE.fetch_sub(bytes, Relaxed);
    } else if before + bytes > PEAK.load(Relaxed) {
        PEAK.fetch_max(before + bytes, Relaxed);
    }
    block
}

pub fn allocate(layout: Layout) -> *mut u8 {
    // SAFETY: empty layouts are refused.
    charge(layout.size(), || {
        aligned(layout).filter(|_| layout.size() > 0).map(|layout| unsafe { System.alloc(layout) })
    })
}

pub fn allocate_zeroed(layout: Layout) -> *mut u8 {
    let aligned = aligned(layout).filter(|_| layout.size() > 0);
    // SAFETY: empty layouts are refused.
    charge(layout.size(), || aligned.map(|layout| unsafe { System.alloc_zeroed(layout) }))
}

/// # Safety
///
/// The caller owns the block, which `layout` fits, and has no more use for it.
pub unsafe fn free(block: *mut u8, layout: Layout) {
    LIVE.fetch_sub(layout.size(), Relaxed);
    // SAFETY: the caller's contract; blocks have no surplus, so this is the layout that it was given.
    unsafe { System.dealloc(block, aligned(layout).unwrap_or(layout)) };
}

/// # Safety
///
/// The caller owns the block, which `old` fits. Unless the result is null, it owns that instead.
pub unsafe fn reallocate(block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
    let (Some(from), Some(to)) = (aligned(old), aligned(new)) else { return ptr::null_mut() };
    // SAFETY: the caller's contract; `from` is the layout that the block was given.
    let moved = charge(new.size().saturating_sub(old.size()), || unsafe {
        if from.align() == to.align() {
            return Some(System.realloc(block, from, to.size()));
        }
        let moved = System.alloc(to);
        if !moved.is_null() {
            ptr::copy_nonoverlapping(block, moved, from.size().min(to.size()));
            System.dealloc(block, from);
        }
        Some(moved)
    });
    if !moved.is_null() {
        LIVE.fetch_sub(old.size().saturating_sub(new.size()), Relaxed);
    }
    moved
}

pub fn usable_size(layout: Layout) -> usize {
    layout.size()
}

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

pub fn settings() -> Settings {
    *lock(&SETTINGS)
}

pub fn configure(settings: Settings) {
    let mut current = lock(&SETTINGS);
    *current = settings;
    LIMIT.store(settings.limit_bytes.unwrap_or(usize::MAX), Relaxed);
}
