//! PyTorch's memory snapshots: who held a GPU's memory, what grew, and why it ran out.
//!
//! A snapshot is what `torch.cuda.memory._dump_snapshot` or [`Snapshot`](crate::device::Snapshot) wrote, gzipped or
//! not. It is a pickle, and is read as data: nothing in it is imported or called.
//!
//! ```
//! use tensorheap::device::{CachingAllocator, DeviceOptions, SimulatedDriver};
//! use tensorheap::trace::snapshot;
//!
//! let allocator = CachingAllocator::with_options(SimulatedDriver::new(), DeviceOptions::new().history_entries(100));
//! drop(allocator.add_stream(0).allocate(3 << 20)?);
//!
//! let devices = snapshot::read(&allocator.snapshot().to_pickle()[..])?;
//! assert_eq!((devices[0].peak_allocated_bytes, devices[0].final_allocated_bytes), (3 << 20, 0));
//! # Ok::<(), tensorheap::Error>(())
//! ```

mod layout;
mod pickle;
mod stacks;
mod steps;
mod timeline;

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use flate2::read::MultiGzDecoder;
use layout::Record;
use pickle::Pickle;
use stacks::Stacks;
use timeline::Timeline;

use super::AllocTrace;
use crate::trace::input::{self, Cause};
use crate::trace::kind;
use crate::trace::plot::{LARGEST, Peak, Plot};
use crate::trace::pytorch::{Mode, Replay};
use crate::{Error, Result};

/// Each out-of-memory event is tried again on a model, so only the first so many are explained.
const MAX_FAILURES: usize = 64;
/// PyTorch asks the driver for up to this much more than a request.
const ROUNDING_BYTES: u64 = 20 << 20;
/// What may follow the pickle in a gzip file, which must be read to its checksum.
const MAX_TRAILING_BYTES: u64 = 1 << 20;

/// What a snapshot tells of one device. Allocated bytes are as requested, and include what is older than the history.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Device {
    /// Its index.
    pub index: usize,
    /// The length of its history. With none, the figures are those of the final state.
    pub events: usize,
    /// The most that was allocated at once.
    pub peak_allocated_bytes: u64,
    /// The event, counted from 0, that first reached it. `None` if it was so from the start.
    pub peak_event: Option<usize>,
    /// The most that the allocator held.
    pub peak_reserved_bytes: u64,
    /// What was allocated when the snapshot was taken.
    pub final_allocated_bytes: u64,
    /// What the allocator held then.
    pub final_reserved_bytes: u64,
    /// Whether it had expandable segments.
    pub is_expandable: bool,
    /// Who held the peak, the largest first.
    pub holders: Vec<Holder>,
    /// How many steps were recognised, by an allocation that recurs evenly. It is 0 or at least 3.
    pub steps: usize,
    /// What grew from step to step, the fastest first.
    pub growth: Vec<Growth>,
    /// The first 64 requests that failed.
    pub failures: Vec<Failure>,
    /// How many failed in all.
    pub failure_count: usize,
    /// How many blocks lack their free in the history. Each counts until its address is used again.
    pub missing_frees: usize,
    /// Its blocks' lives, for replay. Those older than the history come first, on line 0. Other lines are events,
    /// counted from 1.
    pub allocations: AllocTrace,
    reserved: Vec<(usize, u64)>,
    step_rows: Vec<usize>,
}

/// A line of Python: the innermost of the user's own or, in a stack with none, of a library.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Site {
    /// The file's path. Like the function's name, it may hold control characters.
    pub file: Arc<str>,
    /// The line.
    pub line: u64,
    /// The function.
    pub function: Arc<str>,
}

/// As in `train.py:12 main`, without the folders.
impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}:{} {}",
            self.file.rsplit(['/', '\\']).next().unwrap_or_default(),
            self.line,
            self.function
        )
    }
}

