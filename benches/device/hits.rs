//! The time of an allocation and its free in a warm cache. Each contender is behind one lock.

use std::hint::black_box;
use std::sync::Mutex;
use std::time::Instant;

use tensorheap::device::{Block, CachingAllocator, SimulatedDriver, StreamHandle};
use tensorheap::trace::pytorch::{BlockId, Mode, Model};
use tensorheap::trace::{AllocTrace, Event};

/// Rounds alternate between the contenders, and the median is reported.
const ROUNDS: usize = 15;
const WARM_UP_ROUNDS: usize = 10;
const PAIRS_PER_ROUND: usize = 30_000;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy)]
enum Op {
    Allocate { slot: usize, bytes: usize, stream: usize },
    Free { slot: usize },
}

/// `round` runs again and again after `setup`, and leaves the same slots filled as it found.
#[derive(Default)]
struct Workload {
    setup: Vec<Op>,
    round: Vec<Op>,
    slots: usize,
    streams: usize,
}

impl Workload {
    /// Allocates and frees one of `sizes` at a time, among `live` blocks with a hole beside each.
    fn pairs(live: usize, mut sizes: impl FnMut() -> usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let fill = (1..=2 * live).map(|slot| Op::Allocate { slot, bytes: any_size(&mut rng), stream: 0 });
        let setup = fill.chain((1..=live).map(|half| Op::Free { slot: 2 * half })).collect();
        let pair = |_| [Op::Allocate { slot: 0, bytes: sizes(), stream: 0 }, Op::Free { slot: 0 }];
        Self { setup, round: (0..PAIRS_PER_ROUND).flat_map(pair).collect(), slots: 2 * live + 1, streams: 1 }
    }

    /// Allocates and frees a block that no hole fits. PyTorch grows once; we use the holes each time.
    fn stitched() -> Self {
        let mut workload = Self::pairs(0, || 64 * MIB);
        workload.setup.extend((1..=16).map(|slot| Op::Allocate { slot, bytes: 8 * MIB, stream: 0 }));
        workload.setup.extend((1..=16).step_by(2).map(|slot| Op::Free { slot }));
        Self { slots: 17, ..workload }
    }

    /// Replaces some of `live` blocks at random with others of their sizes.
    fn churn(live: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(2);
        let setup: Vec<_> =
            (0..live).map(|slot| Op::Allocate { slot, bytes: any_size(&mut rng), stream: 0 }).collect();
        let mut round = Vec::new();
        // Several at a time, or each block would just get its own hole back.
        for _ in 0..PAIRS_PER_ROUND / 16 {
            let mut slots: Vec<_> = (0..16).map(|_| rng.usize(..live)).collect();
            slots.sort_unstable();
            slots.dedup();
            round.extend(slots.iter().map(|&slot| Op::Free { slot }));
            rng.shuffle(&mut slots);
            round.extend(slots.iter().map(|&slot| setup[slot]));
        }
        Self { setup, round, slots: live, streams: 1 }
    }

    /// A whole trace, and then the frees that it lacks.
    fn replay(trace: &AllocTrace) -> Self {
        let mut is_live = vec![false; trace.blocks()];
        let mut round = Vec::new();
        for event in trace.events() {
            match *event {
                Event::Alloc { block, bytes: bytes @ 1.., stream, .. } => {
                    let (slot, stream) = (block as usize, stream.into());
                    is_live[slot] = true;
                    round.push(Op::Allocate { slot, bytes: bytes as usize, stream });
                }
                Event::Free { block, .. } if std::mem::take(&mut is_live[block as usize]) => {
                    round.push(Op::Free { slot: block as usize });
                }
                _ => {}
            }
        }
        round.extend((0..trace.blocks()).filter(|&slot| is_live[slot]).map(|slot| Op::Free { slot }));
        Self { setup: Vec::new(), round, slots: trace.blocks(), streams: trace.streams() }
    }
}

