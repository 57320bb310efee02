//! Replaying an allocation trace in host memory.

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use super::{AllocTrace, Event};
use crate::{Error, OutOfMemory, Result};

/// What PyTorch's CPU allocator asks for.
const ALIGNMENT: usize = 64;
/// Not zero, which a fresh page already holds.
const FILL: u8 = 0xa5;

impl AllocTrace {
    /// Makes the trace's requests of an allocator, 64-byte aligned, writes every byte of every block,
    /// and returns the time that it took. Blocks that the trace leaves live are freed after that.
    ///
    /// The memory is real, so check [`peak_requested_bytes`](Self::peak_requested_bytes) first.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if the allocator refuses a request. Everything is freed then.
    ///
    /// ```
    /// use tensorheap::TensorHeap;
    /// use tensorheap::trace::AllocTrace;
    ///
    /// let trace = AllocTrace::read("event,id,bytes\nalloc,0,1000000\nfree,0,\n".as_bytes())?;
    /// println!("it took {:?}", trace.replay(&TensorHeap)?);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn replay(&self, allocator: &impl GlobalAlloc) -> Result<Duration> {
        self.replay_with(allocator, |_| ())
    }

    /// Like [`replay`](Self::replay), and tells `after` the index of each event once it is done.
    pub(crate) fn replay_with(
        &self,
        allocator: &impl GlobalAlloc,
        mut after: impl FnMut(usize),
    ) -> Result<Duration> {
        let mut blocks = Blocks { allocator, live: vec![None; self.blocks()], trace: self };
        let start = Instant::now();
        for (index, &event) in self.events().iter().enumerate() {
            match event {
                Event::Alloc { block, bytes, .. } => blocks.fill(block, bytes)?,
                Event::Free { block, bytes, .. } => blocks.free(block, bytes),
                Event::Step => {}
            }
            after(index);
        }
        Ok(start.elapsed())
    }
}

/// The live blocks of a replay, by number. Their sizes are in the trace.
struct Blocks<'a, A: GlobalAlloc> {
    allocator: &'a A,
    live: Vec<Option<NonNull<u8>>>,
    trace: &'a AllocTrace,
}

impl<A: GlobalAlloc> Blocks<'_, A> {
    fn fill(&mut self, block: u32, bytes: u64) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the size is not zero.
        let start = layout(bytes).and_then(|layout| NonNull::new(unsafe { self.allocator.alloc(layout) }));
        let start = start.ok_or_else(|| self.refusal(bytes))?;
        // SAFETY: the block is ours, and this long.
        unsafe { start.write_bytes(FILL, bytes as usize) };
        self.live[block as usize] = Some(black_box(start));
        Ok(())
    }

    fn free(&mut self, block: u32, bytes: u64) {
        if let (Some(start), Some(layout)) = (self.live[block as usize].take(), layout(bytes)) {
            // SAFETY: `fill` got the block from this allocator, and it was live until now. A trace
            // gives a block the same size in all its events, so the layout is the same.
            unsafe { self.allocator.dealloc(start.as_ptr(), layout) };
        }
    }

    fn refusal(&self, bytes: u64) -> Error {
        let live = self.trace.allocations().filter(|&(_, block, _)| self.live[block as usize].is_some());
        let live = Some(live.map(|(.., bytes)| bytes as usize).sum());
        OutOfMemory { requested: crate::trace::saturate(bytes), live, ..Default::default() }.into()
    }
}

impl<A: GlobalAlloc> Drop for Blocks<'_, A> {
    fn drop(&mut self) {
        self.trace.allocations().for_each(|(_, block, bytes)| self.free(block, bytes));
    }
}

fn layout(bytes: u64) -> Option<Layout> {
    Layout::from_size_align(bytes.try_into().ok()?, ALIGNMENT).ok()
}
