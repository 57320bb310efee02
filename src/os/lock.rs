//! A lock that never allocates, and that can be held across `fork`.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use super::raw_lock;
use crate::sync::atomic::AtomicU32;

pub(crate) struct Lock<T> {
    state: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: the lock hands the value to one thread at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self { state: AtomicU32::new(0), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        raw_lock::acquire(&self.state);
        Guard { lock: self, borrow: PhantomData }
    }

    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        raw_lock::try_acquire(&self.state).then(|| Guard { lock: self, borrow: PhantomData })
    }

    /// Takes up again a guard that was forgotten before a `fork`.
    ///
    /// # Safety
    ///
    /// This thread locked the lock and forgot the guard.
    pub unsafe fn resume(&self) -> Guard<'_, T> {
        Guard { lock: self, borrow: PhantomData }
    }
}

pub(crate) struct Guard<'a, T> {
    lock: &'a Lock<T>,
    borrow: PhantomData<&'a mut T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: a guard exists only while its lock is held.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: a guard exists only while its lock is held, and it is borrowed mutably.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        raw_lock::release(&self.lock.state);
    }
}
