//! Finding the driver, and calling it with the right context current.

use std::env::consts::OS;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError};

use crate::{Error, OutOfMemory, Result};

/// Calls `sys::$name` in a [`Context`], naming it in the error. It must stand in an `unsafe` block.
macro_rules! call {
    ($context:expr, $name:ident($($argument:expr),*)) => {
        $context.run(stringify!($name), || ::cudarc::driver::sys::$name($($argument),*))
    };
}
pub(crate) use call;

/// A device's primary context.
///
/// Calls go to the driver directly: cudarc's wrappers would report an earlier, unrelated failure as theirs,
/// and would leave another device's thread with this context current.
#[derive(Clone, Debug)]
pub(crate) struct Context(pub Arc<CudaContext>);

impl Context {
    pub fn open(ordinal: usize) -> Result<Self> {
        find_library()?;
        let count = CudaContext::device_count().map_err(|DriverError(status)| {
            Error::Unavailable(format!("the CUDA driver cannot start: {status:?}"))
        })?;
        if ordinal >= count as usize {
            return Err(Error::Unavailable(format!(
                "there is no CUDA device {ordinal}: the driver has {count}"
            )));
        }
        CudaContext::new(ordinal).map(Self).map_err(failed("cuDevicePrimaryCtxRetain"))
    }

    /// Makes one driver call with this context current, and restores the thread's own.
    pub fn run(&self, name: &'static str, call: impl FnOnce() -> CUresult) -> Result<()> {
        let (ours, theirs) = (self.0.cu_ctx(), current()?);
        if theirs != ours {
            // SAFETY: `self` keeps the context alive.
            unsafe { sys::cuCtxSetCurrent(ours) }.result().map_err(failed("cuCtxSetCurrent"))?;
        }
        let status = relaxed(call);
        if theirs != ours && !theirs.is_null() {
            // SAFETY: it was current a moment ago. The call has had its effect, so a failure here is not its.
            let _ = unsafe { sys::cuCtxSetCurrent(theirs) };
        }
        status.result().map_err(failed(name))
    }

    pub fn is_current(&self) -> bool {
        current().is_ok_and(|current| current == self.0.cu_ctx())
    }

    pub fn attribute(&self, which: sys::CUdevice_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: `value` is a place for the answer.
        unsafe { call!(self, cuDeviceGetAttribute(&mut value, which, self.0.cu_device())) }?;
        Ok(value)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no arguments.
        unsafe { call!(self, cuCtxSynchronize()) }
    }

    pub fn is_capturing(&self, stream: &CudaStream) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: the stream is alive, and `status` is a place for the answer.
        unsafe { call!(self, cuStreamIsCapturing(stream.cu_stream(), &mut status)) }?;
        Ok(status != none)
    }

    /// Whether all the stream's work has finished. It must not be capturing.
    pub fn is_idle(&self, stream: &CudaStream) -> Result<bool> {
        // SAFETY: the stream is alive.
        is_ready(unsafe { call!(self, cuStreamQuery(stream.cu_stream())) })
    }

    /// Puts later work on `waiter` after the work that `other`, one of this context's, has so far.
    pub fn order(&self, waiter: &CudaStream, other: &CudaStream) -> Result<()> {
        let mut event = Event::new(self)?;
        event.record(other)?;
        event.hold_back(waiter)
    }
}

fn current() -> Result<sys::CUcontext> {
    let mut context = std::ptr::null_mut();
    // SAFETY: `context` is a place for the answer.
    unsafe { sys::cuCtxGetCurrent(&mut context) }.result().map_err(failed("cuCtxGetCurrent"))?;
    Ok(context)
}

/// Outside the relaxed mode, a memory call or a query would fail during any other library's capture, and void it.
fn relaxed(call: impl FnOnce() -> CUresult) -> CUresult {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: `mode` is a valid mode, and a place for the thread's.
    let mut exchange = || unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result().is_ok();
    let is_exchanged = exchange();
    let status = call();
    if is_exchanged {
        exchange();
    }
    status
}

