//! A model of the policy of PyTorch's CUDA caching allocator.
//!
//! It keeps only what the policy needs: an ordered set of free blocks for each pool, and links
//! between neighbours. There are no events or lookups by address, so its time is a lower bound on
//! PyTorch's.
//!
//! ```
//! use tensorheap::trace::AllocTrace;
//! use tensorheap::trace::pytorch::{Mode, replay};
//!
//! let trace = AllocTrace::read("event,id,bytes\nalloc,0,3000000\n".as_bytes())?;
//! let usage = replay(&trace, Mode::Default, None);
//! assert_eq!((usage.peak_reserved_bytes, usage.calls.mallocs), (20 << 20, 1));
//! assert!(replay(&trace, Mode::Default, Some(16 << 20)).ran_out_at.is_some());
//! # Ok::<(), tensorheap::Error>(())
//! ```

use std::collections::BTreeSet;

use super::{AllocTrace, Event};

const MIB: u64 = 1 << 20;
const GRAIN: u64 = 512;
const SMALL_LIMIT: u64 = MIB;
const SMALL_SEGMENT: u64 = 2 * MIB;
const LARGE_SEGMENT: u64 = 20 * MIB;
/// From this size on, a request gets a segment of its own in the default mode.
const OWN_SEGMENT: u64 = 10 * MIB;
/// The largest device. It leaves room to round and add sizes without overflow.
const AMPLE: u64 = 1 << 62;

/// How PyTorch's allocator is configured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Segments from `cudaMalloc`.
    Default,
    /// `expandable_segments:True`.
    Expandable,
}

/// The driver calls that PyTorch would make. It gives memory back only when the device is full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Calls {
    /// `cudaMalloc`.
    pub mallocs: u64,
    /// `cudaFree`.
    pub frees: u64,
    /// `cuMemCreate`, once for each page.
    pub creates: u64,
    /// `cuMemMap`, once for each page.
    pub maps: u64,
    /// `cuMemSetAccess`, once for each run of new pages.
    pub set_accesses: u64,
    /// `cuMemUnmap`, once for each page.
    pub unmaps: u64,
    /// `cuMemRelease`, once for each page.
    pub releases: u64,
}

impl Calls {
    /// The calls of all kinds.
    pub fn total(&self) -> u64 {
        self.mallocs + self.frees + self.creates + self.maps + self.set_accesses + self.unmaps + self.releases
    }
}

/// What a trace costs PyTorch's allocator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The most that it holds of the device's memory.
    pub peak_reserved_bytes: u64,
    /// Its driver calls.
    pub calls: Calls,
    /// The index of the event at which the device was full, and the replay stopped.
    pub ran_out_at: Option<usize>,
}

/// Runs a trace through a [`Model`], on a device of this capacity or with ample memory.
pub fn replay(trace: &AllocTrace, mode: Mode, capacity_bytes: Option<u64>) -> Usage {
    let mut replay = Replay::new(trace, mode, capacity_bytes);
    let ran_out_at = replay.run_to(trace.events().len());
    Usage { ran_out_at, ..replay.model.usage }
}

/// A trace on its way through a [`Model`].
pub(crate) struct Replay<'a> {
    trace: &'a AllocTrace,
    model: Model,
    live: Vec<Option<BlockId>>,
    done: usize,
}

impl<'a> Replay<'a> {
    pub(crate) fn new(trace: &'a AllocTrace, mode: Mode, capacity_bytes: Option<u64>) -> Self {
        // One stream more, for a request on one that the trace lacks.
        let mut model = Model::new(mode, trace.streams() + 1);
        model.capacity_bytes = capacity_bytes.map_or(AMPLE, |bytes| bytes.min(AMPLE));
        Self { trace, model, live: std::iter::repeat_with(|| None).take(trace.blocks()).collect(), done: 0 }
    }

    /// Goes on until so many events are done. Returns the index of one that finds the device full.
    pub(crate) fn run_to(&mut self, events: usize) -> Option<usize> {
        for &event in &self.trace.events()[self.done..events] {
            match event {
                Event::Alloc { block, bytes: bytes @ 1.., stream } => {
                    let Some(id) = self.model.allocate(stream.into(), bytes) else { return Some(self.done) };
                    self.live[block as usize] = Some(id);
                }
                Event::Free { block, .. } => {
                    self.live[block as usize].take().into_iter().for_each(|id| self.model.free(id));
                }
                _ => {}
            }
            self.done += 1;
        }
        None
    }

    pub(crate) fn reserved_bytes(&self) -> u64 {
        self.model.reserved_bytes
    }

    /// Whether a request would be met now, if the device were this large.
    pub(crate) fn would_fit(&mut self, stream: Option<usize>, bytes: u64, capacity_bytes: u64) -> bool {
        self.model.empty_cache();
        let block = self.model.allocate(stream.unwrap_or(self.trace.streams()), bytes);
        let fits = self.reserved_bytes() <= capacity_bytes;
        block.map(|block| self.model.free(block)).is_some() && fits
    }
}

