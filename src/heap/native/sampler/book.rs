//! The samples that are live, and those that were at the peak. All others are forgotten, so its size is fixed.
//!
//! It is plain integers, and zeros are an empty one. So another process can read it when this one has died, however
//! and wherever that happened. Samples and frames are named by their index, and zero names none.

use std::iter::successors;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, compiler_fence};

use super::unwind::{Identified, Rule};
use crate::os::Addr;

/// The peak is cut into at least this many intervals: time against precision. A call site with a tenth of it then
/// has a standard error of 2.5% at most.
const RESOLUTION: usize = 16 << 10;

/// Precision in heaps below 16 MiB, against the time of programs that churn through small blocks.
const SHORTEST_INTERVAL: usize = 1 << 10;

/// Those from when the heap was smaller are thinned out when there are so many.
const MOST_LIVE: usize = 2 * RESOLUTION;

/// Calls beyond the innermost so many are lost. A sample then takes 1 KiB.
const DEPTH: usize = 244;

/// A stack ends at a return address or an object that no longer fits.
const FRAMES: usize = 256 << 10;
const OBJECTS: usize = 4 << 10;

pub const BUCKETS: usize = 1 << 16;

const STILL_LIVE: u64 = u64::MAX;

/// For each bucket, the marks of its live samples together.
type Marks = [AtomicU32; BUCKETS];

