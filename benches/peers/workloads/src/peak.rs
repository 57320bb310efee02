//! Programs that touch little of what they ask for, or leave holes, and are judged by their peak.

use fastrand::Rng;
use harness::{GIB, KIB, MIB, Meter, mix};
use std::hint::black_box;

type Blocks = Vec<Vec<u8>>;

pub fn dense(bytes: usize) -> Vec<u8> {
    black_box(vec![1; bytes])
}

pub fn checksum(blocks: &[Vec<u8>]) -> u64 {
    black_box(blocks).iter().map(|block| block.len() as u64 + u64::from(block[0])).fold(0, mix)
}

fn zeroed(bytes: usize) -> Vec<u8> {
    black_box(vec![0; bytes])
}

/// 256 zeroed blocks of 4 MiB, to each of which 100 tokens of 1 KiB are written in turn.
pub fn new_kv_cache() -> Blocks {
    let mut cache = Vec::from_iter((0..256).map(|_| zeroed(4 * MIB)));
    for token in 0..100 {
        cache.iter_mut().for_each(|block| block[token * KIB..][..KIB].fill(1));
    }
    cache
}

pub fn kv_cache(meter: &mut Meter) -> u64 {
    checksum(&meter.time(new_kv_cache))
}

/// Each tensor of the weights is converted from a temporary.
pub fn kv_cache_after_weights(meter: &mut Meter) -> u64 {
    let (weights, cache) = meter.time(|| {
        let staged = Vec::from_iter((0..64).map(|_| dense(4 * MIB)));
        let weights = staged.clone();
        drop(staged);
        (weights, new_kv_cache())
    });
    mix(checksum(&weights), checksum(&cache))
}

/// Each layer's cache is made just as that layer's temporary has been freed.
pub fn kv_cache_among_temporaries(meter: &mut Meter) -> u64 {
    let layer = |_| {
        drop(dense(40 * MIB));
        let mut block = zeroed(36 * MIB);
        block[..100 * KIB].fill(1);
        block
    };
    checksum(&meter.time(|| Vec::from_iter((0..32).map(layer))))
}

pub fn new_spare_vecs() -> Blocks {
    let roomy = |_| {
        let mut block = Vec::with_capacity(MIB);
        block.resize(3 * KIB, 1);
        block
    };
    (0..2000).map(roomy).collect()
}

pub fn spare_capacity(meter: &mut Meter) -> u64 {
    checksum(&meter.time(new_spare_vecs))
}

fn scattered(rng: &mut Rng, bytes: usize, writes: usize) -> Vec<u8> {
    let mut table = zeroed(bytes);
    (0..writes).for_each(|_| table[rng.usize(..bytes)] += 1);
    black_box(table)
}

pub fn sparse_table(meter: &mut Meter) -> u64 {
    checksum(&[meter.time(|| scattered(&mut Rng::with_seed(1), 2 * GIB, 4000))])
}

pub fn sparse_and_dense(meter: &mut Meter) -> u64 {
    let mut rng = Rng::with_seed(2);
    let turn = |_| {
        let (table_bytes, dense_bytes) = (rng.usize(64 * MIB..=256 * MIB), rng.usize(8 * MIB..=16 * MIB));
        let table = scattered(&mut rng, table_bytes, 500);
        let mut gradient = zeroed(dense_bytes);
        gradient.iter_mut().for_each(|byte| *byte += 1);
        checksum(&[table, gradient])
    };
    meter.time(|| (0..60).map(turn).fold(0, mix))
}

/// Every other block is freed, and the new ones are too long for the holes.
pub fn checkerboard(meter: &mut Meter) -> u64 {
    let blocks = meter.time(|| {
        let mut blocks = Vec::from_iter((0..4000).map(|_| dense(200 * KIB)));
        blocks.iter_mut().step_by(2).for_each(|block| *block = Vec::new());
        blocks.iter_mut().step_by(2).for_each(|block| *block = dense(280 * KIB));
        blocks
    });
    checksum(&blocks)
}

/// Buffers are replaced by ever longer ones, with small survivors between them.
pub fn longer_buffers(meter: &mut Meter) -> u64 {
    let mut blocks = vec![Vec::new(); 16];
    meter.time(|| {
        for turn in 0..160 {
            blocks[turn % 16] = dense(8 * MIB + turn * 200 * KIB);
            blocks.push(dense(150 * KIB));
        }
    });
    checksum(&blocks)
}

pub fn doubling_vecs(meter: &mut Meter) -> u64 {
    let mut blocks: Blocks = vec![Vec::new(); 100];
    meter.time(|| {
        for _ in 0..2600 {
            blocks.iter_mut().for_each(|block| block.extend_from_slice(&[1; KIB]));
        }
    });
    checksum(&blocks)
}