/// The blocks that one site allocated, and that were live at the peak.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Holder {
    /// `None` for blocks with no Python stack, such as those of the backward pass.
    pub site: Option<Site>,
    /// Their number.
    pub blocks: u64,
    /// Their sum.
    pub bytes: u64,
}

/// A site that holds more after most steps.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Growth {
    /// As for a [`Holder`].
    pub site: Option<Site>,
    /// The usual rise, less what is given back now and then.
    pub bytes_per_step: u64,
    /// What it held when the last step began.
    pub bytes: u64,
}

/// An out-of-memory event.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The event, counted from 0.
    pub event: usize,
    /// Who asked.
    pub site: Option<Site>,
    /// For how much.
    pub request_bytes: u64,
    /// What was allocated then.
    pub allocated_bytes: u64,
    /// What the allocator held then.
    pub reserved_bytes: u64,
    /// What the driver had left.
    pub device_free_bytes: u64,
    /// Why it failed.
    pub reason: Reason,
    /// Whether turning expandable segments on would have met the request, by [the model](crate::trace::pytorch).
    pub expandable_would_fit: bool,
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// All the memory that was not allocated would have been too little.
    Full,
    /// There was enough, but in pieces.
    Fragmented,
    /// The driver had enough, so the process had a limit of its own.
    Limited,
}

/// Reads a file. An error names it and the cause.
pub fn open(path: impl AsRef<Path>) -> Result<Vec<Device>> {
    input::read_file(path.as_ref(), read)
}

/// Reads a snapshot from anywhere, and explains each device that it has anything on. It needs no buffering.
pub fn read(mut reader: impl Read) -> Result<Vec<Device>> {
    unpack(&mut reader)
}

struct Counted<'a>(&'a mut dyn Read, &'a Cell<u64>);

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&len| self.1.update(|sum| sum + len as u64))
    }
}

fn unpack(reader: &mut dyn Read) -> Result<Vec<Device>> {
    let file_bytes = Cell::new(0);
    let file = kind::peek(Counted(reader, &file_bytes))?;
    let devices = if kind::head(&file).starts_with(kind::GZIP) {
        let inner = kind::peek(MultiGzDecoder::new(file)).map_err(pickle::unreadable);
        inner.and_then(|inner| explain(inner, &file_bytes, "this gzip file holds"))
    } else {
        explain(file, &file_bytes, "this is")
    };
    devices.map_err(|cause| Error::format(None, cause))
}

fn explain(
    mut file: kind::Peeked<impl Read>,
    file_bytes: &Cell<u64>,
    subject: &str,
) -> Result<Vec<Device>, Cause> {
    if !kind::is_pickle(kind::head(&file)) {
        return Err(format!("{subject} no snapshot, but {}", kind::describe(kind::head(&file))));
    }
    let (pickle, top) = Pickle::read(&mut file, file_bytes)?;
    io::copy(&mut file.take(MAX_TRAILING_BYTES), &mut io::sink()).map_err(pickle::unreadable)?;
    let (records, stacks) = layout::read(&pickle, top)?;
    drop(pickle);
    records.into_iter().map(|(index, record)| Device::new(index, &record, &stacks)).collect()
}

