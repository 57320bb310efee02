//! Threads that work in the background. Dropping them waits until they have ended, unless that could hang.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::{io, mem};

use super::channel::{Receiver, Sender, unbounded};
use super::{Flight, Leader, fork};
use crate::Result;

/// One thread.
pub(crate) struct Worker {
    process: usize,
    thread: Option<fork::JoinHandle<()>>,
}

impl Worker {
    pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        Ok(Self { process: fork::process(), thread: Some(fork::spawn(name, work)?) })
    }

    fn is_inherited(&self) -> bool {
        self.process != fork::process()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        match self.thread.take() {
            // The child has no such thread, and may have given its stack to another.
            thread if self.is_inherited() => mem::forget(thread),
            // It may be waiting for a flight of ours. The panic hook has reported a panic of its own.
            Some(thread) if !Leader::is_this_thread_one() => _ = thread.join(),
            _ => {}
        }
    }
}

type Job = Box<dyn FnOnce() + Send>;

/// Workers that take orders first come, first served. Dropping it abandons those that have not begun.
#[derive(Default)]
pub(crate) struct Crew {
    queue: Option<(Sender<Job>, Receiver<Job>)>,
    workers: Vec<Worker>,
}

/// Wait for a crew's orders in the order given: a later one may lack a worker for a reason that no flight shows.
pub(crate) struct Order<T> {
    flight: Flight,
    outcome: Arc<OnceLock<T>>,
}

impl Crew {
    /// Queues `job`, and hires one more worker if there are fewer than `threads`. Fails only if there can be none.
    pub(crate) fn order<T: Send + Sync + 'static>(
        &mut self,
        threads: usize,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<Order<T>> {
        if self.workers.first().is_some_and(Worker::is_inherited) {
            *self = Self::default();
        }
        let (orders, inbox) = self.queue.get_or_insert_with(unbounded);
        if self.workers.len() < threads {
            let inbox = inbox.clone();
            // A worker that died of a panic would leave later orders waiting.
            let work = move || inbox.iter().for_each(|job| _ = catch_unwind(AssertUnwindSafe(job)));
            match Worker::spawn("loader", work) {
                Ok(worker) => self.workers.push(worker),
                Err(error) if self.workers.is_empty() => return Err(error),
                Err(_) => {}
            }
        }
        let (leader, outcome) = (Leader::pending(), Arc::new(OnceLock::new()));
        let order = Order { flight: leader.flight(), outcome: outcome.clone() };
        // It cannot fail while we hold the inbox.
        _ = orders.send(Box::new(move || {
            let _leader = leader.begin();
            _ = outcome.set(job());
            drop(outcome);
        }));
        Ok(order)
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        match self.queue.take() {
            // A worker of the parent's may have been in the middle of it.
            queue if self.workers.first().is_some_and(Worker::is_inherited) => mem::forget(queue),
            Some((_orders, inbox)) => inbox.try_iter().for_each(drop),
            None => {}
        }
    }
}

impl<T> Order<T> {
    /// The job's result, or `None` if it was abandoned, by a panic, by its crew or by `fork`.
    pub(crate) fn wait(self) -> Result<Option<T>> {
        self.flight.wait()?;
        Ok(Arc::into_inner(self.outcome).and_then(OnceLock::into_inner))
    }
}
