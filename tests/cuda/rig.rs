//! A device for each test, on whichever driver was asked for.

use std::ffi::c_void;
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use cudarc::driver::{CudaEvent, CudaStream, result};
use standin_cuda::{Gpu, Spec, is_real};
use tensorheap::Result;
use tensorheap::device::DeviceOptions;
use tensorheap::device::cuda::{Buffer, Cuda, Graph, Stream};

pub const MIB: usize = 1 << 20;
/// Larger than what the cache would rather grow by than make one stream wait for another.
pub const BIG: usize = 32 * MIB;
/// How much of each end of a buffer is written and checked.
const EDGE: usize = 256;

/// A stand-in device.
pub fn plug(spec: Spec) -> Gpu {
    assert!(!is_real(), "this test needs the stand-in driver: pass `--skip standin::`");
    Gpu::with(spec)
}

/// Devices with virtual memory and without.
pub fn both_kinds() -> [Spec; 2] {
    [Spec::default(), Spec { granularity: None, ..Spec::default() }]
}

pub struct Rig<'a> {
    pub cuda: Cuda,
    /// `None` on a GPU.
    pub standin: Option<&'a Gpu>,
    keeps_up: bool,
}

/// Runs `test` with pages and with plain segments. A GPU's pace lies between the stand-in's.
pub fn on_device(test: impl Fn(&Rig<'_>) -> Result<()>) {
    for spec in both_kinds() {
        on_one(spec, &test);
        if !is_real() {
            on_one(Spec { maps_block: true, ..spec }, &test);
            on_one(Spec { is_eager: true, ..spec }, &test);
        }
    }
}

pub fn with_pages(test: impl Fn(&Rig<'_>) -> Result<()>) {
    on_one(Spec::default(), &test);
}

fn on_one(spec: Spec, test: &dyn Fn(&Rig<'_>) -> Result<()>) {
    static ONE_GPU: Mutex<()> = Mutex::new(());
    let _turn = is_real().then(|| ONE_GPU.lock().unwrap_or_else(PoisonError::into_inner));
    let gpu = (!is_real()).then(|| plug(spec));
    let options = DeviceOptions::new().plain_segments(is_real() && spec.granularity.is_none());
    let cuda = Cuda::with_options(gpu.as_ref().map_or(0, Gpu::ordinal), options).unwrap();
    let name = cuda.context().name().unwrap();
    assert_eq!(name != standin_cuda::DEVICE_NAME, is_real(), "the wrong driver answered, as {name:?}");
    test(&Rig { cuda, standin: gpu.as_ref(), keeps_up: spec.is_eager }).unwrap();
    gpu.iter().for_each(assert_nothing_is_left);
}

#[track_caller]
pub fn assert_nothing_is_left(gpu: &Gpu) {
    let left = gpu.report();
    assert_eq!((left.held_bytes, left.pinned_bytes, left.objects), (0, 0, 0), "{left:?}");
}

impl Rig<'_> {
    pub fn streams<const N: usize>(&self) -> [Stream; N] {
        [(); N].map(|()| self.cuda.new_stream().unwrap())
    }

    /// Keeps later work on `stream` queued for a while, so that a missing wait shows.
    pub fn stall(&self, stream: &Stream) -> Stall {
        // Growing may wait for the device, so the memory for samples is got first.
        drop(stream.alloc::<u8>(1).unwrap());
        self.stall_cudarc(stream.cudarc())
    }

    pub fn stall_cudarc(&self, stream: &CudaStream) -> Stall {
        extern "C" fn sleep(_: *mut c_void) {
            std::thread::sleep(Duration::from_millis(200));
        }
        // The stand-in has its own pace.
        if self.standin.is_none() {
            // SAFETY: the stream is alive, and the function ignores its argument.
            unsafe { result::stream::launch_host_function(stream.cu_stream(), sleep, std::ptr::null_mut()) }
                .unwrap();
        }
        Stall((!self.keeps_up).then(|| stream.record_event(None).unwrap()))
    }
}

/// The end of a stall. There is none on a stand-in that runs all work at once.
#[must_use = "a test passes emptily once its stall has ended"]
pub struct Stall(Option<CudaEvent>);

impl Stall {
    /// For the moment before the call under test, which may itself wait.
    #[track_caller]
    pub fn assert_lasts(&self) {
        assert!(self.0.iter().all(|end| !end.try_is_complete().unwrap()), "the stream is no longer busy");
    }
}

pub fn launch(graph: &Graph, stream: &Stream) -> Result<()> {
    // SAFETY: the tests capture only work on our own memory, from one thread.
    unsafe { graph.launch(stream) }
}

/// A buffer with `value` at both ends.
pub fn marked(stream: &Stream, bytes: usize, value: u8) -> Result<Buffer<u8>> {
    let mut buffer = stream.alloc(bytes)?;
    mark(stream.cudarc(), &mut buffer, value)?;
    Ok(buffer)
}

pub fn mark(stream: &std::sync::Arc<CudaStream>, buffer: &mut Buffer<u8>, value: u8) -> Result<()> {
    for start in [0, buffer.len() - EDGE] {
        stream.memcpy_htod(&[value; EDGE], &mut buffer.slice_mut(start..start + EDGE)?)?;
    }
    Ok(())
}

/// Queues a copy of both ends of `buffer` into a small one.
pub fn sample(stream: &Stream, buffer: &Buffer<u8>) -> Result<Buffer<u8>> {
    let mut ends = stream.alloc(2 * EDGE)?;
    stream.cudarc().memcpy_dtod(&buffer.slice(..EDGE)?, &mut ends.slice_mut(..EDGE)?)?;
    stream.cudarc().memcpy_dtod(&buffer.slice(buffer.len() - EDGE..)?, &mut ends.slice_mut(EDGE..)?)?;
    Ok(ends)
}

#[track_caller]
pub fn assert_marked(stream: &Stream, buffer: &Buffer<u8>, value: u8) -> Result<()> {
    for start in [0, buffer.len() - EDGE] {
        assert_eq!(stream.cudarc().clone_dtoh(&buffer.slice(start..start + EDGE)?)?, [value; EDGE]);
    }
    Ok(())
}

/// Runs the calling test again in a process of its own with these variables, for what the dynamic loader
/// settles once. True in that process.
pub fn is_own_process(variables: &[(&str, &std::ffi::OsStr)]) -> bool {
    const MARK: &str = "TENSORHEAP_TEST_IN_OWN_PROCESS";
    if std::env::var_os(MARK).is_some() {
        return true;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]).env(MARK, "1");
    let output = command.envs(variables.iter().copied()).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
    false
}