/// From 512 B to 4 MiB, as many in each power of two.
fn any_size(rng: &mut fastrand::Rng) -> usize {
    let least = 512 << rng.usize(..13);
    rng.usize(least..2 * least)
}

trait Contender {
    type Block;
    fn allocate(&self, stream: usize, bytes: usize) -> Self::Block;
    fn free(&self, block: Self::Block);
}

impl Contender for Vec<StreamHandle<SimulatedDriver>> {
    type Block = Block<SimulatedDriver>;

    fn allocate(&self, stream: usize, bytes: usize) -> Self::Block {
        self[stream].allocate(bytes).expect("the simulated device is large enough")
    }

    fn free(&self, block: Self::Block) {
        drop(block);
    }
}

impl Contender for Mutex<Model> {
    type Block = BlockId;

    fn allocate(&self, stream: usize, bytes: usize) -> BlockId {
        self.lock().unwrap().allocate(stream, bytes as u64).expect("the model has ample memory")
    }

    fn free(&self, block: BlockId) {
        self.lock().unwrap().free(block);
    }
}

/// Sets a workload up, and returns what runs one round and gives its nanoseconds per pair.
fn prepare<C: Contender>(contender: C, workload: &Workload) -> impl FnMut() -> f64 {
    let mut slots: Vec<_> = std::iter::repeat_with(|| None).take(workload.slots).collect();
    let mut run = move |ops: &[Op]| {
        for op in ops {
            match *op {
                Op::Allocate { slot, bytes, stream } => slots[slot] = Some(contender.allocate(stream, bytes)),
                Op::Free { slot } => contender.free(black_box(slots[slot].take().expect("it is live"))),
            }
        }
    };
    run(&workload.setup);
    move || {
        let start = Instant::now();
        run(&workload.round);
        start.elapsed().as_nanos() as f64 / (workload.round.len() / 2) as f64
    }
}

fn print_row(name: &str, workload: &Workload) {
    let allocator = CachingAllocator::new(SimulatedDriver::new());
    let streams: Vec<_> = (0..workload.streams as u64).map(|stream| allocator.add_stream(stream)).collect();
    let model = |mode| prepare(Mutex::new(Model::new(mode, workload.streams)), workload);
    let mut contenders: [&mut dyn FnMut() -> f64; 3] =
        [&mut model(Mode::Default), &mut model(Mode::Expandable), &mut prepare(streams, workload)];
    let mut round = |_| contenders.each_mut().map(|run| run());
    (0..WARM_UP_ROUNDS).for_each(|number| _ = round(number));
    let calls = allocator.stats().driver_calls;
    let mut times: Vec<_> = (0..ROUNDS).map(round).collect();
    let medians = [0, 1, 2].map(|column| {
        times.sort_by(|a, b| a[column].total_cmp(&b[column]));
        format!("{:.0}", times[ROUNDS / 2][column])
    });
    println!("| {name} | {} | {} |", medians.join(" | "), allocator.stats().driver_calls - calls);
}

pub fn print_times(traces: &[(String, AllocTrace)]) {
    println!("\nNanoseconds for an allocation and its free, and our driver calls while being timed\n");
    println!("| workload | PyTorch default | expandable | tensorheap | driver calls |");
    println!("|---|--:|--:|--:|--:|");
    let mut rng = fastrand::Rng::with_seed(3);
    print_row("4 KiB, nothing live", &Workload::pairs(0, || 4096));
    print_row("64 MiB, nothing live", &Workload::pairs(0, || 64 * MIB));
    for live in [100, 100_000] {
        print_row(&format!("4 KiB, {live} live"), &Workload::pairs(live, || 4096));
        print_row(&format!("mixed sizes, {live} live"), &Workload::pairs(live, || any_size(&mut rng)));
        print_row(&format!("replacing blocks, {live} live"), &Workload::churn(live));
    }
    print_row("64 MiB from 8 holes", &Workload::stitched());
    for (name, trace) in traces {
        print_row(name, &Workload::replay(trace));
    }
}
