//! The heap itself, on pages from the kernel. Nothing here allocates or unwinds.
//!
//! `global` stands on `heap`, that on `small` and `large`, and those on `pages`.

mod aside;
mod environment;
mod global;
mod heap;
mod keeper;
mod large;
mod life;
mod local;
mod misuse;
#[cfg(any(test, feature = "_fuzz"))]
pub mod model;
mod pages;
#[cfg(feature = "_sampler")]
pub mod sampler;
pub mod sizeless;
mod small;
#[cfg(test)]
mod tests;

#[cfg(not(feature = "_sampler"))]
mod sampler {
    pub fn start_for_command() {}
    pub fn stop_in_child() {}
    pub fn is_on() -> bool {
        false
    }
    pub fn allocated(_: *mut u8, _: usize) {}
    pub fn freeing(_: *mut u8) {}
}

pub use global::{
    allocate, allocate_zeroed, configure, free, reallocate, reset_peak, settings, stats, trim, usable_size,
};

/// What a new block must hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Contents {
    Any,
    Zeros,
    /// A copy of a shorter block, which took long to fill. The rest will probably be spare room for as long.
    SlowGrowth {
        from: usize,
    },
}
