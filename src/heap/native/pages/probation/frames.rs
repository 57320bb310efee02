//! What is known of each frame.

use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::heap::native::Contents;
use crate::heap::native::pages::PageMap;
use crate::os::{Addr, Extent, FRAME};

/// Blocks that are likely to come from one place in the program, and so to be used alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind(pub u8);

impl Kind {
    pub const COUNT: usize = 64;

    pub const NONE: Self = Self(0);
    pub const SLOW_GROWTH: Self = Self(1);

    /// The set of all that are zeroed.
    pub const ZEROED: u64 = u64::MAX << 32;

    /// One for each doubling of size from 128 KiB on, zeroed or not, and one for all that grow slowly.
    #[inline]
    pub fn of(contents: Contents, len: usize) -> Self {
        let octave = (len >> 16).max(1).ilog2().min(29) as u8 + 2;
        Self(match contents {
            Contents::SlowGrowth { .. } => Self::SLOW_GROWTH.0,
            Contents::Any => octave,
            Contents::Zeros => 32 + octave,
        })
    }

    pub fn is_zeroed(self) -> bool {
        self.0 >= 32
    }

    pub fn index(self) -> usize {
        usize::from(self.0) % Self::COUNT
    }

    /// Sets of kinds are words.
    pub fn bit(self) -> u64 {
        1 << self.index()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Seen to be densely written, or empty, or from the heap's first few MiB.
    Settled,
    /// Empty, and advised to be huge already.
    Ready,
    /// Advised to be huge, so one write makes all of it resident.
    Offered,
    /// Resident because it was offered or cleared, and now advised to be small.
    Withdrawn,
    /// Warm already when we zeroed it for a block.
    Cleared,
    /// On small pages, of which those are resident that were touched.
    Thin,
    /// Thin since it was split. The kernel calls all its pages resident, so only their contents tell.
    Split,
    /// On small pages since a part of it was given back.
    Broken,
}

impl Standing {
    pub const ALL: [Self; 8] = [
        Self::Settled,
        Self::Ready,
        Self::Offered,
        Self::Withdrawn,
        Self::Cleared,
        Self::Thin,
        Self::Split,
        Self::Broken,
    ];

    /// Whether it is known to be on small pages.
    pub fn is_small(self) -> bool {
        matches!(self, Self::Thin | Self::Split | Self::Broken)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    pub standing: Standing,
    /// Of the block for which it got that standing.
    pub kind: Kind,
    /// How many of its samples held data when it was last looked at.
    pub written: u8,
    /// How many looks in a row have found that number.
    pub age: u8,
}

impl Frame {
    pub const SETTLED: Self = Self::new(Standing::Settled, Kind::NONE);

    pub const BROKEN: Self = Self::new(Standing::Broken, Kind::NONE);

    pub const fn new(standing: Standing, kind: Kind) -> Self {
        Self { standing, kind, written: 0, age: 0 }
    }

    #[inline]
    fn from_word(word: u32) -> Self {
        let [standing, kind, written, age] = word.to_le_bytes();
        Self {
            standing: Standing::ALL[usize::from(standing) % Standing::ALL.len()],
            kind: Kind(kind),
            written,
            age,
        }
    }

    fn to_word(self) -> u32 {
        u32::from_le_bytes([self.standing as u8, self.kind.0, self.written, self.age])
    }
}

/// How many frames have each standing but the first.
pub struct Counts([AtomicIsize; Standing::ALL.len()]);

impl Counts {
    pub const fn new() -> Self {
        Self([const { AtomicIsize::new(0) }; Standing::ALL.len()])
    }

    #[inline]
    pub fn bytes(&self, standing: Standing) -> usize {
        self.0[standing as usize].load(Relaxed).max(0) as usize * FRAME
    }

    #[inline]
    pub fn thin_bytes(&self) -> usize {
        self.bytes(Standing::Thin) + self.bytes(Standing::Split)
    }

    /// The most that could be wasted on huge pages before anyone noticed.
    pub fn exposure(&self) -> usize {
        self.bytes(Standing::Offered) + self.bytes(Standing::Withdrawn)
    }

    pub fn unproven_bytes(&self) -> usize {
        self.exposure() + self.bytes(Standing::Cleared) + self.thin_bytes()
    }
}

/// The table of all frames. Each method acts on every frame that its extent touches.
#[derive(Clone, Copy)]
pub struct Frames<'a> {
    pub map: &'a PageMap,
    pub counts: &'a Counts,
}

impl Frames<'_> {
    #[inline]
    pub fn at(self, addr: Addr) -> Frame {
        self.iter(Extent::new(addr, 1)).next().map_or(Frame::SETTLED, |(_, frame)| frame)
    }

    #[inline]
    pub fn iter(self, extent: Extent) -> impl Iterator<Item = (Extent, Frame)> {
        self.map.frames(extent).map(|(place, word)| (place, Frame::from_word(word.load(Relaxed))))
    }

    /// The longest runs of frames that are `wanted`.
    pub fn runs(self, extent: Extent, wanted: impl Fn(Frame) -> bool) -> impl Iterator<Item = Extent> {
        let mut places =
            self.iter(extent).filter(move |&(_, frame)| wanted(frame)).map(|(place, _)| place).peekable();
        std::iter::from_fn(move || {
            let mut run = places.next()?;
            while let Some(next) = places.next_if(|next| next.start == run.end) {
                run.end = next.end;
            }
            Some(run)
        })
    }

    pub fn set(self, extent: Extent, frame: Frame) {
        self.update(extent, |_| frame);
    }

    pub fn update(self, extent: Extent, change: impl Fn(Frame) -> Frame) {
        for (_, word) in self.map.frames(extent) {
            let changed = |old| Some(change(Frame::from_word(old)).to_word()).filter(|&new| new != old);
            if let Ok(old) = word.fetch_update(Relaxed, Relaxed, changed).map(Frame::from_word) {
                self.counts.0[old.standing as usize].fetch_sub(1, Relaxed);
                self.counts.0[change(old).standing as usize].fetch_add(1, Relaxed);
            }
        }
    }
}
