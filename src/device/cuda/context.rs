//! Calling the driver with the right context current.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError};

use super::guest::{RawStream, Visit, current};
use super::library;
use crate::{Error, OutOfMemory, Result};

/// Calls `sys::$name` in a [`Context`], naming it in the error. It must stand in an `unsafe` block.
macro_rules! call {
    ($context:expr, $name:ident($($argument:expr),*)) => {
        $context.run(stringify!($name), || ::cudarc::driver::sys::$name($($argument),*))
    };
}
pub(crate) use call;

/// `CU_STREAM_PER_THREAD`. The two handles below it both mean the legacy default stream.
pub(super) const PER_THREAD: usize = 2;

pub(super) fn is_default(stream: &CudaStream) -> bool {
    stream.cu_stream().addr() <= PER_THREAD
}

/// A device's primary context.
///
/// Calls go to the driver directly: cudarc's wrappers would report an earlier, unrelated failure as theirs,
/// and would leave another device's thread with this context current.
#[derive(Clone, Debug)]
pub(crate) struct Context {
    /// A stream that is never used. cudarc orders the uses of its own slices only while its context has a stream,
    /// and synchronises the context on making the first: that would wait for, or void, the work of others.
    anchor: Arc<RawStream>,
}

impl Context {
    /// The library has been loaded.
    pub fn open(ordinal: usize) -> Result<Self> {
        let count = CudaContext::device_count().map_err(|DriverError(status)| {
            Error::Unavailable(format!("the CUDA driver cannot start: {status:?}"))
        })?;
        if ordinal >= count as usize {
            return Err(Error::Unavailable(format!(
                "there is no CUDA device {ordinal}: the driver has {count}"
            )));
        }
        let _visit = visit()?;
        let context = CudaContext::new(ordinal).map_err(failed("cuDevicePrimaryCtxRetain"))?;
        // SAFETY: nobody else has this `CudaContext`, so none of its slices exists while tracking is off.
        let anchor = unsafe {
            context.disable_event_tracking();
            context.new_stream().inspect(|_| context.enable_event_tracking())
        };
        Ok(Self { anchor: Arc::new(RawStream::new(anchor.map_err(failed("cuStreamCreate"))?)) })
    }

    pub fn cudarc(&self) -> &Arc<CudaContext> {
        self.anchor.context()
    }

    pub(super) fn downgrade(&self) -> WeakContext {
        WeakContext(Arc::downgrade(&self.anchor))
    }

    pub fn new_stream(&self) -> Result<Arc<CudaStream>> {
        let _visit = visit()?;
        self.cudarc().new_stream().map_err(failed("cuStreamCreate"))
    }

    /// Makes one driver call with this context current, and restores the thread's own.
    pub fn run(&self, name: &'static str, call: impl FnOnce() -> CUresult) -> Result<()> {
        run_in(self.cudarc(), name, call)
    }

    pub fn is_current(&self) -> bool {
        library::check_process().is_ok() && current() == Ok(self.cudarc().cu_ctx())
    }

    pub fn attribute(&self, which: sys::CUdevice_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: `value` is a place for the answer.
        unsafe { call!(self, cuDeviceGetAttribute(&mut value, which, self.cudarc().cu_device())) }?;
        Ok(value)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no arguments.
        unsafe { call!(self, cuCtxSynchronize()) }
    }

    /// The legacy stream counts as capturing while a blocking stream is, since any use of it would void that.
    pub fn is_capturing(&self, stream: &CudaStream) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: the stream is alive, and `status` is a place for the answer.
        match unsafe { call!(self, cuStreamIsCapturing(stream.cu_stream(), &mut status)) } {
            Err(error) if is(&error, CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) => Ok(true),
            outcome => outcome.map(|()| status != none),
        }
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

/// Does not keep the context alive.
pub(super) struct WeakContext(Weak<RawStream>);

impl WeakContext {
    pub fn upgrade(&self) -> Option<Context> {
        self.0.upgrade().map(|anchor| Context { anchor })
    }

    pub fn is(&self, context: &Context) -> bool {
        self.0.as_ptr() == Arc::as_ptr(&context.anchor)
    }
}

pub(super) fn visit() -> Result<Visit> {
    library::check_process()?;
    Visit::begin().map_err(failed("cuCtxGetCurrent"))
}

fn run_in(context: &CudaContext, name: &'static str, call: impl FnOnce() -> CUresult) -> Result<()> {
    let mut visit = visit()?;
    visit.enter(context).map_err(failed("cuCtxSetCurrent"))?;
    call().result().map_err(failed(name))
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
    // And no work reaches the memory of a forked child.
    matches!(
        error,
        Error::Driver {
            code: 3 | 4 | 214 | 220 | 226 | 709 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911,
            ..
        } | Error::Unavailable(_)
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
        // SAFETY: the event and the stream are alive.
        let wait = || unsafe { sys::cuStreamWaitEvent(stream.cu_stream(), self.raw, 0) };
        run_in(stream.context(), "cuStreamWaitEvent", wait)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver keeps it for as long as queued work needs it.
        let _ = unsafe { call!(self.context, cuEventDestroy_v2(self.raw)) };
    }
}
