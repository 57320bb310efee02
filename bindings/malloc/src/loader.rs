//! Telling the dynamic loader's calls from all others. It allocates in the middle of `dlopen`, when starting a thread
//! can crash, and only the return address says so.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

unsafe extern "C" {
    /// What it shows to debuggers. The third word is one of its functions. The variable itself may lie in the program.
    safe static _r_debug: [AtomicUsize; 3];
}

/// Where its code starts and ends. Until we know, any caller could be it.
static CODE: [AtomicUsize; 2] = [AtomicUsize::new(0), AtomicUsize::new(usize::MAX)];

/// Makes an allocation for the code at `caller`.
#[inline(always)]
pub fn serve(caller: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
    let is_loader = (CODE[0].load(Relaxed)..CODE[1].load(Relaxed)).contains(&caller);
    if is_loader { tensorheap::sizeless::cautiously(allocate) } else { allocate() }
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    unsafe extern "C" fn look_in(object: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: the loader describes one of its objects.
        let (base, segments) = unsafe {
            let object = &*object;
            (object.dlpi_addr, std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()))
        };
        for segment in segments.iter().filter(|segment| segment.p_type == libc::PT_LOAD) {
            let start = base.wrapping_add(segment.p_vaddr) as usize;
            let end = start + segment.p_memsz as usize;
            if (start..end).contains(&_r_debug[2].load(Relaxed)) {
                CODE[0].store(start, Relaxed);
                CODE[1].store(end, Relaxed);
            }
        }
        0
    }
    extern "C" fn find_code() {
        // SAFETY: the callback uses no data.
        unsafe { libc::dl_iterate_phdr(Some(look_in), std::ptr::null_mut()) };
    }
    find_code
};

/// Exports `$name`, of one or two arguments. It goes on to `$next`, whose third argument is the return address.
macro_rules! export_with_caller {
    ($name:ident, $next:path) => {
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!("mov rdx, [rsp]", "jmp {}", sym $next);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!("mov x2, x30", "b {}", sym $next);
        }

        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(first: usize, second: usize) -> *mut u8 {
            // SAFETY: the same contract.
            unsafe { $next(first as _, std::mem::transmute(second), 0) }
        }
    };
}
pub(crate) use export_with_caller;
