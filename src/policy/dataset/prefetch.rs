//! The ordered, lazy, parallel iterator.

use std::collections::VecDeque;
use std::fmt;
use std::iter::{Fuse, FusedIterator};
use std::sync::Arc;

use super::shared::Shared;
use super::{Id, Sample};
use crate::Result;
use crate::policy::contain;
use crate::sync::{Crew, Order};

/// The default window, in samples for each thread: threads that stay busy behind a slow sample,
/// against memory.
const WINDOW_PER_THREAD: usize = 2;

/// Samples in the order asked for, loaded ahead in parallel. Made by
/// [`DatasetCache::prefetch`](super::DatasetCache::prefetch).
///
/// Nothing happens before the first `next`, and threads start only for misses. Dropping it waits
/// for the loads that have begun, as dropping the cache does, and skips the rest.
///
/// ```
/// use tensorheap::policy::dataset::DatasetCache;
///
/// let cache = DatasetCache::from_fn(0..100, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
/// for (id, sample) in cache.prefetch([7, 3, 99]) {
///     assert_eq!(sample?[0], id);
/// }
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[must_use = "iterators are lazy and do nothing unless consumed"]
#[doc(alias = "_lazy_map_executor")]
pub struct Prefetch<'a, K: Id, V: Sample, I> {
    shared: &'a Arc<Shared<K, V>>,
    ids: Fuse<I>,
    /// Every id taken from `ids` and not yet yielded, whether queued, loading or finished.
    ahead: VecDeque<(K, Slot<V>)>,
    window: Option<usize>,
    threads: usize,
    crew: Crew,
}

enum Slot<V> {
    Ready(Result<Arc<V>>),
    Ordered(Order<Result<Arc<V>>>),
}

impl<'a, K: Id, V: Sample, I: Iterator<Item = K>> Prefetch<'a, K, V, I> {
    pub(super) fn new(shared: &'a Arc<Shared<K, V>>, ids: I) -> Self {
        let threads = shared.options.threads;
        Self { shared, ids: ids.fuse(), ahead: VecDeque::new(), window: None, threads, crew: Crew::default() }
    }

    /// Holds at most this many samples, queued, loading and finished together, the one being
    /// waited for included. At least 1; by default twice the threads.
    pub fn window(mut self, samples: usize) -> Self {
        self.window = Some(samples.max(1));
        self
    }

    /// Loads on at most this many threads, in place of the cache's
    /// [`threads`](super::DatasetOptions::threads). At least 1.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = threads.max(1);
        self
    }

    fn order(&mut self, id: &K) -> Slot<V> {
        if let Some(sample) = self.shared.hit(id) {
            return Slot::Ready(Ok(sample));
        }
        let (shared, ours) = (self.shared.clone(), id.clone());
        let order = self.crew.order(self.threads, move || read(&shared, &ours));
        // Where the system has no thread to give, the caller's will do.
        order.map_or_else(|_| Slot::Ready(read(self.shared, id)), Slot::Ordered)
    }
}

/// The observer may panic too.
fn read<K: Id, V: Sample>(shared: &Shared<K, V>, id: &K) -> Result<Arc<V>> {
    contain(|| shared.hit(id).map_or_else(|| shared.miss(id), Ok))
}

impl<K: Id, V: Sample, I: Iterator<Item = K>> Iterator for Prefetch<'_, K, V, I> {
    type Item = (K, Result<Arc<V>>);

    fn next(&mut self) -> Option<Self::Item> {
        let window = self.window.unwrap_or(self.threads.saturating_mul(WINDOW_PER_THREAD));
        while self.ahead.len() < window
            && let Some(id) = self.ids.next()
        {
            let slot = self.order(&id);
            self.ahead.push_back((id, slot));
        }
        let (id, slot) = self.ahead.pop_front()?;
        let sample = match slot {
            Slot::Ready(sample) => sample,
            Slot::Ordered(order) => order
                .wait()
                // That worker is stuck until we go on, so later orders may find none: a new crew takes over.
                .inspect_err(|_| self.crew = Crew::default())
                .and_then(|sample| sample.unwrap_or_else(|| read(self.shared, &id))),
        };
        Some((id, sample))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let ((least, most), ahead) = (self.ids.size_hint(), self.ahead.len());
        (least.saturating_add(ahead), most.and_then(|most| most.checked_add(ahead)))
    }
}

impl<K: Id, V: Sample, I: ExactSizeIterator<Item = K>> ExactSizeIterator for Prefetch<'_, K, V, I> {}

impl<K: Id, V: Sample, I: Iterator<Item = K>> FusedIterator for Prefetch<'_, K, V, I> {}

impl<K: Id, V: Sample, I> fmt::Debug for Prefetch<'_, K, V, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prefetch").field("ahead", &self.ahead.len()).finish_non_exhaustive()
    }
}
