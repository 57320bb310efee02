//! Timings, for whoever wants them.

use std::fmt;
use std::time::Duration;

/// What an [`Observer`] is told the duration of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Metric {
    /// A read that found its sample in the cache.
    #[doc(alias = "cache_hit_s")]
    CacheHit,
    /// A read that loaded its sample or waited for it, whether or not the load succeeded.
    #[doc(alias = "cache_miss_s")]
    CacheMiss,
    /// A thousand ids of a preload.
    #[doc(alias = "preload_1k_obj_s")]
    PreloadThousand,
}

impl Metric {
    /// The metric's name in logs.
    pub const fn name(self) -> &'static str {
        match self {
            Self::CacheHit => "cache_hit_s",
            Self::CacheMiss => "cache_miss_s",
            Self::PreloadThousand => "preload_1k_obj_s",
        }
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Receives a cache's timings. A closure with the arguments of [`record`](Self::record) is one.
/// Without an observer, a hit never reads the clock.
///
/// ```
/// use std::sync::mpsc;
/// use tensorheap::policy::dataset::{DatasetOptions, Metric};
///
/// let (log, logged) = mpsc::channel();
/// let cache = DatasetOptions::new()
///     .name("train")
///     .observer(move |dataset: &str, metric: Metric, _| log.send(format!("{dataset}/{metric}")).unwrap())
///     .build_fn(0..10, |&id: &u8| Ok(vec![id; 16]));
/// cache.get(&3)?;
/// cache.get(&3)?;
/// assert!(logged.try_iter().eq(["train/cache_miss_s", "train/cache_hit_s"]));
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub trait Observer: Send + Sync + 'static {
    /// Called on the thread that did the work, with none of the cache's locks held. A panic here
    /// unwinds through `get`; on the cache's own threads it becomes that sample's error, or ends the preload.
    fn record(&self, dataset: &str, metric: Metric, duration: Duration);
}

impl<F: Fn(&str, Metric, Duration) + Send + Sync + 'static> Observer for F {
    fn record(&self, dataset: &str, metric: Metric, duration: Duration) {
        self(dataset, metric, duration);
    }
}
