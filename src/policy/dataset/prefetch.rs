//! The ordered, lazy, parallel iterator.

use std::collections::VecDeque;
use std::fmt;
use std::iter::{Fuse, FusedIterator};
use std::thread::{self, JoinHandle};

use super::shared::Shared;
use super::{Id, Sample};
use crate::Result;
use crate::policy::contain;
use crate::sync::atomic::{AtomicBool, Ordering};
use crate::sync::mpsc::{self, Receiver, Sender, SyncSender};
use crate::sync::{Arc, Mutex, lock};

/// The default window, in samples for each thread: threads that stay busy behind a slow sample,
/// against memory.
const WINDOW_PER_THREAD: usize = 2;

/// Samples in the order asked for, loaded ahead in parallel. Made by
/// [`DatasetCache::prefetch`](super::DatasetCache::prefetch).
///
/// Nothing happens before the first `next`, and threads start only for misses. Dropping it waits
/// for the loads that have begun and skips the rest.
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
    crew: Option<Crew<K, V>>,
}

enum Slot<V> {
    Ready(Result<Arc<V>>),
    Ordered(Receiver<Result<Arc<V>>>),
}

impl<'a, K: Id, V: Sample, I: Iterator<Item = K>> Prefetch<'a, K, V, I> {
    pub(super) fn new(shared: &'a Arc<Shared<K, V>>, ids: I) -> Self {
        let threads = shared.threads;
        Self { shared, ids: ids.fuse(), ahead: VecDeque::new(), window: None, threads, crew: None }
    }

    /// Holds at most this many samples, queued, loading and finished together, the one being
    /// waited for included. At least 1; by default twice the threads.
    ///
    /// ```
    /// # use tensorheap::policy::dataset::DatasetCache;
    /// let cache = DatasetCache::from_fn(0..100, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
    /// cache.prefetch(0..100).window(4).next();
    /// assert!(cache.stats().loads <= 4);
    /// ```
    pub fn window(mut self, samples: usize) -> Self {
        self.window = Some(samples.max(1));
        self
    }

    /// Loads on at most this many threads, in place of the cache's
    /// [`threads`](super::DatasetOptions::threads). At least 1.
    ///
    /// ```
    /// # use tensorheap::policy::dataset::DatasetCache;
    /// let cache = DatasetCache::from_fn(0..100, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
    /// assert_eq!(cache.prefetch(0..100).threads(2).count(), 100);
    /// ```
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = threads.max(1);
        self
    }

    fn order(&mut self, id: &K) -> Slot<V> {
        let shared = self.shared;
        if let Some(sample) = shared.hit(id) {
            return Slot::Ready(Ok(sample));
        }
        let crew = self.crew.get_or_insert_with(Crew::new);
        if crew.workers.len() < self.threads {
            crew.hire(shared);
        }
        // Where the system has no thread to give, the caller's will do.
        if crew.workers.is_empty() {
            Slot::Ready(shared.get(id))
        } else {
            Slot::Ordered(crew.order(id.clone()))
        }
    }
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
            Slot::Ordered(reply) => {
                reply.recv().expect("workers answer every order until the crew is dropped")
            }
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
        f.debug_struct("Prefetch")
            .field("ahead", &self.ahead.len())
            .field("threads", &self.threads)
            .finish_non_exhaustive()
    }
}

type Order<K, V> = (K, SyncSender<Result<Arc<V>>>);

/// The threads of one iterator. They take orders first come, first served.
struct Crew<K, V> {
    /// `None` once dismissed, which wakes the idle.
    orders: Option<Sender<Order<K, V>>>,
    inbox: Arc<Inbox<K, V>>,
    workers: Vec<JoinHandle<()>>,
}

struct Inbox<K, V> {
    orders: Mutex<Receiver<Order<K, V>>>,
    dismissed: AtomicBool,
}

impl<K: Id, V: Sample> Crew<K, V> {
    fn new() -> Self {
        let (orders, receiver) = mpsc::channel();
        let inbox = Inbox { orders: Mutex::new(receiver), dismissed: AtomicBool::new(false) };
        Self { orders: Some(orders), inbox: Arc::new(inbox), workers: Vec::new() }
    }

    fn hire(&mut self, shared: &Arc<Shared<K, V>>) {
        let (shared, inbox) = (Arc::clone(shared), Arc::clone(&self.inbox));
        let worker = thread::Builder::new().name("prefetch".into()).spawn(move || {
            while let Some((id, reply)) = inbox.take() {
                // The observer may panic too. If nobody listens any more, the sample is dropped.
                let _ = reply.send(contain(|| shared.get(&id)));
            }
        });
        self.workers.extend(worker.ok());
    }

    fn order(&self, id: K) -> Receiver<Result<Arc<V>>> {
        let (reply, replies) = mpsc::sync_channel(1);
        if let Some(orders) = &self.orders {
            orders.send((id, reply)).expect("the crew holds the inbox");
        }
        replies
    }
}

impl<K, V> Inbox<K, V> {
    fn take(&self) -> Option<Order<K, V>> {
        lock(&self.orders).recv().ok().filter(|_| !self.dismissed.load(Ordering::Relaxed))
    }
}

impl<K, V> Drop for Crew<K, V> {
    fn drop(&mut self) {
        self.inbox.dismissed.store(true, Ordering::Relaxed);
        self.orders = None;
        for worker in self.workers.drain(..) {
            // The panic hook has already reported a worker's panic.
            let _ = worker.join();
        }
    }
}