/// cudarc panics if it finds no library, or no function in it, so we look first.
fn find_library() -> Result<()> {
    static FOUND: OnceLock<libloading::Library> = OnceLock::new();
    if FOUND.get().is_some() {
        return Ok(());
    }
    let names: &[&str] = if OS == "windows" { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };
    // SAFETY: this is the library that cudarc loads next; loading it has no precondition.
    let Some(library) = names.iter().find_map(|&name| unsafe { libloading::Library::new(name) }.ok()) else {
        return Err(Error::Unavailable(format!("no CUDA driver: could not load {}", names.join(" or "))));
    };
    // SAFETY: the symbol, the youngest that we need, is not used.
    if unsafe { library.get::<*const ()>("cuGraphInstantiateWithFlags") }.is_err() {
        return Err(Error::Unavailable("the CUDA driver is older than 11.4".into()));
    }
    FOUND.get_or_init(|| library);
    Ok(())
}

pub(super) fn failed(call: &'static str) -> impl Fn(DriverError) -> Error {
    move |DriverError(status)| Error::Driver { call, code: status as u32, cause: format!("{status:?}") }
}

/// For the calls that take memory. Whoever knows the figures fills them in.
pub(super) fn or_exhausted(outcome: Result<()>) -> Result<()> {
    let is_exhausted = |error: &Error| is(error, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    outcome.map_err(|error| if is_exhausted(&error) { OutOfMemory::default().into() } else { error })
}

/// So that `?` works on cudarc's calls too.
impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        failed("a call through cudarc")(error)
    }
}

fn is(error: &Error, status: CUresult) -> bool {
    matches!(error, Error::Driver { code, .. } if *code == status as u32)
}

/// A driver that has shut down has finished all work and released everything.
pub(super) fn or_shut_down(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| if is(&error, CUresult::CUDA_ERROR_DEINITIALIZED) { Ok(()) } else { Err(error) })
}

/// Repeats `wait` until it succeeds, or fails in a way that says the work will never run. Gives its first error.
///
/// The caller is about to give up memory that the work uses, so if the driver will say neither, the process ends.
pub(super) fn outlast(wait: impl Fn() -> Result<()>) -> Result<()> {
    /// Long enough for a shortage, or another thread's capture, to pass.
    const PATIENCE: Duration = Duration::from_secs(30);
    let Err(first) = wait() else { return Ok(()) };
    let deadline = Instant::now() + PATIENCE;
    while wait().is_err_and(|error| !is_fatal(&error)) {
        if Instant::now() > deadline {
            eprintln!("tensorheap: the CUDA driver cannot tell whether it still uses our memory: {first}");
            std::process::abort();
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Err(first)
}

/// The errors after which, says `cuda.h`, the context runs nothing more. By number, since older bindings lack some.
fn is_fatal(error: &Error) -> bool {
    // Not running; uncorrectable hardware faults; a destroyed context; a kernel's faults; ended from outside.
    matches!(
        error,
        Error::Driver {
            code: 3 | 4 | 214 | 220 | 226 | 709 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911,
            ..
        }
    )
}

fn is_ready(query: Result<()>) -> Result<bool> {
    match or_shut_down(query) {
        Err(error) if is(&error, CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

/// A mark in a stream.
#[derive(Debug)]
pub(crate) struct Event {
    raw: sys::CUevent,
    context: Context,
}

// SAFETY: the driver's objects may be used from any thread.
unsafe impl Send for Event {}
// SAFETY: likewise, and also from several at once.
unsafe impl Sync for Event {}

impl Event {
    pub fn new(context: &Context) -> Result<Self> {
        let mut raw = std::ptr::null_mut();
        // SAFETY: `raw` is a place for the event.
        unsafe {
            call!(context, cuEventCreate(&mut raw, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))
        }?;
        Ok(Self { raw, context: context.clone() })
    }

    pub fn record(&mut self, stream: &CudaStream) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        unsafe { call!(self.context, cuEventRecord(self.raw, stream.cu_stream())) }
    }

    pub fn is_complete(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        is_ready(unsafe { call!(self.context, cuEventQuery(self.raw)) })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        or_shut_down(unsafe { call!(self.context, cuEventSynchronize(self.raw)) })
    }

    /// Makes later work on `stream`, which may be another device's, wait for this event.
    pub fn hold_back(&self, stream: &CudaStream) -> Result<()> {
        let context = Context(stream.context().clone());
        // SAFETY: the event and the stream are alive.
        unsafe { call!(context, cuStreamWaitEvent(stream.cu_stream(), self.raw, 0)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver keeps it for as long as queued work needs it.
        let _ = unsafe { call!(self.context, cuEventDestroy_v2(self.raw)) };
    }
}
