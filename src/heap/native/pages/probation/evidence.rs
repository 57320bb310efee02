//! How densely a frame is written.
//!
//! Small pages are resident where they were touched, so the kernel knows. Of a huge page, only its contents tell.

use crate::os::{Addr, Extent, FRAME, Os, PAGE};

/// How many pages of a frame are read. It is dense if each holds data.
pub const SAMPLES: u8 = 8;

/// How many frames the kernel is asked about at once.
pub const BATCH: usize = 32;

/// Room for what the kernel tells us, which is too much for the stack of a program's thread.
pub struct Lens([[u8; PAGE]; SAMPLES as usize]);

impl Lens {
    pub const fn new() -> Self {
        Self([[0; _]; _])
    }

    /// Whether each frame of a batch is nearly all resident. Nothing, if the kernel will not say.
    pub fn fullness<O: Os>(
        &mut self,
        os: &O,
        batch: Extent,
    ) -> impl Iterator<Item = (Extent, bool)> + use<O> {
        let mut full = [None; BATCH];
        if let Some(states) = os.residency(batch, self.0.as_flattened_mut()) {
            let by_frame = states.chunks(states.len() / (batch.len() / FRAME));
            full.iter_mut().zip(by_frame).for_each(|(full, states)| *full = Some(is_full(states)));
        }
        batch.cut(FRAME).zip(full.into_iter().flatten())
    }

    pub fn are_filled_with(&mut self, os: &impl Os, pages: [Addr; 2], byte: u8) -> Option<[bool; 2]> {
        let copies = self.0.first_chunk_mut()?;
        os.peek(pages, copies).then(|| copies.each_ref().map(|page| *page == [byte; PAGE]))
    }

    /// How many sampled pages hold data: one from each of equal stretches, at offsets that no stride can match.
    pub fn count_written(&mut self, os: &impl Os, part: Extent) -> Option<u8> {
        let count = part.len() / PAGE;
        let pages = std::array::from_fn(|index| {
            let noise = (part.start.0 / PAGE + index).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
            part.start + (index * count + noise % count) / usize::from(SAMPLES) * PAGE
        });
        os.peek(pages, &mut self.0).then(|| self.0.iter().filter(|&page| *page != [0; PAGE]).count() as u8)
    }
}

/// Whether nearly all of these pages are resident.
pub fn is_full(states: &[u8]) -> bool {
    states.iter().map(|state| u32::from(state & 1)).sum::<u32>() as usize * 16 >= states.len() * 15
}
