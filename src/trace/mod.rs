//! Recording, reading, estimating, replaying and drawing traces.

// The estimator, which reads the rest of an operator trace, comes next.
#![allow(dead_code)]

mod allocations;
mod csv;
mod dtype;
mod input;
mod jsonl;
mod names;
mod operators;
mod remat;
mod simulate;
mod text;

pub use allocations::{AllocTrace, Event};
pub use operators::OpTrace;
pub use simulate::{SimulateOptions, Simulation};
pub use text::{Bytes, Plain};
