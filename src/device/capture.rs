//! The allocator's side of capturing work into a graph.

use std::fmt;

use super::cache::GraphId;
use super::{CachingAllocator, Driver, StreamHandle};
use crate::Result;

impl<D: Driver> StreamHandle<D> {
    /// Opens a capture scope. Call it before the driver's capture begins, and end the scope after
    /// the driver's capture has ended: in between, the allocator makes no call on this stream.
    ///
    /// # Errors
    ///
    /// If the stream is being captured already, or the driver fails.
    pub fn begin_capture(&self) -> Result<CaptureScope<D>> {
        let id = self.allocator.lock()?.add_graph();
        let mut capture = CaptureScope(GraphMemory { allocator: self.allocator.clone(), id });
        capture.join(self)?;
        Ok(capture)
    }
}

/// An open capture scope. It keeps every block that is allocated or used on its streams.
///
/// A block that is allocated and dropped in the scope, and used on one stream only, may give its memory to that
/// stream's later blocks in the scope. So a launch may overwrite any block that was allocated in the scope. What is
/// dropped after a second stream has [joined](Self::join) is not reused, since nothing orders the branches.
///
/// Dropping it abandons the capture and lets go of the blocks.
///
/// ```
/// use tensorheap::device::{CachingAllocator, SimulatedDriver};
///
/// let stream = CachingAllocator::new(SimulatedDriver::new()).add_stream(0);
/// let capture = stream.begin_capture()?;
/// let scratch = stream.allocate(4096)?.address();
/// let graph = capture.finish();
/// assert_ne!(stream.allocate(4096)?.address(), scratch);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub struct CaptureScope<D: Driver>(GraphMemory<D>);

impl<D: Driver> CaptureScope<D> {
    /// Adds a stream to the scope. Call it before the captured work forks to that stream.
    ///
    /// # Errors
    ///
    /// If the stream is being captured already or belongs to another allocator, or the driver
    /// fails.
    ///
    /// ```
    /// # use tensorheap::device::{CachingAllocator, SimulatedDriver};
    /// # let allocator = CachingAllocator::new(SimulatedDriver::new());
    /// let (main, side) = (allocator.add_stream(0), allocator.add_stream(1));
    /// main.begin_capture()?.join(&side)?;
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn join(&mut self, stream: &StreamHandle<D>) -> Result<()> {
        let GraphMemory { allocator, id } = &self.0;
        let stream = allocator.id_of(stream)?;
        allocator.lock()?.begin_capture(*id, stream)
    }

    /// Ends the scope. The result must live as long as the graph can be launched.
    pub fn finish(self) -> GraphMemory<D> {
        self.0.allocator.update(|cache| cache.end_capture(self.0.id));
        self.0
    }
}

impl<D: Driver> fmt::Debug for CaptureScope<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CaptureScope").field(&self.0).finish()
    }
}

/// The blocks that a graph uses. They stay valid and private until this is dropped.
///
/// ```
/// use tensorheap::device::{CachingAllocator, SimulatedDriver};
///
/// let allocator = CachingAllocator::new(SimulatedDriver::new());
/// let stream = allocator.add_stream(0);
/// let capture = stream.begin_capture()?;
/// drop(stream.allocate(4096)?);
/// let graph = capture.finish();
/// assert_eq!(allocator.stats().allocated_bytes, 4096);
/// drop(graph);
/// assert_eq!(allocator.stats().allocated_bytes, 0);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[must_use = "dropping it lets go of the graph's blocks"]
pub struct GraphMemory<D: Driver> {
    allocator: CachingAllocator<D>,
    id: GraphId,
}

impl<D: Driver> GraphMemory<D> {
    /// Announces a launch on `stream`: [`record_use`](super::Block::record_use) for every block.
    ///
    /// # Errors
    ///
    /// If the stream belongs to another allocator, or the driver fails. The graph must then not be
    /// launched.
    pub fn record_launch(&self, stream: &StreamHandle<D>) -> Result<()> {
        let stream = self.allocator.id_of(stream)?;
        self.allocator.lock()?.record_launch(self.id, stream)
    }
}

impl<D: Driver> Drop for GraphMemory<D> {
    fn drop(&mut self) {
        self.allocator.update(|cache| cache.drop_graph(self.id));
    }
}

impl<D: Driver> fmt::Debug for GraphMemory<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphMemory").field("id", &self.id).finish_non_exhaustive()
    }
}
