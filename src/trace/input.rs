//! What the readers share: their limits, and opening a file.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use crate::{Error, Result};

/// The most lines in a trace. Keeps every index within 32 bits.
pub(super) const MAX_LINES: u32 = 100_000_000;
/// The longest line. Bounds what a file without line ends can make us buffer.
pub(super) const MAX_LINE_BYTES: usize = 16 << 20;
/// The largest block or tensor, 1 PiB.
pub(super) const MAX_BLOCK_BYTES: u64 = 1 << 50;
/// The most that a trace may allocate in all, 4 EiB. No sum or difference of its sizes overflows.
pub(super) const MAX_TOTAL_BYTES: u64 = 1 << 62;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
pub(super) const BARE_CR: &str = "lines end in a bare CR; save the trace with LF or CRLF";
pub(super) const BINARY: &str = "the file is not UTF-8 text: it holds zero bytes";

/// Why a line is wrong. The reader adds which line, and which file.
pub(super) type Cause = String;

/// Adds a block to the bytes that a trace has allocated so far.
pub(super) fn add_block(total: u64, bytes: u64) -> Result<u64, Cause> {
    if bytes > MAX_BLOCK_BYTES {
        return Err(format!("{bytes} bytes in one block is beyond the limit of 1 PiB"));
    }
    let total = total + bytes;
    if total > MAX_TOTAL_BYTES {
        return Err("the trace allocates more than the limit of 4 EiB in all".into());
    }
    Ok(total)
}

/// For a table that could not grow. The tables that grow with a file all ask first, so that none aborts.
#[cold]
pub(super) fn no_memory<E>(_: E) -> Cause {
    "there is not enough memory to read on".into()
}

#[inline]
pub(super) fn push<T>(table: &mut Vec<T>, item: T) -> Result<(), Cause> {
    table.try_reserve(1).map_err(no_memory)?;
    table.push(item);
    Ok(())
}

/// Runs `read` on a file, and names the file in any error.
pub(super) fn read_file<T>(path: &Path, read: impl FnOnce(File) -> Result<T>) -> Result<T> {
    File::open(path).map_err(Error::from).and_then(read).map_err(|error| error.in_file(path))
}

pub(super) fn too_long(line: u64) -> Error {
    Error::format(Some(line), format!("the line is longer than the limit of {} MiB", MAX_LINE_BYTES >> 20))
}

/// A line number, if it is within the limit.
pub(super) fn checked_line(line: u64) -> Result<u32> {
    u32::try_from(line).ok().filter(|&line| line <= MAX_LINES).ok_or_else(|| {
        Error::format(Some(line), format!("the trace is longer than the limit of {MAX_LINES} lines"))
    })
}

/// The lines of a text that hold anything, without byte order marks.
pub(super) struct Lines<R> {
    reader: BufReader<R>,
    buffer: Vec<u8>,
    number: u32,
}

impl<R: Read> Lines<R> {
    pub(super) fn new(reader: R) -> Self {
        Self { reader: BufReader::with_capacity(64 << 10, reader), buffer: Vec::new(), number: 0 }
    }

    /// The next line and its number, counted from 1.
    pub(super) fn next(&mut self) -> Result<Option<(u32, &[u8])>> {
        loop {
            self.buffer.clear();
            let mut limited = self.reader.by_ref().take(MAX_LINE_BYTES as u64 + 1);
            if limited.read_until(b'\n', &mut self.buffer)? == 0 {
                return Ok(None);
            }
            self.number = checked_line(u64::from(self.number) + 1)?;
            if self.buffer.len() > MAX_LINE_BYTES {
                return Err(too_long(self.number.into()));
            }
            if self.number == 1 && matches!(self.buffer[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
                return Err(Error::format(Some(1), "the text is UTF-16; save it as UTF-8"));
            }
            let start = if self.buffer.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
            if !self.buffer[start..].iter().all(u8::is_ascii_whitespace) {
                return Ok(Some((self.number, &self.buffer[start..])));
            }
        }
    }

    /// Whatever follows the last line returned.
    pub(super) fn rest(self) -> BufReader<R> {
        self.reader
    }
}
