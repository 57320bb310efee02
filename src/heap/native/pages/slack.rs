//! How far the heap may grow past the most that was in use.
//!
//! Free pages in partly used frames cannot move. If they fit no request, giving them back before new pages are
//! faulted keeps the peak near what the program needs. But where such gaps are soon used again, it only brings
//! faults, and where threads are waiting for each other, each system call holds many of them up.

use super::heat::Moment;

/// The least slack: so many bytes, and one part in so many of the memory in use.
const LEAST: (usize, usize) = (4 << 20, 26);

/// The most that regret adds to it, likewise.
const MOST_REGRET: (usize, usize) = (32 << 20, 16);

/// Regret counts only beyond this, so that one burst does not raise the peak for good.
const TOLERATED: usize = 64 << 20;

/// One byte of regret is forgotten for so many that are handed out: the faults that are worth the memory.
const FORGETTING: usize = 256;

pub struct Slack {
    /// The most that was in use, but no more than has stayed warm.
    pub high_water: usize,
    /// The bytes that were given back from partly used frames and then needed again.
    regret: usize,
    reckoned: Moment,
}

impl Slack {
    pub const fn new() -> Self {
        Self { high_water: 0, regret: 0, reckoned: Moment(0) }
    }

    pub fn note_refaults(&mut self, bytes: usize, now: Moment) {
        let forgotten = now.0.wrapping_sub(std::mem::replace(&mut self.reckoned, now).0) / FORGETTING;
        let most = TOLERATED + MOST_REGRET.0 + self.high_water / MOST_REGRET.1;
        self.regret = (self.regret.saturating_sub(forgotten) + bytes).min(2 * most);
    }

    /// The most that may be in use or warm. Of the `used` bytes, `thin` may not be resident.
    pub fn ceiling(&self, used: usize, thin: usize, is_contended: bool) -> usize {
        let most_used = self.high_water.max(used);
        let resident = most_used.saturating_sub(thin);
        let regret = if is_contended { usize::MAX } else { self.regret.saturating_sub(TOLERATED) };
        most_used + LEAST.0 + resident / LEAST.1 + regret.min(MOST_REGRET.0 + resident / MOST_REGRET.1)
    }
}
