//! Allocation traces: what a program asked of its allocator, in order.

mod csv;
mod plot;
mod replay;
pub mod snapshot;

use std::io::{Read, Write};
use std::path::Path;

use hashbrown::HashMap;

use crate::Result;
use crate::trace::input::{self, Cause};
use crate::trace::kind;

/// One row of an [`AllocTrace`].
///
/// Blocks and streams are numbered from 0 in order of first appearance, so they can index a `Vec`.
///
/// ```
/// use tensorheap::trace::{AllocTrace, Event};
///
/// let trace = AllocTrace::read("event,id,bytes\nalloc,70,4096\n".as_bytes())?;
/// assert!(matches!(trace.events(), [Event::Alloc { block: 0, bytes: 4096, .. }]));
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A block is allocated.
    #[non_exhaustive]
    Alloc {
        /// The block's number.
        block: u32,
        /// Its size as requested, which may be 0.
        bytes: u64,
        /// The stream that it is for.
        stream: u16,
    },
    /// A live block is freed.
    #[non_exhaustive]
    Free {
        /// The block's number.
        block: u32,
        /// The size that it was allocated with.
        bytes: u64,
        /// The stream that frees it: the one that it was allocated for, unless the row names another.
        stream: u16,
    },
    /// An iteration of the program begins.
    Step,
}

/// The allocations and frees of a program, in order. Every free is of a live block.
///
/// ```
/// use tensorheap::trace::AllocTrace;
///
/// let csv = "event,id,bytes,stream\nalloc,0,4096,0\nstep,,,\nalloc,1,100,0\nfree,0,,0\n";
/// let trace = AllocTrace::read(csv.as_bytes())?;
/// assert_eq!(trace.peak_requested_bytes(), 4196);
/// assert_eq!((trace.blocks(), trace.steps(), trace.streams()), (2, 1, 1));
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct AllocTrace {
    events: Vec<Event>,
    /// The line of each event.
    lines: Vec<u32>,
    /// The file's id for each block.
    ids: Vec<u64>,
    /// The file's number for each stream.
    streams: Vec<u64>,
    steps: usize,
    allocated_bytes: u64,
    peak_bytes: u64,
}

impl AllocTrace {
    /// Reads a CSV file. An error names the file, the line and the cause.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        input::read_file(path.as_ref(), Self::read)
    }

    /// Reads CSV from anywhere, such as standard input. It needs no buffering.
    ///
    /// ```
    /// let error = tensorheap::trace::AllocTrace::read("event;id;bytes\nFREE;7;\n".as_bytes()).unwrap_err();
    /// assert_eq!(error.to_string(), "line 2: id 7 is freed but was never allocated");
    /// ```
    pub fn read(mut reader: impl Read) -> Result<Self> {
        kind::read_text(&mut reader, csv::read)
    }

    /// Writes the trace as CSV. It needs no buffering.
    ///
    /// ```
    /// let trace = tensorheap::trace::AllocTrace::read("Bytes;ID;Event\n64;7;Alloc".as_bytes())?;
    /// let mut csv = Vec::new();
    /// trace.write(&mut csv)?;
    /// assert_eq!(csv, b"event,id,bytes,stream\nalloc,7,64,0\n");
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn write(&self, mut writer: impl Write) -> Result<()> {
        Ok(csv::write(&self.events, &self.ids, &self.streams, &mut writer)?)
    }

    /// The events, in order.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// How many blocks are allocated.
    pub fn blocks(&self) -> usize {
        self.ids.len()
    }

    /// How many streams appear.
    pub fn streams(&self) -> usize {
        self.streams.len()
    }

    /// How many steps are marked.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// The sum of all requests.
    pub fn allocated_bytes(&self) -> u64 {
        self.allocated_bytes
    }

    /// The most that is live at once.
    pub fn peak_requested_bytes(&self) -> u64 {
        self.peak_bytes
    }

    /// Each block: the index of its `Alloc`, its number and its size.
    fn allocations(&self) -> impl Iterator<Item = (usize, u32, u64)> {
        self.events.iter().enumerate().filter_map(|(index, event)| match *event {
            Event::Alloc { block, bytes, .. } => Some((index, block, bytes)),
            _ => None,
        })
    }

    /// The line of the file that the event at this index came from.
    ///
    /// # Panics
    ///
    /// If there is no such event.
    pub fn line(&self, event: usize) -> u64 {
        self.lines[event].into()
    }

    /// The live bytes after each event.
    fn levels(&self) -> impl Iterator<Item = u64> {
        self.events.iter().scan(0, |live, event| {
            match *event {
                Event::Alloc { bytes, .. } => *live += bytes,
                Event::Free { bytes, .. } => *live -= bytes,
                Event::Step => {}
            }
            Some(*live)
        })
    }

    /// The index of the first event that reaches the peak, unless nothing is ever live.
    fn peak_event(&self) -> Option<usize> {
        self.levels().position(|live| live == self.peak_bytes && live > 0)
    }

    /// The blocks that are live after an event, as [`allocations`](Self::allocations) gives them.
    fn live_after(&self, event: usize) -> impl Iterator<Item = (usize, u32, u64)> {
        let mut blocks = Vec::new();
        for (index, &event) in self.events[..=event].iter().enumerate() {
            match event {
                Event::Alloc { block, bytes, .. } => blocks.push(Some((index, block, bytes))),
                Event::Free { block, .. } => blocks[block as usize] = None,
                Event::Step => {}
            }
        }
        blocks.into_iter().flatten()
    }
}

