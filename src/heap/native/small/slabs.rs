//! Slabs, and the pools through which threads share them.
//!
//! A slab's free blocks are bits in its record. So handing blocks out and taking them back touches none
//! of their memory, and they go out in address order however they came in.

use std::mem;

use super::bin::Slot;
use super::class::{self, Class};
use crate::heap::native::pages::{PageHeap, Request, Span, SpanList, State, Tally};
use crate::heap::native::{Contents, misuse};
use crate::os::{Addr, Extent, Lock, Os, PAGE, sanitizer};

/// Threads are spread over this many sets of pools: less contention and false sharing against more
/// partly used slabs.
const SHARDS: usize = 16;

/// A pool that has used up this many slabs, and needs more than one, takes long ones while the page heap is crowded.
const CHURNING: u8 = 64;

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
    tally: Tally,
    slabs: usize,
    /// How many slabs have left it.
    churn: u8,
}

/// One pool to a cache line.
#[repr(align(64))]
struct PoolLock(Lock<Pool>);

struct Census {
    threads: [u32; SHARDS],
    /// Those from here on have never been used.
    shards_used: usize,
}

/// The order of locks is the census, the pools, and those of the pages.
pub struct Slabs {
    census: Lock<Census>,
    pools: [[PoolLock; class::COUNT]; SHARDS],
}

