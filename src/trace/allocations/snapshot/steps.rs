//! Finding a program's steps in its allocations, and what grows from one to the next.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use hashbrown::HashMap;

use super::stacks::{Activity, SiteId};
use super::timeline::Timeline;
use crate::trace::Event;

/// With fewer, growth cannot be told from the first step's setting up.
const MIN_STEPS: usize = 3;
/// The longest step may have this many times the allocations of the usual one.
const MAX_IRREGULARITY: usize = 3;

/// The rows at which steps begin: those of the rarest allocation that recurs evenly through most of the history.
pub(super) fn find(timeline: &Timeline) -> Vec<usize> {
    let allocations: Vec<_> = timeline.trace.allocations().skip(timeline.older).collect();
    let stacks = &timeline.stacks[timeline.older..];
    // An allocation is known by its stack, or by its size in a history that has no stacks.
    let has_stacks = stacks.iter().any(|stack| stack.site.is_some());
    let mut places = HashMap::<_, Vec<usize>>::new();
    for (at, (stack, &(.., bytes))) in stacks.iter().zip(&allocations).enumerate() {
        if stack.site.is_some() || !has_stacks {
            places.entry(if has_stacks { stack.fingerprint } else { bytes }).or_default().push(at);
        }
    }

    // A model's layers recur evenly too. But nothing outside the model comes between them, and what it
    // does before or after them is rarer.
    let outside: Vec<_> = (0..stacks.len()).filter(|&at| stacks[at].activity == Activity::Other).collect();
    let is_running = |places: &&Vec<usize>| stacks[places[0]].activity == Activity::Running;
    let rarest_in_model = places.values().filter(is_running).map(Vec::len).min();
    let are_layers = |places: &[usize]| {
        let outside_before = |at| outside.partition_point(|&other| other < at);
        outside_before(places[0]) == outside_before(places[places.len() - 1])
            && (stacks[places[0]].activity == Activity::Building || rarest_in_model < Some(places.len() - 1))
    };
    let are_even = |places: &[usize]| {
        let mut lengths: Vec<_> = places.windows(2).map(|pair| pair[1] - pair[0]).collect();
        lengths.sort_unstable();
        let (usual, longest) = (lengths[(lengths.len() - 1) / 2], lengths[lengths.len() - 1]);
        longest <= MAX_IRREGULARITY * usual
            && 2 * (places[places.len() - 1] - places[0] + usual) >= stacks.len()
    };
    let candidates =
        places.values().filter(|places| places.len() >= MIN_STEPS && are_even(places) && !are_layers(places));
    let rarest = candidates.min_by_key(|places| (places.len(), places[0]));
    rarest.into_iter().flatten().map(|&at| allocations[at].0).collect()
}

/// The sites that hold more at the start of most steps than of the one before: by how much usually, and how
/// much at the last. The fastest comes first.
pub(super) fn growth(timeline: &Timeline, steps: &[usize]) -> Vec<(Option<SiteId>, u64, u64)> {
    let mut changes = BTreeMap::<_, Vec<i64>>::new();
    for step in steps.windows(2) {
        for (site, change) in net_changes(timeline, &timeline.trace.events[step[0]..step[1]]) {
            changes.entry(site).or_default().extend((change != 0).then_some(change));
        }
    }
    let held = net_changes(timeline, &timeline.trace.events[..steps.last().copied().unwrap_or(0)]);
    let growing = changes.into_iter().filter_map(|(site, mut changes)| {
        let floor_rise = floor_rise(&changes)?;
        changes.sort_unstable();
        let (falls, rises) = changes.split_at(changes.partition_point(|&change| change < 0));
        let grows = 2 * rises.len() >= steps.len() && 4 * falls.len() <= rises.len() && floor_rise > 0;
        grows.then(|| (site, rises[(rises.len() - 1) / 2].min(floor_rise) as u64, held[&site] as u64))
    });
    let mut growing: Vec<_> = growing.collect();
    growing.sort_by_key(|&(_, bytes_per_step, _)| Reverse(bytes_per_step));
    growing
}

/// How fast the lowest level rises, from the first half of these changes to the second. What is gathered for some
/// steps and then dropped, as between two logs, rises in most steps and yet does not grow.
fn floor_rise(changes: &[i64]) -> Option<i64> {
    let levels = changes.iter().scan(0, |level, change| {
        *level += change;
        Some(*level)
    });
    let half = changes.len() / 2;
    let (earlier, later) = (levels.clone().take(half).min()?, levels.skip(half).min()?);
    Some((later - earlier) / half as i64)
}

fn net_changes(timeline: &Timeline, events: &[Event]) -> HashMap<Option<SiteId>, i64> {
    let mut changes = HashMap::new();
    for &event in events {
        let (block, change) = match event {
            Event::Alloc { block, bytes, .. } => (block, bytes as i64),
            Event::Free { block, bytes, .. } => (block, -(bytes as i64)),
            Event::Step => continue,
        };
        *changes.entry(timeline.stacks[block as usize].site).or_default() += change;
    }
    changes
}
