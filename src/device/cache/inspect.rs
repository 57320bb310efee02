//! Statistics, error reports and snapshots.

use super::Cache;
use super::spans::{Class, Span, SpanId, State};
use super::streams::StreamId;
use crate::device::snapshot::{Piece, PieceState, Segment};
use crate::device::{DeviceStats, Driver, Snapshot};
use crate::{Error, OutOfMemory};

impl<D: Driver> Cache<D> {
    pub fn stats(&self) -> DeviceStats {
        DeviceStats {
            active_bytes: self.stats.allocated_bytes + self.pending_bytes,
            reserved_bytes: self.ledger.reserved_bytes,
            cached_bytes: self.ledger.reserved_bytes - self.stats.allocated_bytes,
            largest_free_bytes: self.spans.largest_free(),
            peak_reserved_bytes: self.ledger.peak_reserved_bytes,
            limit_bytes: self.ledger.limit_bytes,
            driver_calls: self.ledger.calls,
            host_waits: self.streams.host_waits,
            stream_waits: self.streams.stream_waits,
            ..self.stats
        }
    }

    pub fn reset_peaks(&mut self) {
        self.stats.peak_requested_bytes = self.stats.requested_bytes;
        self.stats.peak_allocated_bytes = self.stats.allocated_bytes;
        self.ledger.peak_reserved_bytes = self.ledger.reserved_bytes;
    }

    /// Counts a failed request, and describes it.
    #[cold]
    pub(super) fn out_of_memory(&mut self, stream: StreamId, requested: usize) -> Error {
        self.stats.num_ooms += 1;
        let (stats, limit) = (self.stats(), self.ledger.ceiling());
        let room = limit.map_or(0, |limit| limit.saturating_sub(stats.reserved_bytes));
        self.history.note("oom", room as u64, requested, stream.index());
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
        if self.history.is_on() {
            self.note_pieces(action, id);
        }
    }

    #[cold]
    fn note_pieces(&mut self, action: &'static str, id: SpanId) {
        for (piece, requested) in self.pieces_of(id) {
            self.history.note(action, self.spans[piece].address, requested, self.spans[id].stream.index());
        }
    }

    /// The spans that hold a block's memory, each with its share of the requested bytes.
    fn pieces_of(&self, id: SpanId) -> Vec<(SpanId, usize)> {
        let pieces = self.views.loans.get(&id).map_or(std::slice::from_ref(&id), |loan| &loan.pieces);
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
                State::Free => (PieceState::Inactive, vec![(id, 0)]),
                State::Taken => (PieceState::Allocated, self.pieces_of(id)),
                State::Pending => (PieceState::AwaitingFree, self.pieces_of(id)),
                State::Lent | State::Frontier | State::Vacant => continue,
            };
            for (id, requested) in parts {
                pieces.push((&self.spans[id], Piece { size: self.spans[id].size, requested, state }));
            }
        }
        pieces.sort_unstable_by_key(|(span, _)| span.address);

        let continues = |low: &Span, high: &Span| {
            high.below.is_some() && (low.stream, low.class) == (high.stream, high.class)
        };
        let segments = pieces.chunk_by(|(low, _), (high, _)| continues(low, high)).map(|run| Segment {
            address: run[0].0.address,
            stream: run[0].0.stream.index(),
            is_small: run[0].0.class == Class::Small,
            is_expandable: self.page.is_some(),
            blocks: run.iter().map(|(_, piece)| piece.clone()).collect(),
        });
        Snapshot { device: self.ordinal, segments: segments.collect(), history: self.history.to_vec() }
    }
}
