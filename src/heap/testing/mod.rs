//! Exact counts and failing allocations, for tests and fuzz targets.
//!
//! Each function here runs a closure as a *scope*. It sees what the calling thread allocates meanwhile, through
//! [`Meter`] or straight from [`TensorHeap`](crate::TensorHeap) as tensors do, and any thread's frees of those
//! blocks. So tests that run in parallel do not disturb it, and the threads that it starts are not in it.
//! Scopes nest. A resize is a free and an allocation.
//!
//! ```standalone_crate
//! use tensorheap::TensorHeap;
//! use tensorheap::testing::{self, Meter};
//!
//! #[global_allocator]
//! static HEAP: Meter<TensorHeap> = Meter::new(TensorHeap);
//!
//! fn main() {
//!     let (mut weights, usage) = testing::measure(|| std::hint::black_box(vec![0.5f32; 1000]));
//!     assert_eq!((usage.live_bytes, usage.total_blocks), (4000, 1));
//!     testing::assert_no_allocation(|| weights.fill(0.0));
//! }
//! ```
//!
//! The optimiser may remove an allocation whose block is not used, and then it is not counted.

mod scopes;

use std::hint::black_box;

use scopes::Scope;
pub(super) use scopes::Scopes;

use crate::observer::observed_global_alloc;

/// The global allocator that this module needs, over any other. While no scope is open, a call costs two loads more.
#[derive(Clone, Copy, Debug, Default)]
pub struct Meter<A> {
    inner: A,
}

impl<A> Meter<A> {
    /// Wraps an allocator.
    pub const fn new(inner: A) -> Self {
        Self { inner }
    }

    fn observer(&self) -> Scopes {
        Scopes
    }
}

observed_global_alloc!(Meter);

/// What a scope allocated, in the bytes that were asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Not yet freed when it ended.
    pub live_bytes: usize,
    /// Not yet freed when it ended.
    pub live_blocks: usize,
    /// The most that was live at once.
    pub peak_bytes: usize,
    /// The most that were live at once.
    pub peak_blocks: usize,
    /// Freed or not.
    pub total_bytes: u64,
    /// Freed or not.
    pub total_blocks: u64,
    /// Whether [`fail_nth`] came to fail one.
    pub has_failed: bool,
}

/// Runs `work`, and returns its result with what it allocated.
///
/// # Panics
/// If the global allocator is no [`Meter`], as does every function here.
#[track_caller]
pub fn measure<T>(work: impl FnOnce() -> T) -> (T, Usage) {
    run(None, work)
}

/// Runs `work`, and panics afterwards if it allocated. It may free.
#[track_caller]
pub fn assert_no_allocation<T>(work: impl FnOnce() -> T) -> T {
    let (result, Usage { total_bytes, total_blocks, .. }) = measure(work);
    assert!(
        total_blocks == 0,
        "expected no allocation, but there were {total_blocks}, of {total_bytes} bytes"
    );
    result
}

/// As [`measure`], but allocation number `n` fails, counting from zero.
///
/// `try_reserve` and the like then return an error. Where an allocation cannot fail, the process aborts, as it does
/// when memory is exhausted. A thread that is panicking has none failed.
#[track_caller]
pub fn fail_nth<T>(n: u64, work: impl FnOnce() -> T) -> (T, Usage) {
    run(Some(n), work)
}

/// Runs `work` again and again, to [fail](fail_nth) each of its allocations in turn, and returns how many there are.
///
/// It first runs once unobserved, to initialise whatever is made on first use and kept. Each result is dropped.
///
/// ```standalone_crate
/// # #[global_allocator]
/// # static HEAP: tensorheap::testing::Meter<std::alloc::System> = tensorheap::testing::Meter::new(std::alloc::System);
/// fn buffers() -> Result<[Vec<u8>; 2], std::collections::TryReserveError> {
///     let mut both = [Vec::new(), Vec::new()];
///     both.iter_mut().try_for_each(|buffer| buffer.try_reserve(100))?;
///     Ok(both)
/// }
/// # fn main() {
/// assert_eq!(tensorheap::testing::fail_each(buffers), 2);
/// # }
/// ```
///
/// # Panics
/// If a run leaks.
#[track_caller]
pub fn fail_each<T>(mut work: impl FnMut() -> T) -> u64 {
    drop(work());
    let mut n = 0;
    loop {
        let ((), Usage { live_bytes, live_blocks, has_failed, .. }) = fail_nth(n, || drop(black_box(work())));
        let leak = format_args!("{live_bytes} bytes in {live_blocks} blocks leaked");
        if !has_failed {
            assert!(live_blocks == 0, "{leak} when no allocation failed");
            return n;
        }
        assert!(live_blocks == 0, "{leak} when allocation {n} failed");
        n += 1;
    }
}

#[track_caller]
fn run<T>(failing: Option<u64>, work: impl FnOnce() -> T) -> (T, Usage) {
    assert!(scopes::is_metered(), "`tensorheap::testing` needs a `Meter` as the global allocator");
    let scope = Scope::open(failing);
    let result = work();
    (result, scope.usage())
}
