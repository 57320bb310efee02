//! Small blocks: size classes, slabs of them, and each thread's cache.

mod bin;
mod class;
mod slabs;
mod thread_cache;

pub use class::Class;
pub use slabs::Slabs;
pub use thread_cache::{SmallBlocks, ThreadCache};
