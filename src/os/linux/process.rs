//! Threads, `fork`, unloading and standard error.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::SavedErrno;
use crate::os::once_word;
use crate::sync::atomic::AtomicU64;

/// Calls a function as each thread that asked for it exits.
///
/// It uses a pthread key, whose destructors run after those of `thread_local!` and run again for a key
/// set meanwhile. So it also catches a thread whose first allocation is in a destructor.
pub(crate) struct ThreadExit {
    key: AtomicU64,
    on_exit: unsafe extern "C" fn(*mut c_void),
}

impl ThreadExit {
    pub const fn new(on_exit: extern "C" fn(*mut c_void)) -> Self {
        Self { key: AtomicU64::new(0), on_exit }
    }

    /// Fails only if the process is out of keys or memory.
    pub fn watch_this_thread(&self) -> bool {
        let _errno = SavedErrno::new();
        // SAFETY: the key is never deleted. Any value but null has the destructor called.
        self.key().is_some_and(|key| unsafe { libc::pthread_setspecific(key, ptr::dangling()) == 0 })
    }

    fn key(&self) -> Option<libc::pthread_key_t> {
        let create = || {
            let mut key = 0;
            // SAFETY: `key` is writable.
            (unsafe { libc::pthread_key_create(&mut key, Some(self.on_exit)) } == 0).then_some(key)
        };
        // SAFETY: a key that lost the race was never used.
        once_word::get_or_make(&self.key, create, |key| _ = unsafe { libc::pthread_key_delete(key) })
    }
}

pub(crate) fn on_fork(before: extern "C" fn(), in_parent: extern "C" fn(), in_child: extern "C" fn()) {
    // SAFETY: all are safe to call at any time.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

/// The process whose memory this is, or zero until we are loaded.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Call it on loading, and in the child of a `fork`.
pub(crate) fn note_process() {
    OWNER.store(std::process::id(), Relaxed);
}

/// Whether this is a child that ran no fork handlers. After `vfork` its memory is its parent's, where a thread that it
/// started would die with it, holding whatever it held.
pub(crate) fn may_be_vforked() -> bool {
    ![0, std::process::id()].contains(&OWNER.load(Relaxed))
}

/// If this code is in a shared library, keeps it loaded: exiting threads and our own still need it.
pub(crate) fn pin_library() {
    let object_at = |address: *const c_void| {
        let mut info = MaybeUninit::uninit();
        // SAFETY: any address may be asked about, and success fills `info`.
        unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }
    };
    // SAFETY: no preconditions.
    let program = object_at(ptr::without_provenance(unsafe { libc::getauxval(libc::AT_PHDR) } as usize));
    if let Some(ours) = object_at(pin_library as *const c_void)
        && program.is_none_or(|program| program.dli_fbase != ours.dli_fbase)
    {
        // SAFETY: the name is the loader's own, and nothing new is loaded.
        unsafe { libc::dlopen(ours.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE) };
    }
}

/// Writes `parts` as one line on standard error, cut short if it is very long.
pub(crate) fn warn(parts: &[&[u8]]) {
    let _errno = SavedErrno::new();
    let mut line = [b'\n'; 256];
    let text = b"tensorheap: ".iter().chain(parts.iter().copied().flatten());
    let mut len = 1;
    for (slot, &byte) in line[..255].iter_mut().zip(text) {
        *slot = if byte.is_ascii_control() { b'?' } else { byte };
        len += 1;
    }
    // SAFETY: `len` is within the line.
    unsafe { libc::syscall(libc::SYS_write, super::thread::standard_error(), line.as_ptr(), len) };
}

/// Ends the process, because going on would corrupt memory.
#[cold]
pub(crate) fn fatal(message: &str) -> ! {
    warn(&[message.as_bytes()]);
    std::process::abort()
}
