//! The kernel's side of a futex: comparing the word and going to sleep are one step. Time never runs out.

use std::time::Duration;

use crate::sync::atomic::{AtomicU32, Ordering};
use crate::sync::{Condvar, Mutex};

pub const SPINS: u32 = 1;

loom::lazy_static! {
    static ref QUEUE: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());
}

/// For the start of a model, so that the queue's making orders nothing.
pub fn set_up() {
    let _ = &*QUEUE;
}

pub fn wait(word: &AtomicU32, expected: u32, _: Option<Duration>) {
    let queue = QUEUE.0.lock().unwrap();
    if word.load(Ordering::Relaxed) == expected {
        drop(QUEUE.1.wait(queue));
    }
}

pub fn wake_one(_: &AtomicU32) {
    let _queue = QUEUE.0.lock().unwrap();
    QUEUE.1.notify_one();
}
