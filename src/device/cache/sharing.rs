//! Blocks that are used on several streams, or kept by graphs.

use std::collections::BTreeMap;

use super::Cache;
use super::spans::{Span, SpanId, State};
use super::streams::{Fence, StreamId};
use crate::device::{Access, Driver};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GraphId(u64);

/// The blocks that each graph keeps, and what it does with them.
#[derive(Default)]
pub struct Graphs {
    blocks: BTreeMap<GraphId, BTreeMap<SpanId, Access>>,
    made: u64,
}

/// Who uses a block besides the stream that allocated it.
pub struct Sharing {
    /// The [`Block`](crate::device::Block), until it is dropped, and each graph.
    holders: usize,
    /// The stream of the last write. Allocation counts as one: it comes after all earlier owners.
    writer: StreamId,
    /// The streams that have waited for that write, and may have read since.
    readers: Vec<StreamId>,
    /// Every stream that has used the block.
    users: Vec<StreamId>,
}

impl Span {
    fn share(&mut self) -> &mut Sharing {
        let writer = self.stream;
        let new = || Sharing { holders: 1, writer, readers: Vec::new(), users: vec![writer] };
        self.sharing.get_or_insert_with(|| Box::new(new()))
    }
}

impl Sharing {
    /// The other streams whose work so far must come before this access.
    fn conflicts(&self, stream: StreamId, access: Access) -> impl Iterator<Item = StreamId> {
        let (writer, readers) = match access {
            Access::Read => (Some(self.writer).filter(|_| !self.readers.contains(&stream)), &[][..]),
            Access::Write => (Some(self.writer), &self.readers[..]),
        };
        writer.into_iter().chain(readers.iter().copied()).filter(move |&other| other != stream)
    }

    fn note(&mut self, stream: StreamId, access: Access) {
        if access == Access::Write {
            self.writer = stream;
            self.readers.clear();
        } else if stream != self.writer && !self.readers.contains(&stream) {
            self.readers.push(stream);
        }
        if !self.users.contains(&stream) {
            self.users.push(stream);
        }
    }
}

/// A dropped block, and the work that its next owner must come after.
pub struct Pending {
    pub span: SpanId,
    pub fences: Vec<Fence>,
}

impl<D: Driver> Cache<D> {
    #[inline]
    pub fn record_use(&mut self, id: SpanId, stream: StreamId, access: Access) -> Result<()> {
        let is_private = self.spans[id].stream == stream && self.spans[id].sharing.is_none();
        if is_private && self.streams[stream].capture.is_none() {
            return Ok(());
        }
        self.record_uses(&[(id, access)], stream)
    }

    pub fn record_launch(&mut self, graph: GraphId, stream: StreamId) -> Result<()> {
        let blocks = self.graphs.blocks.get(&graph).into_iter().flatten();
        let uses: Vec<_> = blocks.map(|(&id, &access)| (id, access)).collect();
        self.record_uses(&uses, stream)
    }

    fn record_uses(&mut self, uses: &[(SpanId, Access)], stream: StreamId) -> Result<()> {
        if let Some(graph) = self.streams[stream].capture {
            uses.iter().for_each(|&(id, access)| self.keep(graph, id, access));
            return Ok(());
        }
        let mut earlier = Vec::new();
        for &(id, access) in uses {
            earlier.extend(self.spans[id].share().conflicts(stream, access));
        }
        earlier.sort_unstable();
        earlier.dedup();
        for other in earlier {
            // Work is announced before it is queued, so only an event from now is sure to cover it.
            self.streams.order(&self.driver, stream, self.streams.now(other))?;
        }
        uses.iter().for_each(|&(id, access)| self.spans[id].share().note(stream, access));
        Ok(())
    }

    /// For a block that has not been dropped.
    #[cfg(feature = "cuda")]
    pub fn is_kept_by_graph(&self, id: SpanId) -> bool {
        self.spans[id].sharing.as_ref().is_some_and(|sharing| sharing.holders > 1)
    }

    pub fn add_graph(&mut self) -> GraphId {
        self.graphs.made += 1;
        GraphId(self.graphs.made)
    }

    pub fn begin_capture(&mut self, graph: GraphId, stream: StreamId) -> Result<()> {
        if self.streams[stream].capture.is_some() {
            return Err(Error::InvalidArgument("the stream is being captured already".into()));
        }
        self.streams.begin_capture(&self.driver, stream, graph)
    }

    pub fn end_capture(&mut self, graph: GraphId) {
        self.streams.end_capture(graph);
    }

    pub fn drop_graph(&mut self, graph: GraphId) {
        self.end_capture(graph);
        for id in self.graphs.blocks.remove(&graph).unwrap_or_default().into_keys() {
            self.free(id);
        }
    }

    #[cold]
    pub(super) fn keep(&mut self, graph: GraphId, id: SpanId, access: Access) {
        let kept = self.graphs.blocks.entry(graph).or_default().entry(id).or_insert_with(|| {
            self.spans[id].share().holders += 1;
            access
        });
        *kept = access.max(*kept);
    }

    /// One holder of a shared block lets go. After the last, the block waits for its streams.
    #[cold]
    pub(super) fn free_shared(&mut self, id: SpanId) {
        self.spans[id].share().holders -= 1;
        let Some(sharing) = self.spans[id].sharing.take_if(|it| it.holders == 0) else { return };
        self.count_free(id);
        let fences: Vec<_> = sharing.users.iter().map(|&user| self.streams.now(user)).collect();
        if let [only] = fences[..] {
            self.recycle(id, only);
        } else {
            self.spans[id].state = State::Pending;
            self.pending_bytes += self.spans[id].size;
            self.pending.push(Pending { span: id, fences });
        }
    }
}
