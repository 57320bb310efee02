//! Capturing a stream's work into a graph that keeps its memory.

use std::ptr;
use std::sync::atomic::Ordering;

use cudarc::driver::sys;

use super::Stream;
use super::context::{call, is_default};
use super::driver::CudaDriver;
use crate::device::{CaptureScope, GraphMemory};
use crate::{Error, Result};

impl Stream {
    /// Captures the work that `body` queues on this stream, instead of running it.
    ///
    /// Buffers and tensors may be made and dropped meanwhile. The graph keeps the memory of every one that it
    /// uses, whether it was made before the capture or in it. What `body` returns is returned beside the graph,
    /// and holds stale values until the graph is launched.
    ///
    /// What is made and dropped in the capture gives its memory to what is made later in it. So a launch may
    /// overwrite anything that `body` made: make the graph's inputs before the capture.
    ///
    /// # Errors
    ///
    /// The error of `body` or of the driver; [`Error::InvalidArgument`] for the default stream, or one that is
    /// being captured already. The capture is then abandoned, as it is on a panic.
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
    /// let mut input = stream.alloc::<f32>(2)?;
    /// let (graph, output) = stream.capture(|_| {
    ///     let mut output = stream.alloc::<f32>(2)?;
    ///     stream.cudarc().memcpy_dtod(&input, &mut output)?;
    ///     Ok(output)
    /// })?;
    /// stream.cudarc().memcpy_htod(&[1.0, 2.0], &mut input)?;
    /// // SAFETY: the graph uses only our buffers.
    /// unsafe { graph.launch(&stream) }?;
    /// assert_eq!(stream.cudarc().clone_dtoh(&output)?, [1.0, 2.0]);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn capture<R>(&self, body: impl FnOnce(&mut Capture) -> Result<R>) -> Result<(Graph, R)> {
        self.check_capturable()?;
        // Loading may wait for the whole device, which would void the capture.
        self.cuda().kernels()?;
        let mut capture =
            Capture { memory: self.known().core.begin_capture()?, streams: Branches(Vec::new()) };
        capture.streams.add(self);
        // Relaxed, because any thread may need the driver's memory calls meanwhile.
        let relaxed = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is alive.
        unsafe { call!(self.context(), cuStreamBeginCapture_v2(self.handle(), relaxed)) }?;
        let result = body(&mut capture)?;
        // Not always `self`: nested bodies can swap their scopes.
        let origin = capture.streams.0[0].clone();
        let executable = capture.streams.end(|graph| {
            let mut executable = ptr::null_mut();
            // SAFETY: the graph is alive, and `executable` is a place for the answer.
            unsafe { call!(origin.context(), cuGraphInstantiateWithFlags(&mut executable, graph, 0)) }?;
            Ok(executable)
        })?;
        Ok((Graph { executable, memory: capture.memory.finish(), origin }, result))
    }

    fn check_capturable(&self) -> Result<()> {
        if is_default(self.cudarc()) {
            return Err(Error::InvalidArgument("the default stream cannot be captured".into()));
        }
        Ok(())
    }
}

/// A capture in progress: see [`Stream::capture`].
///
/// ```
/// # if !standin_cuda::load() { return Ok(()); }
/// # let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
/// let (graph, zeros) = stream.capture(|_capture| stream.alloc_zeros::<u8>(100))?;
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Debug)]
pub struct Capture {
    // The driver's capture must end before the allocator's.
    streams: Branches,
    memory: CaptureScope<CudaDriver>,
}

impl Capture {
    /// Captures `stream` too, as a branch that starts here and is joined at the end.
    ///
    /// Branches are not ordered by the buffers that they use: join them with cudarc's events where they share one.
    /// So from here on, what the capture drops is not reused in it.
    ///
    /// # Errors
    ///
    /// As [`Stream::capture`], and if the stream is another device's.
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let cuda = tensorheap::device::cuda::Cuda::new(0)?;
    /// let (main, side) = (cuda.new_stream()?, cuda.new_stream()?);
    /// let (graph, both) = main.capture(|capture| {
    ///     capture.fork(&side)?;
    ///     Ok([main.alloc_zeros::<u8>(100)?, side.alloc_zeros::<u8>(100)?])
    /// })?;
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn fork(&mut self, stream: &Stream) -> Result<()> {
        stream.check_capturable()?;
        self.memory.join(&stream.known().core)?;
        self.streams.add(stream);
        stream.context().order(stream.cudarc(), self.streams.0[0].cudarc())
    }
}

