//! A model of the policy of PyTorch's CUDA caching allocator, with ample memory.
//!
//! It keeps only what the policy needs: an ordered set of free blocks for each pool, and links
//! between neighbours. There are no statistics, events or lookups by address, so it is a lower bound
//! on the work that PyTorch does.

use std::collections::BTreeSet;

use tensorheap::trace::{AllocTrace, Event};

const MIB: u64 = 1 << 20;
const GRAIN: u64 = 512;
const SMALL_LIMIT: u64 = MIB;
const SMALL_SEGMENT: u64 = 2 * MIB;
const LARGE_SEGMENT: u64 = 20 * MIB;
/// From this size on, a request gets a segment of its own in the default mode.
const OWN_SEGMENT: u64 = 10 * MIB;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Default,
    /// `expandable_segments:True`.
    Expandable,
}

pub type BlockId = usize;

#[derive(Clone, Copy, Default)]
struct Block {
    address: u64,
    size: u64,
    pool: usize,
    is_free: bool,
    below: Option<BlockId>,
    above: Option<BlockId>,
}

#[derive(Default)]
struct Pool {
    /// By size and address.
    free: BTreeSet<(u64, u64, BlockId)>,
    /// The block at the growing end of an expandable segment. It is free, may be empty, and is kept
    /// out of the set because it is used last.
    end: Option<BlockId>,
}

pub struct Model {
    mode: Mode,
    blocks: Vec<Block>,
    vacant: Vec<BlockId>,
    /// A small and a large one for each stream.
    pools: Vec<Pool>,
    reserved_bytes: u64,
}

/// The most that the model reserves on a trace.
pub fn peak_reserved_bytes(trace: &AllocTrace, mode: Mode) -> u64 {
    let mut model = Model::new(mode, trace.streams());
    let mut live = vec![None; trace.blocks()];
    for event in trace.events() {
        match *event {
            Event::Alloc { block, bytes: bytes @ 1.., stream, .. } => {
                live[block as usize] = Some(model.allocate(stream.into(), bytes));
            }
            Event::Free { block, .. } => live[block as usize].into_iter().for_each(|id| model.free(id)),
            _ => {}
        }
    }
    model.reserved_bytes
}

impl Model {
    pub fn new(mode: Mode, streams: usize) -> Self {
        let pools = std::iter::repeat_with(Pool::default).take(2 * streams).collect();
        Self { mode, blocks: Vec::new(), vacant: Vec::new(), pools, reserved_bytes: 0 }
    }

    /// `bytes` is not 0.
    pub fn allocate(&mut self, stream: usize, bytes: u64) -> BlockId {
        let size = bytes.next_multiple_of(GRAIN);
        let is_small = size <= SMALL_LIMIT;
        let pool = 2 * stream + usize::from(!is_small);
        let shared = if is_small { SMALL_SEGMENT } else { LARGE_SEGMENT };
        let id = match (self.pools[pool].free.range((size, 0, 0)..).next().copied(), self.mode) {
            (Some(fit), _) => {
                self.pools[pool].free.remove(&fit);
                fit.2
            }
            (None, Mode::Default) if size < OWN_SEGMENT => self.add_segment(pool, shared),
            (None, Mode::Default) => self.add_segment(pool, size.next_multiple_of(2 * MIB)),
            (None, Mode::Expandable) => return self.take_from_end(pool, size, shared),
        };
        self.blocks[id].is_free = false;
        let least_rest = if is_small || self.mode == Mode::Expandable { GRAIN } else { SMALL_LIMIT + 1 };
        if self.blocks[id].size - size >= least_rest {
            let rest = self.split(id, size);
            self.pools[pool].free.insert(self.blocks[rest].key(rest));
        }
        id
    }

    pub fn free(&mut self, mut id: BlockId) {
        let Block { pool, below, above, .. } = self.blocks[id];
        if let Some(below) = below.filter(|&below| self.blocks[below].is_free) {
            self.pools[pool].free.remove(&self.blocks[below].key(below));
            self.absorb(below, id);
            id = below;
        }
        self.blocks[id].is_free = true;
        if let Some(above) = above.filter(|&above| self.blocks[above].is_free) {
            self.absorb(id, above);
            if self.pools[pool].end == Some(above) {
                self.pools[pool].end = Some(id);
                return;
            }
            self.pools[pool].free.remove(&self.blocks[above].key(above));
        }
        self.pools[pool].free.insert(self.blocks[id].key(id));
    }

    /// Each new segment lies above all others.
    fn add_segment(&mut self, pool: usize, size: u64) -> BlockId {
        let address = self.reserved_bytes;
        self.reserved_bytes += size;
        self.add(Block { address, size, pool, ..Block::default() })
    }

    /// Maps the shortfall in whole pages.
    fn take_from_end(&mut self, pool: usize, size: u64, page: u64) -> BlockId {
        let id = self.pools[pool].end.unwrap_or_else(|| self.add_segment(pool, 0));
        let growth = size.saturating_sub(self.blocks[id].size).next_multiple_of(page);
        self.reserved_bytes += growth;
        self.blocks[id].size += growth;
        self.blocks[id].is_free = false;
        self.pools[pool].end = Some(self.split(id, size));
        id
    }

    /// Cuts a block after `size` bytes, and returns the free rest.
    fn split(&mut self, id: BlockId, size: u64) -> BlockId {
        let whole = self.blocks[id];
        let (address, left) = (whole.address + size, whole.size - size);
        let rest = self.add(Block { address, size: left, is_free: true, below: Some(id), ..whole });
        (self.blocks[id].size, self.blocks[id].above) = (size, Some(rest));
        if let Some(above) = whole.above {
            self.blocks[above].below = Some(rest);
        }
        rest
    }

    fn absorb(&mut self, id: BlockId, upper: BlockId) {
        let Block { size, above, .. } = self.blocks[upper];
        self.blocks[id].size += size;
        self.blocks[id].above = above;
        if let Some(above) = above {
            self.blocks[above].below = Some(id);
        }
        self.vacant.push(upper);
    }

    fn add(&mut self, block: Block) -> BlockId {
        if let Some(id) = self.vacant.pop() {
            self.blocks[id] = block;
            return id;
        }
        self.blocks.push(block);
        self.blocks.len() - 1
    }
}

impl Block {
    fn key(&self, id: BlockId) -> (u64, u64, BlockId) {
        (self.size, self.address, id)
    }
}
