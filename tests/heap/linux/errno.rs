//! Programs drop a buffer between a failed call and asking why it failed.

use super::exhaustion::limit_addresses;
use super::isolation::isolated;
use super::{blocks, drop_every_other};
use crate::MIB;
use crate::block::{Block, layout};

#[test]
fn errno_survives_every_slow_path() {
    isolated(|| {
        // SAFETY: closing no descriptor only sets `errno`.
        unsafe { libc::close(-1) };
        let check =
            |step| assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EBADF), "{step}");
        let mut held = blocks(8, 8 * MIB);
        check("looking at the machine");
        drop_every_other(&mut held);
        check("starting the thread");
        assert!(held[0].resize(30 * MIB));
        check("moving pages");
        tensorheap::trim();
        check("purging");
        limit_addresses(512 * MIB);
        assert!(Block::try_new(layout(600 * MIB, 1)).is_none());
        check("a refusal");
    });
}
