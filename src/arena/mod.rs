//! Allocators built on allocators: SIMD alignment, a byte budget, and per-step scratch.
//!
//! Each is an allocator-api2 `Allocator`, so they stack, and work under `Vec::new_in`, hashbrown and
//! tensors.
//!
//! ```
//! use tensorheap::TensorHeap;
//! use tensorheap::allocator_api2::vec::Vec;
//! use tensorheap::arena::{Aligned, Budget, Budgeted};
//!
//! let budget = Budget::new(1 << 20);
//! let memory = Budgeted::new(Aligned::new(TensorHeap), budget.clone());
//! let weights = Vec::<f32, _>::with_capacity_in(100, memory);
//! assert_eq!(weights.as_ptr().addr() % 64, 0);
//! assert_eq!(budget.stats().live_bytes, 400);
//! ```

mod account;
mod aligned;
mod budget;
mod budgeted;
mod claim;
mod inquiry;
mod reclaim;
mod scratch;

pub use aligned::{Aligned, SIMD_ALIGNMENT};
pub use budget::{Budget, BudgetStats, Charge};
pub use budgeted::Budgeted;
pub use reclaim::Reclaim;
pub use scratch::{Scratch, ScratchStats};

pub(crate) use account::Account;
pub(crate) use inquiry::is_only_budgets;
pub(crate) use reclaim::Holder;