impl Device {
    fn new(index: usize, record: &Record, stacks: &Stacks) -> Result<Self, Cause> {
        let timeline = Timeline::new(record)?;
        let (trace, step_rows) = (&timeline.trace, steps::find(&timeline));
        let peak = trace.peak_event();
        let mut held = BTreeMap::<_, (u64, u64)>::new();
        for (_, block, bytes) in peak.into_iter().flat_map(|peak| trace.live_after(peak)) {
            let sum = held.entry(timeline.stacks[block as usize].site).or_default();
            *sum = (sum.0 + 1, sum.1 + bytes);
        }
        let holder = |(site, (blocks, bytes))| Holder { site: stacks.site(site), blocks, bytes };
        let mut holders: Vec<_> = held.into_iter().map(holder).collect();
        holders.sort_by_key(|holder| Reverse(holder.bytes));
        let growth =
            |(site, bytes_per_step, bytes)| Growth { site: stacks.site(site), bytes_per_step, bytes };
        Ok(Self {
            index,
            events: record.history.len(),
            peak_allocated_bytes: trace.peak_requested_bytes(),
            peak_event: peak.and_then(|peak| (trace.line(peak) as usize).checked_sub(1)),
            peak_reserved_bytes: timeline.reserved.iter().map(|&(_, bytes)| bytes).max().unwrap_or(0),
            final_allocated_bytes: trace.levels().last().unwrap_or(0),
            final_reserved_bytes: timeline.reserved.last().map_or(0, |&(_, bytes)| bytes),
            is_expandable: record.is_expandable,
            holders,
            steps: step_rows.len(),
            growth: steps::growth(&timeline, &step_rows).into_iter().map(growth).collect(),
            failures: failures(&timeline, stacks, record.is_expandable),
            failure_count: timeline.failures.len(),
            missing_frees: timeline.gaps,
            allocations: timeline.trace,
            reserved: timeline.reserved,
            step_rows,
        })
    }

    /// A picture of the allocated and reserved bytes, with the lines that held the peak. See [`Plot`].
    pub fn plot(&self, title: &str) -> Plot {
        let trace = &self.allocations;
        // A history starts from what was there, which is not drawn block by block.
        let older = trace.lines.partition_point(|&line| line == 0);
        let start = if older < trace.events.len() { older.saturating_sub(1) } else { 0 };
        let place = |row: usize| row.saturating_sub(start);
        let peak = trace.peak_event().map(|row| {
            let largest = self.holders.iter().take(LARGEST).map(|Holder { site, blocks, bytes }| {
                (
                    site.as_ref().map_or("no Python stack".into(), Site::to_string),
                    format!("blocks: {blocks}"),
                    *bytes,
                )
            });
            let mut when = self.peak_event.map_or("from the start".into(), |event| format!("event {event}"));
            when.extend(self.failures.first().map(|failure| format!("; ran out at {}", failure.event)));
            Peak { at: place(row), bytes: self.peak_allocated_bytes, place: when, largest: largest.collect() }
        });
        let steps: Vec<_> = self.step_rows.iter().map(|&row| place(row)).collect();
        // What is reserved after the last row is drawn at it.
        let len = place(trace.events.len()).max(1);
        Plot::new(title, "allocations and frees", len, &steps, peak)
            .curve("allocated", trace.levels().skip(start).enumerate())
            .curve("reserved", self.reserved.iter().map(|&(row, bytes)| (place(row).min(len - 1), bytes)))
    }
}

fn failures(timeline: &Timeline, stacks: &Stacks, is_expandable: bool) -> Vec<Failure> {
    let mut expandable = Replay::new(&timeline.trace, Mode::Expandable, None);
    let explained = timeline.failures.iter().take(MAX_FAILURES).map(|failed| {
        let (request_bytes, device_free_bytes) = (failed.entry.bytes, failed.entry.address);
        let capacity_bytes = failed.reserved_bytes.saturating_add(device_free_bytes);
        let reason = if request_bytes.saturating_add(ROUNDING_BYTES) <= device_free_bytes {
            Reason::Limited
        } else if request_bytes.saturating_add(failed.allocated_bytes) > capacity_bytes {
            Reason::Full
        } else {
            Reason::Fragmented
        };
        let stream = timeline.trace.streams.iter().position(|&stream| stream == failed.entry.stream);
        let expandable_would_fit = reason == Reason::Fragmented
            && !is_expandable
            && expandable.run_to(failed.row).is_none()
            && expandable.would_fit(stream, request_bytes, capacity_bytes);
        Failure {
            event: failed.event,
            site: stacks.site(failed.entry.stack.site),
            request_bytes,
            allocated_bytes: failed.allocated_bytes,
            reserved_bytes: failed.reserved_bytes,
            device_free_bytes,
            reason,
            expandable_would_fit,
        }
    });
    explained.collect()
}
