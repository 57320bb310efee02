//! A cache's figures.

use std::time::Duration;

use crate::policy::ratio;

/// A dataset cache's figures. The counts run from its construction; clearing it does not reset them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DatasetStats {
    /// Reads that found their sample. Peeking and preloading are not reads.
    pub hits: u64,
    /// Reads that did not, and loaded it or waited for it.
    pub misses: u64,
    /// Calls of the loader that have ended, for reads and for preloading.
    pub loads: u64,
    /// Those of `loads` that returned an error or panicked.
    pub failed_loads: u64,
    /// Samples dropped to make room for another, or given back to a shared budget.
    pub evictions: u64,
    /// Samples kept now.
    pub samples: usize,
    /// What those samples hold.
    pub held_bytes: usize,
    /// The most that `held_bytes` has been.
    pub peak_bytes: usize,
    /// The most that it may be: 0 with caching off.
    pub max_bytes: usize,
    /// The time spent in the loader, summed over threads.
    pub load_time: Duration,
    /// The longest single load.
    pub max_load_time: Duration,
}

impl DatasetStats {
    /// Hits over reads, or 0 before the first read.
    pub fn hit_ratio(&self) -> f64 {
        ratio(self.hits as f64, (self.hits + self.misses) as f64)
    }

    /// The time of an average load, or zero before the first.
    pub fn mean_load_time(&self) -> Duration {
        self.load_time.div_f64(self.loads.max(1) as f64)
    }
}
