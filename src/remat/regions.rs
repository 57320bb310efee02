//! Connected regions of evicted values, each with its total cost.
//!
//! Evicting a value beside a region makes all of it dearer to restore. Regions merge, the smaller
//! into the larger, but do not split when a member returns: that would take a search, and the
//! overestimate fades as the other members return or are forgotten.

use super::{Graph, Slab, ValueId};

pub(super) type Regions = Slab<Region>;

#[derive(Debug, Default)]
pub(super) struct Region {
    pub(super) cost: f64,
    members: Vec<ValueId>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Membership {
    pub(super) region: usize,
    place: usize,
}

impl<V, R> Graph<V, R> {
    /// Joins a value that was just evicted to the regions that it touches, and those to each other.
    pub(super) fn join_regions(&mut self, id: ValueId) {
        let adjoining = self.adjoining_regions(id);
        let largest = adjoining.iter().copied().max_by_key(|&region| self.regions[region].members.len());
        let home = largest.unwrap_or_else(|| self.regions.insert(Region::default()));
        for region in adjoining.into_iter().filter(|&region| region != home) {
            for member in self.regions.remove(region).members {
                self.enter_region(member, home);
            }
        }
        self.enter_region(id, home);
    }

    fn enter_region(&mut self, id: ValueId, index: usize) {
        let (value, region) = (&mut self.values[id.0], &mut self.regions[index]);
        value.region = Some(Membership { region: index, place: region.members.len() });
        region.members.push(id);
        region.cost += value.cost;
    }

    pub(super) fn leave_region(&mut self, id: ValueId) {
        let Some(membership) = self.values[id.0].region.take() else { return };
        let region = &mut self.regions[membership.region];
        // Rounding must not make a cost negative.
        region.cost = (region.cost - self.values[id.0].cost).max(0.0);
        region.members.swap_remove(membership.place);
        if let Some(moved) = region.members.get(membership.place) {
            self.values[moved.0].region = Some(membership);
        } else if region.members.is_empty() {
            self.regions.remove(membership.region);
        }
    }
}
