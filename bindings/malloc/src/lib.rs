//! tensorheap as C's allocation functions, with glibc's meaning wherever C leaves a choice.
//!
//! C++'s operators and `reallocarray` arrive through these. Each function's contract is that of its C namesake.

#![cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]
#![allow(clippy::missing_safety_doc)]

mod control;
mod fork;
mod report;

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::c_int;
use std::ptr::null_mut;

use tensorheap::{TensorHeap, sizeless};

/// The library's own few blocks must not go through `malloc`, which may be the program's.
#[global_allocator]
static HEAP: TensorHeap = TensorHeap;

// Tells the heap in this library that it cannot step aside for `malloc`. Its reference is weak, and so must this be.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
std::arch::global_asm!(
    ".pushsection .rodata",
    ".weak tensorheap_is_this_malloc",
    ".hidden tensorheap_is_this_malloc",
    "tensorheap_is_this_malloc: .byte 1",
    ".popsection",
);

/// That of `max_align_t`.
const ALIGN: usize = 16;

/// Most blocks are no longer than this.
const SMALL: usize = 64 << 10;

#[cold]
#[inline(never)]
extern "C" fn fail(code: c_int) -> *mut u8 {
    // SAFETY: every thread has one.
    unsafe { *libc::__errno_location() = code };
    null_mut()
}

/// Calls `allocate` with a layout that is not empty, since even a block of no bytes must be unique.
#[inline(always)]
fn with_layout(size: usize, align: usize, allocate: impl FnOnce(Layout) -> *mut u8) -> *mut u8 {
    let block = Layout::from_size_align(size.max(1), align.max(ALIGN)).map_or(null_mut(), allocate);
    if block.is_null() { fail(libc::ENOMEM) } else { block }
}

#[inline(always)]
fn allocate(size: usize, align: usize) -> *mut u8 {
    // SAFETY: the layout is not empty.
    with_layout(size, align, |layout| unsafe { TensorHeap.alloc(layout) })
}

#[unsafe(no_mangle)]
pub extern "C" fn malloc(size: usize) -> *mut u8 {
    // Knowing this, the compiler leaves out all checks of the layout.
    if (1..=SMALL).contains(&size) { allocate(size, ALIGN) } else { allocate_any(size) }
}

#[inline(never)]
extern "C" fn allocate_any(size: usize) -> *mut u8 {
    allocate(size, ALIGN)
}

#[unsafe(no_mangle)]
pub extern "C" fn calloc(count: usize, size: usize) -> *mut u8 {
    // SAFETY: the layout is not empty.
    with_layout(count.saturating_mul(size), ALIGN, |layout| unsafe { TensorHeap.alloc_zeroed(layout) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn free(block: *mut u8) {
    // SAFETY: the same contract.
    unsafe { sizeless::free(block) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn realloc(block: *mut u8, size: usize) -> *mut u8 {
    if block.is_null() {
        return allocate(size, ALIGN);
    }
    // SAFETY: the caller owns the block.
    unsafe {
        if size == 0 {
            sizeless::free(block);
            return null_mut();
        }
        with_layout(size, ALIGN, |new| sizeless::reallocate(block, sizeless::layout_of(block), new))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn posix_memalign(out: *mut *mut u8, align: usize, size: usize) -> c_int {
    if !align.is_power_of_two() || align < size_of::<*mut u8>() {
        return libc::EINVAL;
    }
    let block = allocate(size, align);
    if block.is_null() {
        return libc::ENOMEM;
    }
    // SAFETY: the caller's contract.
    unsafe { out.write(block) };
    0
}

/// Any alignment is rounded up to a power of two.
#[unsafe(no_mangle)]
pub extern "C" fn memalign(align: usize, size: usize) -> *mut u8 {
    align.checked_next_power_of_two().map_or_else(|| fail(libc::EINVAL), |align| allocate(size, align))
}

/// glibc refuses other alignments since 2.38, and rounds them up before. What works on the system must go on working.
#[unsafe(no_mangle)]
pub extern "C" fn aligned_alloc(align: usize, size: usize) -> *mut u8 {
    if align.is_power_of_two() || !is_glibc_strict() { memalign(align, size) } else { fail(libc::EINVAL) }
}

#[cold]
fn is_glibc_strict() -> bool {
    // SAFETY: it is a constant C string.
    let version = unsafe { std::ffi::CStr::from_ptr(libc::gnu_get_libc_version()) };
    version.to_bytes() >= b"2.38".as_slice()
}

#[unsafe(no_mangle)]
pub extern "C" fn valloc(size: usize) -> *mut u8 {
    allocate(size, page_size())
}

#[unsafe(no_mangle)]
pub extern "C" fn pvalloc(size: usize) -> *mut u8 {
    allocate(size.checked_next_multiple_of(page_size()).unwrap_or(size), page_size())
}

fn page_size() -> usize {
    // SAFETY: no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn malloc_usable_size(block: *mut u8) -> usize {
    // SAFETY: the caller owns the block.
    if block.is_null() { 0 } else { unsafe { sizeless::layout_of(block) }.size() }
}

/// Says whether any memory went back.
#[unsafe(no_mangle)]
pub extern "C" fn malloc_trim(_pad: usize) -> c_int {
    let before = tensorheap::stats().cached_bytes;
    tensorheap::trim();
    (tensorheap::stats().cached_bytes < before).into()
}
