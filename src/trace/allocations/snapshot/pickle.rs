//! Pickles of plain data, protocols 2 to 5. No opcode that imports or calls is implemented.
//!
//! An object that the pickle shares stays one object. The pickle crates copy it for each use, and a
//! snapshot uses each frame thousands of times.

use std::cell::Cell;
use std::io::{self, BufReader, Read};

use crate::trace::input::{self, Cause, MAX_LINE_BYTES};
use crate::trace::names::Names;

/// The most that a pickle may take here, by the prices below. It keeps every index within 30 bits.
const MAX_BYTES: u64 = 4 << 30;
/// It may take this much, and [`BYTES_PER_FILE_BYTE`] more for each byte of the file as stored. Only a gzip file
/// that is nearly all repetition asks for more.
const SPARE_BYTES: u64 = 512 << 20;
const BYTES_PER_FILE_BYTE: u64 = 256;
pub(super) const TOO_DENSE: &str =
    "it unpacks to more than the limit of 512 MiB beyond 256 times its size; gunzip it first";
/// An opcode leaves at most one handle.
const OPCODE_BYTES: u64 = 4;
const NUMBER_BYTES: u64 = 8;
const CONTAINER_BYTES: u64 = 48;
const NEW_TEXT_BYTES: u64 = 24;
/// Text that was seen before takes only time, so it is this many times cheaper.
const OLD_TEXT_DISCOUNT: u64 = 8;
/// Marks nest as deep as containers do.
const MAX_DEPTH: usize = 1000;

/// A handle to a value of a [`Pickle`]: two bits of kind, and the number itself or its index in a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Value(u32);

impl Value {
    const SMALL: u32 = 0;
    const LARGE: u32 = 1;
    const TEXT: u32 = 2;
    const CONTAINER: u32 = 3;
    /// None, a float or a negative number: nothing that a snapshot needs.
    const OTHER: Self = Self(u32::MAX);

    fn new(kind: u32, index: usize) -> Self {
        Self((index as u32) << 2 | kind)
    }

    fn index(self, kind: u32) -> Option<usize> {
        (self.0 & 3 == kind).then_some(self.0 as usize >> 2)
    }
}

struct Container {
    is_dict: bool,
    /// For a dict, keys and values in turn.
    items: Vec<Value>,
}

#[derive(Default)]
pub(super) struct Pickle {
    numbers: Vec<u64>,
    texts: Names,
    containers: Vec<Container>,
    /// What is left of the memory that its file allows.
    pub spare_bytes: u64,
}

impl Pickle {
    /// Reads one, and returns it with its outermost value. `file_bytes` counts what the reader has taken of the file.
    pub(super) fn read(reader: &mut dyn Read, file_bytes: &Cell<u64>) -> Result<(Self, Value), Cause> {
        let mut machine = Machine {
            reader: BufReader::with_capacity(64 << 10, reader),
            pickle: Self::default(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: Vec::new(),
            buffer: Vec::new(),
            spent_bytes: 0,
        };
        machine.run(file_bytes).map(|top| (machine.pickle, top))
    }

    pub(super) fn number(&self, value: Value) -> Option<u64> {
        let large = || value.index(Value::LARGE).map(|index| self.numbers[index]);
        value.index(Value::SMALL).map(|number| number as u64).or_else(large)
    }

    pub(super) fn text(&self, value: Value) -> Option<&str> {
        value.index(Value::TEXT).map(|index| self.texts.get(index as u32))
    }

    /// The handle that this text has wherever it appears, if it does.
    pub(super) fn find(&self, text: &str) -> Option<Value> {
        self.texts.find(text).map(|index| Value::new(Value::TEXT, index as usize))
    }

    /// The items of a list, tuple or set.
    pub(super) fn list(&self, value: Value) -> Option<&[Value]> {
        self.container(value).filter(|found| !found.is_dict).map(|found| &found.items[..])
    }

    pub(super) fn dict(&self, value: Value) -> Option<&[[Value; 2]]> {
        self.container(value).filter(|found| found.is_dict).map(|found| found.items.as_chunks().0)
    }

    fn container(&self, value: Value) -> Option<&Container> {
        self.containers.get(value.index(Value::CONTAINER)?)
    }
}

struct Machine<'a> {
    reader: BufReader<&'a mut dyn Read>,
    pickle: Pickle,
    stack: Vec<Value>,
    /// The stack's height at each open mark.
    marks: Vec<usize>,
    memo: Vec<Value>,
    buffer: Vec<u8>,
    spent_bytes: u64,
}

