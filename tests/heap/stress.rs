//! Many threads at once. `.ci/heavy/sanitizers` runs these under ThreadSanitizer, so they synchronise only
//! by atomics and by joining.

use std::thread;
use std::time::Duration;

use fastrand::Rng;

use crate::shelf::{Shelf, mixed_size};
use crate::{KIB, MIB};

fn on_threads(count: u64, work: fn(&mut Rng)) {
    let threads: Vec<_> =
        (0..count).map(|seed| thread::spawn(move || work(&mut Rng::with_seed(seed)))).collect();
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

#[test]
fn more_threads_than_shards_swap_small_blocks() {
    static SHELF: Shelf = Shelf::new();
    on_threads(20, |rng| SHELF.churn(rng, 5000, |rng| rng.usize(1..=KIB)));
    SHELF.clear();
}

#[test]
fn threads_swap_blocks_of_every_tier() {
    static SHELF: Shelf = Shelf::new();
    on_threads(4, |rng| SHELF.churn(rng, 4000, mixed_size));
    SHELF.clear();
}

#[test]
fn threads_come_and_go_while_their_blocks_live_on() {
    static SHELF: Shelf = Shelf::new();
    on_threads(4, |rng| {
        for _ in 0..100 {
            let mut rng = rng.fork();
            thread::spawn(move || SHELF.churn(&mut rng, 50, |rng| rng.usize(1..=4 * KIB))).join().unwrap();
        }
    });
    SHELF.clear();
}

#[test]
fn pages_are_purged_moved_and_reconfigured_under_running_threads() {
    static SHELF: Shelf = Shelf::new();
    let original = tensorheap::settings();
    on_threads(4, |rng| {
        for _ in 0..30 {
            SHELF.churn(rng, 2, |rng| rng.usize(2 * MIB..10 * MIB));
            SHELF.churn(rng, 100, mixed_size);
            let mut settings = tensorheap::settings();
            match rng.u8(..8) {
                0 => tensorheap::trim(),
                1 => settings.cache_cap_bytes = rng.bool().then_some(32 * MIB),
                2 => settings.huge_pages = rng.u8(..4) > 0,
                3 => settings.background_thread = rng.u8(..4) > 0,
                4 => SHELF.clear(),
                _ => settings.delay = Duration::from_millis(rng.u64(..20)),
            }
            tensorheap::configure(settings);
            let stats = tensorheap::stats();
            assert!(stats.live_bytes + stats.cached_bytes <= stats.mapped_bytes, "{stats:?}");
        }
    });
    SHELF.clear();
    tensorheap::configure(original);
}