/// A live block of a [`Model`].
#[derive(Debug)]
pub struct BlockId(usize);

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Live,
    Free,
    /// Addresses of an expandable segment that have no pages.
    Unmapped,
}

#[derive(Clone, Copy, Debug)]
struct Block {
    address: u64,
    size: u64,
    pool: usize,
    state: State,
    below: Option<usize>,
    above: Option<usize>,
}

#[derive(Debug, Default)]
struct Pool {
    /// By size and address.
    free: BTreeSet<(u64, u64, usize)>,
    /// By address. The last has no end.
    unmapped: BTreeSet<(u64, usize)>,
}

/// The allocator itself, for timing it. [`replay`] gives its figures.
#[derive(Debug)]
pub struct Model {
    mode: Mode,
    blocks: Vec<Block>,
    vacant: Vec<usize>,
    /// A small and a large one for each stream.
    pools: Vec<Pool>,
    capacity_bytes: u64,
    reserved_bytes: u64,
    /// Each new segment lies above all others.
    next_address: u64,
    usage: Usage,
}

impl Model {
    /// An empty one, with ample memory.
    pub fn new(mode: Mode, streams: usize) -> Self {
        Self {
            mode,
            blocks: Vec::new(),
            vacant: Vec::new(),
            pools: std::iter::repeat_with(Pool::default).take(2 * streams).collect(),
            capacity_bytes: AMPLE,
            reserved_bytes: 0,
            next_address: 0,
            usage: Usage::default(),
        }
    }

    /// Returns `None` if the device is full even after the cache is emptied.
    ///
    /// # Panics
    ///
    /// If there is no such stream.
    pub fn allocate(&mut self, stream: usize, bytes: u64) -> Option<BlockId> {
        let size = bytes.clamp(1, AMPLE + 1).next_multiple_of(GRAIN);
        let is_small = size <= SMALL_LIMIT;
        let pool = 2 * stream + usize::from(!is_small);
        let id = self.best_fit(pool, size).or_else(|| self.grow(pool, size)).or_else(|| {
            self.empty_cache();
            self.grow(pool, size)
        })?;
        self.unlist(id);
        self.blocks[id].state = State::Live;
        let least_rest = if is_small || self.mode == Mode::Expandable { GRAIN } else { SMALL_LIMIT + 1 };
        if self.blocks[id].size - size >= least_rest {
            let rest = self.split(id, size);
            self.list(rest, State::Free);
        }
        Some(BlockId(id))
    }

    /// Caches a block of this model.
    pub fn free(&mut self, block: BlockId) {
        self.merge(block.0, State::Free);
    }

    /// A block that could grow counts with the addresses that it could grow into, so it is used last.
    fn best_fit(&self, pool: usize, size: u64) -> Option<usize> {
        let reach = |id: usize| {
            let room = self.only(self.blocks[id].above, State::Unmapped);
            self.blocks[id].size + room.map_or(0, |room| self.blocks[room].size)
        };
        let mut fits = self.pools[pool].free.range((size, 0, 0)..).map(|&(.., id)| id);
        let mut best = fits.next()?;
        while reach(best) > self.blocks[best].size
            && let Some(next) = fits.next().filter(|&next| reach(next) < reach(best))
        {
            best = next;
        }
        Some(best)
    }

    /// Asks the driver for enough to make a free block of this size.
    fn grow(&mut self, pool: usize, size: u64) -> Option<usize> {
        if self.mode == Mode::Expandable {
            return self.expand(pool, size);
        }
        let size = if size < OWN_SEGMENT { page_bytes(pool) } else { size.next_multiple_of(2 * MIB) };
        self.reserve(size)?;
        self.usage.calls.mallocs += 1;
        let address = self.next_address;
        self.next_address = address.saturating_add(size);
        Some(self.add_segment(pool, address, size, State::Free))
    }

    /// Maps the shortfall into the lowest run of free and unmapped addresses that is long enough.
    fn expand(&mut self, pool: usize, size: u64) -> Option<usize> {
        if self.pools[pool].unmapped.is_empty() {
            self.add_segment(pool, 0, u64::MAX, State::Unmapped);
        }
        let is_long_enough = |&start: &usize| {
            let run =
                std::iter::successors(Some(start), |&id| self.blocks[id].above).map(|id| self.blocks[id]);
            let mut run = run.take_while(|block| block.state != State::Live);
            run.any(|block| block.address + block.size - self.blocks[start].address >= size)
        };
        let start = |&(_, gap): &(u64, usize)| self.only(self.blocks[gap].below, State::Free).unwrap_or(gap);
        let mut id = self.pools[pool].unmapped.iter().map(start).find(is_long_enough)?;
        if self.blocks[id].state == State::Unmapped {
            id = self.map(id, size)?;
        }
        while self.blocks[id].size < size {
            id = self.map(self.blocks[id].above?, size - self.blocks[id].size)?;
        }
        Some(id)
    }

