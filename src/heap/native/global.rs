//! The process's one heap, and its fast paths.

use std::alloc::Layout;
use std::ptr;
use std::time::Duration;

use super::heap::Heap;
use super::keeper::Call;
use super::life::{self, with_cache};
use super::misuse::UNCACHED;
use super::small::{Class, Miss, Owner};
use super::{Contents, aside, sampler};
use crate::heap::{Settings, Stats, system};
use crate::os::{self, Addr, Linux, Os};

pub(super) static HEAP: Heap<Linux> = Heap::new(Linux, || HEAP.keep());

/// The class and the cache, if both exist.
#[inline(always)]
fn fast_path(layout: Layout) -> Option<(Class, Owner)> {
    cached_in(life::fast_cache, layout)
}

#[inline(always)]
fn cached_in(cache: fn() -> Option<Owner>, layout: Layout) -> Option<(Class, Owner)> {
    Some((Class::of(layout).filter(|_| !UNCACHED)?, cache()?))
}

/// The same for a call that has taken a slow path only to pass the sampler.
#[inline(always)]
fn sampled_path(layout: Layout) -> Option<(Class, Owner)> {
    sampler::is_on().then(|| cached_in(life::cache, layout))?
}

#[inline(always)]
fn allocate_holding(layout: Layout, zeroed: bool) -> *mut u8 {
    let Some((class, owner)) = fast_path(layout) else { return allocate_slowly(layout, zeroed) };
    allocate_cached(layout, zeroed, owner, class)
}

#[inline(always)]
fn allocate_cached(layout: Layout, zeroed: bool, owner: Owner, class: Class) -> *mut u8 {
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
    // SAFETY: the caller's contract.
    unsafe {
        let Some((class, owner)) = fast_path(layout) else { return free_slowly(block, layout) };
        free_cached(block, owner, class);
    }
}

/// # Safety
///
/// The caller owns the block, which is of `class`, and has no more use for it.
#[inline(always)]
pub(super) unsafe fn free_cached(block: *mut u8, owner: Owner, class: Class) {
    // SAFETY: the caller's contract, and `overflow` settles the miss.
    unsafe {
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
    let (Some((from, owner)), Some(to)) = (fast_path(old), Class::of(new)) else {
        // SAFETY: the caller's contract.
        return unsafe { reallocate_slowly(block, old, new) };
    };
    if from == to {
        return block;
    }
    let moved = allocate_cached(new, false, owner, to);
    if !moved.is_null() {
        // SAFETY: the caller owns the old block and we the new, and both hold the bytes copied.
        unsafe {
            ptr::copy_nonoverlapping(block, moved, old.size().min(new.size()));
            free_cached(block, owner, from);
        }
    }
    moved
}

/// The bytes that the program may use of a block allocated with `layout`. It may understate them.
#[inline]
pub fn usable_size(layout: Layout) -> usize {
    // Only a thread with a cache knows at no cost that the heap has not stepped aside.
    fast_path(layout).map_or(layout.size(), |(class, _)| class.size())
}

pub fn trim() {
    if !aside::is_chosen() {
        with_cache(false, |cache| HEAP.trim(cache));
    }
}

pub fn stats() -> Stats {
    if aside::is_chosen() { system::stats() } else { with_cache(false, |cache| HEAP.stats(cache)) }
}

pub fn reset_peak() {
    if aside::is_chosen() { system::reset_peak() } else { with_cache(false, |_| HEAP.pages.reset_peak()) }
}

pub fn settings() -> Settings {
    if aside::is_chosen() { system::settings() } else { with_cache(false, |_| HEAP.pages.settings()) }
}

pub fn configure(settings: Settings) {
    if aside::is_chosen() {
        return system::configure(settings);
    }
    with_cache(false, |_| {
        HEAP.pages.configure(settings);
        await_unwanted_keeper();
    });
}

pub(super) fn await_unwanted_keeper() {
    // Another thread may want it again meanwhile. In a child that ran no fork handlers, it is the parent's.
    while !HEAP.pages.is_keeper_wanted() && !os::may_be_vforked() {
        if !HEAP.pages.bell.ring(Call::CHANGE) {
            return await_retired_keeper();
        }
        Linux.sleep(Duration::from_micros(100));
    }
}

pub(super) fn await_retired_keeper() {
    os::await_exit_of_spawned(|| HEAP.pages.bell.is_attended());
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
unsafe extern "C" fn overflow(miss: Miss, owner: Owner, class: Class) {
    // SAFETY: as `free`.
    with_cache(false, |_| unsafe { HEAP.small().overflow(owner, class, miss) });
}

#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions)]
extern "C" fn allocate_slowly(layout: Layout, zeroed: bool) -> *mut u8 {
    let block = if let Some((class, owner)) = sampled_path(layout) {
        allocate_cached(layout, zeroed, owner, class)
    } else if aside::is_chosen() {
        return if zeroed { system::allocate_zeroed(layout) } else { system::allocate(layout) };
    } else {
        with_cache(true, |cache| HEAP.allocate(cache, layout, contents(zeroed)))
            .map_or(ptr::null_mut(), Addr::as_ptr)
    };
    sampler::allocated(block, layout.size());
    block
}

#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions)]
unsafe extern "C" fn free_slowly(block: *mut u8, layout: Layout) {
    if aside::is_chosen() {
        // SAFETY: as `free`.
        return unsafe { system::free(block, layout) };
    }
    sampler::freeing(block);
    // SAFETY: as `free`.
    unsafe {
        match sampled_path(layout) {
            Some((class, owner)) => free_cached(block, owner, class),
            None => with_cache(false, |cache| HEAP.free(cache, Addr::of(block), layout)),
        }
    }
}

#[inline(never)]
#[allow(improper_ctypes_definitions)]
unsafe extern "C" fn reallocate_slowly(block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
    if aside::is_chosen() {
        // SAFETY: as `reallocate`.
        return unsafe { system::reallocate(block, old, new) };
    }
    sampler::freeing(block);
    // SAFETY: as `reallocate`.
    let moved = with_cache(true, |cache| unsafe { HEAP.reallocate(cache, Addr::of(block), old, new) });
    let (live, layout) = moved.map_or((block, old), |moved| (moved.as_ptr(), new));
    sampler::allocated(live, layout.size());
    moved.map_or(ptr::null_mut(), Addr::as_ptr)
}
