//! The checker for the page heap: it walks every span, and panics at the first thing that is not true.

use super::{PAGE, PageHeap, Span, State};
use crate::os::Os;

impl<O: Os> PageHeap<O> {
    /// Checks a heap at rest, given all the spans that are in use. Returns every span, in address order.
    pub fn check(&self, in_use: &[Span]) -> Vec<Span> {
        let books = self.books();
        assert_eq!(books.in_transit.first(), None);
        assert_eq!(books.used, in_use.iter().map(|span| span.len()).sum::<usize>(), "a span has leaked");
        assert!(
            in_use.iter().all(|span| matches!(span.state(), State::Slab | State::Large | State::Separate))
        );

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
                assert!(span.state() != State::Cold || !self.os.is_resident(page) || reads_zero(page));
            }
        }
        for &[before, after] in spans.array_windows() {
            assert!(before.extent().end <= after.extent().start, "spans overlap");
            let touch = before.extent().end == after.extent().start;
            assert!(!(touch && before.is_free() && before.state() == after.state()), "spans did not merge");
        }
        spans
    }
}

/// `page` must be free, and the heap locked.
fn reads_zero(page: crate::os::Addr) -> bool {
    // SAFETY: free pages are mapped, and nobody can take them under the lock.
    crate::os::sanitizer::ENABLED || unsafe { page.as_ptr::<[u8; PAGE]>().read() == [0; PAGE] }
}
