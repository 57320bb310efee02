//! Distinct strings, numbered from 0 and stored end to end.
//!
//! The interner crates abort when memory runs out, and are slower on numbered names.

use std::hash::BuildHasher;

use hashbrown::hash_table::Entry;
use hashbrown::{DefaultHashBuilder, HashTable};

use super::input::{self, Cause};

/// A table holds this much text, and [`BYTES_PER_NAME`] more for each name.
const SPARE_BYTES: usize = 256 << 20;
const BYTES_PER_NAME: usize = 64;

#[derive(Clone, Debug, Default)]
pub(super) struct Names {
    text: String,
    /// Where each name ends in `text`.
    ends: Vec<usize>,
    /// Each name's hash and number. With the hash at hand, growing never touches the text.
    table: HashTable<(u32, u32)>,
    hasher: DefaultHashBuilder,
}

impl Names {
    pub(super) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(super) fn get(&self, number: u32) -> &str {
        slice(&self.text, &self.ends, number)
    }

    pub(super) fn find(&self, name: &str) -> Option<u32> {
        let hash = hash(&self.hasher, name);
        let found =
            self.table.find(spread(hash), |&(other, number)| other == hash && self.get(number) == name);
        found.map(|&(_, number)| number)
    }

    /// The name's number, and whether the name is new.
    pub(super) fn insert(&mut self, name: &str) -> Result<(u32, bool), Cause> {
        let Self { text, ends, table, hasher } = self;
        let hash = hash(hasher, name);
        let same = |&(other, number): &(u32, u32)| other == hash && slice(text, ends, number) == name;
        table.try_reserve(1, |&(hash, _)| spread(hash)).map_err(input::no_memory)?;
        match table.entry(spread(hash), same, |&(hash, _)| spread(hash)) {
            Entry::Occupied(entry) => Ok((entry.get().1, false)),
            Entry::Vacant(entry) => {
                let number = ends.len() as u32;
                if (text.len() + name.len()).saturating_sub(SPARE_BYTES) / BYTES_PER_NAME > ends.len() {
                    return Err("the names are longer than the limit of 256 MiB beyond 64 bytes each".into());
                }
                text.try_reserve(name.len()).map_err(input::no_memory)?;
                input::push(ends, text.len() + name.len())?;
                text.push_str(name);
                entry.insert((hash, number));
                Ok((number, true))
            }
        }
    }
}

fn slice<'a>(text: &'a str, ends: &[usize], number: u32) -> &'a str {
    let start = number.checked_sub(1).map_or(0, |previous| ends[previous as usize]);
    &text[start..ends[number as usize]]
}

/// Programs number their tensors, so names that differ only in their last byte come together. They get
/// neighbouring slots, which saves most cache misses in a large table, and different top bits.
fn hash(hasher: &DefaultHashBuilder, name: &str) -> u32 {
    let (&last, stem) = name.as_bytes().split_last().unwrap_or((&0, &[]));
    (hasher.hash_one(stem) as u32).wrapping_add(u32::from(last).wrapping_mul(1 << 25 | 1))
}

/// The table looks at both ends of a 64-bit hash.
fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}
