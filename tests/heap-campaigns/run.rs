//! The soak's workload and its verdict.

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::process::{in_forked_child, mapping_count, resident, status};
use crate::shelf::{Shelf, mixed_size};

const MIB: usize = 1 << 20;

/// The time is cut into this many parts. The first half's figures are the level for the second's.
const PARTS: u32 = 10;

/// Rounds before the time starts. Addresses and mappings take about this many to reach their level.
const WARM_UP: usize = 1000;

/// A part has this many rounds even on a machine that stalls.
const LEAST_ROUNDS: usize = 10;

/// What is watched, and by how much it may exceed 1.1 times its level.
const FIGURES: [(&str, usize); 3] = [("resident MiB", 16), ("address MiB", 64), ("mappings", 64)];

/// The rounds hold up to about 200 MiB at once, so a level above this is a fault too.
const MOST_RESIDENT_MIB: usize = 280;

/// Blocks that live for a round or less, and blocks that live for hundreds.
static PASSING: Shelf = Shelf::new();
static LASTING: Shelf = Shelf::new();

pub fn soak(time: Duration) -> ExitCode {
    let mut rng = Rng::with_seed(1);
    (0..WARM_UP).for_each(|_| _ = round(&mut rng));
    println!("part  rounds{}", FIGURES.map(|(name, _)| format!("{name:>14}")).concat());
    let mut medians = Vec::new();
    for part in 1..=PARTS {
        let (start, mut samples) = (Instant::now(), Vec::new());
        while start.elapsed() < time / PARTS || samples.len() < LEAST_ROUNDS {
            samples.push(round(&mut rng));
        }
        let median: [usize; 3] = std::array::from_fn(|figure| {
            samples.sort_by_key(|sample| sample[figure]);
            samples[samples.len() / 2][figure]
        });
        println!("{part:4}{:8}{}", samples.len(), median.map(|figure| format!("{figure:14}")).concat());
        medians.push(median);
    }

    let (early, late) = medians.split_at(medians.len() / 2);
    let mut verdict = ExitCode::SUCCESS;
    for (index, (name, margin)) in FIGURES.into_iter().enumerate() {
        let [level, later] = [early, late].map(|half| half.iter().map(|part| part[index]).max().unwrap_or(0));
        if later > level + level / 10 + margin {
            eprintln!("{name} did not level off: {level} in the first half, {later} in the second");
            verdict = ExitCode::FAILURE;
        }
    }
    if medians.iter().any(|&[resident, ..]| resident > MOST_RESIDENT_MIB) {
        eprintln!("free pages have piled up");
        verdict = ExitCode::FAILURE;
    }
    verdict
}

/// New threads work while this one now and then forks. Returns the [`FIGURES`].
fn round(rng: &mut Rng) -> [usize; 3] {
    let workers = [(); 4].map(|()| {
        let mut rng = rng.fork();
        thread::spawn(move || {
            LASTING.churn(&mut rng, 2, |rng| rng.usize(1..16 << 10));
            PASSING.churn(&mut rng, 2, |rng| rng.usize(MIB..16 * MIB));
            PASSING.churn(&mut rng, 2000, |rng| rng.usize(1..2048));
            PASSING.churn(&mut rng, 500, mixed_size);
        })
    });
    if rng.u8(..4) == 0 {
        in_forked_child(|| {
            PASSING.churn(rng, 200, mixed_size);
            LASTING.clear();
        });
    }
    workers.into_iter().for_each(|worker| worker.join().expect("a worker failed"));
    let figures = [resident() / MIB, status("VmSize:") / MIB, mapping_count()];
    // Seldom, because it would hide whatever builds up in between. It does not reach the `malloc` library.
    if rng.u16(..500) == 0 {
        tensorheap::trim();
    }
    figures
}
