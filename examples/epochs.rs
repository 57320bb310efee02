//! Runs shuffled epochs over a folder of `.npy` and safetensors files, through a dataset cache.
//!
//! `cargo run --release --features files --example epochs -- [FOLDER] [--cache-mib N] [--epochs N]`

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tensorheap::policy::dataset::{DatasetCache, DatasetOptions, PreloadState};
use tensorheap::tensor::files::{self, Safetensors};
use tensorheap::tensor::{AnyTensor, Tensor};
use tensorheap::{Error, Result, TensorHeap};

#[global_allocator]
static HEAP: TensorHeap = TensorHeap;

/// Runs shuffled epochs over a folder of .npy and safetensors files, through a dataset cache.
#[derive(Parser)]
struct Arguments {
    /// Each file in it or below it is one sample [default: a small temporary one, with one corrupt file]
    folder: Option<PathBuf>,
    /// The cache's limit in MiB [default: half the size of the files, at most 1024]
    #[arg(long)]
    cache_mib: Option<u32>,
    /// How many times to read every sample
    #[arg(long, default_value_t = 3)]
    epochs: u32,
    /// How many threads load
    #[arg(long, default_value_t = 8)]
    threads: usize,
    /// A folder to log timings to
    #[cfg(feature = "tensorboard")]
    #[arg(long)]
    tensorboard: Option<PathBuf>,
}

type Cache = DatasetCache<PathBuf, Vec<AnyTensor>>;

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: Arguments) -> Result<()> {
    let made;
    let folder = match &arguments.folder {
        Some(folder) => folder,
        None => {
            made = make_folder()?;
            made.path()
        }
    };
    let mut paths = find_samples(folder)?;
    if paths.is_empty() {
        return Err(Error::other(format!("{}: no .npy or .safetensors files", folder.display())));
    }
    paths.sort();
    let size: u64 = paths.iter().filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum();
    let limit = arguments.cache_mib.map_or((size / 2).min(1 << 30), |mib| u64::from(mib) << 20);
    println!("{} files of {} in all, with a cache of {}", paths.len(), HumanBytes(size), HumanBytes(limit));

    let options =
        DatasetOptions::new().max_bytes(limit.try_into().unwrap_or(usize::MAX)).threads(arguments.threads);
    #[cfg(feature = "tensorboard")]
    let board = arguments.tensorboard.map(tensorheap::policy::dataset::TensorBoard::create).transpose()?;
    #[cfg(feature = "tensorboard")]
    let options = board.iter().cloned().fold(options, DatasetOptions::observer);
    let cache = options.build_fn(paths, |path| load(path));

    let mut unreadable = BTreeSet::new();
    preload(&cache)?;
    for number in 1..=arguments.epochs {
        epoch(&cache, number, &mut unreadable)?;
    }
    let stats = cache.stats();
    println!(
        "{} loads of {:.1?} on average; the cache held at most {}",
        stats.loads,
        stats.mean_load_time(),
        HumanBytes(stats.peak_bytes as u64)
    );
    #[cfg(feature = "tensorboard")]
    board.map(|board| board.flush()).transpose()?;
    Ok(())
}

/// One sample: all the tensors of one file.
fn load(path: &Path) -> Result<Vec<AnyTensor>> {
    if has_extension(path, "npy") {
        return Ok(vec![files::read_npy(path)?]);
    }
    let file = Safetensors::open(path)?;
    file.names().map(|name| file.get(name)).collect()
}

/// Waits only to show the bar: a real program would start its first epoch at once.
fn preload(cache: &Cache) -> Result<()> {
    let (preload, bar) = (cache.preload(), progress_bar("preload", cache));
    while preload.wait_timeout(Duration::from_millis(50)).is_none() {
        bar.set_position(preload.progress().done as u64);
    }
    bar.finish_and_clear();
    if let PreloadState::Failed(error) = preload.progress().state {
        return Err(error);
    }
    println!("preloaded {} samples", cache.stats().samples);
    Ok(())
}

/// Reads every sample, and names each file the first time that it is found `unreadable`.
fn epoch(cache: &Cache, number: u32, unreadable: &mut BTreeSet<PathBuf>) -> Result<()> {
    let mut order: Vec<_> = cache.ids().collect();
    fastrand::Rng::with_seed(number.into()).shuffle(&mut order);

    let bar = progress_bar(&format!("epoch {number}"), cache);
    let (began, hits_before) = (Instant::now(), cache.stats().hits);
    let (mut served, mut values) = (0, 0);
    for (path, sample) in bar.wrap_iter(cache.prefetch(order)) {
        match sample {
            Ok(tensors) => {
                // A training step goes here.
                served += 1;
                values += tensors.iter().map(|tensor| tensor.len()).sum::<usize>();
            }
            Err(error) if unreadable.insert(path) => bar.suspend(|| eprintln!("skipped: {error}")),
            Err(_) => {}
        }
    }
    bar.finish_and_clear();
    if served == 0 {
        return Err(Error::other("no file could be read"));
    }
    let cached = 100.0 * (cache.stats().hits - hits_before) as f64 / f64::from(served);
    println!(
        "epoch {number}: {served} samples, {values} values, {cached:.0}% from the cache, {:.1?}",
        began.elapsed()
    );
    Ok(())
}

fn progress_bar(label: &str, cache: &Cache) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} {eta}").expect("a valid template");
    ProgressBar::new(cache.source_len() as u64).with_style(style).with_prefix(label.to_owned())
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// Follows no link to a folder, since that could loop.
fn find_samples(folder: &Path) -> Result<Vec<PathBuf>> {
    let named = |error| Error::other(format!("{}: {error}", folder.display()));
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).map_err(named)? {
        let entry = entry.map_err(named)?;
        let path = entry.path();
        if entry.file_type().map_err(named)?.is_dir() {
            paths.extend(find_samples(&path)?);
        } else if has_extension(&path, "npy") || has_extension(&path, "safetensors") {
            paths.push(path);
        }
    }
    Ok(paths)
}

/// Noise images, half of them with a label, and a file whose download was cut short.
fn make_folder() -> Result<tempfile::TempDir> {
    let (folder, mut rng) = (tempfile::tempdir()?, fastrand::Rng::with_seed(0));
    for index in 0..400 {
        let image = Tensor::try_from_fn(&[3, 32, 32], |_| rng.f32())?;
        let path = folder.path().join(format!("{index:03}"));
        if index % 2 == 0 {
            files::save_npy(path.with_extension("npy"), &image)?;
        } else {
            let label = Tensor::try_full(&[], rng.i64(0..10))?;
            let tensors: [(_, &AnyTensor); 2] = [("image", &image), ("label", &label)];
            files::save_safetensors(path.with_extension("safetensors"), tensors, &[])?;
        }
    }
    let whole = fs::read(folder.path().join("000.npy"))?;
    fs::write(folder.path().join("corrupt.npy"), &whole[..whole.len() / 2])?;
    Ok(folder)
}
