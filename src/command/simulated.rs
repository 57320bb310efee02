//! `replay --device simulated`.

use std::io::{self, Write};

use crate::trace::pytorch::{self, Mode, Usage};
use crate::trace::{AllocTrace, Bytes, Event, Simulation, SimulationOptions};
use crate::{Error, Result};
use indicatif::HumanCount;
use serde_json::json;

use super::Replay;
use super::files::{self, Source};
use super::report::{self, counted, share};

pub fn run(options: &Replay, source: &Source, trace: &AllocTrace, out: &mut dyn Write) -> Result<()> {
    let (capacity_bytes, repeat) =
        (options.capacity.map(|Bytes(bytes)| bytes), options.repeat.unwrap_or(0).into());
    let settings = SimulationOptions::new().capacity_bytes(capacity_bytes).repeat(repeat);

    let events = trace.events();
    let last_step = events.iter().rev().take_while(|&&event| event != Event::Step).count() + 1;
    let total = events.len().saturating_add(last_step.saturating_mul(repeat as usize));
    let mut progress = report::progress_to("simulating", total);
    let (mut done, mut reserved) = (0, Vec::new());
    let simulation = trace.simulate_with(&settings, |bytes| {
        if options.common.plot.is_some() && done < events.len() {
            reserved.push(bytes);
        }
        done += 1;
        progress(done);
    });
    drop(progress);
    let simulation = simulation.map_err(|error| Error::other(format!("{source}: {error}")))?;
    let theirs = [Mode::Default, Mode::Expandable].map(|mode| pytorch::replay(trace, mode, capacity_bytes));

    if options.common.json {
        let [default, expandable] = theirs.map(|usage| {
            json!({
                "fits": usage.ran_out_at.is_none(),
                "peak_reserved_bytes": usage.peak_reserved_bytes,
                "driver_calls": usage.calls.total(),
                "modelled_driver_us": usage.calls.modelled_driver_us(),
            })
        });
        let object = json!({
            "device": "simulated",
            "capacity_bytes": capacity_bytes,
            "peak_requested_bytes": simulation.peak_requested_bytes,
            "peak_reserved_bytes": simulation.peak_reserved_bytes,
            "driver_calls": simulation.driver_calls,
            "event_calls": simulation.event_calls,
            "modelled_driver_us": simulation.modelled_driver_us,
            "host_waits": simulation.host_waits,
            "stream_waits": simulation.stream_waits,
            "moved_bytes": simulation.moved_bytes,
            "allocations": simulation.allocations,
            "allocated_bytes": simulation.allocated_bytes,
            "steps": simulation.steps,
            "last_driver_call_step": simulation.last_driver_call_step,
            "pytorch": { "default": default, "expandable": expandable },
        });
        report::json(out, &object)?;
    } else {
        report::introduce(out, source, trace)?;
        print(out, capacity_bytes, repeat, &simulation)?;
        compare(out, &simulation, theirs)?;
    }
    if let Some(path) = &options.common.plot {
        let title = source.title() + if repeat > 0 { ", before the repeats" } else { "" };
        files::save_plot(path, &trace.plot(&title).curve("reserved", reserved.into_iter().enumerate()))?;
    }
    Ok(())
}

fn print(out: &mut dyn Write, capacity_bytes: Option<u64>, repeat: u64, run: &Simulation) -> io::Result<()> {
    let size = |name: &str, bytes, note| [name.into(), Bytes(bytes).to_string(), note];
    let count = |name: &str, count, note| [name.into(), HumanCount(count).to_string(), note];
    let last_call = match (run.steps, run.last_driver_call_step) {
        (0, _) => String::new(),
        (_, 0) => "none in any step".into(),
        (steps, step) => format!("the last in step {} of {}", HumanCount(step), HumanCount(steps)),
    };
    let used = share(run.peak_requested_bytes, run.peak_reserved_bytes);
    let moved = share(run.moved_bytes, run.allocated_bytes);
    let mut rows = vec![
        size("peak requested", run.peak_requested_bytes, String::new()),
        size("peak reserved", run.peak_reserved_bytes, format!("{used} of it used")),
    ];
    rows.extend(capacity_bytes.map(|bytes| size("capacity", bytes, String::new())));
    rows.extend([
        size("moved", run.moved_bytes, format!("{moved} of the bytes allocated")),
        count("driver calls", run.driver_calls, last_call),
        count("event calls", run.event_calls, String::new()),
        count("host waits", run.host_waits, format!("in {}", counted(run.allocations, "allocation"))),
    ]);
    report::table(out, "<><", &rows)?;
    writeln!(out, "\nThe real caching allocator ran, on a simulated device that only keeps books.")?;
    if repeat > 0 {
        writeln!(out, "The figures include {} of the last step.", counted(repeat, "repeat"))?;
    }
    Ok(())
}

fn compare(out: &mut dyn Write, ours: &Simulation, theirs: [Usage; 2]) -> io::Result<()> {
    let row = |name: &str, reserved, calls, micros: u64| {
        [name.into(), reserved, HumanCount(calls).to_string(), format!("{:.1} ms", micros as f64 / 1e3)]
    };
    let mut rows = vec![
        ["", "peak reserved", "driver calls", "modelled driver time"].map(String::from),
        row(
            "tensorheap",
            Bytes(ours.peak_reserved_bytes).to_string(),
            ours.driver_calls,
            ours.modelled_driver_us,
        ),
    ];
    for (name, usage) in ["PyTorch, default", "PyTorch, expandable"].into_iter().zip(theirs) {
        let reserved =
            usage.ran_out_at.map_or(Bytes(usage.peak_reserved_bytes).to_string(), |_| "runs out".into());
        rows.push(row(name, reserved, usage.calls.total(), usage.calls.modelled_driver_us()));
    }
    report::table(out, "<>>>", &rows)?;
    writeln!(
        out,
        "\nThe times are a model, from published prices for each handle or segment, and no measurement."
    )?;
    writeln!(out, "PyTorch's rows are a model of its policy, on one pass of the trace.")
}
