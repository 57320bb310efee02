//! The CSV form of an allocation trace, version 1.

use std::io::{self, BufWriter, Read, Write};

use csv::{ByteRecord, Reader, ReaderBuilder, Terminator};

use super::{AllocTrace, Event, Rows};
use crate::trace::input::{self, BARE_CR, Cause, Lines, MAX_LINE_BYTES};
use crate::trace::text::Quoted;
use crate::{Error, Result};

const HEADER: &str = "event,id,bytes,stream";
const DELIMITERS: [u8; 3] = *b",;\t";
/// The most lines above the header, not counting blank ones.
const MAX_PREAMBLE_LINES: usize = 1000;

pub(super) fn read(reader: &mut dyn Read) -> Result<AllocTrace> {
    let mut lines = Lines::new(reader);
    let (header_line, columns) = header(&mut lines)?;

    // With a line end after the last row too, the parser always stops just past the row's own line.
    let mut parser = parser(columns.delimiter, lines.rest().chain(&b"\n"[..]).take(0));
    let mut record = ByteRecord::new();
    let mut rows = Rows::default();
    loop {
        let next_line = header_line + parser.position().line();
        parser.get_mut().set_limit(MAX_LINE_BYTES as u64);
        let more = parser.read_byte_record(&mut record).map_err(io::Error::from)?;
        if parser.get_ref().limit() == 0 {
            return Err(input::too_long(next_line));
        }
        if !more {
            return Ok(rows.finish());
        }
        // A stray quote would swallow the rows after it.
        if record.as_slice().contains(&b'\n') {
            return Err(Error::format(Some(next_line), "a quote is not closed on its line"));
        }
        let line = input::checked_line(header_line + parser.position().line() - 1)?;
        columns.add(&record, line, &mut rows).map_err(|cause| Error::format(Some(line.into()), cause))?;
    }
}

/// Finds the header, below whatever title, comments or empty rows a spreadsheet put above it.
fn header(lines: &mut Lines<&mut dyn Read>) -> Result<(u64, Columns)> {
    let (mut first, mut nearest) = (None, None);
    for _ in 0..=MAX_PREAMBLE_LINES {
        let Some((line, text)) = lines.next()? else { break };
        let refuse = |cause| Error::format(Some(line.into()), cause);
        match Columns::find(text) {
            Ok(Some(columns)) => return Ok((line.into(), columns)),
            Ok(None) => _ = first.get_or_insert_with(|| refuse(not_a_header(text))),
            Err(cause) => _ = nearest.get_or_insert_with(|| refuse(cause)),
        }
        // To skip a row would lose it.
        if is_row(text) {
            break;
        }
    }
    let empty = || Error::format(Some(1), format!("the trace is empty; it should start with {HEADER}"));
    Err(nearest.or(first).unwrap_or_else(empty))
}

/// Whether a line is an event, alone or with a number. A title or comment may mention events too.
fn is_row(text: &[u8]) -> bool {
    let cells = || text.split(|byte| DELIMITERS.contains(byte)).map(bare).filter(|cell| !cell.is_empty());
    let is_event =
        |cell: &[u8]| [&b"alloc"[..], b"free", b"step"].iter().any(|e| e.eq_ignore_ascii_case(cell));
    let has_number = cells().any(|cell| number("", cell).is_ok());
    !text.starts_with(b"#") && cells().any(is_event) && (has_number || cells().count() == 1)
}

fn not_a_header(text: &[u8]) -> Cause {
    let found = String::from_utf8_lossy(text.trim_ascii());
    let hint = if found.starts_with('{') { "; an operator trace is for `estimate`" } else { "" };
    format!("expected a header such as {HEADER}, found {}{hint}", Quoted(&found))
}

fn parser<R: Read>(delimiter: u8, text: R) -> Reader<R> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .terminator(Terminator::Any(b'\n'))
        .has_headers(false)
        .flexible(true)
        .from_reader(text)
}

/// A cell without its spaces, and without the quotes that the parser leaves after a space.
fn bare(cell: &[u8]) -> &[u8] {
    match cell.trim_ascii() {
        [b'"', inner @ .., b'"'] => inner.trim_ascii(),
        cell => cell,
    }
}

/// Where the header put each column.
struct Columns {
    delimiter: u8,
    count: usize,
    event: usize,
    id: usize,
    bytes: usize,
    stream: Option<usize>,
}

