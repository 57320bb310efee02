//! From an address to its span.

use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::span::Record;
use super::{PAGE, Span};
use crate::os::{ADDRESS_LIMIT, Addr, Extent, Os};

/// Entries in the root and in each leaf.
const FAN_OUT: usize = (ADDRESS_LIMIT / PAGE).isqrt();
const LEAF_COVERS: usize = FAN_OUT * PAGE;

type Node<T> = [AtomicPtr<T>; FAN_OUT];

/// A two-level table with an entry for each page, whose nodes are mapped on demand and never unmapped.
///
/// The first and last page of every span have a true entry, and so has every page of a slab. Other
/// entries are stale or null. Entries need no ordering of their own: an entry is trusted only under the
/// pages' lock or by the owner of a block in that page, who got the block after the entry was written.
pub struct PageMap {
    root: AtomicPtr<Node<Node<Record>>>,
}

impl PageMap {
    pub const fn new() -> Self {
        Self { root: AtomicPtr::new(ptr::null_mut()) }
    }

    #[inline]
    pub fn get(&self, addr: Addr) -> Option<Span> {
        NonNull::new(self.entry(addr)?.load(Relaxed)).map(Span)
    }

    /// `addr` must have been covered.
    #[inline]
    pub fn set(&self, addr: Addr, span: Span) {
        if let Some(entry) = self.entry(addr) {
            entry.store(span.0.as_ptr(), Relaxed);
        }
    }

    /// Maps the nodes that `extent` needs. Call it under the pages' lock.
    pub(super) fn cover(&self, os: &impl Os, extent: Extent) -> Option<()> {
        let root = follow_or_map(&self.root, os)?;
        for leaf in extent.start.0 / LEAF_COVERS..extent.end.0.div_ceil(LEAF_COVERS) {
            follow_or_map(root.get(leaf)?, os)?;
        }
        Some(())
    }

    /// Gives back the memory of the entries inside `span`, which the caller holds and is no slab.
    pub(super) fn purge_inside(&self, os: &impl Os, span: Span) {
        let mut rest = Extent::between(span.extent().start + PAGE, span.extent().end - PAGE);
        while let Some(first) = self.entry(rest.start).filter(|_| !rest.is_empty()) {
            let end = rest.end.min((rest.start + 1).align_up(LEAF_COVERS));
            let entries =
                Extent::new(Addr::of(first.as_ptr()), (end - rest.start) / PAGE * size_of_val(first));
            let pages = entries.inner(os.page_size());
            if !pages.is_empty() {
                // SAFETY: nobody uses these entries while the caller holds the span, and null is a valid one.
                unsafe { os.purge(pages) };
            }
            rest.start = end;
        }
    }

    #[inline]
    fn entry(&self, addr: Addr) -> Option<&AtomicPtr<Record>> {
        let leaf = follow(follow(&self.root)?.get(addr.0 / LEAF_COVERS)?)?;
        Some(&leaf[addr.0 / PAGE % FAN_OUT])
    }
}

#[inline]
fn follow<T>(link: &AtomicPtr<Node<T>>) -> Option<&Node<T>> {
    // SAFETY: a link is null or a node that `follow_or_map` mapped for good; zeros are a valid node.
    unsafe { link.load(Acquire).as_ref() }
}

fn follow_or_map<'a, T>(link: &'a AtomicPtr<Node<T>>, os: &impl Os) -> Option<&'a Node<T>> {
    if follow(link).is_none() {
        link.store(os.map(size_of::<Node<T>>())?.start.as_ptr(), Release);
    }
    follow(link)
}
