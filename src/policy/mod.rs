//! Thin policies over the tensor, under one byte budget.

pub mod dataset;
// The checkpointer, which uses the rest, comes next.
#[allow(dead_code)]
pub(crate) mod remat;
