//! Keeps the process well under the kernel's limit on mappings.
//!
//! Only the kernel knows when mappings merge. So each call that might add some is charged for the worst
//! case, and when the allowance is spent they are counted.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize};

use super::file::File;

const DEFAULT_LIMIT: isize = 65_530;

/// With one part in this many of the limit in use, we do without whatever would add more.
const CEILING_SHARE: isize = 2;

/// The least charge between two counts is one part in this many of the limit, since counting takes time in
/// proportion.
const BATCH_SHARE: isize = 16;

static ALLOWANCE: AtomicIsize = AtomicIsize::new(256);
static CROWDED: AtomicBool = AtomicBool::new(false);
static UNCOUNTED: AtomicIsize = AtomicIsize::new(0);

/// Whether a call that might add this many mappings may go ahead.
pub(super) fn may_add(mappings: isize) -> bool {
    if ALLOWANCE.fetch_sub(mappings, Relaxed) < mappings {
        let limit = File::open(&[b"/proc/sys/vm/max_map_count"]).and_then(|file| file.number());
        let limit = limit.map_or(DEFAULT_LIMIT, |limit| limit as isize);
        let batch = limit / BATCH_SHARE;
        ALLOWANCE.store(batch, Relaxed);
        // Without `/proc`, all that was ever allowed may still be there.
        let count = count().unwrap_or_else(|| UNCOUNTED.fetch_add(batch, Relaxed));
        CROWDED.store(count + batch > limit / CEILING_SHARE, Relaxed);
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
