//! Trains a deep residual network twice, without a limit and under a memory budget, and compares the runs.
//!
//! `cargo run --release --example train -- [--budget 30%] [--steps 60] [TEXT_FILE]...`

mod counting;
mod model;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;
use std::{fs, io};

use clap::Parser;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use model::{BLOCKS, CONTEXT, Model};
use tensorheap::allocator_api2::alloc::Global;
use tensorheap::arena::Budget;
use tensorheap::policy::{Manager, ManagerStats, PoolOptions};

#[global_allocator]
static HEAP: counting::CountingHeap = counting::CountingHeap;

const MICRO_BATCHES: usize = 2;
const MICRO_BATCH_ROWS: usize = 1024;
/// What the process may allocate beside the tensors: ndarray's scratch, and the recipes and their names.
const ALLOWANCE_BYTES: usize = 256 << 10;

/// Trains a deep residual network to predict the next byte of a text, without and with a memory budget.
#[derive(Parser)]
struct Arguments {
    /// Text to learn from [default: this project's docs]
    files: Vec<PathBuf>,
    /// A share of the unlimited run's peak, such as 30%, or a size, such as 12MiB
    #[arg(long, default_value = "30%", value_parser = parse_budget)]
    budget: Limit,
    /// Weight updates in each run
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
}

#[derive(Clone, Copy)]
enum Limit {
    Share(f64),
    Bytes(f64),
}

struct Report {
    losses: Vec<f32>,
    weights: Vec<u32>,
    seconds: f64,
    stats: ManagerStats,
    counted_peak_bytes: usize,
}

/// One run, with weights, gradients and activations all under `limit_bytes`.
fn train(label: &'static str, text: &[u8], steps: u32, limit_bytes: usize) -> tensorheap::Result<Report> {
    let style = ProgressStyle::with_template("{prefix:9} {bar:30} {pos}/{len} {msg}").expect("it is valid");
    let bar = ProgressBar::new(steps.into()).with_style(style).with_prefix(label);
    let (mut losses, start) = (Vec::with_capacity(steps as usize), Instant::now());
    let manager = Manager::new_in(Budget::new(limit_bytes), PoolOptions::new(), Global);

    let (model, counted_peak_bytes) = counting::peak_of(|| -> tensorheap::Result<Model> {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut model = Model::new(&manager, &mut rng)?;
        for step in 1..=steps {
            let mut loss = 0.0;
            for _ in 0..MICRO_BATCHES {
                let mut batch = manager.pool().get::<u8>(&[MICRO_BATCH_ROWS, CONTEXT + 1])?;
                for row in batch.as_mut_slice()?.chunks_mut(CONTEXT + 1) {
                    row.copy_from_slice(&text[rng.usize(..text.len() - CONTEXT)..][..=CONTEXT]);
                }
                loss += model.accumulate(&batch)? / MICRO_BATCHES as f32;
            }
            model.update(2.0 * (steps + 1 - step) as f32 / steps as f32)?;
            losses.push(loss);
            bar.set_message(format!("loss {loss:.3}"));
            bar.inc(1);
            if bar.is_hidden() && step % 10 == 0 {
                eprintln!("{label:9} step {step}/{steps}, loss {loss:.3}");
            }
        }
        Ok(model)
    });
    let seconds = start.elapsed().as_secs_f64();
    bar.abandon();
    Ok(Report { losses, weights: model?.weight_bits(), seconds, stats: manager.stats(), counted_peak_bytes })
}

fn compare(arguments: &Arguments) -> Result<(), Box<dyn Error>> {
    let text = read_text(&arguments.files)?;
    println!("{BLOCKS} residual blocks learn to predict the next byte of {} of text", size(text.len()));
    let free = train("unlimited", &text, arguments.steps, usize::MAX)?;
    let limit_bytes = match arguments.budget {
        Limit::Share(share) => (share * free.stats.peak_bytes as f64) as usize,
        Limit::Bytes(bytes) => bytes as usize,
    };
    let tight = train("budgeted", &text, arguments.steps, limit_bytes)
        .map_err(|error| format!("a budget of {} is too small for this model: {error}", size(limit_bytes)))?;

    let row = |name: &str, cell: fn(&Report) -> String| {
        println!("{name:28}{:>16}{:>16}", cell(&free), cell(&tight))
    };
    println!("\n{:28}{:>16}{:>16}", "", "unlimited", size(limit_bytes));
    row("loss", |run| format!("{:.3} -> {:.3}", run.losses[0], run.losses[run.losses.len() - 1]));
    row("peak, by the manager", |run| size(run.stats.peak_bytes));
    row("peak, counted independently", |run| size(run.counted_peak_bytes));
    row("activations recomputed", |run| run.stats.checkpoints.recomputations.to_string());
    row("pool hits", |run| format!("{:.0}%", 100.0 * run.stats.pool.hit_ratio()));
    row("time", |run| format!("{:.1} s", run.seconds));

    if free.weights != tight.weights {
        return Err("the two runs ended with different weights".into());
    }
    if tight.counted_peak_bytes > limit_bytes.saturating_add(ALLOWANCE_BYTES) {
        return Err("the counted peak is above the budget and its allowance".into());
    }
    println!(
        "\nBit-identical weights, with {:.0}% of the memory in {:.2} x the time.\n\
         The peak is within the budget, allowing {} for ndarray's scratch and for bookkeeping.",
        100.0 * tight.stats.peak_bytes as f64 / free.stats.peak_bytes as f64,
        tight.seconds / free.seconds,
        size(ALLOWANCE_BYTES),
    );
    Ok(())
}

fn read_text(files: &[PathBuf]) -> Result<Vec<u8>, Box<dyn Error>> {
    let mut files = files.to_vec();
    if files.is_empty() {
        let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
        let entries = fs::read_dir(&docs).map_err(|error| format!("{}: {error}", docs.display()))?;
        files = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
        files.retain(|file| file.extension().is_some_and(|extension| extension == "md"));
        files.sort();
    }
    let mut text = Vec::new();
    for file in files {
        text.extend(fs::read(&file).map_err(|error| format!("{}: {error}", file.display()))?);
    }
    if text.len() <= CONTEXT {
        return Err(format!("the text has {} bytes, and needs more than {CONTEXT}", text.len()).into());
    }
    Ok(text)
}

fn parse_budget(text: &str) -> Result<Limit, &'static str> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = text[..text.len() - unit.len()].parse::<f64>();
    match (number, unit.trim().to_ascii_lowercase().as_str()) {
        (Ok(number), "%") => Ok(Limit::Share(number / 100.0)),
        (Ok(number), "" | "b") if number.fract() == 0.0 => Ok(Limit::Bytes(number)),
        (Ok(number), "kb") => Ok(Limit::Bytes(number * 1e3)),
        (Ok(number), "mb") => Ok(Limit::Bytes(number * 1e6)),
        (Ok(number), "gb") => Ok(Limit::Bytes(number * 1e9)),
        (Ok(number), "k" | "kib") => Ok(Limit::Bytes(number * 1024.0)),
        (Ok(number), "m" | "mib") => Ok(Limit::Bytes(number * 1024f64.powi(2))),
        (Ok(number), "g" | "gib") => Ok(Limit::Bytes(number * 1024f64.powi(3))),
        _ => Err("expected a share such as 30%, or a size such as 12MiB"),
    }
}

fn size(bytes: usize) -> String {
    HumanBytes(bytes as u64).to_string()
}

fn main() -> ExitCode {
    let Err(error) = compare(&Arguments::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}
