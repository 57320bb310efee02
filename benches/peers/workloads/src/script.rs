//! Workloads that are a fixed sequence of blocks, played on the allocator or on planned offsets.

use crate::block::touched;
use crate::plan::Plan;
use harness::{Census, Meter, WarmPages, mix};
use std::alloc::{self, Layout};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::{Barrier, mpsc};
use std::{slice, thread};

/// A block's number: how many were made before it.
pub type Id = u32;

/// How a new block is written, in full.
#[derive(Clone, Copy)]
pub enum Content {
    /// With one byte.
    Filled,
    /// Asked for as zeroes, then every word incremented.
    Updated,
    /// Computed from another block, which is repeated if it is shorter.
    From(Id),
}

#[derive(Clone, Copy)]
pub enum Step {
    Make(Id, Content),
    Free(Id),
}

/// Blocks to make and free. It names only live blocks, which is what makes playing it sound.
pub struct Script {
    align: usize,
    steps: Vec<Step>,
    sizes: Vec<usize>,
    is_live: Vec<bool>,
}

impl Script {
    pub fn new(align: usize) -> Self {
        assert!((align_of::<u32>()..=Plan::ALIGN).contains(&align));
        Self { align, steps: Vec::new(), sizes: Vec::new(), is_live: Vec::new() }
    }

