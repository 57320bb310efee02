//! An [`Os`] for tests: real memory, with any page size, a clock that the test moves, and faults on demand.
//! It panics at any call that breaks the trait's contract.

use std::ffi::CStr;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use super::{Addr, Extent, FRAME, Linux, Machine, Moved, Os, PAGE, Refusal};

pub(crate) struct Mock {
    page_size: usize,
    kernel: Mutex<Kernel>,
}

/// What the test sets and sees.
#[derive(Default)]
pub(crate) struct Kernel {
    pub huge_frames: bool,
    pub can_move: bool,
    pub memory: usize,
    /// Whether it will not say which pages are resident.
    pub is_secretive: bool,
    pub address_limit: Option<usize>,
    /// One bit for each of the next calls that can fail, the lowest first: set if it does.
    pub faults: u64,
    pub now: Duration,
    pub threads_started: usize,
    pub moved_bytes: usize,
    pub huge_bytes: usize,
    pub lent_bytes: usize,
    /// What another thread does while a barrier runs.
    pub during_barrier: Option<fn()>,
    owned: Vec<Extent>,
    /// Kept inaccessible, so that the heap crashes if it touches them.
    lost: Vec<Extent>,
}

impl Kernel {
    fn fails(&mut self) -> bool {
        let fails = self.faults & 1 != 0;
        self.faults >>= 1;
        fails
    }

    pub fn owns(&self, extent: Extent) -> bool {
        self.owned.iter().map(|owned| owned.overlap(extent).len()).sum::<usize>() == extent.len()
    }

    fn disown(&mut self, extent: Extent) {
        let rests = self.owned.iter().flat_map(|owned| owned.around(extent));
        self.owned = rests.filter(|rest| !rest.is_empty()).collect();
    }

    fn reserve(&mut self, len: usize, near: Option<Addr>) -> Result<Extent, Refusal> {
        let mapped: usize = self.owned.iter().map(|owned| owned.len()).sum();
        if self.fails() || self.address_limit.is_some_and(|limit| mapped + len > limit) {
            return Err(Refusal::Exhausted);
        }
        let frames = Linux.reserve(len.next_multiple_of(FRAME), near)?;
        let extent = Extent::new(frames.start, len);
        unmap(frames.around(extent)[1]);
        self.owned.push(extent);
        Ok(extent)
    }

    fn expect(&self, extent: Extent, unit: usize) {
        assert!(!extent.is_empty() && extent.inner(unit) == extent, "{extent:x?} is not in units of {unit}");
        assert!(self.owns(extent), "{extent:x?} is not the heap's");
    }
}

/// For memory that the mock mapped, and that the heap has given up or never had.
fn unmap(extent: Extent) {
    // SAFETY: nobody uses it.
    unsafe { libc::munmap(extent.start.as_ptr(), extent.len()) };
}

impl Mock {
    pub fn new(page_size: usize) -> Self {
        let kernel = Kernel { huge_frames: true, can_move: true, memory: 1 << 30, ..Kernel::default() };
        Self { page_size: page_size.max(Linux.page_size()), kernel: Mutex::new(kernel) }
    }

    pub fn kernel(&self) -> MutexGuard<'_, Kernel> {
        crate::sync::lock(&self.kernel)
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        let kernel = self.kernel();
        kernel.owned.iter().chain(&kernel.lost).copied().for_each(unmap);
    }
}

// SAFETY: the memory is `Linux`'s, and so is every change to it.
unsafe impl Os for Mock {
    fn page_size(&self) -> usize {
        self.page_size
    }

    fn map(&self, len: usize) -> Option<Extent> {
        assert_eq!(len % self.page_size, 0);
        self.kernel().reserve(len, None).ok()
    }

    fn reserve(&self, len: usize, near: Option<Addr>) -> Result<Extent, Refusal> {
        assert_eq!(len % FRAME, 0);
        self.kernel().reserve(len, near)
    }

    unsafe fn unmap(&self, extent: Extent) -> bool {
        let mut kernel = self.kernel();
        kernel.expect(extent, self.page_size);
        let done = !kernel.fails();
        if done {
            kernel.disown(extent);
            unmap(extent);
        }
        done
    }

    fn may_split_mapping(&self) -> bool {
        !self.kernel().fails()
    }

