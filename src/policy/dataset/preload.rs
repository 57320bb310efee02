//! Filling the cache in the background.

use std::fmt;
use std::thread::{self, JoinHandle, ThreadId};
use std::time::{Duration, Instant};

use super::shared::Shared;
use super::source::Ids;
use super::store::Admission;
use super::{Id, Metric, Sample};
use crate::arena::Budget;
use crate::policy::contain;
use crate::sync::{Arc, Condvar, Mutex, PoisonError, lock, wait};
use crate::{Error, Result};

/// After this many samples in a row that are each larger than the whole budget, the rest are taken
/// to be too: getting past a run of giants, against reading a whole dataset for nothing.
const OVERSIZED_IN_A_ROW: usize = 16;

/// The ids that one [`Metric::PreloadThousand`] covers.
const IDS_PER_LAP: usize = 1000;

/// A handle on a background preload. Dropping it changes nothing; dropping the cache cancels the
/// preload and waits for its threads.
///
/// ```
/// use tensorheap::policy::dataset::DatasetCache;
///
/// let cache = DatasetCache::from_fn(0..100, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
/// let preload = cache.preload();
/// cache.get(&99)?; // Reads go on meanwhile.
/// assert_eq!(preload.wait().done, 100);
/// assert_eq!(cache.stats().loads, 100);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub struct Preload<K> {
    run: Arc<Run<K>>,
}

/// How far a preload has got.
///
/// ```
/// # use tensorheap::policy::dataset::DatasetCache;
/// let cache = DatasetCache::from_fn(0..100, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
/// let progress = cache.preload().wait();
/// assert_eq!((progress.done, progress.failed, progress.total), (100, 0, 100));
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Ids dealt with: loaded, already there, or failed. It only grows.
    pub done: usize,
    /// Those of `done` whose load failed.
    pub failed: usize,
    /// The source's length.
    pub total: usize,
    /// Whether it still runs, and if not, why.
    pub state: PreloadState,
}

/// Whether a preload still runs, and if not, why.
///
/// ```
/// use tensorheap::policy::dataset::{DatasetCache, PreloadState};
///
/// let cache = DatasetCache::from_fn(0..100, 160, |&id: &u8| Ok(vec![id; 16]));
/// assert!(matches!(cache.preload().wait().state, PreloadState::Full));
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum PreloadState {
    /// Loads may still be going on.
    Running,
    /// Every id was dealt with.
    Complete,
    /// The budget is reached, or caching is off.
    Full,
    /// It was cancelled, or the cache was dropped.
    Cancelled,
    /// No thread could be started, or the source's ids or the observer panicked. A failed load
    /// never ends a preload: see [`Preload::errors`].
    Failed(Error),
}

impl<K> Preload<K> {
    /// How far it has got. Never waits for a load.
    ///
    /// ```
    /// # use tensorheap::policy::dataset::DatasetCache;
    /// # let cache = DatasetCache::from_fn(0..100, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
    /// let progress = cache.preload().progress();
    /// assert!(progress.done <= progress.total);
    /// ```
    pub fn progress(&self) -> Progress {
        lock(&self.run.status).progress.clone()
    }

    /// The loads that have failed so far, each with its id.
    ///
    /// ```
    /// # use tensorheap::{Error, policy::dataset::DatasetCache};
    /// let cache = DatasetCache::from_fn(["1", "x", "3"], 1 << 20, |id| id.parse::<u8>().map_err(Error::other));
    /// let preload = cache.preload();
    /// preload.wait();
    /// assert!(matches!(preload.errors()[..], [("x", _)]));
    /// ```
    pub fn errors(&self) -> Vec<(K, Error)>
    where
        K: Clone,
    {
        lock(&self.run.status).errors.clone()
    }

    /// Waits until it has ended. Its own loader and observer must not: it waits for them.
    ///
    /// ```
    /// # use tensorheap::policy::dataset::DatasetCache;
    /// # let cache = DatasetCache::from_fn(0..100, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
    /// cache.preload().wait();
    /// assert_eq!(cache.stats().samples, 100);
    /// ```
    pub fn wait(&self) -> Progress {
        let mut status = lock(&self.run.status);
        while status.is_running() {
            status = wait(&self.run.ended, status);
        }
        status.progress.clone()
    }

