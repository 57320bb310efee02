//! Small blocks on one thread: the fast path and its refills.

use crate::block::{Block, Sizes};
use fastrand::Rng;
use harness::Meter;

const BATCH: usize = 1000;

pub fn at_once(meter: &mut Meter) -> u64 {
    let sizes = Sizes::small();
    meter.time(|| (0..40_000_000).map(|tag| Block::new(sizes.nth(tag), tag).free()).sum())
}

/// The order in which a batch is freed.
#[derive(Clone, Copy)]
pub enum Order {
    Lifo,
    Fifo,
    Random,
}

pub fn batches(meter: &mut Meter, order: Order) -> u64 {
    let sizes = Sizes::small();
    let mut indices: Vec<u16> = (0..BATCH as u16).collect();
    match order {
        Order::Lifo => indices.reverse(),
        Order::Fifo => {}
        Order::Random => Rng::with_seed(2).shuffle(&mut indices),
    }
    let mut batch: Vec<Option<Block>> = (0..BATCH).map(|_| None).collect();
    meter.time(|| {
        let mut checksum = 0;
        for first_tag in (0..20_000_000).step_by(BATCH) {
            for (slot, tag) in batch.iter_mut().zip(first_tag..) {
                *slot = Some(Block::new(sizes.nth(tag), tag));
            }
            for &index in &indices {
                checksum += batch[usize::from(index)].take().map_or(0, Block::free);
            }
        }
        checksum
    })
}
