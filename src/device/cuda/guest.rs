//! Leaving the calling thread as we found it: its current context, and its capture mode.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};

use super::library;

/// Puts the thread's context and capture mode back when it drops. Until then the mode is the relaxed one: in any
/// other, a memory call or a query would fail during another library's capture, and void it.
pub(super) struct Visit {
    context: sys::CUcontext,
    mode: sys::CUstreamCaptureMode,
    may_switch: bool,
}

impl Visit {
    pub fn begin() -> Result<Self, DriverError> {
        let (context, mut mode) = (current()?, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: `mode` is a valid mode, and a place for the thread's.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result()?;
        Ok(Self { context, mode, may_switch: true })
    }

    /// For a visit that needs this context and no other.
    pub fn enter(&mut self, context: &CudaContext) -> Result<(), DriverError> {
        self.may_switch = self.context != context.cu_ctx();
        // SAFETY: the context is alive.
        if self.may_switch { unsafe { result::ctx::set_current(context.cu_ctx()) } } else { Ok(()) }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        // SAFETY: both were the thread's a moment ago. The visit has had its effect, so a failure is not its.
        unsafe {
            let _ = sys::cuThreadExchangeStreamCaptureMode(&mut self.mode);
            if self.may_switch {
                let _ = sys::cuCtxSetCurrent(self.context);
            }
        }
    }
}

pub(super) fn current() -> Result<sys::CUcontext, DriverError> {
    result::ctx::get_current().map(|context| context.unwrap_or(std::ptr::null_mut()))
}

/// A reference to one of cudarc's streams. The drop of the last would leave the stream's context current.
#[derive(Clone, Debug)]
pub(crate) struct RawStream(ManuallyDrop<Arc<CudaStream>>);

impl RawStream {
    pub fn new(stream: Arc<CudaStream>) -> Self {
        Self(ManuallyDrop::new(stream))
    }
}

impl Deref for RawStream {
    type Target = Arc<CudaStream>;

    fn deref(&self) -> &Arc<CudaStream> {
        &self.0
    }
}

impl Drop for RawStream {
    fn drop(&mut self) {
        if library::check_process().is_ok() {
            let _visit = Visit::begin();
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}