/// The streams that the allocator takes to be captured, the origin first. The driver may have refused some.
#[derive(Debug)]
struct Branches(Vec<Stream>);

impl Branches {
    fn add(&mut self, stream: &Stream) {
        stream.known().in_scope.store(true, Ordering::Release);
        self.0.push(stream.clone());
    }

    /// Ends the capture whatever fails, and lends its graph to `take`.
    fn end<R>(&mut self, take: impl FnOnce(sys::CUgraph) -> Result<R>) -> Result<R> {
        let streams = std::mem::take(&mut self.0);
        let (origin, context) = (streams[0].cudarc(), streams[0].context());
        // If in doubt, try: the driver refuses what is wrong.
        let is_captured = |stream: &Stream| context.is_capturing(stream.cudarc()).unwrap_or(true);
        let mut branches = streams[1..].iter().filter(|branch| is_captured(branch));
        let joined = branches.try_for_each(|branch| context.order(origin, branch.cudarc()));
        let mut graph = ptr::null_mut();
        let ended = if is_captured(&streams[0]) {
            // SAFETY: the stream is alive, and `graph` is a place for the answer.
            unsafe { call!(context, cuStreamEndCapture(origin.cu_stream(), &mut graph)) }
        } else {
            Err(Error::InvalidArgument("the capture was ended inside `Stream::capture`".into()))
        };
        streams.iter().for_each(|stream| stream.known().in_scope.store(false, Ordering::Release));
        let result = joined.and(ended).and_then(|()| take(graph));
        if !graph.is_null() {
            // SAFETY: the graph is ours, and an executable made from it does not need it.
            let _ = unsafe { call!(context, cuGraphDestroy(graph)) };
        }
        result
    }
}

impl Drop for Branches {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            let _ = self.end(|_| Ok(()));
        }
    }
}

/// Captured work, and the memory that it uses. That stays valid and private until the graph is dropped and
/// its last launch has finished.
///
/// ```
/// # if !standin_cuda::load() { return Ok(()); }
/// # let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
/// let (graph, ()) = stream.capture(|_| stream.alloc_zeros::<u8>(100).map(drop))?;
/// assert_eq!(stream.cuda().stats().allocated_bytes, 512);
/// drop(graph);
/// assert_eq!(stream.cuda().stats().allocated_bytes, 0);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Debug)]
pub struct Graph {
    executable: sys::CUgraphExec,
    memory: GraphMemory<CudaDriver>,
    origin: Stream,
}

// SAFETY: a graph may be used from any thread, though from one at a time: so it is not `Sync`.
unsafe impl Send for Graph {}

impl Graph {
    /// Queues the captured work on `stream`, after the work on other streams that it could race with.
    ///
    /// # Errors
    ///
    /// If the stream is another device's or is being captured, or the driver fails.
    ///
    /// # Safety
    ///
    /// The graph keeps only this allocator's buffers and tensors. Whatever else the work uses must be valid, and
    /// free of other use, until the launch has finished: host slices given to cudarc's copies, cudarc's own
    /// memory, modules, and cuBLAS handles. No other thread may have queued work on the streams during the
    /// capture, or use a buffer that the graph writes during this call.
    ///
    /// ```
    /// # if !standin_cuda::load() { return Ok(()); }
    /// # let stream = tensorheap::device::cuda::Cuda::new(0)?.new_stream()?;
    /// let (graph, zeros) = stream.capture(|_| stream.alloc_zeros::<u8>(2))?;
    /// // SAFETY: the graph uses only our buffers.
    /// unsafe { graph.launch(&stream.cuda().default_stream()) }?;
    /// assert_eq!(stream.cudarc().clone_dtoh(&zeros)?, [0, 0]);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        stream.refuse_capture("the launch of a graph")?;
        stream.known().check_capture(stream.context())?;
        self.memory.record_launch(&stream.known().core)?;
        // SAFETY: the graph and the stream are alive, and the use of our memory is announced. The rest is the
        // caller's.
        unsafe { call!(stream.context(), cuGraphLaunch(self.executable, stream.handle())) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the executable is ours. The driver lets launches that are queued finish.
        let _ = unsafe { call!(self.origin.context(), cuGraphExecDestroy(self.executable)) };
    }
}
