//! The dataset cache, as its users see it. No test depends on wall time: loaders wait at gates.

#![cfg(feature = "policy")]

mod budget;
mod keeping;
mod loading;
mod observing;
mod prefetch;
mod preload;
mod support;
