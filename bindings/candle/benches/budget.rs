//! A transformer's training step under several budgets, beside plain candle: time, and peak memory.
//!
//! `cargo bench --bench budget [-- ROUNDS]`. It reads RSS from Linux's `/proc`.

#[path = "../tests/training/transformer.rs"]
mod transformer;

use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};
use candle_nn::{AdamW, Optimizer};
use tensorheap_candle::{Budget, Trainer};

use transformer::{Pass, Transformer};

#[global_allocator]
static HEAP: tensorheap::TensorHeap = tensorheap::TensorHeap;

const MIB: f64 = (1 << 20) as f64;
const SHARES_OF_THE_PLAIN_PEAK: [f64; 3] = [2.0, 0.6, 0.3];

struct Run {
    model: Transformer,
    optimizer: AdamW,
    trainer: Option<Trainer>,
    ids: Tensor,
}

impl Run {
    fn new(limit: Option<usize>) -> Result<Self> {
        let model = Transformer::new(12, 128, DType::F32)?;
        let trainer =
            limit.map(|limit| Trainer::new(&Budget::new(limit), model.variables.clone())).transpose()?;
        let optimizer = AdamW::new_lr(model.variables.clone(), 1e-4)?;
        Ok(Self { model, optimizer, trainer, ids: transformer::ids(8, 128)? })
    }

    /// Its seconds.
    fn step(&mut self) -> Result<f64> {
        let start = Instant::now();
        {
            let mut pass = Pass(self.trainer.as_ref().map(Trainer::tape).transpose()?);
            let loss = self.model.loss(&mut pass, &self.ids)?;
            self.optimizer.step(&pass.0.map_or_else(|| loss.backward(), |tape| tape.backward(&loss))?)?;
        }
        Ok(start.elapsed().as_secs_f64())
    }
}

/// Prints this process's peaks over its first steps, by the heap's count and by RSS.
fn print_peaks(limit: Option<usize>) -> Result<()> {
    let mut run = Run::new(limit)?;
    (0..3).try_for_each(|_| run.step().map(drop))?;
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no peak RSS")?;
    let kibibytes: usize = line.trim_end_matches("kB").trim().parse()?;
    print!("{} {}", tensorheap::stats().peak_bytes, kibibytes << 10);
    Ok(())
}

fn peaks_in_a_new_process(limit: Option<usize>) -> Result<(f64, f64)> {
    let output =
        Command::new(env::current_exe()?).arg("--peaks").args(limit.map(|n| n.to_string())).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout)?;
    let (heap, rss) = text.split_once(' ').context("no peaks")?;
    Ok((heap.parse()?, rss.parse()?))
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result<()> {
    let number = env::args().find_map(|argument| argument.parse::<usize>().ok());
    if env::args().any(|argument| argument == "--peaks") {
        return print_peaks(number);
    }
    let (plain_peak, _) = peaks_in_a_new_process(None)?;
    let mut limits = vec![None];
    limits.extend(SHARES_OF_THE_PLAIN_PEAK.map(|share| Some((plain_peak * share) as usize)));

    // The contenders take turns in a new order each round, and a step is compared with the plain one of its round.
    let mut runs = limits.iter().map(|&limit| Run::new(limit)).collect::<Result<Vec<_>>>()?;
    let (mut order, mut rounds): (Vec<_>, _) = ((0..runs.len()).collect(), Vec::new());
    for _ in 0..number.unwrap_or(21).max(1) {
        fastrand::shuffle(&mut order);
        let mut seconds = vec![0.0; runs.len()];
        for &index in &order {
            seconds[index] = runs[index].step()?;
        }
        rounds.push(seconds);
    }

    println!("| budget, MiB | heap's peak | peak RSS | blocks recomputed | seconds | of plain |");
    println!("|---|--:|--:|--:|--:|--:|");
    for (index, (limit, run)) in limits.into_iter().zip(runs).enumerate() {
        let (heap, rss) = peaks_in_a_new_process(limit)?;
        let name = limit.map_or("plain candle".to_owned(), |limit| {
            format!("{:.0}, {:.0}% of plain", limit as f64 / MIB, 100.0 * limit as f64 / plain_peak)
        });
        let recomputed = run
            .trainer
            .map(|trainer| trainer.stats())
            .map_or(0.0, |stats| 100.0 * stats.recomputations as f64 / stats.blocks as f64);
        let seconds = median(rounds.iter().map(|round| round[index]));
        let ratio = median(rounds.iter().map(|round| round[index] / round[0]));
        println!(
            "| {name} | {:.0} | {:.0} | {recomputed:.0}% | {seconds:.3} | {ratio:.2} |",
            heap / MIB,
            rss / MIB
        );
    }
    Ok(())
}
