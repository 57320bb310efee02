//! Which tool is watching this process's `malloc`. Finding out takes no lock and does not allocate, as `dlsym` would.

use std::ffi::CStr;

use super::Linux;
use crate::os::Os;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tool {
    /// It must know each block's bounds to the byte.
    Checker,
    Profiler,
}

/// The address of a symbol, or zero if nothing in the process defines it. None on processors where we cannot ask.
macro_rules! weak_address {
    ($name:literal) => {{
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let address: Option<usize> = None;
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        // SAFETY: it reads the symbol's entry in the global offset table.
        let address = unsafe {
            let address: usize;
            std::arch::asm!(
                concat!(".weak ", $name),
                #[cfg(target_arch = "x86_64")]
                concat!("mov {0}, qword ptr [rip + ", $name, "@GOTPCREL]"),
                #[cfg(target_arch = "aarch64")]
                concat!("adrp {0}, :got:", $name, "\nldr {0}, [{0}, :got_lo12:", $name, "]"),
                out(reg) address,
                options(pure, nomem, nostack, preserves_flags),
            );
            Some(address)
        };
        address
    }};
}
#[cfg(feature = "_sampler")]
pub(super) use weak_address;

pub(crate) fn find() -> Option<Tool> {
    // Every sanitizer that replaces `malloc` has this, also when it came with a host that loaded us.
    if cfg!(sanitized) || weak_address!("__sanitizer_get_allocated_size") > Some(0) || valgrind_has_malloc() {
        return Some(Tool::Checker);
    }
    let mut is_profiled = weak_address!("heaptrack_malloc") > Some(0);
    with_profile_path(|_| is_profiled = true);
    is_profiled.then_some(Tool::Profiler)
}

/// If `tensorheap run --profile` started this process, shows `visit` where the samples of its `malloc` go.
pub(crate) fn with_profile_path(visit: impl FnOnce(&CStr)) {
    // SAFETY: the name ends in a zero, and whoever changes the environment must exclude readers. It is ignored where it
    // could open a file that its author may not.
    let value = unsafe {
        let value = libc::getenv(c"TENSORHEAP_RUN_PROFILE".as_ptr());
        (!value.is_null() && libc::getauxval(libc::AT_SECURE) == 0).then(|| CStr::from_ptr(value))
    };
    if let Some(value) = value
        && let Some((process, _)) = value.to_str().ok().and_then(|text| text.split_once(':'))
        && process.parse() == Ok(std::process::id())
    {
        visit(&value[process.len() + 1..]);
    }
}

/// Maps the command's file for good, as `len` zeros that it sees too. The first word is left to this function.
///
/// What a program wrote before `exec` is dropped. What this one has, through another copy of the library, is refused.
#[cfg(feature = "_sampler")]
pub(crate) fn map_anew(path: &CStr, len: usize) -> Option<crate::os::Addr> {
    let (_errno, flags) = (super::SavedErrno::new(), libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC);
    // SAFETY: the kernel gives each program 16 random bytes. They are its secrets, unless they are taken together.
    let claim = unsafe {
        let random = crate::os::Addr(libc::getauxval(libc::AT_RANDOM) as usize);
        random.as_ptr::<[u64; 2]>().read_unaligned().into_iter().fold(0, u64::wrapping_add)
    };
    // SAFETY: the path ends in a zero, the descriptor is ours, and nothing that exists is replaced.
    unsafe {
        let file @ 0.. = libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path.as_ptr(), flags) as i32 else {
            return None;
        };
        // In a container the path may lead to any file. Only a `memfd` can take seals.
        let is_the_commands = libc::fcntl(file, libc::F_GET_SEALS) & libc::F_SEAL_SEAL == 0;
        let mut claimed = !claim;
        let is_free = is_the_commands
            && libc::syscall(libc::SYS_pread64, file, &raw mut claimed, size_of::<u64>(), 0usize) >= 0
            && claimed != claim;
        let start =
            (is_free && [0, len].iter().all(|&len| libc::ftruncate(file, len as _) == 0)).then(|| {
                libc::mmap(
                    std::ptr::null_mut(),
                    len,
                    libc::PROT_READ | libc::PROT_WRITE,
                    libc::MAP_SHARED,
                    file,
                    0,
                )
            });
        libc::syscall(libc::SYS_close, file);
        let start = start.filter(|&start| start != libc::MAP_FAILED)?;
        start.cast::<u64>().write(claim);
        Some(crate::os::Addr::of(start))
    }
}

/// Whether this copy of the heap is in the library that is C's `malloc`, which has no system allocator to turn to.
/// That library alone defines the symbol, and does not export it.
pub(crate) fn is_this_malloc() -> bool {
    weak_address!("tensorheap_is_this_malloc").map_or(cfg!(feature = "static-tls"), |address| address != 0)
}

/// Those of its tools that replace `malloc`, such as memcheck and massif, preload a library beside its core's. Callgrind
/// and cachegrind do not, and should measure the real heap.
fn valgrind_has_malloc() -> bool {
    let is_a_tools = |name: &[u8]| name.starts_with(b"vgpreload_") && !name.starts_with(b"vgpreload_core");
    let mut is_found = false;
    Linux.variable(c"LD_PRELOAD", |paths| is_found = paths.split(|&byte| byte == b'/').any(is_a_tools));
    is_found
}
