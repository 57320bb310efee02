//! Zeroed large blocks, which programs use in two opposite ways.
//!
//! A tensor is written all over, and is best served by clearing warm huge pages. A sparse table is
//! hardly touched, and is best served by fresh small pages that cost nothing until they are. Nothing in
//! the request tells the two apart, so a few pages of each big zeroed block are sampled when it is freed.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicUsize};

use super::pages::{PAGE, Span, State, Zeros};
use crate::os::{Addr, Extent, Os};

/// Smaller blocks are always cleared: a mapping of their own would save little.
pub const SPARSE_MIN: usize = 8 << 20;

const SAMPLES: usize = 32;

/// A block is sparse if no more of its samples than this were touched.
const SPARSE_SAMPLES: usize = SAMPLES / 8;

/// What one sparse block adds to the evidence. Each block served as sparse takes one away, so a wrong
/// guess cannot go on for long even if those blocks are never freed.
const SPARSE_WEIGHT: i32 = 2;

/// One sparse block is not enough.
const CONVINCED: i32 = SPARSE_WEIGHT + 1;
const MOST_EVIDENCE: i32 = 32;

/// Each wrong guess multiplies by this the evidence needed for the next, since a block that was filled
/// with zeros, or only read, looks sparse every time.
const DOUBT_FACTOR: i32 = 8;

/// Whether the program's zeroed blocks have been sparse. Races between threads only blur the guess.
pub struct Sparseness {
    evidence: AtomicI32,
    doubt: AtomicI32,
    /// The bytes made resident for sparse blocks since the last dense one.
    wasted: AtomicUsize,
}

impl Sparseness {
    pub const fn new() -> Self {
        Self { evidence: AtomicI32::new(0), doubt: AtomicI32::new(0), wasted: AtomicUsize::new(0) }
    }

    /// Whether to serve the next big zeroed block as a sparse one.
    pub fn bet_on_sparse(&self) -> bool {
        let spend = |evidence| (evidence >= CONVINCED).then(|| evidence - 1);
        self.evidence.fetch_update(Relaxed, Relaxed, spend).is_ok()
    }

    /// How much warm memory it took to learn that the blocks are sparse. It says so once.
    pub fn take_waste(&self) -> usize {
        self.wasted.swap(0, Relaxed)
    }

    /// Learns from a zeroed block of at least [`SPARSE_MIN`] bytes that is about to be freed.
    ///
    /// # Safety
    ///
    /// The caller owns `block`, which lies in `span`.
    pub unsafe fn learn(&self, os: &impl Os, span: Span, block: Extent) {
        let was_bet = span.state() == State::Separate;
        let is_touched = |&page: &Addr| {
            // SAFETY: the caller owns the block, and so each page inside it.
            if was_bet { os.is_resident(page) } else { unsafe { holds_data(page) } }
        };
        let is_sparse = sample(block).filter(is_touched).nth(SPARSE_SAMPLES).is_none();
        if !is_sparse {
            self.wasted.store(0, Relaxed);
        } else if !was_bet {
            self.wasted.fetch_add(span.len(), Relaxed);
        }
        let evidence = self.evidence.load(Relaxed);
        let evidence = if is_sparse {
            (evidence + SPARSE_WEIGHT).min(MOST_EVIDENCE)
        } else if was_bet {
            let doubt = self.doubt.load(Relaxed).max(SPARSE_WEIGHT).saturating_mul(DOUBT_FACTOR);
            self.doubt.store(doubt, Relaxed);
            -doubt
        } else {
            evidence.min(0)
        };
        self.evidence.store(evidence, Relaxed);
    }
}

/// One page from each of equal stretches of the block, at uneven offsets so that no stride can hide.
fn sample(block: Extent) -> impl Iterator<Item = Addr> {
    let pages = block.inner(PAGE);
    let stretch = pages.len() / PAGE / SAMPLES;
    (0..SAMPLES).map(move |index| pages.start + (index * stretch + index * 0x9e37_79b9 % stretch) * PAGE)
}

/// # Safety
///
/// The caller owns the page.
unsafe fn holds_data(page: Addr) -> bool {
    // The program may have left bytes undefined. For all the compiler knows, this gives them values.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: it does nothing.
    unsafe {
        std::arch::asm!("/* {} */", in(reg) page.as_ptr::<u8>(), options(nostack, preserves_flags));
    }
    // SAFETY: the caller's contract.
    (0..PAGE / 8).any(|word| unsafe { page.as_ptr::<u64>().add(word).read_volatile() } != 0)
}

/// Clears `block`, except where `zeros` says that there is no need.
///
/// # Safety
///
/// The caller owns `block`.
pub unsafe fn clear(block: Extent, zeros: &Zeros) {
    // SAFETY: it is given only parts of the block.
    let clear = |part: Extent| unsafe { part.start.as_ptr::<u8>().write_bytes(0, part.len()) };
    let mut rest = block;
    for &zero in zeros.iter().filter(|zero| !zero.is_empty()) {
        let [before, after] = rest.around(zero);
        clear(before);
        rest = after;
    }
    clear(rest);
}
