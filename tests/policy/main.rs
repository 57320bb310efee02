//! The pool, the checkpointer, lazy values, the aggregator and their manager.

#![cfg(feature = "policy")]

mod aggregator;
mod checkpointer;
#[path = "../support/counting.rs"]
mod counting;
mod lazy;
mod manager;
mod pool;
mod recompute;
mod rings;
#[path = "../support/waiting.rs"]
mod waiting;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tensorheap::tensor::Tensor;

fn bytes(count: usize) -> Tensor<u8> {
    Tensor::zeros(&[count])
}

/// Counts a recipe's runs.
#[derive(Clone, Default)]
struct Counter(Arc<AtomicUsize>);

impl Counter {
    /// Returns the count before.
    fn tick(&self) -> usize {
        self.0.fetch_add(1, SeqCst)
    }

    fn count(&self) -> usize {
        self.0.load(SeqCst)
    }
}