    /// Waits until it has ended, or else for `timeout` and returns `None`: the tick of a progress bar.
    ///
    /// ```
    /// # use {std::time::Duration, tensorheap::policy::dataset::DatasetCache};
    /// # let cache = DatasetCache::from_fn(0..100, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
    /// let preload = cache.preload();
    /// while preload.wait_timeout(Duration::from_millis(100)).is_none() {
    ///     println!("{} loaded", preload.progress().done);
    /// }
    /// ```
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Progress> {
        let waited =
            self.run.ended.wait_timeout_while(lock(&self.run.status), timeout, |status| status.is_running());
        let (status, _) = waited.unwrap_or_else(PoisonError::into_inner);
        (!status.is_running()).then(|| status.progress.clone())
    }

    /// Starts no more loads, and returns at once. Those that have begun finish and are kept.
    ///
    /// ```
    /// # use tensorheap::policy::dataset::DatasetCache;
    /// # let cache = DatasetCache::from_fn(0..100, 1 << 20, |&id: &u8| Ok(vec![id; 16]));
    /// let preload = cache.preload();
    /// preload.cancel();
    /// assert_eq!(preload.wait().done, cache.stats().samples);
    /// ```
    pub fn cancel(&self) {
        self.run.stop(PreloadState::Cancelled);
    }
}

impl<K> Clone for Preload<K> {
    fn clone(&self) -> Self {
        Self { run: Arc::clone(&self.run) }
    }
}

impl<K> fmt::Debug for Preload<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Preload").field(&self.progress()).finish()
    }
}

/// A cache's preloads: the latest, and stopped ones whose last loads may still be going on.
pub(super) struct Preloader<K> {
    runs: Vec<(Preload<K>, Option<JoinHandle<()>>)>,
}

impl<K: Id> Preloader<K> {
    pub(super) fn new() -> Self {
        Self { runs: Vec::new() }
    }

    pub(super) fn latest(&self) -> Option<Preload<K>> {
        self.runs.last().map(|(preload, _)| preload.clone())
    }

    /// The preload that is under way, or else a new one over `total` ids.
    pub(super) fn start<V: Sample>(&mut self, shared: &Arc<Shared<K, V>>, total: usize) -> Preload<K> {
        if let Some(preload) = self.latest().filter(|preload| !preload.run.is_stopped()) {
            return preload;
        }
        self.runs.retain(|(_, thread)| thread.as_ref().is_some_and(|thread| !thread.is_finished()));
        let preload = Preload { run: Arc::new(Run::new(total, shared.reclaims())) };
        let thread = if shared.limit == 0 {
            preload.run.end(PreloadState::Full);
            None
        } else {
            let (run, shared) = (Arc::clone(&preload.run), Arc::clone(shared));
            let lead =
                move || run.end(contain(|| run.lead(&shared, total)).unwrap_or_else(PreloadState::Failed));
            let thread = thread::Builder::new().name("preload".into()).spawn(lead);
            thread.map_err(|error| preload.run.end(PreloadState::Failed(error.into()))).ok()
        };
        self.runs.push((preload.clone(), thread));
        preload
    }
}

impl<K> Drop for Preloader<K> {
    fn drop(&mut self) {
        self.runs.iter().for_each(|(preload, _)| preload.cancel());
        // The workers of every run may be waiting for this thread: for its load, or for the memory it frees.
        let is_worker =
            |preload: &Preload<K>| lock(&preload.run.status).workers.contains(&thread::current().id());
        if Budget::is_reclaiming() || self.runs.iter().any(|(preload, _)| is_worker(preload)) {
            return;
        }
        for thread in self.runs.drain(..).filter_map(|(_, thread)| thread) {
            // The panic hook has already reported the thread's panic.
            let _ = thread.join();
        }
    }
}

struct Run<K> {
    status: Mutex<Status<K>>,
    ended: Condvar,
    /// How often the budget had taken memory back when the run began. Any more, and the budget is
    /// full: going on would only replace one sample with another.
    reclaims_before: u64,
}

