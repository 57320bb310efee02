#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![warn(missing_docs, missing_debug_implementations)]

mod account;
mod cached;
mod forecast;
mod gradients;
mod graph;
mod link;
mod packing;
mod replay;
mod snapshot;
mod storage;
mod survey;
mod tape;
mod tensors;
mod trainer;

pub use cached::Cached;
pub use gradients::Mean;
pub use replay::{dropout, is_replay, next_seed, set_seed};
pub use tape::Tape;
pub use tensorheap::arena::Budget;
pub use tensors::Tensors;
pub use trainer::{OptimizerMemory, Trainer, TrainerOptions, TrainerStats};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Every value that this crate locks is whole between any two statements, so a panic spoils none.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
