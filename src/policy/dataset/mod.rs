//! A dataset cache.
