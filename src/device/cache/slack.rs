//! How far the cache may grow beyond what is needed, to avoid something slower than growing.

use std::collections::BTreeMap;

/// To avoid moving pages or making one stream wait for another, the cache grows to the most bytes
/// needed plus a sliver, which is this fraction of them. A thinner one moves more.
const SLIVER: usize = 128;
/// A small job may grow by this much, so that its streams are not chained for the sake of a few pages.
const OVERLAP_BYTES: usize = 8 << 20;
/// Steps usually settle by themselves, but blocks that outlive their step can keep the layout drifting.
/// After the same request has moved pages this often, memory is traded for time...
const RESTLESS_MOVES: usize = 16;
/// ...up to this fraction of the most bytes needed.
const RESTLESS_SLACK: usize = 2;
/// Moves that are remembered. Steps with more than this are not recognised as repeating.
const MAX_REMEMBERED: usize = 4096;

/// A request and the requested bytes that were live when it came. When both recur, so does the program.
pub type Situation = (usize, usize);

#[derive(Default)]
pub struct Slack {
    /// The most bytes needed at once since the cache was emptied, as seen at misses.
    high_water: usize,
    /// How often each situation has moved pages.
    moves: BTreeMap<Situation, usize>,
    is_restless: bool,
}

impl Slack {
    pub fn note_served(&mut self, (size, live): Situation) {
        self.high_water = self.high_water.max(live + size);
    }

    pub fn note_move(&mut self, situation: Situation) {
        if self.moves.len() == MAX_REMEMBERED {
            self.moves.clear();
        }
        let moves = self.moves.entry(situation).or_default();
        *moves = moves.saturating_add(1);
        self.is_restless |= *moves >= RESTLESS_MOVES;
    }

    /// The most to reserve rather than move pages or, if it `would_wait`, make a stream wait.
    pub fn limit(&self, situation @ (size, live): Situation, would_wait: bool) -> usize {
        let most = self.high_water.max(live.saturating_add(size));
        let repeats = self.is_restless && self.moves.contains_key(&situation);
        let slack = most / if repeats { RESTLESS_SLACK } else { SLIVER };
        most.saturating_add(if would_wait { slack.max(OVERLAP_BYTES) } else { slack })
    }
}
