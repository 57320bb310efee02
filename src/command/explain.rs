//! `explain`.

use std::io::{self, Write};

use clap::Args;
use indicatif::HumanCount;
use serde_json::{Value, json};

use super::Common;
use super::files::{self, Source};
use super::report::{self, bar, counted, share};
use crate::trace::snapshot::{self, Device, Failure, Reason, Site};
use crate::trace::{Bytes, Plain};
use crate::{Error, Result};

/// How many out-of-memory events the report tells of, for each device.
const FAILURES: usize = 2;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    common: Common,
    /// Only this GPU [default: all, and for --plot one that ran out of memory, else the fullest]
    #[arg(long, value_name = "N")]
    cuda: Option<usize>,
    /// How many lines of code to list
    #[arg(long, value_name = "N", default_value_t = 5)]
    top: usize,
}

pub fn run(options: &Options, out: &mut dyn Write) -> Result<()> {
    let source = Source::new(&options.common)?;
    let devices = source.read(|reader| chosen(snapshot::read(reader)?, options.cuda))?;
    if options.common.json {
        let devices = Value::from_iter(devices.iter().map(|device| json(device, options.top)));
        report::json(out, &json!({ "devices": devices }))?;
    } else {
        writeln!(out, "{source}: {}", counted(devices.len() as u64, "device"))?;
        devices.iter().try_for_each(|device| print(device, options.top, out))?;
    }
    if let Some(path) = &options.common.plot {
        let device = &devices[worst(&devices)?];
        files::save_plot(path, &device.plot(&format!("{}, device {}", source.title(), device.index)))?;
    }
    Ok(())
}

/// The device of this index, or all.
pub fn chosen(mut devices: Vec<Device>, index: Option<usize>) -> Result<Vec<Device>> {
    let Some(index) = index else { return Ok(devices) };
    let known: Vec<_> = devices.iter().map(|device| device.index).collect();
    devices.retain(|device| device.index == index);
    let missing =
        || Error::format(None, format!("it has nothing on device {index}; its devices are {known:?}"));
    if devices.is_empty() { Err(missing()) } else { Ok(devices) }
}

/// The position of the device that most needs looking at.
pub fn worst(devices: &[Device]) -> Result<usize> {
    let trouble = |&at: &usize| (devices[at].failure_count > 0, devices[at].peak_allocated_bytes);
    (0..devices.len())
        .rev()
        .max_by_key(trouble)
        .ok_or_else(|| Error::format(None, "the snapshot holds no memory"))
}

fn print(device: &Device, top: usize, out: &mut dyn Write) -> io::Result<()> {
    let (peak, reserved) = (device.peak_allocated_bytes, device.peak_reserved_bytes);
    write!(
        out,
        "\nDevice {}: at most {} allocated and {} reserved",
        device.index,
        Bytes(peak),
        Bytes(reserved)
    )?;
    writeln!(out, "{}", if device.is_expandable { ", with expandable segments" } else { "" })?;
    for failure in device.failures.iter().take(FAILURES) {
        print_failure(failure, device.is_expandable, out)?;
    }
    if device.failure_count > FAILURES {
        writeln!(out, "  It ran out {} in all.", counted(device.failure_count as u64, "time"))?;
    }

    let row = |name, blocks, bytes| {
        [name, HumanCount(blocks).to_string(), Bytes(bytes).to_string(), share(bytes, peak), bar(bytes, peak)]
    };
    let (listed, rest) = device.holders.split_at(top.min(device.holders.len()));
    let mut rows = vec![["held at the peak by", "blocks", "size", "share", ""].map(String::from)];
    rows.extend(listed.iter().map(|holder| row(place(&holder.site), holder.blocks, holder.bytes)));
    if !rest.is_empty() {
        let (blocks, bytes) =
            rest.iter().fold((0, 0), |sum, holder| (sum.0 + holder.blocks, sum.1 + holder.bytes));
        rows.push(row(format!("({})", counted(rest.len() as u64, "other line")), blocks, bytes));
    }
    if peak > 0 {
        report::table(out, "<>>><", &rows)?;
    }

    let steps = counted(device.steps as u64, "step");
    if device.events <= 1 {
        writeln!(
            out,
            "\n  With no history, this is the final state. torch.cuda.memory._record_memory_history() keeps one."
        )?;
    } else if device.steps == 0 {
        writeln!(
            out,
            "\n  Its {} show no run of three like steps, so growth is unknown.",
            counted(device.events as u64, "event")
        )?;
    } else if device.growth.is_empty() {
        writeln!(out, "\n  Nothing grows over its {steps}.")?;
    } else {
        let mut rows = vec![[format!("grows over {steps}"), "each step".into(), "to".into()]];
        rows.extend(device.growth.iter().take(top).map(|growth| {
            [place(&growth.site), Bytes(growth.bytes_per_step).to_string(), Bytes(growth.bytes).to_string()]
        }));
        report::table(out, "<>>", &rows)?;
    }
    if device.missing_frees > 0 {
        let frees = counted(device.missing_frees as u64, "free");
        writeln!(out, "  The history lacks {frees}, so the figures may be too high.")?;
    }
    Ok(())
}

