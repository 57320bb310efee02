//! The heap itself, on pages from the kernel. Nothing here allocates or unwinds.
//!
//! `global` stands on `heap`, that on `small` and `large`, and those on `pages`.

mod environment;
mod global;
mod heap;
mod large;
mod misuse;
#[cfg(any(test, fuzzing))]
pub mod model;
mod pages;
mod small;
#[cfg(test)]
mod tests;
mod zeroing;

pub use global::{
    allocate, allocate_zeroed, configure, free, reallocate, settings, stats, trim, usable_size,
};

/// What a new block must hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
enum Contents {
    Any,
    Zeros,
}