/// Each sample that has been used is in one list: its bucket's while it is live, that of the mourned if it has died
/// since the peak and was live then, or else that of the spare ones.
#[derive(Debug)]
#[repr(C)]
pub struct Book {
    /// For `tools::map_anew`, which has the first word.
    claim: u64,
    /// It ticks at each birth and death.
    clock: u64,
    peak_time: u64,
    /// The weights of the live samples, and the most that was.
    weight: usize,
    peak_weight: usize,
    live: usize,
    mourned: u32,
    spare: u32,
    samples_used: u32,
    buckets: [u32; BUCKETS],
    samples: [Sample; 2 * MOST_LIVE + 2],
    pub code: Code,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Sample {
    block: usize,
    pub bytes: usize,
    /// The bytes that it stands for.
    pub weight: usize,
    born: u64,
    died: u64,
    next: u32,
    depth: u32,
    /// The innermost first.
    frames: [u32; DEPTH],
}

/// The return addresses that have been seen, by file and offset. Those still hold after `dlclose`.
#[derive(Debug)]
#[repr(C)]
pub struct Code {
    frames_used: u32,
    objects_used: u32,
    buckets: [u32; BUCKETS],
    frames: [Frame; FRAMES],
    objects: [File; OBJECTS],
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Frame {
    key: Key,
    object: u32,
    next: u32,
    /// The frame that called it last time, and so probably does now.
    caller: u32,
    rule: Rule,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
struct Key {
    fingerprint: u64,
    offset: usize,
}

#[derive(Debug)]
#[repr(C)]
struct File {
    fingerprint: u64,
    len: usize,
    path: [u8; 1008],
}

pub struct Place {
    pub bucket: usize,
    /// One bit. Nearly every free can tell by it that its block is no sample.
    pub mark: u32,
}

impl Place {
    /// The blocks of 8 KiB of addresses share a cache line of marks.
    #[inline]
    pub fn of(block: Addr) -> Self {
        let scatter = (block.0 >> 13).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        let granule = block.0 >> 4 & 511 ^ scatter;
        Self { bucket: (granule >> 5) % BUCKETS, mark: 1 << (granule & 31) }
    }
}

/// Each bit of the result depends on every bit of `word`.
#[inline]
pub fn mix(word: u64) -> u64 {
    let product = u128::from(word) * u128::from(word ^ 0xe703_7ed1_a0b4_28db);
    (product >> 64) as u64 ^ product as u64
}

impl Book {
    /// The bytes from one sample to the next, on average.
    pub fn interval(&self) -> usize {
        // In steps of an eighth.
        let exact = (self.peak_weight / RESOLUTION).max(SHORTEST_INTERVAL);
        exact & usize::MAX << (exact.ilog2() - 3)
    }

    /// `walk` writes the stack, and says how deep it is.
    pub(super) fn add(
        &mut self,
        block: Addr,
        bytes: usize,
        weight: usize,
        marks: &Marks,
        walk: impl FnOnce(&mut Code, &mut [u32]) -> usize,
    ) {
        let Some(index) = self.take_spare() else { return };
        let (sample, Place { bucket, mark }) = (&mut self.samples[index as usize], Place::of(block));
        sample.depth = walk(&mut self.code, &mut sample.frames) as u32;
        self.clock += 1;
        (sample.block, sample.bytes, sample.weight, sample.born) = (block.0, bytes, weight, self.clock);
        // If the process is killed before this, the sample does not count.
        compiler_fence(SeqCst);
        sample.died = STILL_LIVE;
        sample.next = std::mem::replace(&mut self.buckets[bucket], index);
        marks[bucket].store(marks[bucket].load(Relaxed) | mark, Relaxed);
        (self.live, self.weight) = (self.live + 1, self.weight + weight);
        if self.weight > self.peak_weight {
            (self.peak_weight, self.peak_time) = (self.weight, self.clock);
            while let index @ 1.. = self.mourned {
                self.mourned = std::mem::replace(&mut self.samples[index as usize].next, self.spare);
                self.spare = index;
            }
        }
    }

    fn take_spare(&mut self) -> Option<u32> {
        if self.live > MOST_LIVE {
            return None;
        }
        if let index @ 1.. = self.spare {
            self.spare = self.samples[index as usize].next;
            return Some(index);
        }
        self.samples.get(self.samples_used as usize + 1)?;
        self.samples_used += 1;
        Some(self.samples_used)
    }

    /// The block need not be a sample.
    pub(super) fn remove(&mut self, block: Addr, marks: &Marks) {
        marks[Place::of(block).bucket].store(self.unlink(block), Relaxed);
    }

    /// Returns the marks of the samples that remain in its bucket.
    fn unlink(&mut self, block: Addr) -> u32 {
        let bucket = Place::of(block).bucket;
        let (mut rest, mut remaining) = (std::mem::take(&mut self.buckets[bucket]), 0);
        while let index @ 1.. = rest {
            let sample = &mut self.samples[index as usize];
            let list = if sample.block == block.0 {
                self.clock += 1;
                (self.live, self.weight, sample.died) =
                    (self.live - 1, self.weight - sample.weight, self.clock);
                if sample.born <= self.peak_time { &mut self.mourned } else { &mut self.spare }
            } else {
                remaining |= Place::of(Addr(sample.block)).mark;
                &mut self.buckets[bucket]
            };
            rest = std::mem::replace(&mut sample.next, std::mem::replace(list, index));
        }
        remaining
    }

    /// Samples the light samples again, at today's interval. `roll` gives a random number below its argument.
    pub(super) fn thin_if_full(&mut self, marks: &Marks, mut roll: impl FnMut(usize) -> usize) {
        if self.live < MOST_LIVE {
            return;
        }
        let interval = self.interval();
        for index in 1..=self.samples_used as usize {
            let old = self.samples[index];
            if old.died == STILL_LIVE && old.weight < interval {
                // Its mark stays meanwhile, or a thread that frees it now would leave it live for ever.
                let remaining = self.unlink(Addr(old.block));
                if roll(interval) < old.weight {
                    self.add(Addr(old.block), old.bytes, interval, marks, |_, frames| {
                        frames.copy_from_slice(&old.frames);
                        old.depth as usize
                    });
                } else {
                    marks[Place::of(Addr(old.block)).bucket].store(remaining, Relaxed);
                }
            }
        }
    }
}

impl Code {
    /// The frame that called `callee` from an address in `object`, and how to get to its own caller.
    /// `find_rule` is asked only the first time.
    #[inline]
    pub(super) fn caller_of(
        &mut self,
        callee: u32,
        object: &Identified<'_>,
        address: Addr,
        find_rule: impl FnOnce() -> Rule,
    ) -> Option<(u32, Rule)> {
        let key = Key { fingerprint: object.fingerprint, offset: address.0.wrapping_sub(object.loaded.bias) };
        let mut index = self.frames[callee as usize].caller;
        if self.frames[index as usize].key != key {
            index = self.frame(key, object, find_rule)?;
            self.frames[callee as usize].caller = index;
        }
        Some((index, self.frames[index as usize].rule))
    }

    fn frame(&mut self, key: Key, object: &Identified<'_>, find_rule: impl FnOnce() -> Rule) -> Option<u32> {
        let bucket = mix(key.fingerprint ^ key.offset as u64) as usize % BUCKETS;
        let next = self.buckets[bucket];
        let chain = successors(Some(next), |&index| Some(self.frames[index as usize].next));
        if let Some(known) =
            chain.take_while(|&index| index != 0).find(|&index| self.frames[index as usize].key == key)
        {
            return Some(known);
        }
        let (object, index) = (self.file(object)?, self.frames_used + 1);
        *self.frames.get_mut(index as usize)? = Frame { key, object, next, caller: 0, rule: find_rule() };
        (self.frames_used, self.buckets[bucket]) = (index, index);
        Some(index)
    }

    #[cold]
    fn file(&mut self, &Identified { loaded: object, fingerprint }: &Identified<'_>) -> Option<u32> {
        let known = &self.objects[..self.objects_used as usize];
        if let Some(index) = known.iter().rposition(|file| file.fingerprint == fingerprint) {
            return Some(index as u32);
        }
        let file = self.objects.get_mut(self.objects_used as usize)?;
        (file.fingerprint, file.len) = (fingerprint, object.write_path(&mut file.path).unwrap_or(0));
        self.objects_used += 1;
        Some(self.objects_used - 1)
    }
}

/// Reading, which trusts no index: a wild write of the program's may have hit anything.
impl Book {
    /// Each sample that was live at the peak, or is now, with which of the two holds.
    pub fn samples(&self) -> impl Iterator<Item = (&Sample, [bool; 2])> {
        let used = self.samples.iter().skip(1).take(self.samples_used as usize);
        used.map(|it| (it, [(it.born..it.died).contains(&self.peak_time), it.died == STILL_LIVE]))
            .filter(|(_, when)| when.contains(&true))
    }

    /// The path of a frame's file, and its address there.
    pub fn locate(&self, frame: u32) -> Option<(&[u8], usize)> {
        let frame = self.code.frames.get(frame as usize)?;
        let file = self.code.objects.get(frame.object as usize)?;
        Some((file.path.get(..file.len)?, frame.key.offset))
    }
}

impl Sample {
    /// The innermost first.
    pub fn stack(&self) -> &[u32] {
        self.frames.get(..self.depth as usize).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Allocates as the sampler does, with a site's number for a stack.
    struct Program {
        book: Box<Book>,
        marks: Box<Marks>,
        dice: fastrand::Rng,
    }

    impl Program {
        fn new() -> Self {
            // SAFETY: zeros are valid for both.
            let (book, marks) = unsafe { (Box::new_zeroed().assume_init(), Box::new_zeroed().assume_init()) };
            Self { book, marks, dice: fastrand::Rng::with_seed(1) }
        }

        fn allocate(&mut self, block: usize, bytes: usize, site: u32) {
            let interval = self.book.interval();
            if self.dice.usize(..interval) < bytes {
                let walk = |_: &mut Code, stack: &mut [u32]| (stack[0] = site, 1).1;
                self.book.add(Addr(block * 16), bytes, bytes.max(interval), &self.marks, walk);
                self.book.thin_if_full(&self.marks, |sides| self.dice.usize(..sides));
            }
        }

        fn free(&mut self, block: usize) {
            let Place { bucket, mark } = Place::of(Addr(block * 16));
            if self.marks[bucket].load(Relaxed) & mark != 0 {
                self.book.remove(Addr(block * 16), &self.marks);
            }
        }

        /// At the peak, and now.
        fn held_by(&self, site: u32) -> [usize; 2] {
            let own = || self.book.samples().filter(|(sample, _)| sample.stack() == [site]);
            [0, 1].map(|when| own().filter(|(_, is_live)| is_live[when]).map(|(it, _)| it.weight).sum())
        }
    }

    #[test]
    fn a_tenth_of_the_peak_is_known_within_a_tenth_however_the_heap_grew() {
        const BLOCKS: usize = 400_000;
        let mut program = Program::new();
        // The first tenth is thinned out as the others come, and the last is sampled at the longest interval.
        (0..BLOCKS).for_each(|block| program.allocate(block, 3000, (block * 10 / BLOCKS) as u32));
        (BLOCKS / 10..BLOCKS).for_each(|block| program.free(block));
        for site in 0..10 {
            let [at_peak, at_end] = program.held_by(site);
            assert!(at_peak.abs_diff(BLOCKS * 300) < BLOCKS * 30, "site {site} has {at_peak}");
            assert_eq!(at_end, if site == 0 { at_peak } else { 0 });
        }
    }

    /// Another thread may free the block at any moment, and then looks at its mark without the lock.
    #[test]
    fn thinning_never_unmarks_a_sample_that_it_keeps() {
        let Program { mut book, marks, .. } = Program::new();
        (0..MOST_LIVE).for_each(|block| book.add(Addr(block << 13), 1, SHORTEST_INTERVAL, &marks, |_, _| 0));
        let mut blocks = (0..MOST_LIVE).map(|block| Place::of(Addr(block << 13)));
        book.thin_if_full(&marks, |_| {
            assert!(blocks.next().is_none_or(|it| marks[it.bucket].load(Relaxed) & it.mark != 0));
            0
        });
        assert!(blocks.next().is_none());
    }

    #[test]
    fn churn_of_any_length_reuses_its_samples_and_leaves_the_peak_alone() {
        let mut program = Program::new();
        program.allocate(0, 1 << 20, 1);
        program.free(0);
        for block in 0..3 * program.book.samples.len() {
            program.allocate(block + 100, 5000, 2);
            program.free(block);
        }
        assert_eq!([program.held_by(1), program.held_by(2)], [[1 << 20, 0], [0, 500_000]]);
        assert_eq!(program.book.samples_used, 102);
    }
}
