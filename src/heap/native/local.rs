//! What each thread keeps of its own.

use std::cell::Cell;

use super::small::Owner;

/// It starts as zeros, and has no destructor, so it stays usable to the thread's very end.
pub struct Local {
    pub cache: Cell<Option<Owner>>,
    /// The same for the fast paths, which find none while blocks are sampled.
    pub fast_cache: Cell<Option<Owner>>,
    /// The state of the sampler's random numbers.
    #[cfg(feature = "_sampler")]
    pub dice: Cell<u64>,
    /// Whether it holds the sampler's lock, or is about to.
    #[cfg(feature = "_sampler")]
    pub is_sampling: Cell<bool>,
    /// While this thread holds the heap's locks for a `fork`, the process in which it took them. Otherwise zero.
    pub forking_in: Cell<u32>,
    /// How many calls it has made without allocating.
    pub frees: Cell<u8>,
    /// Whether it has been given a cache. Without one it then stays so, as its exit has run or cannot be watched for.
    pub has_started: Cell<bool>,
    /// Whether `pthread_create` could now hang, or start the last thread.
    pub must_not_spawn: Cell<bool>,
}

#[cfg(not(all(feature = "static-tls", any(target_arch = "x86_64", target_arch = "aarch64"))))]
#[inline(always)]
pub fn with<T>(work: impl FnOnce(&Local) -> T) -> T {
    thread_local! {
        // SAFETY: zeros are a valid `Local`.
        static LOCAL: Local = const { unsafe { std::mem::zeroed() } };
    }
    LOCAL.with(work)
}

/// In a shared library `thread_local!` calls `__tls_get_addr`, which is slow and may call `malloc`. Stable Rust has no
/// other way to ask for the initial-exec model.
#[cfg(all(feature = "static-tls", any(target_arch = "x86_64", target_arch = "aarch64")))]
#[inline(always)]
pub fn with<T>(work: impl FnOnce(&Local) -> T) -> T {
    let local: *const Local;
    // SAFETY: this is the address of the thread's copy of the storage below, and zeros are a valid `Local`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "mov {0}, qword ptr fs:[0]",
            "add {0}, qword ptr [rip + tensorheap_local@GOTTPOFF]",
            out(reg) local,
            options(pure, nomem, nostack),
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "mrs {0}, tpidr_el0",
            "adrp {1}, :gottprel:tensorheap_local",
            "ldr {1}, [{1}, :gottprel_lo12:tensorheap_local]",
            "add {0}, {0}, {1}",
            out(reg) local,
            out(reg) _,
            options(pure, nomem, nostack, preserves_flags),
        );
        work(&*local)
    }
}

#[cfg(all(feature = "static-tls", any(target_arch = "x86_64", target_arch = "aarch64")))]
std::arch::global_asm!(
    ".pushsection .tbss,\"awT\",@nobits",
    ".globl tensorheap_local",
    ".hidden tensorheap_local",
    ".type tensorheap_local, @tls_object",
    ".balign 16",
    "tensorheap_local: .zero {size}",
    ".popsection",
    size = const size_of::<Local>(),
);
