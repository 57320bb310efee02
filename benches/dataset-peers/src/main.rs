//! The dataset cache beside quick_cache and moka. Prints Markdown tables.
//!
//! `cargo run --release --manifest-path benches/dataset-peers/Cargo.toml [hits|rates|preload|scaling]...`

mod caches;

use std::hint::black_box;
use std::process::ExitCode;
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{array, env, thread};

use caches::{Cache, Moka, Ours, Quick, SAMPLE_BYTES};
use fastrand::Rng;
use tensorheap::TensorHeap;
use tensorheap::policy::dataset::DatasetOptions;

#[global_allocator]
static HEAP: TensorHeap = TensorHeap;

const CONTESTANTS: &str = "ours | ours, LRU | quick_cache | moka |\n|---|---|---|---|---|";

/// One `$measure::<C>(...)` for each contestant, in the order of `CONTESTANTS`.
macro_rules! each_cache {
    ($measure:ident($($argument:expr),*)) => {[
        $measure::<Ours<false>>($($argument),*),
        $measure::<Ours<true>>($($argument),*),
        $measure::<Quick>($($argument),*),
        $measure::<Moka>($($argument),*),
    ]};
}

fn main() -> ExitCode {
    let tables: [(&str, fn()); 4] =
        [("hits", hits), ("rates", rates), ("preload", preload), ("scaling", scaling)];
    let wanted: Vec<_> = env::args().skip(1).collect();
    if let Some(unknown) = wanted.iter().find(|name| tables.iter().all(|table| table.0 != *name)) {
        eprintln!("no table is named {unknown:?}: choose among {:?}", tables.map(|table| table.0));
        return ExitCode::FAILURE;
    }
    for (name, table) in tables {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            table();
            println!();
        }
    }
    ExitCode::SUCCESS
}

fn print_row(label: &str, figures: &[f64]) {
    let cells: String = figures.iter().map(|figure| format!(" {figure:.1} |")).collect();
    println!("| {label} |{cells}");
}

/// The median of each figure. A round measures them all, so that drift touches them alike.
fn medians<const N: usize>(rounds: usize, mut round: impl FnMut() -> [f64; N]) -> [f64; N] {
    let mut rounds: Vec<_> = (0..rounds).map(|_| round()).collect();
    array::from_fn(|column| {
        rounds.sort_by(|a, b| a[column].total_cmp(&b[column]));
        rounds[rounds.len() / 2][column]
    })
}

fn hits() {
    println!("| ns a hit | {CONTESTANTS}");
    for samples in [100, 10_000] {
        let timers = each_cache!(hit_timer(samples));
        for threads in [1, 2] {
            let times = medians(7, || timers.each_ref().map(|timer| timer(threads)));
            print_row(&format!("{samples} samples, {threads} thread(s)"), &times);
        }
    }
}

/// Fills a cache. The result times random hits on so many threads, in ns a hit on each.
fn hit_timer<C: Cache + 'static>(samples: usize) -> Box<dyn Fn(usize) -> f64> {
    const READS: usize = 500_000;
    // With room to spare, since sharded caches evict before they are full.
    let cache = C::with_room_for(4 * samples);
    (0..samples).for_each(|id| drop(cache.read(id)));
    Box::new(move |threads| {
        let (loads, start) = (caches::loads(), Barrier::new(threads));
        let read = |seed| {
            let mut rng = Rng::with_seed(seed);
            start.wait();
            let began = Instant::now();
            (0..READS).for_each(|_| drop(black_box(cache.read(rng.usize(..samples)))));
            began.elapsed()
        };
        let slowest = thread::scope(|scope| {
            let readers: Vec<_> = (0..threads as u64).map(|seed| scope.spawn(move || read(seed))).collect();
            readers.into_iter().map(|reader| reader.join().unwrap()).max().unwrap()
        });
        assert_eq!(caches::loads(), loads, "every read was to be a hit");
        slowest.as_secs_f64() * 1e9 / READS as f64
    })
}