impl Machine<'_> {
    fn run(&mut self, file_bytes: &Cell<u64>) -> Result<Value, Cause> {
        loop {
            self.spent_bytes += OPCODE_BYTES;
            if self.spent_bytes >= MAX_BYTES {
                return Err("the snapshot would take more than the limit of 4 GiB in memory".into());
            }
            let allowed_bytes = SPARE_BYTES + BYTES_PER_FILE_BYTE * file_bytes.get();
            self.pickle.spare_bytes = allowed_bytes.checked_sub(self.spent_bytes).ok_or(TOO_DENSE)?;
            let [opcode] = self.bytes()?;
            if opcode == b'.' {
                return self.top();
            }
            if let Some(value) = self.execute(opcode)? {
                input::push(&mut self.stack, value)?;
            }
        }
    }

    /// Returns what the opcode puts on the stack. The names are those of Python's `pickletools`.
    #[inline]
    fn execute(&mut self, opcode: u8) -> Result<Option<Value>, Cause> {
        let height = self.stack.len();
        let below = |count| height.checked_sub(count).ok_or_else(damaged);
        match opcode {
            0x80 => self.bytes::<1>().map(|_| None), // PROTO
            0x95 => self.bytes::<8>().map(|_| None), // FRAME
            b'(' if self.marks.len() == MAX_DEPTH => Err(format!("it nests beyond the limit of {MAX_DEPTH}")),
            b'(' => input::push(&mut self.marks, height).map(|()| None), // MARK

            0x94 => self.remember(self.memo.len() as u64), // MEMOIZE
            b'q' => self.unsigned::<1>().and_then(|slot| self.remember(slot)), // BINPUT
            b'r' => self.unsigned::<4>().and_then(|slot| self.remember(slot)), // LONG_BINPUT
            b'h' => self.unsigned::<1>().and_then(|slot| self.recall(slot)), // BINGET
            b'j' => self.unsigned::<4>().and_then(|slot| self.recall(slot)), // LONG_BINGET

            b'N' => Ok(Some(Value::OTHER)),                        // NONE
            b'G' => self.bytes::<8>().map(|_| Some(Value::OTHER)), // BINFLOAT
            0x88 | 0x89 => self.number((opcode == 0x88).into()),   // NEWTRUE, NEWFALSE
            b'K' => self.unsigned::<1>().and_then(|n| self.number(n.into())), // BININT1
            b'M' => self.unsigned::<2>().and_then(|n| self.number(n.into())), // BININT2
            b'J' => self.bytes().and_then(|n| self.number(i32::from_le_bytes(n).into())), // BININT
            0x8a => self.unsigned::<1>().and_then(|len| self.long(len)), // LONG1

            0x8c | b'U' | b'C' => self.unsigned::<1>().and_then(|len| self.text(len)), // SHORT_BINUNICODE and kin
            b'X' | b'T' | b'B' => self.unsigned::<4>().and_then(|len| self.text(len)), // BINUNICODE and kin

            b'}' => self.container(true, height), // EMPTY_DICT
            b']' | b')' | 0x8f => self.container(false, height), // EMPTY_LIST, EMPTY_TUPLE, EMPTY_SET
            0x85..=0x87 => self.container(false, below(usize::from(opcode - 0x84))?), // TUPLE1 to TUPLE3
            b't' | 0x91 => self.mark().and_then(|start| self.container(false, start)), // TUPLE, FROZENSET
            b'a' => self.extend(false, below(1)?), // APPEND
            b's' => self.extend(true, below(2)?), // SETITEM
            b'e' | 0x90 => self.mark().and_then(|start| self.extend(false, start)), // APPENDS, ADDITEMS
            b'u' => self.mark().and_then(|start| self.extend(true, start)), // SETITEMS

            b'c' | b'i' | b'o' | b'R' | b'b' | b'P' | b'Q' | 0x81..=0x84 | 0x92 | 0x93 => {
                Err("this pickle imports or calls Python code, which a snapshot does not; none was run"
                    .into())
            }
            _ => Err(format!("the pickle is damaged, or is not plain data: it has the opcode {opcode:#04x}")),
        }
    }

    #[inline]
    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Cause> {
        let mut bytes = [0; N];
        self.reader.read_exact(&mut bytes).map_err(unreadable)?;
        Ok(bytes)
    }

    #[inline]
    fn unsigned<const N: usize>(&mut self) -> Result<u64, Cause> {
        let mut wide = [0; 8];
        wide[..N].copy_from_slice(&self.bytes::<N>()?);
        Ok(u64::from_le_bytes(wide))
    }

    fn fill_buffer(&mut self, len: u64) -> Result<(), Cause> {
        if len > MAX_LINE_BYTES as u64 {
            return Err(format!("a string is longer than the limit of {} MiB", MAX_LINE_BYTES >> 20));
        }
        self.spent_bytes += len / OLD_TEXT_DISCOUNT;
        self.buffer.resize(len as usize, 0);
        self.reader.read_exact(&mut self.buffer).map_err(unreadable)
    }

    fn top(&self) -> Result<Value, Cause> {
        self.stack.last().copied().ok_or_else(damaged)
    }

    fn mark(&mut self) -> Result<usize, Cause> {
        self.marks.pop().filter(|&start| start <= self.stack.len()).ok_or_else(damaged)
    }

    /// Writers number their slots in order, from 0 or from 1.
    fn remember(&mut self, slot: u64) -> Result<Option<Value>, Cause> {
        let value = self.top()?;
        if slot == 1 && self.memo.is_empty() {
            self.memo.push(Value::OTHER);
        }
        if slot == self.memo.len() as u64 {
            input::push(&mut self.memo, value)?;
        }
        *self.memo.get_mut(slot as usize).ok_or_else(damaged)? = value;
        Ok(None)
    }

    fn recall(&self, slot: u64) -> Result<Option<Value>, Cause> {
        self.memo.get(slot as usize).map(|&value| Some(value)).ok_or_else(damaged)
    }

    fn number(&mut self, number: i128) -> Result<Option<Value>, Cause> {
        Ok(Some(match u64::try_from(number) {
            Ok(small @ ..0x4000_0000) => Value::new(Value::SMALL, small as usize),
            Ok(large) => {
                self.spent_bytes += NUMBER_BYTES;
                input::push(&mut self.pickle.numbers, large)?;
                Value::new(Value::LARGE, self.pickle.numbers.len() - 1)
            }
            Err(_) => Value::OTHER,
        }))
    }

    /// A number in two's complement, lowest byte first.
    fn long(&mut self, len: u64) -> Result<Option<Value>, Cause> {
        self.fill_buffer(len)?;
        let mut wide = [if self.buffer.last().is_some_and(|&byte| byte >= 0x80) { 0xff } else { 0 }; 16];
        let Some(low) = wide.get_mut(..self.buffer.len()) else { return Ok(Some(Value::OTHER)) };
        low.copy_from_slice(&self.buffer);
        self.number(i128::from_le_bytes(wide))
    }

    fn text(&mut self, len: u64) -> Result<Option<Value>, Cause> {
        self.fill_buffer(len)?;
        let (index, is_new) = self.pickle.texts.insert(&String::from_utf8_lossy(&self.buffer))?;
        self.spent_bytes += u64::from(is_new) * (NEW_TEXT_BYTES + len);
        Ok(Some(Value::new(Value::TEXT, index as usize)))
    }

    /// A new container of the stack's values from `start` on.
    fn container(&mut self, is_dict: bool, start: usize) -> Result<Option<Value>, Cause> {
        self.spent_bytes += CONTAINER_BYTES;
        let index = self.pickle.containers.len();
        input::push(&mut self.pickle.containers, Container { is_dict, items: Vec::new() })?;
        self.pour(start, index)?;
        Ok(Some(Value::new(Value::CONTAINER, index)))
    }

    /// Adds the stack's values from `start` on to the container below them.
    fn extend(&mut self, is_dict: bool, start: usize) -> Result<Option<Value>, Cause> {
        let target = self.stack[..start].last().and_then(|value| value.index(Value::CONTAINER));
        let is_whole = !is_dict || (self.stack.len() - start).is_multiple_of(2);
        let suits =
            |&index: &usize| self.pickle.containers.get(index).is_some_and(|it| it.is_dict == is_dict);
        self.pour(start, target.filter(|index| is_whole && suits(index)).ok_or_else(damaged)?).map(|()| None)
    }

    fn pour(&mut self, start: usize, container: usize) -> Result<(), Cause> {
        let items = &mut self.pickle.containers[container].items;
        items.try_reserve(self.stack.len() - start).map_err(input::no_memory)?;
        items.extend(self.stack.drain(start..));
        Ok(())
    }
}

#[cold]
fn damaged() -> Cause {
    "the pickle is damaged".into()
}

#[cold]
pub(super) fn unreadable(error: io::Error) -> Cause {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => "the snapshot is cut short".into(),
        _ => error.to_string(),
    }
}
