//! A lock whose readers on different threads share no cache line.
//!
//! crossbeam's `ShardedLock` takes a lock of its own as a thread ends, which a forked child could find taken.

use std::array;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::{Guard, Lock, SHARDS, this_thread};

/// Each shard has a handle to the value, and a counter for its readers. A writer collects all the handles.
pub(crate) struct Sharded<T>([Padded<Lock<Shard<T>>>; SHARDS]);

#[repr(align(128))]
struct Padded<T>(T);

pub(crate) struct Shard<T> {
    value: Option<Arc<T>>,
    pub(crate) count: u64,
}

pub(crate) struct Writer<'a, T> {
    value: Option<Arc<T>>,
    shards: [Guard<'a, Shard<T>>; SHARDS],
}

impl<T> Sharded<T> {
    pub(crate) fn new(value: T) -> Self {
        let value = Some(Arc::new(value));
        Self(array::from_fn(|_| Padded(Lock::new(Shard { value: value.clone(), count: 0 }))))
    }

    #[inline]
    pub(crate) fn read(&self) -> Guard<'_, Shard<T>> {
        self.0[this_thread() % SHARDS].0.lock()
    }

    pub(crate) fn lock(&self) -> Writer<'_, T> {
        let mut shards = self.0.each_ref().map(|shard| shard.0.lock());
        // The first to be taken must be the last to be dropped.
        shards.reverse();
        Writer { value: shards.iter_mut().fold(None, |_, shard| shard.value.take()), shards }
    }

    /// The sum of the readers' counters.
    pub(crate) fn count(&self) -> u64 {
        self.0.iter().map(|shard| shard.0.lock().count).sum()
    }
}

impl<T> Deref for Shard<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.value.as_ref().expect("a writer gives it back")
    }
}

impl<T> Deref for Writer<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("there are shards")
    }
}

impl<T> DerefMut for Writer<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().and_then(Arc::get_mut).expect("the other handles were dropped")
    }
}

impl<T> Drop for Writer<'_, T> {
    fn drop(&mut self) {
        self.shards[1..].iter_mut().for_each(|shard| shard.value.clone_from(&self.value));
        self.shards[0].value = self.value.take();
    }
}