    unsafe fn purge(&self, extent: Extent) -> bool {
        self.kernel().expect(extent, self.page_size);
        let fails = self.kernel().fails();
        // SAFETY: the same contract.
        !fails && unsafe { Linux.purge(extent) }
    }

    /// This kernel is always short of memory.
    unsafe fn lend(&self, frames: Extent) {
        self.kernel().expect(frames, FRAME);
        self.kernel().lent_bytes += frames.len();
        // SAFETY: the same contract.
        unsafe { Linux.purge(frames) };
    }

    fn advise_huge(&self, frames: Extent, huge: bool) -> bool {
        let mut kernel = self.kernel();
        kernel.expect(frames, FRAME);
        if huge && kernel.fails() {
            return false;
        }
        kernel.huge_bytes += if huge { frames.len() } else { 0 };
        Linux.advise_huge(frames, huge);
        true
    }

    fn split(&self, addr: Addr) {
        if !self.kernel().fails() {
            Linux.split(addr);
        }
    }

    fn shed_zeros(&self, frame: Extent) {
        self.split(frame.start);
    }

    fn is_private(&self, frame: Extent) -> Option<bool> {
        if self.kernel().fails() { None } else { Linux.is_private(frame) }
    }

    fn is_locked(&self, _: Extent) -> bool {
        self.kernel().fails()
    }

    fn can_move(&self) -> bool {
        self.kernel().can_move
    }

    unsafe fn move_frames(&self, from: Extent, to: Addr) -> Moved {
        let mut kernel = self.kernel();
        let to = Extent::new(to, from.len());
        kernel.expect(from, FRAME);
        kernel.expect(to, FRAME);
        assert!(from.overlap(to).is_empty());
        let len = if kernel.fails() { from.len() / FRAME / 2 * FRAME } else { from.len() };
        // SAFETY: parts of the caller's ranges. What the real kernel does not move is moved by hand.
        unsafe {
            let really = Linux.move_frames(Extent::new(from.start, len), to.start).len;
            let rest = Extent::between(from.start + really, from.start + len);
            super::sanitizer::allow(rest);
            super::sanitizer::allow(Extent::new(to.start + really, rest.len()));
            std::ptr::copy_nonoverlapping::<u8>(
                rest.start.as_ptr(),
                (to.start + really).as_ptr(),
                rest.len(),
            );
            Linux.purge(rest);
        }
        kernel.moved_bytes += len;
        let lost = (len < from.len() && kernel.fails()).then(|| Extent::new(to.start + len, FRAME));
        if let Some(lost) = lost {
            kernel.disown(lost);
            kernel.lost.push(lost);
            // SAFETY: the contract allows it to be lost.
            unsafe { libc::mprotect(lost.start.as_ptr(), lost.len(), libc::PROT_NONE) };
        }
        Moved { len, lost }
    }

    fn residency<'a>(&self, extent: Extent, states: &'a mut [u8]) -> Option<&'a [u8]> {
        let mut kernel = self.kernel();
        kernel.expect(extent, PAGE);
        if kernel.is_secretive || kernel.fails() { None } else { Linux.residency(extent, states) }
    }

    fn peek<const N: usize>(&self, pages: [Addr; N], copies: &mut [[u8; PAGE]; N]) -> bool {
        !self.kernel().fails() && Linux.peek(pages, copies)
    }

    fn thread(&self) -> usize {
        Linux.thread()
    }

    fn barrier(&self) -> bool {
        let meanwhile = self.kernel().during_barrier.take();
        meanwhile.inspect(|meanwhile| meanwhile());
        !self.kernel().fails() && Linux.barrier()
    }

    fn machine(&self) -> Machine {
        let kernel = self.kernel();
        Machine { memory: kernel.memory, huge_frames: kernel.huge_frames }
    }

    fn variable(&self, _: &CStr, _: impl FnOnce(&[u8])) {}

    fn now(&self) -> Duration {
        self.kernel().now
    }

    fn sleep(&self, time: Duration) {
        self.kernel().now += time;
        std::thread::yield_now();
    }

    /// The test itself plays the thread.
    fn spawn(&self, _: fn()) -> bool {
        let mut kernel = self.kernel();
        let started = !kernel.fails();
        kernel.threads_started += usize::from(started);
        started
    }
}
