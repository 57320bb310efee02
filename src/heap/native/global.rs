//! The process's one heap: its fast paths, and its ties to threads, `fork` and the loader.

use std::alloc::Layout;
use std::ffi::c_void;
use std::ptr;

use super::Contents;
use super::heap::Heap;
use super::misuse::CHECKED;
use super::small::{Class, ThreadCache};
use crate::heap::{Settings, Stats};
use crate::os::{self, Addr, Linux, ThreadExit, sanitizer};

/// Whether every small block takes the slow path, where each call is checked or poisoned as it happens.
const UNCACHED: bool = CHECKED || sanitizer::ENABLED;

static HEAP: Heap<Linux> = Heap::new(Linux, || HEAP.pages.run_in_background());
static THREAD_EXIT: ThreadExit = ThreadExit::new(on_thread_exit);

thread_local! {
    // With no destructor it stays usable to the thread's very end.
    static CACHE: ThreadCache = const { ThreadCache::new() };
}

#[inline(always)]
fn cached_block(layout: Layout) -> Option<*mut u8> {
    let class = Class::of(layout)?;
    CACHE.with(|cache| cache.bin(class).pop()).map(Addr::as_ptr)
}

#[inline]
pub fn allocate(layout: Layout) -> *mut u8 {
    cached_block(layout).unwrap_or_else(|| allocate_slowly(layout, Contents::Any))
}

#[inline]
pub fn allocate_zeroed(layout: Layout) -> *mut u8 {
    let Some(block) = cached_block(layout) else { return allocate_slowly(layout, Contents::Zeros) };
    // SAFETY: the block is ours, and holds the layout.
    unsafe { block.write_bytes(0, layout.size()) };
    block
}

/// # Safety
///
/// The caller owns the block, which `layout` fits, and has no more use for it.
#[inline]
pub unsafe fn free(block: *mut u8, layout: Layout) {
    if !Class::of(layout).is_some_and(|class| CACHE.with(|cache| cache.bin(class).push(Addr::of(block)))) {
        // SAFETY: the caller's contract.
        unsafe { free_slowly(block, layout) };
    }
}

/// # Safety
///
/// The caller owns the block, which `old` fits. Unless the result is null, it owns that instead.
#[inline]
pub unsafe fn reallocate(block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
    if let (Some(from), Some(to), false) = (Class::of(old), Class::of(new), UNCACHED) {
        if from == to {
            return block;
        }
        if let Some(moved) = cached_block(new) {
            // SAFETY: the caller owns the old block and we the new, and both hold the bytes copied.
            unsafe {
                ptr::copy_nonoverlapping(block, moved, old.size().min(new.size()));
                free(block, old);
            }
            return moved;
        }
    }
    // SAFETY: the caller's contract.
    unsafe { reallocate_slowly(block, old, new) }
}

/// The bytes that the program may use of a block allocated with `layout`.
#[inline]
pub fn usable_size(layout: Layout) -> usize {
    Class::of(layout).filter(|_| !sanitizer::ENABLED).map_or(layout.size(), Class::size)
}

pub fn trim() {
    CACHE.with(|cache| HEAP.trim(cache));
}

pub fn stats() -> Stats {
    CACHE.with(|cache| HEAP.stats(cache))
}

pub fn settings() -> Settings {
    HEAP.pages.settings()
}

pub fn configure(settings: Settings) {
    HEAP.pages.configure(settings);
}

// The slow paths cannot unwind, being `extern "C"`, and the fast paths can so end in a plain jump to them.

#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions)]
extern "C" fn allocate_slowly(layout: Layout, contents: Contents) -> *mut u8 {
    with_cache(|cache| HEAP.allocate(cache, layout, contents)).map_or(ptr::null_mut(), Addr::as_ptr)
}

#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions)]
unsafe extern "C" fn free_slowly(block: *mut u8, layout: Layout) {
    // SAFETY: as `free`.
    with_cache(|cache| unsafe { HEAP.free(cache, Addr::of(block), layout) });
}

#[inline(never)]
#[allow(improper_ctypes_definitions)]
unsafe extern "C" fn reallocate_slowly(block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
    // SAFETY: as `reallocate`.
    let block = with_cache(|cache| unsafe { HEAP.reallocate(cache, Addr::of(block), old, new) });
    block.map_or(ptr::null_mut(), Addr::as_ptr)
}

#[inline]
fn with_cache<T>(work: impl FnOnce(&ThreadCache) -> T) -> T {
    CACHE.with(|cache| {
        if cache.is_new() && !UNCACHED && THREAD_EXIT.watch_this_thread() {
            HEAP.small(cache).start_caching();
        }
        work(cache)
    })
}

extern "C" fn on_thread_exit(_: *mut c_void) {
    CACHE.with(|cache| HEAP.small(cache).stop_caching());
}

/// Runs as the program or library loads. Fork handlers nest in the order of their registration, so the
/// program's own then run while the heap is unlocked, and may allocate.
#[used]
#[unsafe(link_section = ".init_array.00101")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        os::pin_library();
        // SAFETY: the last two run only after the first, on the same thread.
        unsafe { os::on_fork(before_fork, after_fork::<false>, after_fork::<true>) };
    }
    on_load
};

extern "C" fn before_fork() {
    HEAP.slabs.before_fork();
    HEAP.pages.before_fork();
}

/// # Safety
///
/// This thread called [`before_fork`].
unsafe extern "C" fn after_fork<const IN_CHILD: bool>() {
    // SAFETY: the caller's contract.
    unsafe {
        HEAP.pages.after_fork(IN_CHILD);
        HEAP.slabs.after_fork();
    }
}
