//! A list of spans, linked through their records.

use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::Span;
use super::span::Record;

/// A span is in at most one list at a time.
pub struct SpanList {
    first: Option<Span>,
    last: Option<Span>,
}

/// A span's neighbours in its list.
#[derive(Debug)]
pub struct Links {
    before: Link,
    after: Link,
}

#[derive(Debug)]
struct Link(AtomicPtr<Record>);

impl Link {
    #[inline]
    fn get(&self) -> Option<Span> {
        // SAFETY: it starts null, and only `set` writes it.
        unsafe { Span::from_ptr(self.0.load(Relaxed)) }
    }

    #[inline]
    fn set(&self, span: Option<Span>) {
        self.0.store(span.map_or(ptr::null_mut(), Span::as_ptr), Relaxed);
    }
}

impl SpanList {
    pub const fn new() -> Self {
        Self { first: None, last: None }
    }

    #[inline]
    pub fn first(&self) -> Option<Span> {
        self.first
    }

    #[inline]
    pub fn push_back(&mut self, span: Span) {
        self.join(self.last, Some(span));
        self.join(Some(span), None);
    }

    #[inline]
    pub fn push_front(&mut self, span: Span) {
        self.join(Some(span), self.first);
        self.join(None, Some(span));
    }

    /// `span` must be in this list.
    #[inline]
    pub fn remove(&mut self, span: Span) {
        self.join(span.links.before.get(), span.links.after.get());
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Span> {
        self.first.inspect(|&span| self.remove(span))
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Span> {
        std::iter::successors(self.first, |span| span.links.after.get())
    }

    #[inline]
    fn join(&mut self, before: Option<Span>, after: Option<Span>) {
        match before {
            Some(before) => before.links.after.set(after),
            None => self.first = after,
        }
        match after {
            Some(after) => after.links.before.set(before),
            None => self.last = before,
        }
    }
}
