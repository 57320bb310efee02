//! How much warm memory has lain idle for a whole delay.
//!
//! Pages are interchangeable, so none needs a time stamp: if the warm bytes never fell below some figure
//! during the delay, that many were not needed.

use std::time::Duration;

/// The delay is watched in this many periods, so memory goes back at most one period late.
const PERIODS: u32 = 4;

/// Less than this is not worth a thread or a look at the clock.
const WORTH_WATCHING: usize = 16 << 20;

/// The shortest period, so that a tiny delay cannot make the thread spin.
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);

pub struct Decay {
    /// The least warm bytes in each period of the delay, the current one first.
    lows: [usize; PERIODS as usize],
    /// When the current period ends, if we are watching.
    period_end: Option<Duration>,
    /// Idle bytes that could not be given back, or were not worth it.
    kept: usize,
    pub thread_running: bool,
}

impl Decay {
    pub const fn new() -> Self {
        Self { lows: [0; PERIODS as usize], period_end: None, kept: 0, thread_running: false }
    }

    /// To be told whenever the warm bytes fall.
    pub fn observe(&mut self, warm: usize) {
        self.lows[0] = self.lows[0].min(warm);
        self.kept = self.kept.min(warm);
    }

    pub fn is_worth_watching(&self, warm: usize) -> bool {
        warm >= self.kept + WORTH_WATCHING
    }

    /// Ends the periods that are over, and returns the idle bytes if there was one.
    pub fn advance(&mut self, now: Duration, delay: Duration, warm: usize) -> Option<usize> {
        let period = (delay / PERIODS).max(SHORTEST_PERIOD);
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

    /// Records what became of the idle bytes. Those not purged may have been taken into use meanwhile.
    pub fn settle(&mut self, idle: usize, purged: usize, warm: usize) {
        // The current period saw them go.
        for low in &mut self.lows[1..] {
            *low = low.saturating_sub(purged);
        }
        self.kept = (idle - purged).min(warm);
    }

    pub fn time_left(&self, now: Duration) -> Duration {
        self.period_end.unwrap_or(now).saturating_sub(now)
    }

    pub fn stop_watching(&mut self) {
        self.period_end = None;
        self.thread_running = false;
    }

    fn start_period(&mut self, low: usize) {
        self.lows.rotate_right(1);
        self.lows[0] = low;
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
        decay.settle(spike, 0, 0);
        assert!(decay.is_worth_watching(spike));
    }
}
