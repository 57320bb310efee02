//! Keeps the process far under the kernel's limit on mappings, 65,530 by default.
//!
//! Only the kernel knows when mappings merge. So each call that might add some is charged for the worst
//! case, and when the allowance is spent they are counted.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize};

use super::file::File;

/// With this many in the process, we do without whatever would add more.
const CEILING: isize = 16_384;

/// The least charge between two counts, each of which takes up to a few milliseconds.
const BATCH: isize = 4096;

static ALLOWANCE: AtomicIsize = AtomicIsize::new(BATCH);
static CROWDED: AtomicBool = AtomicBool::new(false);

/// Whether a call that might add this many mappings may go ahead.
pub(super) fn may_add(mappings: isize) -> bool {
    if ALLOWANCE.fetch_sub(mappings, Relaxed) < mappings {
        ALLOWANCE.store(BATCH, Relaxed);
        let room = count().map_or(0, |count| CEILING - count);
        CROWDED.store(room < BATCH, Relaxed);
        ALLOWANCE.fetch_max(room, Relaxed);
    }
    !CROWDED.load(Relaxed)
}

fn count() -> Option<isize> {
    let file = File::open(&[b"/proc/self/maps"])?;
    let mut buffer = [0; 2048];
    let mut lines = 0;
    loop {
        match file.read(&mut buffer)? {
            [] => return Some(lines),
            text => lines += text.iter().filter(|&&byte| byte == b'\n').count() as isize,
        }
    }
}
