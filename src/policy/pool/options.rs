//! The pool's limits and figures.

use super::super::ratio;
use crate::arena::Budget;

/// Limits on what a [`Pool`](super::Pool) keeps. They never make a request fail; a budget can.
///
/// ```
/// use tensorheap::policy::{Pool, PoolOptions};
///
/// let pool = Pool::with_options(PoolOptions::new().max_bytes(64 << 20).max_per_size(50));
/// assert_eq!(pool.stats().pooled_bytes, 0);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolOptions {
    pub(super) max_bytes: usize,
    pub(super) max_per_size: usize,
    pub(super) max_tensor_bytes: usize,
    pub(super) budget: Option<Budget>,
}

/// More serves larger steps from the pool alone, and leaves more memory idle.
const DEFAULT_MAX_BYTES: usize = 1 << 30;

impl Default for PoolOptions {
    fn default() -> Self {
        Self {
            max_bytes: DEFAULT_MAX_BYTES,
            max_per_size: usize::MAX,
            max_tensor_bytes: usize::MAX,
            budget: None,
        }
    }
}

impl PoolOptions {
    /// The defaults: 1 GiB in all, and no other limit.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most bytes that lie idle. The coldest storage makes way for what returns.
    pub fn max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes, ..self }
    }

    /// The most idle tensors of any one storage size.
    #[doc(alias = "max_pool_size")]
    pub fn max_per_size(self, max_per_size: usize) -> Self {
        Self { max_per_size, ..self }
    }

    /// The largest storage that is kept. Anything larger is freed when it returns.
    #[doc(alias = "max_tensor_size")]
    pub fn max_tensor_bytes(self, max_tensor_bytes: usize) -> Self {
        Self { max_tensor_bytes, ..self }
    }

    /// Charges all the pool's storage, idle or in use, to `budget`, which takes idle storage back when it
    /// is short.
    pub fn budget(self, budget: Budget) -> Self {
        Self { budget: Some(budget), ..self }
    }
}

/// A pool's figures, in total or for one storage size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Requests served from idle storage.
    pub hits: u64,
    /// Requests that went to the memory.
    pub misses: u64,
    /// Tensors that came back and were kept.
    pub returns: u64,
    /// Idle now.
    pub pooled_tensors: usize,
    /// Their storage.
    pub pooled_bytes: usize,
}

impl PoolStats {
    /// All requests: hits and misses.
    pub fn operations(&self) -> u64 {
        self.hits + self.misses
    }

    /// Hits over requests, or zero before the first.
    pub fn hit_ratio(&self) -> f64 {
        ratio(self.hits as f64, self.operations() as f64)
    }
}
