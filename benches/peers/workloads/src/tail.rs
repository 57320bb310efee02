//! The slowest calls into the allocator, each timed by itself.

use crate::block::{Block, Sizes, log_uniform, side_by_side, touched};
use crate::memory::spike;
use fastrand::Rng;
use harness::{GIB, KIB, MIB, Meter, SETTLING_TIME, Tail, mix};
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

/// Counts of times, in buckets about 3% wide.
struct Histogram {
    counts: [u64; 64 << Self::PRECISION_BITS],
    worst_ns: u64,
}

impl Histogram {
    const PRECISION_BITS: u32 = 5;

    fn new() -> Self {
        Self { counts: [0; _], worst_ns: 0 }
    }

    fn bucket(ns: u64) -> usize {
        let shift = (ns | 1).ilog2().saturating_sub(Self::PRECISION_BITS);
        ((u64::from(shift) << Self::PRECISION_BITS) + (ns >> shift)) as usize
    }

    fn least_ns(bucket: usize) -> u64 {
        let shift = (bucket >> Self::PRECISION_BITS).saturating_sub(1);
        ((bucket - (shift << Self::PRECISION_BITS)) as u64) << shift
    }

    fn record(&mut self, ns: u64) {
        self.counts[Self::bucket(ns)] += 1;
        self.worst_ns = self.worst_ns.max(ns);
    }

    fn record_since(&mut self, start: Instant) {
        self.record(start.elapsed().as_nanos() as u64);
    }

    fn merge(mut self, other: Self) -> Self {
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
        Self { worst_ns: self.worst_ns.max(other.worst_ns), ..self }
    }

    fn tail(&self) -> Tail {
        Tail { p99_ns: self.but_one_in(100), p999_ns: self.but_one_in(1000), worst_ns: self.worst_ns }
    }

    fn but_one_in(&self, calls: u64) -> u64 {
        let (allowed, mut slower) = (self.counts.iter().sum::<u64>() / calls, 0);
        let bucket = self.counts.iter().rposition(|count| {
            slower += count;
            slower > allowed
        });
        bucket.map_or(0, Self::least_ns)
    }
}

/// Allocates and frees in bursts that outgrow a thread's cache, timing every call.
struct Probe {
    small: Sizes,
    medium: Sizes,
    rng: Rng,
    blocks: Vec<Block>,
    times: Histogram,
}

impl Probe {
    const LONGEST_BURST: u64 = 4000;
    const ONE_MEDIUM_IN: u64 = 64;

    fn new(seed: u64) -> Self {
        Self {
            small: Sizes::small(),
            medium: Sizes::new(KIB..=64 * KIB),
            rng: Rng::with_seed(seed),
            blocks: Vec::with_capacity(Self::LONGEST_BURST as usize),
            times: Histogram::new(),
        }
    }

    fn burst(&mut self) -> u64 {
        let count = self.rng.u64(1..=Self::LONGEST_BURST);
        for tag in 0..count {
            let sizes = if tag % Self::ONE_MEDIUM_IN == 0 { &self.medium } else { &self.small };
            let bytes = sizes.nth(self.rng.u64(..));
            let start = Instant::now();
            self.blocks.push(Block::watched(bytes, 8, tag, || self.times.record_since(start)));
        }
        for (block, tag) in self.blocks.drain(..).zip(0..) {
            assert_eq!(block.tag(), tag);
            let start = Instant::now();
            drop(block);
            self.times.record_since(start);
        }
        count
    }
}

/// One thread's calls while another makes and frees spikes, and until they should have gone back.
pub fn giving_back(meter: &mut Meter) -> u64 {
    let mut probe = Probe::new(8);
    let checksum = meter.time(|| {
        let spiker = thread::spawn(|| {
            let checksum = mix(spike(256 * MIB, 16..=KIB), spike(GIB, MIB..=64 * MIB));
            thread::sleep(SETTLING_TIME);
            checksum
        });
        while !spiker.is_finished() {
            probe.burst();
        }
        spiker.join().unwrap()
    });
    meter.set_tail(probe.times.tail());
    checksum
}

/// Gives each thread a seed and the barrier to start at, and gathers their checksums and times.
fn on_threads(
    meter: &mut Meter,
    threads: usize,
    life: impl Fn(u64, &Barrier) -> (u64, Histogram) + Sync,
) -> u64 {
    let start = Barrier::new(threads);
    let results = meter.time(|| side_by_side(threads, |seed| life(seed as u64, &start)));
    let (checksum, times) =
        results.into_iter().reduce(|all, one| (mix(all.0, one.0), all.1.merge(one.1))).unwrap();
    meter.set_tail(times.tail());
    checksum
}

pub fn many_threads(meter: &mut Meter) -> u64 {
    on_threads(meter, 64, |seed, start| {
        let (mut probe, mut checksum) = (Probe::new(seed), 0);
        start.wait();
        for _ in 0..40 {
            checksum = mix(checksum, probe.burst());
            // Giving way between calls makes it rarer to be preempted in one.
            thread::yield_now();
        }
        (checksum, probe.times)
    })
}

/// Each thread keeps replacing one of its two tensors. A time covers the new one, a write to each of its pages,
/// and the freeing of the old.
pub fn replacing_tensors(meter: &mut Meter, threads: usize) -> u64 {
    on_threads(meter, threads, |seed, start| {
        let (mut rng, mut times, mut checksum) = (Rng::with_seed(seed), Histogram::new(), 0);
        let mut new = || touched(log_uniform(&mut rng, MIB / 2..=4 * MIB));
        let mut tensors = [new(), new()];
        start.wait();
        for turn in 0..128_000 / threads {
            let start = Instant::now();
            tensors[turn % 2] = new();
            times.record_since(start);
            checksum = mix(checksum, tensors[turn % 2].capacity() as u64);
        }
        (checksum, times)
    })
}

#[test]
fn the_percentile_leaves_out_one_call_in_a_thousand() {
    let mut times = Histogram::new();
    (1..=10_000).for_each(|call| times.record(if call <= 10 { 1_000_000 + call } else { call }));
    let tail = times.tail();
    assert!((9_700..=10_000).contains(&tail.p999_ns), "{tail:?}");
    assert_eq!(tail.worst_ns, 1_000_010);
}
