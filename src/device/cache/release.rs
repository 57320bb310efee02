//! Giving memory back to the driver.

use super::Cache;
use super::sharing::Pending;
use super::slack::Slack;
use super::spans::{SpanId, State};
use super::streams::{Epoch, Fence};
use crate::Result;
use crate::device::Driver;

impl<D: Driver> Cache<D> {
    /// Waits for the work on all cached memory, and gives back what holds no block.
    pub fn empty(&mut self) -> Result<()> {
        self.wait_for_cached()?;
        for Pending { span, .. } in std::mem::take(&mut self.pending) {
            self.recycle_pending(span, Fence { stream: self.spans[span].stream, epoch: Epoch::IDLE });
        }
        self.merge_across_pools();
        match self.page {
            Some(page) => self.discard_pages(page),
            None => self.discard_segments(),
        }
        self.slack = Slack::default();
        self.ledger.sweep(&self.driver)
    }

    pub fn set_limit(&mut self, limit_bytes: Option<usize>) -> Result<()> {
        if limit_bytes.is_some_and(|limit| self.ledger.reserved_bytes > limit) {
            self.empty()?;
        }
        self.ledger.limit_bytes = limit_bytes;
        Ok(())
    }

    fn wait_for_cached(&mut self) -> Result<()> {
        let free = self.spans.ids().filter(|&id| self.spans[id].state == State::Free);
        let mut fences: Vec<_> = free.map(|id| self.spans[id].fence()).collect();
        fences.extend(self.pending.iter().flat_map(|pending| &pending.fences));
        fences.extend(self.views.all.values().flat_map(|view| &view.fences));
        // The latest of each stream comes first, and settles the others.
        fences.sort_unstable();
        fences.iter().rev().try_for_each(|&fence| self.streams.wait(&self.driver, fence))
    }

    /// Merges all free neighbours. No work may be left on them.
    fn merge_across_pools(&mut self) {
        for mut id in self.spans.ids().collect::<Vec<_>>() {
            let is_free = |cache: &Self, id: SpanId| cache.spans[id].state == State::Free;
            while is_free(self, id)
                && let Some(above) = self.spans[id].above.filter(|&above| is_free(self, above))
            {
                let fence = Fence { stream: self.spans[id].stream, epoch: Epoch::IDLE };
                id = self.spans.transfer(above, fence, self.spans[id].class);
            }
        }
    }
}

impl<D: Driver> Drop for Cache<D> {
    fn drop(&mut self) {
        // Nobody is left to hear of an error. After a second one the memory stays with the driver,
        // which is better than unmapping it under work that may still run.
        let _ = self.empty().or_else(|_| self.empty());
    }
}