struct Status<K> {
    progress: Progress,
    errors: Vec<(K, Error)>,
    /// The first reason to stop. It becomes the state once the loads under way have finished.
    stop: Option<PreloadState>,
    oversized_in_a_row: usize,
    lap_began: Instant,
    workers: Vec<ThreadId>,
}

impl<K> Status<K> {
    fn is_running(&self) -> bool {
        matches!(self.progress.state, PreloadState::Running)
    }
}

impl<K> Run<K> {
    fn new(total: usize, reclaims_before: u64) -> Self {
        let status = Status {
            progress: Progress { done: 0, failed: 0, total, state: PreloadState::Running },
            errors: Vec::new(),
            stop: None,
            oversized_in_a_row: 0,
            lap_began: Instant::now(),
            workers: Vec::new(),
        };
        Self { status: Mutex::new(status), ended: Condvar::new(), reclaims_before }
    }

    fn stop(&self, reason: PreloadState) {
        lock(&self.status).stop.get_or_insert(reason);
    }

    fn is_stopped(&self) -> bool {
        lock(&self.status).stop.is_some()
    }

    /// Publishes the end, for `reason` unless there was an earlier one.
    fn end(&self, reason: PreloadState) {
        let mut status = lock(&self.status);
        status.progress.state = status.stop.get_or_insert(reason).clone();
        self.ended.notify_all();
    }
}

impl<K: Id> Run<K> {
    /// Works through the ids with the other workers, and returns when they all have ended.
    fn lead<V: Sample>(&self, shared: &Shared<K, V>, total: usize) -> Result<PreloadState> {
        lock(&self.status).workers.push(thread::current().id());
        let ids: Mutex<Ids<'_, K>> = Mutex::new(Box::new(shared.source.ids().fuse()));
        let work = || {
            if let Err(error) = contain(|| self.work(shared, &ids)) {
                self.stop(PreloadState::Failed(error));
            }
        };
        thread::scope(|scope| {
            let hire = |_| {
                let worker = thread::Builder::new().name("preload".into()).spawn_scoped(scope, || {
                    lock(&self.status).workers.push(thread::current().id());
                    work();
                });
                worker.ok()
            };
            // Where the system has fewer threads to give, fewer do the work.
            let workers: Vec<_> = (1..shared.threads.min(total)).map_while(hire).collect();
            work();
            // A scope alone does not wait for its threads' locals to be dropped.
            workers.into_iter().try_for_each(|worker| worker.join()).map_err(|panic| Error::panicked(&*panic))
        })?;
        Ok(PreloadState::Complete)
    }

    fn work<V: Sample>(&self, shared: &Shared<K, V>, ids: &Mutex<Ids<'_, K>>) -> Result<()> {
        while !self.is_stopped() {
            let Some(id) = lock(ids).next() else { break };
            let admission = shared.preload(&id);
            if let Some(lap) = self.count(id, admission) {
                shared.observe(Metric::PreloadThousand, lap);
            }
            if shared.reclaims() > self.reclaims_before {
                self.stop(PreloadState::Full);
            }
        }
        Ok(())
    }

    /// Counts one id. Returns the time of the lap that it completes, if it does.
    fn count(&self, id: K, admission: Result<Admission>) -> Option<Duration> {
        let mut status = lock(&self.status);
        status.progress.done += 1;
        match admission {
            Ok(Admission::Kept | Admission::Stale) => status.oversized_in_a_row = 0,
            Ok(Admission::Oversized) if status.oversized_in_a_row + 1 < OVERSIZED_IN_A_ROW => {
                status.oversized_in_a_row += 1;
            }
            Ok(Admission::Oversized | Admission::NoRoom) => _ = status.stop.get_or_insert(PreloadState::Full),
            Err(error) => {
                status.progress.failed += 1;
                status.errors.push((id, error));
            }
        }
        status.progress.done.is_multiple_of(IDS_PER_LAP).then(|| {
            let now = Instant::now();
            now - std::mem::replace(&mut status.lap_began, now)
        })
    }
}
