//! Drives a private heap with operations read from bytes, against a shadow model. The property tests and
//! the fuzzer share it.

use std::alloc::Layout;
use std::cell::Cell;
use std::time::Duration;

use super::Contents;
use super::heap::{Heap, class_of};
use super::misuse::UNCACHED;
use super::pages::State;
use super::small::{Class, Miss, Owner};
use crate::heap::Settings;
use crate::os::mock::Mock;
use crate::os::{Addr, Extent, Os};

/// Allocation pauses at this many live bytes, to keep runs quick.
const LIVE_BYTES: usize = 64 << 20;

/// A block's contents change every so many bytes, so that pages moved to the wrong place show.
const STRIPE: usize = 64 << 10;

/// A block as the program knows it.
pub(super) struct Block {
    pub addr: Addr,
    pub layout: Layout,
    /// What its contents follow from; zero for a block that is all zeros.
    seed: u8,
    /// How many of its first bytes have contents.
    pub filled: usize,
}

impl Block {
    pub fn new(addr: Addr, layout: Layout) -> Self {
        assert_eq!(addr.offset_in(layout.align().max(if layout.size() >= 256 { 64 } else { 1 })), 0);
        Self { addr, layout, seed: 0, filled: layout.size() }
    }

    fn stripes(&mut self) -> impl Iterator<Item = (&mut [u8], u8)> {
        // SAFETY: the model owns its blocks.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.addr.as_ptr::<u8>(), self.filled) };
        let seed = self.seed;
        bytes
            .chunks_mut(STRIPE)
            .zip((0..).map(move |index: usize| if seed == 0 { 0 } else { seed ^ index as u8 }))
    }

    pub fn write(&mut self, seed: u8) {
        self.seed = seed.max(1);
        // SAFETY: the whole of a slice. Unlike `fill`, it is quick in a debug build.
        self.stripes()
            .for_each(|(stripe, value)| unsafe { stripe.as_mut_ptr().write_bytes(value, stripe.len()) });
    }

    pub fn verify(&mut self) {
        let layout = self.layout;
        for (stripe, value) in self.stripes() {
            assert!(stripe[0] == value && stripe[1..] == stripe[..stripe.len() - 1], "{layout:?} changed");
        }
    }

    /// Reallocates it, and checks that it kept its contents whether or not that succeeds.
    pub fn resize(&mut self, heap: &Heap<Mock>, cache: Option<Owner>, layout: Layout) -> bool {
        // SAFETY: the model owns its blocks.
        let Some(addr) = (unsafe { heap.reallocate(cache, self.addr, self.layout, layout) }) else {
            self.verify();
            return false;
        };
        self.addr = addr;
        self.filled = self.filled.min(layout.size());
        self.verify();
        let seed = self.seed;
        *self = Self::new(addr, layout);
        self.write(seed.wrapping_add(1));
        true
    }

    pub fn free(mut self, heap: &Heap<Mock>, cache: Option<Owner>) {
        self.verify();
        // SAFETY: the model owns its blocks.
        unsafe { heap.free(cache, self.addr, self.layout) };
    }
}

/// A heap, its threads' caches, and what the program holds.
pub(super) struct Model {
    pub heap: Box<Heap<Mock>>,
    pub caches: [Option<Owner>; 3],
    pub blocks: Vec<Block>,
}

impl Model {
    pub fn new(page_size: usize) -> Self {
        let heap = Box::new(Heap::new(Mock::new(page_size), || {}));
        Self { caches: [(); 3].map(|()| heap.small().join()), heap, blocks: Vec::new() }
    }

    /// Plays the background thread until `time` has passed, or it would sleep for good. Says how often it woke.
    pub fn idle(&self, time: Duration) -> usize {
        let os = &self.heap.pages.os;
        let (end, mut wakes) = (os.now() + time, 0);
        while self.heap.pages.bell.is_attended()
            && let Some(until) =
                self.heap.do_chores().and_then(|rest| rest.until).filter(|&until| until <= end)
        {
            os.sleep(until.saturating_sub(os.now()));
            wakes += 1;
            assert!(wakes < 10_000, "the background thread spins");
        }
        os.sleep(end.saturating_sub(os.now()));
        wakes
    }

    pub fn exit(&mut self, thread: usize) {
        if let Some(owner) = self.caches[thread].take() {
            // SAFETY: it has just been given up.
            unsafe { self.heap.small().leave(owner) };
        }
    }

