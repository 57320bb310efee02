//! Tables, counts and progress for the terminal.

use std::io::{self, Write};
use std::time::Duration;

use crate::trace::{AllocTrace, Bytes, Plain};
use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;

use super::files::Source;

/// Progress is reported once in this many events or operators: its cost against its smoothness.
pub const PROGRESS_STRIDE: usize = 256;
/// The width of a bar that stands for the whole.
const BAR_CELLS: f64 = 24.0;

/// A bar on standard error that leaves nothing behind. It is hidden unless that is a terminal.
pub fn progress(task: &str, len: Option<u64>) -> ProgressBar {
    let (bar, template) = match len {
        Some(len) => (ProgressBar::new(len), "  {msg} {bar:32} {percent:>3}%"),
        None => (ProgressBar::no_length(), "  {msg} {binary_bytes}"),
    };
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    bar.with_style(style).with_message(task.to_owned()).with_finish(ProgressFinish::AndClear)
}

/// A sign of life for a wait of unknown length. It is hidden as a bar is.
pub fn spinner(task: String) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(task).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

/// A callback that moves a progress bar to the index that it is given.
pub fn progress_to(task: &str, len: usize) -> impl FnMut(usize) + use<> {
    let bar = progress(task, Some(len as u64));
    move |done| {
        if done.is_multiple_of(PROGRESS_STRIDE) {
            bar.set_position(done as u64);
        }
    }
}

pub fn warn(message: &str) {
    let _ = writeln!(io::stderr(), "warning: {}", Plain(message));
}

/// "1 step", or "1,200 steps".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

/// A part of a whole, such as "97.3%".
pub fn share(part: u64, whole: u64) -> String {
    if whole == 0 { "-".into() } else { format!("{:.1}%", 100.0 * part as f64 / whole as f64) }
}

/// A part of a whole, drawn.
pub fn bar(part: u64, whole: u64) -> String {
    "█".repeat((BAR_CELLS * part as f64 / whole.max(1) as f64).round() as usize)
}

/// Names an allocation trace, and says what it holds.
pub fn introduce(out: &mut dyn Write, source: &Source, trace: &AllocTrace) -> io::Result<()> {
    write!(out, "{source}: {}", counted(trace.blocks() as u64, "allocation"))?;
    if trace.steps() > 0 {
        write!(out, " in {}", counted(trace.steps() as u64, "step"))?;
    }
    if trace.streams() > 1 {
        write!(out, " on {}", counted(trace.streams() as u64, "stream"))?;
    }
    writeln!(out, ", {} in all", Bytes(trace.allocated_bytes()))
}

/// Prints rows in columns, after a blank line. `layout` has a `<` or a `>` for each column's alignment.
pub fn table<const N: usize>(out: &mut dyn Write, layout: &str, rows: &[[String; N]]) -> io::Result<()> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    writeln!(out)?;
    for row in rows {
        let cells = row.iter().zip(widths).zip(layout.chars()).map(|((cell, width), side)| match side {
            '<' => format!("{cell:<width$}"),
            _ => format!("{cell:>width$}"),
        });
        writeln!(out, "  {}", cells.collect::<Vec<_>>().join("   ").trim_end())?;
    }
    Ok(())
}

/// Prints one line of JSON. Whatever could steer a terminal is escaped, with all else beyond ASCII.
pub fn json(out: &mut dyn Write, value: &impl serde::Serialize) -> io::Result<()> {
    let text = serde_json::to_string(value)?;
    for run in text.split_inclusive(|c| c > '~') {
        let special = run.chars().next_back().filter(|&c| c > '~');
        out.write_all(&run.as_bytes()[..run.len() - special.map_or(0, char::len_utf8)])?;
        if let Some(special) = special {
            special.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(out, "\\u{unit:04x}"))?;
        }
    }
    writeln!(out)
}

/// Adds the keys of one JSON object to another.
pub fn extend(object: &mut Value, more: Value) {
    if let (Value::Object(object), Value::Object(more)) = (object, more) {
        object.extend(more);
    }
}
