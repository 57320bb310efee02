//! Loom's side of `src/sync/mod.rs`.
//!
//! Each file in `tests/` says `use loom_tests::sync;` and includes the real source with `#[path]`,
//! so that the source's `crate::sync` names these types.

pub mod futex;
pub mod sync;
