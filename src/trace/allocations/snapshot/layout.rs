//! The layouts in which PyTorch has written snapshots, read into one form.

use std::collections::BTreeMap;

use hashbrown::{HashMap, HashSet};

use super::pickle::{Pickle, TOO_DENSE, Value};
use super::stacks::{Frame, Stack, Stacks};
use crate::trace::input::{self, Cause};

/// Each look-up goes through a dict's keys, and a dict may be shared.
const MAX_KEYS: usize = 256;
const MAX_DEVICES: usize = 1024;
/// About what an event or block takes by the time it is explained, even if it shares its dict.
const ENTRY_BYTES: u64 = 128;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Alloc,
    Free,
    Reserve,
    Release,
    /// Its address is the memory that the driver had left.
    Fail,
    Other,
}

/// An event of the history, or a block that is live at the end.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub action: Action,
    pub address: u64,
    pub bytes: u64,
    pub stream: u64,
    pub stack: Stack,
}

/// What a snapshot says of one device.
#[derive(Default)]
pub(super) struct Record {
    pub history: Vec<Entry>,
    pub final_blocks: Vec<Entry>,
    pub final_reserved_bytes: u64,
    pub is_expandable: bool,
}

macro_rules! keys {
    ($($key:ident)*) => {
        struct Keys { $($key: Key),* }

        impl Keys {
            fn of(pickle: &Pickle) -> Self {
                Self { $($key: Key(stringify!($key), pickle.find(stringify!($key)))),* }
            }
        }
    };
}

keys!(segments device_traces device address total_size stream is_expandable blocks size requested_size state
    history real_size frames filename line name action addr device_free);

/// A key's name, and its handle if the pickle has it anywhere.
#[derive(Clone, Copy)]
struct Key(&'static str, Option<Value>);

#[derive(Clone, Copy)]
struct Dict<'a> {
    pickle: &'a Pickle,
    /// What it is, for errors.
    what: &'static str,
    entries: &'a [[Value; 2]],
}

impl<'a> Dict<'a> {
    fn new(pickle: &'a Pickle, what: &'static str, value: Value) -> Result<Self, Cause> {
        match pickle.dict(value) {
            Some(entries) if entries.len() <= MAX_KEYS => Ok(Self { pickle, what, entries }),
            Some(_) => Err(format!("{what} has more than the limit of {MAX_KEYS} keys")),
            None => Err(format!("this pickle is no memory snapshot: {what} is not a dict")),
        }
    }

    fn get(self, key: Key) -> Option<Value> {
        self.entries.iter().rev().find(|[name, _]| Some(*name) == key.1).map(|&[_, value]| value)
    }

    fn number(self, key: Key) -> Option<u64> {
        self.pickle.number(self.get(key)?)
    }

    fn text(self, key: Key) -> Option<&'a str> {
        self.pickle.text(self.get(key)?)
    }

    fn required(self, key: Key) -> Result<u64, Cause> {
        self.number(key).ok_or_else(|| self.lacks(key))
    }

    fn lacks(self, key: Key) -> Cause {
        format!("this pickle is no memory snapshot: {} has no valid \"{}\"", self.what, key.0)
    }
}

/// The record of each device that has segments or history, by its index.
pub(super) fn read(pickle: &Pickle, top: Value) -> Result<(BTreeMap<usize, Record>, Stacks), Cause> {
    let (keys, stacks, spare_bytes) = (Keys::of(pickle), Stacks::default(), pickle.spare_bytes);
    let mut reader =
        Reader { pickle, keys, stacks, spare_bytes, seen: HashSet::new(), known: HashMap::new() };
    let mut devices = BTreeMap::<_, Record>::new();
    // `torch.cuda.memory_snapshot()` is the segments alone.
    let (mut segments, mut histories) = (top, None);
    if pickle.list(top).is_none() {
        let top = Dict::new(pickle, "its outermost value", top)?;
        segments = top.get(reader.keys.segments).ok_or_else(|| top.lacks(reader.keys.segments))?;
        histories = top.get(reader.keys.device_traces);
    }
    let checked = |device: u64| {
        let index = usize::try_from(device).ok().filter(|&index| index < MAX_DEVICES);
        index.ok_or_else(|| format!("device {device} is beyond the limit of {MAX_DEVICES} devices"))
    };
    for &segment in reader.items(segments)? {
        let segment = Dict::new(pickle, "a segment", segment)?;
        let device = checked(segment.number(reader.keys.device).unwrap_or(0))?;
        reader.segment(segment, devices.entry(device).or_default())?;
    }
    for (device, &history) in (0..).zip(histories.map_or(Ok(&[][..]), |list| reader.items(list))?) {
        for &event in reader.items(history)? {
            reader
                .event(Dict::new(pickle, "an event", event)?, devices.entry(checked(device)?).or_default())?;
        }
    }
    Ok((devices, reader.stacks))
}

