//! Telling the dynamic loader's calls from all others. It allocates in the middle of `dlopen`, when starting a thread
//! can crash, and only the return address says so.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

unsafe extern "C" {
    /// What it shows to debuggers. This lies in its data, after its code, and the fifth word is where it starts.
    safe static _r_debug: [AtomicUsize; 5];
}

/// Makes an allocation for the code at `caller`.
#[inline(always)]
pub fn serve(caller: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
    let is_loader = (_r_debug[4].load(Relaxed).._r_debug.as_ptr().addr()).contains(&caller);
    if is_loader { tensorheap::sizeless::for_loader(allocate) } else { allocate() }
}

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
