//! Finding a driver that this process can use.

use std::env::consts::OS;
use std::sync::OnceLock;

use cudarc::driver::sys;

use crate::device::allocator::forked;
use crate::{Error, Result, sync};

/// CUDA 11.8, as the driver numbers it. Older ones cannot compile the kernels' PTX.
const OLDEST_VERSION: i32 = 11_080;

/// The library, and the process that loaded it.
static LOADED: OnceLock<(libloading::Library, usize)> = OnceLock::new();

/// cudarc panics if it finds no library, or no function in it, so we look first.
pub(super) fn load() -> Result<()> {
    if LOADED.get().is_none() {
        let names: &[&str] = if OS == "windows" { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };
        // SAFETY: this is the library that cudarc loads next; loading it has no precondition.
        let library = names.iter().find_map(|&name| unsafe { libloading::Library::new(name) }.ok());
        let missing = || Error::Unavailable(format!("no CUDA driver: could not load {}", names.join(" or ")));
        let _ = LOADED.set((library.ok_or_else(missing)?, sync::process()));
    }
    check_process()?;
    let mut version = 0;
    // SAFETY: `version` is a place for the answer. Every driver has this call, and answers it before it has started.
    let status = unsafe { sys::cuDriverGetVersion(&mut version) };
    status.result().map_err(|_| Error::Unavailable(format!("the CUDA driver cannot start: {status:?}")))?;
    if version < OLDEST_VERSION {
        let [found, oldest] = [version, OLDEST_VERSION].map(|it| format!("{}.{}", it / 1000, it % 1000 / 10));
        return Err(Error::Unavailable(format!(
            "the driver is for CUDA {found}, but {oldest} or later is needed"
        )));
    }
    Ok(())
}

/// The driver does not survive a `fork`, and a call to it from the child may hang.
#[inline]
pub(super) fn check_process() -> Result<()> {
    if LOADED.get().is_some_and(|&(_, process)| process != sync::process()) { Err(forked()) } else { Ok(()) }
}
