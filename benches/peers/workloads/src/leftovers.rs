//! Programs that are judged by what they hold once they have trimmed or gone idle.

use crate::block::side_by_side;
use crate::peak::{checksum, dense};
use fastrand::Rng;
use harness::{KIB, MIB, Meter, mix};
use std::sync::Barrier;
use std::thread;

/// One record in fifty is kept.
pub fn survivors(meter: &mut Meter) -> u64 {
    let mut rng = Rng::with_seed(1);
    let mut records = Vec::from_iter((0..600_000).map(|_| dense(rng.usize(100..1000))));
    records.retain(|_| rng.u8(..50) == 0);
    records.shrink_to_fit();
    meter.mark_trimmed();
    checksum(&records)
}

/// Threads churn batches of every size up to 1 MiB, and are asleep at the `mark`.
pub fn sleepers(meter: &mut Meter, mark: fn(&mut Meter)) -> u64 {
    const THREADS: usize = 300;
    let step = Barrier::new(THREADS + 1);
    let life = |_| {
        let sizes = std::iter::successors(Some(16), |size| Some(size + size / 8).filter(|&size| size <= MIB));
        let batch = |size: usize| {
            checksum(&Vec::from_iter((0..(128 * KIB / size).clamp(1, 400)).map(|_| dense(size))))
        };
        let checksum = sizes.flat_map(|size| [size; 3]).map(batch).fold(0, mix);
        step.wait();
        step.wait();
        checksum
    };
    thread::scope(|scope| {
        let threads = scope.spawn(|| side_by_side(THREADS, life));
        step.wait();
        mark(meter);
        step.wait();
        threads.join().unwrap().into_iter().fold(0, mix)
    })
}

pub fn locked(meter: &mut Meter) -> u64 {
    harness::lock_all_pages();
    let spike = Vec::from_iter((0..64).map(|_| dense(8 * MIB)));
    let survivor = dense(MIB);
    drop(spike);
    meter.mark_trimmed();
    checksum(&[survivor])
}

/// Barely touched blocks are made while the pages of a spike are still warm.
pub fn after_spike(meter: &mut Meter, make: fn() -> Vec<Vec<u8>>) -> u64 {
    drop(Vec::from_iter((0..16).map(|_| dense(36 * MIB))));
    let blocks = make();
    meter.mark_idle();
    checksum(&blocks)
}
