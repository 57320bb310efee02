//! Drawing an allocation trace.

use std::cmp::Reverse;

use super::{AllocTrace, Event};
use crate::trace::plot::{LARGEST, Peak, Plot};

impl AllocTrace {
    /// A picture of the live bytes after each event. See [`Plot`].
    pub fn plot(&self, title: &str) -> Plot {
        let peak = self.peak_event().map(|at| {
            let mut blocks: Vec<_> = self.live_after(at).collect();
            blocks.sort_by_key(|&(.., bytes)| Reverse(bytes));
            let largest = blocks.into_iter().take(LARGEST).map(|(event, block, bytes)| {
                (
                    format!("block {}", self.ids[block as usize]),
                    format!("allocated on line {}", self.line(event)),
                    bytes,
                )
            });
            Peak {
                at,
                bytes: self.peak_bytes,
                place: format!("line {}", self.line(at)),
                largest: largest.collect(),
            }
        });
        let steps: Vec<_> =
            (0..self.events.len()).filter(|&index| self.events[index] == Event::Step).collect();
        Plot::new(title, "events", self.events.len(), &steps, peak).curve("live", self.levels().enumerate())
    }
}
