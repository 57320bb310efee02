//! Reserved memory, cut into spans that are split on allocation and merged on free.

use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

pub use super::free_set::SpanId;
use super::free_set::{FreeSet, Key};
use super::streams::{Epoch, Fence, StreamId};
use super::users::Users;

impl SpanId {
    #[inline]
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// Small requests have memory of their own, so that they do not break up the large runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Small,
    Large,
}

impl Class {
    pub const ALL: [Self; 2] = [Self::Small, Self::Large];
}

/// A request, rounded up to the grain.
#[derive(Clone, Copy)]
pub struct Request {
    pub stream: StreamId,
    pub class: Class,
    pub size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// In the set of its stream and class.
    Free,
    /// Freed by the capture that its stream is in, and free for that capture alone.
    Scratch,
    /// Out of the sets: a block, or about to be one.
    Taken,
    /// Dropped after use on several streams, and not yet ordered after them all.
    Pending,
    /// Part of a stitched block, which reaches it through a view.
    Lent,
    /// The empty span that marks where new pages go.
    Frontier,
    /// This record describes nothing.
    Vacant,
}

/// One cache line.
#[repr(align(64))]
pub struct Span {
    pub address: u64,
    pub size: usize,
    pub state: State,
    pub class: Class,
    /// The stream that may use it without waiting.
    pub stream: StreamId,
    /// For a free span, the last epoch of `stream` that may have work on it.
    pub epoch: Epoch,
    /// The spans that touch it in the same address range.
    pub below: Option<SpanId>,
    pub above: Option<SpanId>,
    /// For a block, the bytes that were asked for.
    pub requested: usize,
    /// For a block, whether it lies in a view and is made of [`State::Lent`] spans.
    pub is_stitched: bool,
    /// For a block that has left its stream or entered a graph.
    pub users: Option<Box<Users>>,
}

impl Span {
    pub fn end(&self) -> u64 {
        self.address + self.size as u64
    }

    /// The work that may still use a free span.
    pub fn fence(&self) -> Fence {
        Fence { stream: self.stream, epoch: self.epoch }
    }

    pub fn share(&mut self) -> &mut Users {
        self.users.get_or_insert_with(|| Box::new(Users::new(self.stream)))
    }

    #[inline]
    fn set(&self) -> usize {
        set_index(self.stream, self.class, self.state)
    }

    #[inline]
    fn key(&self) -> Key {
        Key::new(self.size, self.address)
    }
}

const SETS_PER_STREAM: usize = 4;

#[inline]
fn set_index(stream: StreamId, class: Class, state: State) -> usize {
    stream.index() * SETS_PER_STREAM + 2 * usize::from(state == State::Scratch) + class as usize
}

/// Every span, and the sets of the free ones. Neighbours never share a set.
#[derive(Default)]
pub struct Spans {
    table: Vec<Span>,
    vacant: Vec<SpanId>,
    sets: Vec<FreeSet>,
}

impl Spans {
    pub fn add_stream(&mut self, stream: StreamId) {
        let sets = self.sets.len().max((stream.index() + 1) * SETS_PER_STREAM);
        self.sets.resize_with(sets, FreeSet::default);
    }

    /// A taken span with no neighbours, on which no work is queued.
    #[inline]
    pub fn add(&mut self, address: u64, size: usize, stream: StreamId, class: Class) -> SpanId {
        let span = Span {
            address,
            size,
            state: State::Taken,
            class,
            stream,
            epoch: Epoch::IDLE,
            below: None,
            above: None,
            requested: 0,
            is_stitched: false,
            users: None,
        };
        if let Some(id) = self.vacant.pop() {
            self[id] = span;
            return id;
        }
        self.table.push(span);
        let count = u32::try_from(self.table.len()).ok().and_then(NonZeroU32::new);
        SpanId(count.expect("2^32 spans of 512 bytes outgrow any device"))
    }

    /// Forgets a taken span, which leaves a gap between its neighbours.
    pub fn remove(&mut self, id: SpanId) {
        self.link(self[id].below, None);
        self.link(None, self[id].above);
        self.vacate(id);
    }

    #[inline]
    pub fn link(&mut self, below: Option<SpanId>, above: Option<SpanId>) {
        if let Some(id) = below {
            self[id].above = above;
        }
        if let Some(id) = above {
            self[id].below = below;
        }
    }

