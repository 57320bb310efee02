//! Loom's side of `src/sync/`: its primitives, under the real flights and crew.

#[path = "../../../src/sync/crew.rs"]
mod crew;
#[path = "../../../src/sync/flight.rs"]
mod flight;
#[path = "../../../src/sync/sharded.rs"]
mod sharded;

use std::time::Duration;

pub(crate) use crew::{Crew, Order, Worker};
pub(crate) use flight::{Flight, Leader};
pub use loom_tests::sync::{Condvar, Mutex, MutexGuard, MutexGuard as Guard, lock};
pub(crate) use sharded::Sharded;

const SHARDS: usize = 2;

macro_rules! local {
    ($($(#[$doc:meta])* static $name:ident: $type:ty = const $value:block;)*) => {
        loom::thread_local! { $(static $name: $type = $value;)* }
    };
}
pub(crate) use local as thread_local;

macro_rules! global {
    ($(#[$doc:meta])* static $name:ident: $type:ty = $value:expr;) => {
        loom::lazy_static! { static ref $name: $type = $value; }
    };
}
use global;

pub mod atomic {
    pub use loom::sync::atomic::{AtomicUsize, Ordering, fence};

    /// Loom's lacks `get_mut`, so this has a place to lend.
    pub struct AtomicPtr<T>(loom::sync::atomic::AtomicPtr<T>, std::sync::atomic::AtomicPtr<T>);

    impl<T> AtomicPtr<T> {
        pub fn new(pointer: *mut T) -> Self {
            Self(loom::sync::atomic::AtomicPtr::new(pointer), pointer.into())
        }

        pub fn get_mut(&mut self) -> &*mut T {
            self.1 = self.0.with_mut(|pointer| *pointer).into();
            self.1.get_mut()
        }
    }

    impl<T> std::ops::Deref for AtomicPtr<T> {
        type Target = loom::sync::atomic::AtomicPtr<T>;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }
}

#[derive(Default)]
pub struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn lock(&self) -> Guard<'_, T> {
        lock(&self.0)
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap()
    }
}

/// Time never runs out.
fn wait_until<T>(condvar: &Condvar, mut guard: Guard<'_, T>, _: Duration, is_done: impl Fn() -> bool) {
    while !is_done() {
        guard = condvar.wait(guard).unwrap();
    }
}

pub fn this_thread() -> usize {
    // Each run counts anew, since the number chooses a shard.
    loom::lazy_static! { static ref NEXT: std::sync::atomic::AtomicUsize = 1.into(); }
    loom::thread_local!(static NUMBER: usize = NEXT.fetch_add(1, atomic::Ordering::Relaxed));
    NUMBER.with(|number| *number)
}

pub mod fork {
    pub use loom::thread::JoinHandle;
    pub use loom_tests::sync::process;

    /// Loom's own stacks are too small for a debug build.
    pub fn spawn<T: Send + 'static>(
        _: &str,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> std::io::Result<JoinHandle<T>> {
        loom::thread::Builder::new().stack_size(1 << 15).spawn(work)
    }
}

/// What the crew uses of crossbeam's.
mod channel {
    use std::collections::VecDeque;
    use std::iter;
    use std::sync::Arc;

    use super::{Condvar, Mutex, lock};

    pub struct Sender<T>(Receiver<T>);
    /// The messages, and whether the sender has gone.
    pub struct Receiver<T>(Arc<Mutex<(VecDeque<T>, bool)>>, Arc<Condvar>);

    pub fn unbounded<T>() -> (Sender<T>, Receiver<T>) {
        let receiver = Receiver(Arc::default(), Arc::default());
        (Sender(receiver.clone()), receiver)
    }

    impl<T> Sender<T> {
        pub fn send(&self, message: T) -> Result<(), T> {
            lock(&self.0.0).0.push_back(message);
            self.0.1.notify_all();
            Ok(())
        }
    }

    impl<T> Drop for Sender<T> {
        fn drop(&mut self) {
            lock(&self.0.0).1 = true;
            self.0.1.notify_all();
        }
    }

    impl<T> Receiver<T> {
        pub fn clone(&self) -> Self {
            Self(self.0.clone(), self.1.clone())
        }

        pub fn try_iter(&self) -> impl Iterator<Item = T> {
            iter::from_fn(|| lock(&self.0).0.pop_front())
        }

        pub fn iter(&self) -> impl Iterator<Item = T> {
            iter::from_fn(|| {
                let mut queue = lock(&self.0);
                while queue.0.is_empty() && !queue.1 {
                    queue = self.1.wait(queue).unwrap();
                }
                queue.0.pop_front()
            })
        }
    }
}