    /// The events of a file in `benches/traces`, with the alignment that PyTorch asked for.
    pub fn from_trace(name: &str) -> Self {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../traces").join(name);
        let file = File::open(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        let mut script = Self::new(64);
        for line in BufReader::new(file).lines().skip(1).map(Result::unwrap) {
            match line.split(',').collect::<Vec<_>>()[..] {
                ["alloc", id, bytes, _] => {
                    let made = script.make(bytes.parse().unwrap(), Content::Filled);
                    assert_eq!(id.parse(), Ok(made), "{name}: ids must count up from zero");
                }
                ["free", id, ..] => script.free(id.parse().unwrap()),
                ["step", ..] => {}
                _ => panic!("{name}: `{line}` is not an event"),
            }
        }
        script
    }

    pub fn make(&mut self, bytes: usize, content: Content) -> Id {
        assert!(bytes > 0 && (matches!(content, Content::Filled) || bytes.is_multiple_of(size_of::<u32>())));
        if let Content::From(source) = content {
            assert!(self.is_live[source as usize] && self.sizes[source as usize] >= size_of::<u32>());
        }
        let id = self.sizes.len() as Id;
        self.sizes.push(bytes);
        self.is_live.push(true);
        self.steps.push(Step::Make(id, content));
        id
    }

    pub fn free(&mut self, id: Id) {
        assert!(std::mem::take(&mut self.is_live[id as usize]), "block {id} is freed twice");
        self.steps.push(Step::Free(id));
    }

    pub fn play(&self, meter: &mut Meter) -> u64 {
        self.play_on(meter, &Global)
    }

    /// Plays it over and over, writing a byte to each page, on a new thread each time. Every tenth of those stays.
    pub fn play_for_long(&self, passes: usize) -> u64 {
        let pass = || {
            let mut blocks = vec![Vec::new(); self.sizes.len()];
            for &step in &self.steps {
                match step {
                    Step::Make(id, _) => blocks[id as usize] = touched(self.sizes[id as usize]),
                    Step::Free(id) => blocks[id as usize] = Vec::new(),
                }
            }
            blocks.iter().map(|block| block.capacity() as u64).fold(0, mix)
        };
        // All passes are alike, and the counting allocator is slow.
        let passes = if Census::peak_bytes().is_some() { 1 } else { passes };
        let (done, results) = mpsc::channel();
        let end = Barrier::new(passes.div_ceil(10) + 1);
        thread::scope(|scope| {
            let play = |number| {
                let (done, end) = (&done, &end);
                scope.spawn(move || {
                    done.send(pass()).unwrap();
                    if number % 10 == 0 {
                        end.wait();
                    }
                });
                results.recv().unwrap()
            };
            let checksum = (0..passes).map(play).fold(0, u64::max);
            end.wait();
            checksum
        })
    }

    pub fn play_at_limit(&self, meter: &mut Meter) -> u64 {
        let plan = Plan::new(&self.steps, &self.sizes);
        self.play_on(meter, &Planned { pages: WarmPages::new(plan.bytes), plan })
    }

    fn play_on(&self, meter: &mut Meter, memory: &impl Memory) -> u64 {
        let layout = |id: Id| Layout::from_size_align(self.sizes[id as usize], self.align).unwrap();
        let mut starts = vec![NonNull::dangling(); self.sizes.len()];
        let mut play = |checksum, step| match step {
            Step::Make(id, content) => {
                let start = memory.take(id, layout(id), matches!(content, Content::Updated));
                starts[id as usize] = start;
                let block = |id: Id| NonNull::slice_from_raw_parts(starts[id as usize], layout(id).size());
                // SAFETY: the new block is ours alone, and a source is another block, live and written.
                unsafe {
                    match content {
                        Content::Filled => start.write_bytes(id as u8 | 1, layout(id).size()),
                        Content::Updated => update(block(id), id),
                        Content::From(source) => compute(block(id), block(source)),
                    }
                }
                checksum
            }
            // SAFETY: the block is live and written in full, and is not named again.
            Step::Free(id) => unsafe {
                let (start, layout) = (starts[id as usize], layout(id));
                let ends = [start.read(), start.add(layout.size() - 1).read()];
                memory.give_back(start, layout);
                mix(checksum, u16::from_le_bytes(ends).into())
            },
        };
        let checksum = meter.time(|| self.steps.iter().copied().fold(0, &mut play));
        let survivors = (0..).zip(&self.is_live).filter(|(_, is_live)| **is_live);
        survivors.map(|(id, _)| Step::Free(id)).fold(checksum, play)
    }
}

// The kernels are never inlined, so that the allocators and the limit run the same machine code.

/// # Safety
/// The block is initialised, aligned for words, and not otherwise borrowed.
#[inline(never)]
unsafe fn update(block: NonNull<[u8]>, amount: u32) {
    // SAFETY: the caller's contract.
    let words = unsafe { slice::from_raw_parts_mut(block.cast::<u32>().as_ptr(), block.len() / 4) };
    words.iter_mut().for_each(|word| *word += amount);
}

/// # Safety
/// The blocks are distinct, aligned for words, and not otherwise borrowed; `input` is initialised.
#[inline(never)]
unsafe fn compute(output: NonNull<[u8]>, input: NonNull<[u8]>) {
    // SAFETY: the caller's contract.
    let (output, input) = unsafe {
        (
            slice::from_raw_parts_mut(output.cast::<std::mem::MaybeUninit<u32>>().as_ptr(), output.len() / 4),
            slice::from_raw_parts(input.cast::<u32>().as_ptr(), input.len() / 4),
        )
    };
    for chunk in output.chunks_mut(input.len()) {
        for (to, from) in chunk.iter_mut().zip(input) {
            to.write(from.wrapping_add(0x0101_0101));
        }
    }
}

/// Where a script's blocks come from. Blocks that are live together never overlap.
trait Memory {
    fn take(&self, id: Id, layout: Layout, zeroed: bool) -> NonNull<u8>;

    /// # Safety
    /// The block was taken with this layout, and is given back once.
    unsafe fn give_back(&self, start: NonNull<u8>, layout: Layout);
}

struct Global;

impl Memory for Global {
    fn take(&self, _: Id, layout: Layout, zeroed: bool) -> NonNull<u8> {
        // SAFETY: a script has no empty blocks.
        let start = unsafe { if zeroed { alloc::alloc_zeroed(layout) } else { alloc::alloc(layout) } };
        NonNull::new(start).unwrap_or_else(|| alloc::handle_alloc_error(layout))
    }

    unsafe fn give_back(&self, start: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { alloc::dealloc(start.as_ptr(), layout) }
    }
}

struct Planned {
    plan: Plan,
    pages: WarmPages,
}

impl Memory for Planned {
    fn take(&self, id: Id, layout: Layout, zeroed: bool) -> NonNull<u8> {
        // SAFETY: the plan keeps every block inside the pages, and apart from those that are live.
        unsafe {
            let start = self.pages.start().add(self.plan.offsets[id as usize]);
            if zeroed {
                start.write_bytes(0, layout.size());
            }
            start
        }
    }

    unsafe fn give_back(&self, _: NonNull<u8>, _: Layout) {}
}