fn rates() {
    const SAMPLES: usize = 10_000;
    const EPOCHS: usize = 10;
    let mut rng = Rng::with_seed(1);
    let mut epoch = || {
        let mut order: Vec<_> = (0..SAMPLES).collect();
        rng.shuffle(&mut order);
        order
    };
    let shuffled: Vec<_> = (0..EPOCHS).map(|_| epoch()).collect();
    // The n-th most popular id is drawn in proportion to 1 / n. Each epoch has new favourites.
    let skewed = shuffled.iter().map(|ranking| {
        (0..SAMPLES).map(|_| ranking[(SAMPLES as f64).powf(rng.f64()) as usize - 1]).collect()
    });
    let skewed: Vec<_> = skewed.collect();

    println!("| % of hits after the first epoch | {CONTESTANTS}");
    for (name, epochs, shares) in [("shuffled", &shuffled, &[25, 50, 75][..]), ("skewed", &skewed, &[5, 25])]
    {
        for (share, threads) in shares.iter().flat_map(|share| [(share, 1), (share, 2)]) {
            let rates = each_cache!(hit_rate(SAMPLES * share / 100, epochs, threads));
            print_row(&format!("{name}, room for {share}%, {threads} thread(s)"), &rates);
        }
    }
}

fn hit_rate<C: Cache>(room: usize, epochs: &[Vec<usize>], threads: usize) -> f64 {
    let cache = &C::with_room_for(room);
    let run = |epoch: &Vec<usize>| {
        thread::scope(|scope| {
            for part in epoch.chunks(epoch.len().div_ceil(threads)) {
                scope.spawn(move || part.iter().for_each(|&id| drop(cache.read(id))));
            }
        });
        epoch.len()
    };
    run(&epochs[0]);
    let loads = caches::loads();
    let reads: usize = epochs[1..].iter().map(run).sum();
    100.0 - 100.0 * (caches::loads() - loads) as f64 / reads as f64
}

fn preload() {
    const LOAD_TIME: Duration = Duration::from_millis(5);
    const WORKERS: usize = 50;
    println!("| 5 ms loads, 50 workers | ideal ms | preload ms | prefetch ms |\n|---|---|---|---|");
    for samples in [1_000, 10_000] {
        let cache = || {
            DatasetOptions::new().threads(WORKERS).build_fn(0..samples, |_| {
                thread::sleep(LOAD_TIME);
                Ok(caches::load())
            })
        };
        let [preload, prefetch] = medians(3, || {
            let (first, second) = (cache(), cache());
            [
                milliseconds(|| assert_eq!(first.preload().wait().done, samples)),
                milliseconds(|| assert_eq!(second.prefetch(0..samples).count(), samples)),
            ]
        });
        let ideal = LOAD_TIME.as_secs_f64() * 1e3 * (samples / WORKERS) as f64;
        print_row(&format!("{samples} samples"), &[ideal, preload, prefetch]);
    }
}

fn scaling() {
    println!("| for each id | preload ns | epoch in order ns | shuffled epoch ns | bytes beyond the data |");
    println!("|---|---|---|---|---|");
    let sizes = [100_000, 300_000, 1_000_000];
    let figures: [f64; 12] = medians(5, || sizes.map(costs_per_id).as_flattened().try_into().unwrap());
    for (samples, row) in sizes.iter().zip(figures.chunks(4)) {
        print_row(&format!("{samples} ids"), row);
    }
}

fn costs_per_id(samples: usize) -> [f64; 4] {
    let mut order: Vec<_> = (0..samples).collect();
    Rng::with_seed(1).shuffle(&mut order);
    // Or a small run would find warm the pages that a large one has to fault in.
    tensorheap::trim();
    let before = tensorheap::stats().live_bytes;
    let cache = DatasetOptions::new().threads(2).build_fn(0..samples, |_| Ok(caches::load()));
    let preload = milliseconds(|| assert_eq!(cache.preload().wait().done, samples));
    let bytes = tensorheap::stats().live_bytes - before - samples * SAMPLE_BYTES;
    let in_order = milliseconds(|| assert_eq!(cache.prefetch(0..samples).count(), samples));
    let shuffled = milliseconds(|| assert_eq!(cache.prefetch(order.iter().copied()).count(), samples));
    [preload * 1e6, in_order * 1e6, shuffled * 1e6, bytes as f64].map(|total| total / samples as f64)
}

fn milliseconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64() * 1e3
}
