//! The values that may be evicted, arranged so that choosing among them takes bounded time.

use std::collections::BTreeMap;

use super::ValueId;

/// About how many values of one class a choice looks at. More finds a better victim among very many values,
/// and takes longer; up to this many, the choice is exact.
const SAMPLE: usize = 64;

/// The power of two of a value's own cost per byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Class(u16);

impl Class {
    pub(super) fn of(cost_per_byte: f64) -> Self {
        Self((cost_per_byte.abs().to_bits() >> (f64::MANTISSA_DIGITS - 1)) as u16)
    }
}

/// Grouped by class, so that a crowd of dear values cannot hide the few cheap ones from a sample.
#[derive(Debug, Default)]
pub(super) struct Candidates {
    classes: BTreeMap<Class, Vec<ValueId>>,
    /// Shifts each sample, so that successive ones see different values.
    turn: usize,
}

impl Candidates {
    /// Returns the place of `id` in its class.
    pub(super) fn insert(&mut self, id: ValueId, class: Class) -> usize {
        let members = self.classes.entry(class).or_default();
        members.push(id);
        members.len() - 1
    }

    /// Returns the value that has moved into `place`.
    pub(super) fn remove(&mut self, place: usize, class: Class) -> Option<ValueId> {
        let members = self.classes.get_mut(&class)?;
        members.swap_remove(place);
        members.get(place).copied()
    }

    pub(super) fn next_turn(&mut self) {
        self.turn = self.turn.wrapping_add(1);
    }

    /// An even spread over each class. The cheapest come first: they tend to win, which cuts short
    /// the scoring of the rest.
    pub(super) fn sample(&self) -> impl Iterator<Item = ValueId> {
        self.classes.values().flat_map(|members| {
            // Odd, because programs repeat themselves, often with an even period.
            let stride = (members.len() / SAMPLE) | 1;
            members.iter().skip(self.turn % stride).step_by(stride).copied()
        })
    }

    pub(super) fn all(&self) -> impl Iterator<Item = ValueId> {
        self.classes.values().flatten().copied()
    }
}
