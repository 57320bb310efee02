//! Tests that need what only the stand-in has: injected faults, counted calls, and a second device.

mod borrowed;
mod calls;
mod faults;
mod guest;
mod strictness;
