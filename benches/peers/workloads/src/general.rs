//! What programs do besides tensors: threads, collections, text, alignment.

use crate::block::{Block, Sizes, log_uniform, side_by_side};
use fastrand::Rng;
use harness::{KIB, Meter, mix};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::mpsc;
use std::{mem, thread};

/// Replaces `count` blocks, chosen at random, with new ones.
fn churn(blocks: &mut [Block], rng: &mut Rng, count: u64, new: impl Fn(&mut Rng, u64) -> Block) -> u64 {
    (0..count)
        .map(|tag| {
            let index = rng.usize(..blocks.len());
            mem::replace(&mut blocks[index], new(rng, tag)).free()
        })
        .sum()
}

/// Larson and Krishnan's server: each thread churns blocks that it inherited, then hands them on.
pub fn larson(meter: &mut Meter) -> u64 {
    let new = |rng: &mut Rng, tag| Block::new(rng.usize(8..=1000), tag);
    let lane = |seed| {
        let mut rng = Rng::with_seed(seed);
        let mut blocks: Vec<Block> = (0..5000).map(|tag| new(&mut rng, tag)).collect();
        let generation = |_| thread::scope(|s| s.spawn(|| churn(&mut blocks, &mut rng, 100_000, new)).join());
        (0..40).map(generation).map(Result::unwrap).sum::<u64>()
    };
    meter.time(|| side_by_side(4, |number| lane(number as u64 + 1)).into_iter().fold(0, mix))
}

pub fn cross_thread(meter: &mut Meter) -> u64 {
    const BATCH: u64 = 1000;
    let sizes = Sizes::small();
    let (sender, receiver) = mpsc::sync_channel::<Vec<Block>>(16);
    meter.time(|| {
        let consumer = thread::spawn(|| receiver.into_iter().flatten().map(Block::free).sum());
        for batch in 0..6000 {
            let tags = batch * BATCH..(batch + 1) * BATCH;
            sender.send(tags.map(|tag| Block::new(sizes.nth(tag), tag)).collect()).unwrap();
        }
        drop(sender);
        consumer.join().unwrap()
    })
}

const TEXT: &str = "pages stay warm and move to where they are needed";

fn word(rng: &mut Rng) -> &'static str {
    &TEXT[rng.usize(..16)..][..rng.usize(1..=32)]
}

pub fn strings(meter: &mut Meter) -> u64 {
    let lengths = Sizes::new(16..=4 * KIB);
    let mut rng = Rng::with_seed(3);
    let mut kept = vec![String::new(); 1000];
    meter.time(|| {
        (0..300_000).fold(0, |checksum, index| {
            let mut text = String::new();
            while text.len() < lengths.nth(index) {
                text.push_str(word(&mut rng));
            }
            let old = mem::replace(&mut kept[rng.usize(..1000)], text);
            mix(checksum, old.len() as u64 + u64::from(old.bytes().last().unwrap_or(0)))
        })
    })
}

fn json_document(bytes: usize) -> Vec<u8> {
    let rng = &mut Rng::with_seed(4);
    let mut document = Vec::with_capacity(bytes + 4 * KIB);
    while document.len() < bytes {
        document.push(if document.is_empty() { b'[' } else { b',' });
        let record = json!({
            "id": rng.u32(..),
            "name": word(rng),
            "text": word(rng).repeat(rng.usize(1..8)),
            "tags": (0..rng.usize(..6)).map(|_| word(rng)).collect::<Vec<_>>(),
            "counts": (0..rng.usize(..12)).map(|_| rng.u16(..)).collect::<Vec<_>>(),
            "owner": { "name": word(rng), "active": rng.bool() },
        });
        serde_json::to_writer(&mut document, &record).unwrap();
    }
    document.push(b']');
    document
}

pub fn json(meter: &mut Meter) -> u64 {
    let document = json_document(20_000_000);
    meter.time(|| {
        (0..2).fold(0, |checksum, _| {
            let value: Value = serde_json::from_slice(&document).unwrap();
            let printed = serde_json::to_vec(&value).unwrap();
            assert!(printed == document);
            mix(checksum, printed.len() as u64)
        })
    })
}

pub fn btree(meter: &mut Meter) -> u64 {
    let sizes = Sizes::new(16..=256);
    let mut rng = Rng::with_seed(5);
    meter.time(|| {
        let mut map = BTreeMap::new();
        (0..1_000_000).fold(0, |checksum, tag| {
            let key = rng.u32(..200_000);
            let old =
                if rng.bool() { map.insert(key, Block::new(sizes.nth(tag), tag)) } else { map.remove(&key) };
            mix(checksum, old.map_or(0, Block::free))
        })
    })
}

/// Requests that build and drop a few dozen blocks, and replace an entry of a table of sessions.
pub fn server(meter: &mut Meter) -> u64 {
    let (small, buffers) = (Sizes::small(), Sizes::new(KIB..=64 * KIB));
    let worker = |seed| {
        let mut rng = Rng::with_seed(seed as u64);
        let mut sessions: Vec<Vec<Block>> = (0..20_000).map(|_| Vec::new()).collect();
        let request = |tag| {
            let buffer = Block::new(buffers.nth(rng.u64(..)), tag);
            let mut parts = Vec::new();
            (0..rng.u8(8..64)).for_each(|_| parts.push(Block::new(small.nth(rng.u64(..)), tag)));
            let session = parts.split_off(parts.len() - rng.usize(1..8));
            let old = mem::replace(&mut sessions[rng.usize(..20_000)], session);
            old.into_iter().chain(parts).chain([buffer]).map(Block::free).sum::<u64>()
        };
        (0..100_000).map(request).fold(0, mix)
    };
    meter.time(|| side_by_side(4, worker).into_iter().fold(0, mix))
}

pub fn short_threads(meter: &mut Meter) -> u64 {
    const AT_ONCE: usize = 4;
    let life = |seed| {
        let mut rng = Rng::with_seed(seed);
        let mut blocks: Vec<Block> =
            (0..100).map(|_| Block::new(log_uniform(&mut rng, 16..=KIB), seed)).collect();
        blocks.pop()
    };
    meter.time(|| {
        let mut survivors = Vec::new();
        for first in (0..10_000).step_by(AT_ONCE) {
            let threads: [_; AT_ONCE] =
                std::array::from_fn(|index| thread::spawn(move || life(first + index as u64)));
            survivors.extend(threads.into_iter().filter_map(|thread| thread.join().unwrap()));
        }
        survivors.into_iter().map(Block::free).fold(0, mix)
    })
}

pub fn aligned(meter: &mut Meter, align: usize, sizes: RangeInclusive<usize>) -> u64 {
    let sizes = Sizes::new(sizes);
    let mut rng = Rng::with_seed(6);
    let new = |_: &mut Rng, tag| Block::aligned(sizes.nth(tag), align, tag);
    meter.time(|| {
        let mut blocks: Vec<Block> = (0..2000).map(|tag| new(&mut rng, tag)).collect();
        churn(&mut blocks, &mut rng, 4_000_000, new)
    })
}
