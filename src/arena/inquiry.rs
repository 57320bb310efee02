//! How a [`Budgeted`](super::Budgeted) learns on whose behalf it is called, whatever allocators stand between.
//!
//! `Allocator` has no way to say, so each caller leaves a note in a thread-local while its call travels down the stack.
//! Only accounting depends on the notes, never memory safety.

use std::cell::Cell;
use std::ptr::{self, NonNull};

use allocator_api2::alloc::{Allocator, Layout};

use super::{Account, Budget};
use crate::sync::thread_local;
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub(super) enum Caller<'a> {
    /// Allocates this account's block, and wants it signed, or else to know why not.
    Owner(&'a Account, &'a Cell<Option<Box<Error>>>),
    /// Wants to be shown each budget, and no memory that one would count.
    Probe(&'a dyn Fn(&Budget)),
    /// A `Budgeted` that counts the block, which is changing between these sizes.
    Adaptor(&'a Budget, [usize; 2]),
}

impl Caller<'_> {
    /// How much of a block of `size` it has charged to `budget`. An owner has paid only for one that `is_new`.
    #[inline]
    pub(super) fn paid(self, budget: &Budget, size: usize, is_new: bool) -> usize {
        match self {
            Self::Adaptor(theirs, sizes) if sizes.contains(&size) && theirs.is_within(budget) => size,
            Self::Owner(account, _) if is_new && size >= account.bytes() => account.adopted_bytes(budget),
            _ => 0,
        }
    }

    /// Tells it that `budget` counts a new block of `size`, which is its own if that is large enough.
    pub(super) fn sign(self, budget: &Budget, size: usize) {
        if let Self::Owner(account, _) = self
            && size >= account.bytes()
        {
            account.sign(budget);
        }
    }

    pub(super) fn explain(self, error: &Error) {
        if let Self::Owner(_, refusal) = self {
            refusal.set(Some(Box::new(error.clone())));
        }
    }

    /// Shows it `budget` if it is probing, and returns whether it is.
    #[inline]
    pub(super) fn answer_probe(self, budget: &Budget) -> bool {
        let Self::Probe(show) = self else { return false };
        show(budget);
        true
    }
}

struct Note<'a> {
    caller: Caller<'a>,
    above: *const Note<'static>,
}

thread_local! {
    /// Null, or a note in a frame of [`on_behalf_of`] that is still on this thread's stack.
    static NOTE: Cell<*const Note<'static>> = const { Cell::new(ptr::null()) };
}

/// Runs `body` with `note` as the latest, and restores the one before even on a panic.
#[inline(always)]
fn with_note<R>(note: *const Note<'static>, body: impl FnOnce() -> R) -> R {
    struct Restore(*const Note<'static>);
    impl Drop for Restore {
        #[inline(always)]
        fn drop(&mut self) {
            NOTE.with(|latest| latest.set(self.0));
        }
    }
    let _restore = Restore(NOTE.with(|latest| latest.replace(note)));
    body()
}

#[inline(always)]
pub(super) fn on_behalf_of<R>(caller: Caller<'_>, body: impl FnOnce() -> R) -> R {
    let note = Note { caller, above: NOTE.with(Cell::get) };
    with_note(ptr::from_ref(&note).cast(), body)
}

/// Runs code whose allocations have nothing to do with the one under way.
pub(super) fn aside<R>(body: impl FnOnce() -> R) -> R {
    with_note(ptr::null(), body)
}

/// Shows `body` the callers of the allocation under way, innermost first.
#[inline]
pub(super) fn with_callers<R>(body: impl for<'a> FnOnce(Callers<'a>) -> R) -> R {
    // SAFETY: the notes' frames are below ours, so they outlive `body`, which cannot keep what they lend it.
    body(Callers(unsafe { NOTE.with(Cell::get).as_ref() }))
}

#[derive(Clone)]
pub(super) struct Callers<'a>(Option<&'a Note<'a>>);

impl<'a> Iterator for Callers<'a> {
    type Item = Caller<'a>;

    #[inline]
    fn next(&mut self) -> Option<Caller<'a>> {
        let note = self.0?;
        // SAFETY: the note above outlives this one.
        self.0 = unsafe { note.above.as_ref() };
        Some(note.caller)
    }
}

impl Account {
    /// Runs `allocate`, for this account's block. Each `Budgeted` on its way signs, or explains its refusal.
    #[inline(always)]
    pub(crate) fn witness<T>(&self, allocate: impl FnOnce() -> Result<T>) -> Result<T> {
        let refusal = Cell::new(None);
        on_behalf_of(Caller::Owner(self, &refusal), allocate)
            .map_err(|error| refusal.take().map_or(error, |own| *own))
    }

    /// Allocates from `allocator`, unless that would be charged to budgets. Those sign instead.
    pub(crate) fn probe(&self, allocator: &impl Allocator, layout: Layout) -> Option<NonNull<u8>> {
        probing(|budget| self.sign(budget), || allocator.allocate(layout)).ok().map(NonNull::cast)
    }
}

fn probing<R>(show: impl Fn(&Budget), allocate: impl FnOnce() -> R) -> R {
    aside(|| on_behalf_of(Caller::Probe(&show), allocate))
}

/// Whether `allocator` has no state but its budgets. Its size alone cannot tell, since a pointer is as large as a budget.
pub(crate) fn is_only_budgets<A: Allocator>(allocator: &A) -> bool {
    let (start, bytes) = (ptr::from_ref(allocator).addr(), Cell::new(0));
    let count = |budget: &Budget| {
        if ptr::from_ref(budget).addr().wrapping_sub(start) < size_of::<A>() {
            bytes.set(bytes.get() + size_of::<Budget>());
        }
    };
    if size_of::<A>() > 0 {
        drop(probing(count, || allocator_api2::boxed::Box::try_new_in(0u8, allocator)));
    }
    bytes.get() == size_of::<A>()
}
