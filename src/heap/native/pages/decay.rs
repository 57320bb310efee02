//! How much warm memory has lain idle for a whole delay, and how much of that the program will come back for.
//!
//! Pages are interchangeable, so none needs a time stamp: if the warm bytes never fell below some figure
//! during the delay, that many were not needed.

use std::time::Duration;

use super::heat::Moment;

/// The delay is watched in this many periods, so memory goes back at most one period late.
const PERIODS: u32 = 4;

/// Less than this is not worth a thread or a look at the clock.
pub const WORTH_WATCHING: usize = 16 << 20;

/// The shortest period, so that a tiny delay cannot make the thread spin.
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);

/// A program that needs purged memory again within this time has come back for it.
const MEMORY: Duration = Duration::from_secs(15);

/// A program is busy for this long after it was seen to have taken so many more bytes.
const BUSY: (Duration, usize) = (Duration::from_millis(500), 4 << 20);

/// After one comeback from a pause, this much is kept for the next, and one part in so many of the memory in use.
const MODEST: (usize, usize) = (52 << 20, 16);

pub struct Decay {
    /// The least warm bytes in each period of the delay, the current one first.
    lows: [usize; PERIODS as usize],
    /// When the current period ends, if we are watching.
    period_end: Option<Duration>,
    /// Idle bytes that could not be given back, were not worth it, or are expected to be needed.
    kept: usize,
    spared: usize,
    habit: Habit,
}

/// What a program has come back for. It is kept while the program is busy, and through pauses if it has made some.
struct Habit {
    /// The bytes purged and not yet faulted in again, and since when the last of them were idle.
    gone: usize,
    gone_since: Duration,
    /// Whether any were purged in a pause since the last comeback.
    is_away: bool,
    /// From pauses.
    comebacks: u32,
    last_seen: Moment,
    busy_until: Duration,
    /// The time away before the last comeback.
    gap: Duration,
    wanted: usize,
    last_used: Duration,
    /// The least warm bytes since `last_used` was checked.
    low: usize,
}

pub fn period(delay: Duration) -> Duration {
    (delay / PERIODS).max(SHORTEST_PERIOD)
}

impl Decay {
    pub const fn new() -> Self {
        Self { lows: [0; PERIODS as usize], period_end: None, kept: 0, spared: 0, habit: Habit::NONE }
    }

    /// To be told whenever the warm bytes fall.
    #[inline]
    pub fn observe(&mut self, warm: usize) {
        self.lows[0] = self.lows[0].min(warm);
        self.kept = self.kept.min(warm);
        self.habit.low = self.habit.low.min(warm);
    }

    pub fn note_faults(&mut self, bytes: usize, now: impl FnOnce() -> Duration) {
        if self.habit.gone > 0 {
            self.habit.come_back(bytes, now());
        }
    }

    #[inline]
    pub fn is_worth_watching(&self, warm: usize) -> bool {
        warm >= self.kept + WORTH_WATCHING
    }

    /// Ends the periods that are over, and returns the idle bytes if there was one.
    pub fn advance(&mut self, now: Duration, delay: Duration, warm: usize) -> Option<usize> {
        let period = period(delay);
        let next_end = now.saturating_add(period);
        let Some(end) = self.period_end else {
            self.lows = [0; PERIODS as usize];
            self.lows[0] = warm;
            self.period_end = Some(next_end);
            return None;
        };
        // A shortened delay takes effect at once.
        self.period_end = Some(end.min(next_end));
        let late = now.checked_sub(end)?;
        // In periods that nobody watched, the warm bytes were never below the current low.
        let unwatched = (late.as_nanos() / period.as_nanos()).min(u128::from(PERIODS));
        for _ in 0..unwatched {
            self.start_period(self.lows[0]);
        }
        let idle = self.lows.into_iter().min().unwrap_or(0);
        self.start_period(warm);
        self.period_end = Some(next_end);
        Some(idle)
    }

