//! Slabs, and the pools through which threads share them.
//!
//! A slab's free blocks are bits in its record. So handing blocks out and taking them back touches none
//! of their memory, and they go out in address order however they came in.

use std::mem;

use super::class::{self, Class};
use crate::heap::native::misuse;
use crate::heap::native::pages::{PAGE, PageHeap, Request, Span, SpanList, State};
use crate::os::{Addr, Lock, Os, sanitizer};

/// Threads are spread over this many sets of pools: less contention and false sharing against more
/// partly used slabs.
const SHARDS: usize = 16;

/// One of the sets of pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard(u8);

impl Shard {
    /// For threads that have none of their own.
    pub const COMMON: Self = Self(0);
}

/// The slabs of one class in one shard. A full slab is in no list, and an empty one is freed at once.
struct Pool {
    partial: SpanList,
    /// The sum over `partial`.
    free_blocks: usize,
}

/// One pool to a cache line.
#[repr(align(64))]
struct PoolLock(Lock<Pool>);

struct Census {
    threads: [u32; SHARDS],
    /// Those from here on have never been used.
    shards_used: usize,
}

/// Only `fork` holds two locks at once: the census, then pools in order, then the pages.
pub struct Slabs {
    census: Lock<Census>,
    pools: [[PoolLock; class::COUNT]; SHARDS],
}

impl Slabs {
    pub const fn new() -> Self {
        const fn pool() -> PoolLock {
            PoolLock(Lock::new(Pool { partial: SpanList::new(), free_blocks: 0 }))
        }
        Self {
            census: Lock::new(Census { threads: [0; SHARDS], shards_used: 1 }),
            pools: [const { [const { pool() }; class::COUNT] }; SHARDS],
        }
    }

    /// The shard with the fewest threads. A new thread so takes over the slabs of one that has exited.
    pub fn join(&self) -> Shard {
        let mut census = self.census.lock();
        let shard = (0..SHARDS).min_by_key(|&shard| census.threads[shard]).unwrap_or(0);
        census.threads[shard] += 1;
        census.shards_used = census.shards_used.max(shard + 1);
        Shard(shard as u8)
    }

    pub fn leave(&self, shard: Shard) {
        self.census.lock().threads[usize::from(shard.0)] -= 1;
    }

    /// Writes free blocks to the start of `blocks` and says how many: none only if memory is exhausted.
    pub fn take(&self, pages: &PageHeap<impl Os>, shard: Shard, class: Class, blocks: &mut [Addr]) -> usize {
        let taken = self.pool(shard, class).lock().take(class, blocks);
        if taken > 0 {
            return taken;
        }
        let Some(slab) = new_slab(pages, shard, class) else {
            return self
                .pools_of(class)
                .map(|pool| pool.lock().take(class, blocks))
                .find(|&n| n > 0)
                .unwrap_or(0);
        };
        let taken = take_from_slab(slab, class, blocks);
        if slab.free_blocks.get() > 0 {
            let mut pool = self.pool(shard, class).lock();
            pool.free_blocks += slab.free_blocks.get() as usize;
            pool.partial.push_front(slab);
        }
        taken
    }

    /// Returns blocks to their slabs, whichever threads took them. It reorders `blocks`.
    ///
    /// # Safety
    ///
    /// The caller owns the blocks, which are of `class`, and has no more use for them.
    pub unsafe fn give_back(&self, pages: &PageHeap<impl Os>, class: Class, mut blocks: &mut [Addr]) {
        let mut emptied = SpanList::new();
        while let Some(&first) = blocks.first() {
            let shard = slab_of(pages, first, class).shard.get();
            let mut pool = self.pool(Shard(shard), class).lock();
            let mut elsewhere = 0;
            for index in 0..blocks.len() {
                let block = blocks[index];
                let slab = slab_of(pages, block, class);
                if slab.shard.get() == shard {
                    pool.put(slab, class, block, &mut emptied);
                } else {
                    blocks[elsewhere] = block;
                    elsewhere += 1;
                }
            }
            blocks = &mut blocks[..elsewhere];
        }
        while let Some(slab) = emptied.pop() {
            // SAFETY: all its blocks are free, and it has left its pool.
            unsafe { pages.free(slab) };
        }
    }

    /// Ends the process unless `block` is of `class` and has left its slab.
    pub fn expect_taken(&self, pages: &PageHeap<impl Os>, class: Class, block: Addr) {
        let slab = slab_of(pages, block, class);
        let _pool = self.pool(Shard(slab.shard.get()), class).lock();
        index_of_taken(slab, class, block);
    }

    /// The bytes of all free blocks in slabs.
    pub fn free_bytes(&self) -> usize {
        let shards = self.census.lock().shards_used;
        let pools = self.pools[..shards].iter().flat_map(|pools| pools.iter().zip(Class::all()));
        pools.map(|(pool, class)| pool.0.lock().free_blocks * class.size()).sum()
    }

    /// Takes every lock until [`Slabs::after_fork`].
    pub fn before_fork(&self) {
        let census = self.census.lock();
        self.pools[..census.shards_used].iter().flatten().for_each(|pool| mem::forget(pool.0.lock()));
        mem::forget(census);
    }

