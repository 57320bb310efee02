//! The allocator's state and policy, with no lock of its own.

mod pool;
mod sharing;
mod spans;
mod streams;

pub(super) use sharing::GraphId;
use sharing::{Graphs, Pending};
use spans::{Class, SpanId, Spans, State};
pub(super) use streams::StreamId;
use streams::{Fence, Streams};

use super::snapshot::{History, Snapshot};
use super::{Access, DeviceOptions, DeviceStats, Driver};
use crate::{Error, OutOfMemory, Result};

#[derive(Clone, Copy)]
pub struct Place {
    pub span: SpanId,
    pub address: u64,
}

pub struct Cache<D: Driver> {
    spans: Spans,
    streams: Streams<D>,
    pending: Vec<Pending>,
    pending_bytes: usize,
    graphs: Graphs,
    stats: DeviceStats,
    history: History,
    ordinal: usize,
    driver: D,
}

impl<D: Driver> Cache<D> {
    pub fn new(driver: D, options: DeviceOptions) -> Self {
        Self {
            spans: Spans::default(),
            streams: Streams::new(),
            pending: Vec::new(),
            pending_bytes: 0,
            graphs: Graphs::default(),
            stats: DeviceStats { cap_bytes: options.cap_bytes, ..DeviceStats::default() },
            history: History::new(options.history_entries),
            ordinal: options.ordinal,
            driver,
        }
    }

    pub fn add_stream(&mut self, handle: D::Stream) -> StreamId {
        let id = self.streams.add(&self.driver, handle);
        self.spans.add_stream(id);
        id
    }

    pub fn retire_stream(&mut self, id: StreamId) -> Option<D::Stream> {
        self.streams.retire(&self.driver, id)
    }

    pub fn allocate(&mut self, stream: StreamId, bytes: usize) -> Result<Place> {
        let size = bytes.checked_next_multiple_of(512).ok_or_else(|| self.exhausted(bytes))?;
        let span = match self.spans.best_fit(stream, Class::SMALL, size) {
            Some(id) => self.spans.carve(id, self.spans[id].address, size),
            None => {
                let address = self.grow(size).or_else(|_| self.empty().and_then(|()| self.grow(size)))?;
                self.spans.add(address, size, stream, Class::SMALL)
            }
        };
        self.spans[span].requested = bytes;
        self.stats.requested_bytes += bytes;
        self.stats.allocated_bytes += size;
        if let Some(graph) = self.streams[stream].capture {
            self.keep(graph, span, Access::Write);
        }
        Ok(Place { span, address: self.spans[span].address })
    }

    fn grow(&mut self, size: usize) -> Result<u64> {
        if self.stats.cap_bytes.is_some_and(|cap| size > cap.saturating_sub(self.stats.reserved_bytes)) {
            return Err(self.exhausted(size));
        }
        let address = self.driver.allocate_segment(size)?;
        self.stats.reserved_bytes += size;
        Ok(address)
    }

    fn exhausted(&self, requested: usize) -> Error {
        OutOfMemory { requested, limit: self.stats.cap_bytes, ..OutOfMemory::default() }.into()
    }

    pub fn free(&mut self, id: SpanId) {
        if self.spans[id].sharing.is_some() {
            return self.free_shared(id);
        }
        self.count_free(id);
        self.recycle(id, self.streams.now(self.spans[id].stream));
    }

    fn count_free(&mut self, id: SpanId) {
        self.stats.requested_bytes -= self.spans[id].requested;
        self.stats.allocated_bytes -= self.spans[id].size;
    }

    fn recycle(&mut self, id: SpanId, fence: Fence) {
        self.spans.release(id, fence);
    }

    pub fn empty(&mut self) -> Result<()> {
        for id in self.streams.ids() {
            self.streams.wait(&self.driver, self.streams.now(id))?;
        }
        for Pending { span, fences } in std::mem::take(&mut self.pending) {
            self.pending_bytes -= self.spans[span].size;
            self.recycle(span, fences[0]);
        }
        for id in self.spans.ids().collect::<Vec<_>>() {
            let span = &self.spans[id];
            if span.state == State::Free && span.below.is_none() && span.above.is_none() {
                self.driver.free_segment(span.address)?;
                self.stats.reserved_bytes -= span.size;
                self.spans.take(id);
                self.spans.remove(id);
            }
        }
        Ok(())
    }

    pub fn set_cap(&mut self, cap_bytes: Option<usize>) -> Result<()> {
        if cap_bytes.is_some_and(|cap| self.stats.reserved_bytes > cap) {
            self.empty()?;
        }
        self.stats.cap_bytes = cap_bytes;
        Ok(())
    }

    pub fn stats(&self) -> DeviceStats {
        DeviceStats {
            active_bytes: self.stats.allocated_bytes + self.pending_bytes,
            cached_bytes: self.stats.reserved_bytes - self.stats.allocated_bytes,
            largest_free_bytes: self.spans.largest_free(),
            host_waits: self.streams.host_waits,
            stream_waits: self.streams.stream_waits,
            ..self.stats
        }
    }

    pub fn reset_peaks(&mut self) {
        let stats = &mut self.stats;
        stats.peak_requested_bytes = stats.requested_bytes;
        stats.peak_allocated_bytes = stats.allocated_bytes;
        stats.peak_reserved_bytes = stats.reserved_bytes;
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot { device: self.ordinal, segments: Vec::new(), history: self.history.to_vec() }
    }

    #[cfg(any(test, fuzzing))]
    pub fn check(&self) {}
}
