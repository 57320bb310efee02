//! The device allocator against a model of PyTorch's: memory and driver calls on traces, and the time of a request.
//!
//! `cargo bench --features trace --bench device -- [TRACE.csv ...]`. With no file named, it takes
//! those in `benches/traces`.

mod hits;
mod streams;

use std::path::PathBuf;

use tensorheap::Result;
use tensorheap::trace::pytorch::{self, Mode};
use tensorheap::trace::{AllocTrace, SimulationOptions};

fn main() -> Result<()> {
    let (flags, named): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|arg| arg.starts_with("--"));
    // `cargo test` runs benchmarks too, unoptimised and without this flag.
    if !flags.iter().any(|flag| flag == "--bench") {
        return Ok(());
    }
    let paths = if named.is_empty() { own_traces()? } else { named.into_iter().map(PathBuf::from).collect() };
    let mut traces = Vec::new();
    for path in paths {
        traces.push((path.file_stem().unwrap_or_default().display().to_string(), AllocTrace::open(&path)?));
    }
    print_memory(&traces)?;
    print_calls(&traces)?;
    hits::print_times(&traces);
    streams::print_times();
    Ok(())
}

fn own_traces() -> Result<Vec<PathBuf>> {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/traces"))?;
    let mut paths = folder.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "csv"));
    paths.sort();
    Ok(paths)
}

fn print_memory(traces: &[(String, AllocTrace)]) -> Result<()> {
    println!("Peak reserved MiB (peak requested / peak reserved)\n");
    println!("| trace | PyTorch default | expandable | tensorheap | plain segments | moved |");
    println!("|---|--:|--:|--:|--:|--:|");
    let plain = SimulationOptions::new().plain_segments(true);
    for (name, trace) in traces {
        let ours = trace.simulate(&SimulationOptions::new())?;
        let peaks = [
            pytorch::replay(trace, Mode::Default, None).peak_reserved_bytes,
            pytorch::replay(trace, Mode::Expandable, None).peak_reserved_bytes,
            ours.peak_reserved_bytes,
            trace.simulate(&plain)?.peak_reserved_bytes,
        ];
        let cell = |peak: u64| format!("{} ({})", peak >> 20, percent(trace.peak_requested_bytes(), peak));
        let moved = percent(ours.moved_bytes, ours.allocated_bytes);
        println!("| {name} | {} | {moved} |", peaks.map(cell).join(" | "));
    }
    Ok(())
}

fn print_calls(traces: &[(String, AllocTrace)]) -> Result<()> {
    println!("\nDriver calls for memory (modelled ms)\n");
    println!("| trace | PyTorch default | expandable | tensorheap |");
    println!("|---|--:|--:|--:|");
    for (name, trace) in traces {
        let cell = |calls, micros: u64| format!("{calls} ({:.0})", micros as f64 / 1e3);
        let theirs = [Mode::Default, Mode::Expandable].map(|mode| pytorch::replay(trace, mode, None).calls);
        let theirs = theirs.map(|calls| cell(calls.total(), calls.modelled_driver_us())).join(" | ");
        let ours = trace.simulate(&SimulationOptions::new())?;
        println!("| {name} | {theirs} | {} |", cell(ours.driver_calls, ours.modelled_driver_us));
    }
    Ok(())
}

fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}
