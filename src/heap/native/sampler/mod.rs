//! The profiler's half inside the heap: it samples blocks by their bytes, and notes who asked for them.
//!
//! While it is on, the fast paths find no cache, so every call passes here. While it is off, they are untouched.
//! A block is picked with the chance `bytes / interval`, whatever happened to any other, and then stands for
//! `interval` bytes. So each call site's expected sum is its true one.

mod book;
mod unwind;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

pub use book::Book;
use book::{BUCKETS, Place};

use super::local;
use crate::os::{Addr, Linux, Lock, Os, objects, tools, warn};

/// The process that is sampled, or zero. A child that no fork handler has stopped finds that it is another, and leaves
/// the lock and the book alone. It must not write this either: after `vfork` it is still its parent's.
static PROCESS: AtomicU32 = AtomicU32::new(0);

static BOOK: Lock<Option<&'static mut Book>> = Lock::new(None);

/// Copies of the book's, which each allocation and each free reads without the lock.
static INTERVAL: AtomicUsize = AtomicUsize::new(0);
static MARKS: [AtomicU32; BUCKETS] = [const { AtomicU32::new(0) }; _];

/// Samples into the file that `tensorheap run --profile` reads afterwards, if it has started this process.
pub(super) fn start_for_command() {
    tools::with_profile_path(|path| start(tools::map_anew(path, size_of::<Book>())));
}

/// Samples into memory, until [`finish`]. No other thread may have used the heap yet.
#[cfg(feature = "profile")]
pub fn start_in_memory() {
    if super::aside::is_chosen() {
        return warn(&[b"no profile: the heap has stepped aside for another tool"]);
    }
    start(Linux.map(size_of::<Book>().next_multiple_of(Linux.page_size())).map(|extent| extent.start));
}

/// `zeros` is a new mapping for the book.
fn start(zeros: Option<Addr>) {
    let Some(zeros) = zeros else { return warn(&[b"no profile: its memory could not be mapped"]) };
    if !objects::can_be_found() {
        return warn(&[b"no profile: it needs glibc 2.35 or later, on x86-64 or aarch64"]);
    }
    // SAFETY: the mapping is ours for good, and zeros are an empty book.
    let book: &mut Book = unsafe { &mut *zeros.as_ptr() };
    INTERVAL.store(book.interval(), Relaxed);
    *BOOK.lock() = Some(book);
    PROCESS.store(std::process::id(), Relaxed);
    local::with(|local| local.fast_cache.set(None));
}

#[cfg(feature = "profile")]
pub fn finish() -> Option<&'static mut Book> {
    (PROCESS.swap(0, Relaxed) == std::process::id()).then(|| BOOK.lock().take())?
}

/// A forked worker is not sampled, so it gets its fast paths back.
pub(super) fn stop_in_child() {
    PROCESS.store(0, Relaxed);
    local::with(|local| local.fast_cache.set(local.cache.get()));
}

#[inline]
pub(super) fn is_on() -> bool {
    PROCESS.load(Relaxed) != 0
}

/// For a block that the program is about to get, or null.
#[inline]
pub(super) fn allocated(block: *mut u8, bytes: usize) {
    if is_on() && !block.is_null() {
        let interval = INTERVAL.load(Relaxed);
        if roll(interval) < bytes {
            sample(Addr::of(block), bytes, bytes.max(interval));
        }
    }
}

/// For a block that no other thread can get yet.
#[inline]
pub(super) fn freeing(block: *mut u8) {
    let Place { bucket, mark } = Place::of(Addr::of(block));
    if is_on() && MARKS[bucket].load(Relaxed) & mark != 0 {
        forget(Addr::of(block));
    }
}

#[inline(never)]
fn sample(block: Addr, bytes: usize, weight: usize) {
    with_book(|book| {
        book.add(block, bytes, weight, &MARKS, unwind::walk);
        book.thin_if_full(&MARKS, roll);
        // Every allocation reads it, so it is written seldom.
        if book.interval() > INTERVAL.load(Relaxed) {
            INTERVAL.store(book.interval(), Relaxed);
        }
    });
}

#[inline(never)]
fn forget(block: Addr) {
    with_book(|book| book.remove(block, &MARKS));
}

#[inline(always)]
fn with_book(work: impl FnOnce(&mut Book)) {
    if PROCESS.load(Relaxed) == std::process::id()
        && let Some(book) = &mut *BOOK.lock()
    {
        work(book);
    }
}

/// A random number below `sides`.
#[inline]
fn roll(sides: usize) -> usize {
    let state = local::with(|local| {
        if local.dice.get() == 0 {
            local.dice.set(book::mix(Linux.now().as_nanos() as u64 ^ book::mix(Linux.thread() as u64)));
        }
        local.dice.update(|state| state.wrapping_add(0x9e37_79b9_7f4a_7c15));
        local.dice.get()
    });
    ((u128::from(book::mix(state)) * sides as u128) >> 64) as usize
}
