//! A list of spans, linked through their records.

use super::Span;
use crate::os::fatal;

/// A ring. A span is in at most one list at a time.
pub struct SpanList {
    first: Option<Span>,
}

/// The spans before and after `span`.
fn links(span: Span) -> [Span; 2] {
    span.links.get().unwrap_or_else(|| fatal("internal error: a span is in no list"))
}

fn join(before: Span, after: Span) {
    before.links.set(Some([links(before)[0], after]));
    after.links.set(Some([before, links(after)[1]]));
}

impl SpanList {
    pub const fn new() -> Self {
        Self { first: None }
    }

    pub fn first(&self) -> Option<Span> {
        self.first
    }

    pub fn push_back(&mut self, span: Span) {
        span.links.set(Some([span, span]));
        let first = *self.first.get_or_insert(span);
        join(links(first)[0], span);
        join(span, first);
    }

    pub fn push_front(&mut self, span: Span) {
        self.push_back(span);
        self.first = Some(span);
    }

    /// `span` must be in this list.
    pub fn remove(&mut self, span: Span) {
        let [before, after] = links(span);
        join(before, after);
        span.links.set(None);
        if self.first == Some(span) {
            self.first = (after != span).then_some(after);
        }
    }

    pub fn pop(&mut self) -> Option<Span> {
        self.first.inspect(|&span| self.remove(span))
    }

    pub fn iter(&self) -> impl Iterator<Item = Span> {
        std::iter::successors(self.first, |&span| {
            Some(links(span)[1]).filter(|&next| Some(next) != self.first)
        })
    }
}
