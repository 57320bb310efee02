//! Whether this thread holds a lock of the dynamic loader, as in `dlopen` or a callback of `dl_iterate_phdr`.
//! `pthread_create` could then find the loader's lists half changed, or take its locks in the wrong order.
//!
//! glibc has no call that tells. But they are recursive mutexes, which name their owner in a layout that is part of its
//! ABI, and the loader has only a few KiB of variables to look through.

use std::ffi::{c_int, c_void};
use std::slice;
use std::sync::OnceLock;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use crate::os::Addr;

static VARIABLES: OnceLock<&[AtomicI32]> = OnceLock::new();

/// Call it on loading. Until then, any thread could be inside.
pub(crate) fn note_loader() {
    unsafe extern "C" fn look_in(object: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: the loader describes one of its objects.
        let (bias, segments) = unsafe {
            let object = &*object;
            (object.dlpi_addr as usize, slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()))
        };
        let of_type = |wanted| {
            segments.iter().filter(move |segment| segment.p_type == wanted).map(|segment| {
                let start = bias.wrapping_add(segment.p_vaddr as usize);
                start..start + segment.p_memsz as usize
            })
        };
        let mut loaded = of_type(libc::PT_LOAD);
        if loaded.any(|segment| segment.contains(&function_of_loader()))
            && let Some(last) = loaded.next_back()
        {
            // Among its constants, the processor's family and model can look like a lock.
            let start =
                of_type(libc::PT_GNU_RELRO).map(|constants| constants.end).fold(last.start, usize::max);
            let start = Addr(start.next_multiple_of(align_of::<AtomicI32>()));
            let len = last.end.saturating_sub(start.0) / size_of::<AtomicI32>();
            // SAFETY: the loader is never unloaded, and we only read.
            _ = VARIABLES.set(unsafe { slice::from_raw_parts(start.as_ptr(), len) });
        }
        0
    }
    // SAFETY: the callback uses no data.
    unsafe { libc::dl_iterate_phdr(Some(look_in), std::ptr::null_mut()) };
    _ = VARIABLES.set(&[]);
}

/// Zero with musl, and in a static program.
fn function_of_loader() -> usize {
    #[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
    {
        unsafe extern "C" {
            /// What it shows to debuggers. The variable itself may lie in the program.
            safe static _r_debug: [std::sync::atomic::AtomicUsize; 3];
        }
        _r_debug[2].load(Relaxed)
    }
    #[cfg(not(all(target_env = "gnu", not(target_feature = "crt-static"))))]
    0
}

pub(crate) fn is_in_loader() -> bool {
    holds_a_lock(super::thread::id() as c_int)
}

fn holds_a_lock(thread: c_int) -> bool {
    let is_its_lock = |words: &[AtomicI32; 5]| {
        let [state, depth, owner, _users, kind] = words.each_ref().map(|word| word.load(Relaxed));
        owner == thread && matches!((state, depth, kind), (1 | 2, 1.., libc::PTHREAD_MUTEX_RECURSIVE))
    };
    VARIABLES.get().is_none_or(|words| words.array_windows().any(is_its_lock))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_low_thread_numbers_of_a_container_hold_no_lock_for_good() {
        let is_free_after_a_nap = |thread| {
            std::thread::sleep(std::time::Duration::from_millis(5));
            !super::holds_a_lock(thread)
        };
        for thread in (1..256).filter(|&thread| super::holds_a_lock(thread)) {
            assert!((0..1000).any(|_| is_free_after_a_nap(thread)), "{thread}");
        }
    }
}
