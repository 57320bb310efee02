//! A block of memory and its owners.

use super::Memory;
use super::memory::Block;
use crate::arena::{Budget, Charge};
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicPtr, AtomicUsize, fence};
use crate::sync::{Arc, Mutex, lock};
use crate::{Result, TensorHeap};
use allocator_api2::alloc::{Allocator, Layout, handle_alloc_error};
use smallvec::SmallVec;
use std::ptr::{self, NonNull};

/// What keeps memory alive that is not ours to write or free, such as a mapped file.
pub(crate) type Lender = Arc<dyn Send + Sync>;

/// One owner's handle to a block.
///
/// Most tensors are never shared, so there is no reference count until the first clone or charge: making a
/// tensor is one allocation of exactly its bytes. With no header, this is the only owner.
///
/// Outside this folder's constructors, every byte of a native block is initialised.
pub(crate) struct Storage<M: Memory> {
    block: M::Block,
    header: AtomicPtr<Header>,
    memory: M,
}

/// What the owners of a block share.
struct Header {
    owners: AtomicUsize,
    /// For the budgets that adopted the block. They end when it is freed, whoever holds it by then.
    charges: Mutex<SmallVec<[Charge; 1]>>,
    lender: Option<Lender>,
    /// Whether this lives in the block's memory, as it must for scratch, rather than on the heap.
    in_memory: bool,
}

const HEADER: Layout = Layout::new::<Header>();

impl<M: Memory> Storage<M> {
    /// # Safety
    /// The block is `memory`'s to release, and nobody else's.
    #[inline]
    pub(crate) unsafe fn from_block(block: M::Block, memory: M) -> Self {
        Self { block, header: AtomicPtr::new(ptr::null_mut()), memory }
    }

    /// Storage that is only read, and never released.
    ///
    /// # Safety
    /// The block is valid and unchanged while `lender` lives.
    #[cfg(feature = "files")]
    pub(super) unsafe fn lent(block: M::Block, memory: M, lender: Lender) -> Self {
        Self { block, header: AtomicPtr::new(Self::new_header(&memory, Some(lender)).as_ptr()), memory }
    }

    /// # Safety
    /// Unless it is `zeroed`, all of it is written before anything else is done with it but dropping it.
    #[inline(always)]
    pub(crate) unsafe fn allocate(bytes: usize, zeroed: bool, memory: M) -> Result<Self> {
        let block = memory.allocate_block(bytes, zeroed)?;
        // SAFETY: just allocated.
        Ok(unsafe { Self::from_block(block, memory) })
    }

    /// Zeroed storage. It is charged to `budget` before it is allocated, and until it is freed.
    #[cfg_attr(not(feature = "policy"), allow(dead_code))]
    pub(crate) fn zeroed(bytes: usize, memory: M, budget: Option<&Budget>) -> Result<Self> {
        let charge = budget.map(|budget| budget.charge_levels(bytes, uncounted(budget, &memory.budgets())));
        let charge = charge.transpose()?;
        // SAFETY: it is zeroed.
        let storage = unsafe { Self::allocate(bytes, true, memory) }?;
        if let Some(charge) = charge {
            lock(&storage.header_or_new().charges).push(charge);
        }
        Ok(storage)
    }

    #[inline]
    pub(crate) fn block(&self) -> &M::Block {
        &self.block
    }

    #[inline]
    pub(crate) fn memory(&self) -> &M {
        &self.memory
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.block.bytes()
    }

    /// Whether nobody else can see the block. That lasts only while `self` is borrowed mutably.
    #[inline]
    pub(crate) fn is_unique(&self) -> bool {
        // Acquire: the other owners' reads end before our writes begin.
        self.header().is_none_or(|header| header.owners.load(Acquire) == 1 && header.lender.is_none())
    }

    /// How many handles share the block.
    #[cfg(feature = "policy")]
    pub(crate) fn owners(&self) -> usize {
        self.header().map_or(1, |header| header.owners.load(Acquire))
    }

    /// Where the block starts. Only lent or empty blocks can start where another live one does.
    #[inline]
    pub(crate) fn address(&self) -> u64 {
        self.block.address()
    }

    /// The same for all of one block's [owners](Self::owners), and different for any other live, non-empty
    /// block, even one that was lent the same bytes.
    #[cfg(feature = "policy")]
    pub(crate) fn identity(&self) -> u64 {
        match self.header() {
            Some(header @ Header { lender: Some(_), .. }) => ptr::from_ref(header).addr() as u64,
            _ => self.address(),
        }
    }

    /// Gives up a unique block, ending its charges. The caller must release it.
    pub(super) fn into_parts(self) -> (M::Block, M) {
        let mut this = std::mem::ManuallyDrop::new(self);
        if let Some(header) = NonNull::new(*this.header.get_mut()) {
            assert!(this.is_unique());
            // SAFETY: this is the only owner, and is not used again.
            unsafe { this.free_header(header) };
        }
        // SAFETY: each field is moved out once, and `this` is never dropped.
        unsafe { (ptr::read(&this.block), ptr::read(&this.memory)) }
    }

    #[inline]
    fn header(&self) -> Option<&Header> {
        // SAFETY: a header is published whole, and lives as long as any owner.
        unsafe { self.header.load(Acquire).as_ref() }
    }

    #[inline]
    fn header_or_new(&self) -> &Header {
        self.header().unwrap_or_else(|| self.publish_header())
    }

