//! From an address to its span, and to what is known of its frame.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

use super::Span;
use super::span::Record;
use crate::os::{ADDRESS_LIMIT, Addr, Extent, FRAME, Os, PAGE};

/// Entries in the root and in each leaf.
const FAN_OUT: usize = (ADDRESS_LIMIT / PAGE).isqrt();
const LEAF_COVERS: usize = FAN_OUT * PAGE;

const TAG_BITS: usize = align_of::<Record>() - 1;

struct Root([AtomicPtr<Leaf>; FAN_OUT]);

#[repr(C)]
struct Leaf {
    pages: [AtomicPtr<Record>; FAN_OUT],
    frames: [AtomicU32; LEAF_COVERS / FRAME],
}

/// A two-level table with an entry for each page, whose nodes are mapped on demand and never unmapped.
///
/// The first and last page of every span have a true entry, and so has every page of a slab. Other
/// entries are stale or null. Entries need no ordering of their own: an entry is trusted only under the
/// pages' lock or by the owner of a block in that page, who got the block after the entry was written.
pub struct PageMap {
    root: AtomicPtr<Root>,
    /// The lowest and the highest address that was ever covered.
    bounds: [AtomicUsize; 2],
}

impl PageMap {
    pub const fn new() -> Self {
        Self {
            root: AtomicPtr::new(ptr::null_mut()),
            bounds: [AtomicUsize::new(ADDRESS_LIMIT), AtomicUsize::new(0)],
        }
    }

    #[inline]
    pub fn get(&self, addr: Addr) -> Option<Span> {
        // SAFETY: an entry starts null, and only `set_tagged` writes it.
        unsafe { Span::from_ptr(self.entry(addr)?.load(Relaxed).map_addr(|word| word & !TAG_BITS)) }
    }

    /// Zero unless it was set with the entry. It spares reading the record.
    #[inline]
    pub fn tag(&self, addr: Addr) -> usize {
        self.entry(addr).map_or(0, |entry| entry.load(Relaxed).addr() & TAG_BITS)
    }

    /// `addr` must have been covered.
    #[inline]
    pub fn set(&self, addr: Addr, span: Span) {
        self.set_tagged(addr, span, 0);
    }

    #[inline]
    pub fn set_tagged(&self, addr: Addr, span: Span, tag: usize) {
        if let Some(entry) = self.entry(addr) {
            entry.store(span.as_ptr().map_addr(|word| word | tag & TAG_BITS), Relaxed);
        }
    }

    /// All addresses of the heap lie in this.
    pub(super) fn bounds(&self) -> Extent {
        Extent::between(Addr(self.bounds[0].load(Relaxed)), Addr(self.bounds[1].load(Relaxed)))
    }

    /// Each covered frame that `extent` touches, with a word for the probation's use.
    #[inline]
    pub(super) fn frames(&self, extent: Extent) -> impl Iterator<Item = (Extent, &AtomicU32)> {
        extent.cut(LEAF_COVERS).filter_map(|part| Some((part, self.leaf(part.start)?))).flat_map(
            |(part, leaf)| {
                let frames = part.outer(FRAME);
                (frames.start.0..frames.end.0)
                    .step_by(FRAME)
                    .map(|start| (Extent::new(Addr(start), FRAME), &leaf.frames[start % LEAF_COVERS / FRAME]))
            },
        )
    }

    /// Maps the nodes that `extent` needs. Call it under the pages' lock.
    pub(super) fn cover(&self, os: &impl Os, extent: Extent) -> Option<()> {
        let root = follow_or_map(&self.root, os)?;
        for part in extent.cut(LEAF_COVERS) {
            follow_or_map(root.0.get(part.start.0 / LEAF_COVERS)?, os)?;
        }
        self.bounds[0].fetch_min(extent.start.0, Relaxed);
        self.bounds[1].fetch_max(extent.end.0, Relaxed);
        Some(())
    }

    /// Gives back the memory of the entries inside `span`, which the caller holds and is no slab.
    pub(super) fn purge_inside(&self, os: &impl Os, span: Span) {
        for part in Extent::between(span.extent().start + PAGE, span.extent().end - PAGE).cut(LEAF_COVERS) {
            let Some(first) = self.entry(part.start) else { continue };
            let entries = Extent::new(Addr::of(first.as_ptr()), part.len() / PAGE * size_of_val(first));
            let pages = entries.inner(os.page_size());
            if !pages.is_empty() {
                // SAFETY: nobody uses these entries while the caller holds the span, and null is a valid one.
                unsafe { os.purge(pages) };
            }
        }
    }

    #[inline]
    fn entry(&self, addr: Addr) -> Option<&AtomicPtr<Record>> {
        Some(&self.leaf(addr)?.pages[addr.0 / PAGE % FAN_OUT])
    }

    #[inline]
    fn leaf(&self, addr: Addr) -> Option<&Leaf> {
        follow(follow(&self.root)?.0.get(addr.0 / LEAF_COVERS)?)
    }
}

#[inline]
fn follow<Node>(link: &AtomicPtr<Node>) -> Option<&Node> {
    // SAFETY: a link is null or a node that `follow_or_map` mapped for good; zeros are a valid root or leaf.
    unsafe { link.load(Acquire).as_ref() }
}

fn follow_or_map<'a, Node>(link: &'a AtomicPtr<Node>, os: &impl Os) -> Option<&'a Node> {
    if follow(link).is_none() {
        link.store(os.map(size_of::<Node>().next_multiple_of(os.page_size()))?.start.as_ptr(), Release);
    }
    follow(link)
}