/// Makes an [`AllocTrace`] row by row, and refuses rows that contradict earlier ones.
#[derive(Default)]
pub(super) struct Rows {
    trace: AllocTrace,
    /// For each block, the index of its last event.
    last_event: Vec<u32>,
    /// The blocks whose id is not simply their number. Most traces have none.
    renumbered: HashMap<u64, u32>,
    streams: HashMap<u64, u16>,
    live_bytes: u64,
}

impl Rows {
    pub(super) fn alloc(&mut self, line: u32, id: u64, bytes: u64, stream: u64) -> Result<(), Cause> {
        if let Some(block) = self.block(id) {
            let earlier = self.trace.line(self.last_event[block] as usize);
            return Err(format!("id {id} is allocated twice; it was already used on line {earlier}"));
        }
        self.trace.allocated_bytes = input::add_block(self.trace.allocated_bytes, bytes)?;
        let stream = self.stream(stream)?;
        let block = self.trace.ids.len() as u32;
        if id != u64::from(block) {
            self.renumbered.try_reserve(1).map_err(input::no_memory)?;
            self.renumbered.insert(id, block);
        }
        input::push(&mut self.trace.ids, id)?;
        input::push(&mut self.last_event, self.trace.events.len() as u32)?;
        self.live_bytes += bytes;
        self.trace.peak_bytes = self.trace.peak_bytes.max(self.live_bytes);
        self.push(line, Event::Alloc { block, bytes, stream })
    }

    /// `size` and `on` are the row's bytes and stream, which it may leave empty.
    pub(super) fn free(
        &mut self,
        line: u32,
        id: u64,
        size: Option<u64>,
        on: Option<u64>,
    ) -> Result<(), Cause> {
        let index = self.block(id).ok_or_else(|| format!("id {id} is freed but was never allocated"))?;
        let last = self.last_event[index] as usize;
        let Event::Alloc { block, bytes, stream } = self.trace.events[last] else {
            return Err(format!(
                "id {id} is freed twice; the first free is on line {}",
                self.trace.line(last)
            ));
        };
        if let Some(size) = size.filter(|&size| size != bytes && size != 0) {
            return Err(format!("id {id} is freed with {size} bytes but was allocated with {bytes}"));
        }
        let stream = on.map_or(Ok(stream), |on| self.stream(on))?;
        self.last_event[index] = self.trace.events.len() as u32;
        self.live_bytes -= bytes;
        self.push(line, Event::Free { block, bytes, stream })
    }

    pub(super) fn step(&mut self, line: u32) -> Result<(), Cause> {
        self.trace.steps += 1;
        self.push(line, Event::Step)
    }

    pub(super) fn finish(self) -> AllocTrace {
        self.trace
    }

    fn push(&mut self, line: u32, event: Event) -> Result<(), Cause> {
        input::push(&mut self.trace.events, event)?;
        input::push(&mut self.trace.lines, line)
    }

    fn block(&self, id: u64) -> Option<usize> {
        let own = usize::try_from(id).ok().filter(|&block| self.trace.ids.get(block) == Some(&id));
        own.or_else(|| self.renumbered.get(&id).map(|&block| block as usize))
    }

    fn stream(&mut self, label: u64) -> Result<u16, Cause> {
        if let Some(&stream) = self.streams.get(&label) {
            return Ok(stream);
        }
        let stream = u16::try_from(self.streams.len())
            .map_err(|_| "the trace has more than the limit of 65536 streams")?;
        self.streams.insert(label, stream);
        self.trace.streams.push(label);
        Ok(stream)
    }
}
