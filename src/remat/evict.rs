//! Choosing a victim, by the score of Dynamic Tensor Rematerialization (Kirisame et al., ICLR 2021):
//! (own cost + cost of the adjoining evicted values) / (bytes x staleness), lowest first.

use smallvec::SmallVec;

use super::candidates::{Candidates, Class};
use super::{Graph, Origin, Recipe, RecipeId, ValueId};

/// How many neighbours on each side of a value are looked at. More is exact for values with a huge
/// fan-in or fan-out, and makes each decision about them slower.
const NEIGHBOURS: usize = 64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Victim {
    pub(crate) id: ValueId,
    /// What restoring it would cost, for each byte that evicting it frees.
    pub(crate) cost_per_byte: f64,
}

impl<V, R> Graph<V, R> {
    /// The best value to evict and recompute among those that `is_idle` accepts, or `None` if there is none at all.
    pub(crate) fn victim(&self, is_idle: impl Fn(&V) -> bool) -> Option<Victim> {
        self.choose(&self.candidates, &is_idle)
    }

    /// As [`Self::victim`], among the values that have no recipe.
    pub(crate) fn sacrifice(&self, is_idle: impl Fn(&V) -> bool) -> Option<Victim> {
        self.choose(&self.losable, &is_idle)
    }

    /// All that [`Self::sacrifice`] chooses from.
    pub(crate) fn losable(&self) -> impl Iterator<Item = &V> {
        self.losable.all().filter_map(|id| self.get(id))
    }

    fn choose(&self, among: &Candidates, is_idle: &impl Fn(&V) -> bool) -> Option<Victim> {
        self.best_of(among.sample(), is_idle).or_else(|| self.best_of(among.all(), is_idle))
    }

    /// Evicts a victim. Its payload goes to the garbage.
    pub(crate) fn evict(&mut self, id: ValueId) {
        debug_assert!(self.is_evictable(id));
        self.drop_payload(id);
        if self.producer(id).is_none() {
            return self.losable.next_turn();
        }
        self.candidates.next_turn();
        self.join_regions(id);
    }

    fn best_of(
        &self,
        candidates: impl Iterator<Item = ValueId>,
        is_idle: &impl Fn(&V) -> bool,
    ) -> Option<Victim> {
        let mut best: Option<((f64, u64), Victim)> = None;
        for id in candidates {
            let value = &self.values[id.0];
            let weight = value.bytes as f64 * (self.clock - value.last_used + 1) as f64;
            // Among equals, such as values that cost nothing, the stalest goes.
            let score = |cost: f64| (cost / weight, value.last_used);
            let wins = |cost: f64| best.is_none_or(|(lowest, _)| score(cost) < lowest);
            // Its own cost is a lower bound, and rules out most values without a look at the graph.
            if !wins(value.cost) {
                continue;
            }
            let regions = self.adjoining_regions(id);
            let cost = regions.iter().fold(value.cost, |cost, &region| cost + self.regions[region].cost);
            if wins(cost) && value.payload.as_ref().is_some_and(is_idle) {
                best = Some((score(cost), Victim { id, cost_per_byte: cost / value.bytes as f64 }));
            }
        }
        best.map(|(_, victim)| victim)
    }

    pub(super) fn adjoining_regions(&self, id: ValueId) -> SmallVec<[usize; 8]> {
        let inputs = self.producer(id).map_or(&[][..], |recipe| &self.recipes[recipe.0].inputs);
        let outputs = self.readers(id).flat_map(|(_, reader)| reader.outputs());
        let neighbours = inputs.iter().copied().take(NEIGHBOURS).chain(outputs.take(NEIGHBOURS));
        let mut regions: SmallVec<_> =
            neighbours.filter_map(|neighbour| Some(self.values[neighbour.0].region?.region)).collect();
        regions.sort_unstable();
        regions.dedup();
        regions
    }

    /// The recipes that read `id`, as far as heuristics look.
    pub(super) fn readers(&self, id: ValueId) -> impl Iterator<Item = (RecipeId, &Recipe<R>)> {
        self.values[id.0].readers.iter().take(NEIGHBOURS).map(|&reader| (reader, &self.recipes[reader.0]))
    }

    /// Makes `id` a candidate if it may be evicted now, and no candidate if not.
    pub(super) fn review(&mut self, id: ValueId) {
        let value = &mut self.values[id.0];
        let can_return = match value.origin {
            Origin::Argument => false,
            Origin::Replaceable => value.readers.is_empty(),
            Origin::Recipe(_) => true,
        };
        let evictable = can_return && value.payload.is_some() && value.locks == 0 && value.bytes > 0;
        let class = Class::of(value.cost / value.bytes as f64);
        let is_losable = matches!(value.origin, Origin::Replaceable);
        let candidates = if is_losable { &mut self.losable } else { &mut self.candidates };
        match value.candidate {
            None if evictable => value.candidate = Some(candidates.insert(id, class)),
            Some(place) if !evictable => {
                value.candidate = None;
                if let Some(moved) = candidates.remove(place, class) {
                    self.values[moved.0].candidate = Some(place);
                }
            }
            _ => {}
        }
    }
}