    /// Puts pages behind the start of a gap, and returns the free block that they join.
    fn map(&mut self, gap: usize, wanted: u64) -> Option<usize> {
        let Block { pool, size: room, .. } = self.blocks[gap];
        let size = wanted.next_multiple_of(page_bytes(pool)).min(room);
        self.reserve(size)?;
        self.usage.calls.creates += size / page_bytes(pool);
        self.usage.calls.maps += size / page_bytes(pool);
        self.usage.calls.set_accesses += 1;
        self.unlist(gap);
        if size < room {
            let rest = self.split(gap, size);
            self.list(rest, State::Unmapped);
        }
        Some(self.merge(gap, State::Free))
    }

    fn reserve(&mut self, size: u64) -> Option<()> {
        (size <= self.capacity_bytes - self.reserved_bytes).then(|| {
            self.reserved_bytes += size;
            self.usage.peak_reserved_bytes = self.usage.peak_reserved_bytes.max(self.reserved_bytes);
        })
    }

    /// Gives back every segment, or page of an expandable one, that is wholly free.
    fn empty_cache(&mut self) {
        let large_enough = self.pools.iter().flat_map(|pool| pool.free.range((SMALL_SEGMENT, 0, 0)..));
        for (size, _, id) in large_enough.copied().collect::<Vec<_>>() {
            if self.mode == Mode::Expandable {
                self.unmap(id);
            } else if self.blocks[id].below.is_none() && self.blocks[id].above.is_none() {
                self.unlist(id);
                self.vacant.push(id);
                self.reserved_bytes -= size;
                self.usage.calls.frees += 1;
            }
        }
    }

    fn unmap(&mut self, mut id: usize) {
        let Block { address, size, pool, .. } = self.blocks[id];
        let page = page_bytes(pool);
        let (start, end) = (address.next_multiple_of(page), (address + size) / page * page);
        if start >= end {
            return;
        }
        self.unlist(id);
        if end < address + size {
            let tail = self.split(id, end - address);
            self.list(tail, State::Free);
        }
        if start > address {
            let head = id;
            id = self.split(head, start - address);
            self.list(head, State::Free);
        }
        self.merge(id, State::Unmapped);
        self.reserved_bytes -= end - start;
        self.usage.calls.unmaps += (end - start) / page;
        self.usage.calls.releases += (end - start) / page;
    }

    fn only(&self, id: Option<usize>, state: State) -> Option<usize> {
        id.filter(|&id| self.blocks[id].state == state)
    }

    /// Lists a block in this state, as one with its neighbours that are in it too.
    fn merge(&mut self, mut id: usize, state: State) -> usize {
        if let Some(above) = self.only(self.blocks[id].above, state) {
            self.unlist(above);
            self.absorb(id, above);
        }
        if let Some(below) = self.only(self.blocks[id].below, state) {
            self.unlist(below);
            self.absorb(below, id);
            id = below;
        }
        self.list(id, state);
        id
    }

    fn list(&mut self, id: usize, state: State) {
        self.blocks[id].state = state;
        let Block { address, size, pool, .. } = self.blocks[id];
        match state {
            State::Unmapped => self.pools[pool].unmapped.insert((address, id)),
            _ => self.pools[pool].free.insert((size, address, id)),
        };
    }

    fn unlist(&mut self, id: usize) {
        let Block { address, size, pool, state, .. } = self.blocks[id];
        match state {
            State::Unmapped => self.pools[pool].unmapped.remove(&(address, id)),
            _ => self.pools[pool].free.remove(&(size, address, id)),
        };
    }

    fn add_segment(&mut self, pool: usize, address: u64, size: u64, state: State) -> usize {
        let id = self.add(Block { address, size, pool, state, below: None, above: None });
        self.list(id, state);
        id
    }

    /// Cuts an unlisted block after `size` bytes, and returns the rest.
    fn split(&mut self, id: usize, size: u64) -> usize {
        let whole = self.blocks[id];
        let (address, left) = (whole.address.saturating_add(size), whole.size - size);
        let rest = self.add(Block { address, size: left, below: Some(id), ..whole });
        (self.blocks[id].size, self.blocks[id].above) = (size, Some(rest));
        if let Some(above) = whole.above {
            self.blocks[above].below = Some(rest);
        }
        rest
    }

    fn absorb(&mut self, id: usize, upper: usize) {
        let Block { size, above, .. } = self.blocks[upper];
        self.blocks[id].size += size;
        self.blocks[id].above = above;
        if let Some(above) = above {
            self.blocks[above].below = Some(id);
        }
        self.vacant.push(upper);
    }

    fn add(&mut self, block: Block) -> usize {
        if let Some(id) = self.vacant.pop() {
            self.blocks[id] = block;
            return id;
        }
        self.blocks.push(block);
        self.blocks.len() - 1
    }
}

/// The size of a pool's shared segments, and of its pages when it is expandable.
fn page_bytes(pool: usize) -> u64 {
    if pool.is_multiple_of(2) { SMALL_SEGMENT } else { LARGE_SEGMENT }
}
