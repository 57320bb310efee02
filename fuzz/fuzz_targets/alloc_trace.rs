//! Allocation traces: any text is refused with its line, or read as a plain model of the format reads it.

#![no_main]

use std::collections::HashMap;

use arbitrary::Arbitrary;
use tensorheap::trace::AllocTrace;

mod trace_text;

#[derive(Arbitrary, Debug)]
enum Row {
    Alloc { id: u8, bytes: u16, shift: u8, stream: u8 },
    Free { id: u8 },
    Step,
    Blank,
}

#[derive(Arbitrary, Debug)]
struct Case {
    style: trace_text::Style,
    delimiter: u8,
    column_shift: u8,
    quoted: bool,
    /// The fewer ids there are, the more rows meet on one.
    id_shift: u8,
    #[arbitrary(with = trace_text::all_that_follow)]
    rows: Vec<Row>,
}

impl Row {
    fn cells(&self) -> [String; 4] {
        let (event, id, bytes, stream) = match *self {
            Self::Alloc { id, stream, .. } => ("alloc", Some(id), Some(self.bytes()), Some(stream % 4)),
            Self::Free { id } => ("free", Some(id), None, None),
            Self::Step => ("step", None, None, None),
            Self::Blank => ("", None, None, None),
        };
        let cell = |number: Option<u64>| number.map(|number| number.to_string()).unwrap_or_default();
        [event.into(), cell(id.map(u64::from)), cell(bytes), cell(stream.map(u64::from))]
    }

    fn bytes(&self) -> u64 {
        if let Self::Alloc { bytes, shift, .. } = *self { u64::from(bytes) << (shift % 40) } else { 0 }
    }
}

impl Case {
    fn text(&self) -> Vec<u8> {
        let header = ["event", "id", "bytes", "stream"].map(String::from);
        self.style.save([header].into_iter().chain(self.rows.iter().map(Row::cells)).map(|mut cells| {
            cells.rotate_left(usize::from(self.column_shift % 4));
            let quote = if self.quoted { "\"" } else { "" };
            let delimiter = [",", ";", "\t", " , "][usize::from(self.delimiter % 4)];
            cells.map(|cell| format!("{quote}{cell}{quote}")).join(delimiter)
        }))
    }

    /// The peak, or the index of the first wrong line, counting the header.
    fn model(&self) -> Result<u64, usize> {
        let (mut blocks, mut peak) = (HashMap::new(), 0);
        for (index, row) in self.rows.iter().enumerate() {
            let right = match row {
                Row::Alloc { id, .. } => {
                    row.bytes() <= 1 << 50 && blocks.insert(id, Some(row.bytes())).is_none()
                }
                Row::Free { id } => blocks.get_mut(id).and_then(Option::take).is_some(),
                Row::Step | Row::Blank => true,
            };
            if !right {
                return Err(index + 1);
            }
            peak = peak.max(blocks.values().flatten().sum());
        }
        Ok(peak)
    }
}

/// What holds for every trace that was accepted.
fn exercise(trace: &AllocTrace) {
    let mut text = Vec::new();
    trace.write(&mut text).unwrap();
    assert_eq!(AllocTrace::read(&text[..]).unwrap().events(), trace.events());
    trace_text::check_plot(&trace.plot("fuzz"));

    // The simulator's time grows with the pages.
    if trace.allocated_bytes() < 1 << 30 {
        let run = trace.simulate(&Default::default()).unwrap();
        assert_eq!(run.peak_requested_bytes, trace.peak_requested_bytes());
        assert!(run.peak_reserved_bytes >= run.peak_requested_bytes);
    }
}

libfuzzer_sys::fuzz_target!(|case: Case| {
    let mut case = case;
    for row in &mut case.rows {
        if let Row::Alloc { id, .. } | Row::Free { id } = row {
            *id >>= case.id_shift % 8;
        }
    }
    let text = case.text();
    let read = trace_text::line_of(AllocTrace::read(&text[..]));
    read.iter().for_each(exercise);
    if case.style.is_faithful() {
        let peak = read.map(|trace| trace.peak_requested_bytes());
        assert_eq!(peak, case.model().map_err(|index| case.style.line(index)));
    }
});