    fn publish_header(&self) -> &Header {
        let ours = Self::new_header(&self.memory, None);
        match self.header.compare_exchange(ptr::null_mut(), ours.as_ptr(), AcqRel, Acquire) {
            // SAFETY: it now lives as long as any owner.
            Ok(_) => unsafe { ours.as_ref() },
            // SAFETY: another thread was first, so nobody has seen ours, and theirs lives as above.
            Err(theirs) => unsafe {
                self.free_header(ours);
                &*theirs
            },
        }
    }

    fn new_header(memory: &M, lender: Option<Lender>) -> NonNull<Header> {
        let own = memory.allocate_header(HEADER);
        let on_heap = || TensorHeap.allocate(HEADER).unwrap_or_else(|_| handle_alloc_error(HEADER)).cast();
        let place = own.unwrap_or_else(on_heap).cast();
        let owners = AtomicUsize::new(1);
        // SAFETY: just allocated for a header.
        unsafe {
            place.write(Header { owners, charges: Mutex::default(), lender, in_memory: own.is_some() })
        };
        place
    }

    /// # Safety
    /// The header is one of this storage's, and nobody uses it again.
    unsafe fn free_header(&self, place: NonNull<Header>) {
        // SAFETY: the caller's contract; it goes back where it came from.
        unsafe {
            let header = place.read();
            match header.in_memory {
                true => self.memory.release_header(place.cast(), HEADER),
                false => TensorHeap.deallocate(place.cast(), HEADER),
            }
        }
    }

    /// # Safety
    /// It is this storage's header, and the storage is not used again.
    #[inline(never)]
    unsafe fn leave(&self, place: NonNull<Header>) {
        // SAFETY: the header lives until the last owner has left. Release and acquire order every other
        // owner's use of the block before its release.
        unsafe {
            if (*place.as_ptr()).owners.fetch_sub(1, Release) == 1 {
                fence(Acquire);
                if place.as_ref().lender.is_none() {
                    self.memory.release_block(&self.block);
                }
                self.free_header(place);
            }
        }
    }
}

/// How many budgets, from `budget` outwards, do not yet count what is charged to all of `charged`.
fn uncounted<'a>(budget: &Budget, charged: impl IntoIterator<Item = &'a Budget>) -> usize {
    charged.into_iter().map(|other| budget.levels_apart_from(other)).fold(usize::MAX, usize::min)
}

/// Counting storage against budgets, once in each.
impl<M: Memory> Storage<M> {
    fn adopted_levels(&self, budget: &Budget) -> usize {
        self.header()
            .map_or(usize::MAX, |header| uncounted(budget, lock(&header.charges).iter().map(Charge::budget)))
    }

    /// The budgets that the memory charged for this block: none if it was lent.
    fn own_levels(&self, budget: &Budget) -> usize {
        match self.header() {
            Some(Header { lender: Some(_), .. }) => usize::MAX,
            _ => uncounted(budget, &self.memory.budgets()),
        }
    }

    /// Whether `budget` counts this storage, through its memory or by adoption.
    pub(crate) fn is_charged_to(&self, budget: &Budget) -> bool {
        self.adopted_levels(budget) == 0 || self.own_levels(budget) == 0
    }

    /// Has `budget` count this storage until it is freed, unless it does already.
    pub(crate) fn charge_to(&self, budget: &Budget) -> Result<()> {
        self.adopt(budget, |levels| budget.charge_levels(self.bytes(), levels))
    }

    /// As [`Self::charge_to`], but only into room that is free. Returns whether it is counted.
    #[cfg_attr(not(feature = "policy"), allow(dead_code))]
    pub(crate) fn charge_if_free(&self, budget: &Budget) -> bool {
        self.adopt(budget, |levels| budget.charge_levels_if_free(self.bytes(), levels).ok_or(())).is_ok()
    }

    fn adopt<E>(&self, budget: &Budget, charge: impl Fn(usize) -> Result<Charge, E>) -> Result<(), E> {
        loop {
            let adopted = self.adopted_levels(budget);
            let levels = if adopted == 0 { 0 } else { adopted.min(self.own_levels(budget)) };
            if levels == 0 {
                return Ok(());
            }
            // Charging may run reclaimers, so no lock is held; another owner may adopt meanwhile.
            let outcome = charge(levels);
            let mut charges = lock(&self.header_or_new().charges);
            if uncounted(budget, charges.iter().map(Charge::budget)) == adopted {
                return outcome.map(|charge| charges.push(charge));
            }
        }
    }
}

impl<M: Memory + Clone> Clone for Storage<M> {
    #[inline]
    fn clone(&self) -> Self {
        let (block, memory) = (self.block.clone(), self.memory.clone());
        if self.header_or_new().owners.fetch_add(1, Relaxed) > isize::MAX as usize {
            // Only forgotten clones get here, and a count that wrapped would free a block in use.
            std::process::abort();
        }
        Self { block, header: AtomicPtr::new(self.header.load(Relaxed)), memory }
    }
}

impl<M: Memory> Drop for Storage<M> {
    #[inline]
    fn drop(&mut self) {
        match NonNull::new(*self.header.get_mut()) {
            // SAFETY: with no header this is the only owner.
            None => unsafe { self.memory.release_block(&self.block) },
            // SAFETY: it is ours, and this is the end.
            Some(header) => unsafe { self.leave(header) },
        }
    }
}
