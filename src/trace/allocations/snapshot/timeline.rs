//! A device's history as an allocation trace. The history may start late, so the final state tells what came before.

use hashbrown::HashMap;

use super::layout::{Action, Entry, Record};
use super::stacks::Stack;
use crate::trace::allocations::{AllocTrace, Rows};
use crate::trace::input::{self, Cause};

pub(super) struct Timeline {
    /// It starts with the blocks that are older than the history. A row's line is its event, counted from 1.
    pub trace: AllocTrace,
    /// How many blocks are older.
    pub older: usize,
    /// By block.
    pub stacks: Vec<Stack>,
    /// The bytes that are reserved from a row on.
    pub reserved: Vec<(usize, u64)>,
    pub failures: Vec<Failed>,
    /// Allocations whose free is missing from the history.
    pub gaps: usize,
}

/// A request that failed, and the state then.
pub(super) struct Failed {
    pub event: usize,
    pub entry: Entry,
    /// The number of rows before it.
    pub row: usize,
    pub allocated_bytes: u64,
    pub reserved_bytes: u64,
}

impl Timeline {
    pub(super) fn new(record: &Record) -> Result<Self, Cause> {
        let (mut rows, mut stacks) = (Rows::default(), Vec::new());
        // By address.
        let mut live = HashMap::new();
        let older = older_blocks(record);
        let mut alloc = |rows: &mut Rows, line, entry: &Entry| {
            input::push(&mut stacks, entry.stack)?;
            let id = stacks.len() as u64 - 1;
            rows.alloc(line, id, entry.bytes, entry.stream).map(|()| id)
        };
        older.iter().try_for_each(|entry| alloc(&mut rows, 0, entry).map(drop))?;
        let mut older_ids = 0..;

        let mut reserved_bytes = reserved_at_start(record)?;
        let (mut reserved, mut failures, mut gaps) = (vec![(0, reserved_bytes)], Vec::new(), 0);
        for (event, entry) in record.history.iter().enumerate() {
            let (line, row) = (event as u32 + 1, rows.trace.events.len());
            match entry.action {
                Action::Alloc => {
                    if let Some(id) = live.remove(&entry.address) {
                        gaps += 1;
                        rows.free(line, id, None, None)?;
                    }
                    live.insert(entry.address, alloc(&mut rows, line, entry)?);
                }
                Action::Free => {
                    let id = live.remove(&entry.address).or_else(|| older_ids.next());
                    rows.free(line, id.unwrap_or_default(), None, None)?;
                }
                Action::Reserve | Action::Release => {
                    reserved_bytes = reserved_bytes.wrapping_add_signed(reserved_change(entry));
                    input::push(&mut reserved, (row, reserved_bytes))?;
                }
                Action::Fail => {
                    let allocated_bytes = rows.live_bytes;
                    input::push(
                        &mut failures,
                        Failed { event, entry: *entry, row, allocated_bytes, reserved_bytes },
                    )?;
                }
                Action::Other => {}
            }
        }
        Ok(Self { trace: rows.finish(), older: older.len(), stacks, reserved, failures, gaps })
    }
}

/// The blocks that the history frees but never allocates, in that order, and then those that it never mentions.
fn older_blocks(record: &Record) -> Vec<Entry> {
    let (mut live, mut older) = (hashbrown::HashSet::new(), Vec::new());
    for entry in &record.history {
        match entry.action {
            Action::Alloc => _ = live.insert(entry.address),
            Action::Free if !live.remove(&entry.address) => older.push(*entry),
            _ => {}
        }
    }
    older.extend(record.final_blocks.iter().filter(|block| !live.contains(&block.address)));
    older
}

/// Undoes the history from the final state. Where the two disagree, it is enough for no release to lack its bytes.
fn reserved_at_start(record: &Record) -> Result<u64, Cause> {
    let (mut moved, mut change, mut lowest) = (record.final_reserved_bytes, 0, 0);
    for entry in
        record.history.iter().filter(|entry| matches!(entry.action, Action::Reserve | Action::Release))
    {
        moved = input::add_block(moved, entry.bytes)?;
        change += reserved_change(entry);
        lowest = change.min(lowest);
    }
    Ok((record.final_reserved_bytes as i64 - change).max(-lowest) as u64)
}

fn reserved_change(entry: &Entry) -> i64 {
    if entry.action == Action::Reserve { entry.bytes as i64 } else { -(entry.bytes as i64) }
}
