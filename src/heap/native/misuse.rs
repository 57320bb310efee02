//! What to say when the program frees something that it should not. Going on would corrupt memory.

use super::pages::{Span, State};
use crate::os::{Addr, Extent, PAGE, fatal, sanitizer};

/// Whether to look for misuse in every call, and not only where it shows at no cost.
pub const CHECKED: bool = cfg!(feature = "checked");

/// Whether every block takes the slow path, where each call is checked or poisoned as it happens.
pub const UNCACHED: bool = CHECKED || sanitizer::ENABLED;

#[cold]
pub fn double_free() -> ! {
    fatal("double free: this block is already free")
}

#[cold]
pub fn foreign_pointer() -> ! {
    fatal("foreign pointer: this is not the start of a live block of this heap")
}

#[cold]
pub fn wrong_size() -> ! {
    fatal("wrong size: this block was allocated with another layout")
}

/// For a block whose entry in the page map, `found`, is not what its layout implies.
#[cold]
pub fn not_as_described(found: Option<Span>, block: Addr) -> ! {
    let holds_block = |span: Span| span.extent().covers(Extent::new(block.align_down(PAGE), PAGE));
    match found {
        Some(span) if matches!(span.state(), State::Slab | State::Large) && holds_block(span) => wrong_size(),
        // The page was in a span once.
        Some(_) => double_free(),
        None => foreign_pointer(),
    }
}