    /// # Safety
    ///
    /// This thread called [`Slabs::before_fork`].
    pub unsafe fn after_fork(&self) {
        // SAFETY: the caller's contract.
        let census = unsafe { self.census.resume() };
        for pool in self.pools[..census.shards_used].iter().flatten() {
            // SAFETY: the same pools were locked, since the census has been locked all along.
            drop(unsafe { pool.0.resume() });
        }
    }

    fn pool(&self, shard: Shard, class: Class) -> &Lock<Pool> {
        &self.pools[usize::from(shard.0) % SHARDS][class.index()].0
    }

    fn pools_of(&self, class: Class) -> impl Iterator<Item = &Lock<Pool>> {
        let shards = self.census.lock().shards_used;
        (0..shards).map(move |shard| self.pool(Shard(shard as u8), class))
    }

    /// Checks the pools against the slabs that the page heap knows.
    #[cfg(any(test, fuzzing))]
    pub fn check(&self, slabs: &[Span]) {
        let mut listed = 0;
        for class in Class::all() {
            for (shard, pool) in self.pools_of(class).enumerate() {
                let pool = pool.lock();
                for slab in pool.partial.iter() {
                    assert!(slabs.contains(&slab) && slab.len() == class.slab_bytes());
                    assert_eq!((slab.class.get(), slab.shard.get()), (class.index() as u8, shard as u8));
                    assert!((1..class.blocks_per_slab()).contains(&(slab.free_blocks.get() as usize)));
                    listed += 1;
                }
                assert_eq!(
                    pool.free_blocks,
                    pool.partial.iter().map(|slab| slab.free_blocks.get() as usize).sum::<usize>()
                );
            }
        }
        assert_eq!(listed, slabs.iter().filter(|slab| slab.free_blocks.get() > 0).count());
        for slab in slabs {
            assert_eq!(
                slab.free_blocks.get(),
                slab.free_bits.iter().map(|word| word.get().count_ones()).sum::<u32>()
            );
        }
    }
}

impl Pool {
    fn take(&mut self, class: Class, blocks: &mut [Addr]) -> usize {
        let mut taken = 0;
        while taken < blocks.len()
            && let Some(slab) = self.partial.first()
        {
            taken += take_from_slab(slab, class, &mut blocks[taken..]);
            if slab.free_blocks.get() == 0 {
                self.partial.remove(slab);
            }
        }
        self.free_blocks -= taken;
        taken
    }

    #[inline]
    fn put(&mut self, slab: Span, class: Class, block: Addr, emptied: &mut SpanList) {
        let index = index_of_taken(slab, class, block);
        slab.free_bits[index / 64].update(|word| word | 1 << (index % 64));
        let free = slab.free_blocks.get() + 1;
        slab.free_blocks.set(free);
        self.free_blocks += 1;
        if free == 1 {
            // At the back, where it has time to gather more.
            self.partial.push_back(slab);
        }
        if free as usize == class.blocks_per_slab() {
            self.partial.remove(slab);
            self.free_blocks -= free as usize;
            emptied.push_back(slab);
        }
    }
}

#[inline]
fn slab_of(pages: &PageHeap<impl Os>, block: Addr, class: Class) -> Span {
    match pages.map.get(block) {
        Some(slab) if slab.state() == State::Slab && usize::from(slab.class.get()) == class.index() => slab,
        found => misuse::not_as_described(found, block),
    }
}

/// The caller holds the lock of the slab's pool.
#[inline]
fn index_of_taken(slab: Span, class: Class, block: Addr) -> usize {
    let offset = block.0.wrapping_sub(slab.extent().start.0);
    let index = class.block_at(offset);
    if index >= class.blocks_per_slab() || index * class.size() != offset {
        misuse::foreign_pointer();
    }
    if slab.free_bits[index / 64].get() & 1 << (index % 64) != 0 {
        misuse::double_free();
    }
    index
}

fn new_slab(pages: &PageHeap<impl Os>, shard: Shard, class: Class) -> Option<Span> {
    let (slab, _) = pages.allocate(Request::new(class.slab_bytes(), PAGE), State::Slab).ok()?;
    sanitizer::forbid(slab.extent());
    slab.class.set(class.index() as u8);
    slab.shard.set(shard.0);
    slab.free_blocks.set(class.blocks_per_slab() as u32);
    for (index, word) in slab.free_bits.iter().enumerate() {
        let blocks = class.blocks_per_slab().saturating_sub(index * 64).min(64);
        word.set(u64::MAX.unbounded_shr(64 - blocks as u32));
    }
    // Only pages in which a block starts are ever looked up.
    for offset in (0..=slab.len() - class.size()).step_by(PAGE) {
        pages.map.set(slab.extent().start + offset, slab);
    }
    Some(slab)
}

/// The caller holds the slab, or its pool's lock.
fn take_from_slab(slab: Span, class: Class, blocks: &mut [Addr]) -> usize {
    let count = blocks.len().min(slab.free_blocks.get() as usize);
    let mut slots = blocks[..count].iter_mut();
    let size = class.size();
    for (index, word) in slab.free_bits.iter().enumerate() {
        let first = slab.extent().start + index * 64 * size;
        let mut bits = word.get();
        while bits != 0
            && let Some(slot) = slots.next()
        {
            *slot = first + bits.trailing_zeros() as usize * size;
            bits &= bits - 1;
        }
        word.set(bits);
        if slots.len() == 0 {
            break;
        }
    }
    slab.free_blocks.set(slab.free_blocks.get() - count as u32);
    count
}
