//! `replay` in host memory.

use std::io::{self, Write};

use crate::trace::{AllocTrace, Bytes};
use crate::{Error, Result};
use indicatif::HumanCount;
use serde_json::{Value, json};

use super::child::{self, Allocator, Measured};
use super::files::{self, Source};
use super::{Replay, machine, report};

/// A replay needs its peak, this fraction more for the allocator's slack, and [`PROCESS_BYTES`].
const SLACK_DIVISOR: u64 = 16;
/// The same for the system allocator, which strands far more.
const SYSTEM_SLACK_DIVISOR: u64 = 4;
const PROCESS_BYTES: u64 = 16 << 20;
/// What each event takes in the child's copy of the trace, with room for its tables to grow.
const BYTES_PER_EVENT: u64 = 64;
/// A shorter replay is mostly noise, and gets no verdict.
const MIN_COMPARED_SECONDS: f64 = 0.02;

pub fn run(options: &Replay, source: &Source, trace: &AllocTrace, out: &mut dyn Write) -> Result<()> {
    let peak = trace.peak_requested_bytes();
    if let Some(lack) = lack_of_room(trace, SLACK_DIVISOR) {
        return Err(Error::Unavailable(format!(
            "{source} is too large to replay in host memory: it requests {} at its peak and {lack}; \
             --device simulated replays it without the memory",
            Bytes(peak),
        )));
    }
    if !options.common.json {
        report::introduce(out, source, trace)?;
        out.flush()?;
    }

    let measure = |allocator| {
        machine::warm_up(peak);
        child::measure(trace, allocator, options.common.plot.is_some())
    };
    let ours = measure(Allocator::Tensorheap).map_err(|error| Error::other(format!("{source}: {error}")))?;
    // The system allocator may need more memory than there is. That is a result, not our failure.
    let system = (!options.no_system).then(|| match lack_of_room(trace, SYSTEM_SLACK_DIVISOR) {
        Some(lack) => Err(Error::other(format!("the system allocator is left out: it {lack}"))),
        None => measure(Allocator::System),
    });
    let system = system.and_then(|run| run.inspect_err(|error| report::warn(&error.to_string())).ok());

    if options.common.json {
        let mut object = json!({
            "device": "host",
            "allocations": trace.blocks(),
            "steps": trace.steps(),
            "allocated_bytes": trace.allocated_bytes(),
            "peak_requested_bytes": peak,
            "system": system.as_ref().map(figures),
        });
        report::extend(&mut object, figures(&ours));
        report::json(out, &object)?;
    } else {
        print(out, peak, &ours, system.as_ref())?;
    }

    if let Some(path) = &options.common.plot {
        let runs = [("tensorheap resident", Some(ours)), ("system resident", system)];
        let sampled = runs.into_iter().filter_map(|(name, run)| Some((name, run?.samples)));
        let plot = sampled
            .filter(|(_, samples)| !samples.is_empty())
            .fold(trace.plot(&source.title()), |plot, (name, samples)| plot.curve(name, samples));
        files::save_plot(path, &plot)?;
    }
    Ok(())
}

/// What a replay needs and what there is, if that is too little.
fn lack_of_room(trace: &AllocTrace, slack_divisor: u64) -> Option<String> {
    let peak = trace.peak_requested_bytes();
    let needed = peak + peak / slack_divisor + PROCESS_BYTES + BYTES_PER_EVENT * trace.events().len() as u64;
    let room = machine::room().filter(|room| room.bytes < needed)?;
    Some(format!("needs about {}, but {} {} available", Bytes(needed), room.limit, Bytes(room.bytes)))
}

fn figures(run: &Measured) -> Value {
    json!({
        "seconds": run.seconds,
        "page_faults": run.page_faults,
        "peak_resident_bytes": run.peak_resident_bytes,
        "start_resident_bytes": run.start_resident_bytes,
    })
}

fn print(out: &mut dyn Write, requested: u64, ours: &Measured, system: Option<&Measured>) -> io::Result<()> {
    let or_unknown = |figure: Option<String>| figure.unwrap_or_else(|| "-".into());
    let row = |allocator: Allocator, run: &Measured| {
        let resident = run.peak_resident_bytes;
        [
            allocator.name().into(),
            if run.seconds < 0.1 {
                format!("{:.1} ms", run.seconds * 1e3)
            } else {
                format!("{:.2} s", run.seconds)
            },
            or_unknown(run.page_faults.map(|faults| HumanCount(faults).to_string())),
            Bytes(requested).to_string(),
            or_unknown(resident.map(|bytes| Bytes(bytes).to_string())),
            or_unknown(resident.map(|bytes| report::share(bytes.saturating_sub(requested), requested))),
        ]
    };
    let header = ["allocator", "time", "page faults", "peak requested", "peak resident", "overhead"];
    let mut rows = vec![header.map(String::from), row(Allocator::Tensorheap, ours)];
    rows.extend(system.map(|system| row(Allocator::System, system)));
    report::table(out, "<>>>>>", &rows)?;

    writeln!(out)?;
    if let Some(system) = system.filter(|system| system.seconds.min(ours.seconds) >= MIN_COMPARED_SECONDS) {
        writeln!(out, "{}", verdict(ours, system))?;
    }
    let who = if system.is_some() { "Each allocator" } else { "The replay" };
    write!(out, "Every byte was written. {who} ran in its own process")?;
    match ours.start_resident_bytes {
        Some(bytes) => writeln!(out, ", which began with {} resident.", Bytes(bytes)),
        None => writeln!(out, "."),
    }
}

fn verdict(ours: &Measured, system: &Measured) -> String {
    let speed = match system.seconds / ours.seconds {
        ratio if ratio >= 1.05 => format!("ran {ratio:.1} times as fast as"),
        ratio if 1.0 / ratio >= 1.05 => format!("took {:.1} times as long as", 1.0 / ratio),
        _ => "ran as fast as".into(),
    };
    let peaks = ours.peak_resident_bytes.zip(system.peak_resident_bytes);
    let percent = peaks.map(|(ours, system)| (100.0 * ours as f64 / system as f64 - 100.0).round());
    let memory = percent.map(|percent| match percent {
        0.0 => ", in the same memory".into(),
        change => format!(", in {}% {} memory", change.abs(), if change < 0.0 { "less" } else { "more" }),
    });
    format!("tensorheap {speed} the system allocator{}.", memory.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verdict_reports_losses_as_it_does_wins() {
        let run = |seconds, bytes| Measured {
            seconds,
            page_faults: None,
            peak_resident_bytes: Some(bytes),
            start_resident_bytes: None,
            samples: Vec::new(),
        };
        let (good, bad) = (run(1.0, 100), run(2.5, 125));
        assert!(
            verdict(&good, &bad).ends_with("2.5 times as fast as the system allocator, in 20% less memory.")
        );
        assert!(
            verdict(&bad, &good).ends_with("2.5 times as long as the system allocator, in 25% more memory.")
        );
        assert!(verdict(&good, &good).ends_with("ran as fast as the system allocator, in the same memory."));
    }
}
