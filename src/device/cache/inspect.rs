//! Statistics, error reports, snapshots and the checker.

use super::Cache;
use super::spans::{Class, Span, SpanId, State};
use super::streams::StreamId;
use crate::device::snapshot::{Piece, PieceState, Segment};
use crate::device::{DeviceStats, Driver, Snapshot};
use crate::{Error, OutOfMemory};

impl<D: Driver> Cache<D> {
    pub fn stats(&self) -> DeviceStats {
        DeviceStats {
            active_bytes: self.stats.allocated_bytes + self.stats.active_bytes,
            reserved_bytes: self.supply.reserved_bytes,
            cached_bytes: self.supply.reserved_bytes - self.stats.allocated_bytes,
            largest_free_bytes: self.spans.largest_free(),
            peak_reserved_bytes: self.supply.peak_reserved_bytes,
            limit_bytes: self.supply.limit_bytes,
            driver_calls: self.supply.calls,
            event_calls: self.streams.calls,
            host_waits: self.streams.host_waits,
            stream_waits: self.streams.stream_waits,
            ..self.stats
        }
    }

    pub fn reset_peaks(&mut self) {
        self.stats.peak_requested_bytes = self.stats.requested_bytes;
        self.stats.peak_allocated_bytes = self.stats.allocated_bytes;
        self.supply.peak_reserved_bytes = self.supply.reserved_bytes;
    }

    /// Counts a failed request, and describes it.
    #[cold]
    pub(super) fn out_of_memory(&mut self, stream: StreamId, requested: usize) -> Error {
        self.stats.num_ooms += 1;
        let (stats, limit) = (self.stats(), self.supply.ceiling());
        let room = limit.map_or(0, |limit| limit.saturating_sub(stats.reserved_bytes));
        self.supply.history.note("oom", room as u64, requested, stream.index());
        Error::OutOfMemory(OutOfMemory {
            requested,
            live: Some(stats.allocated_bytes),
            cached: Some(stats.cached_bytes),
            largest_free: Some(stats.largest_free_bytes),
            limit,
            ..OutOfMemory::default()
        })
    }

    #[inline]
    pub(super) fn note_block(&mut self, action: &'static str, id: SpanId) {
        if self.supply.history.is_on() {
            self.note_pieces(action, id);
        }
    }

    #[cold]
    fn note_pieces(&mut self, action: &'static str, id: SpanId) {
        for (piece, requested) in self.pieces_of(id) {
            self.supply.history.note(
                action,
                self.spans[piece].address,
                requested,
                self.spans[id].stream.index(),
            );
        }
    }

    /// The spans that hold a block's memory, each with its share of the requested bytes.
    fn pieces_of(&self, id: SpanId) -> Vec<(SpanId, usize)> {
        let loan = self.pages.as_ref().and_then(|pages| pages.loans.get(&id));
        let pieces = loan.map_or(std::slice::from_ref(&id), |loan| &loan.pieces);
        let mut left = self.spans[id].requested;
        let share = |&piece: &SpanId| {
            let share = left.min(self.spans[piece].size);
            left -= share;
            (piece, share)
        };
        pieces.iter().map(share).collect()
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut pieces: Vec<(&Span, Piece)> = Vec::new();
        for id in self.spans.ids() {
            let (state, parts) = match self.spans[id].state {
                State::Free | State::Scratch => (PieceState::Inactive, vec![(id, 0)]),
                State::Taken => (PieceState::Allocated, self.pieces_of(id)),
                State::Pending => (PieceState::AwaitingFree, self.pieces_of(id)),
                State::Lent | State::Frontier | State::Vacant => continue,
            };
            for (id, requested) in parts {
                pieces.push((&self.spans[id], Piece { size: self.spans[id].size, requested, state }));
            }
        }
        pieces.sort_unstable_by_key(|(span, _)| span.address);

        // The viewer undoes each `segment_map` within one segment, so a segment is not cut where it changes hands.
        let segments = pieces.chunk_by(|_, (high, _)| high.below.is_some()).map(|run| Segment {
            address: run[0].0.address,
            is_small: run
                .iter()
                .all(|(span, piece)| span.class == Class::Small || piece.state == PieceState::Inactive)
                && run.iter().any(|(span, _)| span.class == Class::Small),
            is_expandable: self.pages.is_some(),
            blocks: run.iter().map(|(_, piece)| piece.clone()).collect(),
        });
        self.supply.history.snapshot(segments.collect())
    }

    /// Panics unless the identities above [`Cache`] and its parts hold.
    #[cfg(feature = "_fuzz")]
    pub fn check(&self) {
        let spans = || self.spans.ids().map(|id| &self.spans[id]);
        let total = |counts: &dyn Fn(&Span) -> bool| -> usize {
            spans().filter(|span| counts(span)).map(|span| span.size).sum()
        };
        let held = total(&|span| !span.is_stitched);
        let litter: usize = self.supply.litter.iter().map(|litter| litter.reserved_bytes()).sum();
        assert_eq!(held + litter, self.supply.reserved_bytes);
        assert_eq!(total(&|span| span.state == State::Taken), self.stats.allocated_bytes);
        assert_eq!(total(&|span| span.state == State::Pending), self.stats.active_bytes);
        assert_eq!(total(&|span| span.state == State::Lent), total(&|span| span.is_stitched));

        let is_in_set = |span: &Span| matches!(span.state, State::Free | State::Scratch);
        for id in self.spans.ids() {
            let span = &self.spans[id];
            assert!(span.below.is_none_or(|below| self.spans[below].above == Some(id)));
            let Some(above) = span.above.map(|above| &self.spans[above]) else { continue };
            assert_eq!((above.below, above.address), (Some(id), span.end()));
            let set = |span: &Span| (span.state, span.stream, span.class);
            assert!(!is_in_set(span) || set(span) != set(above), "free neighbours were not merged");
        }

        let mut in_sets = 0;
        for (stream, class) in self.streams.ids().flat_map(|stream| Class::ALL.map(|class| (stream, class))) {
            let (free, scratch) = (self.spans.free(stream, class), self.spans.scratch(stream, class));
            assert!(scratch.best_fit(0).is_none() || self.streams[stream].capture.is_some());
            for span in free.fits(0).chain(scratch.fits(0)).map(|id| &self.spans[id]) {
                assert!(is_in_set(span) && span.stream == stream && span.fence() <= self.streams.now(stream));
                in_sets += span.size;
            }
        }
        assert_eq!(in_sets, total(&is_in_set));

        if let Some(pages) = &self.pages {
            assert_eq!(pages.homes.handles.values().map(|handle| handle.bytes).sum::<usize>(), held);
            pages.views.check(&pages.homes, &pages.loans.values().map(|loan| loan.view).collect::<Vec<_>>());
        }
    }
}
