//! Physical memory: its bytes, and who touched them last.

use std::ops::Range;

use crate::clock::{Moment, Tick};
use crate::status::Outcome;

/// Bytes are kept in chunks, so that a large untouched or zeroed buffer costs the host next to nothing.
const CHUNK: usize = 64 << 10;
/// What new memory holds, so that nothing relies on zeros.
pub(crate) const GARBAGE: u8 = 0xCD;

#[derive(Clone, Debug)]
enum Chunk {
    Uniform(u8),
    Mixed(Vec<u8>),
}

#[derive(Debug)]
pub(crate) struct Bytes(Vec<Chunk>);

impl Bytes {
    pub fn new(len: usize) -> Self {
        Self(vec![Chunk::Uniform(GARBAGE); len.div_ceil(CHUNK)])
    }

    pub fn read(&self, at: usize, out: &mut [u8]) {
        for (chunk, inside, part) in chunks(at, out.len()) {
            match &self.0[chunk] {
                Chunk::Uniform(value) => out[part].fill(*value),
                Chunk::Mixed(bytes) => out[part].copy_from_slice(&bytes[inside]),
            }
        }
    }

    pub fn write(&mut self, at: usize, bytes: &[u8]) {
        for (chunk, inside, part) in chunks(at, bytes.len()) {
            self.mixed(chunk)[inside].copy_from_slice(&bytes[part]);
        }
    }

    pub fn set(&mut self, at: usize, len: usize, value: u8) {
        for (chunk, inside, _) in chunks(at, len) {
            match inside.len() {
                CHUNK => self.0[chunk] = Chunk::Uniform(value),
                _ => self.mixed(chunk)[inside].fill(value),
            }
        }
    }

    fn mixed(&mut self, chunk: usize) -> &mut [u8] {
        if let Chunk::Uniform(value) = self.0[chunk] {
            self.0[chunk] = Chunk::Mixed(vec![value; CHUNK]);
        }
        let Chunk::Mixed(bytes) = &mut self.0[chunk] else { unreachable!() };
        bytes
    }
}

/// Each chunk of a run of bytes, with the run's range in the chunk and the chunk's range in the run.
fn chunks(at: usize, len: usize) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
    (at / CHUNK..(at + len).div_ceil(CHUNK)).map(move |chunk| {
        let base = chunk * CHUNK;
        let (start, end) = (base.max(at), (base + CHUNK).min(at + len));
        (chunk, start - base..end - base, start - at..end - at)
    })
}

#[derive(Debug)]
struct Access {
    range: Range<usize>,
    by: Tick,
    writes: bool,
}

/// The accesses that later ones must be ordered after.
#[derive(Debug, Default)]
pub(crate) struct History(Vec<Access>);

impl History {
    pub fn note(&mut self, range: Range<usize>, writes: bool, moment: &Moment) -> Outcome {
        let conflicts = |old: &&Access| {
            (old.writes || writes) && old.range.start < range.end && range.start < old.range.end
        };
        if let Some(old) = self.0.iter().filter(conflicts).find(|old| !moment.after.has(old.by)) {
            let (first, second) = (old.by.stream, moment.tick.stream);
            return Err(format!("unordered access to the same bytes by streams {first} and {second}").into());
        }
        // Whatever would conflict with a forgotten access conflicts with this one, which is after it.
        self.0.retain(|old| {
            let inside = range.start <= old.range.start && old.range.end <= range.end;
            !(inside && (writes || !old.writes) && moment.after.has(old.by))
        });
        self.0.push(Access { range, by: moment.tick, writes });
        Ok(())
    }
}
