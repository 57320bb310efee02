//! The time of an allocation and its free while memory keeps passing between streams.

use std::time::Instant;

use tensorheap::device::{Access, CachingAllocator, DeviceOptions, SimulatedDriver};

const STREAMS: usize = 4;
const ROUNDS: usize = 9;
const WARM_UP_ROUNDS: usize = 4;
const PAIRS_PER_ROUND: usize = 5_000;

/// Nanoseconds, memory calls and event calls for each pair, and the percentage of the reserved memory that is used.
type Figures = [f64; 4];

/// Fills `live` slots, and returns what runs a round. It replaces random blocks with others of up to `most_mib` on
/// random streams, and has a second stream read a tenth of them.
fn prepare(live: usize, most_mib: usize, streams: usize, plain_segments: bool) -> impl FnMut() -> Figures {
    let driver = SimulatedDriver::new();
    let allocator =
        CachingAllocator::with_options(driver.clone(), DeviceOptions::new().plain_segments(plain_segments));
    let streams: Vec<_> = (0..streams as u64).map(|stream| allocator.add_stream(stream)).collect();
    let mut slots: Vec<_> = std::iter::repeat_with(|| None).take(live).collect();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut replace = move |slot: Option<usize>| {
        let slot = &mut slots[slot.unwrap_or_else(|| rng.usize(..live))];
        *slot = None;
        let (home, least) = (rng.usize(..STREAMS), (most_mib << 20) >> rng.usize(1..=12));
        let block = streams[home % streams.len()].allocate(rng.usize(least..2 * least)).expect("it fits");
        if rng.usize(..10) == 0 {
            let reader = &streams[(home + rng.usize(1..STREAMS)) % streams.len()];
            block.record_use(reader, Access::Read).expect("the driver never fails");
        }
        *slot = Some(block);
        driver.tick(1);
    };
    (0..live).for_each(|slot| replace(Some(slot)));
    move || {
        let (before, start) = (allocator.stats(), Instant::now());
        (0..PAIRS_PER_ROUND).for_each(|_| replace(None));
        let (nanos, after) = (start.elapsed().as_nanos() as u64, allocator.stats());
        let totals =
            [nanos, after.driver_calls - before.driver_calls, after.event_calls - before.event_calls];
        let [nanos, calls, events] = totals.map(|total| total as f64 / PAIRS_PER_ROUND as f64);
        [nanos, calls, events, 100.0 * after.peak_requested_bytes as f64 / after.peak_reserved_bytes as f64]
    }
}

pub fn print_times() {
    println!(
        "\nNanoseconds for an allocation and its free on one stream and on {STREAMS}, and the latter's calls\n"
    );
    println!("| live blocks | one stream | {STREAMS} streams | ratio | memory calls | event calls | used |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (kind, plain_segments) in [("pages", false), ("plain segments", true)] {
        for (live, most_mib) in [(1_000, 4), (10_000, 4), (100_000, 4), (1_000, 64)] {
            let mut runs = [1, STREAMS].map(|streams| prepare(live, most_mib, streams, plain_segments));
            let rounds = (0..WARM_UP_ROUNDS + ROUNDS).map(|_| runs.each_mut().map(|run| run()));
            let rounds = &rounds.collect::<Vec<_>>()[WARM_UP_ROUNDS..];
            let [one, several] = [0, 1].map(|run| {
                let mut times: Vec<_> = rounds.iter().map(|round| round[run][0]).collect();
                times.sort_by(f64::total_cmp);
                times[ROUNDS / 2]
            });
            let mean =
                |figure: usize| rounds.iter().map(|round| round[1][figure]).sum::<f64>() / ROUNDS as f64;
            let (ratio, calls, events, used) = (several / one, mean(1), mean(2), rounds[ROUNDS - 1][1][3]);
            println!(
                "| {live} of up to {most_mib} MiB, {kind} | {one:.0} | {several:.0} | {ratio:.1} | {calls:.3} | {events:.2} | {used:.1}% |"
            );
        }
    }
}
