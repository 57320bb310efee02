//! Blocks that are used on several streams, or kept by graphs.

use super::spans::{Class, SpanId, State};
use super::streams::{GraphId, StreamId};
use super::{Cache, Pending};
use crate::device::{Access, Driver};
use crate::{Error, Result};

impl<D: Driver> Cache<D> {
    #[inline]
    pub fn record_use(&mut self, id: SpanId, stream: StreamId, access: Access) -> Result<()> {
        let is_private = self.spans[id].stream == stream && self.spans[id].users.is_none();
        if is_private && self.streams[stream].capture.is_none() {
            return Ok(());
        }
        self.record_uses(&[(id, access)], stream)
    }

    pub fn record_launch(&mut self, graph: GraphId, stream: StreamId) -> Result<()> {
        let uses: Vec<_> = self.graphs[&graph].iter().map(|(&id, &access)| (id, access)).collect();
        self.record_uses(&uses, stream)
    }

    fn record_uses(&mut self, uses: &[(SpanId, Access)], stream: StreamId) -> Result<()> {
        if let Some(graph) = self.streams[stream].capture {
            uses.iter().for_each(|&(id, access)| self.keep(graph, id, access));
        } else {
            let mut earlier = Vec::new();
            for &(id, access) in uses {
                earlier.extend(self.spans[id].share().conflicts(stream, access));
            }
            earlier.sort_unstable();
            earlier.dedup();
            for other in earlier {
                // Work is announced before it is queued, so only an event from now is sure to cover it.
                if !self.streams.order(&self.supply.driver, stream, self.streams.now(other))? {
                    let cause = "the memory was last used on a stream that someone else is capturing";
                    return Err(Error::InvalidArgument(cause.into()));
                }
            }
            uses.iter().for_each(|&(id, access)| self.spans[id].share().note(stream, access));
        }
        for &(id, _) in uses {
            if self.spans[id].stream != stream {
                self.spans[id].share().private_to = None;
            }
        }
        Ok(())
    }

    /// For a block that has not been dropped.
    pub fn is_kept_by_graph(&self, id: SpanId) -> bool {
        self.spans[id].users.as_ref().is_some_and(|users| users.holders > 1)
    }

    pub fn add_graph(&mut self) -> GraphId {
        let graph = GraphId(self.graphs.last_key_value().map_or(0, |(last, _)| last.0 + 1));
        self.graphs.insert(graph, Default::default());
        graph
    }

    pub fn begin_capture(&mut self, graph: GraphId, stream: StreamId) -> Result<()> {
        self.streams.begin_capture(&self.supply.driver, stream, graph)
    }

    /// What the capture has freed becomes blocks that only the graph holds.
    pub fn end_capture(&mut self, graph: GraphId) {
        for stream in self.streams.ids() {
            if self.streams[stream].capture != Some(graph) {
                continue;
            }
            for class in Class::ALL {
                while let Some(id) = self.spans.scratch(stream, class).best_fit(0) {
                    self.spans.take(id);
                    self.leave_to_graph(graph, id);
                }
            }
            self.streams.end_capture(stream);
        }
    }

    pub fn drop_graph(&mut self, graph: GraphId) {
        self.end_capture(graph);
        for id in self.graphs.remove(&graph).unwrap_or_default().into_keys() {
            self.spans[id].share().private_to.take_if(|private_to| *private_to == graph);
            self.free_shared(id);
        }
    }

    pub(super) fn keep(&mut self, graph: GraphId, id: SpanId, access: Access) {
        let kept = self.graphs.entry(graph).or_default().entry(id).or_insert_with(|| {
            self.spans[id].share().holders += 1;
            access
        });
        *kept = access.max(*kept);
    }

    fn leave_to_graph(&mut self, graph: GraphId, id: SpanId) {
        self.count_allocation(id, self.spans[id].size);
        self.spans[id].share();
        self.graphs.entry(graph).or_default().insert(id, Access::Write);
    }

    /// One holder of a shared block lets go. After the last, the block waits for its streams.
    #[cold]
    pub(super) fn free_shared(&mut self, id: SpanId) {
        let capture = self.streams[self.spans[id].stream].capture;
        if let Some(graph) = capture.filter(|_| self.spans[id].share().private_to == capture)
            && !self.has_branches(graph)
        {
            return self.free_in_capture(graph, id);
        }
        self.spans[id].share().holders -= 1;
        let Some(users) = self.spans[id].users.take_if(|it| it.holders == 0) else { return };
        self.count_free(id);
        if let [only] = users.streams[..] {
            return self.recycle(id, self.streams.now(only));
        }
        self.spans[id].state = State::Pending;
        self.stats.active_bytes += self.spans[id].size;
        let fences = users.streams.iter().map(|&user| self.streams.now(user)).collect();
        self.pending[users.streams[users.streams.len() - 1].index()].push_back(Pending { span: id, fences });
    }

    /// Nothing orders branches, and a block that is allocated on one may be used on another.
    fn has_branches(&self, graph: GraphId) -> bool {
        self.streams.ids().filter(|&stream| self.streams[stream].capture == Some(graph)).count() > 1
    }

    /// All later work of the capture comes after this block's in every launch, so it may have the memory.
    fn free_in_capture(&mut self, graph: GraphId, id: SpanId) {
        self.graphs.entry(graph).or_default().remove(&id);
        self.spans[id].users = None;
        self.count_free(id);
        self.note_block("free_completed", id);
        let fence = self.streams.now(self.spans[id].stream);
        let Some(loan) = self.pages.as_mut().and_then(|pages| pages.loans.get_mut(&id)) else {
            self.spans.release_as(id, fence, State::Scratch);
            return;
        };
        for piece in loan.pieces.drain(..) {
            self.spans.release_as(piece, fence, State::Scratch);
        }
        // The graph names the view's addresses. An empty block keeps them mapped.
        self.spans[id].size = 0;
        self.leave_to_graph(graph, id);
    }
}
