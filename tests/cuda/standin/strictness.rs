//! The stand-in catches what it claims to: each test breaks one rule through plain cudarc.

use std::sync::Arc;

use cudarc::driver::sys::CUstreamCaptureMode::{
    CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_RELAXED,
};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, result, sys};
use standin_cuda::Gpu;

const PAGE: usize = 2 << 20;

struct Bare {
    a: Arc<CudaStream>,
    b: Arc<CudaStream>,
    bytes: CudaSlice<u8>,
    gpu: Gpu,
}

impl Bare {
    fn new() -> Self {
        let gpu = crate::rig::plug(Default::default());
        let context = CudaContext::new(gpu.ordinal()).unwrap();
        // SAFETY: the races that this allows are on the stand-in's memory, and are the point.
        unsafe { context.disable_event_tracking() };
        let (a, b) = (context.new_stream().unwrap(), context.new_stream().unwrap());
        let bytes = a.alloc_zeros(64).unwrap();
        a.synchronize().unwrap();
        Self { a, b, bytes, gpu }
    }

    #[track_caller]
    fn caught(&self, rule: &str) {
        let violation = self.gpu.take_violation().unwrap_or("nothing");
        assert!(violation.contains(rule), "expected {rule:?}, but caught {violation:?}");
    }

    /// One physical page, mapped at both halves of a range.
    fn page_mapped_twice(&self, set_access: bool) -> u64 {
        let (mut address, mut handle) = (0, 0);
        let ordinal = self.gpu.ordinal() as u32;
        let (properties, access) = ([1, 0, 1, ordinal, 0, 0, 0, 0], [1, ordinal, 3]);
        // SAFETY: the arrays are a `CUmemAllocationProp` and a `CUmemAccessDesc`, whatever the bindings.
        unsafe {
            sys::cuMemAddressReserve(&mut address, 2 * PAGE, 0, 0, 0).result().unwrap();
            sys::cuMemCreate(&mut handle, PAGE, properties.as_ptr().cast(), 0).result().unwrap();
            sys::cuMemMap(address, PAGE, 0, handle, 0).result().unwrap();
            sys::cuMemMap(address + PAGE as u64, PAGE, 0, handle, 0).result().unwrap();
            if set_access {
                sys::cuMemSetAccess(address, 2 * PAGE, access.as_ptr().cast(), 1).result().unwrap();
            }
        }
        address
    }
}

fn write(address: u64, stream: &CudaStream) {
    // SAFETY: the stand-in checks the address.
    unsafe { result::memset_d8_async(address, 1, 8, stream.cu_stream()) }.unwrap();
}

fn unmap(address: u64, len: usize) -> bool {
    // SAFETY: the stand-in checks the range.
    unsafe { sys::cuMemUnmap(address, len) }.result().is_ok()
}

#[test]
fn work_stays_queued_until_it_is_let_run() {
    let mut bare = Bare::new();
    bare.a.memset_zeros(&mut bare.bytes).unwrap();
    let event = bare.a.record_event(None).unwrap();
    bare.b.synchronize().unwrap();
    assert!(!event.try_is_complete().unwrap());
    bare.gpu.run();
    assert!(event.try_is_complete().unwrap());
}

#[test]
fn unordered_writes_are_caught_even_if_they_ran_apart() {
    let mut bare = Bare::new();
    bare.a.memset_zeros(&mut bare.bytes).unwrap();
    bare.gpu.run();
    bare.b.memset_zeros(&mut bare.bytes).unwrap();
    bare.b.synchronize().unwrap();
    bare.caught("unordered");
}

#[test]
fn writes_ordered_by_an_event_pass() {
    let mut bare = Bare::new();
    bare.a.memcpy_htod(&[1; 64], &mut bare.bytes).unwrap();
    bare.b.join(&bare.a).unwrap();
    bare.b.memcpy_htod(&[2; 64], &mut bare.bytes).unwrap();
    assert_eq!(bare.b.clone_dtoh(&bare.bytes).unwrap(), [2; 64]);
}