fn print_failure(failure: &Failure, is_expandable: bool, out: &mut dyn Write) -> io::Result<()> {
    let (request, unused) =
        (failure.request_bytes, failure.reserved_bytes.saturating_sub(failure.allocated_bytes));
    let who = failure.site.as_ref().map_or(String::new(), |_| format!(" by {}", place(&failure.site)));
    writeln!(out, "\n  Out of memory at event {}: {} was requested{who}.", failure.event, Bytes(request))?;
    let (allocated, free) = (Bytes(failure.allocated_bytes), Bytes(failure.device_free_bytes));
    writeln!(out, "  {allocated} was allocated, {} reserved but unused, and {free} free.", Bytes(unused))?;
    let cause = match failure.reason {
        Reason::Full => {
            format!(
                "The card was truly full, {} short.",
                Bytes(request.saturating_sub(unused).saturating_sub(free.0))
            )
        }
        Reason::Fragmented => "The memory was fragmented: there was enough, but not in one piece.".into(),
        Reason::Limited => {
            "The card had room, so a limit such as set_per_process_memory_fraction refused it.".into()
        }
    };
    let remedy = match (is_expandable, failure.expandable_would_fit) {
        (true, _) => "Expandable segments were on already.",
        (_, true) => {
            "By our model, it would have fitted with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        }
        (_, false) => "Expandable segments would not have helped.",
    };
    writeln!(out, "  {cause}\n  {remedy}")
}

fn place(site: &Option<Site>) -> String {
    let unknown = || "(no stack: backward pass, or not recorded)".into();
    site.as_ref().map_or_else(unknown, |site| format!("{:.64}", Plain(&site.to_string())))
}

fn json(device: &Device, top: usize) -> Value {
    let site = |site: &Option<Site>| {
        site.as_ref()
            .map(|site| json!({ "file": &*site.file, "line": site.line, "function": &*site.function }))
    };
    let holders = device.holders.iter().take(top);
    let holders =
        holders.map(|held| json!({ "site": site(&held.site), "blocks": held.blocks, "bytes": held.bytes }));
    let growth = device.growth.iter().take(top).map(|growth| {
        json!({ "site": site(&growth.site), "bytes_per_step": growth.bytes_per_step, "bytes": growth.bytes })
    });
    let ooms = device.failures.iter().map(|failure| {
        json!({
            "event": failure.event,
            "site": site(&failure.site),
            "request_bytes": failure.request_bytes,
            "allocated_bytes": failure.allocated_bytes,
            "reserved_bytes": failure.reserved_bytes,
            "device_free_bytes": failure.device_free_bytes,
            "cause": match failure.reason {
                Reason::Full => "full",
                Reason::Fragmented => "fragmented",
                Reason::Limited => "limited",
            },
            "expandable_would_fit": failure.expandable_would_fit,
        })
    });
    json!({
        "device": device.index,
        "events": device.events,
        "peak_allocated_bytes": device.peak_allocated_bytes,
        "peak_allocated_event": device.peak_event,
        "peak_reserved_bytes": device.peak_reserved_bytes,
        "end_allocated_bytes": device.final_allocated_bytes,
        "end_reserved_bytes": device.final_reserved_bytes,
        "expandable": device.is_expandable,
        "held_at_peak": Value::from_iter(holders),
        "steps": device.steps,
        "growth": Value::from_iter(growth),
        "ooms": Value::from_iter(ooms),
    })
}
