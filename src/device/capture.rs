//! The allocator's side of capturing work into a graph.

use std::fmt;

use super::cache::GraphId;
use super::{CachingAllocator, Driver, Stream};
use crate::Result;

impl<D: Driver> Stream<D> {
    /// Opens a capture scope. Call it before the driver's capture begins, and end the scope after
    /// the driver's capture has ended: in between, the allocator makes no call on this stream.
    ///
    /// # Errors
    ///
    /// If the stream is being captured already, or the driver fails.
    ///
    /// ```
    /// # use tensorheap::device::{CachingAllocator, SimulatedDriver};
    /// # let stream = CachingAllocator::new(SimulatedDriver::new()).add_stream(0);
    /// let capture = stream.begin_capture()?;
    /// assert!(stream.begin_capture().is_err());
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn begin_capture(&self) -> Result<Capture<D>> {
        let id = self.allocator.lock().add_graph();
        let mut capture = Capture(GraphMemory { allocator: self.allocator.clone(), id });
        capture.join(self)?;
        Ok(capture)
    }
}

/// An open capture scope. It keeps every block that is allocated or used on its streams.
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
pub struct Capture<D: Driver>(GraphMemory<D>);

impl<D: Driver> Capture<D> {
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
    pub fn join(&mut self, stream: &Stream<D>) -> Result<()> {
        let GraphMemory { allocator, id } = &self.0;
        let stream = allocator.id_of(stream)?;
        allocator.lock().begin_capture(*id, stream)
    }

    /// Ends the scope. The result must live as long as the graph can be launched.
    ///
    /// ```
    /// # use tensorheap::device::{CachingAllocator, SimulatedDriver};
    /// # let stream = CachingAllocator::new(SimulatedDriver::new()).add_stream(0);
    /// let graph = stream.begin_capture()?.finish();
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn finish(self) -> GraphMemory<D> {
        self.0.allocator.lock().end_capture(self.0.id);
        self.0
    }
}

impl<D: Driver> fmt::Debug for Capture<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Capture").field(&self.0).finish()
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
    ///
    /// ```
    /// # use tensorheap::device::{CachingAllocator, SimulatedDriver};
    /// # let stream = CachingAllocator::new(SimulatedDriver::new()).add_stream(0);
    /// let graph = stream.begin_capture()?.finish();
    /// graph.record_launch(&stream)?;
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn record_launch(&self, stream: &Stream<D>) -> Result<()> {
        let stream = self.allocator.id_of(stream)?;
        self.allocator.lock().record_launch(self.id, stream)
    }
}

impl<D: Driver> Drop for GraphMemory<D> {
    fn drop(&mut self) {
        self.allocator.lock().drop_graph(self.id);
    }
}

impl<D: Driver> fmt::Debug for GraphMemory<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphMemory").field("id", &self.id).finish_non_exhaustive()
    }
}
