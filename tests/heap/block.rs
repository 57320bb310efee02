//! A block of the heap that knows what it should hold.

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;
use std::ptr::NonNull;

use tensorheap::TensorHeap;

/// The contents change every so many bytes, so that pages moved to the wrong place show.
const STRIPE: usize = 16 << 10;

pub fn layout(size: usize, align: usize) -> Layout {
    Layout::from_size_align(size, align).unwrap()
}

/// Quick even in a debug build, since it is one `memcmp`.
pub fn is_all(bytes: &[u8], value: u8) -> bool {
    bytes.split_first().is_none_or(|(&first, rest)| first == value && rest == &bytes[..rest.len()])
}

/// Every byte of it is written when it is made, and checked when it is resized or dropped.
pub struct Block {
    start: NonNull<u8>,
    layout: Layout,
    tag: u8,
}

// SAFETY: it owns its bytes.
unsafe impl Send for Block {}

impl Block {
    pub fn new(size: usize) -> Self {
        Self::try_new(layout(size, 1)).expect("out of memory")
    }

    pub fn try_new(layout: Layout) -> Option<Self> {
        assert!(layout.size() > 0);
        // SAFETY: the layout is not empty.
        Some(Self::adopt(NonNull::new(unsafe { TensorHeap.alloc(layout) })?, layout))
    }

    /// Checks that it came zeroed.
    pub fn zeroed(layout: Layout) -> Self {
        assert!(layout.size() > 0);
        // SAFETY: the layout is not empty.
        let start =
            NonNull::new(black_box(unsafe { TensorHeap.alloc_zeroed(layout) })).expect("out of memory");
        // SAFETY: the block is ours, and initialised.
        let bytes = unsafe { NonNull::slice_from_raw_parts(start, layout.size()).as_ref() };
        assert!(is_all(bytes, 0), "{layout:?} is not zero");
        Self::adopt(start, layout)
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub fn len(&self) -> usize {
        self.layout.size()
    }

    /// False if memory is exhausted.
    #[must_use]
    pub fn resize(&mut self, size: usize) -> bool {
        let new = layout(size, self.layout.align());
        assert!(size > 0);
        // SAFETY: the block is ours, and the new layout is valid and not empty.
        let Some(start) = NonNull::new(unsafe { TensorHeap.realloc(self.as_ptr(), self.layout, size) })
        else {
            return false;
        };
        self.start = start;
        self.verify(self.len().min(size));
        std::mem::forget(std::mem::replace(self, Self::adopt(start, new)));
        true
    }

    fn adopt(start: NonNull<u8>, layout: Layout) -> Self {
        let (address, size) = (start.addr().get(), layout.size());
        assert_eq!(address % layout.align().max(if size >= 256 { 64 } else { 1 }), 0, "{layout:?}");
        let block = Self { start, layout, tag: (address / 8 % 251 + size % 241) as u8 };
        for (stripe, value) in block.stripes(size) {
            // SAFETY: a part of the block.
            unsafe { stripe.cast::<u8>().write_bytes(value, stripe.len()) };
        }
        black_box(block)
    }

    fn verify(&self, len: usize) {
        // SAFETY: parts of the block, which were written.
        let is_intact = self.stripes(len).all(|(stripe, value)| is_all(unsafe { stripe.as_ref() }, value));
        assert!(is_intact, "the block of {:?} at {:p} changed", self.layout, self.start);
    }

    /// The first `len` bytes in stripes, each with its value, which is never zero.
    fn stripes(&self, len: usize) -> impl Iterator<Item = (NonNull<[u8]>, u8)> {
        (0..len).step_by(STRIPE).map(move |offset| {
            let start = self.start.map_addr(|start| start.saturating_add(offset));
            let value = (usize::from(self.tag) + offset / STRIPE) % 255 + 1;
            (NonNull::slice_from_raw_parts(start, STRIPE.min(len - offset)), value as u8)
        })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.verify(self.len());
        }
        // SAFETY: the block is ours, and has this layout.
        unsafe { TensorHeap.dealloc(self.as_ptr(), self.layout) };
    }
}
