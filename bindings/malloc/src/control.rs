//! The functions of `tensorheap.h`.

use std::ffi::{c_int, c_void};
use std::mem::{MaybeUninit, transmute};
use std::time::Duration;

const LIMIT_BYTES: c_int = 0;
const CACHE_CAP_BYTES: c_int = 1;
const DELAY_MS: c_int = 2;
const HUGE_PAGES: c_int = 3;
const BACKGROUND_THREAD: c_int = 4;

const UNSET: u64 = u64::MAX;

#[unsafe(no_mangle)]
pub extern "C" fn tensorheap_is_active() -> c_int {
    is_active().into()
}

pub fn is_active() -> bool {
    // A function's address would not tell: in a program that is not position-independent, it is a stub's.
    // SAFETY: the names end in a zero, and every process has these functions.
    unsafe {
        let [malloc, free] = [c"malloc", c"free"].map(|name| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()));
        let block = transmute::<*mut c_void, extern "C" fn(usize) -> *mut u8>(malloc)(1);
        let is_ours = tensorheap::sizeless::is_in_slab(block);
        transmute::<*mut c_void, extern "C" fn(*mut u8)>(free)(block);
        // Under a tight limit there may be no block to tell by.
        is_ours || block.is_null()
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tensorheap_get_stats(out: *mut u8, size: usize) {
    let stats = tensorheap::stats();
    let fields = [stats.live_bytes, stats.cached_bytes, stats.mapped_bytes, stats.peak_bytes];
    // SAFETY: the caller has `size` bytes there. Fields that only a later version knows are zero.
    unsafe {
        out.write_bytes(0, size);
        out.copy_from_nonoverlapping(fields.as_ptr().cast(), size.min(size_of_val(&fields)));
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn tensorheap_get(setting: c_int, value: &mut MaybeUninit<u64>) -> c_int {
    let (settings, bytes) =
        (tensorheap::settings(), |bytes: Option<usize>| bytes.map_or(UNSET, |bytes| bytes as u64));
    value.write(match setting {
        LIMIT_BYTES => bytes(settings.limit_bytes),
        CACHE_CAP_BYTES => bytes(settings.cache_cap_bytes),
        DELAY_MS => settings.delay.as_millis().try_into().unwrap_or(u64::MAX),
        HUGE_PAGES => settings.huge_pages.into(),
        BACKGROUND_THREAD => settings.background_thread.into(),
        _ => return libc::EINVAL,
    });
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn tensorheap_set(setting: c_int, value: u64) -> c_int {
    let (settings, bytes) = (tensorheap::settings(), (value != UNSET).then_some(value as usize));
    tensorheap::configure(match setting {
        LIMIT_BYTES => settings.limit_bytes(bytes),
        CACHE_CAP_BYTES => settings.cache_cap_bytes(bytes),
        DELAY_MS => settings.delay(Duration::from_millis(value)),
        HUGE_PAGES => settings.huge_pages(value != 0),
        BACKGROUND_THREAD => settings.background_thread(value != 0),
        _ => return libc::EINVAL,
    });
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn tensorheap_reset_peak() {
    tensorheap::reset_peak();
}

#[unsafe(no_mangle)]
pub extern "C" fn tensorheap_trim() {
    tensorheap::trim();
}
