//! The order of fork handlers. glibc takes its own `malloc`'s locks last, since whoever holds another lock may be about
//! to allocate. So must we, although the libraries that a program links start before a preloaded one.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

type Handler = Option<unsafe extern "C" fn()>;
type Register = unsafe extern "C" fn(Handler, Handler, Handler, *mut c_void) -> c_int;

unsafe extern "C" {
    fn _IO_list_lock();
    fn _IO_list_unlock();
    fn _IO_list_resetlock();
}

/// What `pthread_atfork` calls. Before a `fork`, the handlers run from the newest to the oldest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __register_atfork(
    before: Handler,
    in_parent: Handler,
    in_child: Handler,
    library: *mut c_void,
) -> c_int {
    static GLIBCS: OnceLock<Option<Register>> = OnceLock::new();
    static HAS_STDIO: AtomicBool = AtomicBool::new(false);

    // This comes back here, so the first to get past it are the heap's handlers.
    tensorheap::sizeless::watch_forks();
    // SAFETY: the name ends in a zero, and is that of this function's namesake.
    let find = || unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"__register_atfork".as_ptr())) };
    let Some(register) = *GLIBCS.get_or_init(find) else { return libc::ENOMEM };
    // SAFETY: the caller's contract. The lock is recursive, and these are what `fork` itself calls.
    unsafe {
        let status = register(before, in_parent, in_child, library);
        // `fork` takes the list of streams after all handlers, while its holder may be waiting for one that allocates.
        if !HAS_STDIO.swap(true, Relaxed) {
            register(Some(_IO_list_lock), Some(_IO_list_unlock), Some(_IO_list_resetlock), null_mut());
        }
        status
    }
}
