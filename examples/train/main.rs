//! Trains a deep residual network twice, without a limit and under a memory budget, and compares the runs.
//!
//! `cargo run --release --example train -- [--budget 30%] [TEXT_FILE]...`
//!
//! To copy it, start with `train` below and with `model.rs`.

mod arguments;
mod counting;
mod model;

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use arguments::Arguments;
use clap::Parser;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use model::{BLOCKS, CONTEXT, Model};
use tensorheap::allocator_api2::alloc::Global;
use tensorheap::policy::{Manager, ManagerStats};

#[global_allocator]
static HEAP: counting::CountingHeap = counting::CountingHeap;

const MICRO_BATCHES: usize = 2;
/// Set aside for what is no tensor: up to 320 KiB of ndarray's scratch, and the recipes and their names.
const ALLOWANCE_BYTES: usize = 640 << 10;

/// Trains with weights, gradients and activations all under the manager's limit.
fn train(
    manager: &Manager<Global>,
    text: &[u8],
    &Arguments { steps, batch_size, .. }: &Arguments,
    mut on_step: impl FnMut(u32, f32),
) -> tensorheap::Result<Model> {
    let _allowance = manager.budget().charge(ALLOWANCE_BYTES)?;
    let mut rng = fastrand::Rng::with_seed(0);
    let mut model = Model::new(manager, &mut rng)?;
    for step in 1..=steps {
        let mut loss = 0.0;
        for _ in 0..MICRO_BATCHES {
            let mut batch = manager.pool().get::<u8>(&[batch_size.into(), CONTEXT + 1])?;
            for row in batch.as_mut_slice()?.chunks_mut(CONTEXT + 1) {
                row.copy_from_slice(&text[rng.usize(..text.len() - CONTEXT)..][..=CONTEXT]);
            }
            model.forward(&batch)?;
            loss += model.backward(&batch)? / MICRO_BATCHES as f32;
        }
        model.update((steps - step + 1) as f32 / steps as f32)?;
        on_step(step, loss);
    }
    Ok(model)
}

struct Report {
    losses: Vec<f32>,
    weight_bits: Vec<u32>,
    seconds: f64,
    stats: ManagerStats,
    counted_peak_bytes: usize,
}

/// One run, with a progress bar.
fn measure(
    label: &str,
    text: &[u8],
    arguments: &Arguments,
    limit_bytes: usize,
) -> tensorheap::Result<Report> {
    let style = ProgressStyle::with_template("{prefix:9} {bar:30} {msg}").expect("it is valid");
    let bar = ProgressBar::new(arguments.steps.into()).with_style(style).with_prefix(label.to_owned());
    let (mut losses, start) = (Vec::with_capacity(arguments.steps as usize), Instant::now());
    let on_step = |step, loss| {
        losses.push(loss);
        bar.set_message(format!("step {step}/{}, loss {loss:.3}", arguments.steps));
        bar.inc(1);
        if bar.is_hidden() && step % 10 == 0 {
            eprintln!("{label:9} {}", bar.message());
        }
    };
    // `Manager::new(limit_bytes)` would do, but its tensors bypass the global allocator and so our counter.
    let manager = Manager::new_in(limit_bytes, Global);
    let (model, counted_peak_bytes) = counting::peak_of(|| train(&manager, text, arguments, on_step));
    let seconds = start.elapsed().as_secs_f64();
    bar.abandon();
    Ok(Report {
        losses,
        weight_bits: model?.weight_bits(),
        seconds,
        stats: manager.stats(),
        counted_peak_bytes,
    })
}

fn compare(arguments: &Arguments) -> Result<(), Box<dyn Error>> {
    let size = |bytes: usize| HumanBytes(bytes as u64).to_string();
    let text = arguments.read_text()?;
    println!("Training {BLOCKS} residual blocks to predict the next byte of {} of text.\n", size(text.len()));
    let free = measure("unlimited", &text, arguments, usize::MAX)?;
    let limit_bytes = arguments.budget.bytes(free.stats.peak_bytes);
    let tight = measure("budgeted", &text, arguments, limit_bytes)
        .map_err(|error| format!("a budget of {} is too small for this model\n{error}", size(limit_bytes)))?;

    let row = |name: &str, cell: &dyn Fn(&Report) -> String| {
        println!("{name:27}{:>18}{:>18}", cell(&free), cell(&tight));
    };
    println!("\n{:27}{:>18}{:>18}", "", "unlimited", format!("budget {}", size(limit_bytes)));
    row("loss", &|run| format!("{:.3} -> {:.3}", run.losses[0], run.losses[run.losses.len() - 1]));
    row("peak, by the manager", &|run| size(run.stats.peak_bytes));
    row("peak, counted independently", &|run| size(run.counted_peak_bytes));
    row("activations recomputed", &|run| run.stats.checkpoints.recomputations.to_string());
    row("time", &|run| format!("{:.1} s", run.seconds));

    if free.weight_bits != tight.weight_bits {
        return Err("the two runs ended with different weights".into());
    }
    if tight.counted_peak_bytes > limit_bytes {
        return Err("the counted peak is above the budget".into());
    }
    println!(
        "\nBit-identical weights, with {:.0}% of the memory, in {:.2} x the time.\n\
         The budget covers weights, gradients, activations, and {} KiB for ndarray's scratch and the recipes.",
        100.0 * tight.stats.peak_bytes as f64 / free.stats.peak_bytes as f64,
        tight.seconds / free.seconds,
        ALLOWANCE_BYTES >> 10,
    );
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = compare(&Arguments::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}
