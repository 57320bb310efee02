//! Whether the heap leaves every block to the system allocator, so that a tool which watches `malloc` sees it.
//!
//! No thread gets a cache then. So all calls take the slow paths, and only those need ask.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use super::{environment, sampler};
use crate::heap::system;
use crate::os::tools::{self, Tool};
use crate::os::{self, Linux};

/// It is settled for good at the heap's first use.
#[inline]
pub fn is_chosen() -> bool {
    static IS_CHOSEN: OnceLock<bool> = OnceLock::new();
    *IS_CHOSEN.get_or_init(choose)
}

fn choose() -> bool {
    // As `malloc`, the heap is at work before its library has been initialised.
    os::note_environment();
    if tools::is_this_malloc() {
        sampler::start_for_command();
        return false;
    }
    let found = tools::find();
    let is_itself_tested = cfg!(all(sanitized, feature = "asan"));
    let is_chosen = environment::step_aside(&Linux).unwrap_or(found.is_some() && !is_itself_tested);
    if is_chosen {
        let padded = if found == Some(Tool::Checker) { usize::MAX } else { system::LONG };
        system::SMALLEST_PADDED.store(padded, Relaxed);
        system::configure(environment::settings(&Linux));
    }
    is_chosen
}
