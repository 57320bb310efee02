//! Thin policies over the tensor, under one byte budget.
//!
//! | type | keeps | gives back under pressure |
//! |---|---|---|
//! | [`Pool`] | storage that nobody uses, for the next request of its size | first: it costs nothing |
//! | [`Checkpointer`] | named tensors, with the recipes that recompute them | by cost per byte |
//! | [`Lazy`] | one tensor, computed on first use | by cost per byte |
//! | [`Aggregator`] | the running sum of a stream of gradients | nothing |
//! | [`dataset`] | samples that are slow to load | by cost per byte |
//!
//! Each works alone, on host or device memory. A [`Manager`] puts them under one hard limit.
//!
//! ```
//! use tensorheap::policy::Manager;
//!
//! // Room for three of these tensors, and a chain of ten.
//! let manager = Manager::new(3 * 4096);
//! let checkpoints = manager.checkpoints();
//! checkpoints.store("0", manager.pool().zeros::<f32>(&[1024])?, 1.0)?;
//! for layer in 1..10 {
//!     let pool = manager.pool().clone();
//!     checkpoints.compute(&layer.to_string(), &[&(layer - 1).to_string()], 1.0, move |run| {
//!         let mut output = pool.get::<f32>(&[1024])?;
//!         output.fill(1.0)?;
//!         output.add(run.input::<f32>(0)?)?;
//!         Ok(output.keep())
//!     })?;
//! }
//! assert_eq!(checkpoints.get::<f32>("4")?.get(&[0]), Some(4.0)); // recomputed
//! assert_eq!(manager.stats().peak_bytes, 3 * 4096);
//! # Ok::<(), tensorheap::Error>(())
//! ```

mod aggregator;
mod checkpoint;
pub mod dataset;
mod lazy;
mod manager;
mod pool;
mod tally;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use aggregator::{Accumulator, Aggregator, AggregatorStats};
pub use checkpoint::{CheckpointStats, Checkpointer, Run};
pub use lazy::Lazy;
pub use manager::{Manager, ManagerStats};
pub use pool::{Pool, PoolOptions, PoolStats, Pooled};

use crate::arena::Budget;
use crate::{Error, Result};

/// Drops what a policy has let go of, after its lock. Meanwhile `budgets` refuse nothing that this would make room for.
fn discard<'a>(lock: impl Sized, garbage: impl Sized, budgets: impl IntoIterator<Item = &'a Budget>) {
    let _transit = Budget::transit(budgets);
    drop(lock);
    drop(garbage);
}

/// Runs the user's code, and turns its panic into an error.
fn contain<T>(recipe: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(recipe)).unwrap_or_else(|payload| Err(Error::panicked(&*payload)))
}

/// Checks a cost or a weight, which `what` names.
fn require_measure(what: &str, value: f64) -> Result<f64> {
    if value.is_finite() && value >= 0.0 {
        // Not -0, whose bits would sort last.
        return Ok(value.abs());
    }
    Err(Error::InvalidArgument(format!("a {what} must be finite and not negative, found {value}")))
}

/// `part / whole`, or zero if there is no whole.
fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}