struct Reader<'a> {
    pickle: &'a Pickle,
    keys: Keys,
    stacks: Stacks,
    spare_bytes: u64,
    /// The lists of segments, blocks and events that have been read.
    seen: HashSet<Value>,
    /// By their lists of frames, which may be shared too.
    known: HashMap<Value, Stack>,
}

impl<'a> Reader<'a> {
    /// A list that may appear only once. Otherwise a small file could hold any number of events.
    fn items(&mut self, list: Value) -> Result<&'a [Value], Cause> {
        let items = self.pickle.list(list).ok_or("this pickle is no memory snapshot: a list is missing")?;
        self.spare_bytes = self.spare_bytes.checked_sub(ENTRY_BYTES * items.len() as u64).ok_or(TOO_DENSE)?;
        self.seen.try_reserve(1).map_err(input::no_memory)?;
        if !items.is_empty() && !self.seen.insert(list) {
            return Err("the same list of blocks or events appears twice".into());
        }
        Ok(items)
    }

    fn segment(&mut self, segment: Dict<'a>, record: &mut Record) -> Result<(), Cause> {
        let total_bytes = segment.required(self.keys.total_size)?;
        record.final_reserved_bytes = input::add_block(record.final_reserved_bytes, total_bytes)?;
        record.is_expandable |= segment.number(self.keys.is_expandable) == Some(1);
        let mut address = segment.required(self.keys.address)?;
        let stream = segment.number(self.keys.stream).unwrap_or(0);
        for &block in
            self.items(segment.get(self.keys.blocks).ok_or_else(|| segment.lacks(self.keys.blocks))?)?
        {
            let (block, keys) = (Dict::new(self.pickle, "a block", block)?, &self.keys);
            let size = block.required(keys.size)?;
            address = block.number(keys.address).unwrap_or(address);
            if block.text(keys.state).ok_or_else(|| block.lacks(keys.state))? != "inactive" {
                // Until 2023, the frames and the request were one level down.
                let past = block.get(keys.history).and_then(|list| self.pickle.list(list)?.first());
                let origin =
                    past.map_or(Ok(block), |&past| Dict::new(self.pickle, "a block's history", past))?;
                let bytes =
                    block.number(keys.requested_size).or(origin.number(keys.real_size)).unwrap_or(size);
                let entry =
                    Entry { action: Action::Alloc, address, bytes, stream, stack: self.stack(origin)? };
                input::push(&mut record.final_blocks, entry)?;
            }
            address = address.wrapping_add(size);
        }
        Ok(())
    }

    fn event(&mut self, event: Dict<'a>, record: &mut Record) -> Result<(), Cause> {
        let keys = &self.keys;
        let name = event.text(keys.action).ok_or_else(|| event.lacks(keys.action))?;
        record.is_expandable |= name == "segment_map";
        let action = match name {
            "alloc" => Action::Alloc,
            "free_completed" | "free" => Action::Free,
            "segment_alloc" | "segment_map" => Action::Reserve,
            "segment_free" | "segment_unmap" => Action::Release,
            "oom" => Action::Fail,
            _ => Action::Other,
        };
        let mut entry = Entry { action, address: 0, bytes: 0, stream: 0, stack: Stack::default() };
        if action != Action::Other {
            entry.address =
                event.required(if action == Action::Fail { keys.device_free } else { keys.addr })?;
            entry.bytes = event.required(keys.size)?;
            entry.stream = event.number(keys.stream).unwrap_or(0);
        }
        if matches!(action, Action::Alloc | Action::Fail) {
            entry.stack = self.stack(event)?;
        }
        input::push(&mut record.history, entry)
    }

    fn stack(&mut self, owner: Dict<'a>) -> Result<Stack, Cause> {
        let (pickle, keys) = (self.pickle, &self.keys);
        let found = owner.get(keys.frames).and_then(|list| Some((list, pickle.list(list)?)));
        let Some((list, frames @ [_, ..])) = found else { return Ok(Stack::default()) };
        if let Some(&stack) = self.known.get(&list) {
            return Ok(stack);
        }
        let stack = self.stacks.summarise(frames, |frame| {
            let frame = Dict::new(pickle, "a frame", frame)?;
            let text = |key| frame.get(key).and_then(|value| Some((value, pickle.text(value)?)));
            Ok(text(keys.filename).zip(text(keys.name)).map(|(file, function)| Frame {
                file,
                function,
                line: frame.number(keys.line).unwrap_or(0),
            }))
        })?;
        self.known.try_reserve(1).map_err(input::no_memory)?;
        self.known.insert(list, stack);
        Ok(stack)
    }
}
