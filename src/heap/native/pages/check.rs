//! The checker for the page heap: it walks every span, and panics at the first thing that is not true.

use std::sync::atomic::Ordering::Relaxed;

use super::probation::Standing;
use super::{PageHeap, Span, State};
use crate::os::{Extent, FRAME, Linux, Os, PAGE};

impl<O: Os> PageHeap<O> {
    /// As if threads had just been waiting for each other.
    pub fn crowd(&self) {
        (0..8).for_each(|_| self.note_contention(&mut self.books(), true));
    }

    /// Checks a heap at rest, given all the spans that are in use. Returns every span, in address order.
    pub fn check(&self, in_use: &[Span]) -> Vec<Span> {
        let in_use = &[in_use, &self.exchanged()].concat();
        let books = self.books();
        assert_eq!(books.in_transit.first(), None);
        assert_eq!(books.used, in_use.iter().map(|span| span.len()).sum::<usize>(), "a span has leaked");
        assert!(in_use.iter().all(|span| matches!(span.state(), State::Slab | State::Large)));
        for kind in in_use.iter().map(|span| span.kind()) {
            let held = in_use.iter().filter(|span| span.kind() == kind).map(|span| span.len());
            assert_eq!(books.used_by(kind), held.sum::<usize>());
        }
        for &standing in &Standing::ALL[1..] {
            let frames =
                self.frames().iter(self.map.bounds()).filter(|(_, frame)| frame.standing == standing);
            assert_eq!(self.probation.counts.bytes(standing), frames.count() * FRAME);
        }

        let mut spans = in_use.to_vec();
        for (set, state) in [(&books.warm, State::Warm), (&books.cold, State::Cold)] {
            assert_eq!(set.bytes(), set.longest_first().map(|span| span.len()).sum::<usize>());
            for span in set.longest_first() {
                assert_eq!(span.state(), state);
                assert!(set.best_fit(span.len(), |_| true).is_some(), "a span is in too low a bin");
                spans.push(span);
            }
        }
        assert_eq!(books.mapped, spans.iter().map(|span| span.len()).sum::<usize>());

        spans.sort_by_key(|span| span.extent().start);
        for &span in &spans {
            let extent = span.extent();
            assert!(!extent.is_empty() && extent.inner(PAGE) == extent);
            for page in [extent.start, extent.end - PAGE] {
                assert_eq!(self.map.get(page), Some(span));
                assert!(span.state() != State::Cold || reads_zero(page));
            }
        }
        for &[before, after] in spans.array_windows() {
            assert!(before.extent().end <= after.extent().start, "spans overlap");
            let touch = before.extent().end == after.extent().start;
            assert!(!(touch && before.is_free() && before.state() == after.state()), "spans did not merge");
        }
        let is_ours = |place: Extent| spans.iter().any(|span| !span.extent().overlap(place).is_empty());
        for (place, frame) in self.frames().iter(self.map.bounds()) {
            assert!(frame.standing == Standing::Settled || is_ours(place), "a foreign frame is on probation");
            let is_cold = |span: &Span| span.state() == State::Cold && span.extent().covers(place);
            assert!(
                frame.standing != Standing::Ready || spans.iter().any(is_cold),
                "a frame escaped probation"
            );
        }
        spans
    }

    fn exchanged(&self) -> Vec<Span> {
        let spans: Vec<_> = self.exchange.drain().map(|start| self.map.get(start).unwrap()).collect();
        assert_eq!(self.exchange.bytes.load(Relaxed), 0);
        for span in &spans {
            assert!(
                span.is_cached.load(Relaxed)
                    && self.exchange.put(span.extent().start, span.len(), usize::MAX)
            );
        }
        spans
    }
}

/// `page` must be free, and the heap locked.
fn reads_zero(page: crate::os::Addr) -> bool {
    let is_absent = Linux.residency(Extent::new(page, PAGE), &mut [0]).is_some_and(|state| state[0] & 1 == 0);
    // SAFETY: free pages are mapped, and nobody can take them under the lock.
    is_absent || crate::os::sanitizer::ENABLED || unsafe { page.as_ptr::<[u8; PAGE]>().read() == [0; PAGE] }
}
