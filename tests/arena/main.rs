//! The aligned, budgeted and scratch arenas.
#![cfg(feature = "tensor")]

mod aligned;
mod budget;
#[path = "../support/counting.rs"]
mod counting;
mod reclaim;
mod scratch;
mod strict;
#[path = "../support/waiting.rs"]
mod waiting;
