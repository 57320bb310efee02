//! Recording, reading, estimating, replaying and drawing traces.
//!
//! | trace | holds | comes from | is for |
//! |---|---|---|---|
//! | [`AllocTrace`] | allocations and frees | CSV, or a [`Recorder`] | replay, on the host or a simulated device |
//! | [`OpTrace`] | operators and their tensors | JSON Lines, or a [`TraceBuilder`] | an [`Estimate`] of a step's memory |
//! | [`snapshot`] | a GPU's blocks, their history and stacks | PyTorch's pickles | explaining why it ran out |
//!
//! Each can be drawn as a [`Plot`]. The `tensorheap` command offers all of it for files.
//!
//! ```
//! use tensorheap::trace::{Bytes, TraceBuilder};
//!
//! let mut step = TraceBuilder::new();
//! let mut x = step.argument("x", &[10240, 1024], "f32");
//! let weight = step.argument("weight", &[1024, 1024], "f32");
//! for _ in 0..100 {
//!     x = step.op("linear", &[x, weight], &[10240, 1024]);
//! }
//! let trace = step.finish()?;
//! assert_eq!(Bytes(trace.estimate().peak_bytes()).to_string(), "3.95 GiB");
//! # Ok::<(), tensorheap::Error>(())
//! ```

mod allocations;
mod example;
mod input;
mod kind;
mod names;
mod operators;
mod plot;
pub mod pytorch;
mod record;
mod simulate;
mod text;

pub use allocations::{AllocTrace, Event, snapshot};
pub use operators::{
    Change, Estimate, Fit, OpTrace, Operator, Role, Rule, Shortfall, Symbol, TensorInfo, TraceBuilder,
};
pub use plot::Plot;
pub use record::Recorder;
pub use simulate::{Simulation, SimulationOptions};
pub use text::Bytes;
pub(crate) use text::Plain;

/// A trace's size as the host's, which on 32 bits it may exceed.
fn saturate(bytes: u64) -> usize {
    usize::try_from(bytes).unwrap_or(usize::MAX)
}
