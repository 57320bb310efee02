//! The aligned, budgeted and scratch arenas.
#![cfg(feature = "tensor")]

mod aligned;
mod budget;
mod reclaim;
mod scratch;
mod strict;
