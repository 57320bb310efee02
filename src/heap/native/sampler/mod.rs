//! The profiler's half inside the heap: it samples blocks by their bytes, and notes who asked for them.
//!
//! While it is on, the fast paths find no cache, so every call passes here. While it is off, they are untouched.
//! A block is picked with the chance `bytes / interval`, whatever happened to any other, and then stands for
//! `interval` bytes. So each call site's expected sum is its true one.

mod book;
mod unwind;

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

pub use book::Book;
use book::{BUCKETS, Place};

use super::local;
use crate::os::{Addr, AddressSpace, Linux, Lock, Os, half_fence, objects, tools, warn};

static IS_ON: AtomicBool = AtomicBool::new(false);

/// A child that no fork handler has stopped finds that it is another, and leaves the lock and the book alone.
static SAMPLED: OnceLock<AddressSpace> = OnceLock::new();

static BOOK: Lock<Option<&'static mut Book>> = Lock::new(None);

/// Copies of the book's, which each allocation and each free reads without the lock.
static INTERVAL: AtomicUsize = AtomicUsize::new(0);
static MARKS: [AtomicU32; BUCKETS] = [const { AtomicU32::new(0) }; _];

/// Samples into the file that `tensorheap run --profile` reads afterwards, if it has started this process.
pub(super) fn start_for_command() {
    // If it fails, the command says that there are no samples.
    tools::with_profile_path(|path| tools::map_anew(path, size_of::<Book>()).into_iter().for_each(start));
}

/// Samples into memory, until [`finish`]. No other thread may have used the heap yet.
pub fn start_in_memory() {
    if super::aside::is_chosen() {
        return warn(&[b"no profile: the heap has stepped aside for another tool"]);
    }
    match Linux.map(size_of::<Book>().next_multiple_of(Linux.page_size())) {
        Some(zeros) => start(zeros.start),
        None => warn(&[b"no profile: its memory could not be mapped"]),
    }
}

/// `zeros` is a new mapping for the book.
fn start(zeros: Addr) {
    if !objects::can_be_found() {
        return warn(&[b"no profile: it needs glibc 2.35 or later, on x86-64 or aarch64"]);
    }
    // SAFETY: the mapping is ours for good, and zeros are an empty book.
    let book: &mut Book = unsafe { &mut *zeros.as_ptr() };
    INTERVAL.store(book.interval(), Relaxed);
    *BOOK.lock() = Some(book);
    SAMPLED.get_or_init(AddressSpace::current);
    IS_ON.store(true, Relaxed);
    local::with(|local| local.fast_cache.set(None));
}

pub fn finish() -> Option<&'static mut Book> {
    IS_ON.swap(false, Relaxed).then(|| locked(Option::take))??
}

/// A forked worker is not sampled, so it gets its fast paths back.
pub(super) fn stop_in_child() {
    IS_ON.store(false, Relaxed);
    local::with(|local| local.fast_cache.set(local.cache.get()));
}

#[inline]
pub(super) fn is_on() -> bool {
    IS_ON.load(Relaxed)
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
    locked(|book| book.as_deref_mut().map(work));
}

/// None where the lock may never come free: in a child, and in a signal handler that has interrupted its holder.
/// Such handlers call `exit` and more, and the rest of the heap seldom holds a lock.
#[inline(always)]
fn locked<T>(work: impl FnOnce(&mut Option<&'static mut Book>) -> T) -> Option<T> {
    if !SAMPLED.get()?.is_current() || local::with(|local| local.is_sampling.replace(true)) {
        return None;
    }
    half_fence();
    let outcome = work(&mut BOOK.lock());
    half_fence();
    local::with(|local| local.is_sampling.set(false));
    Some(outcome)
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
