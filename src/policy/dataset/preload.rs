//! Filling the cache in the background.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::shared::{Admission, Shared};
use super::{Id, Metric, Sample};
use crate::policy::contain;
use crate::sync::{Crew, Flight, Leader, Lock, Order, Worker};
use crate::{Error, Result};

/// How many ids are queued beyond those that are loading: going on past a slow load, against memory for the queue.
const IDS_AHEAD: usize = 1024;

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
pub struct Preload<K>(Arc<Walk<K>>);

/// How far a preload has got.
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
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum PreloadState {
    /// Loads may still be going on.
    Running,
    /// Every id was dealt with.
    Complete,
    /// The budget is reached, or caching is off.
    Full,
    /// It was cancelled, the cache was dropped, or this is a forked child, which lacks its threads.
    Cancelled,
    /// No thread could be started, the source's ids or the observer panicked, or waiting would never end. A failed load
    /// never ends a preload: see [`Preload::errors`].
    Failed(Error),
}

impl<K> Preload<K> {
    /// How far it has got. Never waits for a load.
    pub fn progress(&self) -> Progress {
        let (is_over, status) = (self.0.flight.is_over(), self.0.status.lock());
        let end = is_over.then(|| status.stop.clone().unwrap_or(PreloadState::Cancelled));
        let state = end.unwrap_or(PreloadState::Running);
        Progress { done: status.done, failed: status.errors.len(), total: self.0.total, state }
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
        self.0.status.lock().errors.clone()
    }

    /// Waits until it has ended. If it is waiting for the caller, the state is `Failed` with [`Error::Cycle`].
    pub fn wait(&self) -> Progress {
        self.wait_timeout(Duration::MAX).expect("that is for ever")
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
        match self.0.flight.wait_for(timeout) {
            Ok(is_over) => is_over.then(|| self.progress()),
            Err(cycle) => Some(Progress { state: PreloadState::Failed(cycle), ..self.progress() }),
        }
    }

    /// Starts no more loads, and returns at once. Those that have begun finish and are kept.
    pub fn cancel(&self) {
        self.0.stop(PreloadState::Cancelled);
    }
}

impl<K> Clone for Preload<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K> fmt::Debug for Preload<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Preload").field(&self.progress()).finish()
    }
}

/// A cache's preloads: the latest, and stopped ones whose last loads may still be going on.
pub(super) struct Preloader<K>(pub(super) Lock<Vec<(Preload<K>, Option<Worker>)>>);

impl<K> Preloader<K> {
    pub(super) fn latest(&self) -> Option<Preload<K>> {
        self.0.lock().last().map(|(preload, _)| preload.clone())
    }

    pub(super) fn stop(&mut self) {
        std::mem::take(self.0.get_mut()).iter().for_each(|(preload, _)| preload.cancel());
    }
}

impl<K: Id> Preloader<K> {
    /// The preload that is under way, or else a new one over `total` ids.
    pub(super) fn start<V: Sample>(&self, shared: &Arc<Shared<K, V>>, total: usize) -> Preload<K> {
        let (leader, reclaims_before) = (Leader::pending(), shared.state.read().reclaims);
        let mut runs = self.0.lock();
        let is_going = |run: &Walk<K>| !run.flight.is_over() && !run.is_stopped();
        if let Some((preload, _)) = runs.last().filter(|(last, _)| is_going(&last.0)) {
            return preload.clone();
        }
        let stop = (shared.options.limit() == 0).then_some(PreloadState::Full);
        let status =
            Status { done: 0, errors: vec![], stop, oversized_in_a_row: 0, lap_began: Instant::now() };
        let run =
            Arc::new(Walk { flight: leader.flight(), status: Lock::new(status), total, reclaims_before });
        let (preload, shared) = (Preload(run.clone()), shared.clone());
        let lead = move || {
            // The crew is dropped last, when nobody waits for this thread's flight, and so waits for its workers.
            let mut crew = Crew::default();
            let _leader = leader.begin();
            let outcome = run.lead(&shared, &mut crew);
            run.stop(outcome.map_or_else(PreloadState::Failed, |()| PreloadState::Complete));
        };
        let fail = |error: std::io::Error| preload.0.stop(PreloadState::Failed(error.into()));
        let worker =
            (!preload.0.is_stopped()).then(|| Worker::spawn("preload", lead).map_err(fail).ok()).flatten();
        let ended: Vec<_> = runs.extract_if(.., |(earlier, _)| earlier.0.flight.is_over()).collect();
        runs.push((preload.clone(), worker));
        drop((runs, ended));
        preload
    }
}

struct Walk<K> {
    flight: Flight,
    status: Lock<Status<K>>,
    total: usize,
    /// How often the budget had taken memory back when the run began. Any more, and the budget is
    /// full: going on would only replace one sample with another.
    reclaims_before: u64,
}

struct Status<K> {
    done: usize,
    errors: Vec<(K, Error)>,
    /// The first reason to stop. It becomes the state once the loads under way have finished.
    stop: Option<PreloadState>,
    oversized_in_a_row: usize,
    lap_began: Instant,
}

impl<K> Walk<K> {
    fn stop(&self, reason: PreloadState) {
        self.status.lock().stop.get_or_insert(reason);
    }

    fn is_stopped(&self) -> bool {
        self.status.lock().stop.is_some()
    }

    /// Runs the user's code. Its panic stops the run.
    fn guard(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        contain(work).inspect_err(|error| self.stop(PreloadState::Failed(error.clone())))
    }
}

impl<K: Id> Walk<K> {
    /// Orders the ids from the crew, and returns when all are dealt with.
    fn lead<V: Sample>(self: &Arc<Self>, shared: &Arc<Shared<K, V>>, crew: &mut Crew) -> Result<()> {
        let (mut orders, threads) = (VecDeque::<Order<_>>::new(), shared.options.threads);
        let walked = self.guard(|| {
            for id in shared.source.ids().take_while(|_| !self.is_stopped()) {
                let (run, shared) = (self.clone(), shared.clone());
                orders.push_back(crew.order(threads, move || run.guard(|| run.work(&shared, id)))?);
                if orders.len() > IDS_AHEAD.saturating_add(threads) {
                    orders.pop_front().map(Order::wait).transpose()?;
                }
            }
            Ok(())
        });
        // After a cycle, later orders may find no worker.
        if matches!(walked, Err(Error::Cycle)) {
            return walked;
        }
        orders.into_iter().try_for_each(|order| order.wait().map(drop))
    }

    fn work<V: Sample>(&self, shared: &Shared<K, V>, id: K) -> Result<()> {
        if self.is_stopped() {
            return Ok(());
        }
        let (outcome, reclaims) = (shared.fetch(&id, false), shared.state.read().reclaims);
        let mut status = self.status.lock();
        status.done += 1;
        match outcome {
            Ok((Admission::Kept, _)) => status.oversized_in_a_row = 0,
            Ok((Admission::Oversized, _)) => status.oversized_in_a_row += 1,
            Ok((Admission::NoRoom, _)) => _ = status.stop.get_or_insert(PreloadState::Full),
            Err(error) => status.errors.push((id, error)),
        }
        if status.oversized_in_a_row >= OVERSIZED_IN_A_ROW || reclaims > self.reclaims_before {
            status.stop.get_or_insert(PreloadState::Full);
        }
        if status.done.is_multiple_of(IDS_PER_LAP) {
            let lap = std::mem::replace(&mut status.lap_began, Instant::now()).elapsed();
            drop(status);
            shared.observe(Metric::PreloadThousand, lap);
        }
        Ok(())
    }
}
