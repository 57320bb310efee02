//! The first writing of memory that is new to the process.

use crate::block::side_by_side;
use fastrand::Rng;
use harness::{KIB, MIB, Meter, mix};
use std::hint::black_box;
use std::mem::MaybeUninit;
use std::time::Duration;

const TOTAL: usize = 512 * MIB;

type Blank = Box<[MaybeUninit<u8>]>;

fn fill(bytes: &mut [MaybeUninit<u8>], value: u8) -> u64 {
    bytes.fill(MaybeUninit::new(black_box(value)));
    black_box(bytes).len() as u64
}

/// Blocks of 1 to 16 MiB, made as they are asked for, that come to `total`.
fn blanks(total: usize, seed: usize) -> impl Iterator<Item = Blank> {
    let (mut rng, mut left) = (Rng::with_seed(seed as u64), total);
    std::iter::from_fn(move || {
        let bytes = rng.usize(MIB..=16 * MIB).min(left);
        left -= bytes;
        (bytes > 0).then(|| black_box(Box::new_uninit_slice(bytes)))
    })
}

pub fn one_block(meter: &mut Meter, threads: usize) -> u64 {
    let block = meter.time(|| {
        let mut block: Blank = Box::new_uninit_slice(TOTAL);
        std::thread::scope(|scope| {
            block.chunks_mut(TOTAL / threads).for_each(|part| _ = scope.spawn(|| fill(part, 1)));
        });
        block
    });
    block.len() as u64
}

pub fn as_made(meter: &mut Meter, threads: usize, value: u8) -> u64 {
    let filled = |mut block: Blank| (fill(&mut block, value), block);
    let blocks = meter
        .time(|| side_by_side(threads, |seed| Vec::from_iter(blanks(TOTAL / threads, seed).map(filled))));
    blocks.iter().flatten().map(|block| block.0).fold(0, mix)
}

/// `between` is not timed.
pub fn made_first(meter: &mut Meter, between: fn(&mut [Blank])) -> u64 {
    let mut blocks = meter.time(|| Vec::from_iter(blanks(TOTAL, 0)));
    between(&mut blocks);
    meter.time(|| blocks.iter_mut().map(|block| fill(block, 1)).fold(0, mix))
}

pub fn shuffle(blocks: &mut [Blank]) {
    Rng::with_seed(1).shuffle(blocks);
}

pub fn wait(_: &mut [Blank]) {
    std::thread::sleep(Duration::from_secs(1));
}

/// Rows of 4 MiB that grow side by side. It starts just like a KV cache.
pub fn by_columns(meter: &mut Meter) -> u64 {
    const ROW: usize = 4 * MIB;
    const COLUMN: usize = 16 * KIB;
    let block = meter.time(|| {
        let mut block: Blank = Box::new_uninit_slice(TOTAL);
        for start in (0..ROW).step_by(COLUMN) {
            block.chunks_mut(ROW).for_each(|row| _ = fill(&mut row[start..][..COLUMN], 1));
        }
        block
    });
    block.len() as u64
}