    /// Has a thread pop, or push a block, at the worst moment: when a thief has just closed a cache.
    fn race_with_a_thief(&mut self, thread: usize, layout: Layout, pushed: Option<usize>) {
        type Outcome = Result<Option<Addr>, Miss>;
        thread_local! {
            static MOVE: Cell<Option<(Owner, Class, Option<Addr>)>> = const { Cell::new(None) };
            static OUTCOME: Cell<Option<Outcome>> = const { Cell::new(None) };
        }
        fn make_the_move() {
            let Some((owner, class, block)) = MOVE.take() else { return };
            // SAFETY: the miss is settled below.
            OUTCOME.set(Some(unsafe {
                block.map_or_else(
                    || owner.pop(class).map(Some),
                    |block| owner.push(class, block).map(|()| None),
                )
            }));
        }
        let class = class_of(pushed.map_or(layout, |index| self.blocks[index].layout));
        let (Some(owner), Some(class), false) = (self.caches[thread], class, UNCACHED) else { return };
        MOVE.set(Some((owner, class, pushed.map(|index| self.blocks.swap_remove(index).addr))));
        self.heap.pages.os.kernel().during_barrier = Some(make_the_move);
        self.heap.small().empty_all(None);
        make_the_move();
        let popped = OUTCOME.take().unwrap().unwrap_or_else(|miss| match pushed {
            // SAFETY: the model owned the block.
            Some(_) => unsafe { (self.heap.small().overflow(owner, class, miss), None).1 },
            None => self.heap.small().refill(owner, class, miss),
        });
        self.blocks.extend(popped.map(|addr| Block { filled: 0, ..Block::new(addr, layout) }));
    }

    /// A zeroed block is checked, and left untouched if `seed` is zero.
    pub fn allocate(&mut self, thread: usize, layout: Layout, contents: Contents, seed: u8) -> Option<Addr> {
        let mut block = Block::new(self.heap.allocate(self.caches[thread], layout, contents)?, layout);
        if contents == Contents::Zeros && (seed != 0 || layout.size() < STRIPE) {
            block.verify();
        }
        if contents == Contents::Any || seed != 0 {
            // Some are mostly spare room.
            block.filled = if seed >= 224 { block.filled.min(3000) } else { block.filled };
            block.write(seed);
        }
        self.blocks.push(block);
        self.blocks.last().map(|block| block.addr)
    }

    pub fn free(&mut self, thread: usize, index: usize) {
        self.blocks.swap_remove(index).free(&self.heap, self.caches[thread]);
    }

    pub fn free_all(&mut self) {
        self.blocks.drain(..).for_each(|block| block.free(&self.heap, self.caches[0]));
    }

    /// The heap checker. Every byte of every span in use must be in exactly one place: with the program, in
    /// a thread's cache, or free in its slab.
    pub fn check(&self) {
        let rounded = |block: &Block| class_of(block.layout).map_or(block.layout.size(), Class::size);
        let mut held: Vec<Extent> =
            self.blocks.iter().map(|block| Extent::new(block.addr, rounded(block))).collect();
        for &owner in self.caches.iter().flatten() {
            self.heap.small().for_each_cached(owner, |block| held.push(block));
        }
        held.sort_by_key(|extent| extent.start);
        assert!(held.array_windows().all(|[a, b]| a.end <= b.start), "blocks overlap");

        let span_of = |extent: &Extent| self.heap.pages.map.get(extent.start).unwrap();
        let (mut in_use, mut slabs) = (Vec::new(), Vec::new());
        for blocks in held.chunk_by(|a, b| span_of(a) == span_of(b)) {
            let span = span_of(&blocks[0]);
            assert!(blocks.iter().all(|&block| span.extent().covers(block)));
            if span.state() == State::Slab {
                let size = blocks[0].len();
                assert_eq!((blocks.len() + span.vacancies.count()) * size, span.len());
                let mut indices = blocks.iter().map(|block| (block.start - span.extent().start) / size);
                assert!(!indices.any(|index| span.vacancies.is_free(index)), "a held block is free");
                slabs.push(span);
            } else {
                assert_eq!(blocks.len(), 1);
            }
            in_use.push(span);
        }
        self.heap.slabs.check(&slabs);
        let spans = self.heap.pages.check(&in_use);
        let kernel = self.heap.pages.os.kernel();
        assert!(spans.iter().all(|span| kernel.owns(span.extent())), "a span is not mapped");
    }

