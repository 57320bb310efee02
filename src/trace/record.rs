//! Recording a program's own allocations.

use std::alloc::Layout;
use std::fmt;
use std::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator};
use hashbrown::HashMap;

use super::allocations::{AllocTrace, Rows};
use super::input::{self, Cause};
use crate::observer::{Observer, observed_global_alloc, with_log};
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicUsize, Ordering};
use crate::{Error, Result};

/// The minimum size while nothing is being recorded. No block is this large.
const OFF: usize = usize::MAX;

/// An allocator that records what passes through it, as an [`AllocTrace`].
///
/// It wraps a global allocator or an allocator-api2 one. Blocks below the minimum size, and all blocks
/// while it is not recording, cost one comparison. A resize is recorded as a free and an allocation.
///
/// ```standalone_crate
/// use tensorheap::TensorHeap;
/// use tensorheap::trace::Recorder;
///
/// #[global_allocator]
/// static HEAP: Recorder<TensorHeap> = Recorder::new(TensorHeap);
///
/// fn main() -> tensorheap::Result<()> {
///     HEAP.start(64 << 10);
///     let weights = vec![0.5f32; 1 << 20];
///     for _ in 0..3 {
///         HEAP.step();
///         std::hint::black_box(weights.clone());
///     }
///     let trace = HEAP.finish()?;
///     assert_eq!((trace.steps(), trace.peak_requested_bytes()), (3, 8 << 20));
///     trace.write(std::io::sink())
/// }
/// ```
pub struct Recorder<A> {
    inner: A,
    min_bytes: AtomicUsize,
    log: Mutex<Option<Log>>,
}

#[derive(Default)]
struct Log {
    rows: Rows,
    /// The id of the recorded block at each address.
    live: HashMap<usize, u64>,
    blocks: u64,
    events: u64,
    /// Set when the trace reaches a limit.
    failure: Option<Error>,
}

impl<A> Recorder<A> {
    /// Wraps an allocator. Nothing is recorded until [`start`](Self::start).
    pub const fn new(inner: A) -> Self {
        Self { inner, min_bytes: AtomicUsize::new(OFF), log: Mutex::new(None) }
    }

    /// Begins a new trace of the blocks of at least `min_bytes`, from every thread.
    ///
    /// Blocks that are already live stay out of it. An unfinished trace is discarded.
    pub fn start(&self, min_bytes: usize) {
        with_log(&self.log, |log| {
            *log = Some(Log::default());
            // Empty blocks share one address, and are no memory.
            self.min_bytes.store(min_bytes.max(1), Ordering::Relaxed);
        });
    }

    /// Marks the start of an iteration.
    pub fn step(&self) {
        self.record(|log| log.row(Rows::step));
    }

    /// Stops recording and returns the trace.
    ///
    /// It is an error if nothing was started, or if the trace outgrew the format's limits.
    pub fn finish(&self) -> Result<AllocTrace> {
        let log = with_log(&self.log, |log| {
            self.min_bytes.store(OFF, Ordering::Relaxed);
            log.take()
        });
        let log =
            log.flatten().ok_or_else(|| Error::InvalidArgument("the recorder was not started".into()))?;
        log.failure.map_or_else(|| Ok(log.rows.finish()), Err)
    }

    fn observer(&self) -> &Self {
        self
    }

    #[cold]
    fn record(&self, event: impl FnOnce(&mut Log) -> Result<()>) {
        with_log(&self.log, |log| {
            if let Some(log) = log.as_mut().filter(|log| log.failure.is_none()) {
                log.failure = event(log).err();
            }
        });
    }
}

impl<A> Observer for Recorder<A> {
    type Freed = usize;

    #[inline]
    fn allocated(&self, block: NonNull<u8>, bytes: usize) {
        if bytes >= self.min_bytes.load(Ordering::Relaxed) {
            self.record(|log| log.alloc(block.addr().get(), bytes));
        }
    }

    #[inline]
    fn freeing(&self, block: NonNull<u8>, bytes: usize) -> usize {
        if bytes >= self.min_bytes.load(Ordering::Relaxed) {
            self.record(|log| log.free(block.addr().get()));
        }
        bytes
    }

    fn kept(&self, block: NonNull<u8>, bytes: usize) {
        self.allocated(block, bytes);
    }
}

type Allocated = Result<NonNull<[u8]>, AllocError>;

impl Log {
    fn alloc(&mut self, address: usize, bytes: usize) -> Result<()> {
        // An arena may reuse an address without being told that its block is free.
        self.free(address)?;
        let id = self.blocks;
        self.blocks += 1;
        self.live.insert(address, id);
        self.row(|rows, line| rows.alloc(line, id, bytes as u64, 0))
    }

    fn free(&mut self, address: usize) -> Result<()> {
        self.live.remove(&address).map_or(Ok(()), |id| self.row(|rows, line| rows.free(line, id, None, None)))
    }

    fn row(&mut self, add: impl FnOnce(&mut Rows, u32) -> Result<(), Cause>) -> Result<()> {
        self.events += 1;
        let line = input::checked_line(self.events + 1)?;
        add(&mut self.rows, line).map_err(|cause| Error::format(Some(line.into()), cause))
    }
}

observed_global_alloc!(Recorder);

// SAFETY: every call goes to the inner allocator unchanged, and its result comes back unchanged.
// The recorder owns that allocator, so blocks stay valid for as long as they would without it.
unsafe impl<A: Allocator> Allocator for Recorder<A> {
    fn allocate(&self, layout: Layout) -> Allocated {
        self.allocation(layout.size(), || self.inner.allocate(layout).ok()).ok_or(AllocError)
    }

    fn allocate_zeroed(&self, layout: Layout) -> Allocated {
        self.allocation(layout.size(), || self.inner.allocate_zeroed(layout).ok()).ok_or(AllocError)
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        self.freeing(block, layout.size());
        // SAFETY: the caller's contract.
        unsafe { self.inner.deallocate(block, layout) }
    }

    unsafe fn grow(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Allocated {
        // SAFETY: the caller's contract.
        let resize = || unsafe { self.inner.grow(block, old, new) }.ok();
        self.resizing(block, [old.size(), new.size()], resize).ok_or(AllocError)
    }

    unsafe fn grow_zeroed(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Allocated {
        // SAFETY: the caller's contract.
        let resize = || unsafe { self.inner.grow_zeroed(block, old, new) }.ok();
        self.resizing(block, [old.size(), new.size()], resize).ok_or(AllocError)
    }

    unsafe fn shrink(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Allocated {
        // SAFETY: the caller's contract.
        let resize = || unsafe { self.inner.shrink(block, old, new) }.ok();
        self.resizing(block, [old.size(), new.size()], resize).ok_or(AllocError)
    }
}

impl<A: fmt::Debug> fmt::Debug for Recorder<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let recording = self.min_bytes.load(Ordering::Relaxed) != OFF;
        f.debug_struct("Recorder").field("inner", &self.inner).field("recording", &recording).finish()
    }
}
