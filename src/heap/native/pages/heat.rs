//! Which free pages are probably still in the processor's caches, where writing is three times as fast.
//!
//! All that is known of a block is that it was written soon after it was made. So time is counted in bytes
//! handed out, and a free page is as hot as the block that it was in is young.

use crate::os::Extent;

/// Pages are cold once this much more has been handed out. It is above most last-level caches, since
/// preferring pages that have left them costs little.
const HORIZON: usize = 64 << 20;

/// How many freed blocks are remembered: hotter places against time under the lock.
const REMEMBERED: usize = 8;

/// The bytes handed out so far, modulo the word.
#[derive(Clone, Copy)]
pub struct Moment(pub usize);

/// Free pages, and when they were handed out.
#[derive(Clone, Copy)]
struct Spot {
    extent: Extent,
    written: Moment,
}

/// Only a hint: whatever it says, a request is placed in a free span.
pub struct Heat {
    now: Moment,
    spots: [Spot; REMEMBERED],
}

impl Heat {
    pub const fn new() -> Self {
        Self { now: Moment(0), spots: [Spot { extent: Extent::EMPTY, written: Moment(0) }; REMEMBERED] }
    }

    pub fn now(&self) -> Moment {
        self.now
    }

    /// The bytes handed out since then.
    pub fn age(&self, then: Moment) -> usize {
        self.now.0.wrapping_sub(then.0)
    }

    /// Notes that pages are no longer free.
    pub fn take(&mut self, taken: Extent) {
        for spot in self.spots.iter_mut().filter(|spot| !spot.extent.overlap(taken).is_empty()) {
            let [before, after] = spot.extent.around(taken);
            spot.extent = if before.len() > after.len() { before } else { after };
        }
    }

    /// Notes that the program is about to write `len` bytes, and says when it will have.
    pub fn write(&mut self, len: usize) -> Moment {
        self.now.0 = self.now.0.wrapping_add(len);
        self.now
    }

    /// Remembers a freed block, unless all that are remembered are hotter.
    pub fn remember(&mut self, block: Extent, written: Moment) {
        // The end of a long block has pushed its start out of the caches.
        let spot = Spot { extent: Extent::between(block.end - block.len().min(HORIZON), block.end), written };
        let now = self.now;
        if let Some(coldest) = self.spots.iter_mut().min_by_key(|spot| spot.heat(now))
            && coldest.heat(now) < spot.heat(now)
        {
            *coldest = spot;
        }
    }

    /// The sum over its bytes.
    pub fn of(&self, extent: Extent) -> usize {
        self.spots.iter().map(|spot| spot.extent.overlap(extent).len() * spot.heat(self.now)).sum()
    }
}

impl Spot {
    /// Of each byte, from [`HORIZON`] down to zero.
    fn heat(&self, now: Moment) -> usize {
        if self.extent.is_empty() { 0 } else { HORIZON.saturating_sub(now.0.wrapping_sub(self.written.0)) }
    }
}