    fn step(&mut self, [operation, a, b, c]: [u8; 4]) {
        let thread = usize::from(operation / 32) % self.caches.len();
        let chosen = (usize::from(a) << 8 | usize::from(c)).checked_rem(self.blocks.len());
        let has_room = self.blocks.iter().map(|block| block.layout.size()).sum::<usize>() < LIVE_BYTES;
        let layout = layout(a, b, c);
        let (os, settings) = (&self.heap.pages.os, self.heap.pages.settings());
        let may_fail = {
            let kernel = os.kernel();
            kernel.faults != 0 || kernel.address_limit.is_some() || settings.limit_bytes.is_some()
        };
        match (operation % 32, chosen) {
            (kind @ 0..=9, _) if has_room => {
                let contents = if kind < 6 { Contents::Any } else { Contents::Zeros };
                let seed = if kind == 9 { 0 } else { c };
                assert!(self.allocate(thread, layout, contents, seed).is_some() || may_fail);
            }
            (10, _) if has_room => {
                let layout = Layout::from_size_align(1 + usize::from(b) * usize::from(c % 8), 1).unwrap();
                (0..a).for_each(|seed| _ = self.allocate(thread, layout, Contents::Any, seed));
            }
            (11..=14, Some(index)) if has_room => {
                assert!(self.blocks[index].resize(&self.heap, self.caches[thread], layout) || may_fail);
            }
            (0..=22, Some(index)) => self.free(thread, index),
            (23, _) => (0..self.blocks.len().min(4 * usize::from(a))).for_each(|_| self.free(thread, 0)),
            (24, _) => os.kernel().faults = u64::from(a) | u64::from(b & c) << 8,
            (25, _) => _ = self.idle(Duration::from_millis(u64::from(a) << (c % 6))),
            (26, _) if a < 64 => self.heap.trim(self.caches[thread]),
            (26, _) if a < 128 => self.heap.pages.crowd(),
            (26, _) => {
                self.race_with_a_thief(thread, self::layout(a % 17, b, 0), chosen.filter(|_| a % 2 == 0))
            }
            (27, _) if a < 8 => {
                // A fork, but for the blocks that the other threads' caches would lose.
                (0..self.caches.len()).filter(|&other| other != thread).for_each(|other| self.exit(other));
                self.heap.forget_other_threads(self.caches[thread]);
            }
            (27, _) => {
                self.exit(thread);
                self.caches[thread] = (a >= 32).then(|| self.heap.small().join()).flatten();
            }
            (28, _) => self.heap.pages.configure(Settings {
                cache_cap_bytes: (a < 48).then(|| usize::from(a) << 19),
                delay: Duration::from_millis(8 * u64::from(a.min(125))),
                huge_pages: c & 7 != 0,
                background_thread: c & 24 != 0,
                limit_bytes: (b < 32).then(|| usize::from(b) << 21),
            }),
            (29, _) => os.kernel().address_limit = (a < 64).then(|| usize::from(a) << 22),
            _ => self.check(),
        }
    }
}

/// Mostly small and plainly aligned, but with enough blocks of several frames to have pages moved.
fn layout(a: u8, b: u8, c: u8) -> Layout {
    let octave: usize = 1 << if a < 160 { a % 20 } else { 20 + a % 4 };
    // Most sizes are round. Some fall just short of that, and some end anywhere in a page.
    let short = match b % 8 {
        1 => 1,
        2 | 3 => usize::from(c) * 37,
        _ => 0,
    };
    let size = octave + octave * usize::from(b / 8) / 32 - short % octave;
    Layout::from_size_align(size, 1 << if c < 200 { c % 5 } else { c % 24 }).unwrap()
}

/// Runs the operations that `input` spells, and checks that all memory can be given back at the end.
pub fn run(input: &[u8]) {
    let Some((&machine, operations)) = input.split_first() else { return };
    let mut model = Model::new([4 << 10, 4 << 10, 16 << 10, 64 << 10][usize::from(machine % 4)]);
    model.heap.pages.os.kernel().huge_frames = machine & 12 != 0;
    model.heap.pages.os.kernel().can_move = machine & 112 != 0;
    model.heap.pages.os.kernel().is_secretive = machine >= 240;
    model.heap.pages.os.kernel().memory = 1 << if machine >= 128 { 28 } else { 30 };
    operations.as_chunks().0.iter().for_each(|&operation| model.step(operation));
    model.check();

    model.heap.pages.os.kernel().faults = 0;
    model.heap.pages.os.kernel().address_limit = None;
    model.free_all();
    model.idle(Duration::from_secs(60));
    assert_eq!(model.idle(Duration::from_secs(60)), 0, "the background thread polls");
    model.heap.trim(None);
    model.check();
    let stats = model.heap.stats(model.caches[0]);
    assert_eq!(stats.live_bytes, 0);
    // With large kernel pages, a warm sliver can lie between cold ones.
    assert!(stats.cached_bytes == 0 || model.heap.pages.os.page_size() > 4096);
}