impl Slabs {
    pub const fn new() -> Self {
        const fn pool() -> PoolLock {
            PoolLock(Lock::new(Pool {
                partial: SpanList::new(),
                tally: Tally { free_blocks: 0, purged_bytes: 0 },
                slabs: 0,
                churn: 0,
            }))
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
    pub fn take(&self, pages: &PageHeap<impl Os>, shard: Shard, class: Class, blocks: &[Slot]) -> usize {
        let mut pool = self.pool(shard, class).lock();
        let (taken, is_busy) = (pool.take(class, blocks), pool.slabs > 0 && pool.churn >= CHURNING);
        drop(pool);
        if taken > 0 {
            return taken;
        }
        let long = (is_busy && pages.is_crowded()).then(|| new_slab(pages, class, class.long_slab_bytes()));
        let Some(slab) = long.flatten().or_else(|| new_slab(pages, class, class.slab_bytes())) else {
            return self
                .pools_of(class)
                .map(|pool| pool.lock().take(class, blocks))
                .find(|&n| n > 0)
                .unwrap_or(0);
        };
        let mut pool = self.pool(shard, class).lock();
        slab.vacancies.open(&mut pool.tally, [class.index() as u8, shard.0], class.block_at(slab.len()));
        pool.partial.push_front(slab);
        pool.slabs += 1;
        pool.take(class, blocks)
    }

    /// Returns blocks to their slabs, whichever threads took them. It overwrites `blocks`.
    ///
    /// # Safety
    ///
    /// The caller owns the blocks, which are of `class`, and has no more use for them.
    pub unsafe fn give_back(&self, pages: &PageHeap<impl Os>, class: Class, mut blocks: &[Slot]) {
        let mut emptied = SpanList::new();
        while let Some(first) = blocks.first() {
            let (mut slab, shard) = slab_of(pages, first.get(), class);
            let mut pool = self.pool(shard, class).lock();
            let (mut elsewhere, mut extent) = (0, slab.extent());
            for block in blocks.iter().map(Slot::get) {
                if !(extent.start..extent.end).contains(&block) {
                    let (other, its_shard) = slab_of(pages, block, class);
                    if its_shard != shard {
                        blocks[elsewhere].set(block);
                        elsewhere += 1;
                        continue;
                    }
                    (slab, extent) = (other, other.extent());
                }
                pool.put(
                    slab,
                    class,
                    index_of_taken(slab, class, block.0.wrapping_sub(extent.start.0)),
                    &mut emptied,
                );
            }
            blocks = &blocks[..elsewhere];
        }
        while let Some(slab) = emptied.pop() {
            tag_pages(pages, slab, class, 0);
            // SAFETY: all its blocks are free, and it has left its pool.
            unsafe { pages.free(slab) };
        }
    }

    /// Ends the process unless `block` is of `class` and has left its slab.
    pub fn expect_taken(&self, pages: &PageHeap<impl Os>, class: Class, block: Addr) {
        let (slab, shard) = slab_of(pages, block, class);
        let _pool = self.pool(shard, class).lock();
        index_of_taken(slab, class, block.0.wrapping_sub(slab.extent().start.0));
    }

    /// Gives back the pages in which all blocks are free.
    pub fn trim(&self, pages: &PageHeap<impl Os>) {
        for (class, pool) in
            Class::all().flat_map(|class| self.pools_of(class).map(move |pool| (class, pool)))
        {
            // One at a time, so that the pool's users need not wait for all.
            let slabs = pool.lock().partial.iter().count();
            (0..slabs).for_each(|_| pool.lock().trim_next(pages, class));
        }
    }

    /// The bytes of all free blocks in slabs, and how many of those have been given back.
    pub fn free_bytes(&self) -> (usize, usize) {
        let shards = self.census.lock().shards_used;
        let pools = self.pools[..shards].iter().flat_map(|pools| pools.iter().zip(Class::all()));
        pools.fold((0, 0), |(free, purged), (pool, class)| {
            let tally = &pool.0.lock().tally;
            (free + tally.free_blocks * class.size(), purged + tally.purged_bytes)
        })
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
    #[cfg(any(test, feature = "_fuzz"))]
    pub fn check(&self, slabs: &[Span]) {
        use crate::heap::native::pages::Vacancies;
        let mut listed = 0;
        for class in Class::all() {
            for (shard, pool) in self.pools_of(class).enumerate() {
                let pool = pool.lock();
                for slab in pool.partial.iter() {
                    assert!(
                        slabs.contains(&slab)
                            && [class.slab_bytes(), class.long_slab_bytes()].contains(&slab.len())
                    );
                    assert_eq!(slab.vacancies.pool(), [class.index() as u8, shard as u8]);
                    assert!((1..class.block_at(slab.len())).contains(&slab.vacancies.count()));
                    listed += 1;
                }
                let sum = |figure: fn(&_) -> usize| {
                    pool.partial.iter().map(|slab| figure(&slab.vacancies)).sum::<usize>()
                };
                assert_eq!(pool.tally.free_blocks, sum(Vacancies::count));
                assert_eq!(pool.tally.purged_bytes, sum(Vacancies::purged_bytes));
            }
        }
        assert_eq!(listed, slabs.iter().filter(|slab| slab.vacancies.count() > 0).count());
        for vacancies in slabs.iter().map(|slab| &slab.vacancies) {
            assert_eq!(
                vacancies.count(),
                (0..Vacancies::MOST).filter(|&block| vacancies.is_free(block)).count()
            );
        }
    }
}

impl Pool {
    fn take(&mut self, class: Class, blocks: &[Slot]) -> usize {
        let (mut slots, size) = (blocks.iter(), class.size());
        while slots.len() > 0
            && let Some(slab) = self.partial.first()
        {
            let start = slab.extent().start;
            slab.vacancies.take(&mut self.tally, &mut slots, |slot, index| slot.set(start + index * size));
            if slab.vacancies.count() == 0 {
                self.partial.remove(slab);
            }
        }
        blocks.len() - slots.len()
    }

    #[inline]
    fn put(&mut self, slab: Span, class: Class, index: usize, emptied: &mut SpanList) {
        let free = slab.vacancies.put(&mut self.tally, index);
        if free == 1 {
            // At the back, where it has time to gather more.
            self.partial.push_back(slab);
        }
        if free * class.size() == slab.len() {
            (self.slabs, self.churn) = (self.slabs - 1, self.churn.saturating_add(1));
            self.partial.remove(slab);
            slab.vacancies.close(&mut self.tally);
            emptied.push_back(slab);
        }
    }

    /// Gives back the free pages of the first slab, and makes it the last.
    fn trim_next(&mut self, pages: &PageHeap<impl Os>, class: Class) {
        let Some(slab) = self.partial.pop() else { return };
        self.partial.push_back(slab);
        let (start, blocks) = (slab.extent().start, class.block_at(slab.len()));
        let taken = (0..=blocks).filter(|&index| index == blocks || !slab.vacancies.is_free(index));
        let holes = taken.scan(0, |first_free, index| {
            let first = mem::replace(first_free, index + 1);
            Some(
                Extent::between(start + first * class.size(), start + index * class.size())
                    .inner(pages.os.page_size()),
            )
        });
        let holes = holes.filter(|hole| !hole.is_empty());
        if holes.clone().map(Extent::len).sum::<usize>() > slab.vacancies.purged_bytes() {
            // SAFETY: they hold only free blocks, which nobody can take while the pool is locked.
            let purged = holes.filter(|&hole| unsafe { pages.give_back(hole) }).map(Extent::len).sum();
            slab.vacancies.set_purged_bytes(&mut self.tally, purged);
        }
    }
}

#[inline]
fn slab_of(pages: &PageHeap<impl Os>, block: Addr, class: Class) -> (Span, Shard) {
    let found = pages.map.get(block);
    match found.filter(|span| span.state() == State::Slab).map(|slab| (slab, slab.vacancies.pool())) {
        Some((slab, [its_class, shard])) if usize::from(its_class) == class.index() => (slab, Shard(shard)),
        _ => misuse::not_as_described(found, block),
    }
}

/// The caller holds the lock of the slab's pool.
#[inline]
fn index_of_taken(slab: Span, class: Class, offset: usize) -> usize {
    let index = class.block_at(offset);
    if offset >= slab.len() || index * class.size() != offset {
        misuse::foreign_pointer();
    }
    if slab.vacancies.is_free(index) {
        misuse::double_free();
    }
    index
}

fn new_slab(pages: &PageHeap<impl Os>, class: Class, len: usize) -> Option<Span> {
    let slab = pages.allocate(Request::new(len, PAGE, Contents::Any), State::Slab).ok()?;
    sanitizer::forbid(slab.extent());
    tag_pages(pages, slab, class, class.tag());
    Some(slab)
}

/// Only pages in which a block starts are ever looked up.
fn tag_pages(pages: &PageHeap<impl Os>, slab: Span, class: Class, tag: usize) {
    for offset in (0..=slab.len() - class.size()).step_by(PAGE) {
        pages.map.set_tagged(slab.extent().start + offset, slab, tag);
    }
}
