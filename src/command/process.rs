//! What the operating system has counted for this process. A figure is `None` where it does not say.

use std::path::Path;

use super::machine::figure;

const STATUS: &str = "/proc/self/status";

pub fn resident_bytes() -> Option<u64> {
    figure(Path::new(STATUS), "VmRSS:")
}

/// On Linux, `getrusage` would start from the parent's peak, so it is only the fallback.
pub fn peak_resident_bytes() -> Option<u64> {
    figure(Path::new(STATUS), "VmHWM:").or_else(|| usage().map(|usage| usage.peak_resident_bytes))
}

pub fn page_faults() -> Option<u64> {
    usage().map(|usage| usage.page_faults)
}

#[cfg_attr(not(unix), allow(dead_code))]
struct Usage {
    peak_resident_bytes: u64,
    page_faults: u64,
}

#[cfg(unix)]
fn usage() -> Option<Usage> {
    let mut usage = std::mem::MaybeUninit::uninit();
    // SAFETY: `usage` is valid for the write, and is read only if the call filled it.
    let usage = unsafe {
        (libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr()) == 0).then(|| usage.assume_init())?
    };
    let unit = if cfg!(target_vendor = "apple") { 1 } else { 1024 };
    let page_faults = (usage.ru_minflt + usage.ru_majflt) as u64;
    Some(Usage { peak_resident_bytes: usage.ru_maxrss as u64 * unit, page_faults })
}

#[cfg(not(unix))]
fn usage() -> Option<Usage> {
    None
}
