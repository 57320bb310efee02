//! The process's one heap, and its fast paths.

use std::alloc::Layout;
use std::ptr;
use std::time::Duration;

use super::Contents;
use super::heap::Heap;
use super::keeper::Call;
use super::life::{self, with_cache};
use super::misuse::UNCACHED;
use super::small::{Class, Miss, Owner};
use crate::heap::{Settings, Stats};
use crate::os::{self, Addr, Linux, Os, sanitizer};

pub(super) static HEAP: Heap<Linux> = Heap::new(Linux, || HEAP.keep());

/// The class and the cache, if both exist.
#[inline(always)]
fn fast_path(layout: Layout) -> Option<(Class, Owner)> {
    Some((Class::of(layout).filter(|_| !UNCACHED)?, life::cache()?))
}

#[inline(always)]
fn allocate_holding(layout: Layout, zeroed: bool) -> *mut u8 {
    let Some((class, owner)) = fast_path(layout) else { return allocate_slowly(layout, zeroed) };
    // SAFETY: `refill` settles the miss.
    match unsafe { owner.pop(class) } {
        Ok(block) => {
            if zeroed {
                // SAFETY: the block is ours, and holds the layout.
                unsafe { block.as_ptr::<u8>().write_bytes(0, layout.size()) };
            }
            block.as_ptr()
        }
        Err(miss) => refill(layout, zeroed, owner, class, miss),
    }
}

#[inline]
pub fn allocate(layout: Layout) -> *mut u8 {
    allocate_holding(layout, false)
}

#[inline]
pub fn allocate_zeroed(layout: Layout) -> *mut u8 {
    allocate_holding(layout, true)
}

/// # Safety
///
/// The caller owns the block, which `layout` fits, and has no more use for it.
#[inline]
pub unsafe fn free(block: *mut u8, layout: Layout) {
    // SAFETY: the caller's contract, and `overflow` settles the miss.
    unsafe {
        let Some((class, owner)) = fast_path(layout) else { return free_slowly(block, layout) };
        if let Err(miss) = owner.push(class, Addr::of(block)) {
            overflow(miss, owner, class);
        }
    }
}

/// # Safety
///
/// The caller owns the block, which `old` fits. Unless the result is null, it owns that instead.
#[inline]
pub unsafe fn reallocate(block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
    let (Some(from), Some(to), false) = (Class::of(old), Class::of(new), UNCACHED) else {
        // SAFETY: the caller's contract.
        return unsafe { reallocate_slowly(block, old, new) };
    };
    if from == to {
        return block;
    }
    let moved = allocate(new);
    if !moved.is_null() {
        // SAFETY: the caller owns the old block and we the new, and both hold the bytes copied.
        unsafe {
            ptr::copy_nonoverlapping(block, moved, old.size().min(new.size()));
            free(block, old);
        }
    }
    moved
}

/// The bytes that the program may use of a block allocated with `layout`.
#[inline]
pub fn usable_size(layout: Layout) -> usize {
    Class::of(layout).filter(|_| !sanitizer::ENABLED).map_or(layout.size(), Class::size)
}

pub fn trim() {
    with_cache(false, |cache| HEAP.trim(cache));
}

pub fn stats() -> Stats {
    with_cache(false, |cache| HEAP.stats(cache))
}

pub fn settings() -> Settings {
    with_cache(false, |_| HEAP.pages.settings())
}

pub fn configure(settings: Settings) {
    with_cache(false, |_| {
        HEAP.pages.configure(settings);
        await_unwanted_keeper();
    });
}

pub(super) fn await_unwanted_keeper() {
    // Another thread may want it again meanwhile.
    while !HEAP.pages.is_keeper_wanted() {
        if !HEAP.pages.bell.ring(Call::CHANGE) {
            return os::await_exit_of_spawned();
        }
        Linux.sleep(Duration::from_micros(100));
    }
}

fn contents(zeroed: bool) -> Contents {
    if zeroed { Contents::Zeros } else { Contents::Any }
}

// The slow paths cannot unwind, being `extern "C"`, and the fast paths can so end in a plain jump to them.

#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions)]
extern "C" fn refill(layout: Layout, zeroed: bool, owner: Owner, class: Class, miss: Miss) -> *mut u8 {
    with_cache(true, |_| HEAP.refill(owner, class, miss, layout, contents(zeroed)))
        .map_or(ptr::null_mut(), Addr::as_ptr)
}

#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions)]
pub(super) unsafe extern "C" fn overflow(miss: Miss, owner: Owner, class: Class) {
    // SAFETY: as `free`.
    with_cache(false, |_| unsafe { HEAP.small().overflow(owner, class, miss) });
}

#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions)]
extern "C" fn allocate_slowly(layout: Layout, zeroed: bool) -> *mut u8 {
    with_cache(true, |cache| HEAP.allocate(cache, layout, contents(zeroed)))
        .map_or(ptr::null_mut(), Addr::as_ptr)
}

#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions)]
unsafe extern "C" fn free_slowly(block: *mut u8, layout: Layout) {
    // SAFETY: as `free`.
    with_cache(false, |cache| unsafe { HEAP.free(cache, Addr::of(block), layout) });
}

#[inline(never)]
#[allow(improper_ctypes_definitions)]
unsafe extern "C" fn reallocate_slowly(block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
    // SAFETY: as `reallocate`.
    let block = with_cache(true, |cache| unsafe { HEAP.reallocate(cache, Addr::of(block), old, new) });
    block.map_or(ptr::null_mut(), Addr::as_ptr)
}
