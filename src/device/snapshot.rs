//! The allocator's state in the format of PyTorch's memory viewer.

use std::collections::VecDeque;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::{Error, Result};

/// The viewer joins only the segments of one stream.
const SEGMENT_STREAM: usize = 0;

/// The segments and blocks of one moment, and the actions that led to it.
///
/// It shows physical memory, so a block that was stitched from scattered pages appears as its pieces.
/// Streams are numbered from 0, and a dropped stream's number is used again. Memory passes between them,
/// so all segments are shown as stream 0's. There are no stack frames.
///
/// ```
/// use tensorheap::device::{CachingAllocator, DeviceOptions, SimulatedDriver};
///
/// let options = DeviceOptions::new().history_entries(100_000);
/// let allocator = CachingAllocator::with_options(SimulatedDriver::new(), options);
/// let block = allocator.add_stream(0).allocate(1 << 30)?;
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("memory.pickle");
/// allocator.snapshot().save(path)?;
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Snapshot {
    device: usize,
    segments: Vec<Segment>,
    history: Vec<Entry>,
}

#[derive(Clone, Debug)]
pub(super) struct Segment {
    pub address: u64,
    pub is_small: bool,
    pub is_expandable: bool,
    /// They tile the segment, from its address up.
    pub blocks: Vec<Piece>,
}

#[derive(Clone, Debug)]
pub(super) struct Piece {
    pub size: usize,
    pub requested: usize,
    pub state: PieceState,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum PieceState {
    Allocated,
    AwaitingFree,
    Inactive,
}

#[derive(Clone, Debug)]
struct Entry {
    action: &'static str,
    address: u64,
    size: usize,
    stream: usize,
    time_us: u64,
}

/// The latest actions, under PyTorch's names for them.
pub(super) struct History {
    entries: VecDeque<Entry>,
    limit: usize,
    device: usize,
}

impl History {
    pub fn new(limit: usize, device: usize) -> Self {
        Self { entries: VecDeque::new(), limit, device }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.limit > 0
    }

    pub fn note(&mut self, action: &'static str, address: u64, size: usize, stream: usize) {
        if !self.is_on() {
            return;
        }
        if self.entries.len() == self.limit {
            self.entries.pop_front();
        }
        let time_us = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |t| t.as_micros());
        self.entries.push_back(Entry { action, address, size, stream, time_us: time_us as u64 });
    }

    pub fn note_segment(&mut self, action: &'static str, address: u64, size: usize) {
        self.note(action, address, size, SEGMENT_STREAM);
    }

    pub fn snapshot(&self, segments: Vec<Segment>) -> Snapshot {
        Snapshot { device: self.device, segments, history: self.entries.iter().cloned().collect() }
    }
}

impl Snapshot {
    pub(super) fn empty() -> Self {
        History::new(0, 0).snapshot(Vec::new())
    }

    /// The bytes of a file like those of `torch.cuda.memory._dump_snapshot`.
    pub fn to_pickle(&self) -> Vec<u8> {
        let mut pickle = Pickle(Pickle::PROTOCOL_2.to_vec());
        pickle.dict(|top| {
            top.text("segments").list(&self.segments, |out, segment| segment.write(out, self.device));
            top.text("device_traces").list(0..=self.device, |out, device| {
                let history = if device == self.device { &self.history[..] } else { &[] };
                out.list(history, |out, entry| entry.write(out));
            });
        });
        pickle.0.push(Pickle::STOP);
        pickle.0
    }

    /// Writes [`to_pickle`](Self::to_pickle) to a file.
    ///
    /// # Errors
    ///
    /// If the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        std::fs::write(path, self.to_pickle()).map_err(|error| Error::from(error).in_file(path))
    }
}

