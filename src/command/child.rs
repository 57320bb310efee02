//! One allocator's replay in a process of its own, so that the faults and the peak are its alone.
//!
//! The parent writes the trace to the child's standard input, and reads [`Message`]s, one a line.

use std::alloc::{GlobalAlloc, System};
use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use crate::trace::{AllocTrace, Event};
use crate::{Error, Result, TensorHeap};
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::process;
use super::report::{self, PROGRESS_STRIDE};

/// Resident memory is sampled whenever this fraction of the peak has come or gone: time against detail.
const SAMPLES_PER_PEAK: u64 = 64;
/// Writing this much takes several times as long as a sample.
const MIN_BYTES_PER_SAMPLE: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Allocator {
    Tensorheap,
    System,
}

impl Allocator {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tensorheap => "tensorheap",
            Self::System => "system",
        }
    }
}

#[derive(Args)]
pub struct Options {
    allocator: Allocator,
    #[arg(long)]
    progress: bool,
    #[arg(long)]
    sample: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Measured {
    pub seconds: f64,
    pub page_faults: Option<u64>,
    /// Of the whole process.
    pub peak_resident_bytes: Option<u64>,
    /// The program and the trace, before the first event.
    pub start_resident_bytes: Option<u64>,
    /// Resident bytes by event, if asked for.
    pub samples: Vec<(usize, u64)>,
}

#[derive(Serialize, Deserialize)]
enum Message {
    Reached(usize),
    Refused { event: usize, cause: String },
    Done(Measured),
}

/// Runs a child to its end. `sample` asks for resident memory over time.
pub fn measure(trace: &AllocTrace, allocator: Allocator, sample: bool) -> Result<Measured> {
    let name = allocator.name();
    let bar = report::progress(&format!("replaying on {name}"), Some(trace.events().len() as u64));
    let mut child = Command::new(env::current_exe()?)
        .args(["replay-child", name])
        .args((!bar.is_hidden()).then_some("--progress"))
        .args(sample.then_some("--sample"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(|error| Error::other(format!("cannot start a process for the replay: {error}")))?;
    // The child reads all before it writes. If it dies first, its exit status says more than this error.
    let _ = trace.write(child.stdin.take().expect("it is piped"));

    let mut outcome = None;
    for line in BufReader::new(child.stdout.take().expect("it is piped")).lines().map_while(io::Result::ok) {
        match serde_json::from_str(&line) {
            Ok(Message::Reached(event)) => bar.set_position(event as u64),
            Ok(Message::Refused { event, cause }) => {
                outcome =
                    Some(Err(format!("the {name} allocator failed on line {}: {cause}", trace.line(event))));
            }
            Ok(Message::Done(measured)) => outcome = Some(Ok(measured)),
            Err(_) => {}
        }
    }
    let status = child.wait()?;
    let finished = outcome.filter(|_| status.success());
    finished
        .unwrap_or_else(|| Err(format!("the replay on the {name} allocator did not finish ({status})")))
        .map_err(Error::other)
}

/// The child's side.
pub fn serve(options: &Options, out: &mut dyn Write) -> Result<()> {
    let trace = AllocTrace::read(io::stdin().lock())?;
    let message = match options.allocator {
        Allocator::Tensorheap => replay(&trace, &TensorHeap, options, out),
        Allocator::System => replay(&trace, &System, options, out),
    };
    Ok(report::json(out, &message)?)
}

fn replay(
    trace: &AllocTrace,
    allocator: &impl GlobalAlloc,
    options: &Options,
    out: &mut dyn Write,
) -> Message {
    let bytes_per_sample = (trace.peak_requested_bytes() / SAMPLES_PER_PEAK).max(MIN_BYTES_PER_SAMPLE);
    let progress_stride = (trace.events().len() / 100).max(PROGRESS_STRIDE);
    let (start_resident_bytes, start_faults) = (process::resident_bytes(), process::page_faults());
    let mut samples = Vec::from_iter(start_resident_bytes.filter(|_| options.sample).map(|bytes| (0, bytes)));
    let (mut done, mut unsampled_bytes) = (0, 0);

    let time = trace.replay_with(allocator, |event| {
        done = event + 1;
        if options.progress && event.is_multiple_of(progress_stride) {
            let _ = report::json(out, &Message::Reached(event)).and_then(|()| out.flush());
        }
        if options.sample
            && let Event::Alloc { bytes, .. } | Event::Free { bytes, .. } = trace.events()[event]
        {
            unsampled_bytes += bytes;
            if unsampled_bytes >= bytes_per_sample {
                unsampled_bytes = 0;
                samples.extend(process::resident_bytes().map(|bytes| (event, bytes)));
            }
        }
    });
    match time {
        Ok(time) => Message::Done(Measured {
            seconds: time.as_secs_f64(),
            page_faults: process::page_faults().zip(start_faults).map(|(end, start)| end - start),
            peak_resident_bytes: process::peak_resident_bytes(),
            start_resident_bytes,
            samples,
        }),
        Err(error) => Message::Refused { event: done, cause: error.to_string() },
    }
}
