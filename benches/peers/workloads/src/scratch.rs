//! Memory that is needed for a moment, over and over.

use crate::block::{Block, Sizes, side_by_side};
use crate::peak::{checksum, dense};
use fastrand::Rng;
use harness::{KIB, MIB, Meter, mix};
use std::time::Duration;

pub fn take_and_drop(meter: &mut Meter, threads: usize) -> u64 {
    let sizes = Sizes::new(128 * KIB..=MIB);
    let life = |_| (0..4_000_000 / threads as u64).map(|tag| Block::new(sizes.nth(tag), tag).free()).sum();
    meter.time(|| side_by_side(threads, life).into_iter().fold(0, mix))
}

pub fn rows(meter: &mut Meter) -> u64 {
    let sizes = Sizes::new(16 * KIB..=128 * KIB);
    let life = |seed| {
        let mut rng = Rng::with_seed(seed as u64);
        let batch = |_| {
            let rows = Vec::from_iter((0..256).map(|tag| Block::new(sizes.nth(rng.u64(..)), tag)));
            rows.into_iter().map(Block::free).sum::<u64>()
        };
        (0..1000).map(batch).fold(0, mix)
    };
    meter.time(|| side_by_side(8, life).into_iter().fold(0, mix))
}

/// Requests that write 48 MiB beside 128 MiB of weights, timed from the third on. The steady state is just
/// before the last.
pub fn service(meter: &mut Meter, gaps_in_seconds: &[u64]) -> u64 {
    let weights = [dense(128 * MIB)];
    let request = || checksum(&[24, 12, 8, 4].map(|mib| dense(mib * MIB)));
    let mut sum = mix(checksum(&weights), request());
    for (earlier, &gap) in gaps_in_seconds.iter().enumerate() {
        std::thread::sleep(Duration::from_secs(gap));
        meter.mark_steady_state();
        sum = mix(sum, if earlier == 0 { request() } else { meter.time(request) });
    }
    sum
}
