//! Which streams have used a block, and whom each must wait for.

use super::streams::{GraphId, StreamId};
use crate::device::Access;

/// The users of a block that has left its stream or entered a graph.
pub struct Users {
    /// The [`Block`](crate::device::Block), until it is dropped, and each graph.
    pub holders: usize,
    /// The capture that allocated it, for as long as no other stream has used it.
    pub private_to: Option<GraphId>,
    /// Every stream that has used it.
    pub streams: Vec<StreamId>,
    /// The stream of the last write. Allocation counts as one: it comes after all earlier owners.
    writer: StreamId,
    /// The streams that have waited for that write, and may have read since.
    readers: Vec<StreamId>,
}

impl Users {
    pub fn new(writer: StreamId) -> Self {
        Self { holders: 1, private_to: None, streams: vec![writer], writer, readers: Vec::new() }
    }

    /// The other streams whose work so far must come before this access.
    pub fn conflicts(&self, stream: StreamId, access: Access) -> impl Iterator<Item = StreamId> {
        let (writer, readers) = match access {
            Access::Read => (Some(self.writer).filter(|_| !self.readers.contains(&stream)), &[][..]),
            Access::Write => (Some(self.writer), &self.readers[..]),
        };
        writer.into_iter().chain(readers.iter().copied()).filter(move |&other| other != stream)
    }

    pub fn note(&mut self, stream: StreamId, access: Access) {
        if access == Access::Write {
            self.writer = stream;
            self.readers.clear();
        } else if stream != self.writer && !self.readers.contains(&stream) {
            self.readers.push(stream);
        }
        if !self.streams.contains(&stream) {
            self.streams.push(stream);
        }
    }
}