impl Segment {
    fn write(&self, out: &mut Pickle, device: usize) {
        let total = |counts: fn(PieceState) -> bool| -> usize {
            self.blocks.iter().filter(|block| counts(block.state)).map(|block| block.size).sum()
        };
        out.dict(|out| {
            out.count("device", device);
            out.text("address").int(self.address);
            out.count("total_size", total(|_| true));
            out.count("allocated_size", total(|state| state == PieceState::Allocated));
            out.count("active_size", total(|state| state != PieceState::Inactive));
            out.count("requested_size", self.blocks.iter().map(|block| block.requested).sum());
            out.count("stream", SEGMENT_STREAM);
            out.text("segment_type").text(if self.is_small { "small" } else { "large" });
            out.text("segment_pool_id").int(0).int(0).op(Pickle::PAIR);
            out.text("is_expandable").bool(self.is_expandable);
            out.text("frames").op(Pickle::EMPTY_LIST);
            let mut address = self.address;
            out.text("blocks").list(&self.blocks, |out, block| {
                block.write(out, address);
                address += block.size as u64;
            });
        });
    }
}

impl Piece {
    fn write(&self, out: &mut Pickle, address: u64) {
        out.dict(|out| {
            out.text("address").int(address);
            out.count("size", self.size);
            out.count("requested_size", self.requested);
            out.text("state").text(match self.state {
                PieceState::Allocated => "active_allocated",
                PieceState::AwaitingFree => "active_pending_free",
                PieceState::Inactive => "inactive",
            });
            out.text("frames").op(Pickle::EMPTY_LIST);
        });
    }
}

impl Entry {
    fn write(&self, out: &mut Pickle) {
        out.dict(|out| {
            out.text("action").text(self.action);
            // For a failure, PyTorch keeps the free bytes where other actions keep an address.
            out.text(if self.action == "oom" { "device_free" } else { "addr" }).int(self.address);
            out.count("size", self.size);
            out.count("stream", self.stream);
            out.text("time_us").int(self.time_us);
            out.text("frames").op(Pickle::EMPTY_LIST);
        });
    }
}

/// A writer of the few pickle opcodes that the viewer's own reader knows.
struct Pickle(Vec<u8>);

impl Pickle {
    const PROTOCOL_2: [u8; 2] = [0x80, 2];
    const STOP: u8 = b'.';
    const MARK: u8 = b'(';
    const EMPTY_LIST: u8 = b']';
    const APPENDS: u8 = b'e';
    const EMPTY_DICT: u8 = b'}';
    const SET_ITEMS: u8 = b'u';
    const TEXT: u8 = b'X';
    const INT: u8 = b'J';
    const LONG: u8 = 0x8a;
    const PAIR: u8 = 0x86;
    const TRUE: u8 = 0x88;
    const FALSE: u8 = 0x89;

    fn op(&mut self, opcode: u8) -> &mut Self {
        self.0.push(opcode);
        self
    }

    fn bool(&mut self, value: bool) {
        self.op(if value { Self::TRUE } else { Self::FALSE });
    }

    fn int(&mut self, value: u64) -> &mut Self {
        if let Ok(small) = i32::try_from(value) {
            self.op(Self::INT).0.extend(small.to_le_bytes());
        } else {
            // Two's complement, so there is always room for a clear sign bit.
            let length = value.ilog2() as usize / 8 + 1 + usize::from(value.ilog2() % 8 == 7);
            self.op(Self::LONG).op(length as u8);
            self.0.extend(&u128::from(value).to_le_bytes()[..length]);
        }
        self
    }

    fn text(&mut self, text: &'static str) -> &mut Self {
        self.op(Self::TEXT).0.extend((text.len() as u32).to_le_bytes());
        self.0.extend(text.as_bytes());
        self
    }

    fn count(&mut self, key: &'static str, value: usize) {
        self.text(key).int(value as u64);
    }

    fn dict(&mut self, items: impl FnOnce(&mut Self)) {
        items(self.op(Self::EMPTY_DICT).op(Self::MARK));
        self.op(Self::SET_ITEMS);
    }

    fn list<T>(&mut self, items: impl IntoIterator<Item = T>, mut write: impl FnMut(&mut Self, T)) {
        self.op(Self::EMPTY_LIST).op(Self::MARK);
        items.into_iter().for_each(|item| write(self, item));
        self.op(Self::APPENDS);
    }
}
