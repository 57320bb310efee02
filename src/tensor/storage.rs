//! A block of memory and its owners.

use super::Memory;
use super::memory::Block;
use crate::arena::{Account, Budget, SIMD_ALIGNMENT};
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicPtr, AtomicUsize, fence};
use crate::{Result, TensorHeap};
use allocator_api2::alloc::{Allocator, Layout, handle_alloc_error};
use smallvec::SmallVec;
use std::ptr::{self, NonNull};
use std::sync::Arc;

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
    marks: Marks,
    /// Its adoptions end when the block is freed, whoever holds it by then.
    account: Account,
    lender: Option<Lender>,
    /// Whether this lives in the block's memory, as it must for scratch, rather than on the heap.
    in_memory: bool,
}

/// For those who keep storage on the program's behalf.
#[derive(Default)]
pub(crate) struct Marks {
    /// How many of the owners they are.
    pub(crate) keepers: AtomicUsize,
    /// The number of the one that knows it for its own, or zero.
    pub(crate) origin: AtomicUsize,
}

const HEADER: Layout = Layout::new::<Header>();

/// What sharing or counting a block costs, and what aligning it may.
pub(crate) const STORAGE_OVERHEAD: usize = HEADER.size() + SIMD_ALIGNMENT;

impl<M: Memory> Storage<M> {
    /// # Safety
    /// The block is `memory`'s to release, and nobody else's.
    #[inline]
    pub(crate) unsafe fn from_block(block: M::Block, memory: M) -> Self {
        Self { block, header: AtomicPtr::new(ptr::null_mut()), memory }
    }

    /// Storage that is only read, and never released. It counts as the block's bytes, so `lender` must hold no other
    /// memory: the rest of a mapped file is the kernel's to drop.
    ///
    /// # Safety
    /// The block is valid and unchanged while `lender` lives.
    pub(super) unsafe fn lent(block: M::Block, memory: M, lender: Lender) -> Self {
        let header = Header::on_heap(Account::new(block.bytes()), Some(lender));
        Self { block, header: AtomicPtr::new(header.as_ptr()), memory }
    }

    /// It is charged to `budgets` before it is allocated, and until it is freed.
    ///
    /// # Safety
    /// Unless it is `zeroed`, all of it is written before anything else is done with it but dropping it.
    #[inline(always)]
    pub(crate) unsafe fn allocate(bytes: usize, zeroed: bool, memory: M, budgets: &[Budget]) -> Result<Self> {
        let mut account = Account::new(bytes);
        budgets.iter().try_for_each(|budget| account.cover(budget))?;
        let block = account.witness(|| memory.allocate_block(bytes, zeroed))?;
        let header =
            if account.is_counted() { Header::on_heap(account, None).as_ptr() } else { ptr::null_mut() };
        Ok(Self { block, header: AtomicPtr::new(header), memory })
    }

    /// Zeroed storage, as from [`Self::allocate`].
    pub(crate) fn zeroed(bytes: usize, memory: M, budgets: &[Budget]) -> Result<Self> {
        // SAFETY: it is zeroed.
        unsafe { Self::allocate(bytes, true, memory, budgets) }
    }

    /// The budgets that `memory` charges, as far as a small request shows.
    pub(crate) fn budgets_of(memory: &M) -> SmallVec<[Budget; 1]> {
        let account = Account::new(0);
        // SAFETY: just allocated with this layout.
        memory.probe(HEADER, &account).inspect(|&place| unsafe { memory.release_header(place, HEADER) });
        account.signers()
    }

    #[inline]
    pub(crate) fn account(&self) -> &Account {
        &self.header_or_new().account
    }

    #[inline]
    pub(crate) fn marks(&self) -> &Marks {
        &self.header_or_new().marks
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
        // Budgets signed for a native block as it was allocated, if there are any. For a vector's, they sign now.
        let (account, unheard) = (Account::new(self.bytes()), Account::new(0));
        let own = self.memory.probe(HEADER, if self.block.is_native() { &unheard } else { &account });
        let ours = match own.map(NonNull::cast) {
            Some(place) => {
                // SAFETY: just allocated for a header.
                unsafe { place.write(Header::new(account, None, true)) };
                place
            }
            None => Header::on_heap(account, None),
        };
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

impl Header {
    fn new(account: Account, lender: Option<Lender>, in_memory: bool) -> Self {
        Self { owners: AtomicUsize::new(1), marks: Marks::default(), account, lender, in_memory }
    }

    fn on_heap(account: Account, lender: Option<Lender>) -> NonNull<Self> {
        let place = TensorHeap.allocate(HEADER).unwrap_or_else(|_| handle_alloc_error(HEADER)).cast();
        // SAFETY: just allocated for a header.
        unsafe { place.write(Self::new(account, lender, false)) };
        place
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
