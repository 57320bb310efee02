//! Questions for the [`Budgeted`](super::Budgeted) adaptors inside an allocator of unknown type.
//!
//! `Allocator` has no way to ask, and adaptors nest and hide behind references. So the question is left in a
//! thread-local while an ordinary allocation travels down the stack. Only accounting depends on the answer,
//! never memory safety.

use super::Budget;
use allocator_api2::alloc::{Allocator, Layout};
use std::cell::{Cell, RefCell};
use std::ptr::NonNull;
use std::thread::LocalKey;

#[derive(Clone, Copy, PartialEq)]
enum Question {
    None,
    WhichBudgets,
    OnlyIfUncounted,
}

thread_local! {
    static QUESTION: Cell<Question> = const { Cell::new(Question::None) };
    static BUDGETS: RefCell<Vec<Budget>> = const { RefCell::new(Vec::new()) };
}

/// Runs `body` with `key` set to `value`, and restores it even on a panic.
pub(super) fn with_set<T: Copy, R>(key: &'static LocalKey<Cell<T>>, value: T, body: impl FnOnce() -> R) -> R {
    struct Restore<T: Copy + 'static>(&'static LocalKey<Cell<T>>, T);
    impl<T: Copy> Drop for Restore<T> {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }
    let _restore = Restore(key, key.replace(value));
    body()
}

/// The budgets that `allocator` charges, found with an allocation of no bytes.
pub(crate) fn budgets_of(allocator: &impl Allocator) -> Vec<Budget> {
    let nothing = Layout::new::<()>();
    if let Ok(block) = with_set(&QUESTION, Question::WhichBudgets, || allocator.allocate(nothing)) {
        // SAFETY: just allocated with this layout.
        unsafe { allocator.deallocate(block.cast(), nothing) };
    }
    BUDGETS.try_with(RefCell::take).unwrap_or_default()
}

/// Allocates from `allocator`, unless that would be charged to a budget.
pub(crate) fn allocate_uncounted(allocator: &impl Allocator, layout: Layout) -> Option<NonNull<u8>> {
    with_set(&QUESTION, Question::OnlyIfUncounted, || allocator.allocate(layout)).ok().map(NonNull::cast)
}

/// An adaptor's side: answers for `budget`, and returns whether the allocation may go on.
#[inline]
pub(super) fn answer(budget: &Budget) -> bool {
    let question = QUESTION.get();
    if question == Question::WhichBudgets {
        // While the thread is being torn down there is no list, and the budget goes unseen.
        let _ = BUDGETS.try_with(|budgets| budgets.borrow_mut().push(budget.clone()));
    }
    question != Question::OnlyIfUncounted
}
