//! What the allocator wrappers share: telling someone of each block, and keeping a log that itself takes memory.

use std::cell::Cell;
use std::ptr::NonNull;

use crate::sync::{Mutex, lock};

/// Who is told of the blocks that pass through a wrapper. No method may unwind.
pub(crate) trait Observer {
    /// What it knew of a block that has been freed.
    type Freed;

    /// Whether to fail an allocation without trying it.
    #[inline]
    fn refuses(&self) -> bool {
        false
    }

    /// Called after the allocator has given the block out.
    fn allocated(&self, block: NonNull<u8>, bytes: usize);

    /// Called before the allocator gets the block back, and can give its address to another thread.
    fn freeing(&self, block: NonNull<u8>, bytes: usize) -> Self::Freed;

    /// Takes `freeing` back, for a block that could not be resized.
    fn kept(&self, block: NonNull<u8>, freed: Self::Freed);

    #[inline]
    fn allocation<B: ?Sized>(
        &self,
        bytes: usize,
        allocate: impl FnOnce() -> Option<NonNull<B>>,
    ) -> Option<NonNull<B>> {
        (!self.refuses()).then(allocate)?.inspect(|block| self.allocated(block.cast(), bytes))
    }

    /// It is a free and an allocation.
    #[inline]
    fn resizing<B: ?Sized>(
        &self,
        block: NonNull<u8>,
        [old_bytes, new_bytes]: [usize; 2],
        resize: impl FnOnce() -> Option<NonNull<B>>,
    ) -> Option<NonNull<B>> {
        let freed = self.freeing(block, old_bytes);
        let resized = self.allocation(new_bytes, resize);
        if resized.is_none() {
            self.kept(block, freed);
        }
        resized
    }
}

/// Makes `$wrapper<A>` a global allocator over its field `inner`, with the observer that its method `observer` returns.
macro_rules! observed_global_alloc {
    ($wrapper:ident) => {
        const _: () = {
            use std::alloc::{GlobalAlloc, Layout};
            use std::ptr::{NonNull, null_mut};

            use $crate::observer::Observer;

            // SAFETY: every call fails or goes to the inner allocator unchanged, and its result comes back unchanged.
            // Observers do not unwind. Each call below has its caller's contract, by which no block is null.
            unsafe impl<A: GlobalAlloc> GlobalAlloc for $wrapper<A> {
                #[inline]
                unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
                    // SAFETY: see above.
                    let allocate = || NonNull::new(unsafe { self.inner.alloc(layout) });
                    self.observer().allocation(layout.size(), allocate).map_or(null_mut(), NonNull::as_ptr)
                }

                #[inline]
                unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
                    // SAFETY: see above.
                    let allocate = || NonNull::new(unsafe { self.inner.alloc_zeroed(layout) });
                    self.observer().allocation(layout.size(), allocate).map_or(null_mut(), NonNull::as_ptr)
                }

                #[inline]
                unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
                    // SAFETY: see above.
                    unsafe {
                        self.observer().freeing(NonNull::new_unchecked(block), layout.size());
                        self.inner.dealloc(block, layout);
                    }
                }

                #[inline]
                unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
                    // SAFETY: see above.
                    let resized = unsafe {
                        let resize = || NonNull::new(self.inner.realloc(block, layout, new_size));
                        self.observer().resizing(
                            NonNull::new_unchecked(block),
                            [layout.size(), new_size],
                            resize,
                        )
                    };
                    resized.map_or(null_mut(), NonNull::as_ptr)
                }
            }
        };
    };
}
pub(crate) use observed_global_alloc;

thread_local! {
    /// This thread is writing to a log, whose own memory must pass every observer unseen.
    static IS_LOGGING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `action` under the lock, unless this thread is writing to a log already.
pub(crate) fn with_log<L, T>(log: &Mutex<L>, action: impl FnOnce(&mut L) -> T) -> Option<T> {
    if IS_LOGGING.replace(true) {
        return None;
    }
    let result = action(&mut lock(log));
    IS_LOGGING.set(false);
    Some(result)
}
