//! Vector clocks: which work is ordered before which.

/// One piece of work: the `count`-th on `stream`, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tick {
    pub stream: usize,
    pub count: u64,
}

/// A set of work, as a count for each stream.
#[derive(Clone, Debug, Default)]
pub(crate) struct Clock(Vec<u64>);

impl Clock {
    pub fn count(&self, stream: usize) -> u64 {
        self.0.get(stream).copied().unwrap_or(0)
    }

    pub fn has(&self, tick: Tick) -> bool {
        self.count(tick.stream) >= tick.count
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.ticks().all(|tick| self.has(tick))
    }

    pub fn add(&mut self, tick: Tick) {
        if self.0.len() <= tick.stream {
            self.0.resize(tick.stream + 1, 0);
        }
        self.0[tick.stream] = self.0[tick.stream].max(tick.count);
    }

    pub fn join(&mut self, other: &Self) {
        other.ticks().for_each(|tick| self.add(tick));
    }

    fn ticks(&self) -> impl Iterator<Item = Tick> {
        self.0.iter().enumerate().map(|(stream, &count)| Tick { stream, count })
    }
}

/// When a piece of work happens.
#[derive(Clone, Debug)]
pub(crate) struct Moment {
    pub tick: Tick,
    /// It, and all that is ordered before it.
    pub after: Clock,
    /// When the host named its addresses: at queueing, or for a graph at capture.
    pub named_at: u64,
}