impl Columns {
    /// `None` for a line that is not meant as a header.
    fn find(header: &[u8]) -> Result<Option<Self>, Cause> {
        if header.contains(&0) {
            return Err(input::BINARY.into());
        }
        if header.trim_ascii().contains(&b'\r') {
            return Err(BARE_CR.into());
        }
        for delimiter in DELIMITERS {
            let Some(Ok(names)) = parser(delimiter, header).into_byte_records().next() else { continue };
            let column = |name: &str| {
                let mut found =
                    (0..names.len()).filter(|&i| bare(&names[i]).eq_ignore_ascii_case(name.as_bytes()));
                match (found.next(), found.next()) {
                    (first, None) => Ok(first),
                    _ => Err(format!("the header has two columns named \"{name}\"")),
                }
            };
            let required = |name| column(name)?.ok_or_else(|| format!("the header has no column \"{name}\""));
            if let Some(event) = column("event")? {
                let (id, bytes, stream) = (required("id")?, required("bytes")?, column("stream")?);
                return Ok(Some(Self { delimiter, count: names.len(), event, id, bytes, stream }));
            }
        }
        Ok(None)
    }

    fn add(&self, record: &ByteRecord, line: u32, rows: &mut Rows) -> Result<(), Cause> {
        let blank_from = |first| record.iter().skip(first).all(|cell| bare(cell).is_empty());
        let miscounted = || format!("the row has {} cells but the header has {}", record.len(), self.count);
        if record.len() > self.count && !blank_from(self.count) {
            return Err(miscounted());
        }
        let cell = |column| record.get(column).map_or(&[][..], bare);
        let id = || number("id", cell(self.id))?.ok_or_else(|| Cause::from("the id is missing"));
        let bytes = || number("bytes", cell(self.bytes));
        let stream = || number("stream", self.stream.map_or(&[], cell));

        let event = cell(self.event);
        if event.eq_ignore_ascii_case(b"alloc") {
            let (id, bytes) = (id()?, bytes()?.ok_or("an alloc needs its bytes")?);
            // A file that was cut short may have lost digits of the size.
            if self.stream.is_some_and(|stream| stream >= record.len()) {
                return Err(miscounted());
            }
            rows.alloc(line, id, bytes, stream()?.unwrap_or(0))
        } else if event.eq_ignore_ascii_case(b"free") {
            rows.free(line, id()?, bytes()?, stream()?)
        } else if event.eq_ignore_ascii_case(b"step") {
            rows.step(line)
        } else if blank_from(0) {
            Ok(())
        } else {
            Err(format!("the event {} is not alloc, free or step", Quoted(&String::from_utf8_lossy(event))))
        }
    }
}

/// A whole number, or `None` for an empty cell.
fn number(column: &str, cell: &[u8]) -> Result<Option<u64>, Cause> {
    if cell.is_empty() {
        return Ok(None);
    }
    // pandas writes `4096.0` in a column that has gaps. Three zeros could be a group of thousands.
    let digits = cell.strip_suffix(b".0").or_else(|| cell.strip_suffix(b".00")).unwrap_or(cell);
    let parse = |text: &str| text.parse().ok().or_else(|| scientific(text));
    str::from_utf8(digits).ok().and_then(parse).map(Some).ok_or_else(|| {
        let found = String::from_utf8_lossy(cell);
        format!("{column} must be a whole number below 2^64 with all its digits, not {}", Quoted(&found))
    })
}

/// A number such as `3.7632E+04`, if it shows every digit down to the units.
fn scientific(text: &str) -> Option<u64> {
    let (mantissa, exponent) = text.split_once(['e', 'E'])?;
    let (whole, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let (shifted, rest) = fraction.split_at_checked(exponent.parse().ok()?)?;
    let is_exact = whole.len() == 1 && rest.bytes().all(|digit| digit == b'0');
    is_exact.then(|| format!("{whole}{shifted}").parse().ok())?
}

pub(super) fn write(
    events: &[Event],
    ids: &[u64],
    streams: &[u64],
    writer: &mut dyn Write,
) -> io::Result<()> {
    let mut out = BufWriter::new(writer);
    writeln!(out, "{HEADER}")?;
    for event in events {
        match *event {
            Event::Alloc { block, bytes, stream } => {
                writeln!(out, "alloc,{},{bytes},{}", ids[block as usize], streams[usize::from(stream)])
            }
            Event::Free { block, stream, .. } => {
                writeln!(out, "free,{},,{}", ids[block as usize], streams[usize::from(stream)])
            }
            Event::Step => writeln!(out, "step,,,"),
        }?;
    }
    out.flush()
}
