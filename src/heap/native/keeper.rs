//! The background thread. It gives idle memory back, empties the caches of sleeping threads and audits huge pages.
//!
//! An allocation starts it when the heap has grown. With nothing to do it sleeps until it is called, or ends if the
//! heap is small again.

use std::time::Duration;

use super::heap::Heap;
use crate::os::Os;

/// The reasons to ring its bell.
pub struct Call;

impl Call {
    /// Enough is warm to be worth watching.
    pub const IDLE: u32 = 1 << 1;
    /// Threads' caches may hold much.
    pub const STOCK: u32 = 1 << 2;
    /// Frames were put on probation.
    pub const AUDIT: u32 = 1 << 3;
    /// Many frames were cleared.
    pub const CLEARED: u32 = 1 << 4;
    /// The exchange holds spans.
    pub const EXCHANGE: u32 = 1 << 5;
    /// The settings have changed, or it may no longer be needed.
    pub const CHANGE: u32 = 1 << 6;
}

/// How long it may sleep.
#[derive(Clone, Copy)]
pub struct Rest {
    pub until: Option<Duration>,
    /// The calls that can wait until then.
    muted: u32,
}

impl Rest {
    pub const FOR_EVER: Self = Self { until: None, muted: 0 };

    pub fn until(time: Duration) -> Self {
        Self { until: Some(time), muted: 0 }
    }

    pub fn deaf_to(self, muted: u32) -> Self {
        Self { muted, ..self }
    }

    /// Whichever ends first.
    pub fn or(self, other: Self) -> Self {
        Self { until: self.until.into_iter().chain(other.until).min(), muted: self.muted | other.muted }
    }
}

impl<O: Os> Heap<O> {
    /// The thread's whole life.
    pub fn keep(&self) {
        while let Some(Rest { until, muted }) = self.do_chores() {
            self.pages.bell.wait(muted, until.map(|time| time.saturating_sub(self.pages.os.now())));
        }
    }

    /// Does what is due, and says how long to sleep, or that the thread has retired.
    pub fn do_chores(&self) -> Option<Rest> {
        let pages = &self.pages;
        pages.bell.listen();
        let rest = self
            .small()
            .watch_caches()
            .or(pages.watch_exchange())
            .or(pages.watch_warm_pages())
            .or(pages.watch_frames());
        // Only a thread with a cache would dismiss it.
        let is_needed = rest.until.is_some() || !pages.is_small() && self.caches.threads() > 0;
        let may_stay = is_needed && pages.is_keeper_wanted();
        (may_stay || !pages.retire_keeper()).then_some(rest)
    }
}
