//! Allocators built on allocators.
