//! A walk over all the cache's records, for the fuzzer.

use super::Cache;
use super::spans::{Span, State};
use crate::device::Driver;

impl<D: Driver> Cache<D> {
    /// Panics unless the identities above [`Cache`] and its parts hold.
    pub fn check(&self) {
        let spans = || self.spans.ids().map(|id| &self.spans[id]);
        let total = |counts: &dyn Fn(&Span) -> bool| -> usize {
            spans().filter(|span| counts(span)).map(|span| span.size).sum()
        };
        let held = total(&|span| !span.is_stitched);
        assert_eq!(held + self.ledger.litter_bytes(), self.ledger.reserved_bytes);
        assert_eq!(total(&|span| span.state == State::Taken), self.stats.allocated_bytes);
        assert_eq!(total(&|span| span.state == State::Pending), self.pending_bytes);
        assert_eq!(total(&|span| span.state == State::Lent), total(&|span| span.is_stitched));
        assert!(self.page.is_none_or(|page| self.homes.pages.len() * page == held));

        for id in self.spans.ids() {
            let span = &self.spans[id];
            assert!(span.below.is_none_or(|below| self.spans[below].above == Some(id)));
            let Some(above) = span.above.map(|above| &self.spans[above]) else { continue };
            assert_eq!((above.below, above.address), (Some(id), span.end()));
            let pool = |span: &Span| (span.state == State::Free).then_some((span.stream, span.class));
            assert!(pool(span).is_none() || pool(span) != pool(above), "free neighbours were not merged");
        }

        let mut pooled = 0;
        for stream in self.streams.ids() {
            for span in self.spans.free_on(stream, 0).map(|id| &self.spans[id]) {
                assert_eq!((span.state, span.stream), (State::Free, stream));
                assert!(span.fence() <= self.streams.now(stream));
                pooled += span.size;
            }
        }
        assert_eq!(pooled, total(&|span| span.state == State::Free));

        for (&id, view) in &self.views.all {
            let blocks = self.views.loans.iter().filter(|(_, loan)| loan.view == id);
            assert_eq!(view.block_bytes, blocks.map(|(&block, _)| self.spans[block].size).sum::<usize>());
            assert!(view.homes().all(|home| self.homes.pages.contains_key(&home)));
        }
    }
}
