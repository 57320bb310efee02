//! Workloads that are judged by what they leave resident.

use crate::block::log_uniform;
use fastrand::Rng;
use harness::{GIB, KIB, MIB, Meter, mix};
use std::hint::black_box;
use std::ops::RangeInclusive;

/// Fills blocks until they come to `total_bytes`, then frees them all, oldest first.
pub fn spike(total_bytes: usize, sizes: RangeInclusive<usize>) -> u64 {
    let mut rng = Rng::with_seed(7);
    let (mut blocks, mut bytes) = (Vec::new(), 0);
    while bytes < total_bytes {
        let size = log_uniform(&mut rng, sizes.clone());
        blocks.push(vec![rng.u8(1..); size].into_boxed_slice());
        bytes += size;
    }
    black_box(blocks).into_iter().map(|block| u64::from(block[0])).fold(0, mix)
}

pub fn large_spike(meter: &mut Meter) -> u64 {
    meter.time(|| spike(2 * GIB, MIB..=64 * MIB))
}

pub fn small_spike(meter: &mut Meter) -> u64 {
    meter.time(|| spike(512 * MIB, 16..=KIB))
}

pub fn trivial(meter: &mut Meter) -> u64 {
    meter.time(|| {
        let lines: Vec<String> = (0..100).map(|number| format!("line {number}")).collect();
        black_box(lines).concat().bytes().map(u64::from).fold(0, mix)
    })
}