    #[inline]
    pub fn free(&self, stream: StreamId, class: Class) -> &FreeSet {
        &self.sets[set_index(stream, class, State::Free)]
    }

    pub fn scratch(&self, stream: StreamId, class: Class) -> &FreeSet {
        &self.sets[set_index(stream, class, State::Scratch)]
    }

    pub fn largest_free(&self) -> usize {
        let largest = self.sets.iter().filter_map(|set| set.largest(0).next());
        largest.map(|id| self[id].size).max().unwrap_or(0)
    }

    pub fn ids(&self) -> impl Iterator<Item = SpanId> {
        let ids = (1..=self.table.len() as u32).filter_map(NonZeroU32::new).map(SpanId);
        ids.filter(|&id| self[id].state != State::Vacant)
    }

    /// Takes a whole free span out of its set.
    #[inline]
    pub fn take(&mut self, id: SpanId) {
        let span = &mut self.table[id.index()];
        self.sets[span.set()].remove(span.key());
        span.state = State::Taken;
    }

    /// Takes `size` bytes of a free span from `address` on, and leaves the rest free. What lies
    /// below `address` keeps the id.
    #[inline]
    pub fn carve(&mut self, mut id: SpanId, address: u64, size: usize) -> SpanId {
        let state = self[id].state;
        self.take(id);
        if address > self[id].address {
            let below = id;
            id = self.split(below, (address - self[below].address) as usize);
            self.put(below, state);
        }
        if size < self[id].size {
            let rest = self.split(id, size);
            self.put(rest, state);
        }
        id
    }

    /// Takes the low end of a free span.
    #[inline]
    pub fn carve_low(&mut self, id: SpanId, size: usize) -> SpanId {
        self.carve(id, self[id].address, size)
    }

    /// Moves a free span to another set, and returns the span that it has merged into.
    pub fn transfer(&mut self, id: SpanId, fence: Fence, class: Class) -> SpanId {
        self.take(id);
        self[id].class = class;
        self.release(id, fence)
    }

    /// Frees a taken span for `fence.stream`, and returns the span that it has merged into.
    #[inline]
    pub fn release(&mut self, id: SpanId, fence: Fence) -> SpanId {
        self.release_as(id, fence, State::Free)
    }

    /// Likewise, as [`State::Free`] or [`State::Scratch`].
    #[inline]
    pub fn release_as(&mut self, mut id: SpanId, fence: Fence, state: State) -> SpanId {
        (self[id].stream, self[id].epoch) = (fence.stream, fence.epoch);
        let class = self[id].class;
        let joins = |span: &Span| span.state == state && span.stream == fence.stream && span.class == class;
        if let Some(below) = self[id].below.filter(|&below| joins(&self[below])) {
            self.take(below);
            self.absorb(below, id);
            id = below;
        }
        if let Some(above) = self[id].above.filter(|&above| joins(&self[above])) {
            self.take(above);
            self.absorb(id, above);
        }
        self.put(id, state);
        id
    }

    /// Cuts a taken span after `size` bytes, and returns the upper part.
    #[inline]
    fn split(&mut self, id: SpanId, size: usize) -> SpanId {
        let Span { address, size: whole, stream, class, epoch, above, .. } = self[id];
        let rest = self.add(address + size as u64, whole - size, stream, class);
        self[rest].epoch = epoch;
        self[id].size = size;
        self.link(Some(id), Some(rest));
        self.link(Some(rest), above);
        rest
    }

    #[inline]
    fn absorb(&mut self, id: SpanId, upper: SpanId) {
        let Span { size, epoch, above, .. } = self[upper];
        self[id].size += size;
        self[id].epoch = self[id].epoch.max(epoch);
        self.link(Some(id), above);
        self.vacate(upper);
    }

    #[inline]
    fn put(&mut self, id: SpanId, state: State) {
        let span = &mut self.table[id.index()];
        span.state = state;
        self.sets[span.set()].insert(span.key(), id);
    }

    #[inline]
    fn vacate(&mut self, id: SpanId) {
        self[id].state = State::Vacant;
        self.vacant.push(id);
    }
}

impl Index<SpanId> for Spans {
    type Output = Span;

    #[inline]
    fn index(&self, id: SpanId) -> &Span {
        &self.table[id.index()]
    }
}

impl IndexMut<SpanId> for Spans {
    #[inline]
    fn index_mut(&mut self, id: SpanId) -> &mut Span {
        &mut self.table[id.index()]
    }
}
