//! Estimating a long operator trace, against only parsing its JSON.
//!
//! The contenders take turns, and the best round of each counts. The parsers keep nothing.

use std::hint::black_box;
use std::time::Instant;

use serde::Deserialize;
use tensorheap::trace::{OpTrace, Symbol, TraceBuilder};

const SIZES: [usize; 2] = [100_000, 1_000_000];
const ROUNDS: usize = 3;
const LAYERS: usize = 48;

/// A line as a program that wants only its content would declare it.
#[derive(Deserialize)]
#[expect(dead_code, reason = "parsing is all that is timed")]
struct Line {
    op: String,
    #[serde(default)]
    inputs: Vec<String>,
    #[serde(default)]
    outputs: Vec<Output>,
    cost_ns: Option<u64>,
}

#[derive(Deserialize)]
#[expect(dead_code, reason = "parsing is all that is timed")]
struct Output {
    name: String,
    shape: Vec<u64>,
    dtype: String,
    alias_of: Option<String>,
    mutates: Option<bool>,
}

/// One step of training a deep network: views, in-place operators, kept activations and gradients.
fn train(step: &mut TraceBuilder, weights: &[Symbol], rows: u64) {
    let mut kept = vec![step.op("batch", &[], &[rows, 1024])];
    for &weight in weights {
        let turned = step.transpose(weight, 0, 1);
        let product = step.op("mm", &[kept[kept.len() - 1], turned], &[rows, 1024]);
        step.cost_ns(40 * rows);
        kept.push(step.in_place("relu_", product, &[]));
        step.del(&[turned, product]);
    }
    let mut gradient = kept.pop().unwrap();
    for (&weight, activation) in weights.iter().rev().zip(kept.into_iter().rev()) {
        let change = step.op("mm", &[gradient, activation], &[1024, 1024]);
        let next = step.op("mm", &[gradient, weight], &[rows, 1024]);
        let updated = step.in_place("sub_", weight, &[change]);
        step.del(&[gradient, activation, change, updated]);
        gradient = next;
    }
    step.del(&[gradient]);
}

/// Steps with batches of varying size, cut to this many lines.
fn jsonl(operators: usize) -> String {
    let (mut step, mut random) = (TraceBuilder::new(), fastrand::Rng::with_seed(1));
    let weights: Vec<_> =
        (0..LAYERS).map(|n| step.argument(&format!("w{n}"), &[1024, 1024], "f32")).collect();
    for _ in 0..operators.div_ceil(8 * LAYERS) {
        train(&mut step, &weights, random.u64(64..4096));
    }
    let mut text = Vec::new();
    step.finish().unwrap().write(&mut text).unwrap();
    str::from_utf8(&text).unwrap().split_inclusive('\n').take(operators).collect()
}

fn parse<T: for<'a> Deserialize<'a>>(text: &str) {
    text.lines().for_each(|line| drop(black_box(serde_json::from_str::<T>(line).unwrap())));
}

fn estimate(text: &str, reserve: bool) {
    let trace = OpTrace::read(text.as_bytes()).unwrap();
    let estimate = trace.estimate();
    black_box((estimate.live_at_peak(), estimate.changes().map(|change| change.change_bytes).max()));
    black_box(reserve.then(|| estimate.reserved_bytes().unwrap()));
}

fn main() {
    type Contender = (&'static str, fn(&str));
    let contenders: [Contender; 4] = [
        ("parse into structs", parse::<Line>),
        ("parse into serde_json::Value", parse::<serde_json::Value>),
        ("read and estimate", |text| estimate(text, false)),
        ("read, estimate and reserve", |text| estimate(text, true)),
    ];
    let [small, large] = SIZES.map(|operators| {
        let text = jsonl(operators);
        let mut best = [f64::INFINITY; 4];
        for _ in 0..ROUNDS {
            for (best, (_, run)) in best.iter_mut().zip(contenders) {
                let start = Instant::now();
                run(&text);
                *best = best.min(start.elapsed().as_secs_f64());
            }
        }
        best
    });
    println!(
        "{:<30}{:>12}{:>12}{:>9}{:>12}{:>10}",
        "operators", SIZES[0], SIZES[1], "growth", "/ structs", "/ Value"
    );
    for (((name, _), short), long) in contenders.into_iter().zip(small).zip(large) {
        let (growth, typed, untyped) = (long / short, long / large[0], long / large[1]);
        println!(
            "{name:<30}{:>9.1} ms{:>9.1} ms{growth:>9.1}{typed:>12.2}{untyped:>10.2}",
            short * 1e3,
            long * 1e3
        );
    }
}
