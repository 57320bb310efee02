//! Thin policies over the tensor, under one byte budget.

pub mod dataset;