    /// To be told at each look how many bytes have been handed out.
    pub fn note_progress(&mut self, now: Duration, handed_out: Moment) {
        if handed_out.0.wrapping_sub(std::mem::replace(&mut self.habit.last_seen, handed_out).0) >= BUSY.1 {
            self.habit.busy_until = now + BUSY.0;
        }
    }

    pub fn is_busy(&self, now: Duration) -> bool {
        now < self.habit.busy_until
    }

    /// How many idle bytes to keep for the program's next burst, and until when.
    pub fn spared(&mut self, now: Duration, warm: usize, used: usize) -> (usize, Duration) {
        let (spared, until) = self.habit.expected(now, warm, used);
        // What is no longer spared is worth watching again.
        self.kept = self.kept.saturating_sub(self.spared.saturating_sub(spared));
        self.spared = spared;
        (spared, until)
    }

    /// Records what became of the bytes that were idle `since` then. Those not purged may have been taken into use.
    pub fn settle(&mut self, idle: usize, purged: usize, warm: usize, since: Duration, is_pause: bool) {
        // The current period saw them go.
        for low in &mut self.lows[1..] {
            *low = low.saturating_sub(purged);
        }
        self.kept = (idle - purged).min(warm);
        if purged > 0 {
            let habit = &mut self.habit;
            habit.gone = purged + if since < habit.gone_since + MEMORY { habit.gone } else { 0 };
            (habit.gone_since, habit.is_away, habit.low) = (since, habit.is_away || is_pause, warm);
            habit.wanted = habit.wanted.min(self.kept);
        }
    }

    pub fn period_end(&self) -> Option<Duration> {
        self.period_end
    }

    pub fn stop_watching(&mut self) {
        self.period_end = None;
    }

    fn start_period(&mut self, low: usize) {
        self.lows.rotate_right(1);
        self.lows[0] = low;
    }
}

impl Habit {
    const NONE: Self = Self {
        gone: 0,
        gone_since: Duration::ZERO,
        is_away: false,
        comebacks: 0,
        last_seen: Moment(0),
        busy_until: Duration::ZERO,
        gap: Duration::ZERO,
        wanted: 0,
        last_used: Duration::ZERO,
        low: 0,
    };

    fn expected(&mut self, now: Duration, warm: usize, used: usize) -> (usize, Duration) {
        if std::mem::replace(&mut self.low, warm) < self.wanted / 2 {
            self.last_used = now;
        }
        let (rhythm_ends, memory_ends) = (self.last_used + 2 * self.gap, self.last_used + MEMORY);
        if self.comebacks >= 2 && now < rhythm_ends {
            return (self.wanted, rhythm_ends);
        }
        if now >= memory_ends {
            (self.wanted, self.comebacks) = (0, 0);
        }
        match self.comebacks {
            _ if now < self.busy_until => (self.wanted, self.busy_until),
            0 => (0, memory_ends),
            _ => (self.wanted.min(MODEST.0 + used / MODEST.1), memory_ends),
        }
    }

    fn come_back(&mut self, bytes: usize, now: Duration) {
        let gap = now.saturating_sub(self.gone_since);
        if gap > MEMORY {
            self.gone = 0;
            return;
        }
        if std::mem::take(&mut self.is_away) {
            self.comebacks = self.comebacks.saturating_add(1);
            self.gap = gap;
        }
        let bytes = bytes.min(self.gone);
        (self.gone, self.wanted, self.last_used) = (self.gone - bytes, self.wanted + bytes, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_is_taken_during_a_purge_is_watched_when_it_comes_back() {
        let (mut decay, delay, spike) = (Decay::new(), Duration::from_secs(1), 1 << 30);
        decay.advance(Duration::ZERO, delay, spike);
        assert_eq!(decay.advance(2 * delay, delay, spike), Some(spike));
        decay.observe(0);
        decay.settle(spike, 0, 0, delay, true);
        assert!(decay.is_worth_watching(spike));
    }
}