#[test]
fn a_race_through_two_mappings_of_one_page_is_caught() {
    let bare = Bare::new();
    let address = bare.page_mapped_twice(true);
    write(address, &bare.a);
    write(address + PAGE as u64, &bare.b);
    bare.caught("unordered");
}

#[test]
fn unmapping_early_is_caught() {
    let bare = Bare::new();
    let address = bare.page_mapped_twice(true);
    write(address, &bare.a);
    unmap(address, PAGE);
    bare.caught("is unmapped");

    write(address + PAGE as u64, &bare.a);
    bare.gpu.run();
    assert!(!unmap(address + PAGE as u64, PAGE));
    bare.caught("before the host saw");
    bare.a.synchronize().unwrap();
    assert!(unmap(address + PAGE as u64, PAGE));
}

#[test]
fn mapping_rules_are_enforced() {
    let bare = Bare::new();
    let address = bare.page_mapped_twice(false);
    write(address, &bare.a);
    bare.caught("access was not set");
    assert!(!unmap(address, PAGE / 2));
    bare.caught("not whole pages");
    assert!(!unmap(address, 0));
    bare.caught("zero bytes");
}

#[test]
fn a_dead_stream_is_caught_and_its_value_comes_back() {
    let bare = Bare::new();
    let handle = bare.a.fork().unwrap().cu_stream();
    // SAFETY: the stand-in checks the handle.
    assert!(unsafe { result::stream::synchronize(handle) }.is_err());
    bare.caught("destroyed");
    assert_eq!(bare.a.fork().unwrap().cu_stream(), handle);
}

#[test]
fn capture_rules_are_enforced() {
    let bare = Bare::new();
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    bare.a.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
    assert!(bare.a.record_event(None).unwrap().try_is_complete().is_err());
    bare.caught("was captured");
    bare.a.end_capture(flags).unwrap();

    bare.a.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    assert!(bare.b.alloc_zeros::<u8>(1).is_err());
    bare.caught("forbids memory calls");
    bare.a.end_capture(flags).unwrap();
}

#[test]
fn a_branch_must_be_joined() {
    let mut bare = Bare::new();
    bare.a.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
    bare.b.join(&bare.a).unwrap();
    bare.b.memset_zeros(&mut bare.bytes).unwrap();
    // SAFETY: the stream is alive.
    let ended = unsafe { result::stream::end_capture(bare.a.cu_stream()) };
    assert_eq!(ended.unwrap_err().0, sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
}

#[test]
fn work_across_two_neighbouring_allocations_is_caught() {
    let bare = Bare::new();
    // SAFETY: the stand-in takes it back with the device.
    let [first, second] = [(); 2].map(|()| unsafe { result::malloc_sync(PAGE) }.unwrap());
    assert_eq!(first + PAGE as u64, second);
    write(second - 4, &bare.a);
    bare.caught("two allocations");
}

#[test]
fn a_stream_that_only_waits_looks_idle() {
    let mut bare = Bare::new();
    bare.a.memset_zeros(&mut bare.bytes).unwrap();
    bare.b.join(&bare.a).unwrap();
    // SAFETY: the streams are alive.
    let are_idle =
        [&bare.a, &bare.b].map(|it| unsafe { sys::cuStreamQuery(it.cu_stream()) }.result().is_ok());
    assert_eq!(are_idle, [false, true]);
}

#[test]
fn the_legacy_stream_voids_the_capture_of_a_blocking_one() {
    let bare = Bare::new();
    let (legacy, blocking) = (bare.a.context().default_stream(), bare.a.context().per_thread_stream());
    blocking.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
    assert_eq!(legacy.record_event(None).unwrap_err().0, sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    assert_eq!(
        blocking.capture_status(),
        Ok(sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_INVALIDATED)
    );
    // SAFETY: the stream is alive.
    let ended = unsafe { result::stream::end_capture(blocking.cu_stream()) };
    assert_eq!(ended.unwrap_err().0, sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

#[test]
fn a_write_under_another_devices_copy_is_caught() {
    let (mut source, mut target) = (Bare::new(), Bare::new());
    target.a.memcpy_dtod(&source.bytes, &mut target.bytes).unwrap();
    source.a.memset_zeros(&mut source.bytes).unwrap();
    source.caught("unordered");
}
