//! How much memory a replay may take here.

use std::fs;
use std::path::Path;

/// Memory that can still be had, and whose limit that is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Room {
    pub bytes: u64,
    pub limit: &'static str,
}

/// The tightest of the machine's, the container's and the process's limits, where any is known.
pub fn room() -> Option<Room> {
    let limits = [
        (figure(Path::new("/proc/meminfo"), "MemAvailable:"), "this machine has"),
        (total_bytes(), "this machine or container has"),
        (process_bytes(), "this process's limit (ulimit) leaves"),
    ];
    limits.into_iter().filter_map(|(bytes, limit)| Some(Room { bytes: bytes?, limit })).min()
}

/// The bytes after `key` in one of the kernel's tables of `key value [kB]` lines.
pub fn figure(table: &Path, key: &str) -> Option<u64> {
    let text = fs::read_to_string(table).ok()?;
    let mut words = text
        .lines()
        .map(str::split_whitespace)
        .find_map(|mut words| (words.next()? == key).then_some(words))?;
    let number: u64 = words.next()?.parse().ok()?;
    number.checked_mul(if words.next() == Some("kB") { 1024 } else { 1 })
}

/// The machine's memory or the container's limit, as the heap sees it, less what this process holds.
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
fn total_bytes() -> Option<u64> {
    use crate::os::{Linux, Os};
    Some((Linux.machine().memory as u64).saturating_sub(super::process::resident_bytes().unwrap_or(0)))
}

#[cfg(all(unix, not(all(target_os = "linux", target_pointer_width = "64"))))]
fn total_bytes() -> Option<u64> {
    // SAFETY: `sysconf` only reads a setting.
    let setting = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok();
    setting(libc::_SC_PHYS_PAGES)?.checked_mul(setting(libc::_SC_PAGESIZE)?)
}

#[cfg(unix)]
fn process_bytes() -> Option<u64> {
    let soft_limit = |resource| {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `limit` is valid for the write.
        let known = unsafe { libc::getrlimit(resource, &mut limit) } == 0;
        #[allow(clippy::unnecessary_cast, reason = "the type differs between platforms")]
        (known && limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as u64)
    };
    [libc::RLIMIT_AS, libc::RLIMIT_DATA].into_iter().filter_map(soft_limit).min()
}

#[cfg(not(unix))]
fn total_bytes() -> Option<u64> {
    None
}

#[cfg(not(unix))]
fn process_bytes() -> Option<u64> {
    None
}

/// Touches this much memory and gives it back.
///
/// A virtual machine may have handed its free pages to its host, and whichever allocator ran first
/// would pay many times over to get them back.
pub fn warm_up(bytes: u64) {
    #[cfg(target_os = "linux")]
    {
        const PAGE: usize = 4096;
        let Ok(len) = usize::try_from(bytes) else { return };
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the mapping is new and ours alone, every write is inside it, and it ends here.
        unsafe {
            let start = libc::mmap(std::ptr::null_mut(), len, access, kind, -1, 0);
            if start != libc::MAP_FAILED {
                libc::madvise(start, len, libc::MADV_HUGEPAGE);
                (0..len).step_by(PAGE).for_each(|offset| start.cast::<u8>().add(offset).write_volatile(1));
                libc::munmap(start, len);
            }
        }
    }
    #[cfg(not(target_os = "linux"))]
    let _ = bytes;
}
