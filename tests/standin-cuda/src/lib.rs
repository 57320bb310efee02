//! A strict stand-in for the CUDA driver library. Test equipment only, and for Linux only.
//!
//! The crate is built twice over: as the shared library that cudarc takes for `libcuda.so`, and as the Rust
//! library through which a test loads and steers that one.
//!
//! - Each test makes a [`Gpu`] of its own, so tests run side by side.
//! - Stream work stays queued until the host waits for it or the test calls [`Gpu::run`].
//! - Kernels really run: their PTX is interpreted.
//! - Two accesses to the same physical bytes must be ordered by streams, events or a wait of the host,
//!   whatever order they happened to run in. Memory may be unmapped only once the host has *seen* its work end.
//! - A call that breaks the driver's contract is refused and noted, and fails the test when the `Gpu` drops.

mod api;
mod blas;
mod clock;
mod control;
mod device;
mod memory;
mod pages;
mod peers;
mod ptx;
mod status;
mod streams;

use std::path::PathBuf;
use std::sync::OnceLock;

use control::Command;
pub use control::{Report, Spec};
pub use status::{DEINITIALIZED, ILLEGAL_ADDRESS, OUT_OF_MEMORY};

/// What `cuDeviceGetName` says, by which a test knows which driver it got.
pub const DEVICE_NAME: &str = "tensorheap stand-in";

/// The variable that sets what `cuDriverGetVersion` says, such as 11040.
pub const VERSION_VARIABLE: &str = "STANDIN_CUDA_VERSION";

/// Makes the stand-in this process's CUDA driver, with a device 0 for examples to share. Call it before
/// cudarc's first call. Returns false on the platforms that have no stand-in.
pub fn load() -> bool {
    cfg!(target_os = "linux").then(|| send(0, Command::Report)).is_some()
}

/// Whether `TENSORHEAP_GPU=real` asks for the machine's own driver instead.
pub fn is_real() -> bool {
    let choice = std::env::var_os("TENSORHEAP_GPU");
    assert!(choice.as_ref().is_none_or(|choice| choice == "real"), "TENSORHEAP_GPU may only be \"real\"");
    choice.is_some()
}

/// The shared library. Linked to as `libcublas.so` on the search path, it also answers `cublasSgemm`.
pub fn library_path() -> PathBuf {
    // Cargo also puts the library's folder on the search path of the tests that it runs.
    let searched = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = [concat!(env!("OUT_DIR"), "/../../../deps").into()]
        .into_iter()
        .chain(std::env::split_paths(&searched));
    let mut paths = folders.map(|folder: PathBuf| folder.join("libstandin_cuda.so"));
    paths.find(|path| path.exists()).expect("cargo has built the stand-in driver")
}

/// A device for one test. Declare it first, so that it drops last: it then runs what is still queued, and
/// panics if the contract was broken.
#[derive(Debug)]
pub struct Gpu {
    ordinal: usize,
}

impl Gpu {
    /// Loads the stand-in and plugs in a new device.
    pub fn new() -> Self {
        Self::with(Spec::default())
    }

    /// Likewise, for a device of this kind.
    pub fn with(spec: Spec) -> Self {
        Self { ordinal: send(0, Command::Plug(spec)).ordinal }
    }

    /// The number to open the device by.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// What the driver holds and has been asked so far.
    pub fn report(&self) -> Report {
        send(self.ordinal, Command::Report)
    }

    /// Lets all queued work run. The host learns of it only by asking the driver.
    pub fn run(&self) {
        self.run_until(u64::MAX);
    }

    /// Lets the work run that was queued when [`Report::now`] was `time`.
    pub fn run_until(&self, time: u64) {
        send(self.ordinal, Command::RunUntil(time));
    }

    /// After `calls` more calls, one fails with `code` and has no effect.
    pub fn fail_after(&self, calls: u64, code: u32) {
        send(self.ordinal, Command::Fail(Some((calls, code))));
    }

    /// Withdraws the fault, and names the call that it hit, if any.
    pub fn heal(&self) -> Option<&'static str> {
        send(self.ordinal, Command::Fail(None)).failed_call
    }

    /// From now on every call answers "deinitialized", as at the exit of a process.
    pub fn deinitialize(&self) {
        send(self.ordinal, Command::Deinitialize);
    }

    /// Runs all queued work, then returns and forgets the first breach of the contract.
    pub fn take_violation(&self) -> Option<&'static str> {
        self.run();
        send(self.ordinal, Command::TakeViolation).violation
    }
}

impl Default for Gpu {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        match self.take_violation() {
            Some(violation) if std::thread::panicking() => eprintln!("the stand-in driver: {violation}"),
            Some(violation) => panic!("the stand-in driver: {violation}"),
            None => {}
        }
    }
}

type Control = extern "C" fn(usize, &Command, &mut Report);

/// The state lives in the shared library, and not in this copy of the code.
fn send(ordinal: usize, command: Command) -> Report {
    static CONTROL: OnceLock<Control> = OnceLock::new();
    let mut report = Report::default();
    CONTROL.get_or_init(open)(ordinal, &command, &mut report);
    report
}

#[cfg(target_os = "linux")]
fn open() -> Control {
    use std::ffi::{CString, c_char, c_int, c_void};

    unsafe extern "C" {
        fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
        fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    }
    const RTLD_NOW: c_int = 2;
    let path = CString::new(library_path().into_os_string().into_encoded_bytes()).unwrap();
    // SAFETY: the strings end in NUL, and the library is ours and runs nothing when loaded. It comes from
    // the same compilation as this code, so the types of `Control` have the same layout in both.
    let control = unsafe {
        let library = dlopen(path.as_ptr(), RTLD_NOW);
        assert!(!library.is_null(), "cannot load {path:?}");
        std::mem::transmute::<*mut c_void, Option<Control>>(dlsym(library, c"standin_control".as_ptr()))
    };
    control.expect("the stand-in exports its control function")
}

#[cfg(not(target_os = "linux"))]
fn open() -> Control {
    panic!("the stand-in driver needs Linux")
}
